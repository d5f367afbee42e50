"""Writing a file, or a set of files, so that it is either whole or as it was before.

A symbolic link stays, and its target is written.
"""

import glob
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_ABANDONED_SECONDS = 3600


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file, and rename it to ``path`` once all is on the disk."""
    with _temporary(path) as partial:
        with _opened(partial, path) as file:
            yield file
        partial.replace(path.resolve())


def write_together(files: Mapping[Path, bytes | None]) -> None:
    """Change all of some files, or none. One without content is removed.

    The old ones make way only once all new ones are on the disk. So not even a kill leaves old beside new.
    """
    with ExitStack() as temporaries, ExitStack() as undo:
        moves_out = []
        moves_in = []
        for path, content in files.items():
            if path.is_file():
                moves_out.append((path.resolve(), temporaries.enter_context(_temporary(path))))
            if content is not None:
                partial = temporaries.enter_context(_temporary(path))
                with _opened(partial, path) as file:
                    file.write(content)
                moves_in.append((partial, path.resolve()))
        for source, target in moves_out + moves_in:
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()


@contextmanager
def _temporary(path: Path) -> Iterator[Path]:
    """Yield an unused name beside a file, and remove whatever has that name in the end."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _opened(partial: Path, path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file with the permissions of the one that it will replace, and flush it to the disk."""
    try:
        with partial.open("wb") as file:
            with suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, f"{error.strerror}, so nothing was written to", str(path)) from error
        raise


def pending_writes(path: Path) -> list[Path]:
    """Return the temporary files of writers that have not yet replaced ``path``."""
    target = path.resolve()
    return list(target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"))


def _remove_abandoned(path: Path) -> None:
    """Remove what killed writers of this file left. A younger part may belong to one that is still at work."""
    for partial in pending_writes(path):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()
