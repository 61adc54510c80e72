"""Import directions, what each command loads, and how the kernels' cache behaves."""

import ast
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import FAST_METHODS, PACKAGES, ROOT, compute_scores, run_python
from numpy.testing import assert_allclose

TORCH_PACKAGES = {"torch", "torchvision", "timm", "extraction", "training", "datasets"}


def list_imports(package):
    """Return the packages that `package` imports: ours by their second name, others by their first."""
    names = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for parts in ((prefix + alias.name).split(".") for alias in node.names):
                    assert parts[0] not in PACKAGES, f"{path} imports {parts[0]} by its bare name"
                    names.add(parts[1] if parts[0] == "openset_oracle" else parts[0])
    return names - sys.stdlib_module_names - {package}


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_down(package):
    assert not list_imports(package) & set(PACKAGES[: PACKAGES.index(package)])


@pytest.mark.parametrize("package", ["reporting", "scoring", "detectors", "kernels", "common"])
def test_scoring_packages_do_not_import_torch(package):
    # The HTML report finds images through `datasets`, which imports torchvision only to read its files.
    assert not list_imports(package) & TORCH_PACKAGES - ({"datasets"} if package == "reporting" else set())


def test_kernels_take_only_arrays():
    assert list_imports("kernels") == {"numpy", "numba", "llvmlite", "threadpoolctl"}


def list_loaded_modules(*arguments):
    code = """
import sys
from openset_oracle.cli.app import main
try:
    main()
except SystemExit as exit_request:
    assert not exit_request.code
print(*sys.modules)
"""
    return set(run_python(code, *arguments).splitlines()[-1].split())


def test_help_loads_nothing_heavy():
    assert not list_loaded_modules("--help") & {"torch", "numba", "numpy", "h5py"}


def test_scoring_never_loads_torch(dump, tmp_path):
    np.savez(tmp_path / "dump.npz", **dump)
    loaded = list_loaded_modules("score", tmp_path / "dump.npz", "-d", "all")
    assert "numba" in loaded
    assert not loaded & {"torch", "torchvision", "sklearn", "matplotlib"}


HASH_SCRIPT = "from openset_oracle.kernels.hashing import hash_rows; print(hash_rows([[1.0]]))"


def test_eight_processes_on_a_cold_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: run_python(HASH_SCRIPT, env=environment), range(8)))) == 1
    assert list(tmp_path.rglob("*.nbc"))


@pytest.fixture
def kernels_copy(tmp_path):
    """A copy of the kernels, and the environment in which it is the one imported."""
    directory = tmp_path / "openset_oracle/kernels"
    shutil.copytree(ROOT / "kernels", directory, ignore=shutil.ignore_patterns("__pycache__"))
    (directory.parent / "__init__.py").touch()
    return directory, os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": ""}


def test_editing_a_helper_invalidates_the_cache(kernels_copy):
    directory, environment = kernels_copy
    before = run_python(HASH_SCRIPT, env=environment)
    helper = directory / "runtime/random.py"
    helper.write_text(helper.read_text().replace("np.uint64(31)", "np.uint64(29)"))
    assert run_python(HASH_SCRIPT, env=environment) != before


def test_kernels_run_where_no_cache_can_be_written(kernels_copy):
    directory, environment = kernels_copy
    # A file named like the cache directory stops even the root user.
    for module in directory.rglob("__init__.py"):
        (module.parent / "__pycache__").touch()
    unwritable_caches = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(directory / "__pycache__"))
    assert run_python(HASH_SCRIPT, env=environment | unwritable_caches) == run_python(HASH_SCRIPT)


def test_kernels_agree_on_a_processor_with_narrow_vectors(dump, tmp_path):
    np.savez(tmp_path / "dump.npz", **dump)
    code = """
import sys
from openset_oracle.kernels.runtime.simd import VECTOR_WIDTH
from openset_oracle.scoring import score
assert VECTOR_WIDTH == 16
print([result.scores.tolist() for result in score(sys.argv[1], sys.argv[2:], bootstrap=0).results])
"""
    output = run_python(
        code, tmp_path / "dump.npz", *FAST_METHODS, env=os.environ | {"NUMBA_CPU_NAME": "generic"}
    )
    assert_allclose(json.loads(output), [compute_scores(dump, name) for name in FAST_METHODS], atol=1e-5)
