"""Recipes, their overrides and their schedules."""

import pytest
import torch

from openset_oracle.featurestore import InputError
from openset_oracle.training.augmentation import augment_images
from openset_oracle.training.config import Recipe, make_recipe, resolve_batch_size_and_epochs
from openset_oracle.training.loop import compute_learning_rate_factor, plan_phases
from openset_oracle.training.objectives import OBJECTIVES, compute_bce_loss, compute_softmax_loss


def test_paper_recipe_matches_the_paper():
    recipe = make_recipe("paper", "softmax", "cifar10", {})
    rates = [recipe.learning_rate * compute_learning_rate_factor(recipe, epoch, 200) for epoch in range(200)]
    assert rates == pytest.approx([0.1] * 60 + [0.02] * 60 + [0.004] * 40 + [0.0008] * 40)
    images = torch.rand(2, 3, 8, 8)
    assert augment_images(images, recipe) is images
    phases = plan_phases(OBJECTIVES["bce-finetuned"], recipe)
    assert [phase.compute_loss for phase in phases] == [compute_softmax_loss, compute_bce_loss]


@pytest.mark.parametrize(
    ("objective", "dataset", "expected"),
    [
        (
            "triplet",
            "cifar10",
            {"optimizer": "adam", "learning_rate": 3e-4, "batch_size": 150, "epochs": 225},
        ),
        ("hybrid", "cifar10", {"lambda": 0.9}),
        ("hybrid", "cifar100", {"lambda": 0.005}),
        ("autoencoder", "mnist", {"lambda": 0.001}),
        ("autoencoder", "cifar10", {"lambda": 0.00001}),
    ],
)
def test_paper_recipe_is_adjusted_for_objective_and_dataset(objective, dataset, expected):
    settings = make_recipe("paper", objective, dataset, {}).as_dict()
    assert {key: settings[key] for key in expected} == expected


def test_vaze_recipe_restarts_at_epochs_200_and_400():
    recipe = make_recipe("vaze", "softmax", "cifar10", {})
    factors = [compute_learning_rate_factor(recipe, epoch, 600) for epoch in range(600)]
    assert [factors[epoch] for epoch in (4, 10, 105, 199, 200, 300, 399, 400, 500, 599)] == pytest.approx(
        [0.5, 1, 0.5, 0, 1, 0.5, 0, 1, 0.5, 0], abs=0.002
    )


def test_new_settings_are_serialized_only_where_they_differ_from_the_default():
    assert Recipe(mixup=1).serialize().keys() - Recipe().serialize().keys() == {"mixup"}


def test_magnitude_requires_randaugment():
    assert make_recipe("vaze", "softmax", "cifar10", {"magnitude": 9}).magnitude == 9
    with pytest.raises(InputError, match="Add --set randaugment=1"):
        make_recipe("quick", "softmax", "cifar10", {"magnitude": 9})


def test_overrides_are_parsed():
    overrides = {"lambda": "2", "batch-size": "50", "flip": "True", "epochs": 3}
    recipe = make_recipe("quick", "hybrid", "digits", overrides)
    assert (recipe.lambda_, recipe.batch_size, recipe.flip) == (2, 50, True)
    assert resolve_batch_size_and_epochs(recipe, 100).epochs == 3


def test_integer_override_of_a_float_setting_becomes_a_float():
    """0 and 0.0 differ in JSON, and so in the digest of a plan's identity."""
    assert repr(Recipe().override({"weight_decay": 0}).weight_decay) == "0.0"


def test_min_steps_adds_epochs():
    assert resolve_batch_size_and_epochs(Recipe(epochs=2, min_steps=40, batch_size=50), 120).epochs == 20


@pytest.mark.parametrize(
    ("key", "value"),
    [("epochs", "2.5"), ("shift", "2"), ("learning_rate", "nan"), ("flip", "maybe"), ("network", "vit")],
)
def test_invalid_value_is_rejected(key, value):
    with pytest.raises(InputError, match=f"{key} must be .*{value}"):
        Recipe().override({key: value})


@pytest.mark.parametrize(("name", "expected"), [("lr", "learning_rate"), ("epoch", "epochs")])
def test_unknown_setting_gets_a_suggestion(name, expected):
    with pytest.raises(InputError, match=f"no setting '{name}'.*Did you mean {expected}"):
        Recipe().override({name: 1})
