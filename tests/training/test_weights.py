"""The weights format, against files that the released code wrote."""

from pathlib import Path

import pytest
import torch

from openset_oracle.training import load_model
from openset_oracle.training.weights import (
    read_outlier_digests,
    read_preprocessing,
    read_tensors,
    serialize_model,
)

RELEASED_PATHS = sorted((Path(__file__).parents[1] / "golden/weights").glob("*.safetensors"))


@pytest.mark.parametrize("released_path", RELEASED_PATHS, ids=lambda path: path.stem)
def test_released_weights_are_rewritten_with_the_same_keys_and_values(released_path, tmp_path):
    expected_tensors, expected_header = read_tensors(released_path)
    digests = read_outlier_digests(released_path)
    content = serialize_model(
        load_model(released_path),
        expected_header["logit_classes"],
        digests if len(digests) else None,
        read_preprocessing(released_path),
    )
    path = tmp_path / "run.safetensors"
    path.write_bytes(content)
    tensors, header = read_tensors(path)
    assert header == expected_header
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
