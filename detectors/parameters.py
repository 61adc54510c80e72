"""Type annotations for the parameters of detectors and oracles. `common.parameters` enforces them."""

from typing import Annotated, Literal

from openset_oracle.common.parameters import Range

Count = Annotated[int, Range(1, 1_000_000)]
Percentile = Annotated[float, Range(0, 100)]
PositiveFloat = Annotated[float, Range(1e-12, 1e12)]
NonnegativeFloat = Annotated[float, Range(0, 1e12)]
ReferenceSplit = Literal["train", "val"]
