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

from lightning_fairmeta.core import gaps
from lightning_fairmeta.core.codebook import places_by_code
from lightning_fairmeta.core.sums import GAP_NAMES, PARITY, GroupSums
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows, join_rows, map_rows
from lightning_fairmeta.functional.neighbours import (
    Neighbours,
    consistency,
    consistency_of_classes,
    neighbours_within_tasks,
)
from lightning_fairmeta.functional.primal_dual import MetaGradient
from lightning_fairmeta.labels import BINARY, LabelType
from lightning_fairmeta.processes import one_torch_thread

MOSTLY = 0.5
"""From this share of constant predictors on, a model's gaps say nothing in its favour."""
NEAR_CHANCE = 0.02
"""A balanced accuracy or a correlation within this of chance is that of guessing."""
WORKING_COLUMNS = ["squared_gap", "gap_variance", "guarded_square", "square_of_all_groups", "variance_of_all_groups"]
"""These serve the true gap and the guarded gap, and mean little for one task."""
_MAY_BE_UNDEFINED = {"gap": "parity_gap", "true_gap": "squared_gap"} | {
    name: name for name in ("opportunity_gap", "odds_gap", "balanced_accuracy", "correlation", "cons")
}
_NEIGHBOURS = 5
_MOST_TRAINING_BATCHES = 50
_OTHER = "_by_other_estimate"
_COUNTERS = ("tasks", "groups_", "share_without_")


def logged_key(split: str, name: str) -> str:
    """Return a figure's key. Those that count tasks, groups and episodes stand apart, under ``counts/``."""
    return f"counts/{split}/{name}" if name.startswith(_COUNTERS) else f"{split}/{name}"


class _Episodes:
    """The unmasked rows of some episodes, with their decisions added up by (episode, group)."""

    def __init__(self, logits: Tensor, rows: Rows, schema: Schema) -> None:
        self.label_type = schema.label_type
        self.shape = len(rows.mask), schema.num_groups
        self.logits = logits.double()
        self.rows = rows
        present = rows.mask.numpy()
        self.episodes = np.repeat(np.arange(len(present)), present.sum(1))
        self.groups = rows.groups.long().numpy()[present]
        self.targets = rows.targets.double().numpy()[present]
        self._present_logits = torch.from_numpy(self.logits.numpy()[present])
        self.decisions = self.label_type.decide(self._present_logits).double().numpy()
        self.sums = self._sum(self.decisions)

    def _sum(self, decisions: np.ndarray) -> GroupSums:
        return self.label_type.sum_decisions(decisions, self.targets, (self.episodes, self.groups), self.shape)

    def figures(self) -> dict[str, np.ndarray]:
        """Return each episode's figures, NaN where one is undefined."""
        label_type = self.label_type
        figures = {"loss": label_type.loss(self.logits, self.rows.targets, self.rows.mask).numpy()}
        figures |= label_type.performance(self.decisions, self.targets, (self.episodes,), self.shape[:1])
        figures["dbc"] = self._covariance()
        for criterion in label_type.criteria:
            figures[GAP_NAMES[criterion]] = gaps.gap(self.sums.compared(criterion).means, skip_lacking=True)
        of_decisions = label_type.variety_in(self.sums)
        of_labels = label_type.variety_in(self._sum(self.targets))
        figures["constant"] = (label_type.spread(of_decisions) <= 1e-6 * label_type.spread(of_labels)).astype(float)
        return figures | dict(zip(label_type.variety, (of_decisions, of_labels), strict=True))

    def _covariance(self) -> np.ndarray:
        scores = self.label_type.constrained(self._present_logits, "logit").numpy()
        index = self.episodes, self.groups, np.zeros_like(self.groups)
        return gaps.covariance(GroupSums.of_values(scores, index, (*self.shape, 1)).compared())

    def distribution_gaps(self) -> np.ndarray:
        """Return each episode's largest distance between two groups' distributions of numbers."""
        each = places_by_code(self.episodes, self.shape[0])[1:]
        return np.array([gaps.threshold_gap(self.decisions[rows], self.groups[rows]) for rows in each])


def neighbours_of(rows: Rows) -> Neighbours:
    """Find each episode's neighbours among its unmasked rows."""
    return neighbours_within_tasks(rows.features, rows.mask, _NEIGHBOURS)


def at_capacity(logits: Tensor, mask: Tensor, capacity: float) -> Tensor:
    """Shift each episode's logits, so that its highest rows are selected up to a share. A lottery settles ties."""
    lots = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    logits = logits.double() + 1e-9 * lots
    return logits - logits.where(mask, torch.nan).nanquantile(1 - capacity, dim=1, keepdim=True).nan_to_num()


