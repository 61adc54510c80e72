"""Workspace setup, command execution and comparison for the golden tests.

This directory uses only the CLI and the documented Python API, so that it is independent of the internals.
"""

import gc
import importlib.metadata
import io
import json
import shutil
import signal
import sys
import tarfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

GOLDEN_DIRECTORY = Path(__file__).resolve().parent
INPUT_DIRECTORY = GOLDEN_DIRECTORY / "inputs"
WEIGHTS_DIRECTORY = GOLDEN_DIRECTORY / "weights"
STUDY_DIRECTORY = GOLDEN_DIRECTORY / "studies"
EXPECTED_DIRECTORY = GOLDEN_DIRECTORY / "expected"

# Only the presence and the type of these JSON values are compared.
UNSTABLE_KEYS = {"advice", "title", "version"}


def run_command(directory, command):
    """Run `oracle COMMAND` in this process, in `directory`, and return its standard output."""
    (entry_point,) = importlib.metadata.entry_points(group="console_scripts", name="oracle")
    stdout, stderr = io.StringIO(), io.StringIO()
    sigterm_handler, gc_threshold = signal.getsignal(signal.SIGTERM), gc.get_threshold()
    exit_code = None
    with (
        chdir(directory),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        patch.multiple(sys, argv=["oracle", *command.split()], unraisablehook=sys.unraisablehook),
    ):
        try:
            exit_code = entry_point.load()()
        except SystemExit as exit_request:
            exit_code = exit_request.code
        finally:
            signal.signal(signal.SIGTERM, sigterm_handler)
            gc.set_threshold(*gc_threshold)
    assert not exit_code, f"`oracle {command}` exited with code {exit_code}:\n{stderr.getvalue()}"
    return stdout.getvalue()


def run_json_command(directory, command):
    """Return the JSON output of `oracle COMMAND`, without prose and version numbers."""
    return mask_unstable_values(json.loads(run_command(directory, command)))


def mask_unstable_values(value, key=None):
    """Replace `notes` with their count, and the values of `UNSTABLE_KEYS` with their type."""
    if key == "notes":
        return len(value)
    if key in UNSTABLE_KEYS:
        return f"<{type(value).__name__}>"
    if isinstance(value, dict):
        return {name: mask_unstable_values(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [mask_unstable_values(item) for item in value]
    return value


def load_arrays(path):
    with np.load(path) as arrays:
        return dict(arrays)


def load_expected_json(name):
    return json.loads((EXPECTED_DIRECTORY / f"{name}.json").read_text("utf-8"))


def load_expected_arrays(name, case_name):
    """Return the arrays of one case in `expected/NAME.npz`, in their recorded order."""
    prefix = f"{case_name}/"
    with np.load(EXPECTED_DIRECTORY / f"{name}.npz") as arrays:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def load_images():
    """Return the uint8 pixels of each input image by relative path, such as `images/0/00.png`."""
    return {
        f"{class_directory}/{index:02}.png": pixels
        for class_directory, images in load_arrays(INPUT_DIRECTORY / "images.npz").items()
        for index, pixels in enumerate(images)
    }


def write_images(directory):
    for relative_path, pixels in load_images().items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def write_dumps(directory):
    """Write the committed dumps and their variants. Each derivation is exact on every processor."""
    base = load_arrays(INPUT_DIRECTORY / "base.npz")
    splits = ("train", "val", "test")
    known_val_mask = np.isin(base["val_labels"], base["train_labels"])
    overrides = {
        "base": {},
        "cross-fitted": {name: base[name][known_val_mask] for name in base if name.startswith("val_")},
        "groups": {f"{split}_groups": base[f"{split}_ids"] // 4 for split in splits},
        "sigmoid": {"logit_kind": "sigmoid"},
        "float16": {f"{split}_latents": base[f"{split}_latents"].astype(np.float16) for split in splits},
        "stored-logits": {f"{split}_logits": base[f"{split}_latents"][:, :4] * 2 - 1 for split in splits},
        "all-classes": load_arrays(INPUT_DIRECTORY / "all-classes.npz"),
    }
    dumps = {name: base | arrays for name, arrays in overrides.items()}
    dumps["groups-without-val"] = remove_arrays(dumps["groups"], "val_")
    # The stored logits are twice those of this head.
    dumps["stored-logits"] |= {
        "head_weight": np.eye(*base["head_weight"].shape, dtype=np.float32),
        "head_bias": np.full_like(base["head_bias"], -0.5),
    }
    dumps["headless"] = remove_arrays(base, "head_")
    dumps["all-classes"] = remove_arrays(dumps["all-classes"], "head_")
    for name, arrays in dumps.items():
        np.savez(directory / f"{name}.npz", **arrays)
    np.save(directory / "user-scores.npy", base["test_latents"][:, 5])
    # Reversed, so that the rows must be matched by id.
    np.savez(
        directory / "user-scores-by-id.npz", ids=base["test_ids"][::-1], scores=base["test_latents"][::-1, 6]
    )
    np.save(directory / "new.npy", base["test_latents"][::8])


def remove_arrays(dump, prefix):
    return {name: array for name, array in dump.items() if not name.startswith(prefix)}


def extract_study(directory, name):
    """Extract the study directory `name` and its study file into `directory`."""
    shutil.copy(STUDY_DIRECTORY / f"{name}.toml", directory)
    with tarfile.open(STUDY_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory / name, filter="data")


def create_workspace(directory):
    """Write every input of the score, predict, inspect and weights cases to `directory`, and return it."""
    write_dumps(directory)
    write_images(directory)
    shutil.copytree(WEIGHTS_DIRECTORY, directory, dirs_exist_ok=True)
    extract_study(directory, "sweep")
    return directory


def assert_arrays_close(actual, expected, tolerance, label="", max_mismatch_count=0):
    """Compare to within `tolerance` times the sum of each expected magnitude and the median magnitude."""
    assert actual.shape == expected.shape, label
    scale = np.median(np.abs(expected)) or np.abs(expected).mean()
    mismatch_count = np.sum(~np.isclose(actual, expected, rtol=tolerance, atol=tolerance * scale))
    assert mismatch_count <= max_mismatch_count, (
        f"{label}: {mismatch_count} of {expected.size} values differ, by up to "
        f"{np.abs(actual - expected).max():.3g} (tolerance={tolerance}, scale={scale:.3g})"
    )


def assert_json_close(actual, expected, tolerance, path="$"):
    """Compare floats to within `tolerance` (absolute, or relative above 1), and all else exactly."""
    assert type(actual) is type(expected), f"{path}: expected {expected!r}, got {actual!r}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{path}: keys differ: {actual.keys() ^ expected.keys()}"
        for key, item in expected.items():
            is_exact = key == "settings"
            assert_json_close(actual[key], item, 0 if is_exact else tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path}: expected {len(expected)} items, got {len(actual)}"
        for index, item in enumerate(expected):
            assert_json_close(actual[index], item, tolerance, f"{path}[{index}]")
    else:
        if isinstance(expected, float):
            expected = pytest.approx(expected, rel=tolerance, abs=tolerance)
        assert actual == expected, f"{path}: expected {expected!r}, got {actual!r}"
