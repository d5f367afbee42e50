"""The folder of many tasks' models: their current rules, their record, and their earlier rules.

Beside the two files of any model, ``model.json`` names the record's file and lists the revisions. Each revision but the
first has a file with the patch that leads back to the one before it. A writer holds the folder's lock from reading it
to replacing ``model.json``, and a reader needs none.
"""

import gzip
import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from filelock import FileLock

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.serving import files
from lightning_fairmeta.serving.migrations import Saved
from lightning_fairmeta.serving.record import Record
from lightning_fairmeta.serving.snapshots import Snapshot, difference, from_snapshot, patched, to_snapshot

_LOCKED: ContextVar[tuple[Path, ...]] = ContextVar("locked folders", default=())
_OF_THE_FOLDER = (*files.HEADER, "record", "revisions")
# Level 9 takes several times as long over digits, for 2% less.
_COMPRESSION = 4


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other process or thread changes a folder. The system frees the lock of one that is killed."""
    folder = folder.resolve()
    if folder in _LOCKED.get():
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        token = _LOCKED.set((*_LOCKED.get(), folder))
        try:
            yield
        finally:
            _LOCKED.reset(token)


class Revision(NamedTuple):
    """One state of a folder's models. Several share a version where only forecasts differ, or after a rollback.

    Attributes:
        id: Unique among the revisions of all folders.
        saved: The time in UTC, or None for the folder of an earlier release.
        last_period: The latest period in the record at that time.
        patch: The file that leads to the revision before it.
    """

    id: str
    version: str
    saved: str | None
    last_period: str | None
    patch: str | None = None


def list_versions(revisions: Iterable[Revision]) -> pd.DataFrame:
    """Return a row for each time that the rules changed, with the current ones last."""
    table = pd.DataFrame(list(revisions), columns=list(Revision._fields), dtype=object)
    changed = table["version"] != table["version"].shift()
    return table.loc[changed, ["version", "saved", "last_period"]].reset_index(drop=True)


@dataclass(frozen=True)
class Stored:
    """What a folder held at one moment."""

    folder: Path
    model: Saved
    record: Record
    revisions: list[Revision]

    @classmethod
    def of(cls, folder: Path, read: files.ReadModel) -> "Stored":
        """Take the files of a folder of many tasks. That of an earlier release has one revision, and no record."""
        description = {name: value for name, value in read.description.items() if name not in _OF_THE_FOLDER}
        revisions = [Revision(**fields) for fields in read.description.get("revisions", [])]
        if not revisions:
            description["version"] = to_snapshot(description, read.tensors)["version"]
            revisions = [Revision(read.id, description["version"], None, None)]
        record = Record() if read.record is None else Record.from_bytes(read.record)
        return cls(folder, (description, read.tensors), record, revisions)

    def find(self, version: Any) -> Revision:
        """Return the last revision of a version."""
        for revision in reversed(self.revisions):
            if revision.version == version:
                return revision
        known = dict.fromkeys(revision.version for revision in self.revisions)
        raise InputError(
            f"{self.folder} holds no version {version!r}. From the oldest, its versions are "
            f"{quoted(known, len(known))}. The current one is {self.revisions[-1].version!r}."
        )

    def snapshot(self, revision: Revision | None = None) -> Snapshot:
        """Return the models of a revision, by default of the current one."""
        snapshot = to_snapshot(*self.model)
        later = self.revisions[self.revisions.index(revision) + 1 :] if revision else []
        for step in reversed(later):
            assert step.patch is not None
            snapshot = patched(snapshot, json.loads(gzip.decompress(files.read_part(self.folder, step.patch))))
        return snapshot


class Draft:
    """What a folder is to hold next. Nothing is written until `write`."""

    def __init__(self, folder: Path, stored: Stored | None) -> None:
        self.folder = folder
        self.revisions = list(stored.revisions) if stored else []
        self.snapshot = stored.snapshot() if stored else {}
        self._parts: dict[str, bytes] = {}

    def add(self, snapshot: Snapshot, last_period: str | None) -> Revision:
        """Make some models the current ones, unless they are already, and return their revision."""
        if snapshot == self.snapshot:
            return self.revisions[-1]
        name = None
        if self.revisions:
            content = gzip.compress(json.dumps(difference(snapshot, self.snapshot)).encode(), _COMPRESSION, mtime=0)
            name = files.part_name("earlier", content)
            self._parts[name] = content
        now = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S")
        self.revisions.append(Revision(uuid.uuid4().hex[:16], snapshot["version"], now, last_period, name))
        self.snapshot = snapshot
        return self.revisions[-1]

    def write(self, record: Record) -> None:
        """Replace what the folder holds, in one step. The caller holds its lock."""
        description, tensors = from_snapshot(self.snapshot)
        description["revisions"] = [revision._asdict() for revision in self.revisions]
        parts = dict(self._parts)
        if len(record):
            content = record.to_bytes()
            description["record"] = files.part_name("record", content)
            parts[description["record"]] = content
        files.remove_unfinished(self.folder)
        files.write_files(self.folder, "tasks", description, tensors, parts)


def read_tasks(folder: Path) -> Stored:
    """Read a folder, and refuse one that holds anything but the models of many tasks."""
    read = files.read_model(folder)
    if read.description["kind"] != "tasks":
        raise InputError(
            f"{folder} holds {files.DESCRIBED[read.description['kind']]}, which has no record and no earlier versions. "
            "Those belong to the models of adapt_all, or of fairmeta adapt --each_task, even of one task."
        )
    return Stored.of(folder, read)


@contextmanager
def editing(folder: Path) -> Iterator[Stored]:
    """Hold the lock of a folder of many tasks, and yield what it holds. No other folder gets a lock's file."""
    if files.saved_kind(folder) != "tasks":
        read_tasks(folder)
    with locked(folder):
        yield read_tasks(folder)


def roll_back(folder: Path, version: str) -> Sequence[Snapshot]:
    """Make an earlier version the current one, and return the models before and after. All versions stay."""
    with editing(folder) as stored:
        earlier = stored.snapshot(stored.find(version))
        draft = Draft(folder, stored)
        replaced = draft.snapshot
        draft.add(earlier, stored.record.last_period)
        draft.write(stored.record)
    return replaced, earlier
