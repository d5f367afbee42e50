"""The short text that identifies a set of rules."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict

import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.task import Task

# Among the versions of ten years of daily updates, two are alike once in 40 million folders.
_DIGITS = 12
# Without the letter, a spreadsheet would take some versions for numbers, such as 1234e56789.
_PATTERN = f"v[0-9a-f]{{{_DIGITS}}}"


def versions_in(cells: pd.DataFrame) -> pd.Series | None:
    """Return the version of the rules that decided each row, if a column says so as ``fairmeta predict`` does."""
    named = [header for header in cells.columns if re.fullmatch("version_*", str(header))]
    if not named:
        return None
    column = cells[max(named, key=len)]
    found = [version for version in column.dropna().unique() if re.fullmatch(_PATTERN, str(version))]
    return column.where(column.isin(found)) if found else None


def _values(tensor: Tensor) -> bytes:
    """Return the same bytes for the same values, in any shape and precision."""
    return tensor.to(torch.float64).numpy(force=True).tobytes()


def version_of(
    architecture: Architecture, schema: Schema, network: Mapping[str, Tensor], tasks: Mapping[str, Task]
) -> str:
    """Hash all that decides a row. A task's forecast, cautions and profile do not."""
    checksum = hashlib.sha256(json.dumps([asdict(architecture), schema.to_plain()], sort_keys=True).encode())

    def add(key: str | None, tensors: Mapping[str, bytes]) -> None:
        names = sorted(tensors)
        checksum.update(json.dumps([key, [(name, len(tensors[name])) for name in names]]).encode())
        for name in names:
            checksum.update(tensors[name])

    shared = {name: _values(tensor) for name, tensor in network.items()}
    add(None, shared)
    for key, task in sorted(tasks.items()):
        weights = {name: _values(tensor) for name, tensor in task.weights.items()}
        add(key, {name: values for name, values in weights.items() if values != shared.get(name)})
    return f"v{checksum.hexdigest()[:_DIGITS]}"
