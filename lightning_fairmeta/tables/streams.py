"""From a file's bytes, compressed or not, to its lines of text."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any
from zipfile import ZipFile

import chardet

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.tables import limits

# One Windows code page cannot be told from another by a table's few names, so the others need encoding=.
_WINDOWS = "cp1252"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WINDOWS)
_SAMPLE, _BLOCK = 2**16, 2**23


def _open_zip(path: Path) -> IO[bytes]:
    with ZipFile(path) as archive:
        files = [name for name in archive.namelist() if name[-1] != "/" and PurePosixPath(name).name[0] != "."]
        if len(files) != 1:
            raise InputError(f"{path.name} holds {quoted(files) or 'no file'}. Unpack it, and give the one table.")
        return archive.open(files[0])


OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def _open(path: Path) -> IO[bytes]:
    return OPENERS[path.suffix.lower()](path) if path.suffix.lower() in OPENERS else path.open("rb")


def _sample(path: Path) -> bytes:
    """Refuse a file that expands too far before any of it is kept. Give its first bytes beyond plain ASCII."""
    sample, size = b"", path.stat().st_size
    with _open(path) as file:
        while block := file.read(_SAMPLE) + file.readline(_SAMPLE):
            limits.check_expansion(path.name, size, file.tell())
            sample = sample or block * (b"\0" in block or not block.isascii())
    return sample


def _encoding(sample: bytes, name: str) -> str:
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if encoding is None:
        raise InputError(
            f"{name} is no text file. Give Parquet, Feather, Stata or xlsx under its usual ending, save any other "
            "format as CSV, or name its encoding=."
        )
    if encoding == _WINDOWS:
        words = dict.fromkeys(re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", sample.decode(encoding, "replace")))
        warn(
            f"{name} is not in UTF-8. Read as Windows-1252, it holds {quoted(list(words)[:3])}. "
            f"Give encoding={_WINDOWS!r} to confirm that, or another such as 'cp1250'."
        )
    return encoding


class Lines:
    """A text file, to be read by the line or by the block. No line may exceed `limits.LINE`."""

    def __init__(self, file: io.TextIOWrapper, name: str) -> None:
        self._file, self.name, self.encoding = file, name, file.encoding

    def _rest_of_line(self, read: int = 0) -> str:
        rest = self._file.readline(limits.LINE + 1 - read)
        if read + len(rest) > limits.LINE:
            raise InputError(
                f"A line of {self.name} is longer than the limit of {limits.LINE:,} characters. "
                "Check that it is a table with one row to a line."
            )
        return rest

    def __iter__(self) -> Iterator[str]:
        return (line.lstrip("\ufeff") for line in iter(self._rest_of_line, ""))

    def blocks(self, small: bool) -> Iterator[str]:
        """Give many whole lines at a time. Small blocks take less memory, and a little more time."""
        while block := self._file.read(max(1, _BLOCK // 2) if small else _BLOCK):
            yield block + self._rest_of_line(len(block) - 1 - max(block.rfind("\n"), block.rfind("\r")))

    def rewind(self) -> None:
        self._file.seek(0)


@contextmanager
def open_lines(path: Path, encoding: str | None) -> Iterator[Lines]:
    """Open a text file in the given encoding, or else in the one that chardet finds."""
    sample = _sample(path)
    encoding = encoding or _encoding(sample, path.name)
    try:
        with io.TextIOWrapper(_open(path), encoding=encoding, newline="") as file:
            yield Lines(file, path.name)
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not in {encoding} throughout. Name its encoding=, or save it as UTF-8."
        ) from error
