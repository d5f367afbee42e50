"""From scored episodes to the figures that are logged."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fairmeta.auditing.intervals import true_gap_limit
from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.episodes import Rows, join_rows, map_rows
from lightning_fairmeta.functional.neighbours import Neighbours, consistency, neighbours_within_tasks
from lightning_fairmeta.functional.primal_dual import MetaGradient
from lightning_fairmeta.tables.schema import Schema

MOSTLY = 0.5
"""From this share of constant predictors on, a model's gaps say nothing in its favour."""
NEAR_CHANCE = 0.02
"""A balanced accuracy within this of one half is that of a coin."""
WORKING_COLUMNS = ["squared_gap", "gap_variance", "guarded_square"]
"""These serve the true gap and the guarded gap, and mean little for one task."""
MEASURED_GAPS = {"demographic_parity": "disc", "equal_opportunity": "opportunity_gap", "equalized_odds": "odds_gap"}
_MAY_BE_UNDEFINED = {"gap": "disc", "true_gap": "squared_gap"} | {
    name: name for name in ("opportunity_gap", "odds_gap", "balanced_accuracy", "cons")
}
_NEIGHBOURS = 5
_TRAINING_KEYS, _MOST_TRAINING_BATCHES = ("accuracy", "balanced_accuracy", "dbc", "disc"), 50


def count_cells(logits: Tensor, rows: Rows, schema: Schema) -> Tensor:
    """Count each episode's rows by (group, class, decision)."""
    decisions = schema.label_type.decide(logits)
    return schema.label_type.count_cells(decisions, rows.targets, rows.groups, rows.mask, schema.num_groups)


def measure_episodes(logits: Tensor, rows: Rows, schema: Schema) -> dict[str, Tensor]:
    """Give each episode's figures, NaN where one is undefined. All tensors are on the CPU."""
    logits, label_type, num_groups = logits.double(), schema.label_type, schema.num_groups
    counts = count_cells(logits, rows, schema)
    return {
        "loss": label_type.loss(logits, rows.targets, rows.mask),
        "accuracy": measures.accuracy(counts),
        "balanced_accuracy": measures.balanced_accuracy(counts),
        "dbc": measures.covariance(measures.group_sums(logits, rows.groups, rows.mask, num_groups)),
        "disc": measures.parity_gap(counts),
        "opportunity_gap": measures.opportunity_gap(counts),
        "odds_gap": measures.odds_gap(counts),
        "constant": measures.is_constant(counts).double(),
        "selection_rate": counts[..., 1].sum((-1, -2)).double() / rows.mask.sum(-1),
        "positive_rate": counts[..., 1, :].sum((-1, -2)).double() / rows.mask.sum(-1),
    }


def neighbours_of(rows: Rows) -> Neighbours:
    """Find each episode's neighbours among its unmasked rows."""
    return neighbours_within_tasks(rows.features, rows.mask, _NEIGHBOURS)


def record_episodes(
    logits: Tensor,
    rows: Rows,
    schema: Schema,
    neighbours: Neighbours,
    tasks: Sequence[object],
    has_group: Tensor,
    criterion: str = "demographic_parity",
) -> pd.DataFrame:
    """Give one record for each episode that has rows: its task, its figures, and the groups that they leave out.

    Args:
        has_group: (episodes, groups), whether the task has any row of the group, scored or not.
        criterion: That of the true gap and the guarded gap. Of two sets of labels, they take the larger gap.
    """
    figures, counts = measure_episodes(logits, rows, schema), count_cells(logits, rows, schema)
    figures["cons"] = consistency(schema.label_type.decide(logits), neighbours, rows.mask)
    by_class, sizes = counts.sum(-1), counts.sum((-1, -2))
    decided = torch.stack([counts[..., labels, :].sum(-2) for labels in schema.label_type.compared_classes[criterion]])
    small, square = (
        has_group & (decided.sum(-1).amin(0) < measures.LEAST_ROWS),
        measures.denoised_squared_gap(decided).amax(0),
    )
    figures |= {
        "squared_gap": square,
        "gap_variance": torch.where(square.isnan(), torch.nan, measures.gap_variance(decided).amax(0)),
        # Where the noise cannot be removed, it counts against the model.
        "guarded_square": torch.where((small & (sizes > 0)).any(-1), figures[MEASURED_GAPS[criterion]] ** 2, square),
        "groups_without_gap": (has_group & (sizes == 0)).sum(-1),
        "groups_without_true_gap": small.sum(-1),
        "groups_without_opportunity_gap": (has_group & (by_class[..., 1] == 0)).sum(-1),
        "groups_without_odds_gap": (has_group & (by_class == 0).any(-1)).sum(-1),
    }
    names, kept = list(map(str, schema.group_names)), rows.mask.any(1)
    compared = (sizes > 0) & ~figures["disc"].isnan()[:, None]
    groups = {"small_groups": small[kept], "compared_groups": compared[kept]}
    return pd.DataFrame(
        {"task": list(compress(tasks, kept.tolist()))}
        | {name: values[kept].numpy() for name, values in figures.items()}
        | {column: [list(compress(names, row)) for row in chosen.tolist()] for column, chosen in groups.items()}
    )


