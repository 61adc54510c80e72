"""CSV and TSV files. Arrow parses the text once, and the record batches are spooled to disk.

The file is split into chunks that are parsed in parallel. Arrow's streaming reader parses on one thread, and
its parallel reader loads the entire table into memory.
"""

import gzip
import io
import re
from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from openset_oracle.common.errors import InputError
from openset_oracle.common.parallel import map_prefetched
from openset_oracle.common.text import format_count
from openset_oracle.featurestore.formats import split_file_name
from openset_oracle.featurestore.formats.base import Container, ReadOptions
from openset_oracle.featurestore.formats.columns import (
    NUMBER_PATTERN,
    Column,
    ColumnKind,
    find_numbered_series,
)
from openset_oracle.featurestore.formats.tables import TableContainer
from openset_oracle.featurestore.formats.text_layout.cells import PLACEHOLDER_PATTERN, classify_column
from openset_oracle.featurestore.formats.text_layout.delimiters import delimit_path_list
from openset_oracle.featurestore.formats.text_layout.inference import TextLayout, infer_layout
from openset_oracle.featurestore.spool import Spool
from openset_oracle.kernels.runtime.threads import get_available_thread_count

_SAMPLE_BYTES = 1 << 18
_MIN_SAMPLE_LINES = 20
_LATE_SAMPLE_CELLS = 1000
_CHUNK_BYTES = 1 << 23
_MAX_LINE_BYTES = 1 << 26
_MAX_QUOTED_LINES = 10_000
_MAX_THREADS = 6
# A larger group of similar numeric columns cannot be labels or ids.
_MAX_DEFERRED_COLUMNS = 16
_ENCODING_MESSAGE = "it is not UTF-8 text. Save it as CSV UTF-8."


def open_file(path: Path, options: ReadOptions) -> Container:
    """Parse the text table at `path`, which may be gzipped, into `options.scratch_directory`."""
    lines, suffix = _read_sample_lines(path), split_file_name(path)[1]
    if has_literal_quotes := options.has_texts and _has_literal_quotes(path):
        lines = [_escape_quotes(line.encode()).decode() for line in lines]
    layout = infer_layout(lines, suffix, options)._replace(has_literal_quotes=has_literal_quotes)
    arrow_types = _choose_arrow_types(layout)
    parse_chunk = partial(_parse_chunk, layout, arrow_types)
    thread_count = min(get_available_thread_count(), _MAX_THREADS)
    spool, row_count = Spool(options.scratch_directory), 0
    late_kinds: dict[Column, ColumnKind] = {}
    for batch in map_prefetched(parse_chunk, enumerate(_iter_chunks(path, _CHUNK_BYTES)), thread_count):
        spool.append(memoryview(batch.serialize()))
        row_count += len(batch)
        schema = batch.schema
        for column in layout.unclassified_columns:
            if column not in late_kinds and (kind := _classify_late_cells(batch[str(column.position)])):
                late_kinds[column] = kind
    late_lists = {str(column.position): column for column, kind in late_kinds.items() if kind == "list"}

    def read_batches(positions: list[int]) -> Iterator[pa.RecordBatch]:
        field_names = [str(position) for position in positions]
        if len(positions) == 1 and arrow_types[field_names[0]] != pa.string():
            # A single column holds labels, ids or scores, whose text float32 does not preserve.
            parse_text = partial(_parse_chunk, layout, arrow_types | {field_names[0]: pa.string()})
            for indexed_chunk in enumerate(_iter_chunks(path, _CHUNK_BYTES)):
                yield parse_text(indexed_chunk).select(field_names)
            return
        for record in spool:
            batch = pa.ipc.read_record_batch(pa.py_buffer(record), schema).select(field_names)
            if column := late_lists.get(field_names[0]):
                batch = batch.set_column(0, field_names[0], _parse_list_cells(column, batch[0]))
            yield batch

    number_formats = dict.fromkeys(map(int, arrow_types), layout.number_format)
    return TableContainer(_resolve_columns(layout, late_kinds), row_count, read_batches, number_formats)


def _classify_late_cells(cells: pa.Array) -> ColumnKind | None:
    """Classify a column by its first `cells` that are not placeholders, or return None if there are none."""
    cells = pc.utf8_trim_whitespace(cells)
    values = cells.filter(pc.invert(pc.match_substring_regex(cells, f"^{PLACEHOLDER_PATTERN}$")))
    return classify_column(values[:_LATE_SAMPLE_CELLS].to_pylist())


