from openset_oracle.common.errors import InputError as InputError
from openset_oracle.featurestore.exporter import export as export
from openset_oracle.featurestore.importing.pipeline import import_features as import_features
from openset_oracle.featurestore.importing.store_writer import StoreWriter as StoreWriter
from openset_oracle.featurestore.inspection import inspect as inspect
from openset_oracle.featurestore.reader import Source as Source, open_store as open_store
from openset_oracle.featurestore.schema import Head as Head, Split as Split, Store as Store
from openset_oracle.featurestore.writer import write_store as write_store
