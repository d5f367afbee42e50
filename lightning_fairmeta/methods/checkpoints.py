"""Reading and writing checkpoints. All that we add to one loads with ``weights_only=True``."""

import io
from collections.abc import Mapping, MutableSequence
from contextlib import suppress
from enum import Enum
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.serving.migrations import CHECKPOINT_KEY, CHECKPOINT_VERSION, migrate_checkpoint

KEY = CHECKPOINT_KEY
FORMAT_VERSION = CHECKPOINT_VERSION
USERS_OWN = "your own"
"""Stands for code of the user's, such as a network, which a checkpoint cannot hold."""


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Give a constructor's arguments in plain types, without the objects that only a pickle could hold."""
    kept = {}
    for name, value in settings.items():
        with suppress(TypeError):
            kept[name] = _plain(value)
    return kept


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, MutableSequence | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(type(value).__name__)


def read_file(path: str | PathLike[str]) -> dict[str, Any]:
    """Open a checkpoint without running any code from it. One of a method comes in the newest format."""
    if not Path(path).is_file():
        raise InputError(f"There is no checkpoint {str(path)!r}.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        # What torch raises depends on where the damage is.
        raise InputError(f"{path} is damaged, or is no checkpoint of lightning-fairmeta.") from error
    return up_to_date(content) if isinstance(content, Mapping) and KEY in content else content


def read_entry(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return our entry of a checkpoint, in the newest format."""
    return up_to_date(checkpoint)[KEY]


def up_to_date(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint in the newest format, and refuse one that this release cannot read."""
    entry = checkpoint.get(KEY) if isinstance(checkpoint, Mapping) else None
    if not isinstance(entry, dict) or not isinstance(entry.get("format_version"), int):
        raise InputError("This checkpoint was not written by lightning-fairmeta.")
    if entry["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"This checkpoint has format version {entry['format_version']}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lightning-fairmeta."
        )
    return migrate_checkpoint(checkpoint)


def check_structure(entry: Mapping[str, Any], structure: Mapping[str, Any]) -> None:
    """Refuse a checkpoint whose weights would mean something else in a model of this structure."""
    for name, here in structure.items():
        saved = entry["structure"].get(name)
        if saved != here:
            advice = f"Hand it back with {name}=" if saved == USERS_OWN else "Build the model as it was trained"
            raise InputError(
                f"The checkpoint is of a {entry['method']} whose {name} is {saved}, but this model's is {here}. "
                f"{advice}; a checkpoint holds weights and no code."
            )


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a local checkpoint to a temporary file in its own folder, and then renames that.

    Lightning writes it to the temporary folder and moves it. Across file systems that is a copy over the earlier
    checkpoint, which a kill or a full disk cuts short.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | PathLike[str], storage_options: Any = None
    ) -> None:
        if storage_options is not None or "://" in str(path):
            super().save_checkpoint(checkpoint, str(path), storage_options)
            return
        # torch would report a full disk as a fault of its archive.
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with atomic_write(Path(path).expanduser()) as file:
            file.write(content.getbuffer())
