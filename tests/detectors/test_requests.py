"""Parsing requests, and checking the inputs that they require."""

import dataclasses
import functools

import pytest
from helpers import compute_scores, drop_keys, run_python
from numpy.testing import assert_allclose

from openset_oracle.detectors.registry import METHODS
from openset_oracle.detectors.requests import parse_requests
from openset_oracle.featurestore import InputError
from openset_oracle.scoring import score


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lof:n=3", "no setting 'n'.* k, reference"),
        ("lof:k=0", "integer from 1"),
        ("lof:k=2,k=3", "set twice"),
        ("lof:reference=test", "train or val"),
        ("iforest:depth=deep", "or full"),
        ("max_logit", "Did you mean max-logit"),
        ("msp", "Did you mean max-softmax"),
        ("react:percentile=101", "a number from 0 to 100"),
        ("energy:temperature=nan", "a number from"),
        ("knn:normalize=maybe", "true or false"),
        ("lof,iforest", "its own -d"),
        ("paper:k=2", "group takes no settings"),
    ],
)
def test_invalid_request_is_rejected(text, message, dump):
    with pytest.raises(InputError, match=message):
        score(dump, text)


def test_request_declares_whether_it_fits_on_val():
    expected = {
        "max-logit": False,
        "knn": False,
        "knn:reference=val": True,
        "temperature": True,
        "temperature:reference=train": False,
        "oracle-linear": True,
    }
    assert {request.text: request.fits_on_val for request in parse_requests(expected)} == expected


def test_default_settings_do_not_import_pydantic():
    code = """
import sys
import numpy as np
from openset_oracle.scoring import score
train, test = np.random.default_rng(0).normal(size=(2, 40, 3))
dump = {"train_latents": train, "train_labels": [0] * 40, "test_latents": test, "test_labels": [0, 1] * 20}
score(dump, "centre", bootstrap=0)
print("pydantic" in sys.modules)
"""
    assert run_python(code).strip() == "False"


def test_method_with_missing_inputs_is_skipped_or_rejected(dump):
    diagnostics = {diagnostic.code: diagnostic for diagnostic in score(dump, "all").analyses[0].diagnostics}
    assert "ash, scale: it requires latents with no value below 0" in str(
        diagnostics["skipped-negative-latents"]
    )
    for text, cause in [
        ("vim", "no head"),
        ("temperature", "no logits"),
        ("kl-matching:reference=val", "no logits"),
    ]:
        with pytest.raises(InputError, match=f"{text} cannot run: .*{cause}"):
            score(drop_keys(dump, "head"), text)
    with pytest.raises(InputError, match="try reference=train"):
        score(drop_keys(dump, "val"), "temperature")


@pytest.mark.parametrize("name", ["react", "nnguide", "openmax"])
def test_required_inputs_are_checked_before_fitting(name, dump, monkeypatch):
    @functools.wraps(METHODS[name].fit)
    def fail_fit(context, **parameters):
        pytest.fail("fit was called")

    monkeypatch.setitem(METHODS, name, dataclasses.replace(METHODS[name], fit=fail_fit))
    # Only the test rows have logits.
    with pytest.raises(InputError, match="no head"):
        score(drop_keys(dump, "head") | {"test_logits": dump["test_latents"][:, :3]}, name)


@pytest.mark.parametrize("name", ["temperature", "openmax", "she"])
def test_permuted_logit_columns_require_the_known_array(name, dump):
    order = [2, 0, 1]
    permuted = dump | {key: dump[key][order] for key in ("head_weight", "head_bias")}
    assert_allclose(compute_scores(permuted | {"known": order}, name), compute_scores(dump, name), atol=1e-4)
    with pytest.raises(InputError, match="order of the logit columns contradicts the labels"):
        score(permuted, name)
