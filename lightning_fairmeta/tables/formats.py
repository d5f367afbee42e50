"""The formats whose cells have types of their own. A library reads each in one call."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import ExpectedColumns
from lightning_fairmeta.tables.streams import detect_encoding, read_blocks


def in_parts(blocks: Iterable[pa.Table], rows: int | None) -> Iterator[pa.Table]:
    """Join one or more blocks, and cut them into parts of so many rows, or with None into one."""
    held = []
    count = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while rows and count > rows:
            held = [pa.concat_tables(held)]
            yield held[0][:rows]
            held = [held[0][rows:]]
            count -= rows
    yield pa.concat_tables(held)


def with_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Make an index with a name a column like any other, as it would be in a text file."""
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    return table.reset_index(named) if named else table


def _rounded(table: pd.DataFrame) -> list[Any]:
    """Name the columns that may hold long codes, rounded because pandas makes floats beside a missing value."""
    return [name for name, column in table.select_dtypes("float64").items() if column.abs().max() >= 2**53]


def from_arrow(table: Any) -> pd.DataFrame:
    """Convert a table of pyarrow, polars or any other library that gives Arrow's stream of columns."""
    columns = pa.table(table)
    # The categories of polars have unsigned codes, which older pyarrow cannot convert.
    signed = [
        field.with_type(pa.dictionary(pa.int32(), field.type.value_type))
        if pa.types.is_dictionary(field.type) and pa.types.is_unsigned_integer(field.type.index_type)
        else field
        for field in columns.schema
    ]
    columns = columns.cast(pa.schema(signed, columns.schema.metadata))
    frame = with_index_as_columns(columns.to_pandas())
    for name in _rounded(frame):
        if name in columns.column_names and pa.types.is_integer(columns[name].type):
            frame[name] = columns[name].cast(pa.string()).to_pandas().array
    return frame


def from_records(records: Sequence[Mapping[Any, Any]]) -> pd.DataFrame:
    """Convert rows that each map columns to values."""
    as_written = pd.DataFrame(list(map(dict, records)), dtype=object)
    table = as_written.infer_objects()
    for name in _rounded(table):
        table[name] = as_written[name]
    return table


def with_text_for_bytes(table: pd.DataFrame, encoding: str | None, wanted: ExpectedColumns) -> pd.DataFrame:
    """Decode the columns of bytes, as which Impala, older Spark and SAS store text. Unused ones may be no text."""
    for name, dtype in table.dtypes.items():
        if dtype.kind not in "OS" or isinstance(dtype, pd.StringDtype) or not _holds_bytes(table[name]):
            continue
        try:
            texts = table[name].astype(object).str.decode(encoding or "utf-8")
        except UnicodeError as error:
            if wanted.is_used(normalise(name)):
                raise InputError(
                    f"Column {name!r} holds bytes that are no text in {encoding or 'utf-8'}. "
                    "Name their encoding=, or train with the column in drop=."
                ) from error
        else:
            table = table.copy(deep=False)
            table[name] = texts
    return table


def _holds_bytes(column: pd.Series) -> bool:
    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    return pd.api.types.infer_dtype(values) == "bytes"


def _by_number(file: str) -> list[str]:
    """Return a sorting key that puts part 2 before part 10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", file)]


def read_parquet(path: Path, rows: int | None) -> Iterator[pd.DataFrame]:
    """Read a file, or a folder of parts whose subfolders may be named for a column's value, as in ``site=007``."""
    from pyarrow import dataset

    if (path / "_delta_log").exists():
        raise InputError(f"{path.name} is a Delta table, whose folder also holds deleted rows. Export it as Parquet.")
    found = {part.path: part for part in dataset.dataset(path, format="parquet").get_fragments()}
    if not found:
        raise InputError(f"The folder {path.name} holds no Parquet file.")
    unpacked = sum(group.total_byte_size for part in found.values() for group in part.row_groups)
    limits.check_expansion(path.name, sum(Path(file).stat().st_size for file in found), unpacked)
    schema = pa.unify_schemas([part.physical_schema for part in found.values()], promote_options="permissive")
    # Left to itself, pyarrow would read the values in the folders' names as numbers.
    folders = (folder for file in found for folder in Path(file).relative_to(path).parts[:-1])
    keys = dict.fromkeys(folder.partition("=")[0] for folder in folders if "=" in folder)
    hive = dataset.partitioning(pa.schema((key, pa.string()) for key in keys if key not in schema.names), flavor="hive")
    schema = pa.unify_schemas([schema, hive.schema])
    parts = dataset.dataset(
        sorted(found, key=_by_number), schema, "parquet", partitioning=hive, partition_base_dir=str(path)
    )
    batches = parts.to_batches(batch_readahead=1, fragment_readahead=1)
    blocks = (pa.Table.from_batches([batch], schema) for batch in batches)
    return map(from_arrow, in_parts(chain([schema.empty_table()], blocks), rows))


def read_feather(path: Path) -> pd.DataFrame:
    """Read Arrow's file format."""
    from pyarrow import feather

    return from_arrow(feather.read_table(path))


def read_stata(path: Path) -> pd.DataFrame:
    """Read a Stata file. A value with a label becomes that label, and is then judged like a text file's cell."""
    table = pd.read_stata(path)
    return table.astype(dict.fromkeys(table.select_dtypes("category"), object))


def read_json(path: Path, encoding: str | None) -> pd.DataFrame:
    """Read one record to a line, or one list of records. No text is taken for a number or a date here."""
    text = "".join(read_blocks(path, encoding or detect_encoding(path))).strip()
    # As a frame, pandas would guess at dates and round long codes.
    records = pd.read_json(
        io.StringIO(text), typ="series", lines=not text.startswith("["), dtype=False, precise_float=True
    ).tolist()
    if not records or not all(isinstance(record, dict) for record in records):
        raise InputError(f"{path.name} is empty, or holds something other than records with named values.")
    return from_records(records)
