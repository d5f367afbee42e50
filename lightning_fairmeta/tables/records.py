"""Where the records of a CSV text begin and end, and their cells as pyarrow parses them.

pyarrow wants records of one width, and lets a stray quote swallow the lines after it. So the quotes are checked, and
uneven records are padded, before it sees them.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

# Two threads share a block. More pieces would slow down all later work on the columns.
_PIECES = 2
_SPARE_BYTES = 2**16
_STAND_IN = "\x1f"


class Record(NamedTuple):
    """One row's text, which runs over several lines where a quoted cell does.

    Attributes:
        line: The number of its first line, from 1.
        text: Its text without the empty cells at its end.
        filled: The number of cells in ``text``.
        width: The number of cells as it was written.
        end: The place in its block at which the next record begins.
        stray_quote: A quote is not closed where its cell ends. ``text`` is then one line, without quotes.
    """

    line: int
    text: str
    filled: int
    width: int
    end: int
    stray_quote: bool


class Syntax:
    """CSV with one separator. A quote opens only at the start of a cell, and may have spaces round it."""

    def __init__(self, separator: str) -> None:
        self.separator = separator
        mark = re.escape(separator)
        in_quotes = '"(?:[^"]++|"")*+"'
        cell_start = f"(?<![^{mark}\n])"
        after_quotes = "" if separator == " " else " *"
        cell_end = f"{after_quotes}(?![^{mark}\n])"
        cell = f'(?: *{in_quotes}{cell_end}|(?! *")[^{mark}\n]*+)'
        self._record = re.compile(f'([^"\n]*+|{cell}(?:{mark}{cell})*+)(?:\n|\\Z)')
        self._padding = re.compile(f"{cell_start}(?: *({in_quotes}){cell_end}| +)")
        self._quoted = re.compile(f'"(?<![^{mark}\n]")(?:[^"]++|"")*+"')
        plain_cell = f'(?:"(?:[^"\n]|"")*"| *(?:[^" {mark}\n][^{mark}\n]*)?)'
        self._plain_block = f"^{plain_cell}(?:[{mark}\n]{plain_cell})*$"

    def has_plain_quotes(self, block: bytes) -> bool:
        """Say whether each quoted cell of a block lies within one line, and has nothing outside its quotes."""
        return b'"' not in block or pc.match_substring_regex(block, self._plain_block).as_py()

    def records(self, block: str, line: int = 1) -> Iterator[Record]:
        """Yield the records of a block whose first line has that number."""
        start = 0
        while start < len(block):
            match = self._record.match(block, start)
            if match:
                written = match[1]
                start = match.end()
            else:
                end = block.find("\n", start) + 1 or len(block)
                written = block[start:end].rstrip("\n").replace('"', "")
                start = end
            if " " in written:
                written = self._padding.sub(r"\1", written)
            unquoted = self._quoted.sub("", written) if '"' in written else written
            width = unquoted.count(self.separator) + 1
            text = written.rstrip(self.separator)
            yield Record(line, text, width - (len(written) - len(text)), width, start, stray_quote=not match)
            line += written.count("\n") + 1

    def without_short_quotes(self, text: str) -> str:
        """Return a record's text without those of its quoted cells that lie within one line."""
        return self._quoted.sub(lambda cell: cell[0] if "\n" in cell[0] else "", text)

    def padded(self, record: Record, width: int) -> str:
        """Return a record's text with empty cells up to a width."""
        return record.text + self.separator * (width - record.filled)

    def parse(self, block: bytes, width: int, multiline: bool = False) -> pa.Table:
        """Parse records of one width into columns of text. Raises ArrowInvalid if one has another width."""
        if not self.separator.isascii():
            # pyarrow splits only at a single byte.
            replaced = block.replace(self.separator.encode(), _STAND_IN.encode())
            table = Syntax(_STAND_IN).parse(replaced, width, multiline)
            cells = [pc.replace_substring(column, _STAND_IN, self.separator) for column in table.itercolumns()]
            return pa.table(cells, table.schema)
        schema = text_schema(width)
        piece = len(block) // (1 if multiline else _PIECES) + _SPARE_BYTES
        return csv.read_csv(
            pa.py_buffer(block),
            csv.ReadOptions(column_names=schema.names, block_size=piece),
            csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False, newlines_in_values=multiline),
            csv.ConvertOptions(column_types=schema, check_utf8=False),
        )

    def parse_padded(self, records: Iterable[Record], width: int) -> pa.Table:
        """Parse records of at most some width, filling the shorter ones with empty cells."""
        block = "".join(self.padded(record, width) + "\n" for record in records)
        return self.parse(block.encode(), width, multiline=True) if block else text_schema(width).empty_table()


def text_schema(width: int) -> pa.Schema:
    """Return the schema of so many columns of text, in the type that pandas takes without a copy."""
    return pa.schema((str(place), pa.large_string()) for place in range(width))
