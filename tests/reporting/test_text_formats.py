"""The text renderers."""

import csv
import io
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from rich.cells import cell_len
from special_names import SPECIAL_NAMES

from openset_oracle.featurestore import InputError
from openset_oracle.reporting.document import (
    Document,
    Notes,
    Paragraph,
    Plot,
    Row,
    RowGroup,
    Section,
    Supplement,
    Table,
)
from openset_oracle.scoring import Cluster, discover, predict, render, score


def make_result(*blocks):
    """Return a result of a type that `reporting` does not know, with `blocks` under the heading "Title"."""
    document = Document(
        title="", build_sections=lambda: [Section("Title", blocks)], build_csv_rows=list, build_json=dict
    )
    return SimpleNamespace(build_document=lambda: document)


def test_class_names_are_escaped(dump):
    report = score(dump | {"classes": SPECIAL_NAMES[::-1]}, "knn", class_groups={"@g": SPECIAL_NAMES[:2]})
    table, markdown, latex = (render(report, name) for name in ("table", "markdown", "latex"))
    assert "\x1b" not in table + markdown + latex
    assert r"\<script\>" in markdown
    class_table_lines = markdown.split("\n\n")[-1].splitlines()
    assert {line.replace("\\\\", "").replace(r"\|", "").count("|") for line in class_table_lines} == {8}
    assert r"\textless{}script" in latex
    cells = {row["unknown"] for row in csv.DictReader(io.StringIO(render(report, "csv")))}
    assert cells == {"", SPECIAL_NAMES[0], "'=1+1", "'@g"}


@pytest.mark.parametrize(
    ("output_format", "expected"),
    [("table", "Title\nText\n"), ("markdown", "### Title\n\nText\n"), ("latex", "% Title\n% Text\n")],
)
def test_text_formats_skip_the_blocks_of_the_html_report(output_format, expected):
    plot = Plot("roc", "ROC", "Caption", draw=lambda figure: pytest.fail("The plot was drawn."))
    result = make_result(Paragraph("Text"), plot, Supplement([Paragraph("More")]), Notes(["Note"]))
    assert render(result, output_format) == expected


@pytest.mark.parametrize(("omits_empty_rows", "empty_row_lines"), [(True, []), (False, ["  y"])])
def test_only_the_terminal_splits_wide_tables(omits_empty_rows, empty_row_lines):
    rows = [Row(["x", "1", "2", "3"]), Row(["y", "4", "5", ""])]
    table = Table(
        ["Row", "a", "b", "c"],
        [RowGroup("", rows)],
        max_terminal_columns=2,
        omits_empty_rows=omits_empty_rows,
    )
    first_part, second_part = ["Row  a  b", "  x  1  2", "  y  4  5"], ["Row  c", "  x  3", *empty_row_lines]
    assert render(make_result(table)).splitlines() == ["Title", *first_part, "", *second_part]
    assert "| Row | a | b | c |" in render(make_result(table), "markdown")


def test_double_width_text_fits_80_columns(dump):
    latents, texts = dump["test_latents"][:2], ["我的银行卡丢了" * 20, "a" + "余额" * 50]
    results = [
        make_result(Paragraph("银行卡, " * 40)),
        replace(predict(dump, latents, "max-logit"), texts=np.array(texts)),
        replace(
            discover(dump, latents), texts=np.array(texts), clusters=[Cluster(1, 2, 2, "0", [0, 1], texts)]
        ),
    ]
    outputs = list(map(render, results))
    assert outputs[0].split() == ["Title", *["银行卡,"] * 40]
    for output in outputs:
        assert "银行卡" in output
        assert max(map(cell_len, output.splitlines())) < 80


def test_unsupported_formats_are_rejected(dump):
    with pytest.raises(InputError, match=r"'xml'\. Choose from table, markdown, latex, json, csv"):
        render(make_result(), "xml")
    with pytest.raises(InputError, match=r"'latex'\. Choose from table, json, csv"):
        render(predict(dump, dump["test_latents"], "max-logit"), "latex")


def test_text_formats_import_no_other_formats_libraries(dump, tmp_path):
    np.savez(tmp_path / "dump.npz", **dump)
    code = """
import sys
from openset_oracle.scoring import render, save_plots, save_report, save_scores, score
report = score(sys.argv[1], "max-logit", bootstrap=0)
for output_format in ("table", "markdown", "latex", "json", "csv"):
    render(report, output_format)
print(*sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-P", "-c", code, tmp_path / "dump.npz"], text=True)
    assert not set(output.split()) & {"jinja2", "matplotlib", "pyarrow", "openset_oracle.studies"}
