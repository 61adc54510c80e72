"""The types of registry entries. An entry declares, as data, all that the pipeline knows about a method."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from openset_oracle.common.parameters import format_value
from openset_oracle.detectors.base import (
    ExecutionContext,
    FeatureBatch,
    FitContext,
    LabeledRows,
    concatenate_batches,
)
from openset_oracle.detectors.oracles.base import OracleFitContext
from openset_oracle.detectors.parameters import Count, ReferenceSplit
from openset_oracle.detectors.requirements import Input
from openset_oracle.kernels.runtime.threads import WorkerPool

Kind = Literal["detector", "adaptive", "oracle"]
HeldOutModel = Literal["forest", "linear", "mlp"]

# Every detector with a fit function gets this setting. It selects the `FitContext`, so it is no parameter.
REFERENCE_SETTING = "reference"
DEFAULT_FOLD_COUNT = 4
# The default of a setting that is chosen from the reference rows.
AUTO = "auto"


class Setting(NamedTuple):
    annotation: Any
    default: Any


def _read_settings(function: Callable[..., object]) -> dict[str, Setting]:
    return {
        name: Setting(parameter.annotation, parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


@dataclass(frozen=True, kw_only=True)
class Method:
    """The fields of every entry.

    Args:
        summary: One sentence for `oracle score --list` and the docs.
        requires: The inputs without which the method is skipped.
        source: The paper that introduced it.
        reference_copies: For the memory estimate, the number of float32 copies of the rows it is fitted on.
        has_square_matrices: For the memory estimate, whether it factorizes a width x width matrix.
        has_class_matrices: For the memory estimate, whether it builds classes x classes matrices.
        count_class_vectors: For a state with many vectors of the latents' width for each class, returns their
            number from that width and the settings. Their memory is estimated, and `auto` skips the method.
        neighbor_count_setting: The setting that holds its number of neighbors. Their memory is estimated, and
            larger counts run first, since one search serves every smaller count.
        searches_in_fit: Whether fitting finds the neighbors of every reference row, which adds to its time.
        constant_score_hint: A sentence for the note that all scores are equal.
        grid: For some settings, the values that `--tune` compares with the default.
    """

    kind: ClassVar[Kind] = "detector"
    trains_on_test_classes: ClassVar[bool] = (
        False  # Whether it is trained on the unknown classes that it is tested on.
    )
    is_held_out: ClassVar[bool] = False  # Whether it is trained on other unknown classes than those.
    is_user_defined: ClassVar[bool] = False
    batch_hint: ClassVar[str] = ""  # Why it cannot be fitted before the rows that it scores are known.

    summary: str = ""
    requires: tuple[Input, ...] = ()
    source: str = ""
    reference_copies: int = 0
    has_square_matrices: bool = False
    has_class_matrices: bool = False
    count_class_vectors: Callable[[int, Mapping[str, Any]], int] | None = None
    neighbor_count_setting: str | None = None
    searches_in_fit: bool = False
    constant_score_hint: str = ""
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @cached_property
    def settings(self) -> dict[str, Setting]:
        """The settings that a user may give, by name."""
        return {}

    def format_defaults(self) -> list[str]:
        """Return `name=default` for each setting."""
        return [f"{name}={format_value(setting.default)}" for name, setting in self.settings.items()]

    def format_grid(self) -> list[str]:
        """Return `name=A/B/...` for each setting that `--tune` searches."""
        return [f"{name}={'/'.join(map(format_value, values))}" for name, values in self.grid.items()]


@dataclass(frozen=True, kw_only=True)
class FitScoreMethod(Method):
    """A method with a score function.

    Args:
        fit: Returns the state. Its keyword-only parameters are the settings. None for a stateless detector,
            whose score function has the settings.
        score: Returns one score for each row of a batch.
        fit_score: An optional, faster `fit_score(context, batch, **parameters)` with the same scores.
        fit_progress_fraction: The fraction of the progress bar that `fit` takes.
    """

    fit: Callable[..., Any] | None = None
    score: Callable[..., np.ndarray]
    fit_score: Callable[..., np.ndarray] | None = None
    fit_progress_fraction: float = 0.0

    @cached_property
    def settings(self) -> dict[str, Setting]:
        return _read_settings(self.fit or self.score)

    @property
    def state_type(self) -> Any:
        """The annotation of the state in the score function, or None if it takes none."""
        annotation = next(iter(inspect.signature(self.score).parameters.values())).annotation
        return None if annotation is FeatureBatch else annotation

    def create_fitted(
        self, context: FitContext | OracleFitContext | None, parameters: Mapping[str, Any], name: str = ""
    ) -> "FittedMethod":
        """Fit on `context` with `parameters`. Only a result that has its registry `name` can be saved."""
        return FittedMethod(name, self, parameters, self.fit(context, **parameters) if self.fit else None)

    def compute_scores(
        self,
        context: FitContext | OracleFitContext | None,
        batches: Sequence[FeatureBatch],
        parameters: Mapping[str, Any],
        workers: WorkerPool,
    ) -> np.ndarray:
        """Fit once, and return the concatenated scores of `batches`. The state is not kept.

        Args:
            context: What to fit on, or None for a stateless detector.
            batches: The rows to score.
            parameters: A value for each keyword-only parameter.
            workers: The threads, whose progress runs from 0 to 1 over the whole call.
        """
        if self.fit_score is not None:
            return self.fit_score(context, concatenate_batches(batches), **parameters)
        progress = self.fit_progress_fraction
        if context is not None:
            context = replace(context, workers=workers.with_progress_range(0, progress))
        score_batch = self.create_fitted(context, parameters).compute_scores
        progress_per_row = (1 - progress) / sum(map(len, batches))
        scores = []
        for batch in batches:
            start, progress = progress, min(1.0, progress + progress_per_row * len(batch))
            scores.append(score_batch(batch, ExecutionContext(workers.with_progress_range(start, progress))))
        return np.concatenate(scores)


@dataclass(frozen=True, eq=False)
class FittedMethod:
    """The registry entry `method`, called `name`, with its `parameters` and, if it has one, its `state`."""

    name: str
    method: FitScoreMethod
    parameters: Mapping[str, Any]
    state: Any

    def compute_scores(self, batch: FeatureBatch, execution: ExecutionContext) -> np.ndarray:
        """Return a score for each row of `batch`, computed with `execution`."""
        if self.state is None:
            return self.method.score(batch, execution, **self.parameters)
        return self.method.score(self.state, batch, execution)


@dataclass(frozen=True, kw_only=True)
class Detector(FitScoreMethod):
    """A method that sees no unknown rows. Its fit function takes a `FitContext`.

    Args:
        default_reference: The default of the `reference` setting.
        uses_softmax: Whether it requires at least two logits.
        auto_settings: For each setting whose default is "auto", the rule that chooses its value from the
            `FitContext` and the default in the signature of `fit`.
    """

    default_reference: ReferenceSplit = "train"
    uses_softmax: bool = False
    auto_settings: Mapping[str, Callable[[FitContext, Any], Any]] = field(default_factory=dict)

    @cached_property
    def settings(self) -> dict[str, Setting]:
        if self.fit is None:
            return _read_settings(self.score)
        settings = _read_settings(self.fit)
        for name in self.auto_settings:
            settings[name] = Setting(settings[name].annotation | Literal["auto"], AUTO)
        return settings | {REFERENCE_SETTING: Setting(ReferenceSplit, self.default_reference)}

    @cached_property
    def published_defaults(self) -> dict[str, Any]:
        """The defaults in the signature of its function, from which the rules of `auto_settings` start."""
        return {name: setting.default for name, setting in _read_settings(self.fit or self.score).items()}

    def resolve_settings(self, settings: Mapping[str, Any], context: FitContext) -> dict[str, Any]:
        """Return `settings`, with each "auto" replaced by its rule's value for the rows of `context`."""
        return dict(settings) | {
            name: choose_value(context, self.published_defaults[name])
            for name, choose_value in self.auto_settings.items()
            if settings[name] == AUTO
        }


