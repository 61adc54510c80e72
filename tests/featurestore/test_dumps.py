"""Plain dumps: the accepted variants, and the errors for malformed files."""

import io
import zipfile

import h5py
import numpy as np
import pytest
from helpers import FAST_METHODS, drop_keys, run_python

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.featurestore.classes import resolve_classes
from openset_oracle.scoring import score

CLASS_NAMES = np.array(["ant", "bée", "cat", "dog", "猫"])


def compute_metrics(source):
    return [(result.auroc, result.oscr) for result in score(source, FAST_METHODS, bootstrap=0).results]


def save_hdf5(path, dump, **options):
    with h5py.File(path, "w") as file:
        for key, value in dump.items():
            file.create_dataset(key, data=value, **options)
    return path


@pytest.mark.parametrize(
    "relabel",
    [
        lambda labels: CLASS_NAMES[labels].astype(h5py.string_dtype()),
        lambda labels: np.strings.encode(CLASS_NAMES[labels], "utf-8"),
        lambda labels: labels.astype("f4"),
        lambda labels: labels[:, None].astype(">u2"),
        lambda labels: 10 * labels + 1,
        lambda labels: np.where(labels > 2, -1, labels),
    ],
)
def test_label_encoding_does_not_change_the_metrics(relabel, dump, tmp_path):
    relabeled_dump = dump | {key: relabel(dump[key]) for key in dump if key.endswith("labels")}
    assert compute_metrics(save_hdf5(tmp_path / "dump.h5", relabeled_dump)) == compute_metrics(dump)


def test_container_does_not_change_the_metrics(dump, tmp_path):
    np.savez_compressed(
        tmp_path / "a.npz", **{key: np.asfortranarray(dump[key]) for key in dump}, extra=[None]
    )
    hdf5_path = save_hdf5(tmp_path / "b.h5", dump, compression="gzip")
    assert compute_metrics(tmp_path / "a.npz") == compute_metrics(hdf5_path) == compute_metrics(dump)


def test_matlab_axes_are_reversed_even_when_square(dump, tmp_path):
    dump = dump | {key: dump[key][:12] for key in dump if key.startswith("train")}
    with h5py.File(tmp_path / "dump.mat", "w", userblock_size=512) as file:
        for key, value in dump.items():
            dataset = file.create_dataset(key, data=np.atleast_2d(value.T).astype(float))
            dataset.attrs["MATLAB_class"] = b"double"
    assert compute_metrics(tmp_path / "dump.mat") == compute_metrics(dump)


def test_label_without_a_name_becomes_a_class(dump):
    labels = {key: np.where(dump[key] > 2, -1, dump[key]) for key in dump if key.endswith("labels")}
    assert open_store(dump | labels | {"classes": CLASS_NAMES[:3]}).classes == ("ant", "bée", "cat", "-1")


def test_known_gives_the_order_of_the_logits(dump):
    store = open_store(dump | {"classes": CLASS_NAMES, "known": ["cat", "ant", "bée"]})
    assert store.logit_classes.tolist() == [2, 0, 1]


def test_opening_a_dump_does_not_load_the_importing_package(dump, tmp_path):
    np.savez(tmp_path / "dump.npz", **dump)
    code = """
import sys
from openset_oracle.featurestore import open_store
open_store(sys.argv[1])
print(*sys.modules)
"""
    assert "openset_oracle.featurestore.importing" not in run_python(code, tmp_path / "dump.npz").split()


