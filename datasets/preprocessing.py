"""How image files become a model's pixels. It is decided from the training images, and then reused."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from openset_oracle.common.errors import InputError

MAX_WHITE_LEVEL = 2**16 - 1
# Cameras store 10, 12 or 14 bits in a 16-bit file.
_MAX_CAMERA_LEVEL = 2**14 - 1


@dataclass(frozen=True)
class Preprocessing:
    """The decisions that must be the same for every image of a model.

    Args:
        resize: "stretch" keeps the whole image, and "crop" its central square.
        white_level: The 16-bit value that becomes 255, or None if no training image had 16 bits.
        is_recorded: False for a model of release 0.1.0, whose files have no such record. Its images are
            decoded by Pillow alone, and 16-bit ones only if they use the full range.
    """

    resize: Literal["stretch", "crop"] = "stretch"
    white_level: int | None = None
    is_recorded: bool = True


def serialize_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the entry for `preprocessing` in a weights file or in provenance."""
    return {"resize": preprocessing.resize, "white_level": preprocessing.white_level}


def parse_preprocessing(entry: Mapping[str, Any] | None) -> Preprocessing:
    """Invert `serialize_preprocessing`. `entry` is None for a file that has no record."""
    if entry is None:
        return Preprocessing("crop", is_recorded=False)
    return Preprocessing(entry["resize"], entry["white_level"])


def resolve_preprocessing(trained: Preprocessing | None, max_value: int | None) -> Preprocessing:
    """Return the preprocessing of a set of image files.

    Args:
        trained: The preprocessing of the model's training images, or None if these are those images.
        max_value: The largest value in the 16-bit files, or None if there are none.
    """
    preprocessing = trained or Preprocessing()
    if max_value is None or preprocessing.white_level is not None:
        return preprocessing
    white_level = 2 ** max_value.bit_length() - 1 if max_value else MAX_WHITE_LEVEL
    if trained is None:
        return replace(preprocessing, white_level=white_level)
    ambiguity = (
        f"these 16-bit images have no value above {max_value:,}. They are either dark, or "
        f"{max_value.bit_length()}-bit data."
    )
    if not trained.is_recorded and white_level < MAX_WHITE_LEVEL:
        raise InputError(
            f"the model has no recorded white level, and {ambiguity} Convert them to 8 bits at the depth of "
            "the training images, or train or extract the model again."
        )
    if white_level <= _MAX_CAMERA_LEVEL:
        raise InputError(f"the known images have 8 bits, and {ambiguity} Convert them to 8 bits.")
    return replace(trained, white_level=MAX_WHITE_LEVEL)
