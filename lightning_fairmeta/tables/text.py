"""CSV and its kin, in any of the usual encodings and compressions."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any
from zipfile import ZipFile

import chardet

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.grid import HEAD, Grid, Header, Record, find_header

# One Windows code page cannot be told from another by a table's few names, so the others need encoding=.
_WINDOWS = "cp1252"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WINDOWS)
_SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_BLOCK = 2**16


def _open_zip(path: Path) -> IO[bytes]:
    with ZipFile(path) as archive:
        files = [name for name in archive.namelist() if name[-1] != "/" and PurePosixPath(name).name[0] != "."]
        if len(files) != 1:
            raise InputError(f"{path.name} holds {quoted(files) or 'no file'}. Unpack it, and give the one table.")
        return archive.open(files[0])


_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def _open(path: Path) -> IO[bytes]:
    return _OPENERS[path.suffix.lower()](path) if path.suffix.lower() in _OPENERS else path.open("rb")


def _encoding(path: Path) -> str:
    """Tell the encoding from the first block that is more than ASCII, wherever in the file that is."""
    with _open(path) as file:
        blocks = iter(lambda: file.read(_BLOCK) + file.readline(_BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if encoding is None:
        raise InputError(
            f"{path.name} is no text file. Give CSV, Parquet or xlsx under its usual ending, or name its encoding=."
        )
    if encoding == _WINDOWS:
        words = dict.fromkeys(re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", sample.decode(encoding, "replace")))
        warn(
            f"{path.name} is not in UTF-8. Read as Windows-1252, it holds {quoted(list(words)[:3])}. "
            f"Give encoding={_WINDOWS!r} to confirm that, or another such as 'cp1250'."
        )
    return encoding


def _records(lines: Iterable[str], separator: str, before: int = 0, name: str | None = None) -> Iterator[Record]:
    """Split lines into cells. Given the file's name, refuse a stray quote, which would swallow the rows after it."""
    padding = re.compile(f'" +(?=[{re.escape(separator)}\r\n]|$)')
    trimmed = (padding.sub('"', line) if '" ' in line and separator != " " else line for line in lines)
    reader, line = csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=bool(name)), before + 1
    try:
        for cells in reader:
            yield line, cells
            line = before + reader.line_num + 1
    except csv.Error as error:
        if name:
            raise InputError(
                f"Line {line:,} of {name} has a quote that is not closed where its cell ends ({error}). "
                'Put quotes round the whole cell, and write a quote inside it as "".'
            ) from error


def _layout(head: list[str], dialect: Dialect, wanted: Collection[str]) -> tuple[str, Header | None]:
    """Choose the separator that shows the most of the wanted names, and then the most even lines."""
    declared = _DECLARED.fullmatch(head[0]) if head else None
    candidates = []
    for separator in dialect.separator or (declared[1] if declared else _SEPARATORS):
        records = list(_records(head, separator))[bool(declared) :]
        header, widths = find_header(records, wanted, dialect.header_row), Counter(len(cells) for _, cells in records)
        width = len(header.cells) if header else 0
        candidates.append(((header.matches if header else 0, widths[width] * (width > 1), width), separator, header))
    _, separator, header = max(candidates, key=lambda candidate: candidate[0])
    return separator, header


@contextmanager
def open_text(path: Path, dialect: Dialect, wanted: Collection[str]) -> Iterator[Grid | None]:
    """Open a text file at its header; None where it has none."""
    encoding = dialect.encoding or _encoding(path)
    try:
        with io.TextIOWrapper(_open(path), encoding=encoding, newline="") as file:
            head = [line.lstrip("\ufeff") for line in itertools.islice(file, HEAD + (dialect.header_row or 0))]
            separator, header = _layout(head, dialect, wanted)
            if header is None:
                yield None
                return
            records = _records(itertools.chain(head[header.line - 1 :], file), separator, header.line - 1, path.name)
            next(records)
            first = list(itertools.islice(records, 5))
            # R numbers the rows, and writes no header for those numbers.
            if first and all(
                cells[:1] == [str(row)] and len(cells) == len(header.cells) + 1 and cells[-1]
                for row, (_, cells) in enumerate(first, 1)
            ):
                header = header._replace(cells=["", *header.cells])
            yield Grid(
                path.name, header, itertools.chain(first, records), {"encoding": encoding, "separator": separator}
            )
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not in {encoding} throughout. Name its encoding=, or save it as UTF-8."
        ) from error
