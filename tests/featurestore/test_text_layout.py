"""Text tables that have two readings, or whose first lines are unlike the rest."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from openset_oracle.featurestore import InputError, import_features
from openset_oracle.featurestore.formats import open_container
from openset_oracle.featurestore.formats.base import ReadOptions
from openset_oracle.featurestore.formats.number_formats import read_float64
from openset_oracle.featurestore.importing.new_rows import read_new_rows
from openset_oracle.featurestore.importing.scores import read_score_vector

FLOATS = np.random.default_rng(0).normal(size=(60, 6)).round(4)
COUNTS = np.random.default_rng(0).integers(0, 9, (60, 6))
LABELS = np.array(["bee", "cat", "dog"])[np.arange(60) % 3]

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def open_table(text, name="table.csv", **options):
    Path(name).write_bytes(text.encode())
    return open_container(Path(name), ReadOptions(**options))


def format_rows(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def count_rows(container):
    return container.get_array(container.list_keys()[0]).shape[0]


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("openset_oracle.featurestore.formats.text_tables._SAMPLE_BYTES", 100)
    monkeypatch.setattr("openset_oracle.featurestore.formats.text_tables._CHUNK_BYTES", 300)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (range(400, 460, 10), FLOATS),
        (range(2020, 1990, -5), FLOATS),
        (range(6), FLOATS),
        (range(6), COUNTS // 5),
        ([*range(5), "label"], COUNTS),
        (["", *range(6)], np.c_[np.arange(60), COUNTS]),
        (["sample", 400.5, 402.25, 407.5, 409.5, 420.1, "class"], np.c_[LABELS, FLOATS[:, :5], LABELS]),
    ],
)
def test_numeric_header_is_not_a_sample(header, rows):
    assert count_rows(open_table(format_rows([header, *rows]))) == 60


@pytest.mark.parametrize(
    ("first_row", "rows"),
    [
        (range(6), COUNTS),
        (range(3), COUNTS[:, :3]),
        (range(400, 460, 10), COUNTS * 100),
        ([400.5, 402.25, 407.5, 409.5, 420.1, 431.7], FLOATS),
        ([7157, 672, 1956, 348, 7124, 3569], FLOATS),
        ([7157, 672, 1956, 348, 7124, 3569], COUNTS),
        ([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], FLOATS),
    ],
)
def test_ambiguous_first_row_requires_the_option(first_row, rows):
    text = format_rows([first_row, *rows])
    with pytest.raises(InputError, match=r"line 1 .* either a header or a data row.*--first-row"):
        open_table(text)
    assert count_rows(open_table(text, first_row="header")) == 60
    assert len(import_features(test="table.csv", latents="0..2", first_row="data").splits["test"]) == 61


def test_new_rows_may_have_the_ambiguous_header_of_the_store():
    Path("table.csv").write_text(format_rows([[400.5, 401.0, 401.5, 402.0, 402.5, 403.0], *FLOATS]))
    store = import_features(test="table.csv", first_row="header")
    assert read_new_rows("table.csv", store.width, store.latent_columns.tolist()).arrays["latents"].shape == (
        60,
        6,
    )


@pytest.mark.parametrize("width", [2, 3, 4, 6, 20])
def test_ordinary_first_row_is_data(width):
    for seed in range(10):
        random = np.random.default_rng(seed)
        floats = random.normal(size=(40, width)).round(3)
        measurements = floats + 10 * np.arange(width)
        for rows in (floats, measurements, random.integers(0, 256, (40, width)), [[0] * width, *floats[1:]]):
            assert count_rows(open_table(format_rows(rows))) == 40


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('f0,f1\n"1,027",0.5\n975,2.5\n', [1027, 975]),
        ('f0,f1\n"1,027","1,234,567"\n975,2\n', [1027, 975]),
        ('f0,f1\n"-1,027.5",1\n975,2\n', [-1027.5, 975]),
        ("f0;f1\n1.027;0,5\n975;2,5\n", [1027, 975]),
        ("f0;f1\n1,027;0,5\n975;2,5\n", [1.027, 975]),
        ("f0;f1\n1,027;3,125\n9,750;2,500\n", [1.027, 9.75]),
        ("f0,f1\n1.027,3\n975,2\n", [1.027, 975]),
    ],
)
def test_separator_is_inferred_from_unambiguous_numbers(text, expected):
    table = open_table(text)
    np.testing.assert_allclose(table.get_array("f0..f1").read()[:, 0], expected, rtol=1e-6)
    assert read_score_vector(table.get_array("f0")).tolist() == expected


@pytest.mark.parametrize(
    ("text", "period_value", "comma_value"),
    [
        ('f0,f1\n"1,027",3\n975,2\n', 1027, 1.027),
        ('f0,f1\n"1,027","1,100"\n"1,975","2,000"\n', 1027, 1.027),
        ("f0\tf1\n1,027\t3\n975\t2\n", 1027, 1.027),
        ("f0;f1\n1,027;3\n975;2\n", 1027, 1.027),
        ("f0;f1\n1.027;3\n975;2\n", 1.027, 1027),
    ],
)
def test_ambiguous_separator_requires_the_option(text, period_value, comma_value):
    table = open_table(text)
    for read_values in (table.get_array("f0..f1").read, lambda: read_score_vector(table.get_array("f0"))):
        with pytest.raises(InputError, match=r"row 0 .* either 1027 or the fraction 1\.027.*--decimal"):
            read_values()
    for decimal, expected in (("period", period_value), ("comma", comma_value)):
        store = import_features(test="table.csv", latents="f0..f1", decimal=decimal)
        assert store.read("test")[0, 0] == np.float32(expected)


@pytest.mark.usefixtures("small_sample")
def test_thousands_separator_after_the_sample_is_not_a_decimal_comma():
    with pytest.raises(InputError, match="either 1027"):
        read_float64(open_table("score\n" + "975\n" * 99 + '"1,027"\n').get_array("score"))
    assert read_float64(open_table("score\n" + "0.5\n" * 99 + '"1,027"\n').get_array("score"))[-1] == 1027


@pytest.mark.parametrize("cell", ["1\xa0234.5", "1 234", "1'234.5", "\u22120.5", "0.5-", "(0.5)", "45%"])
def test_column_of_formatted_numbers_is_rejected_and_not_skipped(cell):
    with pytest.raises(InputError, match=r"column f2 has .*not a number"):
        open_table("f0,f1,f2\n" + f"0.5,1.5,{cell}\n" * 3).get_array("f0..f2").read()


def test_unquoted_decimal_commas_are_not_row_names():
    with pytest.raises(InputError, match="decimal commas"):
        open_table("label,score\ncat,0,51\ndog,0,25\ncat,0,75\n")


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("placeholder", ["", "NA"])
def test_column_whose_values_start_after_the_sample_is_read(placeholder):
    frame = pd.DataFrame(FLOATS[:, :3], columns=["height", "weight", "age"]).assign(label=LABELS, unused="")
    frame = frame.astype(object)
    frame.loc[:39, ["age", "label"]] = placeholder
    table = open_table(frame.to_csv(index=False))
    assert table.get_array("label").read_vector()[40:].tolist() == LABELS[40:].tolist()
    assert table.get_array("*").columns == ["height", "weight", "age"]
    assert "unused" not in table.list_keys()


@pytest.mark.usefixtures("small_sample")
def test_two_column_table_whose_labels_start_after_the_sample_has_a_header():
    table = open_table("id,label\n" + "image,\n" * 59 + "image,cat\n")
    assert table.get_array("label").read_vector().tolist() == [""] * 59 + ["cat"]


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("row", [0, 1, 59])
@pytest.mark.parametrize("path", ["c/my photo.jpg", "my dir/photo 2.JPEG", "c/a, b.png", "c/no suffix 2"])
@pytest.mark.parametrize(("labels", "line_ending"), [(np.arange(60) % 3, "\n"), (LABELS, "\r\n")])
def test_path_list_may_have_spaces_in_a_path(row, path, labels, line_ending):
    paths = [path if index == row else f"c/photo_{index}.jpg" for index in range(60)]
    text = format_rows(zip(paths, labels, strict=True), " ").replace("\n", line_ending)
    if labels is LABELS:
        text = f"path label{line_ending}{text}"
    table = open_table(text, "list.txt")
    columns = [table.get_array(key).read_vector().tolist() for key in table.list_keys()]
    assert columns == [paths, labels.astype(str).tolist()]


def test_title_does_not_determine_the_delimiter():
    text = "Run 7; fold 2\n" + format_rows(np.c_[FLOATS, LABELS, ["a;b"] * 60])
    assert (open_table(text).get_array("0..5").read() == FLOATS.astype("f4")).all()
    with pytest.raises(InputError, match="the delimiter is either ',', below a title, or ';'"):
        open_table("Run 7; fold 2\n" + "image,3,a;b\n" * 9)
