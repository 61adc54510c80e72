"""`oracle import`: invalid, ambiguous and unsafe input is rejected, and leaves no store."""

import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
import torch
from helpers import X, Y, assert_import_rejected

from openset_oracle.common.atomic_writes import _make_temporary_path
from openset_oracle.featurestore import InputError, import_features

pytestmark = pytest.mark.usefixtures("in_empty_directory")


class DirectoryCreatingPayload:
    """Unpickling it creates the directory "executed"."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    "save_payload",
    [
        lambda payload: Path("x.pkl").write_bytes(pickle.dumps({"x": X, "note": payload})),
        lambda payload: np.save("x", {"x": X, "note": payload}),
        lambda payload: torch.save({"x": torch.tensor(X), "note": payload}, "x.pt"),
    ],
)
def test_pickle_is_loaded_only_with_allow_pickle(save_payload):
    save_payload(DirectoryCreatingPayload())
    (path,) = Path().iterdir()
    assert_import_rejected("code.*--allow-pickle", path)
    assert not Path("executed").exists()
    import_features(path, "run.h5", allow_pickle=True)
    assert Path("executed").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": X, "labels": Y}, "cannot determine which rows are unknown. The labels are: 0, 1, 2"),
        ({"train": (X, Y - 1), "test": (X + 1, Y - 1)}, "cannot determine which rows are unknown"),
        ({"source": X, "labels": Y, "unknown_labels": "7"}, "no row has the label '7'"),
        ({"source": X, "labels": Y[1:], "known": 0}, "299 rows, but there are 300"),
        ({"source": X.T, "labels": Y, "known": 0}, "add --transpose"),
        ({"source": {"a": X, "b": X}}, r"candidates for the latents.*: a \(300 x 6\), b \(300 x 6\)"),
        ({"source": {"x": X, "y": Y, "label": Y}}, "several candidates for the labels"),
        ({"source": {"x": X}, "labels": "kind"}, "has no array 'kind'"),
        ({"source": np.c_[X, Y]}, "only integers in column 6.*--latents '0..5'"),
        ({"source": X, "labels": np.where(Y, "a", ""), "known": "a"}, "no label for 100 rows"),
        ({"train": X, "test": X[:, :5]}, "same width"),
        ({"train": X, "unknown": X + 1}, "no test rows of the known classes"),
        ({"train": X, "test": X + 1, "labels": Y}, "name the rows that each file belongs to"),
        ({"train": X, "test": X + 1, "labels": {"tset": Y}}, "names 'tset'"),
        ({"train": X, "test": X + 1, "group": {"train": Y, "test": Y}}, "share groups"),
        ({"source": X, "split": np.where(Y, "train", "holdout")}, "'holdout' as the split of row 0"),
        ({"source": X, "labels": Y, "known": "0,1", "logits": X}, "6 logit columns for 2 known classes"),
        ({"source": X, "labels": Y, "known": "0,1", "head": X[:2, :5]}, r"shape \(classes, 6\)"),
        ({"source": {"x": X, "head_weight": X[:2, :5]}}, r"head_weight has shape \(2, 5\).*--head none"),
        ({"source": X, "bias": np.ones(2)}, "--bias requires a head"),
        ({"source": X, "labels": Y, "known": "0,1", "group": Y}, "too few groups"),
        ({"source": np.where(np.arange(300)[:, None] == 77, np.nan, X)}, "nan in row 77"),
        ({"source": np.broadcast_to(np.float32(1), (10**9, 8))}, "limit is 100,000,000 rows"),
        ({"source": "missing.npy"}, "no such file"),
    ],
)
def test_invalid_input_is_rejected(options, message):
    assert_import_rejected(message, **options)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.h5", "x.pt", "x.safetensors", "x.mat", "x.parquet"])
def test_truncated_file_is_named_in_the_error(name):
    np.save("x", X)
    np.savez("x", X)
    with h5py.File("x.h5", "w") as file:
        file["features"] = X
    torch.save(torch.tensor(X), "x.pt")
    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    scipy.io.savemat("x.mat", {"X": X})
    pd.DataFrame(X, columns=list("abcdef")).to_parquet("x.parquet")
    os.truncate(name, Path(name).stat().st_size // 2)
    assert_import_rejected(f"{name}: .*damaged", name)


def test_insufficient_disk_space_is_detected_before_writing(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=1000))
    assert_import_rejected("its disk has", X)
    stale_path = _make_temporary_path(Path("run.h5"))
    stale_path.touch()
    with pytest.raises(InputError, match=f"delete {stale_path}"):
        import_features(X, "run.h5")
