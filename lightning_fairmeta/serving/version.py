"""The short text that identifies a set of rules."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict

import torch
from torch import Tensor

from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.task import Task

# Among the versions of ten years of daily updates, two are alike once in 40 million folders.
_DIGITS = 12
VERSION_PATTERN = f"v[0-9a-f]{{{_DIGITS}}}"
"""Without the letter, a spreadsheet would take some for numbers, such as 1234e56789."""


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
        own = {name: _values(tensor) for name, tensor in task.weights.items()}
        add(key, {name: values for name, values in own.items() if values != shared.get(name)})
    return f"v{checksum.hexdigest()[:_DIGITS]}"
