"""A study's caches follow the code."""

from pathlib import Path

from inline_runner import InlineRunner

from openset_oracle.studies import sweep
from openset_oracle.studies.execution import code_digest


def test_edited_code_scores_again_and_reuses_the_stores(in_empty_directory, monkeypatch):
    Path("study.toml").write_text(
        'datasets = "digits"\nknown = "neal:0"\nepochs = 0\ndetectors = "max-logit"'
    )
    Path("source").mkdir()
    monkeypatch.setattr(code_digest, "files", lambda package: Path("source"))
    file_counts = []
    for source in ("k = 50", "k = 50", "k = 5"):
        Path("source/detector.py").write_text(source)
        code_digest.compute_code_digest.cache_clear()
        sweep("study.toml", "out", on=InlineRunner())
        file_counts.append(
            (len(list(Path("out").glob("stores/*.h5"))), len(list(Path("out").glob("scores/*"))))
        )
    code_digest.compute_code_digest.cache_clear()
    assert file_counts == [(1, 1), (1, 1), (1, 2)]
