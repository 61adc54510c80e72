"""Docstrings document only parameters that exist."""

import ast
import re

import pytest
from helpers import PACKAGES, ROOT


def list_declared_names(node):
    """Return a function's parameters, or a class's fields, methods and the parameters of its methods."""
    names = {child.arg for child in ast.walk(node) if isinstance(child, ast.arg)}
    if isinstance(node, ast.ClassDef):
        names |= {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        names |= {child.attr for child in ast.walk(node) if isinstance(child, ast.Attribute)}
        names |= {child.name for child in node.body if isinstance(child, ast.FunctionDef)}
    return names


@pytest.mark.parametrize("package", PACKAGES)
def test_documented_parameters_exist(package):
    stale_names = []
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                sections = re.findall(
                    r"^(?:Args|Attributes):\n((?: .*\n?)+)", ast.get_docstring(node) or "", re.M
                )
                documented_names = set(re.findall(r"^    (\w+):", "".join(sections), re.M))
                stale_names += [
                    f"{path.name}: {node.name}.{name}"
                    for name in documented_names - list_declared_names(node)
                ]
    assert not stale_names
