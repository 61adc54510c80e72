"""The scikit-learn estimator."""

import pickle

import numpy as np
import pytest
from helpers import make_dump
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from openset_oracle.featurestore import InputError
from openset_oracle.scoring import OpenSetDetector, load_detector


@pytest.mark.filterwarnings("ignore:keep=0.95 requires", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", ["knn", "mahalanobis", "lof", "iforest"])
def test_estimator_passes_scikit_learn_s_checks(name):
    results = check_estimator(OpenSetDetector(name))
    assert "check_outliers_train" in {
        result["check_name"] for result in results if result["status"] == "passed"
    }


@pytest.mark.parametrize("name", ["knn", "fdbd", "knn+vim", "auto"])
def test_pipeline_keeps_the_known_rows_and_ranks_the_unknown_ones_lower(name, tmp_path):
    dump = make_dump(rows=800, separation=2)
    pipeline = clone(make_pipeline(StandardScaler(), OpenSetDetector(name, keep=0.9)))
    pipeline.fit(dump["train_latents"], np.array(["a", "b", "c"])[dump["train_labels"]])
    latents, is_known = dump["test_latents"], dump["test_labels"] < 3
    assert np.mean(pipeline.predict(latents)[is_known] == 1) == pytest.approx(0.9, abs=0.04)
    assert roc_auc_score(is_known, pipeline.score_samples(latents)) > 0.85
    assert_array_equal(
        pickle.loads(pickle.dumps(pipeline)).score_samples(latents), pipeline.score_samples(latents)
    )
    pipeline[-1].detector_.save(tmp_path / "detector.h5")
    prediction = load_detector(tmp_path / "detector.h5").predict(pipeline[0].transform(latents))
    assert_array_equal(prediction.is_unknown, pipeline.predict(latents) == -1)
    assert set(prediction.nearest) == {"a", "b", "c"}


def test_rows_labelled_minus_one_are_not_learned_as_known():
    dump = make_dump(rows=100, separation=2)
    latents, targets = dump["val_latents"], np.where(dump["val_labels"] < 3, 1, -1)
    search = GridSearchCV(
        OpenSetDetector(), {"detector": ["knn:k=3", "oracle-linear"]}, scoring="roc_auc", cv=2
    )
    assert search.fit(latents, targets).cv_results_["mean_test_score"].min() > 0.9


def test_groups_are_held_out_whole():
    generator = np.random.default_rng(0)
    train, test = (
        generator.normal(size=(200, 8)).repeat(5, axis=0) + generator.normal(0, 0.1, (1000, 8))
        for _ in range(2)
    )
    estimator = OpenSetDetector("knn:k=1", keep=0.9)
    assert np.mean(estimator.fit(train).predict(test) == 1) < 0.5
    assert np.mean(estimator.fit(train, groups=np.arange(1000) // 5).predict(test) == 1) > 0.85


def test_groups_of_unknown_rows_are_all_used():
    dump = make_dump()
    targets = np.where(dump["val_labels"] < 3, 1, -1)
    store = OpenSetDetector()._create_store(dump["val_latents"], targets, np.arange(200), 0)
    assert np.count_nonzero(store.splits["val"].labels == 0) == 80


def test_too_few_rows_for_keep_give_a_warning():
    with pytest.warns(UserWarning, match="more than the 10 calibration rows.* keeps 0.91"):
        OpenSetDetector().fit(make_dump()["train_latents"][:20])


@pytest.mark.parametrize("unknown_label", [-1, None, np.nan])
def test_class_names_may_be_mixed_with_the_unknown_label(unknown_label):
    dump = make_dump(rows=100, separation=2)
    latents, labels = dump["val_latents"], dump["val_labels"].clip(max=3)
    targets = np.array(["a", "b", "c", unknown_label], object)[labels]
    estimator = OpenSetDetector("oracle-linear", unknown_label=unknown_label).fit(latents, targets)
    assert set(estimator.detector_.predict(latents).nearest) == {"a", "b", "c"}
    assert np.mean(estimator.predict(latents[labels == 3]) == -1) > 0.8


@pytest.mark.parametrize(
    ("name", "targets", "cause"),
    [
        ("energy", None, "requires 2 known classes in y; got 1"),
        ("knn", [0, np.nan] * 20, "missing label nan"),
        (["knn", "vim"], None, "must be one name"),
        (len, None, "a function cannot be fitted"),
    ],
)
def test_invalid_detector_or_labels_are_rejected(name, targets, cause):
    with pytest.raises(InputError, match=cause):
        OpenSetDetector(name).fit(make_dump()["train_latents"][:40], targets)
