"""Parse the user's choice of methods: `NAME[:key=value[/value...],...][+NAME...]`, `auto`, or a group."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.parameters import format_value, validate_parameters
from openset_oracle.detectors.combination import COMBINATION, COMBINATION_NAME
from openset_oracle.detectors.method import AUTO, REFERENCE_SETTING, Detector, Method
from openset_oracle.detectors.parameters import ReferenceSplit
from openset_oracle.detectors.registry import GROUPS, METHODS
from openset_oracle.detectors.requirements import Input
from openset_oracle.featurestore.schema import NETWORK_SCORE_ARRAYS

type TuningRows = Literal["val unknowns", "held-out known classes"]

# `scoring.tuning` replaces it with the detector that it chooses. The fields are for the memory estimate.
AUTO_METHOD = Method(reference_copies=2, has_square_matrices=True)

_MAX_GRID_SIZE = 10_000
# The names in OpenOOD and pytorch-ood, for suggestions.
_ALIASES = {
    "msp": "max-softmax",
    "mls": "max-logit",
    "ebo": "energy",
    "mds": "mahalanobis",
    "rmds": "relative-mahalanobis",
    "klm": "kl-matching",
    "logitnorm": "max-softmax",
    "t2fnorm": "max-softmax",
    "rotpred": "rotation",
    "prototype": "knn",
}


@dataclass(frozen=True)
class Request:
    """A method with its settings.

    Args:
        text: The request as the user wrote it, which names its row in the results.
        method: Its registry entry.
        settings: The value of every setting, including the defaults. `resolve_request` replaces "auto".
        is_required: Whether a missing input is an error. Otherwise the method is skipped with a note.
        name: The method's name, without settings.
        grid: The values to compare on val rows, for some settings. Tuning moves the best into `settings`.
        members: The detectors of a combination.
        choice: After tuning, the chosen settings, or the detector that `auto` chose.
        tuned_on: The rows that made that choice.
    """

    text: str
    method: Method
    settings: dict[str, Any]
    is_required: bool
    name: str = ""
    grid: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    members: tuple["Request", ...] = ()
    choice: str | None = None
    tuned_on: TuningRows | None = None

    @property
    def requires(self) -> tuple[Input, ...]:
        """The inputs that the method or its members require."""
        return (*self.method.requires, *(item for member in self.members for item in member.requires))

    def format_settings(self) -> str:
        """Return the text that selects this method with these settings."""
        defaults = {key: setting.default for key, setting in self.method.settings.items()}
        items = [
            f"{key}={format_value(value)}" for key, value in self.settings.items() if value != defaults[key]
        ]
        return f"{self.name}:{','.join(items)}" if items else self.name

    @property
    def needs_tuning(self) -> bool:
        """Whether val rows have yet to choose a setting, or the detector."""
        return self.method is AUTO_METHOD or any(request.grid for request in (self, *self.members))

    @property
    def parameters(self) -> dict[str, Any]:
        """The keyword arguments of the method's functions."""
        return {name: value for name, value in self.settings.items() if name != REFERENCE_SETTING}

    @property
    def reference_split(self) -> ReferenceSplit | None:
        """The split whose known rows a detector is fitted on. None for a stateless detector or an oracle."""
        return self.settings.get(REFERENCE_SETTING)

    @property
    def fits_on_val(self) -> bool:
        """Whether the method is fitted on val rows: also a combination, or with `reference=val`."""
        return self.method.kind != "detector" or self.reference_split == "val" or bool(self.members)

    @property
    def neighbor_count(self) -> int:
        """The number of neighbors that the method finds for each row, or 0. For "auto", the published one."""
        name = self.method.neighbor_count_setting
        if name is None or not isinstance(self.method, Detector):
            return 0
        values = self.grid.get(name, [self.settings[name]])
        return max(self.method.published_defaults[name] if value == AUTO else value for value in values)