def record_episodes(
    logits: Tensor,
    rows: Rows,
    schema: Schema,
    neighbours: Neighbours,
    tasks: Sequence[object],
    has_group: Tensor,
    criterion: str = PARITY,
) -> pd.DataFrame:
    """Return one record for each episode that has rows: its task, its figures, and the groups that they leave out.

    Args:
        has_group: (episodes, groups), whether the task has any row of the group, scored or not.
        criterion: That of the true gap and the guarded gap. Of two sets of labels, they take the larger gap.
    """
    label_type = schema.label_type
    episodes = _Episodes(logits, rows, schema)
    figures = episodes.figures()
    if label_type.has_favourable:
        figures["impact_ratio"] = gaps.impact_ratio(episodes.sums.compared().means, skip_lacking=True)
    if label_type.is_amount:
        figures["distribution_gap"] = episodes.distribution_gaps()
    similarity = consistency_of_classes if label_type.num_outputs > 1 else consistency
    figures["cons"] = similarity(label_type.decide(logits), neighbours, rows.mask).numpy()

    in_task = has_group.numpy()
    scored = episodes.sums.sizes > 0
    compared = episodes.sums.compared(criterion)
    small = in_task & (compared.rows.min(-2) < gaps.LEAST_ROWS)
    estimates = gaps.squared_gap_estimates(compared, label_type.num_outputs, gaps.LEAST_ROWS)
    of_all_groups = gaps.squared_gap_estimates(compared, label_type.num_outputs, least_rows=1)
    variance = gaps.widest_gap_variance(compared, label_type.num_outputs, gaps.LEAST_ROWS)
    figures["variance_of_all_groups"] = gaps.widest_gap_variance(compared, label_type.num_outputs, least_rows=1)
    noisy_square = figures[GAP_NAMES[criterion]] ** 2
    for suffix, square, square_of_all in zip(("", _OTHER), estimates, of_all_groups, strict=False):
        figures["squared_gap" + suffix] = square
        figures["gap_variance"] = np.where(np.isnan(square), np.nan, variance)
        # Where the noise cannot be removed, it counts against the model.
        figures["guarded_square" + suffix] = np.where((small & scored).any(-1), noisy_square, square)
        figures["square_of_all_groups" + suffix] = square_of_all

    left_out = {"gap": ~scored, "true_gap": small}
    for other in label_type.criteria[1:]:
        left_out[GAP_NAMES[other]] = episodes.sums.compared(other).lacking
    for name, absent in left_out.items():
        figures[f"groups_without_{name}"] = (in_task & absent).sum(-1)

    names = list(map(str, schema.group_names))
    kept = np.flatnonzero(scored.any(1))
    in_gap = ~compared.lacking
    groups = {"small_groups": small, "compared_groups": in_gap & (in_gap.sum(1, keepdims=True) > 1)}
    return pd.DataFrame(
        {"task": [tasks[episode] for episode in kept.tolist()]}
        | {name: values[kept] for name, values in figures.items()}
        | {column: [list(compress(names, row)) for row in chosen[kept]] for column, chosen in groups.items()}
    )


