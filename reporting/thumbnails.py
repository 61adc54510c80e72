"""Load the images of a `Gallery`, and encode them for the HTML report."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup
from PIL import Image

from openset_oracle.datasets.lookup import find_images, read_preview
from openset_oracle.reporting.document import Gallery

_THUMBNAIL_SIDE = 144


class Thumbnail(NamedTuple):
    """An image as a data URL, with its label and its file's name."""

    url: Markup  # It needs no escaping, and must not be redacted.
    label: str
    file_name: str


def load_thumbnails(
    gallery: Gallery, directories: Sequence[Path] | None
) -> list[tuple[str, list[Thumbnail]]]:
    """Return the title and the thumbnails of each group of `gallery` that has an image.

    The images of a store's rows are searched for in `directories`. With None, no image is loaded.
    """
    if directories is None:
        return []
    ids = [item.source for _, items in gallery.groups for item in items if isinstance(item.source, str)]
    image_by_id = dict(
        zip(ids, find_images(ids, gallery.provenance, directories, _THUMBNAIL_SIDE), strict=True)
    )
    groups = []
    for title, items in gallery.groups:
        thumbnails = []
        for source, label in items:
            is_id = isinstance(source, str)
            if image := image_by_id[str(source)] if is_id else read_preview(Path(source), _THUMBNAIL_SIDE):
                thumbnails.append(Thumbnail(_encode_image(image), label, Path(source).name))
        if thumbnails:
            groups.append((title, thumbnails))
    return groups


def _encode_image(image: Image.Image) -> Markup:
    """Return a data URL of the pixels of `image`. Its metadata, such as a GPS position, are dropped."""
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.info.clear()
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return Markup(f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}")
