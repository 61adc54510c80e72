"""The head that is fitted on frozen latents, and scikit-learn models as heads."""

from dataclasses import replace

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from openset_oracle.common.progress import SILENT
from openset_oracle.featurestore import InputError, import_features, linear_head
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.linear_head import add_fitted_head, fit_head
from openset_oracle.featurestore.schema import Split, Store
from openset_oracle.scoring import predict, score


def make_pretrained_store(known_count, classes="abcd"):
    generator, labels = np.random.default_rng(0), np.arange(240) % 4
    splits = {}
    for name in ("train", "val", "test"):
        latents = (generator.normal(size=(240, 6)) + 3 * np.eye(6)[labels]).astype("f4")
        mask = (labels < known_count) | (name != "train")
        splits[name] = Split(labels[mask], {"latents": Array.from_values(latents[mask])})
    store = Store(
        "run.h5", tuple(classes), splits, np.arange(known_count), provenance={"pretrained": "timm/x"}
    )
    return add_fitted_head(store, SILENT)


def test_head_matches_scikit_learn():
    store = make_pretrained_store(4)
    latents, labels = store.read("train"), store.splits["train"].labels
    inputs = (latents - latents.mean(axis=0)) / latents.std(axis=0)
    expected = (
        LogisticRegression(alpha=2e-4 * len(labels), tol=1e-8).fit(inputs, labels).predict_proba(inputs)
    )
    weight, bias = fit_head(latents, labels, 4, SILENT)
    assert_allclose(softmax(latents @ weight.T + bias, axis=1), expected, atol=5e-3)


def test_fewer_known_classes_give_the_results_of_a_new_extraction():
    store, expected_store = make_pretrained_store(3), make_pretrained_store(2)
    actual, expected = score(store, "max-logit", known="b,a"), score(expected_store, "max-logit")
    assert actual.analyses[0].results[0].auroc == expected.analyses[0].results[0].auroc
    rows = store.read("test")
    assert_allclose(
        predict(store, rows, detector="max-logit", known="a,b").scores,
        predict(expected_store, rows, detector="max-logit").scores,
    )
    assert score(store, "mahalanobis", known="a").analyses[0].known == ["a"]


def test_class_that_the_encoder_was_trained_on_stays_known():
    trained_store = replace(make_pretrained_store(3), provenance={})
    for store in (trained_store, make_pretrained_store(3, ["a", "b", "n01440764", "d"])):
        with pytest.raises(InputError, match="the encoder was trained on"):
            score(store, "max-logit", known="a,b")


def make_rows(names=("cat", "dog", "ant")):
    """Return the arguments of an import, with columns whose units differ by a factor of a million."""
    generator, indices = np.random.default_rng(0), np.arange(300) % len(names)
    train, test = (
        (generator.normal(size=(300, 4)) + 4 * np.eye(4)[indices]) * [1e-3, 1, 1, 1e3] for _ in "ab"
    )
    labels = np.array(names)[indices]
    return {"train": {"X": train, "y": labels}, "test": {"X": test, "y": labels}, "unknown": -test[:50]}


def compute_logits(store):
    return store.read("test")[:300] @ store.head.weight.T + store.head.bias


def test_import_fits_a_head_that_changes_no_other_detector():
    store, headless = import_features(**make_rows()), import_features(**make_rows(), head="none")
    assert headless.head is None
    report, headless_report = score(store, ["knn", "max-logit"]), score(headless, "knn")
    assert report.analyses[0].accuracy > 0.98
    assert np.array_equal(report.results[0].scores, headless_report.results[0].scores)
    assert "Not checked: that the encoder was trained on no unknown class." in report.notes()


def test_large_import_fits_on_a_sample_or_not_at_all(monkeypatch):
    notes = []
    monkeypatch.setattr(linear_head, "_SAMPLE_VALUE_COUNT", 40)
    monkeypatch.setattr(linear_head, "_MIN_SAMPLE_ROWS_PER_CLASS", 20)
    store = import_features(**make_rows(), note=notes.append)
    assert (compute_logits(store).argmax(axis=1) == store.splits["test"].labels[:300]).mean() > 0.95
    monkeypatch.setattr(linear_head, "_MAX_SAMPLE_VALUE_COUNT", 200)
    assert import_features(**make_rows(), note=notes.append).head is None
    assert "on 60 train rows" in notes[0]
    assert notes[1].startswith("No head was fitted")


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (("cat", "dog", "ant"), {"known": "dog,ant,cat"}),
        (("10", "9", "2"), {}),
        ((2.0, 0.0, 1.0), {"classes": ["z", "y", "x"]}),
        ((True, False), {}),
    ],
)
def test_scikit_learn_head_has_the_model_s_probabilities(names, options, tmp_path):
    rows = make_rows(names)
    model = LogisticRegression(solver="newton-cholesky").fit(*rows["train"].values())
    joblib.dump(model, tmp_path / "model.joblib")
    expected = model.predict_proba(rows["test"]["X"])[
        np.arange(300), model.classes_.searchsorted(rows["test"]["y"])
    ]
    for head in (model, tmp_path / "model.joblib"):
        store = import_features(**rows, head=head, allow_pickle=True, **options)
        columns = [store.logit_classes.tolist().index(label) for label in store.splits["test"].labels[:300]]
        assert_allclose(softmax(compute_logits(store), axis=1)[np.arange(300), columns], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "names", "cause"),
    [
        (RandomForestClassifier(2), ("cat", "dog", "ant"), "not a fitted linear classifier"),
        (make_pipeline(StandardScaler(), RidgeClassifier()), ("cat", "dog", "ant"), "pass the last step"),
        (SVC(kernel="linear"), ("cat", "dog", "ant"), "each pair of classes"),
        (RidgeClassifier(), ("cat", "dog", "bee"), "fitted on the classes bee, cat"),
    ],
)
def test_other_scikit_learn_models_are_rejected(model, names, cause):
    latents, labels = make_rows(names)["train"].values()
    with pytest.raises(InputError, match=cause):
        import_features(**make_rows(), head=model.fit(latents / latents.std(axis=0), labels))


def test_wider_known_classes_refit_an_import_s_head():
    rows = make_rows()
    store = import_features(train=rows["train"], val=rows["test"], known="cat,dog")
    assert set(predict(store, rows["test"]["X"], known="cat,dog,ant").nearest) == {"cat", "dog", "ant"}
