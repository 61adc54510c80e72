"""Write small image files, and load them as data sets."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from openset_oracle.common.progress import SILENT
from openset_oracle.datasets.groups import add_groups
from openset_oracle.datasets.sources import load_images


def write_pixels(path, pixels=None):
    """Write `pixels`, or else noise that is seeded by `path`."""
    if pixels is None:
        pixels = np.random.default_rng(zlib.crc32(str(path).encode())).integers(0, 256, (8, 8), "u1")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_files(paths):
    for path in paths:
        write_pixels(path)


def load_dataset(dataset, group=None, **options):
    return add_groups(load_images(dataset, None, None, Path(), SILENT, **options), group, SILENT)
