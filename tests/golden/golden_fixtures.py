"""Generation of the committed inputs, weights and study directories, for `record.py --fixtures`."""

import os
import shutil
import tarfile

import numpy as np
from golden_cases import STUDY_COMMANDS, TRAINING_RUNS, compute_study_json
from golden_support import INPUT_DIRECTORY, STUDY_DIRECTORY, WEIGHTS_DIRECTORY, run_command, write_images
from sklearn.datasets import load_digits

LATENT_WIDTH = 20
# Rows for each class. The known classes span iforest's sample size and its minimum class size.
ROW_COUNTS = {"train": [280, 120, 80, 20], "val": [36] * 8, "test": [20] * 8}


def create_dumps():
    """Write non-negative latents of four known and four unknown classes, and an oracle representation."""
    generator = np.random.default_rng(0)
    class_means = generator.normal(size=(8, LATENT_WIDTH))
    feature_scales = np.geomspace(0.5, 2, LATENT_WIDTH)

    def sample_latents(labels, separation):
        noise = generator.normal(size=(len(labels), LATENT_WIDTH))
        return (np.maximum(separation * class_means[labels] + noise + 1, 0) * feature_scales).astype("f4")

    weight = 0.5 * class_means[:4] / feature_scales
    base = {
        "classes": np.array(list("abcdefgh")),
        "head_weight": weight.astype("f4"),
        "head_bias": (2 - weight @ feature_scales + 0.3 * generator.normal(size=4)).astype("f4"),
    }
    all_classes = {}
    for index, (split, counts) in enumerate(ROW_COUNTS.items()):
        labels = generator.permutation(np.repeat(np.arange(len(counts)), counts))
        base[f"{split}_labels"] = labels
        base[f"{split}_ids"] = 1000 * index + np.arange(len(labels))
        base[f"{split}_latents"] = sample_latents(labels, 0.7)
        if split != "train":
            all_classes[f"{split}_latents"] = sample_latents(labels, 1.3)
    all_classes["train_labels"] = np.repeat(np.arange(8), 10)
    all_classes["train_ids"] = 5000 + np.arange(80)
    all_classes["train_latents"] = sample_latents(all_classes["train_labels"], 1.3)
    np.savez_compressed(INPUT_DIRECTORY / "base.npz", **base)
    np.savez_compressed(INPUT_DIRECTORY / "all-classes.npz", **all_classes)


def create_images():
    """Write subsets of scikit-learn's digits: grayscale at 8 pixels, and RGB at 24 pixels."""
    digits = load_digits()
    by_class = [(digits.images[digits.target == label] * 15).astype(np.uint8) for label in range(10)]
    images = {f"images/{label}": by_class[label][:30] for label in range(6)}
    images |= {f"outliers/{label}": by_class[label][:12] for label in (6, 7, 8)}
    images["extra/9"] = by_class[9][:8]
    for label in range(3):
        enlarged = by_class[label][:10].repeat(3, axis=1).repeat(3, axis=2)
        images[f"rgb/{label}"] = np.stack([enlarged, enlarged[:, ::-1] // 2, 255 - enlarged], axis=-1)
    np.savez_compressed(INPUT_DIRECTORY / "images.npz", **images)


def create_weights(workspace):
    for name, (image_directory, options) in TRAINING_RUNS.items():
        common_options = "--epochs 20 --set batch_size=12 --set precision=float32 --device cpu"
        run_command(workspace, f"train {image_directory} {options} {common_options} -o {name}.h5")
        for suffix in (".h5", ".safetensors"):
            shutil.copy(workspace / f"{name}{suffix}", WEIGHTS_DIRECTORY)


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def create_study(workspace, name):
    """Run a study and archive its directory, without the weights, which a study never reads."""
    shutil.copy(STUDY_DIRECTORY / f"{name}.toml", workspace)
    compute_study_json(workspace, name)
    with tarfile.open(STUDY_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
        for path in sorted((workspace / name).rglob("*")):
            if path.is_file() and path.suffix != ".safetensors":
                archive.add(path, path.relative_to(workspace / name).as_posix(), filter=remove_owner)


def create_fixtures(workspace):
    # oneDNN's AVX2 kernels can crash in the backward pass of a ResNet with very few channels.
    os.environ["ONEDNN_MAX_CPU_ISA"] = "SSE41"
    create_dumps()
    create_images()
    write_images(workspace)
    create_weights(workspace)
    for name in STUDY_COMMANDS:
        create_study(workspace, name)
