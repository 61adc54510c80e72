"""Studies whose unknowns are other data sets."""

import csv
import io
import json
import re
import statistics
from pathlib import Path

import numpy as np
import pytest
from image_files import write_files, write_pixels
from inline_runner import InlineRunner
from sklearn.metrics import roc_auc_score, roc_curve

from openset_oracle.common.errors import InputError
from openset_oracle.datasets import built_in, loader
from openset_oracle.featurestore import open_store
from openset_oracle.scoring import render, score, summarise
from openset_oracle.scoring.tuning.trials import Trial
from openset_oracle.studies import sweep
from openset_oracle.studies.sweeps.config import read_sweep_config
from openset_oracle.training.config import make_recipe

STUDY = """
datasets = ["./photos"]
seeds = [0, 1]
epochs = 1
settings = { width = 0.1 }
detectors = ["max-logit", "gen"]
tune = true
bootstrap = 0
credit = "a paper"

[unknown]
near = ["./noise", "tin"]
far = ["./test_list.txt"]

[published.softmax]
accuracy = [0.95, 0.003]
max-logit = { near = [0.88, 0.01], noise = 0.87 }
"""


@pytest.fixture(autouse=True)
def study_files(in_empty_directory):
    write_files(f"photos/{name}/{index}.png" for name in "ab" for index in range(30))
    write_files(f"{name}/{index}.png" for name in ("noise/c", "noise/d", "listed") for index in range(8))
    for index in range(8):
        write_pixels(f"flat/{index}.png", np.full((8, 8), 30 * index, "u1"))
    Path("test_list.txt").write_text("".join(f"listed/{index}.png -1\n" for index in range(8)))
    Path("study.toml").write_text(STUDY)


def run_study(**arguments):
    runner = InlineRunner()
    result = sweep("study.toml", "study", on=runner, **arguments)
    assert not result.failures
    return result, runner


def index_totals(summary, detector="max-logit"):
    return {
        (total.unknown, total.metric): total for total in summary.set_totals if total.detector == detector
    }


def test_totals_match_scikit_learn_and_a_later_set_retrains_nothing():
    result, runner = run_study()
    totals = index_totals(result.summary)
    assert len(runner.trained_names) == 2
    assert (totals["tin", "auroc"].mean, totals["near", "auroc"].missing_sets) == (None, ("tin",))
    table = render(result.summary, "table")
    assert re.search(r"n/a +†[\d.]+ ± [\d.]+ ", table)
    assert max(map(len, table.splitlines())) < 80
    for format_name in ("table", "markdown", "latex"):
        text = " ".join(render(result.summary, format_name).split())
        for expected in (
            "near lacks tin",
            "tuned on val unknowns",
            "Published: a paper",
            "unknown as the positive",
        ):
            assert expected in text

    result, runner = run_study(sources={"tin": "flat"})
    assert runner.trained_names == []
    assert "†" not in render(result.summary, "table")
    totals = index_totals(result.summary)
    report = score(
        [cell.score_task.dependencies[0].output_path for cell in result.cells], "max-logit", bootstrap=0
    )
    for name, prefix in [("noise", "noise/"), ("tin", "flat"), ("test_list", "test_list")]:
        aurocs, fprs = [], []
        for analysis in report.analyses:
            rows = ~analysis.is_unknown | np.strings.startswith(analysis.labels, prefix)
            inputs = analysis.is_unknown[rows], analysis.results[0].scores[rows]
            false_positive_rates, true_positive_rates, _ = roc_curve(*inputs, drop_intermediate=False)
            aurocs.append(roc_auc_score(*inputs))
            fprs.append(false_positive_rates[np.argmax(true_positive_rates >= 0.95)])
        for metric, values in [("auroc", aurocs), ("fpr95_out", fprs)]:
            total = totals[name, metric]
            assert (total.mean, total.std) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
    near = totals["near", "auroc"]
    assert near.mean == pytest.approx(
        statistics.fmean(totals[name, "auroc"].mean for name in ("noise", "tin"))
    )
    assert (near.published, near.published_std, totals["near", "fpr95_out"].published) == (0.88, 0.01, None)
    assert index_totals(summarise(report))["flat", "auroc"].mean == totals["tin", "auroc"].mean

    assert near.as_dict() in json.loads(render(result.summary, "json"))["unknown_sets"]
    csv_rows = csv.DictReader(io.StringIO(render(result.summary, "csv")))
    assert ("near", "auroc", str(near.std)) in [
        (row["unknown"], row["metric"], row["std"]) for row in csv_rows
    ]


def test_sets_whose_directories_have_the_same_name_are_not_pooled():
    write_files(f"other/noise/{name}/{index}.png" for name in "ef" for index in range(8))
    totals = index_totals(run_study(seeds=[0], sources={"tin": "other/noise"})[0].summary)
    assert [totals[name, "auroc"].stores for name in ("noise", "tin")] == [1, 1]


