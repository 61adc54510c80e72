"""Read the labels of images from a table, or from a list of `path label` lines."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.text import format_list
from openset_oracle.datasets.listing import (
    IMAGE_DIRECTORY_NAMES,
    ImageFile,
    Listing,
    find_subdirectory_groups,
    make_listing,
)
from openset_oracle.featurestore.classes import MISSING_TEXTS
from openset_oracle.featurestore.formats import open_container, split_file_name
from openset_oracle.featurestore.formats.base import ReadOptions
from openset_oracle.featurestore.importing.values import normalize_texts
from openset_oracle.featurestore.names import (
    IMAGE_SUFFIXES,
    infer_role,
    infer_split,
    is_group_name,
    normalize_name,
)

type Columns = dict[str, list[str]]

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".jsonl", ".feather", ".xlsx")
# OpenOOD keeps its lists in data/benchmark_imglist/NAME, and their images in these directories of data.
_OPENOOD_IMAGE_DIRECTORIES = ("images_classic", "images_largescale")
_MAX_ANCESTOR_COUNT = 2


def is_label_table(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a table or a list."""
    return split_file_name(path)[1] in _TABLE_SUFFIXES


def list_table_files(table_path: Path, data_dir: Path | None) -> Listing:
    """List the images in the table `table_path`. They may be in `data_dir`."""
    with prefix_errors(str(table_path)):
        files = _read_table(table_path, _read_columns(table_path), table_path.parent, data_dir, "train")
        if not files:
            raise InputError("it must have a column of image paths and a column of labels.")
    name = split_file_name(table_path)[0]
    files = _merge_files(files)
    return make_listing(table_path.parent, name, files, table_path.name.removeprefix(name))


def read_directory_tables(root: Path, table_paths: Sequence[Path], data_dir: Path | None) -> list[ImageFile]:
    """List the images that `table_paths` label, relative to `root`. Tables of other things are ignored."""
    stems = {path: split_file_name(path)[0] for path in table_paths if "submission" not in path.name.lower()}
    train_names = {normalize_name(stem) for stem in stems.values() if infer_split(stem) == "train"}
    files = []
    for path, stem in stems.items():
        is_list = split_file_name(path)[1] == ".txt" and infer_split(stem)
        if is_list and train_names and normalize_name(stem) not in train_names:
            continue  # OpenOOD's test_svhn.txt is beside train_cifar10.txt, and is another data set.
        with prefix_errors(str(path)):
            try:
                columns = _read_columns(path)
            except InputError:
                if is_list or "label" in stem.lower() or "annotation" in stem.lower():
                    raise
                continue  # Such as a licence or a README.
            files += _read_table(path, columns, root, data_dir, infer_split(stem) or "train")
    return _merge_files(files)


def attach_table_rows(files: list[ImageFile], table_paths: Sequence[Path]) -> list[ImageFile]:
    """Return `files`, which have their classes, with the rows that name them in the tables `table_paths`."""
    indices_by_key: defaultdict[str, list[int]] = defaultdict(list)
    for index, file in enumerate(files if table_paths else ()):
        path = PurePosixPath(file.path)
        for key in {path.stem, *("/".join(path.parts[depth:]) for depth in range(len(path.parts)))}:
            indices_by_key[key].append(index)
    unique_indices = {key: indices[0] for key, indices in indices_by_key.items() if len(indices) == 1}
    files = list(files)
    for table_path in table_paths:
        columns = {}
        with suppress(InputError):  # The data set is complete without this file.
            columns = _read_columns(table_path)
        key_columns = [
            name
            for name, values in columns.items()
            if len(set(values)) == len(values) and not unique_indices.keys().isdisjoint(values)
        ]
        # A row number may equal a file's name by chance.
        key_columns = [
            name for name in key_columns if infer_role(name) == "ids" or not columns[name][0].isdecimal()
        ]
        for row, key in enumerate(columns[key_columns[0]] if key_columns else ()):
            if key in unique_indices and not files[index := unique_indices[key]].cells:
                files[index] = replace(
                    files[index], cells={name: values[row] for name, values in columns.items()}
                )
    return files


def _read_columns(path: Path) -> Columns:
    container = open_container(path, ReadOptions())
    names = [name for key in container.list_keys() for name in container.get_array(key).columns or ()]
    arrays = {name: container.get_array(name) for name in names}
    columns = {name: array.read_vector().astype(str).tolist() for name, array in arrays.items()}
    if any(map(_has_image_suffix, columns)):  # In a table of text alone, the first row reads as a header.
        return {str(index): [name, *values] for index, (name, values) in enumerate(columns.items())}
    return columns


def _has_image_suffix(text: str) -> bool:
    return PurePosixPath(text).suffix.lower() in IMAGE_SUFFIXES


