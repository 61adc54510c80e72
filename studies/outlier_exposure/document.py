"""The document of an exposure study: its paragraphs, tables and plots."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from openset_oracle.common.text import format_count, format_list
from openset_oracle.reporting.document import (
    Block,
    Document,
    Notes,
    Paragraph,
    Provenance,
    Row,
    RowGroup,
    Section,
    Supplement,
    Table,
)
from openset_oracle.reporting.labels import format_dataset_heading, format_interval
from openset_oracle.studies.outlier_exposure.estimators import SIGNIFICANCE_LEVEL
from openset_oracle.studies.outlier_exposure.figures import build_effect_plots, build_growth_plots
from openset_oracle.studies.outlier_exposure.statistics import (
    Arm,
    ArmKind,
    Effect,
    Exposure,
    Level,
    Selection,
)

# The levels against all unknowns, by target and arm.
type _LevelIndex = dict[tuple[str | None, Arm], Level]

_MAX_TERMINAL_UNKNOWN_CLASSES = 5
_MAX_TERMINAL_TARGETS = 4
_MAX_LISTED_CLASSES = 100
# The last column of a table of effects has the verdict.
_EFFECT_HEADINGS = ("effect", "95% interval", "")


def build_exposure_document(study: Exposure) -> Document:
    """Return the document that `oracle exposure` prints for `study`."""
    return Document(
        title=study.title,
        build_sections=partial(_build_sections, study),
        build_csv_rows=study.as_rows,
        build_json=study.as_dict,
    )


def _build_sections(study: Exposure) -> Iterator[Section]:
    if study.levels:
        heading = format_dataset_heading(study.title, study.provenance["dataset"])
        yield Section(heading, list(_build_blocks(study)))
    yield Section("", [Notes(study.notes), Provenance(study.provenance)])


def _build_blocks(study: Exposure) -> Iterator[Block]:
    levels: _LevelIndex = {
        (level.target, Arm(level.arm, level.outlier, level.size)): level
        for level in study.levels
        if level.against is None
    }
    yield from _build_overview(study, levels)
    yield from _build_left_out_blocks(study, levels)
    yield from _build_unknown_class_blocks(study)
    yield from _build_growth_blocks(study)
    yield from _build_alone_blocks(study, levels)
    yield from _build_selection_blocks(study, levels)
    yield from _build_published_blocks(study)
    yield from build_effect_plots(study)
    yield from build_growth_plots(study)


def _format_target(target: str | None) -> str:
    return "mean over the targets" if target is None else target


def _format_level(level: Level | None) -> str:
    return "" if level is None else f"{level.auroc:.3f} ± {level.high - level.auroc:.3f}"


def _format_effect_cells(effect: Effect) -> list[str]:
    return [f"{effect.effect:+z.3f}", format_interval(effect.low, effect.high), effect.verdict or ""]


def _group_by_target(effects: Sequence[Effect]) -> Iterator[tuple[str, list[Effect]]]:
    for target, target_effects in groupby(effects, lambda effect: effect.target):
        yield _format_target(target), list(target_effects)


def _describe_hsc_arms(study: Exposure) -> str:
    """The arms "alone" and "grown" are trained with hsc, whatever the study's objective is."""
    detector = study.detector if study.objective == "hsc" else "norm"
    return f"trained with hsc and scored by {detector}"


def _build_overview(study: Exposure, levels: _LevelIndex) -> Iterator[Block]:
    seed_counts = " or ".join(map(str, sorted({level.seeds for level in study.levels})))
    outliers, classes = format_count(study.samples, "outlier"), format_count(len(study.classes), "class")
    yield Paragraph(
        f"{study.objective}, scored by {study.detector}. Every arm has {outliers}, from up to {classes}. "
        f"Means over {seed_counts} seeds, paired across the arms. Intervals are 95%, over the seeds and the "
        "test rows. The untrained encoder is scored by centre."
    )
    rows = []
    for target in dict.fromkeys(level.target for level in study.levels):
        cells = [_format_level(levels.get((target, arm))) for arm in (Arm("all"), Arm("untrained"))]
        rows.append(Row([_format_target(target), *cells]))
    yield Table(["Target", "all classes", "untrained"], [RowGroup("", rows)])


def _build_outlier_class_table(
    effects: Sequence[Effect], levels: _LevelIndex, arm_kind: ArmKind, auroc_heading: str
) -> Table:
    def build_row(effect: Effect) -> Row:
        level = levels[effect.target, Arm(arm_kind, effect.outlier)]
        return Row([str(effect.outlier), f"{level.auroc:.3f}", *_format_effect_cells(effect)])

    groups = [
        RowGroup(title, list(map(build_row, target_effects)))
        for title, target_effects in _group_by_target(effects)
    ]
    return Table(["Outlier class", auroc_heading, *_EFFECT_HEADINGS], groups, text_columns=(0, 4))


def _build_left_out_blocks(study: Exposure, levels: _LevelIndex) -> Iterator[Block]:
    effects = [
        effect for effect in study.effects if effect.comparison == "left-out" and effect.against is None
    ]
    if not effects:
        return
    yield Paragraph("A class's effect is the AUROC with all classes minus the AUROC without it.")
    yield _build_outlier_class_table(effects, levels, "without", "without it")
    explanation = (
        f"The verdicts are corrected for {format_count(len(study.effects), 'comparison')}: the probability "
        f"that any is false is at most {SIGNIFICANCE_LEVEL:.0%}. The intervals are not corrected."
    )
    if not any(effect.verdict for effect in effects):
        explanation += (
            " No class significantly helps or hurts against all unknowns. That does not prove that none "
            "does: more seeds narrow the intervals."
        )
    yield Paragraph(explanation)


