"""Files in the format that torch wrote before version 1.6."""

import pickle
from pathlib import Path

import pytest
import torch
from helpers import X, Y, compute_fingerprint

from openset_oracle.extraction.pretrained import load_pretrained
from openset_oracle.featurestore import InputError, import_features

pytestmark = pytest.mark.usefixtures("in_empty_directory")


@pytest.fixture
def load_error():
    """Write x.pt in the pre-zip format, and return the error of loading it with weights_only=True."""
    torch.save({"emb": torch.tensor(X), "y": torch.tensor(Y)}, "x.pt", _use_new_zipfile_serialization=False)
    try:
        torch.load("x.pt", weights_only=True)
    except pickle.UnpicklingError as error:
        return error
    pytest.skip("this torch loads the pre-zip format with weights_only=True")


def test_pre_zip_file_requires_allow_pickle(load_error):
    with pytest.raises(InputError, match=r"pre-zip format.*--allow-pickle.*torch\.save") as error_info:
        import_features("x.pt", known=[0, 1])
    assert "damaged" not in str(error_info.value)
    expected = compute_fingerprint(import_features(X, labels=Y, known=[0, 1]))
    assert compute_fingerprint(import_features("x.pt", known=[0, 1], allow_pickle=True)) == expected


@pytest.mark.parametrize("content", [b"not a torch file", bytes(2048)], ids=["text", "zeros"])
def test_damaged_file_is_not_reported_as_pre_zip(content):
    Path("x.pt").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        import_features("x.pt", known=[0, 1])


def test_pre_zip_pretrained_weights_are_not_reported_as_a_network_error(load_error, monkeypatch):
    def raise_load_error(*_, **__):
        raise load_error

    monkeypatch.setattr("timm.create_model", raise_load_error)
    with pytest.raises(InputError, match="not in torch's zip format"):
        load_pretrained("timm/resnet18")
