"""A deep ensemble (Lakshminarayanan et al., 2017) of stores with the same test rows and known classes."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.text import format_list
from openset_oracle.detectors.base import ExecutionContext, FeatureBatch, MissingInputError
from openset_oracle.detectors.outputs import score_entropy, score_max_softmax
from openset_oracle.detectors.requirements import Input, check_batches
from openset_oracle.detectors.softmax import log_sum_exp
from openset_oracle.featurestore.arrays import Array
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.execution import Job
from openset_oracle.scoring.intervals import run_bootstrap
from openset_oracle.scoring.loading import create_class_info
from openset_oracle.scoring.results import Analysis, Result
from openset_oracle.scoring.statistics.comparison import add_pairing_diagnostic, align_test_rows
from openset_oracle.scoring.statistics.metrics import evaluate
from openset_oracle.scoring.validation.stores import StorePlan

ENSEMBLE_NAME = "ensemble"
ENSEMBLE_DETECTORS = ("mean-softmax", "mean-logits", "predictive-entropy", "mutual-information")


def _list_logit_names(plan: StorePlan) -> list[str]:
    """Return the class name of each logit column of the store of `plan`."""
    store = plan.store
    logit_classes = create_class_info(store, plan.known).logit_classes
    if logit_classes is None or len(logit_classes) < 2:
        raise InputError(
            f"{store.name} has {store.logit_count} logits for {len(plan.known)} known classes. An ensemble "
            "requires one for each class, and at least 2."
        )
    return store.class_names(logit_classes)


def _check_members(plans: Sequence[StorePlan]) -> None:
    """Raise an `InputError` if the headers of the stores of `plans` show that they form no ensemble."""
    if len(plans) < 2:
        raise InputError("an ensemble requires at least two stores. Train again with another --seed.")
    first, expected_names = plans[0].store.name, set(_list_logit_names(plans[0]))
    for plan in plans[1:]:
        if differing_names := expected_names.symmetric_difference(_list_logit_names(plan)):
            raise InputError(
                f"{first} and {plan.store.name} form no ensemble: only one has logits for "
                f"{format_list(sorted(differing_names))}. Train both with the same --known."
            )


def _get_logits(
    plan: StorePlan, batch: FeatureBatch, class_names: list[str], workers: WorkerPool
) -> np.ndarray:
    """Return the logits of `batch`, the test rows of `plan`, with a column for each of `class_names`."""
    try:
        check_batches([Input.LOGITS], [batch])
    except MissingInputError as error:
        raise InputError(f"{plan.store.name} cannot be in an ensemble: {error}.") from None
    columns = {name: column for column, name in enumerate(_list_logit_names(plan))}
    return batch.get_logits(workers)[:, [columns[name] for name in class_names]]


def _create_batch(logits: np.ndarray) -> FeatureBatch:
    logits = np.ascontiguousarray(logits, np.float32)
    return FeatureBatch(logits, None, {"logits": Array.from_values(logits)})


class Ensemble:
    """Accumulates the test logits of the stores of `plans`, in the row order of the first store.

    Args:
        plans: The stores. An `InputError` is raised if their headers show that they form no ensemble.
        job: Has the threads, the seed and the number of replicates.
    """

    def __init__(self, plans: Sequence[StorePlan], job: Job) -> None:
        _check_members(plans)
        self._job, self._execution = job, ExecutionContext(WorkerPool(job.thread_count))
        self._class_names = _list_logit_names(plans[0])
        self._members_by_hash: dict[int, Analysis] = {}
        self._groups: np.ndarray | None = None
        row_count = len(plans[0].store.splits["test"])
        self._logit_sum, self._entropy_sum = (
            np.zeros((row_count, len(self._class_names))),
            np.zeros(row_count),
        )
        self._log_probability_sum = np.full_like(self._logit_sum, -np.inf)

    def add_member(self, plan: StorePlan, member: Analysis, batch: FeatureBatch) -> None:
        """Add the store of `plan`, whose analysis is `member` and whose test rows are `batch`."""
        with prefix_errors(ENSEMBLE_NAME):
            row_order = align_test_rows(next(iter(self._members_by_hash.values()), member), member)
        if self._groups is None and member.groups is not None:
            self._groups = member.groups[row_order]
        logits = _get_logits(plan, batch, self._class_names, self._execution.workers)[row_order]
        if (duplicate := self._members_by_hash.setdefault(hash(logits.tobytes()), member)) is not member:
            raise InputError(
                f"{duplicate.store} and {member.store} have the same logits, so one model would count twice "
                "in the ensemble. Omit one."
            )
        self._logit_sum += logits
        self._entropy_sum += np.exp(score_entropy(_create_batch(logits), self._execution))
        log_probabilities = logits - log_sum_exp(logits.astype(np.float64))[:, None]
        np.logaddexp(self._log_probability_sum, log_probabilities, out=self._log_probability_sum)

    def create_analysis(self) -> Analysis:
        """Return the results of the ensemble of the members that were added."""
        members, execution = list(self._members_by_hash.values()), self._execution
        first, logit_sum, log_probability_sum = members[0], self._logit_sum, self._log_probability_sum
        # A softmax normalizes the sum of the probabilities to their mean.
        mixture, mean_logits = _create_batch(log_probability_sum), _create_batch(logit_sum / len(members))
        log_entropies = score_entropy(mixture, execution)
        outputs = [
            (score_max_softmax(mixture, execution), log_probability_sum),
            (score_max_softmax(mean_logits, execution), logit_sum),
            (log_entropies, log_probability_sum),
            (np.exp(log_entropies) - self._entropy_sum / len(members), log_probability_sum),
        ]
        has_accuracy = all(member.accuracy is not None for member in members)
        predictions = [np.array(self._class_names)[logits.argmax(axis=1)] for _, logits in outputs]
        results = [
            _create_result(
                name, scores, first.is_unknown, predicted == first.labels if has_accuracy else None
            )
            for name, (scores, _), predicted in zip(ENSEMBLE_DETECTORS, outputs, predictions, strict=True)
        ]
        diagnostics = {
            str(diagnostic): diagnostic
            for member in members[1:]
            for diagnostic in add_pairing_diagnostic(replace(member, diagnostics=[]), first).diagnostics
        }
        return replace(
            first,
            store=ENSEMBLE_NAME,
            members=[member.store for member in members],
            oracle_rep=None,
            accuracy=float((predictions[0] == first.labels)[~first.is_unknown].mean())
            if has_accuracy
            else None,
            results=run_bootstrap(results, None, first.is_unknown, self._groups, self._job).results,
            headroom=None,
            diagnostics=list(diagnostics.values()),
            provenance={
                key: first.provenance[key]
                for key in ("dataset", "fingerprint", "image_shape")
                if key in first.provenance
            },
            groups=self._groups,
            predicted=predictions[0] if has_accuracy else None,
            examples=[],
            by_class=[],
            layer_results=[],
        )


def _create_result(
    name: str, scores: np.ndarray, is_unknown: np.ndarray, is_correct: np.ndarray | None
) -> Result:
    scores = scores.astype(np.float64)
    return Result(
        store=ENSEMBLE_NAME,
        detector=name,
        kind="detector",
        representation="nominal",
        nominal_store=ENSEMBLE_NAME,
        held_out=False,
        cross_fitted=False,
        oracle_rows=None,
        settings={},
        scores=scores,
        **asdict(evaluate(scores, is_unknown, is_correct)),
    )
