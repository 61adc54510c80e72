"""Find the arrays that describe the model and not its rows: the head and the class lists."""

from typing import Any

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.formats.estimators import HEAD_LABELS_SUFFIX
from openset_oracle.featurestore.importing.bindings import is_disabled
from openset_oracle.featurestore.importing.files import (
    KeyedFile,
    Selection,
    SourceFile,
    SourceFileCache,
    is_bare_key,
)
from openset_oracle.featurestore.importing.keys import resolve_key
from openset_oracle.featurestore.importing.plan import HeadPlan
from openset_oracle.featurestore.importing.roles import KeyQuery


def find_list(
    role: str, reference: Any, default_file: SourceFile, cache: SourceFileCache
) -> Selection | None:
    """Return a short vector, such as the class names.

    Args:
        role: A key of `ROLES`.
        reference: The user's reference, or None to search `default_file`.
        default_file: The file to which a bare key refers.
        cache: Opens a referenced file.
    """
    file, key = _locate_file(role, reference, default_file, cache)
    return resolve_key(file, role, key, required=reference is not None)


def plan_head(
    head: Any, bias: Any, width: int, default_file: SourceFile, cache: SourceFileCache
) -> HeadPlan | None:
    """Select the weight and the bias of the linear head, or return None if there is no head.

    Args:
        head: The user's reference to the weight or its module, "none", or None to search `default_file`.
        bias: The user's reference to the bias, or None to search the file of the weight.
        width: The number of latent columns.
        default_file: The file to which a bare key in `head` refers.
        cache: Opens the referenced files.
    """
    if is_disabled(head):
        return None
    file, key = _locate_file("head", head, default_file, cache)
    weight = resolve_key(file, "head", query=KeyQuery(size=width, key_filter=key), required=head is not None)
    if weight is None:
        if bias is not None:
            raise InputError("--bias requires a head, and none was found. Pass --head too.")
        return None
    shape = weight.array.shape
    if width not in shape:
        raise InputError(
            f"{weight.array.name} has shape {shape}, but the head must have shape (classes, {width}). "
            "Select another array with --head FILE:KEY, or pass --head none."
        )
    is_transposed = shape[1] != width
    class_count = shape[1] if is_transposed else shape[0]
    labels = file.select_array(weight.key.removesuffix("weight") + HEAD_LABELS_SUFFIX)
    file, key = _locate_file("bias", bias, file, cache)
    query = KeyQuery(size=class_count, related_key=weight.key, key_filter=key)
    bias_selection = resolve_key(file, "bias", query=query, required=bias is not None)
    return HeadPlan(weight, bias_selection, is_transposed, labels)


def _locate_file(role: str, reference: Any, default_file: SourceFile, cache: SourceFileCache) -> KeyedFile:
    if reference is None:
        return default_file, None
    if is_bare_key(reference):
        return default_file, reference.removeprefix(":")
    entries = cache.resolve_reference(reference, f"the {role}")
    if len(entries) > 1:
        raise InputError(f"{reference} matches {len(entries)} files. Pass one file for the {role}.")
    return entries[0]
