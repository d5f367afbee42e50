"""What a model remembers of the task that it adapted to. It holds no row."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.serving.task_identity import AdaptedTask

_USED_ROWS, _PROFILE = "fairmeta.used_rows", "fairmeta.profile"


def _none() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True)
class TaskRecord:
    """By default, that of a model which has seen no rows.

    Attributes:
        used_rows: The `fingerprint` of the rows that it adapted on.
        profile: Their counts for `drift`; empty where they were too few, and in format version 1.
    """

    task: AdaptedTask
    forecaster: Forecaster | None = None
    used_rows: Tensor = field(default_factory=lambda: _none().view(0, 2))
    profile: Tensor = field(default_factory=_none)

    @property
    def aim(self) -> Bounds | None:
        """The bounds that the task's correction was made to keep."""
        if self.forecaster is None:
            return None
        aim = self.forecaster.aim
        max_gap = min(aim.max_gap, 0.999) if aim.min_ratio is None else None
        return Bounds(max_gap, aim.min_ratio, 0.95, aim.adverse, aim.criterion, aim.label_type.gap_unit)

    def to_files(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        forecast = {"forecast": self.forecaster.to_plain()} if self.forecaster else {}
        return {"task": asdict(self.task)} | forecast, {_USED_ROWS: self.used_rows, _PROFILE: self.profile}

    @classmethod
    def from_files(cls, description: dict[str, Any], tensors: dict[str, Tensor], label_type: LabelType) -> "TaskRecord":
        """Build what `to_files` gave, and take its tensors out of ``tensors``."""
        forecaster = Forecaster.from_plain(description["forecast"], label_type) if "forecast" in description else None
        used_rows, profile = (tensors.pop(name, _none()) for name in (_USED_ROWS, _PROFILE))
        return cls(AdaptedTask(**description.get("task", {})), forecaster, used_rows.view(-1, 2), profile)
