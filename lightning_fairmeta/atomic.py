"""Writing a file so that it is either whole or as it was before."""

import glob
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_ABANDONED_SECONDS = 3600


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file, and rename it to ``path`` once all is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, f"{error.strerror}, so nothing was written to", str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def pending_writes(path: Path) -> list[Path]:
    """Give the temporary files of writers that have not yet replaced ``path``."""
    return list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"))


def _remove_abandoned(path: Path) -> None:
    """Remove what killed writers of this file left. A younger part may belong to one that is still at work."""
    for partial in pending_writes(path):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()
