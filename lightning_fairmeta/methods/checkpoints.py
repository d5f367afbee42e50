"""What a checkpoint holds beside Lightning's own entries. All of it loads with ``weights_only=True``."""

from collections.abc import Mapping
from enum import Enum
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from lightning_fairmeta.errors import InputError

KEY = "fairmeta"
FORMAT_VERSION = 1


def plain_setting(value: Any) -> Any:
    """Give a constructor's argument in plain types. Raises TypeError for an object that only a pickle could hold."""
    if isinstance(value, Enum):
        return plain_setting(value.value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return [plain_setting(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain_setting(item) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(type(value).__name__)


def read_file(path: str | PathLike[str]) -> dict[str, Any]:
    """Open a checkpoint without running any code from it."""
    if not Path(path).is_file():
        raise InputError(f"There is no checkpoint {str(path)!r}.")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        # What torch raises depends on where the damage is.
        raise InputError(f"{path} is damaged, or is no checkpoint of lightning-fairmeta.") from error


def read_entry(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Give our entry of a checkpoint, and refuse a checkpoint that this release cannot read."""
    entry = checkpoint.get(KEY) if isinstance(checkpoint, Mapping) else None
    if not isinstance(entry, dict) or not isinstance(entry.get("format_version"), int):
        raise InputError("This checkpoint was not written by lightning-fairmeta.")
    if entry["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"This checkpoint has format version {entry['format_version']}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lightning-fairmeta."
        )
    return entry
