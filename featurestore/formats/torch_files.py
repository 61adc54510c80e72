"""Files written by `torch.save`."""

import pickle
import zipfile
from pathlib import Path

import torch

from openset_oracle.common.errors import InputError
from openset_oracle.common.memory import check_memory
from openset_oracle.featurestore.formats.base import (
    Container,
    ReadOptions,
    make_pickle_error,
    translate_read_errors,
)
from openset_oracle.featurestore.formats.objects import open_objects

# The first pickle in a file of torch's pre-zip format is this integer.
_PRE_ZIP_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def _is_pre_zip_format(path: Path) -> bool:
    with path.open("rb") as stream:
        header = stream.read(512)
    # The earliest versions of torch wrote a tar archive, whose signature is at offset 257.
    return _PRE_ZIP_MAGIC in header[:32] or header.startswith(b"ustar", 257)


def open_file(path: Path, options: ReadOptions) -> Container:
    """Load the torch file at `path`, with `weights_only=True` unless `options.allow_pickle` is set."""
    use_mmap = zipfile.is_zipfile(path)
    if not use_mmap:
        check_memory("loading it", path.stat().st_size)
    with translate_read_errors(Exception):
        try:
            value = torch.load(path, map_location="cpu", weights_only=not options.allow_pickle, mmap=use_mmap)
        except (pickle.UnpicklingError, RuntimeError) as error:
            # torch raises this error for every file that is not a zip archive, including a damaged one.
            if str(error).startswith("Cannot use ``weights_only=True``") and _is_pre_zip_format(path):
                raise InputError(
                    "it has torch's pre-zip format (from before torch 1.6, or "
                    f"_use_new_zipfile_serialization=False), which torch {torch.__version__} does not load "
                    "with weights_only=True. If you trust the file, use oracle import --allow-pickle, which "
                    "can run code in it. Otherwise have it saved again with torch.save's default format."
                ) from error
            if options.allow_pickle or isinstance(error, RuntimeError):
                raise
            raise make_pickle_error("it is damaged, or contains objects other than tensors") from error
    return open_objects(value)
