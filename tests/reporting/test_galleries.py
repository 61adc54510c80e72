"""The images in the HTML report."""

import base64
import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from image_files import write_pixels
from PIL import Image
from sklearn.datasets import load_digits

from openset_oracle.datasets.lookup import find_images
from openset_oracle.featurestore import InputError, open_store, write_store
from openset_oracle.reporting.renderers import html
from openset_oracle.scoring import save_report, score

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def read_shades(report, **options):
    """Return the first pixel of each thumbnail."""
    save_report(report, "report.html", force=True, **options)
    encoded_images = re.findall(r'"data:image/png;base64,([^"]+)"', Path("report.html").read_text("utf-8"))
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text))))[0, 0, 0] for text in encoded_images]


def test_report_shows_the_worst_errors_where_the_images_are_found(dump, monkeypatch):
    monkeypatch.setattr(html, "_encode_plot", lambda plot: "")
    for split in ("train", "val", "test"):
        dump[f"{split}_ids"] = np.array([f"{split}/{row}.png" for row in range(len(dump[f"{split}_ids"]))])
    for row, image_id in enumerate(dump["test_ids"]):
        write_pixels(f"runs/photos/{image_id}", np.full((4, 4), row, "u1"))
    write_store(replace(open_store(dump), provenance={"dataset": "photos"}), "runs/run.h5")
    report = score("runs/run.h5", "max-logit", bootstrap=0)
    order = report.results[0].scores.argsort()
    is_unknown = dump["test_labels"][order] >= 3
    expected = [*order[is_unknown][:16], *order[~is_unknown][::-1][:16]]
    assert read_shades(report) == expected
    assert read_shades(report, images="none") == []
    Path("runs/photos").rename("moved")
    assert read_shades(report) == []
    assert "The errors of" not in Path("report.html").read_text("utf-8")
    assert read_shades(report, images="moved") == expected
    with pytest.raises(InputError, match="must be a directory"):
        read_shades(report, images="missing")


def test_ids_cannot_name_files_outside_the_directories():
    write_pixels("private.png")
    write_pixels("runs/photos/a.png")
    ids = ["a.png", "../private.png", "../../private.png", str(Path("private.png").resolve())]
    images = find_images(ids, {"dataset": "photos"}, [Path("runs")], 8)
    assert [image is not None for image in images] == [True, False, False, False]
    assert find_images(["private.png"], {"dataset": ".."}, [Path("runs")], 8) == [None]


def test_built_in_images_are_found_by_index_also_as_added_unknowns():
    provenance = {"dataset": "photos", "added_unknowns": ["digits"]}
    image, out_of_range, other = find_images(["digits/7", "digits/5000", "7"], provenance, [Path()], 8)
    assert np.array_equal(np.asarray(image)[..., 0], np.rint(load_digits().images[7] * 255 / 16))
    assert (out_of_range, other) == (None, None)