def test_only_the_val_rows_of_val_unknown_tune_and_the_latex_states_the_protocol(monkeypatch):
    Path("study.toml").write_text(f'val_unknown = "tin"\n{STUDY}')
    summary = run_study(seeds=[0], settings={"width": 0.05})[0].summary
    assert index_totals(summary, "gen")["noise", "auroc"].tuned_on is None
    latex = render(summary, "latex")
    for expected in ("tuning requires tin", "recipe: width=0.05", "Train rows: 36", "known 12; noise 8"):
        assert sum(expected in line for line in latex.splitlines() if not line.startswith("%")) == 2

    val_classes, find_best = set(), Trial.find_best

    def record_classes(trial, candidates):
        val_classes.update(trial.data.classes.names[label] for label in trial.rows.labels)
        return find_best(trial, candidates)

    monkeypatch.setattr(Trial, "find_best", record_classes)
    summary = run_study(seeds=[0], settings={"width": 0.05}, sources={"tin": "flat"})[0].summary
    assert val_classes == {"a", "b", "flat"}
    results = {row["detector"]: row for row in summary.as_dict()["results"]}
    assert results["gen"]["choices"].startswith("gamma=")
    assert "Val unknowns: only tin" in render(summary, "latex")

    Path("study.toml").write_text(f'val_unknown = "near"\n{STUDY}')
    with pytest.raises(InputError, match="val_unknown must name sets"):
        run_study()


def test_a_built_in_set_that_cannot_be_downloaded_leaves_a_gap(monkeypatch):
    def fail_download(*arguments, **keywords):
        raise OSError("no network")

    monkeypatch.setattr(built_in, "_open_torchvision_splits", fail_download)
    Path("study.toml").write_text(STUDY.replace('"tin"', '"svhn"'))
    summary = run_study(seeds=[3], data_dir="cache")[0].summary
    assert index_totals(summary)["svhn", "auroc"].mean is None
    assert summary.provenance["seeds"] == [3]
    assert any("svhn is missing" in note and "no network" in note for note in summary.notes)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"tni": "flat"}, "has no data set 'tni'"),
        ({"tin": "absent"}, "absent does not exist"),
        ({"tin": "photos"}, "already contains photos"),
        ({"photos": "none"}, "only an unknown set"),
        ({"noise": "none", "test_list": "none"}, "none of the unknown sets is available"),
    ],
)
def test_an_invalid_source_is_rejected_before_training(sources, message):
    with pytest.raises(InputError, match=message):
        run_study(sources=sources)
    assert not Path("study/stores").exists()


@pytest.mark.parametrize("dataset", ["cifar10", "cifar100"])
def test_openood_studies_have_its_recipe_and_a_published_mean_for_each_detector(dataset):
    config = read_sweep_config(f"openood-{dataset}")
    options = config.columns[0].options
    recipe = make_recipe(options["recipe"], "softmax", dataset, options["settings"])
    assert (recipe.network, recipe.epochs, recipe.batch_size, recipe.shift * 32) == ("resnet18", 100, 128, 4)
    assert not any([recipe.warmup, recipe.cutout, recipe.distort, recipe.label_smoothing, recipe.min_steps])
    assert (config.known, options["partition"], len(config.unknown.locations)) == (["all"], "openood", 6)
    assert config.unknown.val_names == ["tin"]
    for detector in config.detectors:
        assert {("softmax", detector, "near"), ("softmax", detector, "far")} <= config.published.keys()


def test_a_worker_loads_each_unknown_set_once_for_all_its_tasks(monkeypatch):
    loaded_names, load_images = [], loader.load_images

    def record_name(name, **options):
        loaded_names.append(Path(name).name)
        return load_images(name, **options)

    monkeypatch.setattr(loader, "load_images", record_name)
    run_study(detectors=["max-logit"])
    assert loaded_names.count("noise") == 2  # Once to plan, and once for both seeds.


def test_network_scores_are_added_without_retraining():
    run_study(seeds=[0])
    result, runner = run_study(seeds=[0], detectors=["odin", "gram"])
    assert not runner.trained_names
    for detector in ("odin", "gram"):
        assert 0 <= index_totals(result.summary, detector)["far", "auroc"].mean <= 1

    with pytest.raises(InputError, match="Pass odin:epsilon=0 to --scores"):
        run_study(detectors=["odin:epsilon=0"])

    Path("study.toml").write_text(f'scores = "mc-dropout:samples=2"\n{STUDY}')
    with pytest.raises(InputError, match="mc-dropout requires a dropout module"):
        run_study()


def test_partition_of_the_unknown_sets_is_not_cached_with_the_training():
    write_files(
        f"own/{split}/{name}/{index}.png"
        for split in ("train", "val", "test")
        for name in "ab"
        for index in range(4)
    )
    test_ids = []
    for seed in (0, 5):
        Path("study.toml").write_text(
            f'datasets = "./own"\nunknown = ["./noise"]\nepochs = 0\ndetectors = "max-logit"\n'
            f"partition_seed = {seed}"
        )
        (cell,) = run_study()[0].cells
        test_ids.append(set(open_store(cell.score_task.dependencies[0].output_path).splits["test"].ids))
    assert test_ids[0] != test_ids[1]
    assert len(list(Path("study/stores").glob("*.h5"))) == 3
