"""Data sets, encoders, objectives and the loop. `train` and `extract` write a store."""

from openset_oracle.training.extraction import extract
from openset_oracle.training.new_images import encode_images
from openset_oracle.training.run import train
from openset_oracle.training.weights import load_model

__all__ = ["encode_images", "extract", "load_model", "train"]
