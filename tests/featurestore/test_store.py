"""The store format, corrupted files and failed writes."""

import json
import signal
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import h5py
import numpy as np
import pytest
from helpers import ROOT, make_dump, make_trained_store, run_python
from numpy.testing import assert_array_equal

from openset_oracle.featurestore import InputError, inspect, open_store, write_store
from openset_oracle.scoring import score

VERSION_1_PATH = ROOT / "tests/featurestore/stores/version1.h5"


def read_content(path):
    """Return the content of the store at `path` as JSON values."""
    store = open_store(path)
    values = {key: value for key, value in vars(store).items() if key not in ("name", "splits", "check_seal")}
    for name, split in store.splits.items():
        values[name] = split.labels, split.ids, {key: array.read() for key, array in split.arrays.items()}
    return json.loads(json.dumps(values, default=np.ndarray.tolist))


@pytest.fixture
def store_path(tmp_path):
    write_store(
        make_trained_store(make_dump(rows=4, width=3), classes=("é", "猫", "c d", "=1", "e")),
        tmp_path / "run.h5",
    )
    return tmp_path / "run.h5"


def test_version_1_fixture_is_read_completely():
    expected = json.loads(VERSION_1_PATH.with_suffix(".json").read_text("utf-8"))
    assert read_content(VERSION_1_PATH) == expected | {"latent_columns": None}
    assert score(VERSION_1_PATH, "reconstruction").results[0].auroc == 1
    assert open_store(VERSION_1_PATH).select_layer("before").read("test").shape == (4, 3)


def test_rewritten_store_has_the_same_content(tmp_path):
    write_store(open_store(VERSION_1_PATH), tmp_path / "copy.h5")
    assert read_content(tmp_path / "copy.h5") == read_content(VERSION_1_PATH)


def test_h5py_reads_a_store_as_specified(store_path):
    store = open_store(store_path)
    with h5py.File(store_path) as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == (b"openset-oracle-store", 1)
        assert file["classes"].asstr()[:2].tolist() == ["é", "猫"]
        assert_array_equal(file["test/latents"], make_dump(rows=4, width=3)["test_latents"])
        for name, checksum in json.loads(file.attrs["checksums"]).items():
            assert zlib.crc32(file[name][...].tobytes()) == checksum
    assert store.classes[1] == "猫"


def test_newer_format_version_is_rejected(store_path):
    with h5py.File(store_path, "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(InputError, match=r"version 2.*Upgrade"):
        open_store(store_path)


def test_flipped_bit_is_rejected_or_has_no_effect(store_path):
    original, expected, errors = store_path.read_bytes(), read_content(store_path), []
    for offset in np.random.default_rng(0).permutation(len(original))[:400]:
        corrupted = bytearray(original)
        corrupted[offset] ^= 0x10
        store_path.write_bytes(corrupted)
        try:
            open_store(store_path).verify()
            assert read_content(store_path) == expected
        except InputError as error:
            errors.append(str(error))
    assert len(errors) > 200
    assert all(error.startswith(str(store_path)) for error in errors)


@pytest.mark.parametrize(
    "name", ["train/latents", "test/reconstructions", "val/layers/before", "test/labels"]
)
def test_corruption_in_any_array_is_rejected(name, tmp_path):
    with h5py.File(VERSION_1_PATH) as file:
        offset = file[name].id.get_offset()
    corrupted = bytearray(VERSION_1_PATH.read_bytes())
    corrupted[offset] ^= 1
    (tmp_path / "bad.h5").write_bytes(corrupted)
    options = {"detectors": "centre", "layer": "before"} if "layers" in name else {"detectors": "max-logit"}
    for operation in (lambda path: score(path, **options), lambda path: inspect(path, verify=True)):
        with pytest.raises(InputError, match=f"bad.h5: {name} does not match its checksum"):
            operation(tmp_path / "bad.h5")


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.8])
@pytest.mark.parametrize("is_padded", [False, True])
def test_truncated_store_is_rejected(store_path, fraction, is_padded):
    original = store_path.read_bytes()
    truncated = original[: int(fraction * len(original))]
    store_path.write_bytes(truncated.ljust(len(original), b"\0") if is_padded else truncated)
    with pytest.raises(InputError, match=r"run\.h5"):
        score(store_path)


LOCK_SCRIPT = """
import fcntl, sys
file = open(sys.argv[1])
fcntl.flock(file, fcntl.LOCK_EX)
print(flush=True)
input()
"""


def test_concurrent_readers_ignore_a_file_lock(store_path):
    expected = read_content(store_path)
    with subprocess.Popen(
        [sys.executable, "-c", LOCK_SCRIPT, store_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as lock_process:
        lock_process.stdout.readline()
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(read_content, [store_path] * 8)) == [expected] * 8
        lock_process.communicate(b"\n")


def test_replacing_a_store_requires_force(store_path, dump):
    original = store_path.read_bytes()
    with pytest.raises(InputError, match="--force"):
        write_store(open_store(dump), store_path)
    assert store_path.read_bytes() == original
    write_store(replace(open_store(store_path), provenance={"new": 1}), store_path, force=True)
    assert open_store(store_path).provenance == {"new": 1}


REWRITE_SCRIPT = """
import resource, signal, sys
import numpy as np
from openset_oracle.featurestore import InputError, open_store, write_store
store = open_store({"test_latents": np.ones((2000, 500)), "test_labels": np.zeros(2000)})
latents = store.splits["test"].arrays["latents"]
if sys.argv[2] == "kill":
    def iter_blocks_then_kill():
        yield np.ones((9, 500))
        signal.raise_signal(signal.SIGKILL)
    latents.source = iter_blocks_then_kill
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
try:
    write_store(store, sys.argv[1], force=True)
except InputError as error:
    print(error)
"""


def test_killed_writer_preserves_the_existing_file(store_path):
    original = store_path.read_bytes()
    assert (
        subprocess.run([sys.executable, "-c", REWRITE_SCRIPT, store_path, "kill"]).returncode
        == -signal.SIGKILL
    )
    assert store_path.read_bytes() == original
    assert len(list(store_path.parent.iterdir())) == 2
    write_store(open_store(store_path), store_path, force=True)
    assert list(store_path.parent.iterdir()) == [store_path]


@pytest.mark.parametrize("max_file_bytes", [10, 100_000, 8_003_000])
def test_full_disk_preserves_the_existing_file(store_path, max_file_bytes):
    original = store_path.read_bytes()
    assert "run.h5: cannot be written (File too large)" in run_python(
        REWRITE_SCRIPT, store_path, max_file_bytes
    )
    assert store_path.read_bytes() == original
    assert list(store_path.parent.iterdir()) == [store_path]
