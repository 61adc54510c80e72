"""Select the array of a file that has a given role."""

from typing import Literal, overload

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.importing.files import Selection, SourceFile
from openset_oracle.featurestore.importing.roles import ROLES, Candidate, KeyQuery, Role, Search, Tier

_UNCONSTRAINED = KeyQuery()


@overload
def resolve_key(
    file: SourceFile, role: str, key: str | None = ..., query: KeyQuery = ..., *, required: Literal[True]
) -> Selection: ...


@overload
def resolve_key(
    file: SourceFile, role: str, key: str | None = ..., query: KeyQuery = ..., *, required: bool
) -> Selection | None: ...


def resolve_key(
    file: SourceFile, role: str, key: str | None = None, query: KeyQuery = _UNCONSTRAINED, *, required: bool
) -> Selection | None:
    """Return the array that `key` denotes or, without a key, the only candidate for `role`.

    Args:
        file: The file to search.
        role: A key of `ROLES`.
        key: The user's explicit key, if any.
        query: The constraints on the candidates.
        required: Whether `file` must contain the array. This selects the role's search, and whether a missing
            array raises an error or returns None.

    Raises:
        InputError: The array is ambiguous, unreadable, or required and missing.
    """
    definition = ROLES[role]
    if key:
        selection = file.select_array(key, query.split)
    else:
        search = definition.required_search if required else definition.optional_search
        candidate_keys = _run_search(file, definition, search, query)
        accepts_first = definition.accepts_first and not required
        # If no candidate is readable, the read error of the first is more useful than a list of them.
        if len(candidate_keys) > 1 and not accepts_first and file.arrays.keys() & candidate_keys:
            raise _make_ambiguous_error(file, definition, query, candidate_keys)
        selection = file.select_array(candidate_keys[0]) if candidate_keys else None
    if selection is None and required:
        raise _make_missing_error(file, definition, query, key or query.key_filter)
    return selection


def match_keys(file: SourceFile, role: Role, tier: Tier, query: KeyQuery = _UNCONSTRAINED) -> list[str]:
    """Return the keys of `file` that meet every criterion of `tier`, evaluated for `role` and `query`."""
    arrays = file.arrays
    candidates = (Candidate(file, key, arrays.get(key), role.name, query) for key in file.keys)
    return [candidate.key for candidate in candidates if all(criterion(candidate) for criterion in tier)]


def _run_search(file: SourceFile, role: Role, search: Search, query: KeyQuery) -> list[str]:
    for tier in search:
        if keys := match_keys(file, role, tier, query):
            return keys
    return []


def _format_hint(role: Role) -> str:
    if role.option is None:
        return "Keep only one in the file."
    return f"Select one with {role.option} {role.option_syntax}."


def _make_ambiguous_error(file: SourceFile, role: Role, query: KeyQuery, keys: list[str]) -> InputError:
    hint = _format_hint(role)
    if role.name == "latents" and all(key in file.arrays and file.arrays[key].columns for key in keys):
        hint += " To combine columns, pass a list or a pattern, such as --latents '*'."
    return InputError(
        f"{file.name} has several candidates for the {role.description.format(size=query.size)}: "
        f"{file.format_keys(keys)}. {hint}"
    )


def _make_missing_error(file: SourceFile, role: Role, query: KeyQuery, key: str | None) -> InputError:
    subject = f"array '{key}'" if key else "candidate"
    return InputError(
        f"{file.name} has no {subject} for the {role.description.format(size=query.size)}. "
        f"It contains: {file.format_keys()}. {_format_hint(role)}"
    )
