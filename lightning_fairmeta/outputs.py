"""Which files the package may replace: its own earlier output of the same kind, which it knows by the first bytes."""

import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from lightning_fairmeta.errors import InputError, check_flags

# Enough for the header of the widest table that can be read.
_START_BYTES = 2**20


class FileKind(NamedTuple):
    """A kind of output.

    Attributes:
        name: What a message calls it, such as "an audit's page".
        start: A regular expression for its text's beginning, in this and every earlier release.
    """

    name: str
    start: str

    @classmethod
    def of_table(cls, name: str, *first_columns: str) -> "FileKind":
        """Describe a CSV file by its first columns. A spreadsheet may have saved it again."""
        return cls(name, "[,;]".join(f'"?{column}"?' for column in first_columns) + "[,;\n]")

    def matches(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return re.match(self.start, file.read(_START_BYTES), re.DOTALL) is not None

    def check(self, path: Path, overwrite: bool) -> None:
        """Refuse a path at which writing this kind of file would destroy something else."""
        check_flags(overwrite=overwrite)
        check_folder(path.parent)
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a folder or a device, so it cannot become {self.name}. Choose another name.")
        if path.exists() and path.stat().st_size and not overwrite and not self.matches(path):
            raise would_be_lost(path, f"something other than {self.name}")


ONNX_MODEL = FileKind("an ONNX file of lightning-fairmeta", "\x08.\x12\x12lightning-fairmeta")
"""Its first two fields are the version of the format and the producer."""


def would_be_lost(place: str | PathLike[str], content: str) -> InputError:
    """Return the error for a place that holds something which the package did not write."""
    return InputError(
        f"{place} holds {content}, which would be lost. Choose another place, or replace it with overwrite=True."
    )


def check_folder(folder: Path) -> None:
    """Refuse a folder that cannot be made, because a file has its name or that of a parent."""
    for path in (folder, *folder.parents):
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, so nothing can be saved inside it. Choose another folder.")


def check_no_input(outputs: Iterable[Path], inputs: Iterable[str | PathLike[str]]) -> None:
    """Refuse to write over a file that the same command reads."""
    read = [path for path in map(Path, inputs) if path.is_file()]
    for output in outputs:
        if output.exists() and any(map(output.samefile, read)):
            raise InputError(f"{output} is an input, which is never replaced. Choose another place.")