def parse_requests(texts: Iterable[str], tune: bool = False) -> list[Request]:
    """Return one request for each distinct item of `texts`, with groups expanded to their members.

    With `tune`, each setting that a text does not give gets the grid of its registry entry.
    """
    requests: dict[str, Request] = {}
    for text in texts:
        if text in GROUPS:
            for name in GROUPS[text]:
                requests.setdefault(name, _parse_request(name, tune, is_required=False))
        elif text == AUTO:
            requests[text] = Request(text, AUTO_METHOD, {}, is_required=True, name=AUTO)
        elif len(member_texts := re.split(r"\s*\+\s*(?![\d.])", text)) > 1:  # Not the sign in 1e+3.
            requests[text] = _parse_combination(text, member_texts, tune)
        else:
            requests[text] = _parse_request(text, tune, is_required=True)
    return list(requests.values())


def expand_grid(request: Request) -> list[Request]:
    """Return a request for each point of the grid of `request`."""
    points = [dict(zip(request.grid, values, strict=True)) for values in product(*request.grid.values())]
    return [replace(request, settings=request.settings | point, grid={}) for point in points]


def _parse_combination(text: str, member_texts: list[str], tune: bool) -> Request:
    members = tuple(_parse_request(member_text, tune, is_required=True) for member_text in member_texts)
    for member in members:
        if not isinstance(member.method, Detector):
            raise InputError(f"{text}: only detectors can be combined, and {member.name} is not one.")
        if "val" in member.grid.get(REFERENCE_SETTING, [member.reference_split]):
            raise InputError(
                f"{text}: the val rows calibrate a combination, so {member.name} cannot be fitted on them. "
                "Give it reference=train."
            )
    return Request(text, COMBINATION, {}, is_required=True, name=COMBINATION_NAME, members=members)


def _parse_request(text: str, tune: bool, is_required: bool) -> Request:
    name, _, assignments = text.partition(":")
    if name in GROUPS or name == AUTO:
        subject = AUTO if name == AUTO else "a group"
        raise InputError(f"{subject} takes no settings, and cannot be combined. Name a detector, not {text}.")
    if name not in METHODS:
        raise InputError(f"there is no detector '{name}'. {_suggest_method(name)}")
    if name in NETWORK_SCORE_ARRAYS and assignments:
        raise InputError(
            f"{name} reads stored scores, and takes no settings here. Pass {text} to --scores of train or "
            "extract, or to the key scores of a study."
        )
    method = METHODS[name]
    annotations = {key: setting.annotation for key, setting in method.settings.items()}
    settings = {key: setting.default for key, setting in method.settings.items()}
    values_by_key = {key: [settings[key], *values] for key, values in method.grid.items() if tune}
    with prefix_errors(text):
        for key, values_text in split_assignments(assignments).items():
            values_by_key[key] = [
                validate_parameters({key: value.strip()}, annotations, parse_text=True)[key]
                for value in values_text.split("/")
            ]
    settings |= {key: values[0] for key, values in values_by_key.items()}
    grid = {key: tuple(dict.fromkeys(values)) for key, values in values_by_key.items() if len(values) > 1}
    if grid and method.is_held_out:
        raise InputError(f"{text}: {name} cannot be tuned. Give each setting one value.")
    if math.prod(map(len, grid.values())) > _MAX_GRID_SIZE:
        raise InputError(f"the grid of {name} has over {_MAX_GRID_SIZE:,} points. Give fewer values.")
    return Request(text, method, settings, is_required, name, grid)


def split_assignments(text: str) -> dict[str, str]:
    """Return the values in the `text` "key=value,key=value" by their keys."""
    values: dict[str, str] = {}
    for assignment in filter(None, text.split(",")):
        key, _, value = (part.strip() for part in assignment.partition("="))
        if key in values:
            raise InputError(f"{key} is set twice. Write {key}=A/B to have the val rows choose.")
        values[key] = value
    return values


def _suggest_method(name: str) -> str:
    if "," in name:
        return "Give each detector with its own -d."
    if matches := difflib.get_close_matches(
        name.lower(), [*METHODS, *GROUPS, AUTO, *_ALIASES], n=1, cutoff=0.75
    ):
        return f"Did you mean {_ALIASES.get(matches[0], matches[0])}?"
    return "`oracle score --list` shows the names."
