"""Saving many tasks' models into a folder that has a record, and that other jobs change too.

No save drops a recorded period. Models remember the revisions that they were loaded from or saved as. Against that
base, a task that only another job has changed stays as that job left it, and one that both have changed is refused.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.outputs import would_be_lost
from lightning_fairmeta.serving import files
from lightning_fairmeta.serving.folder import Draft, Stored, locked, read_tasks
from lightning_fairmeta.serving.lineage import Lineage
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.record import Record
from lightning_fairmeta.serving.replacing import about_lost_capacities, other_subject, what_would_be_lost
from lightning_fairmeta.serving.snapshots import Snapshot, from_snapshot, own_capacities, to_snapshot, with_new_version


def save_tasks(folder: Path, models: Model, record: Record, lineage: Lineage, overwrite: bool) -> Lineage:
    """Save, and return the lineage that the models have from then on."""
    files.check_holds_only(folder, "tasks", overwrite)
    new = to_snapshot(*models.to_files())
    with locked(folder):
        stored = _read_earlier(folder, new, overwrite)
        draft = Draft(folder, stored)
        merged = new
        whole_record = record
        notes: list[str] = []
        if stored:
            whole_record = _joined_records(stored, record, overwrite)
            merge = _Merge(stored, draft.snapshot, new, record, lineage.bases)
            merged = new if overwrite else merge.result()
            notes = list(merge.notes(merged))
        for earlier, last_period in lineage.unsaved:
            if earlier.version not in {models.version, *(revision.version for revision in draft.revisions)}:
                draft.add(to_snapshot(*earlier.to_files()), last_period)
        revision = draft.add(new, whole_record.last_period)
        draft.add(merged, whole_record.last_period)
        draft.write(whole_record)
    warn(*notes)
    return Lineage((*lineage.bases, revision.id), tuple(draft.revisions))


def _read_earlier(folder: Path, new: Snapshot, overwrite: bool) -> Stored | None:
    """Return what a folder holds, if some models can go on from it. Anything else needs ``overwrite``."""
    try:
        stored = read_tasks(folder)
    except InputError as error:
        # Another process may have saved something since the check before the lock.
        files.check_holds_only(folder, "tasks", overwrite)
        if files.has_record(folder):
            raise
        if files.saved_kind(folder) and not overwrite:
            raise would_be_lost(folder, files.UNREADABLE) from error
        return None
    subject = other_subject(stored.model[0], new)
    if subject and len(stored.record):
        raise InputError(f"{folder} holds a record of {subject}. {files.KEEP_THE_RECORD}")
    if subject and not overwrite:
        raise would_be_lost(folder, f"models of {subject}")
    return None if subject else stored


def _joined_records(stored: Stored, record: Record, overwrite: bool) -> Record:
    conflicts = record.conflicts_with(stored.record)
    if len(conflicts) and not overwrite:
        raise InputError(
            f"{stored.folder} has other counts of the period {quoted(conflicts['period'].unique())} at "
            f"{quoted(conflicts['name'].unique())}. If these models have the right ones, save with overwrite=True. "
            "Otherwise load the folder again."
        )
    return stored.record.followed_by(record if overwrite else record.without(stored.record))


class _Merge:
    """Compares some models by task with those of a folder, and with the base from which both descend."""

    def __init__(self, stored: Stored, current: Snapshot, new: Snapshot, record: Record, bases: Sequence[str]) -> None:
        self.stored = stored
        self.current = current
        self.new = new
        theirs = current["tasks"]
        ours = new["tasks"]
        differing = {key for key in theirs | ours if theirs.get(key) != ours.get(key)}
        # These were steered without some of their periods.
        self.behind = differing & set(record.entries["task"]) & set(stored.record.without(record).entries["task"])
        known = {revision.id: revision for revision in stored.revisions}
        self.base = next((known[name] for name in reversed(bases) if name in known), None)
        if self.base is None:
            self.changed_by_others = self.behind
            self.conflicts = self.behind
        else:
            before = theirs if self.base == stored.revisions[-1] else stored.snapshot(self.base)["tasks"]
            self.changed_by_others = {key for key in differing if theirs.get(key) != before.get(key)}
            self.conflicts = {key for key in self.changed_by_others if ours.get(key) != before.get(key)}

    def _named(self, keys: set[str]) -> str:
        tasks = self.new["tasks"] | self.current["tasks"]
        return quoted(tasks[key]["name"] for key in sorted(keys))

    def result(self) -> Snapshot:
        """Return the models with the changes of both, and refuse where something would be lost."""
        folder = self.stored.folder
        if self.conflicts:
            raise InputError(
                f"{folder} holds changes at {self._named(self.conflicts)} that these models lack, so nothing was "
                "saved. Load it again, and repeat your update on that. With overwrite=True your rules replace its "
                "own, and the record keeps the periods of both."
            )
        merged = self.new
        if self.changed_by_others:
            tasks = self.new["tasks"] | {key: self.current["tasks"].get(key) for key in self.changed_by_others}
            merged = with_new_version(merged | {"tasks": {key: task for key, task in tasks.items() if task}})
        if lost := what_would_be_lost(self.stored.model, from_snapshot(merged)):
            raise would_be_lost(folder, lost)
        return merged

    def notes(self, merged: Snapshot) -> Iterator[str]:
        """Say where the folder will hold something else than the user may expect."""
        folder = self.stored.folder
        changed = self._named(self.changed_by_others)
        if merged is not self.new:
            yield (
                f"{folder} keeps its later changes at {changed}, so its version is {merged['version']}. "
                "Load it again to decide by those."
            )
        elif self.changed_by_others:
            yield (
                f"This save undoes the changes that {folder} had at {changed}. "
                f"They are kept as version {self.current['version']}."
            )
        if behind := self.behind - self.changed_by_others:
            yield (
                f"The rules of {self._named(behind)} were steered without some periods that {folder} has. "
                "Load it before the next update, which then allows for all."
            )
        if self.base is None:
            names = {key: task["name"] for key, task in merged["tasks"].items()}
            yield from about_lost_capacities(own_capacities(self.current), own_capacities(merged), names)
