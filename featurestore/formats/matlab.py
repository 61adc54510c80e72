"""MATLAB files before version 7.3. Later versions are HDF5 files."""

from pathlib import Path

import numpy as np
import scipy.io

from openset_oracle.common.memory import check_memory
from openset_oracle.featurestore.formats.base import (
    Container,
    ReadOptions,
    make_matlab_object_error,
    translate_read_errors,
)
from openset_oracle.featurestore.formats.objects import open_objects


def open_file(path: Path, options: ReadOptions) -> Container:
    """Load the variables of the .mat file at `path`. No field of `options` applies."""
    with translate_read_errors(Exception):
        check_memory("loading it", _estimate_loaded_bytes(path))
        variables = scipy.io.loadmat(path, simplify_cells=True, spmatrix=False)
    for name, value in variables.items():
        if isinstance(value, scipy.io.matlab.MatlabOpaque):
            variables[name] = make_matlab_object_error(name, value["_Class"].item())
    return open_objects({name: value for name, value in variables.items() if not name.startswith("__")})


def _estimate_loaded_bytes(path: Path) -> float:
    """Return the size of the dense variables, or the size of the file if that is larger."""
    try:
        variables = scipy.io.whosmat(path)
    except TypeError:  # SciPy cannot list a file that has an object, which has no shape.
        variables = []
    element_count = sum(np.prod(shape, dtype=float) for _, shape, kind in variables if kind != "sparse")
    return max(8 * element_count, path.stat().st_size)
