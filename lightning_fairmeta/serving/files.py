"""A saved model: a folder with ``model.json`` and the safetensors file that it names.

The weights' name holds their checksum, and the JSON takes its place last. So replacing that one file switches from the
whole old model to the whole new one. Any number of processes may save and load at once, without a lock.
"""

import hashlib
import json
import re
import uuid
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Literal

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
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_DESCRIBED: dict[Kind, str] = {
    "model": "the model of one task",
    "tasks": "the models of many tasks",
    "correction": "a correction for all tasks",
}


def _checksum(description: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _weights_name(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def write_model(
    folder: Path, kind: Kind, description: dict[str, Any], tensors: dict[str, Tensor], overwrite: bool = False
) -> None:
    """Save a model. Without ``overwrite`` it replaces only an earlier version of itself."""
    check_holds_only(folder, kind, overwrite)
    target = folder / DESCRIPTION
    if not overwrite and saved_kind(folder):
        _check_is_earlier_version(folder, (description, tensors))
    # No two saves share a file of weights, so one that has been replaced is never needed again.
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    content = safetensors.torch.save(copies, metadata={"save": uuid.uuid4().hex})
    name = _weights_name(content)
    description = {"format": FORMAT, "format_version": MODEL_VERSION, "kind": kind, "weights": name} | description
    with atomic_write(target) as file:
        # The pending description claims the weights before they appear.
        file.write(json.dumps(description | {"sha256": _checksum(description)}, indent=1).encode())
        file.flush()
        with atomic_write(folder / name) as weights:
            weights.write(content)
    _remove_replaced_weights(folder)


def check_holds_only(folder: str | PathLike[str], kind: Kind, overwrite: bool = False) -> None:
    """Refuse a folder where saving would replace another kind of thing. This much is known before any work."""
    check_flags(overwrite=overwrite)
    check_folder(Path(folder))
    found = saved_kind(folder)
    if overwrite or found == kind:
        return
    if found:
        raise would_be_lost(folder, _DESCRIBED[found])
    if Path(folder, DESCRIPTION).exists():
        raise would_be_lost(folder, f"a {DESCRIPTION} that is no saved model")


def _check_is_earlier_version(folder: Path, new: Saved) -> None:
    try:
        is_old_format = _read_description(folder)["format_version"] < MODEL_VERSION
        earlier = read_model(folder)
    except InputError as error:
        raise would_be_lost(folder, "a model that is damaged or of a later release") from error
    if lost := what_would_be_lost(earlier, new, is_old_format):
        raise would_be_lost(folder, lost)


def files_of(folder: str | PathLike[str]) -> list[Path]:
    """Return the files of the model in a folder."""
    return [Path(folder, DESCRIPTION), *Path(folder).glob("weights-*.safetensors")]


def _remove_replaced_weights(folder: Path) -> None:
    """Remove the weights that no description names. The order of looking is the order in which a save moves on."""
    present, claims = [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)], b""
    for path in [*pending_writes(folder / DESCRIPTION), folder / DESCRIPTION]:
        with suppress(FileNotFoundError):
            claims += path.read_bytes()
    for path in present:
        if path.name.encode() not in claims:
            path.unlink(missing_ok=True)


def _damaged(folder: Path, how: str) -> InputError:
    return InputError(f"The model in {folder} is damaged: {how}. Copy it again, or save it anew with overwrite=True.")


def read_model(folder: Path) -> Saved:
    """Return a saved model's description and tensors in the newest format. Refuse one that is damaged or too new."""
    for _ in range(_ATTEMPTS_TO_READ):
        description = _read_description(folder)
        try:
            content = (folder / description["weights"]).read_bytes()
        except FileNotFoundError:
            # A save may have replaced the model between the two reads.
            continue
        if _weights_name(content) != description["weights"]:
            break
        return migrate_model(description, safetensors.torch.load(content))
    raise _damaged(folder, f"{description['weights']} is missing or does not match its checksum")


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
    if description.pop("sha256", None) != _checksum(description) or not _WEIGHTS.fullmatch(description["weights"]):
        raise _damaged(folder, f"{DESCRIPTION} was changed after it was saved")
    return description