def by_task(records: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Average each task's episodes. A group counts as left out if any of them left it out."""
    episodes = pd.concat(records)
    tasks = episodes.groupby("task", sort=False)
    figures = tasks.mean(numeric_only=True)
    others = figures.filter(like=_OTHER)
    if len(others.columns):
        figures = figures.drop(columns=others.columns)
        others = others.rename(columns=lambda name: name.removesuffix(_OTHER))
        # Each estimate errs upward on average, so the one with the smaller mean is the closer.
        if others["squared_gap"].mean() < figures["squared_gap"].mean():
            figures[others.columns] = others
    counts = list(figures.filter(like="groups_without"))
    figures[counts] = tasks[counts].max()
    small = defaultdict(set)
    for task, names in zip(episodes["task"].tolist(), episodes["small_groups"], strict=True):
        small[task].update(names)
    return figures.assign(small_groups=[", ".join(sorted(small[task])) for task in figures.index.tolist()])


def never_compared(records: Sequence[pd.DataFrame], schema: Schema) -> list[str]:
    """Name the model's groups that are in no episode's gap. No task need have left them out: all may lack them."""
    compared = {name for episodes in records for names in episodes["compared_groups"] for name in names}
    return [name for name in map(str, schema.group_names) if name not in compared]


def root(square: Any) -> Any:
    """Return a gap from an estimate of its square, which noise can make negative."""
    return np.sqrt(np.maximum(square, 0))


def noise_limit(tasks: pd.DataFrame, label_type: LabelType = BINARY) -> float:
    """Return the upper limit of the true gap of these very tasks. Draws share their rows, so each task counts once."""
    limit = np.nan
    for columns in (["squared_gap", "gap_variance"], ["square_of_all_groups", "variance_of_all_groups"]):
        squares, variances = tasks[columns].dropna().to_numpy(float).T
        if len(squares):
            limit = np.fmax(limit, gaps.true_gap_limit(squares, variances, label_type.widest_gap))
    return float(limit)


def predicts_nothing(tasks: pd.DataFrame, label_type: LabelType = BINARY) -> bool:
    """Return whether a model is mostly constant, nearly constant or no better than chance, so its gaps are idle."""
    variety = (tasks[name].tolist() for name in label_type.variety)
    by_chance = tasks[label_type.measures[1]].mean() < label_type.chance + NEAR_CHANCE
    return bool(tasks["constant"].mean() >= MOSTLY or by_chance or label_type.is_nearly_constant(*variety))


def summarise(tasks: pd.DataFrame, label_type: LabelType = BINARY) -> dict[str, float]:
    """Weigh tasks equally. Count the tasks that stay out of each mean, and the groups that stay out of each gap."""
    means = {str(name): float(value) for name, value in tasks.mean(numeric_only=True).items()}
    # Small groups make the estimate noisy, so they may raise it and never lower it.
    true_gap = float(root(np.fmax(means["squared_gap"], means["square_of_all_groups"])))
    guarded = float(root(means["guarded_square"]))
    # Without any gap there is no evidence, and that must not win either.
    idle = predicts_nothing(tasks, label_type) or np.isnan(guarded)
    guarded = float(np.nanmax([true_gap, guarded, float(idle)]))
    figures = {name: mean for name, mean in means.items() if name not in WORKING_COLUMNS}
    # Only a comparison reports it, where the guarded gap beside it shows up a model that selects everybody.
    figures.pop("impact_ratio", None)
    figures |= {
        "true_gap": true_gap,
        "true_gap_high": noise_limit(tasks, label_type),
        "guarded_gap": guarded,
        "tasks": len(tasks),
    }
    figures |= tasks.filter(like="groups_without").sum().to_dict()
    figures |= {
        f"tasks_without_{name}": tasks[column].isna().sum()
        for name, column in _MAY_BE_UNDEFINED.items()
        if column in tasks
    }
    return {name: float(value) for name, value in figures.items()}


class TrainingFigures:
    """Keeps each step's outcome as it is, and measures when asked: logging every step would cost more than the step.

    The losses and violations of all steps count, and the decisions of the last 50.

    Attributes:
        rates: After `measure`, those episodes' figures of `LabelType.variety`.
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
        """Return the sums for `report`, which can be averaged over the processes."""
        width = max(rows.mask.shape[1] for rows in self._scored)
        with one_torch_thread():
            scored = map_rows(join_rows(_widened(rows, width) for rows in self._scored), Tensor.cpu)
            figures = _Episodes(scored.features, scored, schema).figures()
        self._keys = (*schema.label_type.measures, "dbc", "parity_gap")
        values = torch.from_numpy(np.stack([figures[key] for key in self._keys]))
        self.rates = tuple(torch.from_numpy(figures[name]) for name in schema.label_type.variety)
        return torch.stack([values.nansum(1), (~values.isnan()).sum(1), values.isnan().sum(1)]).float()

    def report(self, sums: Tensor) -> dict[str, Tensor]:
        """Return the figures so far, with the ``violations`` of each constraint."""
        totals, counts, undefined = sums.cpu().float()
        means = {name: (total / self._steps).cpu() for name, total in self._totals.items()}
        left_out = dict(zip(self._keys, undefined / (counts + undefined), strict=True))
        means |= {
            "share_without_gap": left_out["parity_gap"],
            f"share_without_{self._keys[1]}": left_out[self._keys[1]],
        }
        return means | dict(zip(self._keys, totals / counts, strict=True))


def _widened(rows: Rows, width: int) -> Rows:
    missing = width - rows.mask.shape[1]
    if not missing:
        return rows
    return map_rows(rows, lambda part: pad(part, (0, 0) * (part.ndim - 2) + (0, missing)))
