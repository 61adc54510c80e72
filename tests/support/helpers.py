"""Synthetic inputs, and shortcuts for running the product on them."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from openset_oracle.featurestore import InputError, import_features, inspect, open_store
from openset_oracle.scoring import score

ROOT = Path(__file__).parents[2]
# Each package may import those after it.
PACKAGES = [
    *("cli", "studies", "reporting", "extraction", "training", "datasets"),
    *("scoring", "detectors", "featurestore", "kernels", "common", "data"),
]
ORACLE = [sys.executable, "-P", "-c", "from openset_oracle.cli.app import main; main()"]
FAST_METHODS = ["max-logit", "iforest", "lof", "oracle-binary:trees=30"]
X = np.random.default_rng(0).normal(size=(300, 6)).astype("f4")
Y = np.arange(300) % 3
requires_fashion_mnist = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(),
    reason="Debian's dataset-fashion-mnist is not installed",
)


def make_dump(seed=0, known=3, unknown=2, rows=40, width=12, separation=1.0):
    """Return Gaussian classes of `rows` rows a split, with a linear head. The first `known` are known."""
    generator = np.random.default_rng(seed)
    means = separation * generator.normal(size=(known + unknown, width))
    dump, first_id = {}, 0
    for split, class_count in [("train", known), ("val", known + unknown), ("test", known + unknown)]:
        labels = generator.permutation(np.repeat(np.arange(class_count), rows))
        dump[f"{split}_latents"] = (means[labels] + generator.normal(size=(len(labels), width))).astype("f4")
        dump[f"{split}_labels"], dump[f"{split}_ids"] = labels, first_id + np.arange(len(labels))
        first_id += len(labels)
    dump["head_weight"] = means[:known].astype("f4")
    dump["head_bias"] = -0.5 * (means[:known] ** 2).sum(axis=1).astype("f4")
    return dump


def rectify_dump(dump):
    """Shift the latents and the head so that no latent is negative, as after a ReLU."""
    shifted = {key: (value + 4).clip(0) for key, value in dump.items() if key.endswith("latents")}
    return dump | shifted | {"head_bias": dump["head_bias"] - 4 * dump["head_weight"].sum(axis=1)}


def drop_keys(dump, *prefixes):
    return {key: value for key, value in dump.items() if not key.startswith(prefixes)}


def make_oracle_representation(dump):
    """Return the same rows, as if from an encoder that separates all the classes."""
    oracle_dump = drop_keys(dump, "train", "head") | {"known": np.unique(dump["test_labels"])}
    for split in ("val", "test"):
        latents, labels = dump[f"{split}_latents"], dump[f"{split}_labels"]
        oracle_dump[f"{split}_latents"] = latents + 9 * np.eye(latents.shape[1], dtype="f4")[labels]
    return oracle_dump


def make_trained_store(dump, **changes):
    """Return a store with the records that `oracle train` would write."""
    store = open_store(dump)
    records = {"trained_classes": store.known, "trained_ids": dump.get("train_ids", np.array([-1]))}
    return replace(store, **records | {"provenance": {"fingerprint": "abc"}} | changes)


def compute_fingerprint(store):
    return inspect(store, verify=True)["content_fingerprint"]


def assert_import_rejected(cause, *arguments, **options):
    with pytest.raises(InputError, match=cause):
        import_features(*arguments, output="run.h5", **options)
    assert not [path for path in Path().iterdir() if path.name == "run.h5" or path.suffix == ".partial"]


def compute_scores(source, detector, **options):
    return score(source, detector, bootstrap=0, **options).results[0].scores


def compute_auroc(source, detector, **options):
    return score(source, detector, bootstrap=0, **options).results[0].auroc


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)


def run_python(code, *arguments, **options):
    """Run `code` in a new interpreter, and return its standard output."""
    process = subprocess.run(
        [sys.executable, "-P", "-c", code, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def write_images(root, means, count=30, side=8, mode="RGB", spread=8):
    """Write a class directory of noisy images around each mean color. Equal paths give equal images."""
    for name, mean in means.items():
        generator = np.random.default_rng(list(f"{Path(root).name}/{name}".encode()))
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.normal(mean, spread, 3) + generator.normal(0, 10, (side, side, 3))
            image = Image.fromarray(pixels.clip(0, 255).astype("u1")).convert(mode)
            image.save(Path(root, name, f"{index}.png"))
