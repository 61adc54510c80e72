"""`oracle exposure`, on synthetic images."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import write_images
from inline_runner import InlineRunner

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import Level, render, save_plots, save_report, score
from openset_oracle.studies import exposure, sweep
from openset_oracle.studies.outlier_exposure import selection
from openset_oracle.studies.outlier_exposure.arms import list_subset_sizes
from openset_oracle.studies.outlier_exposure.summary import diagnose_ineffective_training

SMALL_SETTINGS = {
    "width": 0.25,
    "epochs": 6,
    "batch_size": 20,
    "learning_rate": 0.01,
    "precision": "float32",
    "shift": 0,
    "cutout": 0,
}
HARMFUL_CLASS = "=<b>$decoy$"  # The name requires escaping in CSV, HTML and LaTeX.


@pytest.fixture(scope="module", autouse=True)
def image_directories(tmp_path_factory):
    """Half of the target is red, and half is green like the unknowns. So red must score lower than green.

    Some images of the outlier classes a, b and c are green, which trains that ranking. The harmful class is
    red, which trains the opposite one.
    """
    red, green, blue = 200 * np.eye(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("exposure"))
        write_images("data/target", {"red": red, "green": green}, 100)
        write_images("data", {"near": green, "far": green}, 200)
        write_images("outliers", {HARMFUL_CLASS: red}, 60)
        for name in "abc":
            write_images(f"outliers/{name}", {"blue": blue}, 52)
            write_images(f"outliers/{name}", {"green": green}, 8)
        # The subdirectories of a class would be groups, each of which stays in one split.
        for path in list(Path("data/target").glob("*/*.png")):
            path.rename(f"data/target/{path.parent.name}-{path.name}")
        for name in ("red", "green"):
            Path("data/target", name).rmdir()
        yield


def run_study(output_directory, **options):
    defaults = {
        "targets": "target",
        "outliers": f"./outliers:a,b,{HARMFUL_CLASS}",
        "objective": "hsc",
        "settings": SMALL_SETTINGS,
        "on": InlineRunner(),
    }
    return exposure("./data", output_directory, **defaults | options)


def render_unwrapped(summary):
    return " ".join(render(summary).split())


def get_store_path(cell):
    return cell.score_task.dependencies[0].output_path


@pytest.fixture(scope="module")
def result():
    """A study with `HARMFUL_CLASS` among its outliers."""
    return run_study("harmful", select=True)


def test_harmful_class_is_detected_and_not_selected(result):
    summary = result.summary
    harmful_effects = [effect for effect in summary.effects if effect.verdict == "hurts"]
    assert {effect.outlier for effect in harmful_effects} == {HARMFUL_CLASS}
    assert {effect.against for effect in harmful_effects} >= {None, "near"}
    assert HARMFUL_CLASS not in summary.selections[0].classes
    selection_effect = next(effect for effect in summary.effects if effect.comparison == "selected-all")
    assert selection_effect.verdict == "better"
    assert "used the unknown classes of the validation split" in render_unwrapped(summary)


def test_interchangeable_classes_are_not_flagged():
    summary = run_study("interchangeable", outliers="./outliers:a,b,c").summary
    assert len(summary.effects) == 9
    assert all(effect.low < effect.high and effect.verdict is None for effect in summary.effects)
    assert "No class significantly helps or hurts" in render_unwrapped(summary)


def test_effect_equals_the_auroc_difference_of_the_stores(result):
    def compute_aurocs(arm_name, detector="norm"):
        cells = [cell for cell in result.cells if str(cell.trial.arm) == arm_name and cell.split == "test"]
        reports = [score(get_store_path(cell), detector, bootstrap=0) for cell in cells]
        return np.array([report.results[0].auroc for report in reports])

    effects = {(effect.outlier, effect.against): effect.effect for effect in result.summary.effects}
    assert effects["a", None] == pytest.approx((compute_aurocs("all") - compute_aurocs("without a")).mean())
    control = next(level for level in result.summary.levels if level.arm == "untrained")
    assert control.auroc == pytest.approx(compute_aurocs("untrained", "centre").mean())


def test_arms_have_equal_sample_counts_and_the_selection_has_new_seeds(result):
    initial_arms, evaluation_arms = set(), set()
    for cell in result.cells:
        if cell.split == "test":
            provenance = open_store(get_store_path(cell)).provenance
            assert provenance["outlier_classes"] == sorted(cell.trial.classes)
            assert (provenance["curve"]["loss"] == []) == (cell.trial.arm.kind == "untrained")
            arms = initial_arms if provenance["seed"] < 5 else evaluation_arms
            arms.add((cell.trial.arm.kind, provenance["outlier_images"]))
    assert initial_arms == {("all", 120), ("without", 120), ("untrained", 120)}
    sample_count = result.summary.selections[0].samples
    assert evaluation_arms == {(kind, sample_count) for kind in ("all-again", "selected", "random")}


def test_selection_reads_only_val_rows(result, monkeypatch):
    received_runs = []

    def record_runs(runs, min_class_count):
        received_runs.append(runs)
        return []

    monkeypatch.setattr(selection, "find_harmful_candidates", record_runs)
    runner = InlineRunner()
    second_result = run_study("harmful", select=True, on=runner)
    assert (runner.trained_names, runner.scored_names) == ([], [])
    assert "every class is kept" in render(second_result.summary)
    val_cell = next(cell for cell in result.cells if cell.split == "val")
    expected_scores = np.linalg.norm(open_store(get_store_path(val_cell)).read("val"), axis=1)
    scored_rows = received_runs[0][val_cell.trial.arm][val_cell.trial.seed]
    assert scored_rows.scores == pytest.approx(expected_scores, rel=1e-5)


def test_summary_renders_in_every_format(result, tmp_path):
    summary = replace(result.summary, by_class=True)
    assert max(map(len, render(summary).splitlines())) < 80
    assert len(json.loads(render(summary, "json"))["effects"]) == 3 * 3 + 2
    csv_rows = csv.DictReader(render(summary, "csv").splitlines())
    assert f"'{HARMFUL_CLASS}" in {row["outlier"] for row in csv_rows}
    assert r"\$decoy\$" in render(summary, "latex")
    save_report(result.summary, tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text("utf-8")
    assert html.count("<img") == 2
    assert "<b>" not in html
    assert str(Path.cwd()) not in html


def test_alone_and_grown_arms_from_a_file_use_hsc(oracle, result):
    image_root = result.cells[0].score_task.study_directory.parent
    Path("study.toml").write_text(f"""
