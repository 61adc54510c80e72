"""Find the images in a directory of class directories, with or without split directories above them."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.common.text import format_list
from openset_oracle.datasets.label_tables import attach_table_rows, is_label_table, read_directory_tables
from openset_oracle.datasets.listing import (
    IMAGE_DIRECTORY_NAMES,
    ImageFile,
    Listing,
    find_subdirectory_groups,
    make_listing,
)
from openset_oracle.featurestore.importing.new_rows import INPUT_NAME
from openset_oracle.featurestore.names import IMAGE_SUFFIXES, SPLIT_ALIASES, infer_split, normalize_name

type PathParts = tuple[str, ...]

_MASK_DIRECTORY_NAMES = {"ground_truth", "groundtruth", "gt", "mask", "masks", "annotations", "labels"}
_MVTEC_NAMES = {"good", "ground_truth"}
# The stem of a mask that is beside its image, such as "scan_mask" or "scan_mask_2". It captures the image's.
_MASK_STEM = re.compile(r"(.+?)[-_. ](mask|gt|seg|segmentation)([-_ ]?\d+)?", re.IGNORECASE)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _is_image(parts: PathParts) -> bool:
    return Path(parts[-1]).suffix.lower() in IMAGE_SUFFIXES


def _walk_directory(root: Path) -> Iterator[PathParts]:
    """Yield the relative path of each file that is not hidden. An empty directory's path ends in ""."""

    def raise_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be listed ({error.strerror}).")

    for directory_name, subdirectories, file_names in os.walk(root, onerror=raise_error, followlinks=True):
        directory = Path(directory_name)
        is_link = directory.is_symlink() and directory != root
        if is_link and directory.parent.resolve().is_relative_to(directory.resolve()):
            raise InputError(f"{directory} links to a directory above itself. Remove the link.")
        subdirectories[:] = [name for name in subdirectories if not _is_hidden(name)]
        file_names = [name for name in file_names if not _is_hidden(name)]
        parts = directory.relative_to(root).parts
        yield from ((*parts, name) for name in (file_names if file_names or subdirectories else [""]))


def _has_split_directories(splits: dict[str, str | None], images: list[PathParts]) -> bool:
    # A class may be named "train", so that name is a split only if it has directories of images in it.
    if any(splits[parts[0]] == "train" for parts in images if len(parts) > 2):
        return True
    return len(splits) > 1 and all(name.lower() in SPLIT_ALIASES for name in splits)


def _remove_masks(images: list[PathParts]) -> list[PathParts]:
    """Return `images` without the segmentation masks, in their own directory or named after an image."""
    children: defaultdict[PathParts, set[str]] = defaultdict(set)
    for directory in {parts[:-1] for parts in images}:
        for depth, name in enumerate(directory):
            children[directory[:depth]].add(name)
    mask_directories = set()
    for parent, names in children.items():
        if names >= _MVTEC_NAMES:
            mask_directories.add((*parent, "ground_truth"))
        mask_names = {name for name in names if normalize_name(name) in _MASK_DIRECTORY_NAMES}
        siblings = {name.lower() for name in names - mask_names}
        # Beside other classes, "train" is a class and so is "mask".
        if not siblings.isdisjoint(IMAGE_DIRECTORY_NAMES) or (siblings and siblings <= set(SPLIT_ALIASES)):
            mask_directories |= {(*parent, name) for name in mask_names}
    stems = [(parts[:-1], parts[-1].rpartition(".")[0]) for parts in images]
    existing_stems = set(stems)
    return [
        parts
        for parts, (directory, stem) in zip(images, stems, strict=True)
        if mask_directories.isdisjoint(parts[:depth] for depth in range(len(parts)))
        and not ((match := _MASK_STEM.fullmatch(stem)) and (directory, match[1]) in existing_stems)
    ]


def _select_labelled_images(images: list[PathParts], class_depth: int) -> list[PathParts]:
    """Return the `images` in a class directory. A lone directory such as `val/images` is not a class."""
    nested_images = [parts for parts in images if len(parts) > class_depth + 1]
    directories = {parts[: class_depth + 1] for parts in nested_images}
    child_counts = Counter(directory[:-1] for directory in directories)
    class_directories = {
        directory
        for directory in directories
        if child_counts[directory[:-1]] > 1 or directory[-1].lower() not in IMAGE_DIRECTORY_NAMES
    }
    return [parts for parts in nested_images if parts[: class_depth + 1] in class_directories]


