"""Recipes: every setting of a run other than its data and its objective."""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Annotated, Any, Literal, NamedTuple

from openset_oracle.common.errors import InputError
from openset_oracle.common.parameters import Range, suggest_name, validate_value

# The upper bound keeps a value finite in float32.
_COEFFICIENT_RANGE = Range(0, 1e30)
MAX_RANDAUGMENT_MAGNITUDE = 30
TIMM_PREFIX = "timm/"
_NETWORKS = ("small", "resnet18", "resnet34", "mnist", "alexnet", "vaze")
_ABBREVIATIONS = {"lr": "learning_rate"}


def normalize_setting_name(name: str) -> str:
    """Return the key of the setting `name`, which may have hyphens or a trailing underscore."""
    return name.replace("-", "_").rstrip("_")


def _define_setting(key: str, default: Any, description: str, *, omit_default: bool = False) -> Any:
    """Return a field of `Recipe`. `key` is its name in `--set`, study files, provenance and identities.

    With `omit_default`, files record the setting only where it differs from `default`. Every setting that
    release 0.1.0 lacks requires it, so that earlier checkpoints and studies keep their identities.
    """
    metadata = {"key": key, "description": description, "omit_default": omit_default}
    return field(default=default, metadata=metadata)


def _normalize_network(name: str) -> str:
    if name.startswith(TIMM_PREFIX):
        return name
    if name.lower() not in _NETWORKS:
        hint = f" Did you mean {TIMM_PREFIX}{name}?" if "." in name and "/" not in name else ""
        raise InputError(f"network must be {', '.join(_NETWORKS)} or {TIMM_PREFIX}NAME; got {name!r}.{hint}")
    return name.lower()


