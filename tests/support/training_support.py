"""Small models and short runs for the training tests."""

import pytest
import torch
from numpy.testing import assert_array_equal

from openset_oracle.featurestore import open_store
from openset_oracle.training import train
from openset_oracle.training.networks.model import Model, ModelConfig

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires an NVIDIA GPU")


def create_model(network, width, image_size=32, channel_count=3, class_count=10, **components):
    config = ModelConfig(
        network=network,
        width=width,
        image_size=image_size,
        channel_count=channel_count,
        mean=[0.5] * channel_count,
        std=[0.25] * channel_count,
        class_count=class_count,
        **components,
    )
    return Model(config)


def train_on_digits(path, epochs=4, device="cpu", settings=(), **options):
    """Train a narrow network in float32, and return its store."""
    settings = {"width": 0.5, "batch_size": 50, "precision": "float32"} | dict(settings)
    return open_store(train("digits", path, epochs=epochs, settings=settings, device=device, **options))


def assert_same_features(actual_store, expected_store):
    for split_name, split in actual_store.splits.items():
        for name in split.arrays:
            assert_array_equal(actual_store.read(split_name, name), expected_store.read(split_name, name))
    assert actual_store.provenance["curve"] == expected_store.provenance["curve"]
