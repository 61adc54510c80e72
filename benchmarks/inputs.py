"""Write a store of synthetic features, in one of several shapes.

python benchmarks/inputs.py imagenet imagenet.h5
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from openset_oracle.featurestore import Head, Split, Store, write_store
from openset_oracle.featurestore.arrays import Array, iter_row_slices


class Shape(NamedTuple):
    rows: tuple[int, int, int] = (21_600, 12_000, 12_000)
    width: int = 512
    known: int = 6
    unknown: int = 4
    rank: int = 48  # Class and noise lie in this many directions, as a convolutional network's nearly do.
    is_signed: bool = False
    has_ties: bool = False
    dtype: str = "float32"
    layer_count: int = 0


SHAPES = {
    "tiny": Shape(rows=(300, 200, 200), width=32, rank=16),
    "usual": Shape(),
    "10x rows": Shape(rows=(216_000, 120_000, 120_000)),
    "2,048 wide": Shape(width=2048, rank=192),
    "64 wide": Shape(width=64),
    "full rank": Shape(width=768, rank=768, is_signed=True),
    "1,000 classes": Shape(rows=(50_000, 12_000, 12_000), known=1000, unknown=250, rank=192),
    "4 layers": Shape(layer_count=4),
    "ties": Shape(has_ties=True),
    "imagenet": Shape((1_280_000, 50_000, 100_000), 2048, 1000, 250, rank=192, dtype="float16"),
}


def write_synthetic_store(shape: Shape, path: Path) -> None:
    generator = np.random.default_rng(0)
    mixing = (generator.normal(size=(shape.rank, shape.width)) / np.sqrt(shape.rank)).astype("f4")
    means = (
        generator.normal(size=(shape.known + shape.unknown, shape.rank)) * 3 / np.sqrt(shape.rank)
    ).astype("f4")

    def make_latents(labels: np.ndarray, seed: list[int]) -> np.ndarray:
        block_generator = np.random.default_rng(seed)
        rows = (means[labels] + block_generator.standard_normal((len(labels), shape.rank), "f4")) @ mixing
        rows = rows if shape.is_signed else (rows + 1).clip(0)
        if shape.has_ties:  # Integers, and each row ten times.
            rows = np.repeat(rows[::10].round(), 10, axis=0)
        return rows.astype(shape.dtype)

    def make_split(split_index: int, row_count: int) -> Split:
        labels = generator.integers(0, len(means) if split_index else shape.known, row_count)
        labels = np.repeat(labels[::10], 10) if shape.has_ties else labels

        def make_array(name: str, seed: list[int]) -> Array:
            def iter_blocks():
                for row_slice in iter_row_slices(row_count, 2000):
                    yield make_latents(labels[row_slice], [split_index, row_slice.start, *seed])

            return Array(name, (row_count, shape.width), np.dtype(shape.dtype), iter_blocks)

        seeds = {"latents": []} | {f"layers/{index}": [index + 1] for index in range(shape.layer_count)}
        return Split(labels, {name: make_array(name, seed) for name, seed in seeds.items()})

    weight, known = means[: shape.known] @ mixing * (shape.rank / shape.width), np.arange(shape.known)
    store = Store(
        name=str(path),
        classes=tuple(map(str, range(len(means)))),
        splits={
            name: make_split(index, shape.rows[index]) for index, name in enumerate(("train", "val", "test"))
        },
        known=known,
        head=Head(weight, -weight.sum(axis=1) * (not shape.is_signed)),
        logit_classes=known,
    )
    write_store(store, path)


def ensure_store(name: str, directory: Path) -> Path:
    """Return the path of the store of the shape `name` in `directory`, and write it if it is absent."""
    if not (path := directory / f"{name.replace(',', '').replace(' ', '-')}.h5").exists():
        write_synthetic_store(SHAPES[name], path)
    return path


def create_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="where the stores are written, and kept")
    parser.add_argument(
        "--shape", action="append", choices=list(SHAPES), help="instead of the default shapes"
    )
    return parser


if __name__ == "__main__":
    write_synthetic_store(SHAPES[sys.argv[1]], Path(sys.argv[2]))