@pytest.mark.parametrize(
    ("modify_dump", "message"),
    [
        (lambda dump: drop_keys(dump, "val_labels"), "no array named val_labels"),
        (lambda dump: {"features": dump["test_latents"]}, "only: features"),
        (lambda dump: dump | {"test_latents": dump["test_latents"].T}, "Transpose"),
        (
            lambda dump: dump | {"test_latents": dump["test_latents"][:, :5]},
            r"latents are \[12, 12, 5\] wide",
        ),
        (lambda dump: dump | {"test_latents": dump["test_latents"][..., None]}, r"must be \(rows, columns\)"),
        (lambda dump: dump | {"test_latents": dump["test_latents"].astype(str)}, "floating-point"),
        (lambda dump: dump | {"test_latents": np.full((200, 12), np.inf, ">f2")}, "has inf in row 0"),
        (lambda dump: dump | {"test_labels": dump["test_labels"] + 0.5}, r"test_labels has \d\.5 in row 0"),
        (
            lambda dump: dump | {"test_labels": np.eye(5)[dump["test_labels"]]},
            r"test_labels has shape \(200, 5\)",
        ),
        (lambda dump: dump | {"test_labels": CLASS_NAMES[dump["test_labels"]]}, "mix integers and strings"),
        (lambda dump: dump | {"classes": CLASS_NAMES[:4]}, "label 4 is out of range: classes has only 4"),
        (lambda dump: dump | {"known": [0, 1, 1]}, "twice"),
        (lambda dump: dump | {"head_weight": dump["head_weight"].T}, r"must be \(classes, 12\)"),
        (lambda dump: dump | {"classes": CLASS_NAMES.astype(object)}, "classes is a pickled object array"),
    ],
)
def test_malformed_dump_is_rejected(modify_dump, message, dump, tmp_path):
    np.savez(tmp_path / "dump.npz", **modify_dump(dump))
    with pytest.raises(InputError, match=f"dump.npz: .*{message}"):
        score(tmp_path / "dump.npz", FAST_METHODS)


def add_virtual_dataset(file):
    layout = h5py.VirtualLayout((200, 12), "f4")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (200, 12))
    file.create_virtual_dataset("test_latents", layout)


def add_zstd_dataset(file):
    dataset = file.create_dataset(
        "test_latents", (200, 12), "f4", chunks=(200, 12), compression=32015, allow_unknown_filter=True
    )
    dataset.id.write_direct_chunk((0, 0), b"compressed")


@pytest.mark.parametrize(
    ("add_dataset", "message"),
    [
        (add_virtual_dataset, "outside this file"),
        (
            lambda file: file.create_dataset("test_latents", (200, 12), "f4", external="raw"),
            "outside this file",
        ),
        (lambda file: file.update(test_latents=h5py.ExternalLink("other.h5", "x")), "is a link"),
        (
            lambda file: file.create_dataset("test_latents", (10**9, 10**5), "f4", chunks=True),
            "not all of it",
        ),
        (lambda file: file.create_dataset("test_latents", (200, 12), "f4"), "not all of it"),
        (add_zstd_dataset, "zstd. Install the hdf5plugin"),
    ],
)
def test_unavailable_values_are_rejected(add_dataset, message, dump, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("h5py.h5z.filter_avail", lambda code: code != 32015)
    with h5py.File(save_hdf5(tmp_path / "dump.h5", drop_keys(dump, "test_latents")), "r+") as file:
        add_dataset(file)
    with pytest.raises(InputError, match=message):
        open_store(tmp_path / "dump.h5")


def test_npz_whose_header_exceeds_its_data_is_rejected(dump, tmp_path):
    np.savez(tmp_path / "dump.npz", **drop_keys(dump, "test_latents"))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (200, 10**12)}
    )
    with zipfile.ZipFile(tmp_path / "dump.npz", "a") as archive:
        archive.writestr("test_latents.npy", header.getvalue())
    with pytest.raises(InputError, match="holds 0 bytes"):
        open_store(tmp_path / "dump.npz")


@pytest.mark.parametrize("corrupt", [lambda data: data[:9000], lambda data: data[:999] + b"?" + data[1000:]])
def test_corrupt_npz_is_rejected(corrupt, dump, tmp_path):
    path = tmp_path / "dump.npz"
    np.savez(path, **dump)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=r"dump\.npz: the file is damaged"):
        score(path, "max-logit")


def test_classes_are_resolved_by_name_or_index():
    assert resolve_classes("cat, 0,", ["ant", "bee", "cat"]).tolist() == [2, 0]
    assert resolve_classes([1, 2], ["1", "10", "2"]).tolist() == [0, 2]
    assert resolve_classes('"tench, Tinca",ant', ["ant", "bee", "tench, Tinca"]).tolist() == [2, 0]
    invalid_cases = [("0", ["1", "2"]), ("2", ["a", "b"]), ("crane", ["crane", "crane"]), ("", ["a"])]
    for selection, classes in invalid_cases:
        with pytest.raises(InputError):
            resolve_classes(selection, classes)
