"""CSV and its kin: the separator, the header, and the rows under it."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, ExpectedColumns, Notation, Table
from lightning_fairmeta.tables.formats import in_parts
from lightning_fairmeta.tables.grid import HEAD, Grid, Header, Line, empty_file, find_header
from lightning_fairmeta.tables.records import Record, Syntax, text_schema
from lightning_fairmeta.tables.streams import detect_encoding, read_blocks

_SEPARATORS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=([^"\n])"?[^\S\n]*(?=\n|\Z)', re.IGNORECASE)
_QUOTING = 'Put quotes round the whole cell, and write a quote inside it as "".'


def read_text(path: Path, dialect: Dialect, wanted: ExpectedColumns, rows: int | None) -> Iterator[Table]:
    """Yield the table under a text file's header. Its cells stay text, so that ``007`` is not 7."""
    encoding = dialect.encoding or detect_encoding(path)
    head_lines = HEAD + (dialect.header_row or 0)
    with closing(read_blocks(path, encoding, small=rows is not None)) as blocks:
        lines = [""]
        for block in blocks:
            lines = ("\n".join(lines) + block).split("\n", head_lines)
            if len(lines) > head_lines:
                break
        syntax, header = _find_layout("\n".join(lines[:head_lines]), dialect, wanted.names)
        if header is None:
            raise empty_file(path.name, dialect)
        notation = Notation(encoding=encoding, separator=syntax.separator)
        double_spaced = not any(lines[header.line : head_lines : 2])
        grid = Grid(path.name, header, notation, dialect, wanted.keeps_empty_rows, double_spaced)
        body = _Body(syntax, grid, confirmed=dialect.separator is not None)
        first_block = "\n".join(lines[body.line - 1 :])
        tables = body.tables(itertools.chain([first_block], blocks))
        yield from grid.tables(map(pa.Table.to_pandas, in_parts(tables, rows)))


def _find_layout(head: str, dialect: Dialect, wanted: Collection[str]) -> tuple[Syntax, Header | None]:
    """Choose the separator that shows the most of the wanted names, and then the most lines as wide as its header."""
    separators = [separator for separator in _SEPARATORS if separator in head] or [","]
    declaration = _DECLARATION.match(head)
    if declaration:
        separators = [declaration[1]]
        head = head[declaration.end() :]
    candidates = []
    widest = 0
    for syntax in map(Syntax, dialect.separator or separators):
        records = list(syntax.records(head))
        widest = max([widest, *(record.filled for record in records)])
        # A row may also have a cell for its number.
        lines = _as_lines([record for record in records if record.filled <= limits.COLUMNS + 1], syntax)
        header = find_header(lines, wanted, dialect.header_row)
        if header:
            width = len(header.cells)
            alike = Counter(record.width for record in records)[width] if width > 1 else 0
            candidates.append(((header.matches, alike, width), syntax, _with_row_numbers(header, lines)))
    _, syntax, header = max(candidates, key=lambda candidate: candidate[0], default=(None, syntax, None))
    if header is None or not header.matches:
        limits.check_columns(widest)
    return syntax, header


def _as_lines(records: Sequence[Record], syntax: Syntax) -> list[Line]:
    """Parse a few records of any widths."""
    table = syntax.parse_padded(records, max((record.filled for record in records), default=1))
    return [
        Line(record.line, [*cells[: record.filled], *[""] * (record.width - record.filled)])
        for record, cells in zip(records, _as_rows(table), strict=True)
    ]


def _as_rows(table: pa.Table) -> Iterator[tuple[str, ...]]:
    return zip(*(column.to_numpy() for column in table.itercolumns()), strict=True)


def _with_row_numbers(header: Header, lines: Sequence[Line]) -> Header:
    """Add an unnamed first column where R has numbered the rows, since it writes no header for those numbers."""
    rows = [cells for number, cells in lines if number > header.line][:5]
    numbered = all(
        len(cells) == len(header.cells) + 1 and cells[0] == str(number) and cells[-1]
        for number, cells in enumerate(rows, 1)
    )
    return header._replace(cells=["", *header.cells]) if rows and numbered else header


