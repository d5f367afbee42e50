"""From scored episodes to the figures that are logged."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.functional.inner_loop import task_losses
from lightning_fairmeta.functional.neighbours import Neighbours, consistency, find_neighbours

MOSTLY = 0.5
"""From this share of constant predictors on, a model's gaps say nothing in its favour."""
_NEIGHBOURS = 5


def measure_episodes(logits: Tensor, rows: Rows, num_groups: int) -> dict[str, Tensor]:
    """Give each episode's figures, NaN where one is undefined. All tensors are on the CPU."""
    logits = logits.double()
    counts = measures.cell_counts(logits > 0, rows.targets, rows.groups, rows.mask, num_groups)
    return {
        "loss": task_losses(logits, rows),
        "accuracy": measures.accuracy(counts),
        "balanced_accuracy": measures.balanced_accuracy(counts),
        "dbc": measures.covariance(measures.group_sums(logits, rows.groups, rows.mask, num_groups)),
        "disc": measures.parity_gap(counts),
        "squared_gap": measures.denoised_squared_gap(counts.sum(-2)),
        "opportunity_gap": measures.opportunity_gap(counts),
        "odds_gap": measures.odds_gap(counts),
        "constant": measures.is_constant(counts).double(),
    }


def neighbours_of(rows: Rows) -> list[Neighbours | None]:
    """Find each episode's neighbours among its unmasked rows."""
    return [find_neighbours(own[mask], _NEIGHBOURS) for own, mask in zip(rows.features, rows.mask, strict=True)]


def record_episodes(
    logits: Tensor, rows: Rows, num_groups: int, neighbours: Sequence[Neighbours | None], tasks: Sequence[object]
) -> pd.DataFrame:
    """Give one record for each episode that has rows, with its task and its figures."""
    figures = measure_episodes(logits, rows, num_groups)
    episodes = zip(logits > 0, rows.mask, neighbours, strict=True)
    figures["cons"] = torch.stack([consistency(decisions[mask], near) for decisions, mask, near in episodes])
    kept = rows.mask.any(1).numpy()
    named = {"task": [task for task, keep in zip(tasks, kept, strict=False) if keep]}
    return pd.DataFrame(named | {name: values.numpy()[kept] for name, values in figures.items()})


def summarise(tasks: pd.DataFrame) -> dict[str, float]:
    """Weigh tasks equally. A task that lacks a figure stays out of its mean, and those without a gap are counted."""
    means = {str(name): float(value) for name, value in tasks.mean().items()}
    means["true_gap"] = float(np.sqrt(np.maximum(means.pop("squared_gap"), 0)))
    gap = means["disc"] if np.isnan(means["true_gap"]) else means["true_gap"]
    means["guarded_gap"] = 1.0 if means["constant"] >= MOSTLY else gap
    return means | {"tasks_without_gap": float(tasks["disc"].isna().sum())}
