import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score

from openset_oracle.common.errors import InputError
from openset_oracle.scoring import score, summarise

LABELS = np.arange(200) % 5


def create_member(seed):
    """Return a dump with 3 known and 2 unknown classes."""
    logits = 2 * np.random.default_rng(seed).normal(size=(200, 3)) + 4 * np.eye(5, 3)[LABELS]
    return {
        "test_latents": logits.astype("f4"),
        "test_logits": logits.astype("f4"),
        "test_labels": LABELS,
        "test_ids": np.array([f"image-{index}" for index in range(200)]),
        "known": np.arange(3),
    }


def test_rows_match_their_formulas_whatever_the_order_of_rows_and_columns():
    members = [create_member(seed) for seed in range(3)]
    logits = np.array([member["test_logits"] for member in members], np.float64)
    probabilities = softmax(logits, axis=2)
    mean = probabilities.mean(axis=0)
    expected_scores = {
        "mean-softmax": -mean.max(axis=1),
        "mean-logits": -softmax(logits.mean(axis=0), axis=1).max(axis=1),
        "predictive-entropy": entropy(mean, axis=1),
        "mutual-information": entropy(mean, axis=1) - entropy(probabilities, axis=2).mean(axis=0),
    }
    members[1] = {key: values[::-1] for key, values in members[1].items()}
    members[1]["test_logits"] = members[1]["test_logits"][:, ::-1]  # `known` is reversed too.

    report = score(members, "max-softmax", ensemble=True, bootstrap=100)

    analysis = report.analyses[-1]
    assert [result.detector for result in analysis.results] == list(expected_scores)
    for result in analysis.results:
        assert_allclose(result.auroc, roc_auc_score(LABELS > 2, expected_scores[result.detector]), atol=2e-4)
        assert result.auroc_low < result.auroc < result.auroc_high
    assert analysis.accuracy == (mean.argmax(axis=1) == LABELS)[LABELS < 3].mean()
    without_ensemble = score(members, "max-softmax", bootstrap=100)
    assert summarise(report).as_dict() == summarise(without_ensemble).as_dict()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"known": np.array([0, 1, 3])}, "only one has logits for 2.* 3"),
        ({"test_ids": np.arange(200)}, "their ids differ"),
        ({"test_labels": np.sort(LABELS)}, "their labels differ"),
        ({"test_logits": np.ones((200, 4))}, "4 logit columns for 3 known classes"),
        (create_member(0), "have the same logits"),
    ],
)
def test_mismatched_stores_are_rejected_with_the_cause(changes, message):
    with pytest.raises(InputError, match=message):
        score([create_member(0), create_member(1) | changes], "max-logit", ensemble=True, bootstrap=0)


def test_ensemble_has_the_temperature_that_only_the_val_logits_of_a_member_show(dump):
    logits = {
        split: dump[f"{split}_latents"] @ dump["head_weight"].T + dump["head_bias"]
        for split in ("val", "test")
    }
    scaled_dump = dump | {"val_logits": logits["val"] / 4}
    actual, expected = (
        score([dump, member], "max-softmax", ensemble=True, bootstrap=0).analyses[-1].results[0].scores
        for member in (scaled_dump, scaled_dump | {"test_logits": logits["test"] / 4})
    )
    assert_allclose(actual, expected, atol=1e-3)


def test_command_prints_and_compares_the_ensemble(oracle):
    for seed in range(2):
        np.savez(f"seed{seed}", **create_member(seed))
    command = ["score", "seed0.npz", "seed1.npz", "-d", "max-softmax", "--ensemble", "--bootstrap", "50"]

    status, output, _ = oracle(*command, "--by-class", "--save-scores", "scores.csv")
    assert status == 0
    assert "Members: seed0.npz" in output

    _, output, _ = oracle(*command, "--compare", "ensemble@mean-softmax", "--format", "json")
    document = json.loads(output)
    assert document["stores"][-1]["members"] == ["seed0.npz", "seed1.npz"]
    assert all(row["difference"] < 0 for row in document["differences"] if row["store"] != "ensemble")

    assert "at least two stores" in oracle("score", "seed0.npz", "--ensemble")[2]
    assert "Omit one" in oracle(*command, "--totals")[2]
