"""Image directories for the extraction tests."""

from pathlib import Path

import numpy as np
from PIL import Image

COLORS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}


def write_rectangular_images(root, colors=COLORS, count=5):
    """Write a class directory for each color, with noisy images of different heights, and return `root`."""
    generator = np.random.default_rng(len(root))
    for class_name, color in colors.items():
        Path(root, class_name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.integers(0, 50, (40 + index, 60, 3)) + color
            Image.fromarray(pixels.astype("u1")).save(Path(root, class_name, f"{index}.png"))
    return root
