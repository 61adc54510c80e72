"""Import of text tables, Parquet files and data frames."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import compute_fingerprint

from openset_oracle.featurestore import InputError, import_features

X = np.random.default_rng(0).normal(size=(60, 5)).round(4)
LABELS = np.array(["bée", "big cat", "dog"])[np.arange(60) % 3]
FRAME = pd.DataFrame(X).add_prefix("f").assign(label=LABELS)
CSV_TEXT = FRAME.to_csv(index=False)
CSV_LINES = CSV_TEXT.splitlines(keepends=True)


pytestmark = pytest.mark.usefixtures("in_empty_directory")


def compute_import_fingerprint(source, **options):
    return compute_fingerprint(import_features(source, **{"unknown_labels": "dog"} | options))


def write_table(text, name="table.csv"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def format_vector_table(format_row):
    return pd.DataFrame({"label": LABELS, "vector": [format_row(row) for row in X]}).to_csv(index=False)


EQUIVALENT_TABLES = {
    "default": CSV_TEXT,
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "pipes": FRAME.to_csv(index=False, sep="|"),
    "semicolons inside cells": FRAME.assign(tags="a;b;c;d;e;f;g;h").to_csv(index=False),
    "commas inside cells": FRAME.assign(tags="a,b,c,d,e,f,g,h").to_csv(index=False, sep=";"),
    "R's row names with decimal commas": FRAME.to_csv(index_label=False, sep=";", decimal=","),
    "commas in the title": "Run 7, fold 2\n" + FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "byte-order mark": "\ufeff" + CSV_TEXT,
    "CRLF line endings": CSV_TEXT.replace("\n", "\r\n"),
    "CR line endings": CSV_TEXT.replace("\n", "\r"),
    "mixed line endings": CSV_TEXT.replace("\n", "\r\n", 9),
    "title": "Features of run 7\n\n" + CSV_TEXT,
    "title from a spreadsheet": "Features,,,,,\n,,,,,\n" + CSV_TEXT,
    "metadata lines": "# rows,60\r\n\r\n# made,today\r\n" + CSV_TEXT,
    "separator line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "blank rows": "".join([*CSV_LINES[:2], "\n  \n,,,,,\n", *CSV_LINES[2:], ",,,,,\n\n"]),
    "index": FRAME.to_csv(),
    "index saved twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "R's row names": FRAME.to_csv(index_label=False),
    "upper case": FRAME.rename(columns=str.upper).to_csv(index=False),
    "spaces": CSV_TEXT.replace(",", " , "),
    "quotes": FRAME.to_csv(index=False, quoting=1),
    "reversed": FRAME.iloc[:, ::-1].to_csv(index=False),
    "trailing separator": CSV_TEXT.replace("\n", ",\n"),
    "extra columns": FRAME.assign(comment='a "b",\nc', patient=np.arange(60)).to_csv(index=False),
    "numbered columns": pd.DataFrame(X).assign(label=LABELS).to_csv(index=False),
    "named measurements": FRAME.set_axis(["age", "height", "b", "w", "mass", "Class"], axis=1).to_csv(),
    "combining accents": CSV_TEXT.replace("é", "e\u0301", 3),
    "lists": format_vector_table(lambda row: row.tolist()),
    "NumPy's vectors": format_vector_table(lambda row: np.array2string(row, max_line_width=30)),
    "lists of NumPy's numbers": format_vector_table(list),
    "tensors": format_vector_table(lambda row: f"tensor({row.tolist()}, device='cuda:0')"),
}


@pytest.mark.parametrize("name", EQUIVALENT_TABLES)
def test_text_formatting_does_not_affect_the_import(name, monkeypatch):
    monkeypatch.setattr("openset_oracle.featurestore.formats.text_tables._CHUNK_BYTES", 500)
    assert compute_import_fingerprint(write_table(EQUIVALENT_TABLES[name])) == compute_import_fingerprint(
        X, labels=LABELS
    )


@pytest.mark.parametrize(("delimiter", "decimal_point"), [(",", "."), (";", "."), (";", ","), ("\t", ",")])
def test_delimiter_is_inferred_without_a_header(delimiter, decimal_point):
    frame = FRAME.assign(tags="a;b")
    path = write_table(frame.to_csv(index=False, header=False, sep=delimiter, decimal=decimal_point))
    assert compute_import_fingerprint(path, labels="5") == compute_import_fingerprint(X, labels=LABELS)


def test_single_column_is_not_split_at_an_occasional_delimiter():
    labels = ["dog", "cat;lynx", "bee"] * 20
    path = write_table("label\n" + "\n".join(labels))
    assert compute_import_fingerprint(X, labels=path) == compute_import_fingerprint(X, labels=labels)


def test_table_formats_give_the_same_store():
    FRAME.set_index(np.arange(60)[::-1] ** 2).to_parquet("table.parquet")
    np.savetxt("table.txt", X)
    pd.DataFrame(X).to_csv("numbered.csv", index=False)
    Path("labels.txt").write_text("\n".join(LABELS), "utf-8")
    assert {
        compute_import_fingerprint(FRAME),
        compute_import_fingerprint("table.parquet"),
        compute_import_fingerprint(write_table(gzip.compress(CSV_TEXT.encode()), "[1] table.CSV.gz")),
        compute_import_fingerprint("table.txt", labels="labels.txt"),
        compute_import_fingerprint("numbered.csv", labels=write_table(FRAME[["label"]].to_csv())),
        compute_import_fingerprint(write_table(FRAME.to_csv(index=False, header=False)), labels="5"),
    } == {compute_import_fingerprint(X, labels=LABELS)}


def format_table_with_cell(row, column, value):
    frame = FRAME.astype(object)
    frame.iloc[row, column] = value
    return frame.to_csv(index=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_table_with_cell(7, 2, "#DIV/0!"), "column f2 has '#DIV/0!', not a number"),
        (format_table_with_cell(7, 2, ""), "column f2 has no value in row 7"),
        (format_table_with_cell(0, 2, "nan"), "nan in row 0"),
        (format_table_with_cell(7, 5, ""), "1 row.*row 7"),
        (CSV_TEXT + "1,2,3\n", "starts '1,2,3' has 3 cells"),
        (CSV_TEXT.replace(".", ","), "decimal commas"),
        (
            CSV_LINES[0] + "mm,mm,mm,mm,mm,text\n" + "".join(CSV_LINES[1:]),
            "lines 1 and 2 both look like a header",
        ),
        (CSV_TEXT.replace("f1", "f0"), "two columns are named 'f0'"),
        (CSV_TEXT.encode("utf-16"), "not UTF-8"),
        (CSV_TEXT.encode("cp1252"), "not UTF-8"),
        (CSV_LINES[0], "no data rows"),
        ("", "empty"),
        (format_vector_table(lambda row: np.array2string(row, threshold=1, edgeitems=1)), "values were lost"),
        (
            format_vector_table(lambda row: row.tolist()[: 4 + (row[0] > 0)]),
            "must have the same nonzero length",
        ),
    ],
)
def test_invalid_table_is_rejected_with_its_cause(text, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        compute_import_fingerprint(write_table(text))


@pytest.mark.parametrize(
    ("frame", "column"),
    [
        (pd.DataFrame(np.c_[X, np.arange(60) // 55]).assign(label=LABELS), "5"),
        (FRAME.set_axis(["a", "b", "c", "d", "e", "label"], axis=1).assign(serial=np.arange(60)), "serial"),
        (pd.DataFrame(np.c_[np.arange(60), X]).add_prefix("V").assign(label=LABELS), "V0"),
    ],
)
def test_integer_column_is_not_inferred_as_latents(frame, column):
    frame.to_csv("table.csv", index=False)
    with pytest.raises(InputError, match=f"column {column}\\b.*--latents"):
        compute_import_fingerprint("table.csv")
    splits = ["train"] * 55 + ["test"] * 5
    assert import_features("table.csv", unknown_labels="dog", group=column, split=splits).width == 5
    all_columns = ",".join(map(str, frame.columns.drop("label")))
    assert import_features("table.csv", unknown_labels="dog", latents=all_columns).width == 6


def test_pixel_columns_and_constant_zero_columns_are_latents():
    pixels = np.random.default_rng(0).integers(0, 256, (60, 30))
    for latents in (pixels, np.c_[X, np.zeros(60)]):
        pd.DataFrame(latents).add_prefix("pixel").assign(label=LABELS).to_csv("table.csv")
        assert compute_import_fingerprint("table.csv") == compute_import_fingerprint(
            latents.astype("f4"), labels=LABELS, latents="array"
        )


def test_columns_are_matched_by_name_across_files():
    frame = FRAME.set_axis(["a", "b", "c", "d", "e", "label"], axis=1)
    frame[:30].to_csv("train.csv")
    frame.iloc[30:, ::-1].to_csv("test.csv")
    assert (import_features("*.csv").read("test") == X[30:].astype("f4")).all()
    frame[30:].rename(columns={"e": "z"}).to_csv("test.csv")
    with pytest.raises(InputError, match=r"columns.*e, z"):
        import_features("*.csv")


def test_ids_splits_and_logits_are_read_from_columns():
    ids = [f"00{2**60 + row}" for row in range(60)]
    splits = ["Train"] * 30 + [" validation"] * 15 + ["TEST"] * 15
    FRAME.assign(ID=ids, split=splits, logit_0=X[:, 0] / 3, logit_1=0.5).to_csv("table.csv")
    store = import_features("table.csv", known="big cat,bée")
    assert store.splits["test"].ids.tolist() == ids[45:]
    assert (store.width, store.class_names(store.logit_classes)) == (5, ["big cat", "bée"])
    assert (store.read("val", "logits")[:, 0] == (X[30:45, 0] / 3).astype("f4")).all()


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"label": (np.arange(60) + 1) % 3}),
        pd.DataFrame({"id": np.arange(60), "label": (np.arange(60) + 1) % 3}),
        pd.DataFrame({"name": "x", "label": (np.arange(60) + 1) % 3, "age": [None, *range(59)]}),
    ],
)
@pytest.mark.parametrize("index", [False, True])
def test_labels_are_read_from_a_narrow_table(frame, index):
    frame.to_csv("labels.csv", index=index)
    assert compute_import_fingerprint(X, labels="labels.csv", unknown_labels=2) == compute_import_fingerprint(
        X, labels=frame["label"].to_numpy(), unknown_labels=2
    )


def test_labels_with_a_decimal_point_stay_distinct():
    FRAME.assign(label=["1.1", "1.10", "2.0"] * 20).to_csv("table.csv")
    assert import_features("table.csv", known="1.1,2").classes == ("2", "1.1", "1.10")


def test_logit_columns_are_matched_to_classes_by_name():
    FRAME.assign(label=["a", "b", "c"] * 20, logit_b=2.5, logit_a=1.5).to_csv("table.csv")
    store = import_features("table.csv", known="a,b", logits="logit_*")
    assert (store.width, store.read("test", "logits")[0].tolist()) == (5, [1.5, 2.5])


def test_unclosed_quote_is_rejected():
    frame = FRAME.assign(comment=['"so' if row in (40, 50) else "no" for row in range(60)])
    with pytest.raises(InputError, match="is not closed in its row"):
        compute_import_fingerprint(write_table(frame.to_csv(sep="\t", quoting=3), "table.tsv"))


def test_pattern_that_matches_an_integer_column_is_rejected():
    FRAME.assign(fold=np.arange(60) % 5).to_csv("table.csv")
    with pytest.raises(InputError, match=r"column fold.*--latents"):
        compute_import_fingerprint("table.csv", latents="f*")
