"""An HTML report names no directory of its inputs."""

import base64
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import make_dump, make_trained_store
from image_files import write_files

from openset_oracle.featurestore import write_store
from openset_oracle.reporting.renderers import html
from openset_oracle.scoring import Cluster, discover, save_report, score, summarise


@pytest.mark.parametrize("is_summary", [False, True])
def test_page_and_figures_have_only_unambiguous_endings(tmp_path, is_summary):
    paths = [tmp_path / name for name in ("secret/x/run.h5", "hidden/y/run.h5", "private/other.h5")]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        dump = make_dump()
        dump["test_latents"] += np.float32(seed / 10)
        write_store(make_trained_store(dump), path)
    report = score(paths, "max-logit", compare="max-logit", bootstrap=20)
    save_report(summarise(report) if is_summary else report, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    figures = [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)', page)]
    text = re.sub(r'base64,[^"]+', "", page) + "".join(figures)
    assert figures
    assert all(name in text for name in ("x/run.h5", "y/run.h5", "other.h5"))
    assert not any(name in text for name in ("secret", "private", "hidden/", tmp_path.name))


def test_note_on_a_store_outside_the_totals_has_no_directory(dump, tmp_path, monkeypatch):
    monkeypatch.setattr(html, "_encode_plot", lambda plot: "")
    stores = [
        make_trained_store(dump, name=f"/secret/{index}.h5", provenance={"fingerprint": fingerprint})
        for index, fingerprint in enumerate("aab")
    ]
    save_report(summarise(score(stores, "max-logit", bootstrap=0)), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "2.h5 is excluded from the totals" in page
    assert "secret" not in page


def test_discovery_of_an_absolute_directory_has_its_images_and_not_its_parents(dump, in_empty_directory):
    directory = Path("secret/photos").resolve()
    ids = [f"{directory}/{index}.png" for index in range(3)]
    write_files(ids)
    discovery = replace(
        discover(dump, dump["test_latents"][:3]),
        ids=np.array(ids),
        clusters=[Cluster(1, 2, 2, "0", ids[:2])],
        provenance={},
        input_paths=[directory],
        has_image_paths=True,
    )
    save_report(discovery, "report.html")
    page = Path("report.html").read_text()
    assert page.count("<img") == 3 + 2
    assert "photos/2.png" in page
    assert "secret" not in page
