"""A detector file of each method, in format 1. record.py adds those of new methods.

An existing file is never rewritten: it stands for the files that users have.
"""

from pathlib import Path

import numpy as np

from openset_oracle.detectors.registry import METHODS
from openset_oracle.featurestore.schema import ERROR_ARRAY_NAMES
from openset_oracle.scoring import discover, fit_detector

FIXTURE_DIRECTORY = Path(__file__).with_name("detector_files")
SAVED_METHODS = [
    f"{name}:trees=3" if "trees" in method.settings else name
    for name, method in METHODS.items()
    if not method.batch_hint
] + ["knn+energy"]
FIXTURE_METHODS = [*SAVED_METHODS, "adaptive"]


def create_fixture_dump():
    """Return 3 known and 2 unknown Gaussian classes with non-negative latents, and their head."""
    generator, dump = np.random.default_rng(0), {}
    means = 4 + generator.normal(size=(5, 12))
    for split, class_count in [("train", 3), ("val", 5), ("test", 5)]:
        labels = dump[f"{split}_labels"] = np.arange(40 * class_count) % class_count
        dump[f"{split}_latents"] = (
            (means[labels] + generator.normal(size=(len(labels), 12))).clip(0).astype("f4")
        )
    dump |= {"head_weight": means[:3], "head_bias": -0.5 * np.square(means[:3]).sum(axis=1)}
    dump["train_latents"][1] = dump["train_latents"][0]  # lof has further arrays for duplicates.
    return dump | {
        f"{split}_{name}": dump[f"{split}_latents"][:, 0]
        for split in ("val", "test")
        for name in ERROR_ARRAY_NAMES
    }


def get_test_inputs(dump):
    return {key: dump[f"test_{key}"] for key in ("latents", *ERROR_ARRAY_NAMES)}


def add_missing_fixtures():
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    dump, expected_path = create_fixture_dump(), FIXTURE_DIRECTORY / "expected.npz"
    rows = {key: values[:20] for key, values in get_test_inputs(dump).items()}
    recorded = {f"input_{key}": values for key, values in rows.items()}
    recorded |= dict(np.load(expected_path)) if expected_path.exists() else {}
    for name in FIXTURE_METHODS:
        file_stem = name.partition(":")[0]
        if not (path := FIXTURE_DIRECTORY / f"{file_stem}.h5").exists():
            detector = discover(dump).fit_detector() if name == "adaptive" else fit_detector(dump, name)
            detector.save(path)
            prediction = detector.predict(rows)
            recorded |= {
                f"{file_stem}_scores": prediction.scores,
                f"{file_stem}_p_values": prediction.p_values,
            }
    np.savez(expected_path, **recorded)
