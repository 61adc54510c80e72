"""The head, the stored logits and the labels must agree."""

import ml_dtypes
import numpy as np
import pytest
from helpers import compute_scores, drop_keys, make_dump
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax, softmax

from openset_oracle.featurestore import InputError
from openset_oracle.scoring import predict, score
from openset_oracle.scoring.validation.logits import find_misordered_classes

PROBABILITY_TRANSFORMS = [
    lambda logits: softmax(logits, axis=1),
    lambda logits: softmax(logits / 5, axis=1).round(2),
    lambda logits: 100 * softmax(logits, axis=1),
    expit,
]
SHIFT_TRANSFORMS = [
    lambda logits: log_softmax(logits, axis=1),
    lambda logits: log_softmax(logits, axis=1).astype(np.float16),
    lambda logits: logits - logits.max(axis=1, keepdims=True),
]


def add_logits(dump, transform=np.asarray, splits=("train", "val", "test")):
    return dump | {
        f"{split}_logits": transform(dump[f"{split}_latents"] @ dump["head_weight"].T + dump["head_bias"])
        for split in splits
    }


@pytest.mark.parametrize("transform", [np.asarray, SHIFT_TRANSFORMS[0], PROBABILITY_TRANSFORMS[0]])
@pytest.mark.parametrize("modify", [np.flipud, np.fliplr, np.zeros_like, np.negative])
def test_head_of_another_model_is_rejected(modify, transform, dump):
    dump = add_logits(dump, transform) | {"head_weight": modify(dump["head_weight"])}
    with pytest.raises(InputError, match="head does not reproduce the train logits"):
        score(dump, "max-logit")
    with pytest.raises(InputError, match="head does not reproduce the train logits"):
        predict(dump, dump["test_latents"])


def test_two_swapped_head_rows_among_many_are_rejected():
    dump = add_logits(make_dump(known=300, rows=1))
    dump["head_weight"][[0, 1]] = dump["head_weight"][[1, 0]]
    with pytest.raises(InputError, match="2 of 300 columns"):
        score(dump, "max-logit")


def test_rounded_logits_and_latents_are_accepted(dump):
    rounded = {
        key: value.astype(ml_dtypes.bfloat16).astype("f4") if key.endswith(("logits", "latents")) else value
        for key, value in add_logits(dump).items()
    }
    assert_allclose(compute_scores(rounded, "energy"), compute_scores(dump, "energy"), atol=0.1)


@pytest.mark.parametrize("name", ["openmax", "energy", "nnguide", "vim"])
@pytest.mark.parametrize("splits", [("train", "val", "test"), ("val", "test"), ("train",)])
def test_temperature_scaled_logits_give_the_same_scores_everywhere(name, splits, dump):
    complete = add_logits(dump, lambda logits: logits / 4)
    scaled, expected = add_logits(dump, lambda logits: logits / 4, splits), compute_scores(complete, name)
    assert_allclose(compute_scores(scaled, name), expected, atol=1e-3)
    latents = dump["test_latents"]
    for inputs in (latents, {"latents": latents, "logits": complete["test_logits"]}):
        assert_allclose(predict(scaled, inputs, name).scores, expected, atol=1e-3)


def test_new_logits_of_another_model_or_form_are_rejected(dump):
    dump = add_logits(dump)
    inputs = {"latents": dump["test_latents"], "logits": dump["test_logits"][:, ::-1]}
    with pytest.raises(InputError, match="does not reproduce the input's logits"):
        predict(dump, inputs, "energy")
    inputs["logits"] = log_softmax(dump["test_logits"], axis=1)
    with pytest.raises(InputError, match="input's logits are log-probabilities"):
        predict(drop_keys(dump, "head"), inputs, "energy")


@pytest.mark.parametrize("transform", PROBABILITY_TRANSFORMS + SHIFT_TRANSFORMS)
def test_transformed_logits_never_reach_a_detector_of_raw_logits(transform, dump):
    transformed = add_logits(dump, transform)
    assert_allclose(compute_scores(transformed, "energy"), compute_scores(dump, "energy"))
    headless = drop_keys(transformed, "head")
    with pytest.raises(InputError, match="probabilities"):
        score(headless, "energy")
    with pytest.raises(InputError, match="probabilities"):
        predict(headless, {"latents": dump["test_latents"], "logits": headless["test_logits"]}, "max-logit")


def test_log_probabilities_serve_softmax_detectors(dump):
    headless = drop_keys(add_logits(dump, SHIFT_TRANSFORMS[0]), "head")
    assert_allclose(compute_scores(headless, "max-softmax"), compute_scores(dump, "max-softmax"), atol=1e-4)


def test_cosine_similarities_are_raw_logits(dump):
    headless = drop_keys(add_logits(dump, lambda logits: 0.3 + logits / 200), "head")
    assert_allclose(compute_scores(headless, "max-logit"), -headless["test_logits"].max(axis=1))


@pytest.mark.parametrize("moved_count", [2, 10])
def test_misordered_classes_are_named(moved_count):
    dump = make_dump(known=40, rows=60, width=16, separation=0.8)
    assert score(dump, "max-logit", bootstrap=0).analyses[0].accuracy > 0.5
    order = np.r_[np.roll(np.arange(moved_count), 1), moved_count:40]
    dump |= {key: dump[key][order] for key in ("head_weight", "head_bias")}
    analysis = score(dump, "max-logit", bootstrap=0).analyses[0]
    diagnostic = next(item for item in analysis.diagnostics if item.code == "accuracy-logit-order")
    assert analysis.accuracy is None
    assert diagnostic.parameters["classes"] == list(map(str, range(moved_count)))
    with pytest.raises(InputError, match=r"columns of 0.* another order"):
        predict(dump, dump["test_latents"])


@pytest.mark.parametrize(("class_count", "row_count"), [(3, 20), (10, 100), (100, 5), (100, 100)])
def test_weak_classifier_is_not_misordered(class_count, row_count):
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(class_count), row_count)
    for _ in range(20):
        guesses = generator.integers(class_count, size=len(labels))
        predicted = np.where(generator.random(len(labels)) < 0.25, labels, guesses)
        predicted[labels == 0] = 1  # The model merges two classes.
        assert not len(find_misordered_classes(labels, predicted))
