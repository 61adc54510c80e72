"""Replace a request that has a grid, or `auto`, with the candidate that does best on the val rows."""

from dataclasses import dataclass, replace

import numpy as np

from openset_oracle.common.parameters import format_value
from openset_oracle.detectors.base import MissingInputError
from openset_oracle.detectors.requests import AUTO_METHOD, Request, expand_grid
from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.scoring.execution import Job
from openset_oracle.scoring.fitting import ReferenceData, resolve_request
from openset_oracle.scoring.tuning.selection import choose_by_held_out_classes, choose_by_unknowns
from openset_oracle.scoring.tuning.trials import Trial

# Fewer unknown rows would choose among the candidates of `auto` by chance.
_MIN_AUTO_UNKNOWN_COUNT = 10


@dataclass(eq=False)
class Tuner:
    """Chooses with the train and val rows of `data`. Requests share the work on those rows."""

    data: ReferenceData
    _trial: Trial | None = None

    def tune(self, request: Request, job: Job) -> Request:
        """Return `request` with its choices made on the threads of `job`, or unchanged if it has none."""
        if not request.needs_tuning:
            return request
        workers = job.start_task(f"tuning {request.text}")
        if request.method is AUTO_METHOD:
            rows = self.data.load_val_rows()
            unknown_count = 0 if rows is None else np.count_nonzero(~self.data.classes.is_known(rows.labels))
            if self.data.has_val_unknowns() and unknown_count >= _MIN_AUTO_UNKNOWN_COUNT:
                chosen = choose_by_unknowns(self.get_trial(workers))
            else:
                chosen = choose_by_held_out_classes(self.data, workers)
            return replace(chosen, text=request.text, choice=chosen.text, is_required=request.is_required)
        if request.members:
            members = tuple(self.tune(member, job) for member in request.members)
            choice = "+".join(member.format_settings() for member in members)
            return replace(request, members=members, choice=choice, tuned_on="val unknowns")
        return self._search_grid(request, workers)

    def get_trial(self, workers: WorkerPool) -> Trial:
        """Return the trial on the val rows, which reports its progress to `workers`."""
        if self._trial is None:
            rows = self.data.load_val_rows()
            if rows is None or not self.data.has_val_unknowns():
                raise MissingInputError(
                    "no-val-unknowns",
                    "tuning requires known and unknown val rows (see import --val-unknown, or -d auto)",
                )
            self._trial = Trial(self.data, rows, workers)
        self._trial.workers = workers
        return self._trial

    def _search_grid(self, request: Request, workers: WorkerPool) -> Request:
        best = self.get_trial(workers).find_best(expand_grid(request))
        settings = resolve_request(best, self.data, workers).settings
        choice = ",".join(f"{key}={format_value(settings[key])}" for key in request.grid)
        return replace(best, choice=choice, tuned_on="val unknowns")
