"""A saved model: a folder with ``model.json`` and the safetensors file that it names.

The weights' name holds their checksum, and the JSON takes its place last. So replacing that one file switches from the
whole old model to the whole new one. Any number of processes may save and load at once, without a lock.
The further parts of a folder of many tasks are named and written as the weights are.
"""

import hashlib
import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors.torch
from torch import Tensor

from lightning_fairmeta.atomic import atomic_write, pending_writes
from lightning_fairmeta.errors import InputError, check_flags
from lightning_fairmeta.outputs import check_folder, would_be_lost
from lightning_fairmeta.serving.migrations import MODEL_VERSION, Saved, kind_of, migrate_model
from lightning_fairmeta.serving.replacing import what_would_be_lost

Kind = Literal["model", "tasks", "correction"]
FORMAT = "lightning-fairmeta model"
_ATTEMPTS_TO_READ = 100
DESCRIPTION = "model.json"
HEADER = ("format", "format_version", "weights")
"""The keys of a description that are of its files, and not of its model."""
_SUFFIXES = {"weights": "safetensors", "record": "parquet", "earlier": "json.gz"}
_PART = re.compile("|".join(f"{stem}-[0-9a-f]{{16}}\\.{re.escape(suffix)}" for stem, suffix in _SUFFIXES.items()))
UNREADABLE = "a model that is damaged or of a later release"
KEEP_THE_RECORD = "No save drops a record, not even with overwrite=True. Save to another folder, or move this one away."
DESCRIBED: dict[Kind, str] = {
    "model": "the model of one task",
    "tasks": "the models of many tasks",
    "correction": "a correction for all tasks",
}