def list_labelled_files(
    root: Path, data_dir: Path | None, reporter: ProgressReporter, require_classes: bool
) -> Listing:
    """List the images under `root`, in sorted order.

    Args:
        root: The directory.
        data_dir: A further directory in which to look for the images that a labels table names.
        reporter: Is told of the paths that are skipped.
        require_classes: Whether to skip images that have no class, which otherwise are a class.
    """
    entries = sorted(_walk_directory(root))
    images = _remove_masks(list(filter(_is_image, entries)))
    nested_images = [parts for parts in images if len(parts) > 1]
    splits = {name: infer_split(name) for name in dict.fromkeys(parts[0] for parts in nested_images)}
    has_splits = _has_split_directories(splits, nested_images)
    if has_splits and (other_names := [name for name, split in splits.items() if not split]):
        raise InputError(
            f"{root} has images in {format_list(other_names)} beside its train directory. If they are a "
            "split, name it train, val or test. Otherwise move them out of the data set."
        )
    class_depth = 1 if has_splits else 0
    if has_splits and all(len(parts) > 2 and parts[0] == parts[1] for parts in nested_images):
        class_depth = 2  # Each split's archive was extracted into a directory of its own name.
    labelled_images = _select_labelled_images(nested_images, class_depth)
    _check_no_nested_splits(root, labelled_images, class_depth)
    split_by_directory = {name: split for name, split in splits.items() if split and has_splits}

    def get_split(parts: PathParts) -> str:
        return split_by_directory.get(parts[0], "train")

    groups = find_subdirectory_groups([parts[class_depth + 1 : -1] for parts in labelled_images])
    files = [
        # macOS writes an accent as a combining character.
        ImageFile("/".join(parts), get_split(parts), unicodedata.normalize("NFC", parts[class_depth]), group)
        for parts, group in zip(labelled_images, groups, strict=True)
    ]
    # Tables label the images of the splits that have no class directories.
    labelled_splits = {file.split for file in files}
    table_paths = [
        parts for parts in entries if len(parts) <= class_depth + 1 and is_label_table(Path(*parts))
    ]
    full_table_paths = [root.joinpath(*parts) for parts in table_paths]
    if files:
        files = attach_table_rows(files, full_table_paths)
    if len({file.class_name for file in files}) < 2 or labelled_splits != set(map(get_split, images)):
        table_files = read_directory_tables(root, full_table_paths, data_dir)
        if len({file.class_name for file in files}) < 2 and table_files and not has_splits:
            files, labelled_splits = [], set()  # The only directory holds the images, and is not a class.
        for file in table_files:
            split = split_by_directory.get(file.path.partition("/")[0], file.split)
            if split not in labelled_splits:
                files.append(replace(file, split=split))

    root_name = root.resolve().name
    if not require_classes:
        unlabelled_images: list[PathParts]
        listed_paths = {file.path for file in files}
        if files:
            unlabelled_images = [parts for parts in images if len(parts) == 1 and labelled_images]
        else:
            unlabelled_images = nested_images if has_splits else images
        files += [
            ImageFile(path, get_split(parts), root_name)
            for parts in unlabelled_images
            if (path := "/".join(parts)) not in listed_paths
        ]
        if not files:
            raise InputError(f"{root} has no images.")

    used_paths = {file.path for file in files}
    if any(file.cells for file in files):
        used_paths.update(map("/".join, table_paths))
    if paths := [path for path in map("/".join, entries) if path not in used_paths]:
        template = "Skipped {path_count:count:path} with no image of a class: {paths:list:3}."
        reporter.emit(Diagnostic("paths-skipped", template, path_count=len(paths), paths=paths))
    return make_listing(root, root_name, files)


def _check_no_nested_splits(root: Path, images: list[PathParts], class_depth: int) -> None:
    for directory in sorted({parts[:-1] for parts in images}):
        if any(name.lower() in SPLIT_ALIASES for name in directory[class_depth + 1 :]):
            raise InputError(
                f"{root.joinpath(*directory)} is a split inside a class. "
                "Put the splits at the top level, as in train/cat/1.png."
            )


def list_unlabelled_files(paths: Sequence[Path]) -> Listing:
    """List `paths`, which are images or directories of images, as one class. Paths are kept as given."""
    image_paths: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file. Check the path.")
        if path.is_dir():
            image_paths += [
                path.joinpath(*parts) for parts in sorted(_walk_directory(path)) if _is_image(parts)
            ]
        else:
            image_paths.append(path)
    if not image_paths:
        raise InputError(f"there are no images in {format_list(paths) or 'an empty list'}.")
    return Listing(Path(), INPUT_NAME, [ImageFile(str(path), "test", "") for path in image_paths])
