"""A saved model: a folder with ``model.json`` and the safetensors file that it names.

The weights' name holds their checksum, and the JSON is written last. So replacing that one file switches from the
whole old model to the whole new one.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.errors import InputError

FORMAT, FORMAT_VERSION = "lightning-fairmeta model", 1
_DESCRIPTION = "model.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def _checksum(description: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _weights_name(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def write_model(folder: Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Save a model, in place of an earlier one but never of somebody else's file."""
    target = folder / _DESCRIPTION
    if folder.is_file() or (target.exists() and FORMAT.encode() not in target.read_bytes()):
        raise InputError(
            f"{target if target.exists() else folder} exists and is no saved model. Choose another folder."
        )
    content = safetensors.torch.save({name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()})
    name = _weights_name(content)
    description = {"format": FORMAT, "format_version": FORMAT_VERSION, "weights": name} | description
    with atomic_write(folder / name) as file:
        file.write(content)
    with atomic_write(target) as file:
        file.write(json.dumps(description | {"sha256": _checksum(description)}, indent=1).encode())
    for path in folder.iterdir():
        if _WEIGHTS.fullmatch(path.name) and path.name != name:
            path.unlink(missing_ok=True)


def read_model(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Give a saved model's description and tensors, and refuse one that is damaged or too new."""

    def damaged(how: str) -> InputError:
        return InputError(f"The model in {folder} is damaged: {how}. Copy it again, or adapt and save it anew.")

    if not (folder / _DESCRIPTION).is_file():
        raise InputError(
            f"There is no saved model in {folder}: it has no {_DESCRIPTION}. Give the folder that save wrote."
        )
    try:
        description = json.loads((folder / _DESCRIPTION).read_bytes())
    except ValueError as error:
        raise damaged(f"{_DESCRIPTION} is no valid JSON") from error
    if not isinstance(description, dict) or not isinstance(version := description.get("format_version"), int):
        raise damaged(f"{_DESCRIPTION} has no format version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"The model in {folder} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-fairmeta."
        )
    if description.pop("sha256", None) != _checksum(description) or not _WEIGHTS.fullmatch(description["weights"]):
        raise damaged(f"{_DESCRIPTION} was changed after it was saved")
    weights = folder / description["weights"]
    if not weights.is_file() or _weights_name(content := weights.read_bytes()) != weights.name:
        raise damaged(f"{weights.name} is missing or does not match its checksum")
    return description, safetensors.torch.load(content)
