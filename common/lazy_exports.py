"""Export a package's public names without importing them until they are used."""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def export_lazily(package_name: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return `__getattr__`, `__dir__` and `__all__` for the package `package_name`.

    The names come from the imports of its `__init__.pyi`, which type checkers and editors read too.
    """
    package = sys.modules[package_name]
    stub = ast.parse(Path(package.__path__[0], "__init__.pyi").read_bytes())
    module_names = {
        alias.name: str(statement.module)
        for statement in stub.body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }

    def get_attribute(name: str) -> Any:
        if name not in module_names:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        return getattr(import_module(module_names[name]), name)

    return get_attribute, lambda: sorted(vars(package) | module_names), sorted(module_names)
