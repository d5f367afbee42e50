"""From a file's bytes, compressed or not, to blocks of text."""

import bz2
import gzip
import io
import lzma
from collections.abc import Generator
from pathlib import Path, PurePosixPath
from typing import IO, Any
from zipfile import ZipFile

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.tables import limits

DETECTED_BYTES = 2**24
"""The encoding is detected from so much of a file."""
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Only those in which spreadsheets save. A few accents would pass for Thai or Big5 too often.
_CODE_PAGES = [f"cp{number}" for number in range(1250, 1258)] + ["cp932", "cp949", "gb18030"]
BLOCK = 2**23
"""The characters in a block. Smaller ones take less memory, but slow down all work on a whole table's columns."""


def _open_zip(path: Path) -> IO[bytes]:
    with ZipFile(path) as archive:
        files = [name for name in archive.namelist() if name[-1] != "/" and PurePosixPath(name).name[0] != "."]
        if len(files) != 1:
            raise InputError(f"{path.name} holds {quoted(files) or 'no file'}. Unpack it, and give the one table.")
        return archive.open(files[0])


OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def _open(path: Path) -> IO[bytes]:
    opener = OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")


def detect_encoding(path: Path) -> str:
    """Return the encoding that chardet finds, or UTF-8 where it finds nothing beyond ASCII.

    Unicode is recognised for certain. A code page is a guess, which a table's few accented names often mislead.
    """
    import chardet

    with _open(path) as file:
        found = chardet.detect(
            file.read(DETECTED_BYTES + 1),
            max_bytes=DETECTED_BYTES,
            include_encodings=_UNICODE + _CODE_PAGES,
            compat_names=False,
        )["encoding"]
    return "utf-8" if found is None or found == "ascii" else found


def _check_expansion(path: Path) -> None:
    """Refuse a compressed file that expands too far, before any of it is kept."""
    size = path.stat().st_size
    with _open(path) as file:
        while file.read(BLOCK):
            limits.check_expansion(path.name, size, file.tell())


def _finish_line(block: str, file: IO[str], name: str) -> str:
    """Extend a block to the end of its last line."""
    room = limits.LINE - (len(block) - 1 - block.rfind("\n"))
    rest = file.readline(room + 1)
    if len(rest) > room:
        raise InputError(
            f"A line of {name} is longer than the limit of {limits.LINE:,} characters. "
            "Check that it is a table with one row to a line."
        )
    return block + rest


def read_blocks(path: Path, encoding: str, small: bool = False) -> Generator[str, None, None]:
    """Yield a file's text in blocks of whole lines, with line feeds, and without the blank lines at its end."""
    if path.suffix.lower() in OPENERS:
        _check_expansion(path)
    blank_lines = 0
    try:
        with io.TextIOWrapper(_open(path), encoding=encoding) as file:
            while block := file.read(BLOCK // 2 if small else BLOCK):
                # Exports that were joined have a byte-order mark each.
                lines = _finish_line(block, file, path.name).replace("\ufeff", "")
                length = len(lines.rstrip(" \n"))
                if length:
                    end = lines.find("\n", length) + 1 or len(lines)
                    yield "\n" * blank_lines + lines[:end]
                    blank_lines = lines.count("\n", end)
                else:
                    blank_lines += lines.count("\n")
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not in {encoding} throughout, or is no text file. Name its encoding=, or save it as CSV "
            "in UTF-8. Parquet, Feather, Stata and xlsx need their usual endings."
        ) from error