@dataclass(frozen=True)
class Recipe:
    """The settings of a run. The defaults are those of the recipe `quick`."""

    network: str = _define_setting(
        "network",
        "small",
        f"The encoder and its decoder: `{'`, `'.join(_NETWORKS)}`, or a pretrained `timm/NAME`.",
    )
    width: Annotated[float, Range(0.01, 16)] = _define_setting(
        "width", 1.0, "Multiplies the channel count of every layer."
    )
    epochs: Annotated[int, Range(0)] = _define_setting(
        "epochs", 12, "Passes over the train split. 0 stores the untrained encoder."
    )
    min_steps: Annotated[int, Range(0)] = _define_setting(
        "min_steps", 600, "Adds epochs until a run has this many steps. Disabled if `epochs` is given."
    )
    batch_size: Annotated[int, Range(2)] = _define_setting(
        "batch_size", 128, "Images per step. An objective with outliers adds as many outliers."
    )
    optimizer: Literal["sgd", "adam"] = _define_setting(
        "optimizer", "sgd", "SGD with Nesterov momentum, or AdamW."
    )
    learning_rate: Annotated[float, _COEFFICIENT_RANGE] = _define_setting(
        "learning_rate", 0.1, "The peak learning rate."
    )
    momentum: Annotated[float, Range(0, 0.9999)] = _define_setting(
        "momentum", 0.9, "SGD's momentum, or Adam's first beta."
    )
    weight_decay: Annotated[float, _COEFFICIENT_RANGE] = _define_setting(
        "weight_decay", 2e-3, "Applies to all parameters."
    )
    schedule: Literal["cosine", "restarts", "steps", "constant"] = _define_setting(
        "schedule",
        "cosine",
        "`restarts` is three cosine cycles. `steps` divides the learning rate by 5 after 30%, 60% and 80% "
        "of the run.",
    )
    warmup: Annotated[float, Range(0, 1)] = _define_setting(
        "warmup", 0.1, "The fraction of the run over which the learning rate rises from 0."
    )
    label_smoothing: Annotated[float, Range(0, 1)] = _define_setting(
        "label_smoothing", 0.0, "For the softmax loss."
    )
    shift: Annotated[float, Range(0, 1)] = _define_setting(
        "shift", 0.07, "The maximum random translation, as a fraction of the image size, in whole pixels."
    )
    flip: bool = _define_setting("flip", False, "Flip half of the images horizontally.")
    distort: Annotated[float, Range(0, 1)] = _define_setting(
        "distort", 0.0, "The strength of one random geometric or color transform per image."
    )
    cutout: Annotated[float, Range(0, 1)] = _define_setting(
        "cutout", 0.3, "The size of a random gray square, as a fraction of the image size."
    )
    randaugment: Annotated[int, Range(0, 16)] = _define_setting(
        "randaugment", 0, "The number of RandAugment operations per image.", omit_default=True
    )
    magnitude: Annotated[int, Range(0, MAX_RANDAUGMENT_MAGNITUDE)] = _define_setting(
        "magnitude", 6, "The magnitude of the RandAugment operations, from 0 to 30.", omit_default=True
    )
    mixup: Annotated[float, Range(0, 100)] = _define_setting(
        "mixup",
        0.0,
        "Blends pairs of images and their labels at a Beta(mixup, mixup) weight. 0 disables it.",
        omit_default=True,
    )
    ema: Annotated[float, Range(0, 0.999999)] = _define_setting(
        "ema",
        0.0,
        "The decay per step of a moving average of the weights, which becomes the result. 0 disables it.",
        omit_default=True,
    )
    temperature: Annotated[float, Range(0.001, 1000)] = _define_setting(
        "temperature", 0.1, "Divides the normalized logits, latents or cosines.", omit_default=True
    )
    lambda_: Annotated[float, _COEFFICIENT_RANGE] = _define_setting(
        "lambda", 0.0, "The weight of the second term of a two-term loss."
    )
    finetune: Annotated[float, Range(0, 10)] = _define_setting(
        "finetune", 0.25, "`bce-finetuned` adds this fraction of the epochs, at a tenth of the learning rate."
    )
    embedding: Annotated[int, Range(2, 65536)] = _define_setting(
        "embedding", 128, "The width of the `triplet` or `prototype` embedding."
    )
    margin: Annotated[float, Range(0, 2)] = _define_setting("margin", 0.2, "The margin of the triplet loss.")
    triplets: Annotated[int, Range(1)] = _define_setting(
        "triplets", 3000, "The number of hardest triplets per batch that the loss averages."
    )
    precision: Literal["auto", "float32", "bfloat16"] = _define_setting(
        "precision",
        "auto",
        "For training. `auto` is bfloat16 where the hardware supports it. Features are always float32.",
    )
    cuda_graph: bool = _define_setting(
        "cuda_graph", True, "Replay each step as one CUDA graph, on an NVIDIA GPU."
    )
    compile: bool = _define_setting(
        "compile", False, "Compile the network with `torch.compile`, which adds start-up time."
    )

    @property
    def is_pretrained(self) -> bool:
        return self.network.startswith(TIMM_PREFIX)

    def as_dict(self) -> dict[str, Any]:
        """Return the value of each setting by its key."""
        return {key: getattr(self, setting.name) for key, setting in SETTINGS.items()}

    def serialize(self) -> dict[str, Any]:
        """Return the entries of `as_dict` that provenance and identities record."""
        return {
            key: value
            for key, value in self.as_dict().items()
            if not (SETTINGS[key].metadata["omit_default"] and value == SETTINGS[key].default)
        }

    def override(self, overrides: Mapping[str, Any]) -> "Recipe":
        """Return a copy with the validated `overrides`. A value may be a string, as given to `--set`."""
        values = {}
        for name, value in overrides.items():
            key = normalize_setting_name(name)
            if key not in SETTINGS:
                hint = suggest_name(_ABBREVIATIONS.get(key, key), SETTINGS)
                raise InputError(f"there is no setting '{name}'. {hint}")
            values[SETTINGS[key].name] = validate_value(key, value, SETTINGS[key].type, parse_text=True)
        if "network" in values:
            values["network"] = _normalize_network(values["network"])
        return replace(self, **values)


SETTINGS: dict[str, Field[Any]] = {setting.metadata["key"]: setting for setting in fields(Recipe)}

RECIPES = {
    "quick": Recipe(),
    "paper": Recipe(
        network="resnet34",
        epochs=200,
        min_steps=0,
        schedule="steps",
        weight_decay=5e-4,
        warmup=0.0,
        shift=0.0,
        cutout=0.0,
    ),
    "strong": Recipe(
        network="resnet18",
        epochs=250,
        min_steps=0,
        batch_size=256,
        learning_rate=0.2,
        weight_decay=5e-4,
        warmup=0.05,
        shift=0.125,
        flip=True,
        distort=1.0,
        cutout=0.5,
    ),
    "vaze": Recipe(
        network="vaze",
        epochs=600,
        min_steps=0,
        weight_decay=1e-4,
        schedule="restarts",
        warmup=0.0167,
        shift=0.125,
        flip=True,
        cutout=0.0,
        randaugment=1,
    ),
}

_ANY = ""


class Adjustment(NamedTuple):
    """Overrides that apply where the recipe, the objective and the data set all match."""

    recipe: str
    objective: str
    dataset: str
    overrides: dict[str, Any]

    def is_match(self, recipe: str, objective: str, dataset: str) -> bool:
        return (
            self.recipe in (_ANY, recipe)
            and self.objective in (_ANY, objective)
            and self.dataset in (_ANY, dataset)
        )


