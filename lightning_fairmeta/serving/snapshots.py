"""Saved models as one tree in JSON's types, so that two can be compared, and one stored as a patch of the other."""

import base64
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.migrations import Saved
from lightning_fairmeta.serving.task import SIZES, VALUES, unpack_tasks
from lightning_fairmeta.serving.version import version_of

Snapshot = dict[str, Any]
"""A model's description, with the ``tensors`` that all tasks share. Each of its ``tasks`` has its own ``tensors``."""


def _as_bytes(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def _leaf(dtype: torch.dtype, shape: list[int], content: np.ndarray) -> list[Any]:
    return [str(dtype).removeprefix("torch."), shape, base64.b64encode(content.tobytes()).decode()]


def _shape(leaf: list[Any]) -> list[int]:
    _, shape, _ = leaf
    return shape


def _joined(leaves: list[list[Any]]) -> Tensor:
    """Return the values of some leaves of one type as one vector."""
    dtype = getattr(torch, leaves[0][0])
    content = bytearray().join(base64.b64decode(text) for _, _, text in leaves)
    return torch.frombuffer(content, dtype=dtype) if content else torch.zeros(0, dtype=dtype)


def to_snapshot(description: dict[str, Any], tensors: dict[str, Tensor]) -> Snapshot:
    """Take a model as `Model.to_files` gives it."""
    snapshot = json.loads(json.dumps(description)) | {"tensors": {}}
    tasks = [snapshot["tasks"][key] for key in sorted(snapshot["tasks"])]
    for task in tasks:
        task["tensors"] = {}
    for name, tensor in tensors.items():
        if name.startswith(VALUES):
            own_name = name.removeprefix(VALUES)
            sizes = tensors[SIZES + own_name].numpy()
            parts = np.split(_as_bytes(tensor), sizes.cumsum()[:-1] * tensor.element_size())
            for task, size, part in zip(tasks, sizes.tolist(), parts, strict=True):
                if size:
                    task["tensors"][own_name] = _leaf(tensor.dtype, [size], part)
        elif not name.startswith(SIZES):
            snapshot["tensors"][name] = _leaf(tensor.dtype, list(tensor.shape), _as_bytes(tensor))
    return snapshot if "version" in snapshot else with_new_version(snapshot)


def from_snapshot(snapshot: Snapshot) -> Saved:
    """Undo `to_snapshot`."""

    def without_tensors(tree: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in tree.items() if name != "tensors"}

    tasks = dict(sorted(snapshot["tasks"].items()))
    tensors = {name: _joined([leaf]).reshape(_shape(leaf)) for name, leaf in snapshot["tensors"].items()}
    each = [task["tensors"] for task in tasks.values()]
    for name in {name for leaves in each for name in leaves}:
        tensors[VALUES + name] = _joined([leaves[name] for leaves in each if name in leaves])
        tensors[SIZES + name] = torch.tensor([_shape(leaves[name])[0] if name in leaves else 0 for leaves in each])
    return without_tensors(snapshot) | {"tasks": {key: without_tensors(task) for key, task in tasks.items()}}, tensors


def with_new_version(snapshot: Snapshot) -> Snapshot:
    """Work out the version of rules that have none, or that have changed."""
    description, tensors = from_snapshot(snapshot)
    schema = Schema.from_plain(description["schema"])
    tasks = unpack_tasks(description["tasks"], tensors, schema.label_type)
    return snapshot | {"version": version_of(Architecture(**description["architecture"]), schema, tensors, tasks)}


def own_capacities(snapshot: Snapshot) -> dict[str, float]:
    """Return the capacities that are not the fit's, by their task's key."""
    aims = {key: task["forecast"]["aim"] for key, task in snapshot["tasks"].items() if task["forecast"]}
    return {key: aim["capacity"] for key, aim in aims.items() if aim["capacity"] != snapshot["fit_capacity"]}


def difference(source: dict[str, Any], target: dict[str, Any]) -> dict[str, Any]:
    """Return the patch that turns one tree into another.

    It has the keys that change. Each holds a patch of its own, a list of its new value, or None if it goes.

    >>> difference({"a": {"b": 1, "c": 2}, "d": 3}, {"a": {"b": 1, "c": None}})
    {'d': None, 'a': {'c': [None]}}
    """
    patch: dict[str, Any] = {key: None for key in source if key not in target}
    for key, value in target.items():
        if key in source and source[key] == value:
            continue
        are_trees = isinstance(value, dict) and isinstance(source.get(key), dict)
        patch[key] = difference(source[key], value) if are_trees else [value]
    return patch


def patched(source: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    """Return the tree that a patch from `difference` makes. It shares all that stays."""
    target = dict(source)
    for key, change in patch.items():
        if change is None:
            del target[key]
        elif isinstance(change, dict):
            target[key] = patched(source[key], change)
        else:
            (target[key],) = change
    return target
