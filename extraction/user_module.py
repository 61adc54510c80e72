"""Build a store from a user's module and DataLoaders."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from openset_oracle.common.errors import InputError
from openset_oracle.common.text import format_list
from openset_oracle.extraction.classifiers import describe_model_classifier
from openset_oracle.extraction.module_encoder import ModuleEncoder
from openset_oracle.extraction.module_scores import ScoredEncoder
from openset_oracle.extraction.options import EncodingOptions
from openset_oracle.extraction.user_loaders import (
    Loader,
    check_loader,
    count_batches,
    find_class_names,
    unpack_batch,
)
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.classes import ClassSelection
from openset_oracle.featurestore.importing.pipeline import import_features
from openset_oracle.featurestore.linear_head import add_fitted_head
from openset_oracle.featurestore.schema import SPLITS, Store
from openset_oracle.featurestore.score_settings import SCORES_KEY
from openset_oracle.featurestore.text_vectors import is_text
from openset_oracle.training.encoding import Encoder, SpooledBuffer, encode_batches
from openset_oracle.training.layer_outputs import LayeredEncoder, resolve_layers


def extract_module(
    model: nn.Module,
    loaders: Loader | Mapping[str, Loader],
    unknown_loaders: Mapping[str, Loader],
    known: ClassSelection | None,
    layer: str | None,
    seed: int,
    options: EncodingOptions,
) -> Store:
    """Return the store of a user's module.

    Args:
        model: The module, on `options.device`.
        loaders: A loader for each split, or one loader whose rows are assigned to splits.
        unknown_loaders: A loader for each further unknown class, by name.
        known: The known classes, or None to infer them.
        layer: As for `ModuleEncoder`.
        seed: The seed of the split assignment.
        options: How the inputs are encoded.
    """
    reporter = options.reporter
    source_loaders = _get_source_loaders(loaders)
    for name, loader in [*source_loaders.items(), *unknown_loaders.items()]:
        check_loader(name, loader)
    class_names = {name: find_class_names(loader) for name, loader in source_loaders.items()}

    encoder = ModuleEncoder(model, layer, options.device, options.precision)
    layer_names = resolve_layers(model, options.layers)
    layered_encoder: Encoder[Tensor] = LayeredEncoder(encoder, model, layer_names)
    if options.scores:
        if layer is not None:
            raise InputError("scores= requires the module's own classifier, which layer= excludes. Omit one.")
        layered_encoder = scored_encoder = ScoredEncoder(layered_encoder, model, options)
        scored_encoder.fit(source_loaders)
    sources = {
        name: _encode_loader(layered_encoder, name, loader, options)
        for name, loader in source_loaders.items()
    }
    unknown_sources = {
        name: _encode_loader(layered_encoder, name, loader, options)
        for name, loader in unknown_loaders.items()
    }
    for source in unknown_sources.values():
        source.pop("labels", None)
    all_sources = [*sources.values(), *unknown_sources.values()]
    logits_by_source = [source.pop("logits", None) for source in all_sources]
    reporter.emit(encoder.describe_latents())
    if all(_has_named_labels(sources[name], names) for name, names in class_names.items()):
        for name, names in class_names.items():
            sources[name]["classes"] = np.array(names)

    arguments: dict[str, Any] = {**sources, "unknown": unknown_sources or None, "known": known, "seed": seed}
    if layer_names:
        arguments |= {"latents": "latents", "layers": layer_names}
    store = import_features(**arguments, head="none", note=reporter.note)
    model_name = type(model).__name__
    provenance = {
        "model": model_name,
        "seed": seed,
        **({SCORES_KEY: options.scores} if options.scores else {}),
    }
    if logit_count := encoder.logit_count:
        known_count = len(np.asarray(store.known))
        class_count = len(store.classes) - len(unknown_sources)
        if logit_count == class_count > known_count:
            raise InputError(
                f"the model has a logit for each of the {class_count} classes, so none of them is unknown "
                "to it. If its last layer is not a classifier, pass layer='output'."
            )
        has_labels = any("labels" in source for source in sources.values())
        if logit_count == known_count or not has_labels:
            reporter.emit(describe_model_classifier(encoder.head))
            if encoder.head:
                return replace(import_features(**arguments, head=tuple(encoder.head)), provenance=provenance)
            for source, logits in zip(all_sources, logits_by_source, strict=True):
                source["logits"] = logits
            return replace(import_features(**arguments), provenance=provenance)
    if options.scores:
        raise InputError(
            f"scores= requires a logit for each known class, and the module has {logit_count} for "
            f"{len(np.asarray(store.known))}. Pass its classes as known=."
        )
    return add_fitted_head(replace(store, provenance=provenance | {"pretrained": model_name}), reporter)


def _get_source_loaders(loaders: Loader | Mapping[str, Loader]) -> dict[str, Loader]:
    """Return each loader by the keyword of `import_features` that takes its rows."""
    if not isinstance(loaders, Mapping):
        return {"source": loaders}
    if invalid_names := set(loaders) - set(SPLITS):
        raise InputError(
            f"the keys of images must be train, val or test; got {format_list(invalid_names)}. "
            "Pass other loaders as unknown=."
        )
    return dict(loaders)


def _has_named_labels(source: Mapping[str, Any], class_names: list[str] | None) -> bool:
    """Return whether `source` has labels, all of which index `class_names`."""
    if not class_names or "labels" not in source or is_text(source["labels"].dtype):
        return False
    return bool(source["labels"].max() < len(class_names))


def _encode_loader(
    encoder: Encoder[Tensor], name: str, loader: Loader, options: EncodingOptions
) -> dict[str, Any]:
    """Return the latents of `loader`, and its labels if it yields any."""
    label_batches: list[np.ndarray] = []

    def iter_inputs() -> Iterator[Tensor]:
        for batch in loader:
            inputs, *labels = unpack_batch(name, batch)
            yield inputs
            if labels:
                label_batches.append(Array.from_values(labels[0], f"the {name} labels").read_vector())

    advance = options.reporter.create_counter(f"encoding {name}", count_batches(loader))
    source: dict[str, Any] = encode_batches(
        encoder,
        iter_inputs(),
        lambda array_name: SpooledBuffer(f"{name} {array_name}", options.scratch_directory),
        lambda _row_count: advance(1),
    )
    if not source:
        raise InputError(f"the {name} loader yields no rows.")
    if label_batches:
        source["labels"] = np.concatenate(label_batches)
    return source