def _checksum(description: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def part_name(stem: str, content: bytes) -> str:
    """Name a file that a description refers to. The name holds its checksum."""
    return f"{stem}-{hashlib.sha256(content).hexdigest()[:16]}.{_SUFFIXES[stem]}"


def write_model(
    folder: Path, kind: Kind, description: dict[str, Any], tensors: dict[str, Tensor], overwrite: bool = False
) -> None:
    """Save a model. Without ``overwrite`` it replaces only an earlier version of itself."""
    check_holds_only(folder, kind, overwrite)
    if not overwrite and saved_kind(folder):
        _check_is_earlier_version(folder, (description, tensors))
    write_files(folder, kind, description, tensors, {})


def write_files(
    folder: Path, kind: Kind, description: dict[str, Any], tensors: dict[str, Tensor], parts: Mapping[str, bytes]
) -> None:
    """Replace a folder's model in one step. ``parts`` are any further new files that the description names."""
    # No two saves share a file of weights, so one that has been replaced is never needed again.
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    weights = safetensors.torch.save(copies, metadata={"save": uuid.uuid4().hex})
    name = part_name("weights", weights)
    description = {"format": FORMAT, "format_version": MODEL_VERSION, "kind": kind, "weights": name} | description
    # With thousands of tasks, indenting would take most of a save's time.
    text = json.dumps(description | {"sha256": _checksum(description)}, indent=None if kind == "tasks" else 1)
    with atomic_write(folder / DESCRIPTION) as file:
        # The pending description claims its parts before they appear.
        file.write(text.encode())
        file.flush()
        for part, content in {name: weights, **parts}.items():
            with atomic_write(folder / part) as part_file:
                part_file.write(content)
    _remove_replaced_parts(folder)


def has_record(folder: str | PathLike[str]) -> bool:
    """Say whether a folder's model has a record, even if it cannot be read."""
    records = Path(folder).glob(f"record-*.{_SUFFIXES['record']}")
    return Path(folder, DESCRIPTION).exists() and any(_PART.fullmatch(path.name) for path in records)


def check_holds_only(folder: str | PathLike[str], kind: Kind, overwrite: bool = False) -> None:
    """Refuse a folder where saving would replace another kind of thing. This much is known before any work."""
    check_flags(overwrite=overwrite)
    check_folder(Path(folder))
    found = saved_kind(folder)
    if kind != "tasks" and has_record(folder):
        raise InputError(f"{folder} holds {DESCRIBED['tasks']}, with a record that would be lost. {KEEP_THE_RECORD}")
    if overwrite or found == kind:
        return
    if found:
        raise would_be_lost(folder, DESCRIBED[found])
    if Path(folder, DESCRIPTION).exists():
        raise would_be_lost(folder, f"a {DESCRIPTION} that is no saved model")


def _check_is_earlier_version(folder: Path, new: Saved) -> None:
    try:
        is_old_format = _read_description(folder)["format_version"] < MODEL_VERSION
        earlier = read_model(folder)
    except InputError as error:
        raise would_be_lost(folder, UNREADABLE) from error
    if lost := what_would_be_lost((earlier.description, earlier.tensors), new, is_old_format):
        raise would_be_lost(folder, lost)


def files_of(folder: str | PathLike[str]) -> list[Path]:
    """Return the files of the model in a folder."""
    return [Path(folder, DESCRIPTION), *(path for path in Path(folder).glob("*") if _PART.fullmatch(path.name))]


def _remove_replaced_parts(folder: Path) -> None:
    """Remove the parts that no description names. The order of looking is the order in which a save moves on."""
    present = [path for path in folder.iterdir() if _PART.fullmatch(path.name)]
    claims: set[str] = set()
    for path in [*pending_writes(folder / DESCRIPTION), folder / DESCRIPTION]:
        with suppress(FileNotFoundError):
            claims.update(_PART.findall(path.read_bytes().decode(errors="replace")))
    for path in present:
        if path.name not in claims:
            path.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Remove what killed saves left. Only the holder of the folder's lock knows that none is still at work."""
    for path in folder.glob(".*.partial"):
        name = path.name[1:].rsplit(".", 2)[0]
        if name == DESCRIPTION or _PART.fullmatch(name):
            path.unlink(missing_ok=True)


def _damaged(folder: Path, how: str) -> InputError:
    way_out = f". {KEEP_THE_RECORD}" if has_record(folder) else ", or save it anew with overwrite=True."
    return InputError(f"The model in {folder} is damaged: {how}. Copy it again{way_out}")


def _read_checked(folder: Path, name: str) -> bytes | None:
    """Return a part's content, or None if it is missing."""
    if not _PART.fullmatch(name):
        raise _damaged(folder, f"{DESCRIPTION} was changed after it was saved")
    try:
        content = (folder / name).read_bytes()
    except FileNotFoundError:
        return None
    if part_name(name.partition("-")[0], content) != name:
        raise _damaged(folder, f"{name} does not match its checksum")
    return content


def read_part(folder: Path, name: str) -> bytes:
    """Return a part that later saves keep."""
    content = _read_checked(folder, name)
    if content is None:
        raise _damaged(folder, f"{name} is missing")
    return content


class ReadModel(NamedTuple):
    """A saved model in the newest format.

    Attributes:
        id: Tells this save from any other.
        record: The content of its record's file, if it has one.
    """

    description: dict[str, Any]
    tensors: dict[str, Tensor]
    id: str
    record: bytes | None


def read_model(folder: Path) -> ReadModel:
    """Read one whole model, and refuse one that is damaged or too new."""
    for _ in range(_ATTEMPTS_TO_READ):
        description = _read_description(folder)
        names = {part: description[part] for part in ("weights", "record") if part in description}
        contents = {part: _read_checked(folder, name) for part, name in names.items()}
        missing = [names[part] for part, content in contents.items() if content is None]
        # A save may have replaced the model between the reads.
        if contents["weights"] is not None and not missing:
            migrated = migrate_model(description, safetensors.torch.load(contents["weights"]))
            return ReadModel(*migrated, names["weights"], contents.get("record"))
    raise _damaged(folder, f"{missing[0]} is missing")


def saved_kind(folder: str | PathLike[str]) -> Kind | None:
    """Say what was saved in a folder, if it holds a description that can tell."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        description = json.loads(Path(folder, DESCRIPTION).read_bytes())
        if isinstance(description, dict) and description.get("format") == FORMAT:
            return kind_of(description)
    return None


def _read_description(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise InputError(
            f"There is no saved model in {folder}: it has no {DESCRIPTION}. Give the folder that save wrote."
        )
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
    except ValueError as error:
        raise _damaged(folder, f"{DESCRIPTION} is no valid JSON") from error
    if not isinstance(description, dict) or not isinstance(version := description.get("format_version"), int):
        raise _damaged(folder, f"{DESCRIPTION} has no format version")
    if version > MODEL_VERSION:
        raise InputError(
            f"The model in {folder} has format version {version}, but this release reads up to {MODEL_VERSION}. "
            "Upgrade lightning-fairmeta."
        )
    if description.pop("sha256", None) != _checksum(description):
        raise _damaged(folder, f"{DESCRIPTION} was changed after it was saved")
    return description
