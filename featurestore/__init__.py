"""The store: its HDF5 format, and other people's dumps read as the same thing."""

from openset_oracle.featurestore.errors import InputError
from openset_oracle.featurestore.exporting import export
from openset_oracle.featurestore.importing.batches import StoreWriter
from openset_oracle.featurestore.importing.run import import_features
from openset_oracle.featurestore.reading import Source, open_store
from openset_oracle.featurestore.store import Head, Split, Store
from openset_oracle.featurestore.summary import inspect
from openset_oracle.featurestore.writing import write_store

__all__ = [
    "Head",
    "InputError",
    "Source",
    "Split",
    "Store",
    "StoreWriter",
    "export",
    "import_features",
    "inspect",
    "open_store",
    "write_store",
]
