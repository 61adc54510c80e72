"""Pretrained timm models as encoders, and the errors of loading any pretrained model."""

import difflib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from openset_oracle.common.errors import InputError
from openset_oracle.training.config import TIMM_PREFIX


class PretrainedInput(NamedTuple):
    """The input size and the normalization that a model was pretrained with."""

    size: int
    mean: list[float]
    std: list[float]


@contextmanager
def translate_loading_errors(name: str) -> Iterator[None]:
    """Send the block's output to stderr, and turn its failure to load model `name` into an `InputError`."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (InputError, ModuleNotFoundError):
        raise
    except Exception as error:  # The libraries' HTTP clients share no exception class.
        cause = str(error).strip().partition("\n")[0]
        if cause.startswith("Cannot use ``weights_only=True``"):
            raise InputError(
                f"the weights of {name} are not in torch's zip format, and torch {torch.__version__} loads "
                "no other format with weights_only=True. Choose other weights."
            ) from error
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} requires trust_remote_code, which is never set. Choose another model, or compute "
                "the features yourself and use oracle import."
            ) from error
        raise InputError(
            f"{name} could not be loaded ({cause}). Check the name and the connection."
        ) from error


def has_layer_norm(network: nn.Module) -> bool:
    """Return whether `network` has layer norm, as transformers and the networks modelled on them do."""
    return any(isinstance(module, nn.LayerNorm) for module in network.modules())


def create_unknown_model_error(library: str, name: str, valid_names: list[str]) -> InputError:
    """Return the error for the model `name`, which is not among the `valid_names` of `library`."""
    # `suggest_name` would list every model if none is close.
    matches = difflib.get_close_matches(name, valid_names, n=1)
    hint = f"Did you mean {library}/{matches[0]}?" if matches else "Check the name."
    return InputError(f"{library} has no pretrained model '{name}'. {hint}")


def check_timm_name(name: str) -> None:
    """Raise an `InputError` unless timm's own registry has pretrained weights for `name`."""
    import timm

    tagged_names = timm.list_pretrained()
    architectures = {tagged_name.partition(".")[0] for tagged_name in tagged_names}
    if name not in tagged_names and name not in architectures:
        raise create_unknown_model_error("timm", name, tagged_names if "." in name else sorted(architectures))


@cache
def _get_pretrained_config(network: str) -> dict:
    from timm.models import get_pretrained_cfg

    check_timm_name(name := network.removeprefix(TIMM_PREFIX))
    return vars(get_pretrained_cfg(name))


def get_pretrained_input(network: str) -> PretrainedInput:
    """Return the input of `network`, which is "timm/NAME". Nothing is downloaded."""
    config = _get_pretrained_config(network)
    return PretrainedInput(config["input_size"][-1], list(config["mean"]), list(config["std"]))


class PretrainedEncoder(nn.Module):
    """A timm model without its classifier.

    Args:
        network: "timm/NAME".
        input_size: The height and width that the images are resized to.
        load_weights: Whether to load the pretrained weights, which timm downloads and caches.
    """

    def __init__(self, network: str, input_size: int, load_weights: bool) -> None:
        import timm

        super().__init__()
        config = _get_pretrained_config(network)
        options: dict = {"img_size": input_size} if config["fixed_input_size"] else {}
        self.input_size = input_size
        with translate_loading_errors(network):
            self.backbone = timm.create_model(
                network.removeprefix(TIMM_PREFIX), load_weights, num_classes=0, **options
            )
        try:
            with torch.no_grad():
                self.latent_width = self.eval()(torch.zeros(1, 3, input_size, input_size)).shape[1]
        except (AssertionError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{network} cannot take RGB images of {input_size} pixels ({cause}). "
                f"It was pretrained at --image-size {config['input_size'][-1]}."
            ) from error
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self.input_size:
            # With antialiasing, torch's bicubic filter is Pillow's.
            images = nn.functional.interpolate(images, self.input_size, mode="bicubic", antialias=True)
        return self.backbone(images)
