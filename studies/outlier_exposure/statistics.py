"""The results of an exposure study, and their estimation from the scores of its arms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from openset_oracle.studies.outlier_exposure.estimators import (
    SIGNIFICANCE_LEVEL,
    Estimate,
    ScoredRows,
    apply_holm_correction,
    compute_influences,
    estimate_contrast,
)

if TYPE_CHECKING:
    from openset_oracle.reporting.document import Document

ArmKind = Literal[
    "all", "untrained", "without", "alone", "grown", "candidate", "all-again", "selected", "random"
]
Comparison = Literal["left-out", "alone", "selected-all", "selected-random"]
EffectVerdict = Literal["helps", "hurts", "better", "worse"]

# The comparisons of a family are corrected together.
_FAMILIES: dict[Comparison, str] = {
    "left-out": "left-out",
    "alone": "alone",
    "selected-all": "selection",
    "selected-random": "selection",
}


class Arm(NamedTuple):
    """A training condition. `outlier` is the class that is omitted or used alone; `size` counts classes."""

    kind: ArmKind
    outlier: str | None = None
    size: int | None = None

    def __str__(self) -> str:
        return " ".join(str(value) for value in self if value is not None)


TargetRuns = dict[Arm, dict[int, ScoredRows]]  # By arm and seed.
Runs = dict[str, TargetRuns]  # By target.


@dataclass(frozen=True)
class PublishedAuroc:
    """A published AUROC of the arm "all" or the arm `without` a class, against one unknown class or all."""

    target: str
    auroc: float
    without: str | None = None
    against: str | None = None


@dataclass(frozen=True)
class Level:
    """An arm's mean AUROC, with its 95% confidence interval."""

    target: str | None  # None for the mean over all targets.
    arm: ArmKind
    outlier: str | None
    size: int | None
    against: str | None  # None for all unknown classes.
    auroc: float
    low: float
    high: float
    seeds: int
    published: float | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON and CSV record."""
        return {
            "target": self.target,
            "arm": self.arm,
            "outlier": self.outlier,
            "size": self.size,
            "against": self.against,
            "auroc": self.auroc,
            "low": self.low,
            "high": self.high,
            "seeds": self.seeds,
            "published": self.published,
        }


@dataclass(frozen=True)
class Effect:
    """A paired difference of AUROC. Only the p-value is corrected for multiple comparisons."""

    target: str | None
    comparison: Comparison
    outlier: str | None
    against: str | None
    effect: float
    low: float
    high: float
    seeds: int
    p_value: float
    verdict: EffectVerdict | None

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON and CSV record."""
        return {
            "target": self.target,
            "comparison": self.comparison,
            "outlier": self.outlier,
            "against": self.against,
            "effect": self.effect,
            "low": self.low,
            "high": self.high,
            "seeds": self.seeds,
            "p_value": self.p_value,
            "verdict": self.verdict,
        }


@dataclass(frozen=True)
class Selection:
    """The outlier classes that were selected on the validation split."""

    target: str
    classes: list[str]
    samples: int | None  # The outliers in each arm that tests the selection, or None if all classes are kept.

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON record."""
        return {
            "target": self.target,
            "classes": self.classes,
            "samples": self.samples,
            "used_val_unknowns": True,
        }


@dataclass(frozen=True)
class Exposure:
    """The summary of an exposure study."""

    title: str
    objective: str
    detector: str
    classes: list[str]
    samples: int
    levels: list[Level]
    effects: list[Effect]
    selections: list[Selection] = field(default_factory=list)
    by_class: bool = False  # Whether the text formats show every effect against every unknown class.
    notes: list[str] = field(default_factory=list)
    provenance: Mapping[str, Any] = field(default_factory=dict)

    def as_rows(self) -> list[dict[str, Any]]:
        """Return what `--format csv` prints."""
        effect_rows = [
            effect.as_dict() | {"used_val_unknowns": _FAMILIES[effect.comparison] == "selection"}
            for effect in self.effects
        ]
        level_rows = [
            level.as_dict() | {"used_val_unknowns": level.arm == "selected"} for level in self.levels
        ]
        return effect_rows + level_rows

    def as_dict(self) -> dict[str, Any]:
        """Return what `--format json` prints."""
        return {
            "title": self.title,
            "settings": {
                **self.provenance,
                "detector": self.detector,
                "outlier_classes": self.classes,
                "outlier_samples": self.samples,
            },
            "effects": [effect.as_dict() for effect in self.effects],
            "levels": [level.as_dict() for level in self.levels],
            "selections": [selection.as_dict() for selection in self.selections],
            "notes": self.notes,
        }

    def build_document(self) -> "Document":
        """Return the content for `render`, `save_report` and `save_plots`."""
        # That module imports this one.
        from openset_oracle.studies.outlier_exposure.document import build_exposure_document

        return build_exposure_document(self)


class _Contrast(NamedTuple):
    """The AUROC of the arm `treatment` minus that of the arm `control`."""

    comparison: Comparison
    outlier: str | None
    treatment: Arm
    control: Arm


def _estimate_weighted_sum(
    runs: Runs, target: str | None, weights: Mapping[Arm, int], against: str | None
) -> Estimate | None:
    """Estimate a weighted sum of the arms' AUROCs over their common seeds, or return None with under two."""
    targets = list(runs) if target is None else [target]
    terms = [
        (weight / len(targets), runs[name].get(arm, {}))
        for name in targets
        for arm, weight in weights.items()
    ]
    seeds = sorted(set.intersection(*(set(runs_by_seed) for _, runs_by_seed in terms)))
    if len(seeds) < 2:
        return None
    terms_by_seed = [[(weight, runs_by_seed[seed]) for weight, runs_by_seed in terms] for seed in seeds]
    return estimate_contrast(terms_by_seed, against)


