"""The content of a store, independent of its source. docs/store-format.md specifies the file format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np

from openset_oracle.common.errors import InputError, prefix_errors
from openset_oracle.common.text import format_list
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.text_vectors import to_text

FORMAT = "openset-oracle-store"
FORMAT_VERSION = 1
DETECTOR_FORMAT = "openset-oracle-detector"
LAYER_PREFIX = "layers/"
ALL_LAYERS = "all"
TEXTS_ARRAY = "texts"
SPLITS = ("train", "val", "test")
# The array in which `--scores` keeps each detector that runs the network.
NETWORK_SCORE_ARRAYS = {"odin": "odin_score", "gram": "gram_score", "mc-dropout": "mc_dropout_score"}
# The optional arrays with one error or score per row, which a detector reads as they are.
ERROR_ARRAY_NAMES = ("reconstruction_error", "rotation_error", *NETWORK_SCORE_ARRAYS.values())
# The arrays that detectors read.
ROW_ARRAY_NAMES = ("latents", "logits", *ERROR_ARRAY_NAMES)
# The number of dimensions of a split's arrays. An additional layer is checked when it is selected.
_DIMENSION_COUNTS = {"latents": 2, "logits": 2, "reconstructions": 4} | dict.fromkeys(ERROR_ARRAY_NAMES, 1)

# "all", or names, as a list or separated by commas.
type LayerSelection = str | Sequence[str]


class Head(NamedTuple):
    """The linear head: logits are `latents @ weight.T + bias`."""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class Split:
    """The rows of one split.

    Args:
        labels: Each row's index into the store's classes.
        arrays: "latents", and optionally "logits", "reconstructions", "texts", "layers/NAME" and those of
            `ERROR_ARRAY_NAMES`.
        ids: Each row's identifier.
        groups: Each row's group, such as a patient. The rows of a group are not independent.
    """

    labels: np.ndarray
    arrays: Mapping[str, Array]
    ids: np.ndarray | None = None
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, mask: np.ndarray) -> "Split":
        """Return the rows where the boolean `mask` is true."""
        return Split(
            labels=self.labels[mask],
            arrays={name: array.select_rows(mask) for name, array in self.arrays.items()},
            ids=None if self.ids is None else self.ids[mask],
            groups=None if self.groups is None else self.groups[mask],
        )


@dataclass(frozen=True, eq=False)
class Store:
    """A store or a plain dump. A field that the file does not record is None.

    The large arrays stay in the file until `read` is called.

    Args:
        name: The path, or another name for messages.
        classes: The names of all classes, known and unknown.
        splits: The rows, keyed by "train", "val" or "test".
        known: The known classes, as ascending indexes into `classes`.
        head: The linear head of the latents.
        layer_heads: The heads of the additional layers, by layer name.
        logit_classes: Each logit column's index into `classes`.
        one_vs_rest: Whether the logits are inputs of a sigmoid, rather than of a softmax.
        trained_classes: The classes that the encoder was trained on, as indexes into `classes`.
        trained_ids: The ids of the rows that the encoder was trained on.
        latent_columns: The name of each column of the latents, if they came from a table.
        provenance: JSON-serializable metadata on how the store was created.
        format_version: The format version of the file, or None if it is not a store file.
        check_seal: Verifies the seal of the file, and returns whether it has one.
    """

    name: str
    classes: tuple[str, ...]
    splits: Mapping[str, Split]
    known: np.ndarray | None = None
    head: Head | None = None
    layer_heads: Mapping[str, Head] = field(default_factory=dict)
    logit_classes: np.ndarray | None = None
    one_vs_rest: bool = False
    trained_classes: np.ndarray | None = None
    trained_ids: np.ndarray | None = None
    provenance: Mapping[str, Any] = field(default_factory=dict)
    format_version: int | None = None
    check_seal: Callable[[], bool] = field(default=lambda: False, repr=False)
    latent_columns: np.ndarray | None = None

    def __post_init__(self) -> None:
        if not self.splits:
            raise InputError("there are no rows in any split.")
        for split_name, split in self.splits.items():
            self._check_split(split_name, split)
        for field_name in ("known", "logit_classes", "trained_classes"):
            self._check_class_indexes(field_name, getattr(self, field_name))
        self._check_widths()
        self._check_disjoint_groups()

    @property
    def width(self) -> int:
        """The number of columns of the latents."""
        return self._list_widths("latents")[0]

    @property
    def logit_count(self) -> int:
        """The number of logit columns, stored or computed by the head. It is 0 if there are neither."""
        return len(self.head.weight) if self.head else next(iter(self._list_widths("logits")), 0)

    @property
    def fingerprint(self) -> str | None:
        """The hash of the images and labels that the rows were computed from."""
        return self.provenance.get("fingerprint")

    @property
    def has_generated_ids(self) -> bool:
        """Whether the ids are row numbers that an import assigned, and so are not the user's."""
        if "generated_ids" in self.provenance:
            return bool(self.provenance["generated_ids"])
        # Release 0.1.0 recorded only the origin of the user's ids.
        sources = self.provenance.get("sources")
        has_ids = any(split.ids is not None for split in self.splits.values())
        return has_ids and sources is not None and "; ids from " not in str(sources)

    @property
    def layers(self) -> list[str]:
        """The names of the additional layers that every split has, in the order that they were written."""
        first_split, *other_splits = self.splits.values()
        return [
            name.removeprefix(LAYER_PREFIX)
            for name in first_split.arrays
            if name.startswith(LAYER_PREFIX) and all(name in split.arrays for split in other_splits)
        ]

    def select_layer(self, layer: str) -> Self:
        """Return the same rows with the additional `layer` as their latents, and with its head, if any."""
        if layer not in self.layers:
            hint = f"Available layers: {format_list(self.layers)}." if self.layers else "It has only latents."
            raise InputError(f"{self.name}: there is no layer '{layer}'. {hint}")
        head = self.layer_heads.get(layer)
        splits = {
            split_name: replace(split, arrays={"latents": split.arrays[LAYER_PREFIX + layer]})
            for split_name, split in self.splits.items()
        }
        logit_classes = self.logit_classes if head else None
        with prefix_errors(self.name):
            return replace(
                self,
                splits=splits,
                head=head,
                layer_heads={},
                logit_classes=logit_classes,
                latent_columns=None,
            )

    def remove_network_scores(self) -> Self:
        """Return the store without the arrays of `NETWORK_SCORE_ARRAYS`."""
        score_names = NETWORK_SCORE_ARRAYS.values()
        splits = {}
        for split_name, split in self.splits.items():
            arrays = {name: array for name, array in split.arrays.items() if name not in score_names}
            splits[split_name] = replace(split, arrays=arrays)
        return replace(self, splits=splits)

    def has_array(self, split: str, name: str) -> bool:
        """Return whether `split` exists and has the array `name`."""
        return split in self.splits and name in self.splits[split].arrays

    def read(self, split: str, name: str = "latents") -> np.ndarray:
        """Read the array `name` of `split` as float32, checking it for corruption, NaN and infinity."""
        with prefix_errors(self.name):
            if not self.has_array(split, name):
                raise InputError(f"there are no {name} for the {split} rows.")
            return self.splits[split].arrays[name].read_float32()

    def read_test_texts(self) -> np.ndarray | None:
        """Read the beginning of each test row's text, or return None if the store has no texts."""
        if not self.has_array("test", TEXTS_ARRAY):
            return None
        with prefix_errors(self.name):
            return self.splits["test"].arrays[TEXTS_ARRAY].read_vector()

    def verify(self) -> None:
        """Check every array that has not been read against its checksum, except for the additional layers."""
        with prefix_errors(self.name):
            for split in self.splits.values():
                for name, array in split.arrays.items():
                    if not name.startswith(LAYER_PREFIX):
                        array.verify()

    def class_names(self, indexes: np.ndarray) -> list[str]:
        """Return the names of the classes at `indexes`."""
        return [self.classes[index] for index in indexes]

    def collect_arrays(self) -> dict[str, Array]:
        """Return every array except the provenance, keyed by its path in the file, in the file's order."""
        loaded_values = {
            "classes": np.array(self.classes),
            "known": self.known,
            "logit_classes": self.logit_classes,
            "trained/classes": self.trained_classes,
            "trained/ids": self.trained_ids,
            "latent_columns": self.latent_columns,
        }
        heads = {"head": self.head} | {f"layer_heads/{name}": head for name, head in self.layer_heads.items()}
        for group_path, head in heads.items():
            if head:
                loaded_values |= {f"{group_path}/weight": head.weight, f"{group_path}/bias": head.bias}
        arrays: dict[str, Array] = {}
        for split_name, split in self.splits.items():
            loaded_values[f"{split_name}/labels"] = split.labels
            loaded_values[f"{split_name}/ids"] = split.ids
            loaded_values[f"{split_name}/groups"] = split.groups
            arrays |= {f"{split_name}/{name}": array for name, array in split.arrays.items()}
        for path, values in loaded_values.items():
            if values is not None:
                arrays[path] = Array.from_values(values, path)
        return arrays

    def _list_widths(self, name: str) -> list[int]:
        return [split.arrays[name].shape[1] for split in self.splits.values() if name in split.arrays]

    def _check_class_indexes(self, name: str, indexes: np.ndarray | None) -> None:
        if indexes is None or len(indexes) == 0:
            return
        if indexes.dtype.kind not in "iu" or indexes.min() < 0 or indexes.max() >= len(self.classes):
            raise InputError(f"{name} must be class indexes from 0 to {len(self.classes) - 1}.")

    def _check_split(self, split_name: str, split: Split) -> None:
        if "latents" not in split.arrays:
            raise InputError(f"the {split_name} rows have no latents.")
        self._check_class_indexes(f"the {split_name} labels", split.labels)
        shapes = {name: array.shape for name, array in split.arrays.items()}
        for name, shape in shapes.items():
            if "/" in name.removeprefix(LAYER_PREFIX):
                raise InputError(
                    f"the layer name '{name.removeprefix(LAYER_PREFIX)}' has a slash. Use a dot instead."
                )
            dimension_count = _DIMENSION_COUNTS.get(name, len(shape))
            if len(shape) != dimension_count or 0 in shape[1:]:
                expected = "(rows, columns)" if dimension_count == 2 else f"{dimension_count}-dimensional"
                raise InputError(f"the {split_name} {name} have shape {shape}. They must be {expected}.")
        for name, vector in (("ids", split.ids), ("groups", split.groups)):
            if vector is not None:
                shapes[name] = vector.shape
        for name, shape in shapes.items():
            if shape[0] != len(split):
                hint = "Transpose them." if len(split) in shape[1:] else "The row counts must be equal."
                raise InputError(
                    f"there are {len(split):,} {split_name} labels, but the {name} have shape {shape}. {hint}"
                )

    def _check_disjoint_groups(self) -> None:
        groups_by_split = {
            split_name: to_text(np.unique(split.groups))
            for split_name, split in self.splits.items()
            if split.groups is not None
        }
        for first_split, second_split in combinations(groups_by_split, 2):
            common_groups = np.intersect1d(groups_by_split[first_split], groups_by_split[second_split])
            if len(common_groups):
                raise InputError(
                    f"a leak: the {first_split} and {second_split} rows share groups "
                    f"({format_list(common_groups, 4)}). Keep each group in one split. "
                    "oracle import --split none generates such splits."
                )

    def _check_widths(self) -> None:
        for name in ("latents", "logits"):
            widths = self._list_widths(name)
            if len(set(widths)) > 1:
                raise InputError(f"the {name} are {widths} wide in the splits. The widths must be equal.")
        if self.latent_columns is not None and len(self.latent_columns) != self.width:
            raise InputError(f"latent_columns has {len(self.latent_columns)} names for {self.width} columns.")
        if self.head:
            weight, bias = self.head
            logit_count = next(iter(self._list_widths("logits")), len(bias))
            if not logit_count or weight.shape != (logit_count, self.width) or bias.shape != (logit_count,):
                raise InputError(
                    f"the head's weight has shape {weight.shape} and its bias {bias.shape}. "
                    f"They must be (classes, {self.width}) and (classes,), with one class per logit column."
                )
        if self.logit_classes is not None and len(self.logit_classes) != self.logit_count:
            raise InputError(
                f"logit_classes has {len(self.logit_classes)} entries. It must have one for each of the "
                f"{self.logit_count} logit columns."
            )
