"""CSV and its kin.

pyarrow splits the lines that a program wrote. It cannot name a faulty line and accepts stray quotes, so a block with
anything irregular in it goes to Python's csv module instead.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.processes import GLOBAL_SETTINGS
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, Notation, Table
from lightning_fairmeta.tables.formats import in_parts
from lightning_fairmeta.tables.grid import HEAD, Grid, Header, Record, empty_file, find_header
from lightning_fairmeta.tables.streams import Lines, open_lines

_SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
# Threads share a block in so many pieces. More would slow down all later work on the columns.
_SHARES = 2
_QUOTING = 'Put quotes round the whole cell, and write a quote inside it as "".'


@contextmanager
def _long_cells() -> Iterator[None]:
    with GLOBAL_SETTINGS:
        before = csv.field_size_limit(limits.LINE)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def _reader(lines: Iterable[str], separator: str, strict: bool) -> "csv._reader":  # type: ignore[name-defined]
    padding = re.compile(f'" +(?=[{re.escape(separator)}\r\n]|$)')
    trimmed = (padding.sub('"', line) if '" ' in line and separator != " " else line for line in lines)
    return csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=strict)


def _head(lines: list[str], separator: str) -> list[Record]:
    reader = _reader(lines, separator, strict=False)
    with _long_cells():
        return list(zip(iter(lambda: reader.line_num + 1, None), reader, strict=False))


def _layout(head: list[str], dialect: Dialect, wanted: Collection[str]) -> tuple[str, Header | None]:
    """Choose the separator that shows the most of the wanted names, and then the most even lines."""
    declared = _DECLARED.fullmatch(head[0]) if head else None
    candidates = []
    for separator in dialect.separator or (declared[1] if declared else _SEPARATORS):
        records = _head(head, separator)[bool(declared) :]
        header, widths = find_header(records, wanted, dialect.header_row), Counter(len(cells) for _, cells in records)
        width = len(header.cells) if header else 0
        candidates.append(((header.matches if header else 0, widths[width] * (width > 1), width), separator, header))
    _, separator, header = max(candidates, key=lambda candidate: candidate[0])
    # R numbers the rows, and writes no header for those numbers.
    if header and (first := _head(head[header.line - 1 :], separator)[1:6]):
        numbered = (cells[:1] == [str(row)] and cells[-1] for row, (_, cells) in enumerate(first, 1))
        if all(numbered) and {len(cells) for _, cells in first} == {len(header.cells) + 1}:
            header = header._replace(cells=["", *header.cells])
    return separator, header


class _Splitter:
    """Splits the lines under a header into columns of text.

    Attributes:
        read: The number of lines so far.

    Args:
        confirmed: The user named the separator, and so may mean a quoted cell that looks like several rows.
    """

    def __init__(self, lines: Lines, separator: str, grid: Grid, confirmed: bool) -> None:
        self._confirmed = confirmed
        self.lines, self.separator, self.grid, self.read = lines, separator, grid, grid.header.line - 1
        self.schema = pa.schema((str(place), pa.large_string()) for place in range(len(grid.header.cells)))
        self._doubtful: list[int] = []

    def blocks(self, small: bool) -> Iterator[pa.Table]:
        self.lines.rewind()
        self._records(list(itertools.islice(self.lines, self.read, self.read + 1)))
        yield self.schema.empty_table()
        for block in self.lines.blocks(small):
            if (cells := self._regular(block)) is not None:
                self.read += len(cells)
                self.grid.keep_row()
            else:
                lines = [line.lstrip("\ufeff") for line in io.StringIO(block, newline="")]
                rows = list(self.grid.rows(self._records(lines)))
                cells = pa.table(list(zip(*rows, strict=True)) or [()] * len(self.schema), self.schema)
            yield cells
        if self._doubtful:
            warn(
                f"Line {quoted(self._doubtful, 5)} of {self.lines.name} has a quoted cell that runs over lines which "
                f"look like rows. If they are, they are lost. {_QUOTING}"
            )

    def _regular(self, text: str) -> pa.Table | None:
        """Split a block in which each line is one whole row. None for any other."""
        if "\ufeff" in text:
            return None
        block, ends = text.encode(), f"{re.escape(self.separator)}\r\n"
        cell = f'(?:"(?:[^"\r\n]|"")*"| *(?:[^" {ends}][^{ends}]*)?)'
        if b'"' in block and not pc.match_substring_regex(block, f"^{cell}(?:[{ends}]{cell})*$").as_py():
            return None
        try:
            cells = arrow_csv.read_csv(
                pa.py_buffer(block),
                arrow_csv.ReadOptions(column_names=self.schema.names, block_size=len(block) // _SHARES + 2**16),
                arrow_csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(column_types=self.schema, check_utf8=False),
            )
        except ValueError:
            return None
        blank_or_header = pa.scalar(True)
        for column, name in zip(cells.itercolumns(), self.grid.names, strict=True):
            alike = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(["", name]))
            if not pc.any(blank_or_header := pc.and_(blank_or_header, alike)).as_py():
                return cells
        return None

    def _records(self, lines: list[str]) -> list[Record]:
        """Split some lines, and those further ones over which their last cell runs."""
        records, before = [], self.read
        reader = _reader(itertools.chain(lines, self.lines), self.separator, strict=True)
        try:
            with _long_cells():
                while reader.line_num < len(lines):
                    records.append((self.read + 1, cells := next(reader)))
                    if before + reader.line_num > self.read + 1:
                        self._check_one_row(cells)
                    self.read = before + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"Line {self.read + 1:,} of {self.lines.name} has a quote that is not closed where its cell ends. "
                + _QUOTING
            ) from error
        return records

    def _check_one_row(self, cells: list[str]) -> None:
        """Catch two stray quotes, which make one cell of the rows between them."""
        lines = filter(None, re.split("[\r\n]", self.separator.join(cells)))
        widths, width = [line.count(self.separator) + 1 for line in lines], len(self.schema)
        if len(widths) > 1 and set(widths) == {width} and not self._confirmed:
            raise InputError(
                f"Line {self.read + 1:,} of {self.lines.name} opens a quote that makes one cell of {len(widths):,} "
                f"rows. {_QUOTING} If they are one cell, confirm that with separator={self.separator!r}."
            )
        # Short rows leave fewer separators in the cell than whole ones would.
        if 2 * sum(cell.count(self.separator) for cell in cells) >= (len(widths) - 1) * (width - 1) > 0:
            self._doubtful.append(self.read + 1)


def read_text(path: Path, dialect: Dialect, wanted: Collection[str], rows: int | None) -> Iterator[Table]:
    """Give the table under a text file's header. Its cells stay text, so that ``007`` is not 7."""
    with open_lines(path, dialect.encoding) as lines:
        separator, header = _layout(list(itertools.islice(lines, HEAD + (dialect.header_row or 0))), dialect, wanted)
        if header is None:
            raise empty_file(path.name, dialect)
        grid = Grid(path.name, header, Notation(encoding=lines.encoding, separator=separator), dialect)
        blocks = _Splitter(lines, separator, grid, bool(dialect.separator)).blocks(small=rows is not None)
        yield from grid.tables(map(pa.Table.to_pandas, in_parts(blocks, rows)))
