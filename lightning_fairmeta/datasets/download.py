"""Finding or downloading a publisher's file."""

import hashlib
import io
import os
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO
from zipfile import BadZipFile, ZipFile

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.errors import InputError

FOLDER_VARIABLE = "FAIRMETA_DATA"


@dataclass(frozen=True)
class RemoteFile:
    """A file inside a zip archive. The checksum is the file's own, since publishers repack their archives."""

    name: str
    sha256: str
    url: str

    def fetch(self) -> Path:
        """Give the file's path: in the folder of ``FAIRMETA_DATA``, or in the cache, after one download."""
        folder = os.environ.get(FOLDER_VARIABLE)
        if folder and (local := Path(folder).expanduser() / self.name).is_file():
            if (found := _checksum(local.read_bytes())) != self.sha256:
                raise InputError(
                    f"{local} is not the publisher's file: its sha256 is {found}, not {self.sha256}. "
                    f"Replace it with the one in {self.url}."
                )
            return local

        import pooch

        cached = Path(pooch.os_cache("lightning-fairmeta")) / self.name
        if not cached.is_file() or _checksum(cached.read_bytes()) != self.sha256:
            try:
                self._download(cached)
            except (OSError, BadZipFile, ValueError, EOFError, zlib.error) as error:
                raise InputError(
                    f"Could not download {self.name} ({error}). Take it out of {self.url} and put it in "
                    f"{folder or cached.parent}, or in any folder that the variable {FOLDER_VARIABLE} names."
                ) from error
        return cached

    def _download(self, destination: Path) -> None:
        import pooch

        archive = io.BytesIO()
        pooch.HTTPDownloader(progressbar=True, timeout=30)(self.url, archive, None)
        content = _extract(archive, self.name)
        if content is None:
            raise ValueError("the archive does not hold it")
        if _checksum(content) != self.sha256:
            raise ValueError("its checksum is wrong")
        with atomic_write(destination) as file:
            file.write(content)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _extract(archive: IO[bytes], name: str) -> bytes | None:
    with ZipFile(archive) as opened:
        for member in map(PurePosixPath, opened.namelist()):
            if member.name == name:
                return opened.read(str(member))
            nested = member.suffix == ".zip" and not member.name.startswith(".")
            if nested and (content := _extract(io.BytesIO(opened.read(str(member))), name)) is not None:
                return content
    return None