dataset = "{image_root}/data"
outliers = "{image_root}/outliers:a,b,c"
targets = "target"
seeds = [3, 4, 5]
grow = true
epochs = 1
settings = {{ width = 0.05, lambda = 1 }}
published = [{{ target = "target", without = "a", against = "far", auroc = 0.123 }}]
""")
    runner = InlineRunner()
    file_result = exposure("study.toml", "out", alone=True, on=runner)
    assert len(runner.trained_names) == 3 * (5 + 3 + 2)  # A grown arm of one class is also an alone arm.
    grown_cells = [cell for cell in file_result.cells if cell.trial.arm.size]
    assert {cell.score_task.dependencies[0].options["objective"] for cell in grown_cells} == {"hsc"}
    assert file_result.summary.samples == 60
    plot_names = {path.stem for path in save_plots(file_result.summary, "plots")}
    assert plot_names == {"effects", "effects-by-class-1", "growth"}
    status, output, _ = oracle("exposure", "study.toml", "-o", "out", "--alone")
    assert (status, output) == (0, render(file_result.summary))
    assert "0.123" in output

    damaged_cell = next(cell for cell in file_result.cells if str(cell.trial.arm) == "without b")
    score_path = damaged_cell.score_task.output_path
    score_path.write_bytes(score_path.read_bytes()[:-40])
    assert "is corrupt" in oracle("exposure", "study.toml", "-o", "out", "--alone")[2]
    score_path.unlink()
    effects = exposure("study.toml", "out", alone=True, dry_run=True).summary.effects
    seed_counts = {effect.outlier: effect.seeds for effect in effects if effect.comparison == "left-out"}
    assert seed_counts == {"a": 3, "b": 2, "c": 3}


def test_subset_sizes_grow_geometrically():
    assert list_subset_sizes(9) == [1, 2, 3, 4, 6, 8]


def test_sweep_column_accepts_outliers():
    template = (
        'datasets = "digits"\nknown = "0,1"\nobjectives = ["softmax", "oe"]\n[columns.oe]\noutliers = "{}"'
    )
    Path("sweep.toml").write_text(template.format("./outliers"))
    cells = sweep("sweep.toml", "sweep", dry_run=True).cells
    assert [len(cell.score_task.dependencies) for cell in cells] == [2, 1]
    Path("sweep.toml").write_text(template.format("digits:7"))
    with pytest.raises(InputError, match="tested on other unknown classes"):
        sweep("sweep.toml", "sweep", dry_run=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"outliers": None}, "outliers is required"),
        ({"outliers": "outliers"}, r"For a directory, write \./outliers"),
        ({"outlier_samples": 2}, "2 outliers, for 3 classes"),
        ({"seeds": 2}, "at least 3 seeds; got 2"),
        ({"objective": "compact", "outliers": "./outliers:a,b"}, "at least 3 outlier classes"),
        ({"objective": "softmax"}, "softmax .*outliers"),
        ({"objective": "oe"}, "two known classes"),
        ({"detector": "oracle-binary"}, "must be one detector"),
        ({"detector": "max-logit"}, "requires raw logits"),
        ({"targets": "tarjet"}, "'tarjet'"),
        ({"outliers": "./data:target,far"}, "both known and an outlier"),
    ],
)
def test_invalid_argument_is_reported_before_any_task(options, expected):
    with pytest.raises(InputError, match=expected):
        run_study("rejected", **options)
    assert not Path("rejected").exists()


def test_target_that_training_did_not_improve_is_reported():
    aurocs = {("cat", "all"): 0.6, ("cat", "untrained"): 0.8, ("dog", "all"): 0.9, ("dog", "untrained"): 0.8}
    levels = [Level(target, arm, None, None, None, auroc, 0, 1, 3) for (target, arm), auroc in aurocs.items()]
    (diagnostic,) = diagnose_ineffective_training(levels)
    assert diagnostic.parameters == {"targets": ["cat"]}
    assert not list(diagnose_ineffective_training(levels[2:]))
