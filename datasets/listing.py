"""The image files of a data set, with the split, class and group of each."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from openset_oracle.common.errors import InputError

# The names of a directory that only holds images, and is neither a class nor a group.
IMAGE_DIRECTORY_NAMES = ("images", "imgs", "img")


@dataclass(frozen=True, slots=True)
class ImageFile:
    """One image.

    Args:
        path: Its path from the listing's root, with forward slashes.
        split: The split that the source puts it in.
        class_name: Its class.
        group: The group that the layout implies, or "".
        cells: Its row of a labels table, by column name.
    """

    path: str
    split: str
    class_name: str
    group: str = ""
    cells: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Listing:
    """The `files` under `root`. `name` and `file_suffix` are those of the data set."""

    root: Path
    name: str
    files: list[ImageFile]
    file_suffix: str = ""

    @property
    def paths(self) -> list[Path]:
        """The path of each file."""
        return [self.root / file.path for file in self.files]


def make_listing(root: Path, name: str, files: list[ImageFile], file_suffix: str = "") -> Listing:
    """Return a `Listing`. If a file is outside `root`, the root becomes the files' common directory."""
    if any(file.path.startswith("../") for file in files):
        paths = [Path(os.path.normpath(root.resolve() / file.path)) for file in files]
        root = Path(os.path.commonpath({path.parent for path in paths}))
        files = [
            replace(file, path=path.relative_to(root).as_posix())
            for file, path in zip(files, paths, strict=True)
        ]
    return Listing(root, name, files, file_suffix)


def find_subdirectory_groups(subdirectories: Sequence[tuple[str, ...]]) -> list[str]:
    """Return each image's group, or "", from the `subdirectories` between its class directory and its file.

    The group is the first level whose name varies, so the `images` of `cat/images/1.png` is not one.
    """
    for level in range(max(map(len, subdirectories), default=0)):
        names = [parts[level] if level < len(parts) else "" for parts in subdirectories]
        if len(set(names) - {""}) > 1 or ("" in names and max(names).lower() not in IMAGE_DIRECTORY_NAMES):
            return [unicodedata.normalize("NFC", name) for name in names]
    return [""] * len(subdirectories)


def check_classes(source: Path, files: Sequence[ImageFile], require_classes: bool) -> None:
    """Reject two spellings of a class in the `files` of `source`, and one class if `require_classes`."""
    class_names = dict.fromkeys(
        file.class_name for file in sorted(files, key=lambda file: file.split != "train")
    )
    if require_classes and len(class_names) < 2:
        raise InputError(
            f"{source} needs at least 2 class directories, as in cat/1.png, or a table of paths and labels "
            f"with 2 classes; got {len(class_names)}."
        )
    spellings: dict[str, str] = {}
    for name in class_names:
        key = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", unicodedata.normalize("NFKC", name).strip()).casefold()
        if (spelling := spellings.setdefault(key, name)) != name:
            raise InputError(
                f"{source} has both '{spelling}' and '{name}', which is ambiguous. If they are one class, "
                "use one spelling. Otherwise give them names that differ in more than case and separators."
            )
