"""Parquet files, including the class names in Hugging Face metadata."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from openset_oracle.featurestore.formats.arrow_types import list_schema_columns
from openset_oracle.featurestore.formats.base import Container, ReadOptions, translate_read_errors
from openset_oracle.featurestore.formats.tables import BATCH_ROW_COUNT, TableContainer, read_class_names


def open_file(path: Path, options: ReadOptions) -> Container:
    """Open the Parquet file at `path`. No field of `options` applies."""
    with translate_read_errors(pa.ArrowException), pq.ParquetFile(path) as file:
        schema, row_count = file.schema_arrow, file.metadata.num_rows

    def read_batches(positions: list[int]) -> Iterator[pa.RecordBatch]:
        names = [schema.names[position] for position in positions]
        with pq.ParquetFile(
            path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        ) as file:
            for batch in file.iter_batches(BATCH_ROW_COUNT, columns=names):
                yield batch.select(names)

    return TableContainer(
        list_schema_columns(schema), row_count, read_batches, extra_arrays=read_class_names(schema)
    )
