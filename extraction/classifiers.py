"""Express a model's classifier as a linear head, and check that head against the model's own logits."""

from typing import Any

import torch
from torch import Tensor, nn

from openset_oracle.common.diagnostics import Diagnostic
from openset_oracle.featurestore.schema import Head
from openset_oracle.training.heads import compute_logits, convert_to_head

# The error of a head's logits, relative to their norm, that rounding explains in 32 and in 16 bits.
_FLOAT32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 3e-2


def is_timm_classifier(model: nn.Module) -> bool:
    """Return whether `model` is one of timm's own classes, with a classifier."""
    return type(model).__module__.startswith("timm.models.") and bool(getattr(model, "num_classes", 0))


def run_timm_classifier(model: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input of the classifier of the timm `model`, and its logits, for `inputs`."""
    features = model.forward_features(inputs)
    return model.forward_head(features, pre_logits=True), model.forward_head(features)


def find_head(classifier: Any, latents: Tensor, logits: Tensor, is_half_precision: bool) -> Head | None:
    """Return the linear head of `classifier`, or None if it does not map `latents` to `logits`.

    Args:
        classifier: A module, or a tuple of modules whose outputs are averaged.
        latents: A float32 batch of its inputs.
        logits: The model's logits for that batch. They may be a multiple of the classifier's output.
        is_half_precision: Whether the model computed them in 16 bits.
    """
    head = _linearize_classifier(classifier, latents)
    if head is None or head.weight.shape != (logits.shape[1], latents.shape[1]):
        return None
    actual = torch.from_numpy(compute_logits(head, latents.cpu().numpy()))
    expected = logits.detach().float().cpu()
    max_error = (_HALF_PRECISION_TOLERANCE if is_half_precision else _FLOAT32_TOLERANCE) * expected.norm()
    for scale in (1.0, float(expected.norm() / actual.norm())):  # The second is an inverse temperature.
        if (scale * actual - expected).norm() <= max_error:
            return Head(scale * head.weight, scale * head.bias)
    return None


def describe_model_classifier(head: Head | None) -> Diagnostic:
    """Return the diagnostic of a store with the model's own `head`, or with its logits if that is None."""
    if head:
        return Diagnostic("head-from-model", "Using the model's own head for the known classes.")
    return Diagnostic(
        "logits-from-model",
        "Storing the model's own logits, and no head: they are not a linear function of the latents.",
    )


def _linearize_classifier(classifier: Any, latents: Tensor) -> Head | None:
    """Return the affine map that agrees with `classifier` at the origin and at each unit vector."""
    if isinstance(classifier, nn.Linear):
        return convert_to_head(classifier)
    modules = classifier if isinstance(classifier, tuple) else (classifier,)
    parameter = next(modules[0].parameters(), None)
    if parameter is None:
        return None
    width = latents.shape[1]
    points = torch.cat([torch.zeros(1, width), torch.eye(width)]).to(parameter)
    if any(isinstance(layer, nn.Conv2d) for layer in modules[0].modules()):
        points = points[:, :, None, None]
    try:
        values = torch.stack([module(points).flatten(1).float() for module in modules]).mean(dim=0).cpu()
    except (RuntimeError, ValueError):  # Its input is not the latents.
        return None
    return Head((values[1:] - values[0]).T.contiguous().numpy(), values[0].numpy())
