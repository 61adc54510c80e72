"""Fused SGD and AdamW, through torch's functional interface.

The classes of `torch.optim` import the compiler, which takes as long as importing the rest of torch.
"""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from openset_oracle.training.config import Recipe
from openset_oracle.training.networks.model import Model
from openset_oracle.training.networks.pretrained import has_layer_norm


def _get_pretrained_rate_factor(backbone: nn.Module) -> float:
    """Return the fraction of the learning rate that the parameters of the pretrained `backbone` get."""
    # Batch norm tolerates far larger steps than the layer norm of a transformer.
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())
    return 0.1 if has_batch_norm and not has_layer_norm(backbone) else 0.005


def _create_state(parameter: Tensor, recipe: Recipe) -> dict[str, Tensor]:
    """Return the initial state of `parameter`, in its memory layout, which a fused update requires."""
    if recipe.optimizer == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)} if recipe.momentum else {}
    step = torch.zeros((), device=parameter.device)
    return {"step": step, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}


class Optimizer:
    """The optimizer that `recipe` specifies for `model`. `states` has its tensors by parameter name."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self._recipe, self._parameters = recipe, dict(model.named_parameters())
        self.states = {name: _create_state(parameter, recipe) for name, parameter in self._parameters.items()}
        self._rate_factors = dict.fromkeys(self._parameters, 1.0)
        if model.config.pretrained_input_size:
            backbone = model.encoder[0]
            names = [name for name, _ in backbone.named_parameters("encoder.0")]
            self._rate_factors |= dict.fromkeys(names, _get_pretrained_rate_factor(backbone))
        # A CUDA graph captures a Python number as a constant, but reads a tensor on each replay.
        self._learning_rates = {
            factor: torch.zeros((), device=model.device) for factor in set(self._rate_factors.values())
        }

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the `learning_rate` of the parameters that are not pretrained, and scale the others' to it."""
        for factor, tensor in self._learning_rates.items():
            tensor.fill_(factor * learning_rate)

    @torch.no_grad()
    def apply_gradients(self) -> None:
        """Update the parameters that have a gradient, and then free the gradients."""
        for factor, learning_rate in self._learning_rates.items():
            gradients = {
                name: parameter.grad
                for name, parameter in self._parameters.items()
                if parameter.grad is not None and self._rate_factors[name] == factor
            }
            self._update_parameters(gradients, learning_rate)
        for parameter in self._parameters.values():
            parameter.grad = None

    def _update_parameters(self, gradients: dict[str, Tensor], learning_rate: Tensor) -> None:
        def list_states(key: str) -> list:
            return [self.states[name].get(key) for name in gradients]

        momentum = self._recipe.momentum
        parameters: list[Tensor] = [self._parameters[name] for name in gradients]
        options: dict = {"lr": learning_rate, "weight_decay": self._recipe.weight_decay, "maximize": False}
        if self._recipe.optimizer == "sgd":
            options |= {"momentum": momentum, "dampening": 0.0, "nesterov": momentum > 0}
            sgd(parameters, list(gradients.values()), list_states("momentum_buffer"), fused=True, **options)
        else:
            options |= {"beta1": momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            moments = list_states("exp_avg"), list_states("exp_avg_sq")
            adamw(
                parameters, list(gradients.values()), *moments, [], list_states("step"), fused=True, **options
            )
