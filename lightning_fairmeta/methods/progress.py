"""The training figures between two logged steps."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.methods.evaluation import measure_episodes

_KEYS = ("accuracy", "balanced_accuracy", "dbc", "disc")
_MOST_BATCHES = 50


class Progress:
    """Keeps each step's outcome as it is, and measures when asked: logging every step would cost more than the step.

    The losses and violations of all steps count, and the decisions of the last 50.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._totals: Tensor | None = None
        self._batches: deque[tuple[Tensor, ...]] = deque(maxlen=_MOST_BATCHES)

    def add(self, violations_and_loss: Tensor, logits: Tensor, rows: Rows) -> None:
        """Record a step. ``violations_and_loss`` is already the mean over processes."""
        self._steps += 1
        self._totals = violations_and_loss.clone() if self._totals is None else self._totals.add_(violations_and_loss)
        self._batches.append((logits, rows.targets, rows.groups, rows.mask))

    def is_finite(self) -> bool:
        """Say whether every loss and violation since the last report was finite."""
        return self._totals is None or bool(self._totals.isfinite().all())

    def report(self, num_groups: int, average: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Give the figures since the last report, over all processes, and start anew."""
        assert self._totals is not None
        width = max(batch[0].shape[1] for batch in self._batches)
        logits, targets, groups, mask = (
            torch.cat([_widened(part, width) for part in parts]).cpu() for parts in zip(*self._batches, strict=True)
        )
        figures = measure_episodes(logits, Rows(logits, targets, groups, mask), num_groups)
        values = torch.stack([figures[key] for key in _KEYS])
        sums = torch.stack([values.nansum(1), (~values.isnan()).sum(1)]).float()
        totals, counts = average(sums.to(self._totals.device)).cpu()
        means = (self._totals / self._steps).cpu()
        self._steps, self._totals = 0, None
        self._batches.clear()
        violation = {"violation": means[:-1].max()} if len(means) > 1 else {}
        return {"loss": means[-1]} | violation | dict(zip(_KEYS, totals / counts, strict=True))


def _widened(part: Tensor, width: int) -> Tensor:
    return part if part.shape[1] == width else torch.nn.functional.pad(part, (0, width - part.shape[1]))
