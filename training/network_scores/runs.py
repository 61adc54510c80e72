"""The network scores of the `Model` of an `oracle train` run."""

import copy
from collections.abc import Collection, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from openset_oracle.common.errors import InputError
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.featurestore.encoder_source import GRAM_PREFIX
from openset_oracle.featurestore.schema import ALL_LAYERS, Store
from openset_oracle.featurestore.score_settings import SCORES_KEY, ScoreSettings
from openset_oracle.training.encoding import use_evaluation_mode
from openset_oracle.training.features import iter_image_batches
from openset_oracle.training.layer_outputs import resolve_layers
from openset_oracle.training.network_scores.classifier import NetworkClassifier
from openset_oracle.training.network_scores.gram import GramState
from openset_oracle.training.network_scores.scorer import NetworkScorer, add_network_scores, check_scores
from openset_oracle.training.networks.model import Model
from openset_oracle.training.plan import Plan
from openset_oracle.training.weights import read_tensors


def check_plan_scores(plan: Plan, settings: ScoreSettings) -> None:
    """Raise an `InputError` if the model of `plan` will not support the detectors of `settings`."""
    if not settings:
        return
    with torch.random.fork_rng([]):
        model = plan.create_model(load_pretrained=False)
    val_labels = plan.images.labels[plan.rows.get("val", np.empty(0, int))]
    name = f"network {plan.recipe.network} with objective {plan.objective_name}"
    has_known_val_rows = bool(np.isin(val_labels, plan.trained_classes).any())
    check_scores(settings, model, name, model.config.class_count, has_known_val_rows)


def create_run_classifier(model: Model) -> NetworkClassifier:
    """Return a frozen copy of `model` without its decoder, in which convolutions absorb their batch norms."""
    network = copy.deepcopy(model).eval()
    network.decoder = None
    for sequence in [module for module in network.modules() if type(module) is nn.Sequential]:
        for index, (convolution, norm) in enumerate(pairwise(list(sequence))):
            if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                sequence[index], sequence[index + 1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()
    network.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return NetworkClassifier(
        network,
        lambda images: network(images).logits,
        partial(use_evaluation_mode, network),
        resolve_layers(network, ALL_LAYERS, "encoder"),
    )


def add_run_scores(
    store: Store,
    model: Model,
    pixels: np.ndarray,
    rows_by_split: Mapping[str, np.ndarray],
    settings: ScoreSettings,
    reporter: ProgressReporter,
) -> tuple[Store, NetworkScorer | None]:
    """Return the `store` of `model` with the scores of `settings`, and the scorer for further images.

    `rows_by_split` has the indices of the store's rows in `pixels`. `reporter` receives progress.
    """
    if not settings:
        return store, None
    scorer = NetworkScorer(create_run_classifier(model), settings)
    load_inputs = partial(iter_image_batches, model, pixels)
    return add_network_scores(store, scorer, load_inputs, rows_by_split, reporter), scorer


def serialize_scorer(scorer: NetworkScorer | None) -> tuple[dict[str, Tensor], dict[str, ScoreSettings]]:
    """Return the tensors and the header entries with which a weights file records `scorer`."""
    if scorer is None:
        return {}, {}
    tensors = scorer.gram_state._asdict() if scorer.gram_state else {}
    return {GRAM_PREFIX + name: tensor for name, tensor in tensors.items()}, {SCORES_KEY: scorer.settings}


def load_scorer(weights_path: Path, model: Model, names: Collection[str]) -> NetworkScorer | None:
    """Return the scorer of the detectors `names`, as the file `weights_path` of `model` records them."""
    tensors, header = read_tensors(weights_path)
    settings = {name: values for name, values in header.get(SCORES_KEY, {}).items() if name in names}
    if len(settings) < len(names):
        raise InputError(
            f"the weights file lacks the settings of --scores {','.join(names)}. Use the file that was "
            "written with the store."
        )
    if not settings:
        return None
    gram_state = None
    if "gram" in settings:
        gram_state = GramState(*(tensors[GRAM_PREFIX + name].to(model.device) for name in GramState._fields))
    return NetworkScorer(create_run_classifier(model), settings, gram_state)
