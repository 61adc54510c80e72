"""Group the stores of a report by data set and objective, from their provenance, and aggregate them."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.common.text import format_provenance_value
from openset_oracle.scoring.results import Analysis, Report
from openset_oracle.scoring.statistics.by_class import compute_set_results
from openset_oracle.scoring.statistics.set_totals import aggregate_set_results
from openset_oracle.scoring.statistics.totals import RunRecord, Summary, aggregate_results

# These depend on the machine, and do not distinguish objectives.
_HARDWARE_SETTINGS = ("precision", "cuda_graph", "compile")


def summarise(report: Report) -> Summary:
    """Return the means over the stores of `report`, for each data set that has several stores."""
    groups = _group_by_data(report.store_analyses) if len(report.analyses) > 1 else []
    records = list(_build_run_records([group for group in groups if len(group) > 1]))
    diagnostics = [
        Diagnostic(
            "store-not-pooled",
            "{store} is excluded from the totals: no other store is known to have the same data and "
            "partition.",
            store=group[0].store,
        )
        for group in groups
        if len(group) == 1
    ]
    store_names = {analysis.store for analysis in report.analyses}
    if separate_stores := [record.objective for record in records if record.objective in store_names]:
        diagnostics.append(
            Diagnostic(
                "indistinguishable-stores",
                "The provenance does not distinguish some stores of the same draw, so each has its own "
                "column: {stores:list:4}.",
                stores=separate_stores,
            )
        )
    return Summary(
        title="Totals",
        totals=aggregate_results(records),
        notes=list(map(str, diagnostics)),
        provenance={"detectors": report.detectors, "seed": report.seed},
        set_totals=aggregate_set_results(records),
        input_paths=report.inputs,
    )


def _hash_test_rows(analysis: Analysis) -> str | None:
    """Return a hash of the test rows' ids and labels, or None if unrelated data could have the same.

    That is so if the classes and the rows are only numbered, and the labels are sorted or cyclic.
    """
    order = analysis.ids.argsort(kind="stable")
    ids, labels = analysis.ids[order], analysis.labels[order]
    class_names = np.unique(labels)
    class_count = len(class_names)
    is_numbered = ids.dtype.kind in "iu" and all(re.search(r"\d|known", name) for name in class_names)
    is_sorted = np.count_nonzero(labels[1:] != labels[:-1]) < class_count
    if is_numbered and (is_sorted or np.array_equal(labels[class_count:], labels[:-class_count])):
        return None
    return hashlib.sha256(json.dumps([list(map(str, ids.tolist())), labels.tolist()]).encode()).hexdigest()


def _group_by_data(analyses: Sequence[Analysis]) -> list[list[Analysis]]:
    """Group the analyses that have the same data and partition."""
    groups: dict[str, list[Analysis]] = {}
    for index, analysis in enumerate(analyses):
        data_identity = analysis.fingerprint or _hash_test_rows(analysis) or index
        key = [data_identity, analysis.provenance.get("partition"), analysis.provenance.get("left_out")]
        groups.setdefault(json.dumps(key), []).append(analysis)
    return list(groups.values())


def _build_run_records(groups: Sequence[Sequence[Analysis]]) -> Iterator[RunRecord]:
    name_counts = Counter[str]()
    for analyses in groups:
        name = str(analyses[0].provenance.get("dataset", "The stores"))
        name_counts[name] += 1
        dataset = name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"
        for analysis, objective in zip(analyses, _assign_column_names(analyses), strict=True):
            known = frozenset(analysis.known)
            set_results, group_results = compute_set_results(analysis), list(_build_group_records(analysis))
            group_rows = [
                row | {"detector": f"{row['detector']} on {row['unknown']}"} for row in group_results
            ]
            yield RunRecord(
                dataset=dataset,
                objective=objective,
                draw=known,
                known=known,
                seed=_get_seed_key(analysis),
                accuracy=analysis.accuracy,
                results=[*(result.as_dict() for result in analysis.results), *group_rows],
                set_results=set_results + group_results if set_results else [],
            )


def _build_group_records(analysis: Analysis) -> Iterator[dict[str, Any]]:
    """Yield a record for each method on each class group."""
    results = {(result.store, result.detector): result for result in analysis.results}
    for group in analysis.by_class:
        if group.is_group:
            result = results[group.store, group.detector]
            yield group.as_dict() | {"tier": result.tier, "tuned_on": result.tuned_on}


def _get_seed_key(analysis: Analysis) -> str:
    """Identify the training seed. The stores of encoders that were not trained here all have one key."""
    return str(analysis.provenance.get("seed") if "objective" in analysis.provenance else None)


def _get_encoder_config(analysis: Analysis) -> dict[str, Any]:
    """Return the name of the encoder, and the settings that define how it was trained."""
    provenance = analysis.provenance
    settings = provenance["settings"] if isinstance(provenance.get("settings"), dict) else {}
    ignored_keys = set(_HARDWARE_SETTINGS)
    if settings.get("min_steps"):
        # The epochs then depend on the number of rows, and therefore on the class draw.
        ignored_keys.add("epochs")
    name = next((provenance[key] for key in ("objective", "pretrained", "model") if key in provenance), None)
    return {
        "name": name,
        "outliers": provenance.get("outliers"),
        "outlier_samples": provenance.get("outlier_samples"),
        **{key: value for key, value in settings.items() if key not in ignored_keys},
    }


def _assign_column_names(analyses: Sequence[Analysis]) -> list[str]:
    """Name each store's column after its encoder, and the settings that vary among encoders of that name."""
    configs = list(map(_get_encoder_config, analyses))
    names = []
    for config in configs:
        same_name_configs = [other for other in configs if other["name"] == config["name"]]
        varying_settings = [
            f"{key}={format_provenance_value(value)}"
            for key, value in config.items()
            if any(other.get(key) != value for other in same_name_configs)
        ]
        names.append(" ".join([str(config["name"] or "stores"), *varying_settings]))
    # Stores with the same name, draw and seed may come from different methods, so they are never averaged.
    cell_counts = Counter(
        (name, frozenset(analysis.known), _get_seed_key(analysis))
        for name, analysis in zip(names, analyses, strict=True)
    )
    ambiguous_names = {name for (name, _, _), count in cell_counts.items() if count > 1}
    return [
        analysis.store if name in ambiguous_names else name
        for name, analysis in zip(names, analyses, strict=True)
    ]