def _resolve_columns(layout: TextLayout, late_kinds: dict[Column, ColumnKind]) -> list[Column]:
    """Return the columns, with `late_kinds` for those whose first value comes after the sample.

    A column with no value at all is omitted, unless it would leave a gap in a series such as f0, f1, f2.
    """
    columns, unclassified_columns = [], set(layout.unclassified_columns)
    for column in layout.columns:
        if column not in unclassified_columns or column in late_kinds:
            columns.append(column._replace(kind=late_kinds.get(column, column.kind)))
        elif column.name[-1].isdecimal() and not column.name.isdecimal():
            columns.append(column._replace(kind="integer"))
    return columns


def _iter_chunks(path: Path, min_bytes: int) -> Iterator[bytes]:
    """Yield chunks of complete rows: each ends at a line ending that is outside quotes."""
    open_stream = gzip.open if path.suffix.lower() == ".gz" else open
    with open_stream(path, "rb") as stream:
        while data := stream.read(min_bytes):
            parts = [data]
            quote_count = data.count(b'"') if b'"' in data else 0  # The search is faster than the count.
            for line in iter(partial(stream.readline, _MAX_LINE_BYTES), b""):
                parts.append(line)
                quote_count += line.count(b'"')
                if len(line) == _MAX_LINE_BYTES:
                    raise InputError(
                        f"a line exceeds {_MAX_LINE_BYTES >> 20} MB, so the file is not a table."
                    )
                # A literal quote inside a cell has no closing quote, so the search needs a limit.
                if quote_count % 2 == 0 or len(parts) > _MAX_QUOTED_LINES:
                    break
            yield b"".join(parts)


def _read_sample_lines(path: Path) -> list[str]:
    sample = b""
    for chunk in _iter_chunks(path, _SAMPLE_BYTES):
        sample += chunk
        if len(sample.splitlines()) >= _MIN_SAMPLE_LINES:
            break
    try:
        return list(io.StringIO(sample.decode("utf-8-sig"), newline=""))
    except UnicodeDecodeError as error:
        raise InputError(_ENCODING_MESSAGE) from error


def _choose_arrow_types(layout: TextLayout) -> dict[str, pa.DataType]:
    """Return the type to parse each column as, keyed by its position.

    The conversion of a column that may hold labels or ids is deferred, which avoids a second parse.
    """
    columns = layout.columns
    if layout.has_thousands_separators:
        return {str(column.position): pa.string() for column in columns}
    all_series = find_numbered_series(columns)
    float_columns = {column for series in all_series for column in series if column.kind == "float"}
    groups = [[column for column in series if column.kind == "integer"] for series in all_series]
    other_columns = [column for column in columns if column not in float_columns]
    groups.append([column for column in other_columns if column.kind == "float" and column.is_feature])
    for group in groups:
        if len(group) > _MAX_DEFERRED_COLUMNS:
            float_columns.update(group)
    return {
        str(column.position): pa.float32() if column in float_columns else pa.string() for column in columns
    }


def _parse_chunk(
    layout: TextLayout, arrow_types: dict[str, pa.DataType], indexed_chunk: tuple[int, bytes]
) -> pa.RecordBatch:
    """Parse a chunk into a batch whose field names are the column positions."""
    chunk_index, chunk = indexed_chunk
    if layout.is_path_list:
        chunk = delimit_path_list(chunk)
    if layout.has_literal_quotes:
        chunk = _escape_quotes(chunk)
    invalid_rows: list[csv.InvalidRow] = []

    def handle_invalid_row(row: csv.InvalidRow) -> str:
        if row.text.strip(f' \t"{layout.delimiter}'):
            invalid_rows.append(row)
        return "error" if invalid_rows else "skip"

    try:
        table = csv.read_csv(
            pa.BufferReader(chunk),
            csv.ReadOptions(
                use_threads=False,
                block_size=len(chunk) + 1,
                skip_rows=layout.skipped_line_count if chunk_index == 0 else 0,
                column_names=[str(position) for position in range(layout.cell_count)],
            ),
            csv.ParseOptions(
                delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=handle_invalid_row
            ),
            csv.ConvertOptions(
                column_types=arrow_types,
                include_columns=list(arrow_types),
                decimal_point=layout.number_format.decimal_point,
                null_values=[""],
            ),
        )
    except pa.ArrowInvalid as error:
        raise InputError(_describe_parse_error(error, layout, invalid_rows)) from error
    # `combine_chunks` copies even a single chunk.
    arrays = [
        values.chunk(0) if values.num_chunks == 1 else values.combine_chunks() for values in table.columns
    ]
    batch = _drop_blank_rows(pa.record_batch(arrays, table.schema))
    for index, column in enumerate(layout.columns):
        if column.kind == "list":
            batch = batch.set_column(index, str(column.position), _parse_list_cells(column, batch[index]))
        elif column.kind == "text":
            _check_quotes(layout, column, batch[index], chunk)
    return batch