def _build_unknown_class_blocks(study: Exposure) -> Iterator[Block]:
    effects = [effect for effect in study.effects if effect.against is not None]
    if not effects:
        return
    if significant_effects := [effect for effect in effects if effect.verdict]:
        yield Paragraph("Against single unknown classes, these effects are significant.")
        groups = []
        for title, target_effects in _group_by_target(significant_effects):
            rows = [
                Row([str(effect.outlier), str(effect.against), *_format_effect_cells(effect)])
                for effect in target_effects
            ]
            groups.append(RowGroup(title, rows))
        yield Table(["Outlier class", "against", *_EFFECT_HEADINGS], groups, text_columns=(0, 1, 4))
    else:
        yield Paragraph("Against single unknown classes, no effect is significant.")
    matrices = list(_build_effect_matrices(study.classes, effects))
    if study.by_class:
        yield from matrices
    else:
        yield Supplement(matrices)


def _build_effect_matrices(
    outlier_classes: Sequence[str], effects: Sequence[Effect]
) -> Iterator[Paragraph | Table]:
    for title, target_effects in _group_by_target(effects):
        cells = {(effect.outlier, effect.against): f"{effect.effect:+z.3f}" for effect in target_effects}
        unknown_classes = list(dict.fromkeys(str(effect.against) for effect in target_effects))
        rows = [
            Row([outlier, *(cells.get((outlier, unknown), "") for unknown in unknown_classes)])
            for outlier in outlier_classes
        ]
        yield Paragraph(f"{title}: each outlier class's effect against each unknown class.")
        yield Table(
            ["", *unknown_classes], [RowGroup("", rows)], max_terminal_columns=_MAX_TERMINAL_UNKNOWN_CLASSES
        )


def _build_growth_blocks(study: Exposure) -> Iterator[Block]:
    levels = {(level.target, level.size or 0): level for level in study.levels if level.arm == "grown"}
    if not levels:
        return
    targets = list(dict.fromkeys(target for target, _ in levels))
    sizes = sorted({size for _, size in levels})
    caption = f"AUROC by the number of outlier classes, {_describe_hsc_arms(study)}."
    if len(sizes) > 1:
        caption += " Each seed has its own random order of the classes."
    yield Paragraph(caption)
    rows = [
        Row([str(size), *(_format_level(levels.get((target, size))) for target in targets)]) for size in sizes
    ]
    headings = ["Classes", *(target or "mean" for target in targets)]
    yield Table(headings, [RowGroup("", rows)], max_terminal_columns=_MAX_TERMINAL_TARGETS)


def _build_alone_blocks(study: Exposure, levels: _LevelIndex) -> Iterator[Block]:
    if effects := [effect for effect in study.effects if effect.comparison == "alone"]:
        yield Paragraph(f"Each class alone minus all classes, both {_describe_hsc_arms(study)}.")
        yield _build_outlier_class_table(effects, levels, "alone", "alone")


def _build_selection_blocks(study: Exposure, levels: _LevelIndex) -> Iterator[Block]:
    if not study.selections:
        return
    yield Paragraph(
        "The selection used the unknown classes of the validation split, so it is an oracle's choice, and is "
        "not comparable with methods that see no unknowns. It is evaluated on the test rows, with new seeds."
    )
    for selection in study.selections:
        dropped_classes = [name for name in study.classes if name not in selection.classes]
        if not dropped_classes:
            yield Paragraph(f"{selection.target}: every class is kept.")
            continue
        yield Paragraph(
            f"{selection.target}: kept {format_list(selection.classes, _MAX_LISTED_CLASSES)}. Dropped "
            f"{format_list(dropped_classes, _MAX_LISTED_CLASSES)}. These arms have "
            f"{format_count(selection.samples or 0, 'outlier')} each."
        )
        yield _build_selection_table(selection, study.effects, levels)


def _build_selection_table(selection: Selection, effects: Sequence[Effect], levels: _LevelIndex) -> Table:
    target = selection.target
    controls = {
        "selected-all": ("all classes", Arm("all-again")),
        "selected-random": (f"a random {len(selection.classes)}", Arm("random")),
    }
    rows = [Row(["selected", _format_level(levels.get((target, Arm("selected")))), "", "", ""])]
    for effect in effects:
        if effect.target == target and effect.comparison in controls:
            label, arm = controls[effect.comparison]
            rows.append(Row([label, _format_level(levels[target, arm]), *_format_effect_cells(effect)]))
    headings = ["Outliers", "AUROC", "selection's gain", "95% interval", ""]
    return Table(headings, [RowGroup("Selected with val unknowns", rows)], text_columns=(0, 4))


def _build_published_blocks(study: Exposure) -> Iterator[Block]:
    def build_row(level: Level) -> Row:
        label = f"without {level.outlier}" if level.outlier else "all classes"
        return Row([label, level.against or "all", _format_level(level), f"{level.published:.3f}"])

    levels = [level for level in study.levels if level.published is not None]
    levels.sort(key=lambda level: str(level.target))
    groups = [
        RowGroup(str(target), list(map(build_row, target_levels)))
        for target, target_levels in groupby(levels, lambda level: level.target)
    ]
    if groups:
        yield Table(["Outliers", "against", "AUROC", "published"], groups, text_columns=(0, 1))
