"""The HTML report and the plot files."""

import base64
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import FAST_METHODS, ROOT, make_dump, make_oracle_representation
from matplotlib.figure import Figure
from PIL import Image
from special_names import SPECIAL_NAMES

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import save_plots, save_report, score


class Page(HTMLParser):
    """The tags and the text of a report, and the text of each figure by title."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.figures = set(), "", {}
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert "href" not in attributes
        if "src" in attributes:
            encoded_svg = attributes["src"].removeprefix("data:image/svg+xml;base64,")
            svg = ElementTree.fromstring(base64.b64decode(encoded_svg, validate=True))
            self.figures[attributes["alt"]] = " ".join(svg.itertext())

    def handle_data(self, data):
        self.text += f" {data}"


def test_report_is_complete_and_self_contained(dump, oracle, tmp_path):
    np.savez("dump", **dump, classes=SPECIAL_NAMES)
    np.savez("all", **make_oracle_representation(dump))
    arguments = ["score", tmp_path / "dump.npz", "--oracle-rep", tmp_path / "all.npz"]
    arguments += ["--report", "report.html", "--compare", "knn"]
    exit_code, stdout, stderr = oracle(*arguments, "--by-class")
    assert exit_code == 0, stderr
    page = Page("report.html")
    assert list(page.figures) == [
        *("Headroom", "What labels are worth", "Every method"),
        *("ROC curves", "Scores", "By unknown class"),
    ]
    assert not page.tags & {"script", "link"}
    assert set(re.findall(r"\d\.\d{4}", stdout)) <= set(re.findall(r"\d\.\d{4}", page.text))
    assert page.text.count("Method") == 2  # The results and the differences, once each.
    assert all(name in page.text for name in SPECIAL_NAMES[:4])
    assert "\x1b" not in page.text
    assert SPECIAL_NAMES[3] in page.figures["By unknown class"]
    assert "Not checked" in page.text
    assert str(tmp_path) not in page.text
    assert "exists" in oracle(*arguments)[2]


def test_plots_are_publication_quality(tmp_path):
    store_path = ROOT / "tests/featurestore/stores/version1.h5"
    report = score(store_path, ["reconstruction", "max-logit"], bootstrap=0)
    paths = save_plots(report, tmp_path / "plots")
    assert {path.name for path in paths} == {
        f"{name}.{file_format}"
        for file_format in ("pdf", "png")
        for name in ("intervals", "roc", "histograms", "by-class", "reconstructions")
    }
    for path in paths:
        if path.suffix == ".pdf":
            assert b"/Type3" not in path.read_bytes()
        else:
            assert Image.open(path).width == 1950
    save_report(report, tmp_path / "report.html")
    assert "Reconstructions" in Page(tmp_path / "report.html").figures


def test_plots_of_several_stores_are_numbered_and_stale_files_are_reported(dump, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *arguments, **options: None)
    report, notes = score([dump, dump], "max-logit", bootstrap=0), []
    (tmp_path / "roc.png").touch()
    with pytest.raises(InputError, match=r"roc\.png exists"):
        save_plots(report, tmp_path)
    paths = save_plots(report, tmp_path, force=True, note=notes.append)
    names = ("intervals", "roc", "histograms", "by-class")
    assert {path.stem for path in paths} == {"totals"} | {
        f"{name}-{number}" for name in names for number in (1, 2)
    }
    assert notes == [f"{tmp_path} still has figures of an earlier run: roc.png."]


def test_report_of_two_stores_with_many_classes(tmp_path):
    def compute_nearly_constant_scores(features):
        return 1 - 2e-16 * (np.arange(246) % 2)

    dump = make_dump(unknown=120, rows=2)
    report = score([dump, dump], FAST_METHODS[:1], scores={"flat": compute_nearly_constant_scores})
    save_report(report, tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.text.count("Only the first 100") == 2
    assert next(iter(page.figures)) == "Every method and objective"


def test_removing_the_store_directory_does_not_alter_images(dump, tmp_path, monkeypatch):
    monkeypatch.setattr(base64, "b64encode", lambda _: b"AA/data/AA")
    save_report(score(replace(open_store(dump), name="/data/run.h5"), "max-logit"), tmp_path / "a.html")
    text = (tmp_path / "a.html").read_text("utf-8")
    assert text.count("/data/") == text.count("<img") > 0
