"""`extract`, `predict` and `discover` on texts. No other test file imports sentence-transformers."""

import copy
import csv
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from generated_docs import DOCS
from numpy.testing import assert_allclose, assert_array_equal

from openset_oracle.extraction.texts import encoding
from openset_oracle.extraction.texts.splits import assign_text_splits
from openset_oracle.featurestore import InputError, export, inspect, open_store
from openset_oracle.featurestore.importing.text_rows import read_new_texts
from openset_oracle.featurestore.names import infer_splits
from openset_oracle.scoring import discover, fit_detector, render, save_report, score
from openset_oracle.training import extract

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES = ("bank", "food", "trip", "oos")
MAX_LENGTH = 48
MARKUP = "=1+1 <script>{a} \\b_c% | \x1b[31m"

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def make_texts(name, count, seed=0):
    generator = np.random.default_rng([seed, *name.encode()])
    return [
        " ".join([name] * 3 + [f"w{word}" for word in generator.integers(0, 200, generator.integers(3, 7))])
        for _ in range(count)
    ]


def make_table(row_count=20):
    rows = [(text, name) for name in CLASSES for text in make_texts(name, row_count)]
    return pd.DataFrame(rows, columns=["utterance", "intent"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny random model, saved under the name that the docs use."""
    import sentence_transformers
    import transformers

    directory = tmp_path_factory.mktemp("models")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CLASSES, *(f"w{index}" for index in range(200))]
    vocabulary = {word: index for index, word in enumerate(words)}
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.BertModel(config).save_pretrained(directory / "bert")
    transformers.BertTokenizer(vocabulary, model_max_length=MAX_LENGTH).save_pretrained(directory / "bert")
    model = sentence_transformers.SentenceTransformer(
        str(directory / "bert"), device="cpu", local_files_only=True
    )
    model.save(str(directory / MODEL), create_model_card=False)
    model.directory = directory
    return model


@pytest.fixture(autouse=True)
def link_model(model, in_empty_directory, monkeypatch):
    from sentence_transformers.base.model_card import BaseModelCardData

    # The library would look the directory's name up on the Hub.
    monkeypatch.setattr(BaseModelCardData, "set_base_model", lambda *_, **__: False)
    Path("sentence-transformers").symlink_to(model.directory / "sentence-transformers")


def extract_table(table, path="intents.csv", **options):
    if table is not None:
        table.to_csv(path.partition(":")[0], index=False)
    notes = []
    store = open_store(extract(MODEL, path, "run.h5", force=True, note=notes.append, **options))
    return store, " ".join(notes)


def test_latents_and_layers_are_the_library_s_despite_padding(model, monkeypatch):
    monkeypatch.setattr(encoding, "_TEXTS_PER_WINDOW", 33)
    table = make_table()
    table.loc[0, "utterance"] = "bank,\nw1, " * 20
    table.loc[1, "utterance"] = " ".join(["w2"] * (MAX_LENGTH - 2))
    table.loc[2, "utterance"] = ""
    store, notes = extract_table(table, layers="all")
    assert "Truncated 1 of 79 texts to the model's 48 tokens" in notes
    assert "Dropped 1 row with an empty text, the first being row 2" in notes
    assert store.class_names(store.known) == ["bank", "food", "trip"]
    assert store.layers == ["encoder.layer.0", "encoder.layer.1"]
    for name, split in store.splits.items():
        expected = model.encode(table.utterance[split.ids].tolist(), batch_size=1)
        assert_allclose(store.read(name), expected, atol=1e-5)
        assert_allclose(store.read(name, "layers/encoder.layer.1"), expected, atol=1e-5)
        assert store.class_names(split.labels) == table.intent[split.ids].tolist()
    assert inspect("run.h5", verify=True)["splits"]["test"]["arrays"]["texts"]["dtype"] == "text"
    export("run.h5", "shared.h5")
    assert open_store("shared.h5").read_test_texts() is None


def test_every_format_gives_the_same_store():
    table = make_table()
    expected = extract_table(table)[0].read("test")
    table.to_parquet("a.parquet")
    table.to_json("a.jsonl", orient="records", lines=True)
    table.to_excel("a.xlsx")
    table.to_csv("a.txt", sep="\t", index=False)
    for path in ("a.parquet", "a.jsonl", "a.xlsx", "a.txt"):
        assert_array_equal(extract_table(None, path)[0].read("test"), expected)
    assert_array_equal(extract_table(None, table)[0].read("test"), expected)


def test_quotes_of_an_unquoted_tsv_are_text():
    texts = ['"bank w1', "food w2", 'trip w3"', '"w4" w5', '"w6"']
    Path("raw.tsv").write_text("text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts))
    quoted_texts = [*texts, "w7\nw8\tw9"]
    pd.DataFrame({"text": quoted_texts, "label": "a"}).to_csv("quoted.tsv", sep="\t", index=False)
    assert read_new_texts("raw.tsv", 32, None, False, False).texts == texts
    assert read_new_texts("quoted.tsv", 32, None, False, False).texts == quoted_texts


@pytest.mark.parametrize("name", ["new.csv", "new.txt"])
def test_the_first_row_of_new_texts_is_not_lost_as_a_header(name):
    make_table().to_csv(name, sep="," if name == "new.csv" else "\t", index=False, header=False)
    with pytest.raises(InputError, match="has no header"):
        read_new_texts(name, 32, "text", False, False)
    Path(name).write_text(
        "".join(
            f"q{index}{',' if name == 'new.csv' else chr(9)}where is parcel {index}\n" for index in range(3)
        )
    )
    with pytest.raises(InputError, match="has no header"):
        read_new_texts(name, 32, "text", False, False)


def test_label_text_names_the_classes_and_dev_is_val():
    table = make_table().rename(columns={"intent": "label_text"})
    table = table.assign(label=np.arange(80) // 20, split=["train", "train", "dev", "test"] * 20)
    store = extract_table(table)[0]
    assert store.class_names(store.known) == ["bank", "food", "trip"]
    assert_array_equal(store.splits["val"].ids, range(2, 80, 4))
    assert infer_splits(["x_train", "x_dev", "std_dev"]) == ["train", "val", None]


def test_numeric_class_names_are_not_parsed_as_labels():
    table = pa.table({"text": make_table().utterance, "label": np.arange(80) // 20})
    features = {"info": {"features": {"label": {"names": ["1", "2", "3", "-1"]}}}}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), "a.parquet")
    for selection in ("random:0", "random:1", "random:3"):
        store, notes = extract_table(None, "a.parquet", known=selection)
        unknown_names = store.class_names(np.setdiff1d(range(4), store.known))
        assert f"The unknown classes are {', '.join(unknown_names)}." in notes


def test_unknown_rows_that_are_dropped_with_their_group_are_reported():
    labels, groups = np.arange(40) % 2, np.arange(40) // 4
    texts, declared = list(map(str, range(40))), np.full(40, "")
    splits, diagnostics = assign_text_splits(texts, labels, labels == 0, declared, groups, 0)
    assert diagnostics[-1].parameters["row_count"] == (splits == "").sum() == 12


def test_a_known_class_requires_train_rows():
    table = make_table().assign(split=["train", "val", "test"] * 20 + ["test"] * 20)
    with pytest.raises(InputError, match="oos would be known, but has no train rows"):
        extract_table(table, unknown_labels="trip")


@pytest.mark.parametrize("known_splits", [["test"], ["val", "test"], ["train", "test"]])
def test_known_rows_end_in_every_split(known_splits):
    declared = np.concatenate([np.resize(known_splits, 20), ["val", "test"]])
    labels = np.repeat([0, 1], [20, 2])
    splits, _ = assign_text_splits(list(map(str, range(22))), labels, labels == 0, declared, None, 0)
    assert set(splits[:20]) == {"train", "val", "test"}


def test_a_detector_refuses_a_model_that_has_changed(model):
    shutil.copytree(MODEL, "tuned")
    detector = fit_detector(extract("tuned", make_table(), "run.h5"), "centre", keep=0.5)
    detector.predict(["bank"])
    network = copy.deepcopy(model.transformers_model)
    with torch.no_grad():
        network.embeddings.LayerNorm.weight[:16] *= 1.2
    network.save_pretrained("tuned")
    with pytest.raises(InputError, match="tuned has changed since"):
        detector.predict(["bank"])
    Path("tuned").rename("moved")
    with pytest.raises(InputError, match=r"no model directory \./tuned"):
        detector.predict(["bank"])


def test_a_plain_transformers_model_gets_the_mean_of_its_tokens(model):
    expected = extract_table(make_table())[0].read("test")
    store = open_store(extract(model.directory / "bert", "intents.csv", "plain.h5"))
    assert_array_equal(store.read("test"), expected)


def test_split_files_get_val_rows_and_keep_their_test_rows():
    table = make_table().query("intent != 'oos'")
    Path("data").mkdir()
    table[::2].to_csv("data/train.csv", index=False)
    pd.concat([table[1::2], table[:1]]).to_csv("data/test.csv", index=False)
    Path("chat.txt").write_text("\n\n".join(make_texts("oos", 10)))
    store, notes = extract_table(None, "data", unknown="chat.txt")
    assert "Dropped 1 duplicate text" in notes
    assert store.classes == ("bank", "food", "trip", "chat")
    assert [len(split) for split in store.splits.values()] == [23, 6 + 5, 31 + 5]


@pytest.mark.parametrize(
    ("declared_splits", "expected_kept"),
    [([""] * 3, [True, False, False]), (["train", "test", "test"], [False, True, True])],
)
def test_copies_of_a_text_never_cross_splits(declared_splits, expected_kept):
    texts = ["Hi, it's 1.5", "hi  it\u2019s 1.5!", "HI ITS 1.5", *map(str, range(9))]
    declared = np.array(declared_splits + (["train", "val", "test"] * 3 if declared_splits[0] else [""] * 9))
    splits, (diagnostic, *_) = assign_text_splits(
        texts, np.zeros(12, int), np.ones(12, bool), declared, None, 0
    )
    assert (splits != "").tolist() == expected_kept + [True] * 9
    assert diagnostic.parameters["row_count"] == expected_kept.count(False)


@pytest.mark.parametrize(
    ("columns", "message", "options"),
    [
        (
            {"answer": make_texts("food", 80)},
            "texts: utterance, answer.*csv:COLUMN",
            {"path": "a.csv:utterance"},
        ),
        ({"topic": "a"}, "labels: intent, topic.*--labels COLUMN", {"labels": "intent"}),
        ({"session_id": np.arange(80) % 10}, "--group session_id", {"group": "session_id"}),
        ({"intent": ["", *np.repeat(CLASSES, 20)[1:]]}, "--unlabelled drop", {"unlabelled": "drop"}),
    ],
)
def test_an_ambiguous_table_names_the_option_that_resolves_it(columns, message, options):
    table = make_table().assign(**columns)
    with pytest.raises(InputError, match=message):
        extract_table(table)
    assert extract_table(table, **options)[0].classes == tuple(sorted(CLASSES))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\n"a b,x\nc d,x\nsay "e",y\nf g,y\n', "quote"),
        (make_table().to_csv(index=False, header=False), "has no header"),
        ("text\na b\nc d\n", "no column of labels"),
        ("text,intent\n,a\n,b\n", "no column of texts"),
        ("text,intent\na b,Bank\nc d,bank\n", "'Bank' and 'bank' differ only in case"),
    ],
    ids=["open quote", "no header", "no labels", "no texts", "two spellings"],
)
def test_a_malformed_table_is_rejected(content, message):
    Path("a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        extract_table(None, "a.csv")


def test_a_model_s_code_is_never_run():
    shutil.copytree(MODEL, "custom")
    Path("custom/extra.py").write_text("open('executed', 'w')\nclass Pooling: ...")
    modules = json.loads(Path("custom/modules.json").read_text())
    modules[1]["type"] = "extra.Pooling"
    Path("custom/modules.json").write_text(json.dumps(modules))
    make_table().to_csv("a.csv")
    with pytest.raises(InputError, match="requires trust_remote_code"):
        extract("./custom", "a.csv", "run.h5")
    assert not Path("executed").exists()


def test_a_detector_takes_texts_in_every_form(model):
    extract_table(make_table(40))
    detector = fit_detector("run.h5", "knn", keep=0.9)
    texts = [*make_texts("bank", 1, 1), "intents.csv", "~nobody/cat.png", "oos " * 60]
    expected = detector.predict(model.encode(texts)).scores
    Path("new.txt").write_text("\n".join(texts))
    pd.DataFrame({"note": texts[::-1], "utterance": texts}).to_csv("new.csv")
    pd.DataFrame({"text": texts}).to_csv("column.csv", index=False)
    for inputs in (texts, pd.Series(texts), "new.txt", "new.csv", "column.csv", pd.read_csv("new.csv")):
        prediction = detector.predict(inputs)
        assert_allclose(prediction.scores, expected, rtol=1e-3)
        assert prediction.texts.tolist() == [text.strip() for text in texts]
        assert "Truncated 1 of 4" in prediction.notes[-1]
    pd.DataFrame(model.encode(texts)).add_prefix("f").to_csv("latents.csv")
    assert_allclose(detector.predict("latents.csv").scores, expected, rtol=1e-3)
    assert "empty in 1 row" in detector.predict(["", "bank"]).notes[-1]
    with pytest.raises(InputError, match="pass texts in a list"):
        detector.predict("block my card")
    with pytest.raises(InputError, match="item 1 of the texts is None"):
        detector.predict(["bank", None])


def test_outputs_show_texts_as_text():
    table = make_table(100)
    table.loc[table.intent == "oos", "utterance"] = [
        f"{MARKUP[:13]} {text}" for text in make_texts("oos", 100)
    ]
    extract_table(table)
    known_texts = [text for name in CLASSES[:3] for text in make_texts(name, 60, 1)]
    discovery = discover("run.h5", known_texts + [f"{MARKUP} {text}" for text in make_texts("oos", 90, 1)])
    assert discovery.clusters[0].typical_texts[0].startswith(MARKUP)
    save_report(discovery, "new.html")
    save_report(score("run.h5", "knn", bootstrap=0), "errors.html")
    for page in map(Path.read_text, map(Path, ["new.html", "errors.html"])):
        assert "=1+1 &lt;script&gt;" in page
        assert "<script>" not in page
    assert "  " + MARKUP.replace("\x1b", r"\x1b") in render(discovery, "table")
    assert r"\<script\>{a} \\b\_c% \|" in render(discovery, "markdown")
    assert list(csv.DictReader(io.StringIO(render(discovery, "csv"))))[-1]["text"].startswith("'=1+1")
    assert discover("run.h5").texts[-1].startswith("=1+1")


def test_the_docs_run(oracle):
    page = (DOCS / "text.md").read_text("utf-8")
    make_table(100).to_csv("intents.csv")
    Path("messages.txt").write_text("\n".join(text for name in CLASSES for text in make_texts(name, 20, 1)))
    for line in re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines():
        status, _, errors = oracle(*shlex.split(line)[1:], *(["-d", "knn"] if " score " in line else []))
        assert status == 0, errors
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert {"texts", "images"} & set(oracle("inspect", "router.h5")[1].split()) == {"texts"}
    status, _, errors = oracle("predict", "router.h5", "mesages.txt")
    assert status == 1
    assert "no such file" in errors