@dataclass(frozen=True, kw_only=True)
class AdaptiveMethod(FitScoreMethod):
    """A method that learns from the rows that it scores, without their labels.

    Args:
        fit_pool: Takes the train `FitContext`, the known val rows, a batch and its groups. Returns the
            out-of-sample scores of that batch, and the state with which `score` scores later rows.
    """

    kind = "adaptive"
    batch_hint = "it learns from an unlabelled batch. Use `oracle discover STORE INPUT -o detector.h5`."

    fit_pool: Callable[[FitContext, LabeledRows, FeatureBatch, np.ndarray | None], tuple[np.ndarray, Any]]


@dataclass(frozen=True, kw_only=True)
class Oracle(FitScoreMethod):
    """A classifier of known against unknown rows. Its fit function takes an `OracleFitContext`.

    Args:
        held_out_model: The model that oracle-held-out uses when this oracle is the best.
        is_single_threaded: Whether fitting uses one thread, so that folds should run in parallel.
    """

    kind = "oracle"
    trains_on_test_classes = True

    requires: tuple[Input, ...] = (Input.KNOWN_AND_UNKNOWN_ROWS,)
    reference_copies: int = 1
    fit_progress_fraction: float = 1.0
    held_out_model: HeldOutModel
    is_single_threaded: bool = False


@dataclass(frozen=True, kw_only=True)
class HeldOutSettings:
    """The settings of oracle-held-out: the oracle to train, and the number of folds of unknown classes."""

    model: Literal["best", HeldOutModel] = "best"
    folds: Count = DEFAULT_FOLD_COUNT


@dataclass(frozen=True, kw_only=True)
class HeldOutOracle(Method):
    """An evaluation of another oracle on unknown classes that are absent from its training rows.

    Args:
        models: For each model, the oracle's name in the registry, and its non-default parameters.
        default_model: What "best" means when no other oracle has run.
    """

    kind = "oracle"
    is_held_out = True
    batch_hint = "it requires the labels of the rows that it scores."

    models: Mapping[str, tuple[str, Mapping[str, Any]]]
    default_model: HeldOutModel

    @cached_property
    def settings(self) -> dict[str, Setting]:
        return _read_settings(HeldOutSettings)

    def resolve_settings(self, settings: Mapping[str, Any], best_oracle: Method | None) -> dict[str, Any]:
        """Return `settings`, with the model "best" replaced by that of `best_oracle`."""
        resolved = HeldOutSettings(**settings)
        if resolved.model == "best":
            model = best_oracle.held_out_model if isinstance(best_oracle, Oracle) else self.default_model
            resolved = replace(resolved, model=model)
        return {name: getattr(resolved, name) for name in self.settings}
