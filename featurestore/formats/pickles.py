"""Python pickles, and those of joblib, which is installed with scikit-learn."""

from importlib import import_module
from pathlib import Path

from openset_oracle.common.memory import check_memory
from openset_oracle.featurestore.formats.base import (
    Container,
    ReadOptions,
    make_pickle_error,
    translate_read_errors,
)
from openset_oracle.featurestore.formats.objects import open_objects


def open_file(path: Path, options: ReadOptions) -> Container:
    """Load the pickle at `path`, which requires `options.allow_pickle`."""
    if not options.allow_pickle:
        raise make_pickle_error("it is a pickle")
    check_memory("loading it", path.stat().st_size)
    with translate_read_errors(Exception), path.open("rb") as stream:
        loader = import_module("joblib" if path.suffix.lower() == ".joblib" else "pickle")
        return open_objects(loader.load(stream))