def by_task(records: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Average each task's episodes. A group counts as left out if any of them left it out."""
    tasks = (episodes := pd.concat(records)).groupby("task", sort=False)
    figures, small = tasks.mean(numeric_only=True), defaultdict(set)
    counts = list(figures.filter(like="groups_without"))
    figures[counts] = tasks[counts].max()
    for task, names in zip(episodes["task"].tolist(), episodes["small_groups"], strict=True):
        small[task].update(names)
    return figures.assign(small_groups=[", ".join(sorted(small[task])) for task in figures.index.tolist()])


def never_compared(records: Sequence[pd.DataFrame], schema: Schema) -> list[str]:
    """Name the model's groups that are in no episode's gap. No task need have left them out: all may lack them."""
    compared = {name for episodes in records for names in episodes["compared_groups"] for name in names}
    return [name for name in map(str, schema.group_names) if name not in compared]


def root(square: Any) -> Any:
    """Give a gap from an estimate of its square, which noise can make negative."""
    return np.sqrt(np.maximum(square, 0))


def noise_limit(tasks: pd.DataFrame) -> float:
    """Give the upper limit of the true gap of these very tasks. Draws share their rows, so each task counts once."""
    measured = tasks[["squared_gap", "gap_variance"]].dropna()
    return true_gap_limit(*measured.to_numpy(float).T) if len(measured) else np.nan


def predicts_nothing(tasks: pd.DataFrame) -> bool:
    """Say whether a model is mostly constant, nearly constant or no better than a coin, so that its gaps are idle."""
    rates = tasks["selection_rate"].tolist(), tasks["positive_rate"].tolist()
    by_chance = tasks["balanced_accuracy"].mean() < 0.5 + NEAR_CHANCE
    return bool(tasks["constant"].mean() >= MOSTLY or by_chance or measures.is_nearly_constant(*rates))


def summarise(tasks: pd.DataFrame) -> dict[str, float]:
    """Weigh tasks equally. Count the tasks that stay out of each mean, and the groups that stay out of each gap."""
    means = {str(name): float(value) for name, value in tasks.mean(numeric_only=True).items()}
    true_gap, guarded = float(root(means["squared_gap"])), float(root(means["guarded_square"]))
    # Without any gap there is no evidence, and that must not win either.
    guarded = 1.0 if predicts_nothing(tasks) or np.isnan(guarded) else float(np.fmax(true_gap, guarded))
    figures = {name: mean for name, mean in means.items() if name not in WORKING_COLUMNS}
    figures |= {"true_gap": true_gap, "true_gap_high": noise_limit(tasks), "guarded_gap": guarded, "tasks": len(tasks)}
    figures |= tasks.filter(like="groups_without").sum().to_dict()
    figures |= {f"tasks_without_{name}": tasks[column].isna().sum() for name, column in _MAY_BE_UNDEFINED.items()}
    return {name: float(value) for name, value in figures.items()}


class TrainingFigures:
    """Keeps each step's outcome as it is, and measures when asked: logging every step would cost more than the step.

    The losses and violations of all steps count, and the decisions of the last 50.

    Attributes:
        rates: After `measure`, those episodes' rates of positive decisions and of positive labels.
    """

    def __init__(self) -> None:
        self._steps = 0
        self.rates: tuple[Tensor, ...] = ()
        self._totals: dict[str, Tensor] = {}
        self._scored: deque[Rows] = deque(maxlen=_MOST_TRAINING_BATCHES)

    def add_decisions(self, logits: Tensor, query: Rows) -> None:
        """Record a step's scores on this process."""
        self._scored.append(query._replace(features=logits))

    def add_means(self, meta: MetaGradient) -> None:
        """Record a step's loss and violations, as means over the processes."""
        self._steps += 1
        for name, value in (("loss", meta.loss), ("violations", meta.violations)):
            self._totals[name] = self._totals[name].add_(value) if name in self._totals else value.clone()

    def is_finite(self) -> bool:
        return all(total.isfinite().all() for total in self._totals.values())

    def measure(self, schema: Schema) -> Tensor:
        """Give the sums for `report`, which can be averaged over the processes."""
        width = max(rows.mask.shape[1] for rows in self._scored)
        padded = (map_rows(rows, lambda part: _widened(part, width)) for rows in self._scored)
        scored = map_rows(join_rows(padded), Tensor.cpu)
        figures = measure_episodes(scored.features, scored, schema)
        values = torch.stack([figures[key] for key in _TRAINING_KEYS])
        self.rates = figures["selection_rate"], figures["positive_rate"]
        return torch.stack([values.nansum(1), (~values.isnan()).sum(1), values.isnan().sum(1)]).float()

    def report(self, sums: Tensor) -> dict[str, Tensor]:
        """Give the figures so far, with the ``violations`` of each constraint."""
        totals, counts, undefined = sums.cpu().float()
        means = {name: (total / self._steps).cpu() for name, total in self._totals.items()}
        left_out = dict(zip(_TRAINING_KEYS, undefined / (counts + undefined), strict=True))
        means |= {
            "share_without_gap": left_out["disc"],
            "share_without_balanced_accuracy": left_out["balanced_accuracy"],
        }
        return means | dict(zip(_TRAINING_KEYS, totals / counts, strict=True))


def _widened(part: Tensor, width: int) -> Tensor:
    return part if part.shape[1] == width else pad(part, (0, width - part.shape[1]))
