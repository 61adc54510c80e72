"""Export to a smaller store or a plain dump, the seal, and the content fingerprint."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
from helpers import FAST_METHODS, ROOT, compute_fingerprint, make_dump, make_trained_store
from numpy.testing import assert_array_equal

from openset_oracle.featurestore import InputError, export, inspect, open_store, write_store
from openset_oracle.scoring import score

VERSION_1_PATH = ROOT / "tests/featurestore/stores/version1.h5"


def test_export_and_inspect_print_the_same_fingerprint(oracle, tmp_path):
    dump = make_dump(rows=100, width=64)
    write_store(make_trained_store(dump), "run.h5")
    exit_code, export_output, _ = oracle("export", "run.h5", "-o", "small.h5")
    inspect_output = oracle("inspect", "small.h5", "--verify")[1]
    assert exit_code == 0
    assert export_output.split() == inspect_output.split()[-2:]
    assert "every byte" in inspect_output
    assert (tmp_path / "small.h5").stat().st_size < 0.6 * (tmp_path / "run.h5").stat().st_size
    with h5py.File("small.h5") as file:
        assert_array_equal(file["test/latents"], dump["test_latents"].astype("f2"), strict=True)
    assert "also an input" in oracle("export", "run.h5", "-o", "run.h5", "--force")[2]


def test_export_drops_only_reconstructions(tmp_path):
    exported = open_store(export(VERSION_1_PATH, tmp_path / "small.h5"))
    assert not exported.has_array("test", "reconstructions")
    assert exported.layers == ["before"]
    assert_array_equal(exported.trained_ids, open_store(VERSION_1_PATH).trained_ids)
    exact_path = export(VERSION_1_PATH, tmp_path / "exact.h5", float16=False, reconstructions=True)
    assert compute_fingerprint(exact_path) == compute_fingerprint(VERSION_1_PATH)


@pytest.mark.parametrize("name", ["dump.npz", "dump.h5"])
def test_plain_dump_scores_like_its_store(name, dump, tmp_path):
    groups = {f"{split}_groups": dump[f"{split}_ids"] // 4 for split in ("train", "val", "test")}
    store = replace(
        open_store(dump | groups | {"known": [2, 0, 1], "classes": list("aé猫de")}), one_vs_rest=True
    )
    path = export(store, tmp_path / name, plain=True)
    assert open_store(path).format_version is None
    assert compute_fingerprint(path) == compute_fingerprint(store)
    assert score(path, FAST_METHODS).results[0].auroc_low == score(store, FAST_METHODS).results[0].auroc_low


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda latents: latents * 1e5, "float16 maximum is 65,504"),
        (lambda latents: latents * 1e-8, "error of over 2%"),
        (lambda latents: latents + 2000, "error of over 2%"),
    ],
)
def test_float16_overflow_and_precision_loss_are_rejected(transform, message, dump, tmp_path):
    dump["test_latents"] = transform(dump["test_latents"])
    with pytest.raises(InputError, match=f"test_latents .*{message}.*--exact"):
        export(dump, tmp_path / "small.h5")
    assert not list(tmp_path.iterdir())
    assert compute_fingerprint(export(dump, tmp_path / "small.h5", float16=False)) == compute_fingerprint(
        dump
    )


def test_fingerprint_depends_on_all_values_but_not_on_dtype_or_provenance(dump):
    dump = {key: array.astype("f2") if array.dtype.kind == "f" else array for key, array in dump.items()}
    widened_dump = {
        key: array.astype(">f8" if array.dtype.kind == "f" else "i2") for key, array in dump.items()
    }
    assert (
        compute_fingerprint(widened_dump)
        == compute_fingerprint(replace(open_store(dump), provenance={"a": 1}))
        == compute_fingerprint(dump)
    )
    fingerprints = {compute_fingerprint(dump | {key: np.roll(array, 1)}) for key, array in dump.items()}
    assert (
        len(
            fingerprints | {compute_fingerprint(dump), compute_fingerprint(dump | {"classes": list("abcde")})}
        )
        == len(dump) + 2
    )


@pytest.mark.parametrize("compress", [False, True])
def test_verify_detects_any_flipped_bit(compress, tmp_path):
    path = tmp_path / "run.h5"
    write_store(make_trained_store(make_dump(rows=8, width=30)), path, compress=compress)
    original = path.read_bytes()
    for offset in [*np.random.default_rng(0).permutation(len(original))[:150], len(original) - 1]:
        corrupted = bytearray(original)
        corrupted[offset] ^= 0x10
        path.write_bytes(corrupted)
        with pytest.raises(InputError, match=r"run\.h5: "):
            inspect(path, verify=True)


def test_store_modified_by_h5py_is_verified_without_a_seal(dump, tmp_path):
    write_store(open_store(dump), path := tmp_path / "run.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["comment"] = "added"
    summary = inspect(path, verify=True)
    assert (summary["sealed"], summary["content_fingerprint"]) == (False, compute_fingerprint(dump))


def test_exported_version_1_fixture_keeps_its_values_and_fingerprint():
    path = ROOT / "tests/featurestore/stores/version1-exported.h5"
    summary, store = inspect(path, verify=True), open_store(path)
    assert (summary["sealed"], summary["content_fingerprint"]) == (
        True,
        "e532a794-70199a7b-450af773-ea00ac98",
    )
    for name, split in store.splits.items():
        assert_array_equal(store.read(name), (np.arange(3600).reshape(120, 30) % 97 / 8)[split.ids])
        assert_array_equal(split.groups, split.ids % 30)
