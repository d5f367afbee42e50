"""What a model holds of each task that it adapted to, and how that is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.functional.networks import Weights
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.serving.sketch import UsedRows

_PLAIN = ("name", "hashes", "labelled", "unlabelled", "cautions", "steering")
_PROFILE = "fairmeta.profile"
VALUES = "fairmeta.tasks."
SIZES = "fairmeta.sizes."
# So many rows make a model of their own, however many an earlier one had. Fewer are strays from another export.
_ENOUGH_TO_CORRECT = 40
_ENOUGH_LABELS = 10


def _no_profile() -> Tensor:
    return torch.zeros(0, dtype=torch.int32)


@dataclass(frozen=True)
class Task:
    """One task's part of a model. The defaults are those of a task without rows.

    Attributes:
        name: None where a single model was asked for, which keeps only the ``hashes`` of the tasks that its rows named.
        labelled: The rows that it adapted on with their label, and ``unlabelled`` those without.
        cautions: What was amiss with those rows.
        weights: The tensors in which its classifier differs from that of a task without rows.
        used_rows: The sketch by which an audit recognises the rows that it adapted on.
        profile: Those rows' counts, as `features.profile` lays them out; empty where they were too few.
        steering: Once it has been steered, the multipliers that it was ``adapted`` to and `Threshold.unconfirmed`.
            After a change of capacity, also the ``earlier_capacity`` and the period that it held ``until``.
    """

    name: Any = None
    hashes: list[str] = field(default_factory=list)
    labelled: int = 0
    unlabelled: int = 0
    cautions: list[str] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)
    forecaster: Forecaster | None = None
    used_rows: UsedRows = field(default_factory=UsedRows)
    profile: Tensor = field(default_factory=_no_profile)
    steering: dict[str, Any] = field(default_factory=dict)

    @property
    def capacity(self) -> float | None:
        return None if self.forecaster is None else self.forecaster.aim.capacity

    def rows_used(self, corrected: bool) -> int:
        """Count the rows that it adapted on. Only a correction uses the unlabelled ones."""
        return self.labelled + self.unlabelled if corrected else self.labelled

    def effective_rows(self, corrected: bool, num_groups: int) -> int:
        """Count the rows that its model rests on. A gap is known only as well as the smaller groups' rates."""
        if not corrected or not len(self.profile):
            return self.rows_used(corrected)
        of_groups = self.profile[-num_groups:]
        return 2 * int(of_groups.sum() - of_groups.max())

    def can_replace(self, earlier: "Task", corrected: bool, num_groups: int) -> bool:
        """Say whether it adapted on enough rows to take an earlier model's place."""
        enough = _ENOUGH_TO_CORRECT if corrected else _ENOUGH_LABELS
        return self.effective_rows(corrected, num_groups) >= min(
            enough, earlier.effective_rows(corrected, num_groups) / 2
        )

    def figures(self) -> dict[str, Any]:
        """Return its row of a summary."""
        forecast = self.forecaster.figures() if self.forecaster and self.forecaster.learned else {}
        return {"task": self.name, "labelled": self.labelled, "unlabelled": self.unlabelled} | forecast


def pack_tasks(tasks: Mapping[str, Task]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return some tasks in JSON's types, and their tensors. Those of one name are joined, with each task's size."""
    plain = {}
    each = []
    # By key, since a JSON object need not keep its order.
    for key, task in sorted(tasks.items()):
        plain[key] = {name: getattr(task, name) for name in _PLAIN}
        plain[key]["forecast"] = task.forecaster.to_plain() if task.forecaster else None
        plain[key]["used_rows"] = task.used_rows
        each.append(task.weights | {_PROFILE: task.profile})
    packed = {}
    for name in dict.fromkeys(name for tensors in each for name in tensors):
        packed[VALUES + name] = torch.cat([tensors[name].reshape(-1) for tensors in each if name in tensors])
        packed[SIZES + name] = torch.tensor([tensors[name].numel() if name in tensors else 0 for tensors in each])
    return plain, packed


def unpack_tasks(plain: Mapping[str, Any], tensors: dict[str, Tensor], label_type: LabelType) -> dict[str, Task]:
    """Undo `pack_tasks`, and take its tensors out of ``tensors``. Each task's are flat."""
    names = [name.removeprefix(VALUES) for name in tensors if name.startswith(VALUES)]
    parts = {name: tensors.pop(VALUES + name).split(tensors.pop(SIZES + name).tolist()) for name in names}
    tasks = {}
    for place, (key, fields) in enumerate(sorted(plain.items())):
        weights = {name: of_tasks[place] for name, of_tasks in parts.items() if len(of_tasks[place])}
        used_rows = UsedRows.from_plain(fields["used_rows"])
        profile = weights.pop(_PROFILE, _no_profile())
        forecaster = Forecaster.from_plain(fields["forecast"], label_type) if fields["forecast"] else None
        known = {name: fields[name] for name in _PLAIN}
        tasks[key] = Task(**known, weights=weights, forecaster=forecaster, used_rows=used_rows, profile=profile)
    return tasks
