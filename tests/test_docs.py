import re

import pytest
from generated_docs import DOCS, regenerate_page

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@for_each_page
def test_generated_parts_are_current(page):
    assert regenerate_page(page) == page.read_text("utf-8"), "run: make docs"


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@for_each_page
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{target.name} has no heading #{anchor}"


def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("python.md", "store-format.md"):
        for code in re.findall(r"```python\n(.*?)```", (DOCS / name).read_text("utf-8"), re.S):
            exec(code, {})
    assert "Headroom" in capsys.readouterr().out