_ADAM = {"optimizer": "adam", "learning_rate": 1e-3, "weight_decay": 0}
# Applied in this order.
ADJUSTMENTS = [
    *(
        Adjustment(recipe, _ANY, dataset, {"flip": False})
        for recipe in ("strong", "vaze")
        for dataset in ("digits", "mnist", "svhn")
    ),
    Adjustment(_ANY, "logitnorm", _ANY, {"temperature": 0.04}),
    # The published temperature converges too slowly for a short run.
    Adjustment("quick", "logitnorm", _ANY, {"temperature": 0.1}),
    Adjustment(_ANY, "rotation", _ANY, {"lambda": 1}),
    Adjustment(_ANY, "prototype", _ANY, {"lambda": 0.05}),
    Adjustment(_ANY, "hybrid", _ANY, {"lambda": 0.9}),
    Adjustment(_ANY, "hybrid", "cifar100", {"lambda": 0.005}),
    # The loss is summed over an image, so its gradients are too large for SGD at the usual learning rates.
    Adjustment(_ANY, "autoencoder", _ANY, _ADAM | {"lambda": 0.001, "cutout": 0}),
    Adjustment(_ANY, "autoencoder", "cifar10", {"lambda": 0.00001}),
    Adjustment("paper", "autoencoder", "mnist", {"network": "mnist"}),
    Adjustment(_ANY, "triplet", _ANY, _ADAM | {"batch_size": 150}),
    Adjustment("paper", "triplet", _ANY, {"learning_rate": 3e-4, "schedule": "constant", "epochs": 225}),
    Adjustment(_ANY, "oe", _ANY, {"lambda": 0.5}),
    Adjustment(_ANY, "hsc", _ANY, _ADAM),
    Adjustment("quick", "hsc", _ANY, {"cutout": 0}),
    Adjustment(
        _ANY, "compact", _ANY, _ADAM | {"network": "alexnet", "lambda": 10, "epochs": 1, "min_steps": 700}
    ),
    Adjustment("quick", "compact", _ANY, {"width": 0.5, "shift": 0, "cutout": 0}),
    Adjustment("paper", "compact", _ANY, {"learning_rate": 3e-4, "schedule": "constant"}),
    Adjustment("quick", "compact", "cifar10", {"flip": True}),
    Adjustment("quick", "hsc", "cifar10", {"flip": True}),
]
# Applied after those, for a pretrained network. The recipes' learning rates are too high for it.
FINE_TUNING_OVERRIDES = _ADAM | {
    "learning_rate": 0.01,
    "width": 1,
    "epochs": 5,
    "min_steps": 200,
    "batch_size": 32,
    "schedule": "cosine",
    "warmup": 0.1,
}


def make_recipe(name: str, objective: str, dataset: str, overrides: Mapping[str, Any]) -> Recipe:
    """Return the recipe `name`, adjusted for `objective` and `dataset`, with `overrides` applied last."""
    if name not in RECIPES:
        raise InputError(f"there is no recipe '{name}'. Choose from {', '.join(RECIPES)}.")
    recipe = RECIPES[name]
    for adjustment in ADJUSTMENTS:
        if adjustment.is_match(name, objective, dataset):
            recipe = recipe.override(adjustment.overrides)
    if recipe.override(overrides).is_pretrained:
        recipe = recipe.override(FINE_TUNING_OVERRIDES)
    if "epochs" in overrides:
        recipe = replace(recipe, min_steps=0)
    recipe = recipe.override(overrides)
    if "magnitude" in overrides and not recipe.randaugment:
        raise InputError("setting magnitude has no effect with randaugment=0. Add --set randaugment=1.")
    if objective == "rotation" and not recipe.lambda_:
        raise InputError("lambda=0 would leave the rotation head untrained. Use --objective softmax.")
    if recipe.is_pretrained and recipe.width != 1:
        raise InputError(f"the pretrained network {recipe.network} requires width=1; got {recipe.width:g}.")
    return recipe


def resolve_batch_size_and_epochs(recipe: Recipe, row_count: int) -> Recipe:
    """Return `recipe` with its batch size and epochs resolved for `row_count` train rows."""
    batch_size = min(recipe.batch_size, row_count)
    steps_per_epoch = row_count // batch_size
    epochs = max(recipe.epochs, math.ceil(recipe.min_steps / steps_per_epoch))
    return replace(recipe, batch_size=batch_size, epochs=epochs)
