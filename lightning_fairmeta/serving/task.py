"""What a model holds of each task that it adapted to, and how that is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.functional.networks import Weights
from lightning_fairmeta.labels import LabelType

_PLAIN = ("name", "hashes", "labelled", "unlabelled", "cautions")
_USED_ROWS = "fairmeta.used_rows"
_PROFILE = "fairmeta.profile"
_VALUES = "fairmeta.tasks."
_SIZES = "fairmeta.sizes."


def _nothing() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True)
class Task:
    """By default, a task of which no row has been seen.

    Attributes:
        name: None where a single model was asked for, which keeps only the ``hashes`` of the tasks that its rows named.
        labelled: The rows that it adapted on with their label, and ``unlabelled`` those without.
        cautions: What was amiss with them.
        weights: The tensors in which its classifier differs from that of a task without rows.
        used_rows: The `fingerprint` of its rows.
        profile: Their counts for `drift`; empty where they were too few.
    """

    name: Any = None
    hashes: list[str] = field(default_factory=list)
    labelled: int = 0
    unlabelled: int = 0
    cautions: list[str] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)
    forecaster: Forecaster | None = None
    used_rows: Tensor = field(default_factory=lambda: _nothing().view(0, 2))
    profile: Tensor = field(default_factory=_nothing)

    def figures(self) -> dict[str, Any]:
        """Return its row of a summary."""
        forecast = self.forecaster.figures() if self.forecaster and self.forecaster.learned else {}
        return {"task": self.name, "labelled": self.labelled, "unlabelled": self.unlabelled} | forecast


def pack_tasks(tasks: Mapping[str, Task]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return some tasks in JSON's types, and their tensors. Those of one name are joined, with each task's size."""
    plain = {}
    each = []
    for key, task in tasks.items():
        plain[key] = {name: getattr(task, name) for name in _PLAIN}
        plain[key]["forecast"] = task.forecaster and task.forecaster.to_plain()
        each.append(task.weights | {_USED_ROWS: task.used_rows, _PROFILE: task.profile})
    packed = {}
    for name in dict.fromkeys(name for tensors in each for name in tensors):
        packed[_VALUES + name] = torch.cat([tensors[name].reshape(-1) for tensors in each if name in tensors])
        packed[_SIZES + name] = torch.tensor([tensors[name].numel() if name in tensors else 0 for tensors in each])
    return plain, packed


def unpack_tasks(plain: Mapping[str, Any], tensors: dict[str, Tensor], label_type: LabelType) -> dict[str, Task]:
    """Undo `pack_tasks`, and take its tensors out of ``tensors``. Each task's are flat."""
    names = [name.removeprefix(_VALUES) for name in tensors if name.startswith(_VALUES)]
    parts = {name: tensors.pop(_VALUES + name).split(tensors.pop(_SIZES + name).tolist()) for name in names}
    tasks = {}
    for place, (key, fields) in enumerate(plain.items()):
        weights = {name: of_tasks[place] for name, of_tasks in parts.items() if len(of_tasks[place])}
        used_rows = weights.pop(_USED_ROWS, _nothing()).view(-1, 2)
        profile = weights.pop(_PROFILE, _nothing())
        forecaster = fields["forecast"] and Forecaster.from_plain(fields["forecast"], label_type)
        known = {name: fields[name] for name in _PLAIN}
        tasks[key] = Task(**known, weights=weights, forecaster=forecaster, used_rows=used_rows, profile=profile)
    return tasks