def _list_arms(runs: Runs) -> list[Arm]:
    return list(dict.fromkeys(arm for target_runs in runs.values() for arm in target_runs))


def _list_targets(runs: Runs) -> list[str | None]:
    """Return the targets and, if there are several, None for their mean."""
    return [*runs, None] if len(runs) > 1 else [*runs]


def _list_unknown_classes(runs: Runs, target: str | None) -> list[str]:
    """Return the unknown classes of `target` if it has several, and otherwise nothing."""
    if target is None:
        return []
    rows = next(rows for runs_by_seed in runs[target].values() for rows in runs_by_seed.values())
    names = np.unique(rows.labels[rows.is_unknown]).tolist()
    return names if len(names) > 1 else []


def estimate_levels(runs: Runs, published: Sequence[PublishedAuroc] = ()) -> list[Level]:
    """Return the AUROC of each arm of `runs` against all unknowns, and wherever a value is `published`."""
    published_aurocs: dict[tuple[str | None, Arm, str | None], float] = {}
    for entry in published:
        if entry.target in runs and entry.against in (None, *_list_unknown_classes(runs, entry.target)):
            arm = Arm("all") if entry.without is None else Arm("without", entry.without)
            published_aurocs[entry.target, arm, entry.against] = entry.auroc
    overall_keys = [(target, arm, None) for target in _list_targets(runs) for arm in _list_arms(runs)]
    levels = []
    for target, arm, against in dict.fromkeys([*overall_keys, *published_aurocs]):
        if estimate := _estimate_weighted_sum(runs, target, {arm: 1}, against):
            low, high = estimate.compute_interval(min_value=0.0)
            published_auroc = published_aurocs.get((target, arm, against))
            levels.append(
                Level(target, *arm, against, estimate.mean, low, high, estimate.seed_count, published_auroc)
            )
    return levels


def _list_contrasts(arms: Sequence[Arm]) -> Iterator[_Contrast]:
    fully_grown_arm = Arm("grown", size=sum(arm.kind == "without" for arm in arms))
    for arm in arms:
        if arm.kind == "without":
            yield _Contrast("left-out", arm.outlier, Arm("all"), arm)
        elif arm.kind == "alone":
            yield _Contrast("alone", arm.outlier, arm, fully_grown_arm)
        elif arm.kind == "selected":
            yield _Contrast("selected-all", None, arm, Arm("all-again"))
            yield _Contrast("selected-random", None, arm, Arm("random"))


def _estimate_uncorrected_effects(runs: Runs) -> Iterator[Effect]:
    for target in _list_targets(runs):
        unknown_classes = _list_unknown_classes(runs, target)
        for comparison, outlier, treatment, control in _list_contrasts(_list_arms(runs)):
            for against in [None, *unknown_classes] if comparison == "left-out" else [None]:
                if estimate := _estimate_weighted_sum(runs, target, {treatment: 1, control: -1}, against):
                    low, high = estimate.compute_interval()
                    yield Effect(
                        target=target,
                        comparison=comparison,
                        outlier=outlier,
                        against=against,
                        effect=estimate.mean,
                        low=low,
                        high=high,
                        seeds=estimate.seed_count,
                        p_value=estimate.compute_p_value(),
                        verdict=None,
                    )


def _classify_effect(effect: Effect) -> EffectVerdict:
    if effect.comparison == "left-out":
        return "helps" if effect.effect > 0 else "hurts"
    return "better" if effect.effect > 0 else "worse"


def estimate_effects(runs: Runs) -> list[Effect]:
    """Return every effect of `runs`, with the family-wise error rate controlled over the whole study.

    The error rate is split equally among the families, so that a large family does not mask a small one.
    The effects against single unknown classes are a separate family.
    """
    families: dict[tuple[str, bool], list[Effect]] = {}
    for effect in _estimate_uncorrected_effects(runs):
        families.setdefault((_FAMILIES[effect.comparison], effect.against is None), []).append(effect)
    effects = []
    for family in families.values():
        p_values = len(families) * apply_holm_correction([effect.p_value for effect in family])
        for effect, p_value in zip(family, p_values.clip(max=1).tolist(), strict=True):
            verdict = _classify_effect(effect) if p_value < SIGNIFICANCE_LEVEL else None
            effects.append(replace(effect, p_value=p_value, verdict=verdict))
    return effects


def find_harmful_candidates(val_runs: TargetRuns, min_class_count: int) -> list[str]:
    """Return the outlier classes whose effect is more than a standard error below zero, the worst first.

    Args:
        val_runs: One target's scores on the validation split.
        min_class_count: The number of classes that must remain if all the returned ones are dropped.
    """
    effects = {}
    for arm in val_runs:
        if arm.kind == "without" and (
            estimate := _estimate_weighted_sum({"": val_runs}, "", {Arm("all"): 1, arm: -1}, None)
        ):
            effects[str(arm.outlier)] = estimate
    harmful_classes = [name for name, estimate in effects.items() if estimate.mean < -estimate.standard_error]
    return sorted(harmful_classes, key=lambda name: effects[name].mean)[: len(effects) - min_class_count]


def select_best_candidate(val_runs: TargetRuns) -> Arm:
    """Return the arm of `val_runs` with the highest mean AUROC.

    Effects are not additive: a class may hurt only by displacing a better one. So whole sets are compared.
    """

    def compute_mean_auroc(arm: Arm) -> float:
        return float(np.mean([compute_influences(rows, None)[0] for rows in val_runs[arm].values()]))

    return max(val_runs, key=compute_mean_auroc)
