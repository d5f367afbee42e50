"""Finding or downloading a publisher's file."""

import hashlib
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.errors import InputError

FOLDER_VARIABLE = "FAIRMETA_DATA"


@dataclass(frozen=True)
class RemoteFile:
    """A file inside a zip archive. The checksum is the file's own, since publishers repack their archives.

    Attributes:
        inner_archive: The archive within that archive which holds the file, if there is one.
    """

    name: str
    sha256: str
    url: str
    inner_archive: str | None = None

    def fetch(self) -> Path:
        """Return the file's path: in the folder of ``FAIRMETA_DATA``, or in the cache, after one download."""
        folder = os.environ.get(FOLDER_VARIABLE)
        local = Path(folder or "").expanduser() / self.name
        if folder and local.is_file():
            found = _checksum(local)
            if found != self.sha256:
                raise InputError(
                    f"{local} is not the publisher's file: its sha256 is {found}, not {self.sha256}. "
                    f"Replace it with the one in {self.url}."
                )
            return local

        import pooch

        cached = Path(pooch.os_cache("lightning-fairmeta")) / self.name
        if not cached.is_file() or _checksum(cached) != self.sha256:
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

        with TemporaryDirectory() as scratch:
            archive = str(Path(scratch, "archive.zip"))
            pooch.HTTPDownloader(progressbar=True, timeout=30)(self.url, archive, None)
            if self.inner_archive:
                pooch.Unzip(extract_dir="outer")(archive, "download", None)
                archive = str(Path(scratch, "outer", self.inner_archive))
            members = [Path(member) for member in pooch.Unzip()(archive, "download", None)]
            matching = [member for member in members if _checksum(member) == self.sha256]
            if not matching:
                raise ValueError("the archive holds no file with its checksum")
            with atomic_write(destination) as file:
                file.write(matching[0].read_bytes())


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
