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
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.serving.migrations import MODEL_VERSION, kind_of, migrate_model

Kind = Literal["model", "tasks", "correction"]
FORMAT = "lightning-fairmeta model"
_ATTEMPTS_TO_READ = 100
DESCRIPTION = "model.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def _checksum(description: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _weights_name(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def write_model(folder: Path, kind: Kind, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Save a model, in place of an earlier one but never of somebody else's file."""
    target = folder / DESCRIPTION
    if folder.is_file() or (target.exists() and FORMAT.encode() not in target.read_bytes()):
        raise InputError(
            f"{target if target.exists() else folder} exists and is no saved model. Choose another folder."
        )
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
    return InputError(f"The model in {folder} is damaged: {how}. Copy it again, or adapt and save it anew.")


def read_model(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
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
    """Say what was saved in a folder. One that is too damaged to tell counts as a model, and can be replaced by one."""
    path = Path(folder) / DESCRIPTION
    if not path.is_file():
        return None
    try:
        return kind_of(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return "model"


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
