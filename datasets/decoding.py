"""Decode image files to 8-bit RGB."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from openset_oracle.common.errors import InputError
from openset_oracle.common.parallel import map_prefetched
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.common.text import format_list
from openset_oracle.datasets.preprocessing import MAX_WHITE_LEVEL, Preprocessing
from openset_oracle.kernels.runtime.threads import get_available_thread_count

_WHITE_IS_ZERO = 0
_SEPARATE_PLANES = 2
_FILES_PER_BLOCK = 64
# Threads help only where decoding, which releases the GIL, outweighs opening the file.
_MIN_THREADED_FILE_BYTES = 10_000


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open the file `path`, and convert a decoding error in the block to an `InputError`."""
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether the file of `image`, which is not yet loaded, may have more than 8 bits a channel."""
    return _is_deep_grayscale(image) or _is_deep_color(image)


def _is_deep_grayscale(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_color(image: Any) -> bool:
    """Return whether Pillow may discard the low bits of `image`. It does not report a JPEG 2000's depth."""
    if image.mode not in ("RGB", "RGBA", "LA"):
        return False
    match image.format:
        case "PNG":
            return ";16" in image.tile[0].args
        case "TIFF":
            return max(image.tag_v2[TiffImagePlugin.BITSPERSAMPLE]) == 16
        case "PPM":
            return image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] == MAX_WHITE_LEVEL
    return image.format == "JPEG2000"


def _read_deep_color(image: Any, path: Path) -> np.ndarray:
    """Return the values in `path`, the file of `image`, as (height, width, channels)."""
    import imagecodecs

    content = path.read_bytes()
    if image.format == "PPM":
        shape = (image.height, image.width, 3)
        return np.frombuffer(content, ">u2", math.prod(shape), image.tile[0].offset).reshape(shape)
    codec = {"PNG": "png", "TIFF": "tiff", "JPEG2000": "jpeg2k"}[image.format]
    try:
        values = getattr(imagecodecs, f"{codec}_decode")(content)
    except RuntimeError as error:  # The base class of each codec's error.
        raise ValueError(error) from error
    if _get_tiff_tag(image, TiffImagePlugin.PLANAR_CONFIGURATION) == _SEPARATE_PLANES:
        values = np.moveaxis(values, 0, -1)
    return values[..., : len(image.mode)]


def _get_tiff_tag(image: Image.Image, tag: int) -> Any:
    return image.tag_v2.get(tag) if isinstance(image, TiffImagePlugin.TiffImageFile) else None


def _read_deep_values(image: Image.Image, path: Path, preprocessing: Preprocessing) -> np.ndarray | None:
    """Return the values of `image` as (height, width, channels), or None if it has at most 8 bits."""
    if _is_deep_grayscale(image):
        values = np.atleast_3d(np.asarray(image))
    elif preprocessing.is_recorded and _is_deep_color(image):
        values = _read_deep_color(image, path)
    else:
        return None
    if image.mode == "F" or not 0 <= values.min() <= values.max() <= MAX_WHITE_LEVEL:
        raise ValueError("its 32-bit values have no defined range, so save it with 8 or 16 bits")
    return values if values.itemsize > 1 else None


def _reduce_bit_depth(
    image: Image.Image, values: np.ndarray, preprocessing: Preprocessing
) -> tuple[Image.Image, int]:
    """Return the 16-bit `values` of `image` as an 8-bit image, and their maximum, without the alpha."""
    colors, alpha = np.split(values, [1 if values.shape[2] < 3 else 3], axis=2)
    photometric = _get_tiff_tag(image, TiffImagePlugin.PHOTOMETRIC_INTERPRETATION)
    is_inverted = preprocessing.is_recorded and photometric == _WHITE_IS_ZERO
    if is_inverted and colors.min() > MAX_WHITE_LEVEL // 2:
        # Data of fewer bits may lie at either end of the range. With all 16 bits, both readings agree.
        colors, is_inverted = MAX_WHITE_LEVEL - colors, False
    scaled = np.minimum(colors * (255 / (preprocessing.white_level or MAX_WHITE_LEVEL)), 255)
    channels = np.dstack([255 - scaled if is_inverted else scaled, alpha * (255 / MAX_WHITE_LEVEL)])
    pixels = np.rint(channels).astype(np.uint8)
    reduced = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    reduced.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return reduced, int(colors.max())


def decode_image(
    path: Path, side: int | None, preprocessing: Preprocessing
) -> tuple[Image.Image, int | None]:
    """Return the image upright, in RGB, composited over white, and its largest value if it has 16 bits.

    Args:
        path: The image file.
        side: The size that it will be resized to, if any. A JPEG decodes faster at a smaller scale.
        preprocessing: Has the white level. Larger values saturate.
    """
    with open_image(path) as image:
        if side:
            image.draft(None, (2 * side, 2 * side))
        max_value = None
        if (values := _read_deep_values(image, path, preprocessing)) is not None:
            image, max_value = _reduce_bit_depth(image, values, preprocessing)
        ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB"), max_value


def process_files(
    paths: list[Path], process: Callable[[int, Path], int | None], reporter: ProgressReporter
) -> int | None:
    """Call `process(row, path)` for each of `paths`, and return its largest result that is not None.

    One `InputError` names all the files that failed. `reporter` receives the progress.
    """
    results: list[int | None] = [None] * len(paths)
    errors: dict[Path, InputError] = {}

    def process_block(start: int) -> int:
        for row, path in enumerate(paths[start : start + _FILES_PER_BLOCK], start):
            try:
                results[row] = process(row, path)
            except InputError as error:
                errors[path] = error
        return start

    use_threads = paths[0].exists() and paths[0].stat().st_size > _MIN_THREADED_FILE_BYTES
    thread_count = get_available_thread_count() if use_threads else 1
    for start in map_prefetched(process_block, range(0, len(paths), _FILES_PER_BLOCK), thread_count):
        reporter.update("reading images", start / len(paths))
    if errors:
        first_path, *other_paths = sorted(errors)
        message = str(errors[first_path])
        if other_paths:
            message += f" Also unreadable: {format_list(other_paths)}"
        raise InputError(message)
    return max((result for result in results if result is not None), default=None)
