"""The whole analysis on scikit-learn's digits, which need no download."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from openset_oracle.common.progress import SILENT, NoteCallback, ProgressCallback, ProgressReporter
from openset_oracle.featurestore.reader import open_store
from openset_oracle.scoring.pipeline import score
from openset_oracle.scoring.results import Report
from openset_oracle.training.run import train

# The digits are easy. These classes and a narrow network leave a detector something to miss.
_KNOWN_CLASSES = "1,2,3,7,8,9"
_SETTINGS = {"width": 0.25, "min_steps": 200}


def demo(
    *, seed: int = 0, progress: ProgressCallback = SILENT.progress, note: NoteCallback = SILENT.note
) -> Report:
    """Train a nominal and an oracle representation in a temporary directory, and score them.

    Args:
        seed: Seeds the training and the scoring.
        progress: Called with a task's name, its completed fraction and a detail.
        note: Called with each message for the user.
    """
    reporter = ProgressReporter(progress, note)
    train_encoder = partial(
        train,
        "digits",
        known=_KNOWN_CLASSES,
        settings=_SETTINGS,
        seed=seed,
        device="cpu",
        progress=progress,
        note=note,
    )
    with tempfile.TemporaryDirectory() as directory:
        nominal_path = train_encoder(Path(directory, "digits.h5"))
        oracle_path = train_encoder(Path(directory, "digits-all.h5"), all_classes=True)
        nominal_store, oracle_store = (
            replace(open_store(path), name=path.name) for path in (nominal_path, oracle_path)
        )
        report = score(nominal_store, oracle_rep=oracle_store, seed=seed, progress=reporter.update)
        del nominal_store, oracle_store  # Windows cannot remove a file that is open.
    (analysis,) = report.analyses
    # The commands of the next steps would name the removed store.
    headroom = analysis.headroom and replace(analysis.headroom, next_steps=[])
    return replace(report, analyses=[replace(analysis, headroom=headroom)])