def _describe_parse_error(error: Exception, layout: TextLayout, invalid_rows: list[csv.InvalidRow]) -> str:
    if invalid_rows:
        row = invalid_rows[0]
        return (
            f"the row that starts '{row.text[:40]}' has {format_count(row.actual_columns, 'cell')}, "
            f"and the other rows have {layout.cell_count}. Fix or remove it."
        )
    # Arrow reports the column and the value of a conversion error only in its message.
    if match := re.search(r"column #(\d+): .*invalid value '(.*)'", str(error), re.DOTALL):
        name = next(column.name for column in layout.columns if column.position == int(match[1]))
        decimal_point = layout.number_format.decimal_point
        return f"column {name} has '{match[2][:40]}', not a number such as -1{decimal_point}5."
    return _ENCODING_MESSAGE if "UTF8" in str(error) else f"it cannot be parsed as a table ({error})."


def _compute_nonempty_mask(values: pa.Array) -> pa.Array:
    if values.type == pa.string():
        return pc.utf8_length(pc.utf8_trim_whitespace(values)).cast(pa.bool_())
    return values.is_valid()


def _drop_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    if not _compute_nonempty_mask(batch[0]).false_count:
        return batch
    return batch.filter(reduce(pc.or_, map(_compute_nonempty_mask, batch.columns)))


def _check_quotes(layout: TextLayout, column: Column, cells: pa.Array, chunk: bytes) -> None:
    """Reject a cell of `chunk` that contains the following rows because its opening quote is not closed."""
    for cell in cells.filter(pc.match_substring(cells, "\n")).to_pylist():
        if cell.count(layout.delimiter) >= layout.cell_count - 1:
            # Free text has both line breaks and delimiters.
            if layout.has_texts and _has_valid_quoting(chunk, layout.delimiter):
                return
            raise InputError(
                f"in column {column.name}, the quote before '{cell[:20]}' is not closed in its row. "
                "Remove it, or save the table with quoted cells."
            )


def _has_valid_quoting(chunk: bytes, delimiter: str) -> bool:
    """Return whether every quoted cell of `chunk` is closed directly before a `delimiter` or a line end."""
    separator = re.escape(delimiter).encode()
    # A quote opens a cell only at its start. The alternative matches one that is not closed properly.
    pattern = rb'(?<![^%b\r\n])"(?:(?:[^"]++|"")*+" *+(?![^%b\r\n])|())' % (separator, separator)
    return all(match[1] is None for match in re.finditer(pattern, chunk))


def _has_literal_quotes(path: Path) -> bool:
    """Return whether each line is a tab-separated row, and some line has a quote that delimits no cell.

    Text corpora are commonly written without quoting. Two quotes would merge the rows between them.
    """
    tab_counts, has_unpaired_quote = set(), False
    for chunk in _iter_chunks(path, _CHUNK_BYTES):
        for line in filter(bytes.strip, chunk.splitlines()):
            tab_counts.add(line.count(b"\t"))
            if len(tab_counts) > 1 or 0 in tab_counts:
                return False
            has_unpaired_quote |= b'"' in line and not _has_valid_quoting(line, "\t")
    return has_unpaired_quote


def _escape_quotes(chunk: bytes) -> bytes:
    """Quote each tab-separated cell of `chunk` that starts with a literal quote."""
    return re.sub(rb'(?<![^\t\r\n])"[^\t\r\n]*', lambda cell: b'"%b"' % cell[0].replace(b'"', b'""'), chunk)


def _parse_list_cells(column: Column, cells: pa.Array) -> pa.Array:
    """Parse cells such as "[0.1, 0.2]", "[0.1 0.2]" or "tensor([0.1, 0.2])" into lists of float32."""
    if pc.match_substring(cells, "...").true_count:
        raise InputError(
            f"column {column.name} has '...' in its vectors: values were lost when it was saved. "
            "Save it again as Parquet, or with .tolist() in each cell."
        )
    # Remove "tensor([", "], device=..." and "np.float32".
    cells = pc.replace_substring_regex(cells, r"^\s*\w*\(\[|\],\s*[a-z_]+=.*|np\.\w+", "")
    for separator in ",()":
        cells = pc.replace_substring(cells, separator, " ")
    token_lists = pc.ascii_split_whitespace(pc.ascii_trim(cells, "[]{} \r\n\t"))
    try:
        return token_lists.cast(pa.list_(pa.float32()))
    except pa.ArrowInvalid as error:
        tokens = token_lists.flatten().to_pylist()
        invalid_token = next(token for token in tokens if not re.fullmatch(NUMBER_PATTERN, token))
        raise InputError(
            f"column {column.name} has '{invalid_token[:40]}' in a vector, not a number."
        ) from error
