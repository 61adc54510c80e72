"""Each loss against its closed-form value."""

import itertools
import math

import numpy as np
import pytest
import torch
from training_support import create_model

from openset_oracle.training.config import Recipe
from openset_oracle.training.networks.model import ModelOutputs
from openset_oracle.training.objectives import (
    OBJECTIVES,
    Batch,
    compute_rotation_errors,
    compute_triplet_loss,
)

# Two images of two pixels. The logits give the softmaxes (3/4, 1/4) and (1/2, 1/2), and the sigmoids
# (3/4, 1/2) and (1/2, 1/2). The squared errors are 1/4 + 0 and 1 + 1, and the squared norms 25 and 1.
OUTPUTS = ModelOutputs(
    latents=torch.tensor([[3.0, 4], [1, 0]]),
    hidden=None,
    logits=torch.tensor([[math.log(3), 0], [0, 0]]),
    reconstructions=torch.tensor([[0.5, 1], [1, 0]]),
    outlier_logits=None,
    rotation_logits=None,
    # The cosines to the prototypes are (1, 0.6) and (0, 0.8), and that between the prototypes is 0.6.
    projections=torch.tensor([[1.0, 0], [0, 1]]),
    prototypes=torch.tensor([[1.0, 0], [0.6, 0.8]]),
)
BATCH = Batch(torch.tensor([[0.0, 1], [0, 1]]), torch.tensor([0, 1]))
CROSS_ENTROPY = -math.log(3 / 4 * 1 / 2) / 2


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("softmax", {}, CROSS_ENTROPY),
        (
            "softmax",
            {"label_smoothing": 0.2},
            -(0.9 * math.log(3 / 4) + 0.1 * math.log(1 / 4) + math.log(1 / 2)) / 2,
        ),
        ("bce", {}, -math.log(3 / 4 * 1 / 2 * 1 / 2 * 1 / 2) / 2),
        ("autoencoder", {"lambda": 0}, 2.25 / 2),
        ("autoencoder", {"lambda": 0.1}, (2.25 + 2.6) / 2),
        ("hybrid", {"lambda": 0.8}, CROSS_ENTROPY + 0.8 * 2.25 / 4),
        # The normalized logits are (1, 0) and (0, 0).
        ("logitnorm", {"temperature": 0.5}, (math.log(1 + math.exp(-2)) + math.log(2)) / 2),
        (
            "prototype",
            {"temperature": 0.2, "lambda": 0.5},
            (math.log(1 + math.exp(-2)) + math.log(1 + math.exp(-4))) / 2 + 0.5 * 2 * 0.36 / 0.2,
        ),
    ],
)
def test_loss_matches_closed_form(name, settings, expected):
    loss = OBJECTIVES[name].compute_loss(OUTPUTS, BATCH, Recipe().override(settings))
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("softmax", -(0.8 * math.log(3 / 4) + 0.2 * math.log(1 / 4) + math.log(1 / 2)) / 2),
        ("bce", -(0.8 * math.log(3 / 4) + 0.2 * math.log(1 / 4) + 3 * math.log(1 / 2)) / 2),
    ],
)
def test_mixup_blends_the_targets(name, expected):
    batch = BATCH._replace(mixup_weights=torch.tensor([0.2, 0.7]))
    assert OBJECTIVES[name].compute_loss(OUTPUTS, batch, Recipe()).item() == pytest.approx(expected)


def test_prototype_penalty_averages_over_the_other_prototypes():
    # Only the first two prototypes are not orthogonal, and their cosine is -1.
    outputs = OUTPUTS._replace(prototypes=torch.tensor([[1.0, 0], [-1, 0], [0, 1]]))
    penalized, plain = (
        OBJECTIVES["prototype"].compute_loss(outputs, BATCH, Recipe(temperature=1, lambda_=lambda_))
        for lambda_ in (1, 0)
    )
    assert (penalized - plain).item() == pytest.approx(2 * math.log((math.e + 1) / 2))


def test_rotation_loss_matches_closed_form():
    # Row 2 * turn + image. The true rotation has probability 1/4, except 1/2 in row 2 and 1/6 in row 7.
    rotation_logits = torch.zeros(8, 4)
    rotation_logits[2, 1] = rotation_logits[7, 0] = math.log(3)
    errors = [math.log(4**3 * 2) / 4, math.log(4**3 * 6) / 4]
    assert compute_rotation_errors(rotation_logits).tolist() == pytest.approx(errors)
    logits = torch.cat([OUTPUTS.logits, torch.tensor([[-9.0, 9]] * 6)])
    outputs = OUTPUTS._replace(logits=logits, rotation_logits=rotation_logits)
    loss = OBJECTIVES["rotation"].compute_loss(outputs, BATCH, Recipe(lambda_=0.5))
    assert loss.item() == pytest.approx(CROSS_ENTROPY + 0.5 * sum(errors) / 2)


