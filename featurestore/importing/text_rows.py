"""Find the texts of a table or a .txt file, and the column of their labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.formats.text_layout.cells import classify_column
from openset_oracle.featurestore.importing.builder import ImportPlanBuilder
from openset_oracle.featurestore.importing.files import SourceFile, SourceFileCache
from openset_oracle.featurestore.importing.new_rows import INPUT_NAME, find_input_store
from openset_oracle.featurestore.importing.plan import RowSource, Shard
from openset_oracle.featurestore.names import infer_role, is_group_name, is_text_name, normalize_name

_LABEL_NAMES = ("intent", "topic", "sentiment", "emotion")
# Hugging Face's data sets have such a column beside their integer labels.
_LABEL_TEXT_NAMES = ("label_text", "label_name")
_SAMPLE_ROW_COUNT = 1000
_MIN_SENTENCE_WORD_COUNT = 3


class NewTexts(NamedTuple):
    """Texts without labels, with the id and the group of each if the input has them."""

    texts: list[str]
    ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    shards: Sequence[Shard] = ()


def _read_sample(array: Array) -> list[str]:
    """Return the first non-empty cells of `array`, or none unless it is a vector of strings."""
    if not array.is_vector or array.dtype.kind not in "SUOT":
        return []
    return list(filter(None, array.read_vector().tolist()))[:_SAMPLE_ROW_COUNT]


def _is_mostly_distinct(cells: list[str]) -> bool:
    return 2 * len(set(cells)) > len(cells)


def _is_label_name(key: str) -> bool:
    return infer_role(key) == "labels" or normalize_name(key) in _LABEL_NAMES


def _list_unassigned_keys(file: SourceFile) -> list[str]:
    return [key for key in file.arrays if infer_role(key) is None and not is_group_name(key)]


def _list_text_keys(file: SourceFile, default_key: str | None) -> list[str]:
    """Return the candidates for the texts of `file`: by name, or else by their distinct words."""
    vector_keys = [key for key, array in file.arrays.items() if array.dtype.kind in "SUOT"]
    for name in filter(None, (default_key, "text")):
        if keys := [key for key in vector_keys if key.casefold() == name.casefold()]:
            return keys
    samples = {key: _read_sample(file.arrays[key]) for key in _list_unassigned_keys(file)}
    keys = [key for key, cells in samples.items() if classify_column(cells) == "text"]
    keys += [key for key, cells in samples.items() if cells and is_text_name(key) and key not in keys]
    keys = [key for key in keys if not _is_label_name(key)]
    distinct_keys = [key for key in keys if _is_mostly_distinct(samples[key])]
    # A column of distinct single words, such as codes or URLs, does not compete with one of sentences.
    sentence_keys = [key for key in distinct_keys if any(" " in cell for cell in samples[key])]
    if named_keys := list(filter(is_text_name, keys)):
        return [key for key in keys if key in named_keys or key in sentence_keys]
    return sentence_keys or distinct_keys or (keys if len(file.keys) == 1 else [])


def find_text_shards(
    file: SourceFile, key: str | None, *_: object, default_key: str | None = None
) -> list[Shard]:
    """Return the texts of `file` as its one shard: the column `key`, or else the only candidate.

    A column called `default_key` is preferred to the other candidates.
    """
    keys = [key] if key else _list_text_keys(file, default_key)
    selection = file.select_array(keys[0]) if len(keys) == 1 else None
    if selection is None or selection.array.dtype.kind not in "SUOT" or not selection.array.is_vector:
        if len(keys) > 1:
            cause = f"several candidates for the texts: {format_list(keys)}"
        else:
            names = format_list(name for name in file.keys if name != "*")
            cause = f"no column {f"'{key}' " if key else ''}of texts. Its columns are: {names}"
        raise InputError(f"{file.name} has {cause}. Select one as {file.name}:COLUMN.")
    if selection.key != default_key and not (key or is_text_name(selection.key)):
        _check_header(file, selection.key)
    # The import's rows are those of a matrix, which for texts is never read.
    matrix = replace(selection.array, shape=(selection.array.shape[0], 1), columns=None)
    return [Shard(selection, matrix, matrix, is_inferred=False)]


def _check_header(file: SourceFile, text_key: str) -> None:
    """Raise an `InputError` if the header, which has `text_key`, seems to be a data row."""
    for key in _list_unassigned_keys(file):
        if key in _read_sample(file.arrays[key]):
            raise InputError(
                f"{file.name} has no header: '{key}' in its first row is a label. Add a first row of column "
                "names, such as text and label."
            )
    if len(text_key.split()) >= _MIN_SENTENCE_WORD_COUNT:
        raise InputError(
            f"{file.name} has no header, or names its texts '{text_key}'. Add a first row of column names, "
            f"such as text and label, or select that column as {file.name}:COLUMN."
        )


def read_texts(source: RowSource) -> list[str]:
    """Return the stripped texts of `source`, whose shards are from `find_text_shards`."""
    return [text.strip() for shard in source.shards for text in shard.selection.array.read_vector().tolist()]


def find_label_key(shard: Shard) -> str | None:
    """Return the key of the labels beside the texts `shard`, or None if there is no candidate."""
    file = shard.file
    keys = [key for key in file.arrays if _is_label_name(key) and key != shard.key]
    keys = [key for key in keys if key.casefold() == "label"] or keys
    keys = [key for key in file.arrays if normalize_name(key) in _LABEL_TEXT_NAMES] or keys
    if not keys:
        samples = {key: _read_sample(file.arrays[key]) for key in _list_unassigned_keys(file)}
        keys = [key for key, cells in samples.items() if cells and not _is_mostly_distinct(cells)]
        keys = [key for key in keys if key != shard.key]
    if len(keys) > 1:
        raise InputError(
            f"{file.name} has several candidates for the labels: {format_list(keys)}. Select one with "
            "--labels COLUMN."
        )
    return keys[0] if keys else None


def is_text_sequence(inputs: Any) -> bool:
    """Return whether `inputs` is a list, a tuple, a vector or a Series that contains a string."""
    is_sequence = isinstance(inputs, list | tuple) or getattr(inputs, "ndim", 0) == 1
    return is_sequence and any(isinstance(item, str) for item in inputs)


def read_new_texts(
    inputs: Any, width: int, default_key: str | None, allow_pickle: bool, with_groups: bool
) -> NewTexts | None:
    """Return the texts of the input of a text encoder, or None if it has latents instead.

    Args:
        inputs: A sequence of strings, none of which is taken for a path, or a reference to tables.
        width: The number of latent columns.
        default_key: The name of the column of texts that the store was extracted from.
        allow_pickle: Whether pickles may be loaded.
        with_groups: Whether to search the tables for groups.
    """
    if is_text_sequence(inputs):
        for index, item in enumerate(inputs):
            if not isinstance(item, str):
                raise InputError(f"item {index} of the texts is {item!r}. Each must be a str.")
        return NewTexts([text.strip() for text in inputs])
    if find_input_store(inputs):
        return None
    cache = SourceFileCache(allow_pickle, has_texts=True)
    try:
        file, key = cache.resolve_reference(inputs, INPUT_NAME)[0]
    except InputError as error:
        hint = " A str is a path: pass texts in a list." if isinstance(inputs, str) else ""
        raise InputError(f"{error}{hint}") from error
    if _has_latents(file, key, width, default_key):
        return None

    def find_shards(file: SourceFile, key: str | None, *_: object) -> list[Shard]:
        return find_text_shards(file, key, default_key=default_key)

    builder = ImportPlanBuilder(cache, shard_finder=find_shards)
    builder.add_split(inputs, "test", INPUT_NAME)
    builder.bind_roles(dict.fromkeys(["ids", *(["groups"] if with_groups else [])]))
    (source,) = builder.sources
    return NewTexts(read_texts(source), source.get_values("ids"), source.get_values("groups"), source.shards)


def _has_latents(file: SourceFile, key: str | None, width: int, default_key: str | None) -> bool:
    """Return whether `file`, or its array `key`, has latents of `width` and no column named for texts."""
    if key:
        selection = file.select_array(key)
        return selection is not None and selection.array.dtype.kind in "fiub"
    if any(name == default_key or is_text_name(name) for name, array in file.arrays.items() if array.columns):
        return False
    is_numeric = all(array.dtype.kind in "fiub" for array in file.arrays.values())
    return is_numeric or any(
        array.dtype.kind == "f" and array.shape[1:] == (width,) for array in file.arrays.values()
    )
