"""Study runners for tests."""

from openset_oracle.studies.execution.tasks import Resources, TrainTask, get_worker_loader, run_task


class InlineRunner:
    """Runs tasks in this process, which saves spawning a worker, and records their names."""

    def __init__(self):
        self.trained_names, self.scored_names = [], []

    def select_device(self, device, note):
        return self

    def check_directory(self, study_directory):
        pass

    def run(self, tasks):
        get_worker_loader.cache_clear()  # Like a new worker, load the current images.
        for task in tasks:
            (self.trained_names if isinstance(task, TrainTask) else self.scored_names).append(task.name)
            run_task(task, Resources("cpu"))
            yield task


class NoOpRunner(InlineRunner):
    """Runs no task. The study still caches its plan, so that a subprocess need not import torch for it."""

    def run(self, tasks):
        yield from ()