def test_t2fnorm_normalizes_the_latents_only_in_training():
    model = create_model("small", 0.01, class_count=2, latent_temperature=0.1)
    model.encoder.forward = lambda _: OUTPUTS.latents
    model.head.load_state_dict({"weight": torch.eye(2), "bias": torch.tensor([1.0, 0])})
    images = torch.zeros(2, 3, 1, 1)
    # The logits are (6 + 1, 8) and (10 + 1, 0).
    loss = OBJECTIVES["t2fnorm"].compute_loss(model(images), BATCH, Recipe())
    assert loss.item() == pytest.approx((math.log(1 + math.e) + math.log(1 + math.exp(11))) / 2)
    assert model.eval()(images).logits.flatten().tolist() == pytest.approx([31, 40, 11, 0])


def evaluate_outlier_loss(name, targets, lambda_=0, **output_rows):
    """The first half of the rows are known, and the second half are outliers."""
    outputs = OUTPUTS._replace(**{field: torch.tensor(rows) for field, rows in output_rows.items()})
    batch = Batch(None, torch.tensor(targets))
    return OBJECTIVES[name].compute_loss(outputs, batch, Recipe(lambda_=lambda_)).item()


def test_compact_loss_matches_closed_form():
    # The leave-one-out means are (3, 3), (2, 3) and (1, 0). The squared differences sum to 18 + 9 + 45.
    latents = [[0.0, 0], [2, 0], [4, 6], *[[50, -70]] * 3]
    logits = [*[[40.0, -9]] * 3, [math.log(3), 0], [math.log(3), 0], [0, 0]]
    loss = evaluate_outlier_loss("compact", [0, 0, 0, 0, 1, 1], 10, latents=latents, outlier_logits=logits)
    assert loss == pytest.approx(-math.log(3 / 4 * 1 / 4 * 1 / 2) / 3 + 10 * 72 / 6)


def test_hsc_loss_matches_closed_form():
    # The squared norms 3, 8, 15 and 3 give h = 1, 2, 3 and 1.
    latents = [[3**0.5, 0], [2, -2], [0, 15**0.5], [-1, 2**0.5]]
    expected = (1 + 2 - math.log(1 - math.exp(-3)) - math.log(1 - math.exp(-1))) / 4
    assert evaluate_outlier_loss("hsc", [0] * 4, latents=latents) == pytest.approx(expected)
    assert evaluate_outlier_loss("hsc", [0] * 2, latents=[[0.0], [0]]) < 20


def test_oe_loss_matches_closed_form():
    logits = [[math.log(3), 0], [0, 0], [math.log(3), 0], [5, 5]]
    uniform_loss = (-math.log(3 / 4 * 1 / 4) / 2 + math.log(2)) / 2
    loss = evaluate_outlier_loss("oe", [0, 1, 7, 7], 0.5, logits=logits)
    assert loss == pytest.approx(CROSS_ENTROPY + 0.5 * uniform_loss)


def evaluate_triplet_loss(latents, targets, triplet_count):
    outputs, batch = OUTPUTS._replace(latents=latents), Batch(None, torch.tensor(targets))
    return compute_triplet_loss(outputs, batch, Recipe(triplets=triplet_count)).item()


def test_triplet_loss_matches_closed_form():
    # The first two rows are one class, at distance 2. The negative is sqrt(0.8) and sqrt(3.2) from them.
    latents = torch.tensor([[1.0, 0], [-1, 0], [0.6, 0.8]])
    hardest_loss, easiest_loss = 2.2 - math.sqrt(0.8), 2.2 - math.sqrt(3.2)
    assert evaluate_triplet_loss(latents, [0, 0, 1], 1) == pytest.approx(hardest_loss)
    assert evaluate_triplet_loss(latents, [0, 0, 1], 3000) == pytest.approx((hardest_loss + easiest_loss) / 2)
    assert evaluate_triplet_loss(latents, [0, 0, 0], 3000) == 0
    assert evaluate_triplet_loss(latents, [0, 1, 2], 3000) == 0


@pytest.mark.parametrize("triplet_count", [5, 60, 400, 3000])
def test_triplet_mining_matches_exhaustive_search(triplet_count):
    latents = torch.nn.functional.normalize(torch.randn(15, 4, generator=torch.Generator().manual_seed(0)))
    targets, distances = [0] * 7 + [1] * 5 + [2] * 3, torch.cdist(latents, latents).numpy()
    losses = [
        max(distances[anchor, positive] - distances[anchor, negative] + 0.2, 0)
        for anchor, positive, negative in itertools.permutations(range(15), 3)
        if targets[anchor] == targets[positive] != targets[negative]
    ]
    expected = np.mean(sorted(losses)[-triplet_count:])
    assert evaluate_triplet_loss(latents, targets, triplet_count) == pytest.approx(expected, 1e-5)
