"""By how much a task's logits differ from those of a model of all tasks."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fairmeta.correction.variation import PooledMean, Spread, mixed

_NEWTON_STEPS = 20


class Counted(NamedTuple):
    """A model's logits for some rows, (..., rows, categories), and how many of each category each row stands for."""

    logits: Tensor
    counts: Tensor

    def measured(self) -> tuple[Tensor, Tensor]:
        """Give each category's shift by one step of Newton's method, and how many rows that is worth."""
        chances = self.logits.softmax(-1)
        expected = self.counts.sum(-1, keepdim=True) * chances
        totals, information = expected.sum(-2), (expected * (1 - chances)).sum(-2)
        rows = (information / (1 - totals / totals.sum(-1, keepdim=True))).nan_to_num(posinf=0)
        return ((self.counts.sum(-2) - totals) / rows).nan_to_num(posinf=0, neginf=0), rows


class Shift(Spread):
    """The spread of one kind of logits between tasks."""

    def learn(self, tasks: Counted) -> None:
        self.fit(*tasks.measured())

    def at(self, task: Counted) -> Tensor:
        """Give a task's most likely shift of each category's logit."""
        variance, sizes = self.variance(*task.measured()), task.counts.sum(-1, keepdim=True)
        counts = task.counts.sum(-2)
        shift, moving = torch.zeros_like(counts), torch.ones_like(counts[..., :1])
        for _ in range(_NEWTON_STEPS):
            chances = (task.logits + shift.unsqueeze(-2)).softmax(-1)
            expected = sizes * chances
            curvature = ((totals := expected.sum(-2)) + 1 / variance).diag_embed() - expected.mT @ chances
            step = torch.linalg.solve(curvature, counts - totals - shift / variance) * moving
            # Far from the answer a whole step overshoots.
            shift = shift + step / (size := step.abs().amax(-1, keepdim=True)).clamp(min=1)
            # Each stops for itself, so that the other tasks of a batch have no effect on it.
            if not (moving := size >= 1e-3).any():
                break
        return shift

    def chance_of(self, tasks: Counted) -> Tensor:
        return self.chance_of_more(*tasks.measured())


class Shares(Shift):
    """How a task's rows divide among some categories, where nothing but their counts is known.

    Attributes:
        usual: (..., categories), the shares at a task without rows.
    """

    usual: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__(*shape[:-1])
        self.register_buffer("usual", torch.full(shape, 1 / shape[-1], dtype=torch.float64))

    def counted(self, counts: Tensor) -> Counted:
        return Counted(self.usual.log().unsqueeze(-2), counts.unsqueeze(-2))

    def learn_counts(self, counts: Tensor) -> None:
        """Learn from (tasks, ..., categories)."""
        # Half a row for each category keeps every share above 0.
        totals = counts.sum(0) + 0.5
        self.usual = totals / totals.sum(-1, keepdim=True)
        self.fit(*self.counted(counts).measured())

    def given_counts(self, counts: Tensor) -> Tensor:
        return (self.usual.log() + self.at(self.counted(counts))).softmax(-1)

    def trust(self, counts: Tensor) -> Tensor:
        """Give how far a task's own share of one of two categories is believed, against the usual one."""
        measured, rows = self.counted(counts).measured()
        weight = self.variance(measured, rows)[..., 0] * rows[..., 0]
        return weight / (1 + weight)


class Rates(Spread):
    """How some categories' rates of an event differ from each other, whatever their level at a task is.

    Attributes:
        usual: Those differences at a task without rows.
    """

    usual: Tensor

    def __init__(self, categories: int) -> None:
        super().__init__(1)
        self.register_buffer("usual", torch.zeros(1, categories, dtype=torch.float64))

    @staticmethod
    def _measured(counts: Tensor) -> tuple[Tensor, Tensor]:
        # On the arcsine scale, the sampling variance of any rate is one over its rows.
        rows = counts.sum(-1).unsqueeze(-2)
        return 2 * (counts[..., None, :, 1] / rows).nan_to_num().sqrt().asin(), rows

    def learn_counts(self, counts: Tensor) -> None:
        """Learn from (tasks, categories, without the event or with it)."""
        measured, rows = self._measured(counts)
        self.usual = mixed(PooledMean.fit(measured, rows, self).weights, measured)

    def chance_of(self, counts: Tensor) -> Tensor:
        measured, rows = self._measured(counts)
        return self.chance_of_more(measured - self.usual, rows)