class _Body:
    """The lines under a header. None is lost, joined to another or shifted.

    Attributes:
        line: The number of the next line to parse.

    Args:
        confirmed: The user named the separator, and so may mean short lines, or a cell that looks somewhat like rows.
    """

    def __init__(self, syntax: Syntax, grid: Grid, confirmed: bool) -> None:
        self._syntax = syntax
        self._grid = grid
        self._confirmed = confirmed
        self._width = len(grid.names)
        self._open_record = ""
        self._short_lines: list[int] = []
        header = syntax.separator.join(grid.header.cells)
        self._check_not_joined(grid.header.line, header)
        self.line = grid.header.line + header.count("\n") + 1

    def tables(self, blocks: Iterable[str]) -> Iterator[pa.Table]:
        """Yield the rows of each block of lines."""
        yield text_schema(self._width).empty_table()
        for block in filter(None, blocks):
            table, lines = self._parse(self._open_record + block)
            yield self._without_non_rows(table, lines)
            if len(self._open_record) > limits.LINE:
                break
        name = self._grid.name
        if self._open_record:
            raise InputError(
                f"Line {self.line:,} of {name} has a quote that is not closed where its cell ends. {_QUOTING}"
            )
        self._check_short_lines()

    def _check_short_lines(self) -> None:
        """Refuse lines that may have lost a cell. A program that omits their last, empty cells does so repeatedly."""
        is_habit = len(self._short_lines) > 1
        if not self._short_lines or (is_habit and self._confirmed):
            return
        confirm = f" If only empty cells at their ends are omitted, say so with separator={self._syntax.separator!r}."
        raise InputError(
            f"Line {quoted(self._short_lines, 5)} of {self._grid.name} has fewer cells than the header's "
            f"{self._width}, so it may be cut off or shifted. Complete or remove it.{confirm if is_habit else ''}"
        )

    def _parse(self, block: str) -> tuple[pa.Table, Sequence[int]]:
        """Return a block's cells, and the line of each row. A record whose quote is open waits for the next block."""
        encoded = block.encode()
        if self._syntax.has_plain_quotes(encoded):
            with suppress(pa.ArrowInvalid):
                table = self._syntax.parse(encoded, self._width)
                self.line += len(table)
                return table, range(self.line - len(table), self.line)

        records = list(itertools.takewhile(lambda one: not one.stray_quote, self._syntax.records(block, self.line)))
        for record in records:
            if "\n" in record.text:
                self._check_not_joined(record.line, self._syntax.padded(record, record.width))
            if record.width != self._width:
                self._check_width(record, has_line_break=block[record.end - 1] == "\n")
        end = records[-1].end if records else 0
        self.line += block.count("\n", 0, end)
        self._open_record = block[end:]
        return self._syntax.parse_padded(records, self._width), [record.line for record in records]

    def _check_width(self, record: Record, has_line_break: bool) -> None:
        """Refuse a record with too many cells, or one that the file's end cuts off. Note any other short one."""
        if record.filled > self._width:
            surplus = record.text.rsplit(self._syntax.separator, record.filled - self._width)[1:]
            raise self._grid.too_wide(record.line, surplus)
        if record.width >= self._grid.named_width or not record.text.strip():
            return
        if not has_line_break and not self._short_lines:
            raise InputError(
                f"{self._grid.name} is cut off: its last line, {record.line:,}, has {record.width} of the header's "
                f"{self._width} cells. Export it again, or remove that line."
            )
        self._short_lines.append(record.line)

    def _check_not_joined(self, line: int, text: str) -> None:
        """Refuse two stray quotes, which make one cell of the rows between them."""
        lines = self._syntax.without_short_quotes(text).split("\n")
        separators = [part.count(self._syntax.separator) for part in lines if part]
        in_a_row = self._width - 1
        whole_rows = len(separators) > 1 and separators.count(in_a_row) > len(separators) / 2
        short_rows = len(separators) > 2 and min(separators) >= in_a_row / 2 > 0
        if not whole_rows and not short_rows:
            return
        cause = f"Line {line:,} of {self._grid.name} opens a quote that makes one cell of {len(separators):,} rows."
        if whole_rows and len(separators) > 2 and in_a_row:
            raise InputError(f"{cause} {_QUOTING}")
        if not self._confirmed:
            raise InputError(
                f"{cause} {_QUOTING} If they are one cell, confirm that with separator={self._syntax.separator!r}."
            )

    def _without_non_rows(self, table: pa.Table, lines: Sequence[int]) -> pa.Table:
        """Drop the lines that are no rows. The grid sees only those that are empty or may repeat the header."""
        suspects = _blank_or_header(table, self._grid.names)
        keep = np.ones(len(table), dtype=bool)
        if len(suspects):
            for row, cells in zip(suspects.tolist(), _as_rows(table.take(suspects)), strict=True):
                keep[row] = self._grid.is_row(lines[row], cells)
        return table if keep.all() else table.filter(keep)


def _blank_or_header(table: pa.Table, names: Sequence[str]) -> np.ndarray:
    """Return the places of the rows in which every cell is blank or its column's name."""
    # How its first cell begins rules out nearly every row, at a third of the cost of trimming that cell.
    first = table.column(0)
    may_be_blank = pc.or_(pc.less(first, "!"), pc.utf8_is_space(first))
    places = np.flatnonzero(pc.or_(may_be_blank, pc.starts_with(first, names[0])).to_numpy())
    for column, name in zip(table.itercolumns(), names, strict=True):
        if not len(places):
            break
        cells = pc.utf8_trim_whitespace(column.take(places))
        places = places[pc.or_(pc.equal(cells, ""), pc.equal(cells, name)).to_numpy()]
    return places
