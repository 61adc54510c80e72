"""Bit depth, resizing, and the reuse of a run's preprocessing."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from image_files import load_dataset, write_files, write_pixels
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from openset_oracle.common.progress import SILENT
from openset_oracle.datasets.decoding import decode_image
from openset_oracle.datasets.loader import DatasetLoader
from openset_oracle.datasets.preprocessing import Preprocessing, parse_preprocessing
from openset_oracle.datasets.sources import open_dataset
from openset_oracle.featurestore import InputError, open_store
from openset_oracle.training import encode_images, extract, train

pytestmark = pytest.mark.usefixtures("in_empty_directory")

VALUES = np.random.default_rng(0).integers(0, 4096, (8, 8, 3), "u2")
EXPECTED = np.rint(VALUES * (255 / 4095))
ENCODERS = {
    "a.png": imagecodecs.png_encode,
    "alpha.png": lambda values: imagecodecs.png_encode(np.dstack([values, np.full((8, 8), 65535, "u2")])),
    "a.tif": lambda values: imagecodecs.tiff_encode(values, photometric="rgb"),
    "planar.tif": lambda values: imagecodecs.tiff_encode(
        values.transpose(2, 0, 1).copy(), photometric="rgb", planarconfig="separate"
    ),
    "a.jp2": lambda values: imagecodecs.jpeg2k_encode(values, codecformat="jp2", reversible=True),
    "a.ppm": lambda values: b"P6 8 8 65535\n" + values.astype(">u2").tobytes(),
}


def load_file(name, content):
    Path("x").mkdir()
    Path("x", name).write_bytes(content)
    pixels = load_dataset("x", require_classes=False).pixels[0]
    assert (np.asarray(open_dataset("x", None, SILENT, False).load_image(0)) == pixels).all()
    return pixels


@pytest.mark.parametrize("name", ENCODERS)
def test_16_bit_rgb_keeps_its_depth(name):
    assert_array_equal(load_file(name, ENCODERS[name](VALUES)), EXPECTED)


@pytest.mark.parametrize("black_level", [4095, 65535])
def test_white_is_zero_is_inverted(black_level):
    content = imagecodecs.tiff_encode(black_level - VALUES[..., 0], photometric="miniswhite")
    assert_array_equal(load_file("a.tif", content), EXPECTED[..., :1])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_image_is_oriented_once(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(VALUES[..., 0]).save(name, exif=exif)
    image, _ = decode_image(Path(name), None, Preprocessing(white_level=4095))
    assert_array_equal(np.asarray(image)[..., 0], np.rot90(EXPECTED[..., 0], -1))


def test_whole_image_is_kept_unless_the_weights_have_no_record():
    pixels = np.zeros((16, 48), "u1")
    pixels[:, :12] = 255
    write_pixels("x/1.png", pixels)
    assert load_dataset("x", require_classes=False).pixels.mean() == pytest.approx(255 / 4, abs=1)
    assert load_dataset("x", require_classes=False, trained=parse_preprocessing(None)).pixels.max() == 0


def test_later_images_get_the_white_level_of_training():
    generator = np.random.default_rng(0)
    for index in range(15):
        write_pixels(f"x/{'abc'[index % 3]}/{index}.png", generator.integers(0, 4096, (8, 8), "u2"))
    dark = VALUES[..., 0] // 8
    write_pixels("dark/1.png", dark)
    write_pixels("reference.png", np.rint(dark * (255 / 4095)).astype("u1"))
    write_pixels("hot.png", np.full((8, 8), 60000, "u2"))
    write_pixels("white.png", np.full((8, 8), 255, "u1"))
    train("x", "run.h5", known="a,b", epochs=1)
    expected = encode_images("run.h5", ["reference.png", "white.png"])["latents"]
    assert_allclose(encode_images("run.h5", "dark/1.png")["latents"], expected[:1], atol=1e-5)
    assert_allclose(encode_images("run.h5", ["dark", "hot.png"])["latents"], expected, atol=1e-5)
    assert_allclose(open_store(extract("run.h5", "dark", "new.h5")).read("test")[-1], expected[0], atol=1e-5)
    assert DatasetLoader(None, Path(), SILENT).load_outlier_pool("dark", "x", None).images.pixels.max() <= 32


def test_ambiguous_depth_is_rejected_by_a_model_of_8_bit_images():
    write_files(["x/a/1.png", "x/b/1.png"])
    write_pixels("deep/1.png", VALUES[..., 0])
    with pytest.raises(InputError, match="either dark, or 12-bit data"):
        load_dataset("deep", require_classes=False, trained=load_dataset("x").preprocessing)


def test_unrecorded_white_level_is_never_inferred_from_the_batch():
    write_pixels("x/dark.png", np.full((8, 8), 2570, "u2"))
    options = {"require_classes": False, "trained": parse_preprocessing(None)}
    with pytest.raises(InputError, match=r"no recorded white level.*12-bit data"):
        load_dataset("x", **options)
    write_pixels("x/light.png", np.full((8, 8), 40000, "u2"))
    assert_array_equal(load_dataset("x", **options).pixels[0], 10)