class _ImageFinder:
    """Resolves the paths in a table: whole file names, or names without their suffix."""

    def __init__(self, table_path: Path, data_dir: Path | None) -> None:
        directory = table_path.parent.resolve()
        split = infer_split(split_file_name(table_path)[0])
        subdirectories = sorted(path for path in directory.iterdir() if path.is_dir())
        split_directories = [path for path in subdirectories if split and infer_split(path.name) == split]
        local_directories = [
            base / name
            for base in split_directories or subdirectories
            for name in ("", *IMAGE_DIRECTORY_NAMES)
        ]
        outer_directories = [
            ancestor / name
            for ancestor in directory.parents[:_MAX_ANCESTOR_COUNT]
            for name in ("", *_OPENOOD_IMAGE_DIRECTORIES, *IMAGE_DIRECTORY_NAMES)
        ]
        tiers = [[directory], local_directories, [data_dir.resolve()] if data_dir else [], outer_directories]
        self._tiers = [list(filter(Path.is_dir, tier)) for tier in tiers]

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for directory in (*self._tiers[0], *self._tiers[1]):
            for path in directory.iterdir():
                if _has_image_suffix(path.name):
                    paths[path.stem].append(path)
        return paths

    def find_paths(self, text: str) -> list[Path]:
        """Return the files that `text` may name, from the nearest directories that have any."""
        if not _has_image_suffix(text):
            return self._paths_by_stem.get(text, [])
        text = text.replace("\\", "/")
        for tier in self._tiers:
            if paths := {path for directory in tier if (path := directory / text).is_file()}:
                return sorted(paths)
        return []

    def resolve_path(self, text: str) -> Path:
        """Return the one file that `text` names."""
        paths = self.find_paths(text)
        if not paths:
            raise InputError(f"there is no image '{text}'. Pass the directory that it is in as --data-dir.")
        if len(paths) > 1:
            raise InputError(f"'{text}' may be any of {format_list(paths)}. Write the whole relative path.")
        return paths[0]


def _select_column(candidates: list[str], role: str, conventional_name: str) -> str | None:
    """Return the only one of `candidates`, or else the only one that is named for `role`."""
    names = [name for name in candidates if infer_role(name) == role] or candidates
    if conventional_name in names:
        return conventional_name
    if len(names) > 1:
        raise InputError(
            f"the {conventional_name} column may be any of {format_list(names)}. Name it {conventional_name}."
        )
    return names[0] if names else None


def _read_table(
    table_path: Path, columns: Columns, root: Path, data_dir: Path | None, default_split: str
) -> list[ImageFile]:
    """Return the image of each row, or none if `columns` lack paths or labels."""
    finder = _ImageFinder(table_path, data_dir)
    path_candidates = [
        name for name, values in columns.items() if values and _has_image_suffix(values[0])
    ] or [
        name
        for name, values in columns.items()
        if values and len(set(values)) == len(values) and finder.find_paths(values[0])
    ]
    path_column = _select_column(path_candidates, "ids", "path")
    other_columns = [name for name in columns if name not in (path_column, *path_candidates)]
    split_columns = [name for name in other_columns if infer_role(name) == "split"]
    label_candidates = [
        name for name in other_columns if not is_group_name(name) and infer_role(name) in (None, "labels")
    ]
    if path_column is None or not label_candidates:
        return []
    if path_column == "0" and "1" in columns:  # No header. Tiny ImageNet has a box after the label.
        label_candidates = ["1"]
    labels = _normalize_labels(columns[_select_column(label_candidates, "labels", "label") or ""])
    texts = columns[path_column]
    for text, label in zip(texts, labels, strict=True):
        if label in MISSING_TEXTS:
            raise InputError(f"{text} has the missing label '{label}'. Label it, or remove its row.")

    splits = [default_split] * len(texts)
    if split_column := _select_column(split_columns, "split", "split"):
        splits = [infer_split(name) or "" for name in columns[split_column]]
        if "" in splits:
            invalid_name = columns[split_column][splits.index("")]
            raise InputError(f"column {split_column} must be train, val or test; got '{invalid_name}'.")
    groups = find_subdirectory_groups(list(map(_get_class_subdirectories, texts, labels)))
    resolved_root = root.resolve()
    return [
        ImageFile(
            Path(os.path.relpath(finder.resolve_path(text), resolved_root)).as_posix(),
            splits[row],
            labels[row],
            groups[row],
            {name: values[row] for name, values in columns.items()},
        )
        for row, text in enumerate(texts)
    ]


def _normalize_labels(labels: list[str]) -> list[str]:
    normalized_labels = normalize_texts(set(labels))
    return [normalized_labels[label] for label in labels]


def _get_class_subdirectories(path: str, label: str) -> tuple[str, ...]:
    directories = PurePosixPath(path).parts[:-1]
    return directories[directories.index(label) + 1 :] if label in directories else ()


def _merge_files(files: list[ImageFile]) -> list[ImageFile]:
    """Return each of `files` once, in sorted order, and reject contradictory rows."""
    files_by_path: dict[str, ImageFile] = {}
    for file in files:
        first = files_by_path.setdefault(file.path, file)
        if (first.class_name, first.split) != (file.class_name, file.split):
            raise InputError(
                f"{file.path} is listed as {first.class_name} in {first.split}, and as {file.class_name} in "
                f"{file.split}. Keep one of the rows."
            )
    train_names = {file.class_name for file in files if file.split == "train"}
    if "-1" in train_names and "0" in train_names:
        raise InputError(
            "label -1 is among the train labels, where it may mean unlabelled or unknown. Remove those rows, "
            "or list them separately for --unknown."
        )
    return [files_by_path[path] for path in sorted(files_by_path)]
