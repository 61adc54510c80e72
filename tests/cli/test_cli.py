"""The commands, end to end."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import make_dump, make_oracle_representation

from openset_oracle.reporting.renderers.escaping import escape_latex, escape_markdown, escape_spreadsheet_cell
from openset_oracle.scoring import evaluate

COLUMNS = ["store", "detector", "kind", "auroc", "auroc_low", "auroc_high"]
COLUMNS += ["aupr_in", "aupr_out", "fpr95_in", "fpr95_out", "oscr"]
SCORE = ["score", "a.npz", "--oracle-rep", "all.npz", "-d", "max-logit", "-d", "oracle-binary:trees=20"]


@pytest.fixture(autouse=True)
def write_dumps(tmp_path):
    dump = make_dump() | {"classes": ["=1+1", "[red]b", "c\x1b[2J", "d,e", "f"]}
    np.savez(tmp_path / "a.npz", **dump)
    np.savez(tmp_path / "all.npz", **make_oracle_representation(dump))


def test_every_format_has_the_same_numbers(oracle):
    report = json.loads(oracle(*SCORE, "--format", "json", "--seed", "3")[1])
    results = report["results"]
    assert report["seed"] == 3
    assert [(row["store"], row["kind"]) for row in results] == [
        ("a.npz", "detector"),
        ("a.npz", "oracle"),
        ("all.npz", "oracle"),
    ]
    assert all(row["auroc_low"] <= row["auroc"] <= row["auroc_high"] for row in results)
    rows = list(csv.DictReader(io.StringIO(oracle(*SCORE, "--format", "csv", "--seed", "3")[1])))
    assert [[row[key] for key in COLUMNS] for row in rows] == [
        ["" if row[key] is None else str(row[key]) for key in COLUMNS] for row in results
    ]
    for name in ("table", "markdown", "latex"):
        status, stdout, stderr = oracle(*SCORE, "--format", name, "--seed", "3")
        assert status == 0
        for row in results:
            cells = [
                f"{row['auroc']:.4f}",
                *(f"{row[key]:.3f}" for key in COLUMNS[4:] if row[key] is not None),
            ]
            assert cells in [re.findall(r"\d\.\d+", line) for line in stdout.splitlines()]
        assert "Headroom" in stdout
        assert "Note:" in stderr
        assert "Note:" not in stdout


def test_the_table_fits_a_terminal(oracle):
    stdout = oracle(*SCORE, "-d", "iforest:trees=10,depth=full,reference=val,samples=16", "-d", "paper")[1]
    stdout += oracle(*SCORE[:6], "-d", "oracle-multiclass:trees=100")[1]
    assert re.search(r"AUPR +AUPR +FPR95 +FPR95\n.*in +out +in +out +OSCR", stdout)
    assert max(map(len, stdout.splitlines())) < 80


@pytest.mark.parametrize("name", ["scores.csv", "scores.npz"])
def test_saved_scores_reproduce_the_aurocs(oracle, name):
    results = json.loads(oracle(*SCORE, "--format", "json", "--save-scores", name)[1])["results"]
    if name.endswith("csv"):
        rows = list(csv.DictReader(io.StringIO(Path(name).read_text())))
        saved = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        assert {"'=1+1", "d,e"} < set(saved["label"])
    else:
        saved = dict(np.load(name))
    columns = ["max-logit", "oracle-binary:trees=20", "oracle-binary:trees=20@oracle-rep"]
    aurocs = [evaluate(saved[key].astype(float), saved["unknown"].astype(int)).auroc for key in columns]
    assert aurocs == [row["auroc"] for row in results]
    assert "--force" in oracle(*SCORE, "--save-scores", name)[2]
    assert oracle(*SCORE, "--save-scores", name, "--force")[0] == 0


def test_several_stores(oracle):
    np.savez("b.npz", **make_dump(seed=1))
    report = json.loads(oracle("score", "a.npz", "b.npz", "-d", "lof", "--format", "json")[1])
    assert [row["store"] for row in report["results"]] == ["a.npz", "b.npz"]
    assert (
        report["results"][0]
        == json.loads(oracle("score", "a.npz", "-d", "lof", "--format", "json")[1])["results"][0]
    )


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("score missing.h5", "missing.h5: cannot be opened"),
        ("score .", "cannot be opened"),
        ("score a.npz -d knn2", "no detector 'knn2'"),
        ("score a.npz --format xml", "xml"),
        ("score a.npz --known zebra", "no class 'zebra'"),
        ("score a.npz --threads 0", "threads"),
        ("score a.npz --bootstrap 3", "replicates"),
        ("score a.npz --layer x", "no layer 'x'"),
        ("score a.npz --save-scores a.npz --force", "also an input"),
        ("score a.npz --save-scores missing/s.csv", "no directory missing"),
        ("score a.npz --oracle-rep all.npz -d lof", "Add one"),
        ("score all.npz", "no unknown test rows"),
        ("inspect missing.h5", "missing.h5"),
        ("train digits -o a.npz", "--force"),
        ("train digits -o missing/run.h5", "no directory missing"),
        ("train digit -o run.h5", "neither a directory nor"),
        ("train digits -o run.h5 --known 0,11", "no class '11'"),
        ("train digits -o run.h5 --known 3", "two known classes"),
        ("train digits -o run.h5 --set lr=1", "Did you mean learning_rate"),
        ("train digits -o run.h5 --set epochs", "KEY=VALUE"),
        ("train digits -o run.h5 --objective sofmax", "no objective"),
        ("train digits -o run.h5 --device tpu", "no device"),
        ("train digits -o run.h5 --partition official", "no test images of its own"),
        ("train digits -o run.h5 --set lambda=1", "lambda has no effect on objective softmax"),
        ("train digits", "--output"),
    ],
)
def test_invalid_input_gets_a_one_line_error(oracle, command, cause):
    status, stdout, stderr = oracle(*command.split())
    assert (status > 0, stdout, stderr.count("\n")) == (True, "", 1)
    assert cause in stderr
    assert sorted(path.name for path in Path().iterdir()) == ["a.npz", "all.npz"]


def test_inspect_shows_names_as_text(oracle):
    stdout = oracle("inspect", "a.npz", "--verify")[1]
    assert r"=1+1, [red]b, c\x1b[2J" in stdout
    assert "200 rows, 120 known" in stdout
    assert json.loads(oracle("inspect", "a.npz", "--json")[1])["unknown"] == ["d,e", "f"]


def test_special_characters_are_escaped_for_each_format():
    assert escape_latex(r"a_b&50%\x--y") == r"a\_b\&50\%\textbackslash{}x-{}-y"
    assert escape_markdown("a|<b>\n") == r"a\|\<b\>\\n"
    assert [escape_spreadsheet_cell(text) for text in ("@x", "-1", "-1+2", "cat")] == [
        "'@x",
        "-1",
        "'-1+2",
        "cat",
    ]


def test_list_shows_the_default_settings(oracle):
    assert "lof:k=auto,reference=train" in oracle("score", "--list")[1]


def test_demo_closes_most_of_its_headroom(oracle):
    status, stdout, _ = oracle("demo")
    aurocs = {
        line.split("  ")[1]: float(re.search(r"[01]\.\d{4}", line)[0])
        for line in stdout.splitlines()
        if line.startswith(("  best", "  unlabelled"))
    }
    headroom = aurocs["best oracle"] - aurocs["best detector"]
    assert status == 0
    assert aurocs["unlabelled test rows"] - aurocs["best detector"] > headroom / 3 > 0.005


@pytest.mark.parametrize(
    ("arguments", "module", "extra"),
    [(["demo"], "studies.demo", "demo"), (["train", "digits", "-o", "run.h5"], "training.run", "train")],
)
def test_missing_torch_names_the_smallest_extra(arguments, module, extra, oracle, monkeypatch):
    def raise_import_error(*_, **__):
        raise ModuleNotFoundError(name="torch")

    monkeypatch.setattr(f"openset_oracle.{module}.{arguments[0]}", raise_import_error)
    status, _, error = oracle(*arguments)
    assert status == 1
    assert f"pip install 'openset-oracle[{extra}]'" in error
