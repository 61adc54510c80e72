"""Classify Arrow types, and convert values of any scalar type to text."""

import pyarrow as pa
import pyarrow.compute as pc

from openset_oracle.common.errors import InputError
from openset_oracle.featurestore.formats.columns import NUMERIC_KINDS, Column, ColumnKind

# A binary value up to this size, such as a SHA-512 digest, may be an id.
_MAX_BINARY_ID_BYTES = 64
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def _classify_arrow_type(data_type: pa.DataType) -> ColumnKind | None:
    if isinstance(data_type, pa.BaseExtensionType):
        return _classify_arrow_type(data_type.storage_type)
    if pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        return "float"
    if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
        return "integer"
    if isinstance(data_type, _LIST_TYPES):
        return "list" if _classify_arrow_type(data_type.value_type) in NUMERIC_KINDS else None
    return None if pa.types.is_nested(data_type) else "text"


def list_schema_columns(schema: pa.Schema) -> list[Column]:
    """Return the columns of `schema`, except images and other nested values that are not numeric lists."""
    return [
        Column(field.name.strip(), kind, position)
        for position, field in enumerate(schema)
        if (kind := _classify_arrow_type(field.type))
    ]


def get_storage(column_name: str, values: pa.Array) -> pa.Array:
    """Return `values`, of the column `column_name`, without their extension type if they have one."""
    if isinstance(values.type, pa.FixedShapeTensorType) and sum(size != 1 for size in values.type.shape) > 1:
        raise InputError(
            f"{column_name} has a tensor of shape {tuple(values.type.shape)} in each row. Pool or flatten it "
            "to a vector."
        )
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _is_binary_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is one of the types whose values are bytes."""
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or (
        pa.types.is_fixed_size_binary(data_type)
    )


def convert_to_strings(column_name: str, values: pa.Array) -> list[str]:
    """Return the stripped text of `values`, of the column `column_name`. A null is the empty string."""
    if values.type == pa.uuid():
        return [str(value or "") for value in values.to_pylist()]
    values = get_storage(column_name, values)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if _is_binary_type(values.type):
        return [_decode_bytes(column_name, value or b"") for value in values.to_pylist()]
    try:
        values = (values.cast(pa.int8()) if pa.types.is_boolean(values.type) else values).cast(pa.string())
    except pa.ArrowException as error:
        raise InputError(f"{column_name} has type {values.type}. Save it as integers or strings.") from error
    return [string or "" for string in pc.utf8_trim_whitespace(values).to_pylist()]


def _decode_bytes(column_name: str, value: bytes) -> str:
    """Return `value` as text if it is UTF-8, as older Parquet writers store strings, or else in hex."""
    try:
        text = value.decode()
        if text.isprintable():
            return text.strip()
    except UnicodeDecodeError:
        pass
    if len(value) > _MAX_BINARY_ID_BYTES:
        raise InputError(f"{column_name} contains binary data. Save it as numbers, lists of numbers or text.")
    return value.hex()
