"""Take a linear head from a model, and apply it."""

import numpy as np
import torch
from torch import nn

from openset_oracle.featurestore.schema import Head


def convert_to_head(layer: nn.Module | None) -> Head | None:
    """Return the weight and bias of `layer` as float32 arrays, or None if it is not an `nn.Linear`."""
    if not isinstance(layer, nn.Linear):
        return None
    bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
    return Head(*(tensor.detach().float().cpu().numpy() for tensor in (layer.weight, bias)))


def compute_logits(head: Head, latents: np.ndarray) -> np.ndarray:
    """Apply `head` to each row of `latents`."""
    return latents @ head.weight.T + head.bias
