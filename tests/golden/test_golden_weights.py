"""Weights files and stores from the released code load, and give the recorded outputs."""

import h5py
import numpy as np
import pytest
import torch
from golden_cases import (
    INSPECT_COMMANDS,
    NETWORK_TOLERANCE,
    RECONSTRUCTION_TOLERANCE,
    TRAINING_RUNS,
    compute_extracted_arrays,
    compute_inspect_json,
)
from golden_support import (
    assert_arrays_close,
    assert_json_close,
    create_workspace,
    load_expected_arrays,
    load_expected_json,
    load_images,
)

from openset_oracle.featurestore import open_store
from openset_oracle.training import load_model


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return create_workspace(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("run_name", TRAINING_RUNS)
def test_loaded_model_reproduces_stored_latents(workspace, run_name):
    store_path, images = workspace / f"{run_name}.h5", load_images()
    with h5py.File(store_path) as store_file:
        image_ids = store_file["test/ids"].asstr()[:]
    image_directory = TRAINING_RUNS[run_name].image_directory
    pixels = np.stack([np.atleast_3d(images[f"{image_directory}/{image_id}"]) for image_id in image_ids])
    model = load_model(workspace / f"{run_name}.safetensors")
    with torch.no_grad():
        latents = model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).latents.numpy()
    assert_arrays_close(latents, open_store(store_path).read("test", "latents"), NETWORK_TOLERANCE)


@pytest.mark.parametrize("run_name", TRAINING_RUNS)
def test_extracted_arrays_match(workspace, run_name):
    actual, expected = (
        compute_extracted_arrays(workspace, run_name),
        load_expected_arrays("extract", run_name),
    )
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        tolerance = RECONSTRUCTION_TOLERANCE if name == "reconstruction_error" else NETWORK_TOLERANCE
        assert_arrays_close(array, expected[name], tolerance, name)


@pytest.mark.parametrize("case_name", INSPECT_COMMANDS)
def test_inspect_json_matches(workspace, case_name):
    assert_json_close(compute_inspect_json(workspace, case_name), load_expected_json("inspect")[case_name], 0)
