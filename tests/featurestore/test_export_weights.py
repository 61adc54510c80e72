"""An exported run keeps its weights, and a store that could not be reopened is never written."""

from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT

from openset_oracle.featurestore import InputError, export, open_store

RUN_PATH = ROOT / "tests/golden/weights/softmax.h5"


def test_export_copies_the_weights_and_replaces_none(in_empty_directory):
    export(RUN_PATH, "small.h5")
    assert Path("small.safetensors").read_bytes() == RUN_PATH.with_suffix(".safetensors").read_bytes()
    Path("small.h5").unlink()
    with pytest.raises(InputError, match=r"small\.safetensors exists"):
        export(RUN_PATH, "small.h5")
    assert not Path("small.h5").exists()


def test_layer_name_with_a_slash_is_rejected(dump):
    store = open_store(dump)
    split = store.splits["test"]
    arrays = {**split.arrays, "layers/block/1": split.arrays["latents"]}
    with pytest.raises(InputError, match="'block/1' has a slash"):
        replace(store, splits={"test": replace(split, arrays=arrays)})
