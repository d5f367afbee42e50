"""What FairBatch adds to a run in Weights & Biases, through Lightning's logger."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_fairmeta._lightning import is_one_of
from lightning_fairmeta.fairbatch import measuring
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.measuring import FAVOURED, GAP_OF, RIGHT
from lightning_fairmeta.fairbatch.settings import Settings


def _loggers(trainer: Any) -> Iterator[Any]:
    return (logger for logger in trainer.loggers if trainer.is_global_zero and is_one_of(logger, "WandbLogger"))


def log_settings(trainer: Any, settings: Settings) -> None:
    """Add the callback's arguments to the run's config."""
    for logger in _loggers(trainer):
        logger.log_hyperparams({"fairbatch": asdict(settings) | {"max_gap": settings.bound}})


def log_summary(
    trainer: Any,
    settings: Settings,
    shares: dict[tuple[Any, Any], float],
    measured: dict[str, tuple[np.ndarray, CellLayout]],
    path: list[list[float]],
) -> None:
    """Log a table of the groups in each split that was ``measured``, and a plot of a path of (step, gap, accuracy)."""
    for logger in _loggers(trainer):
        records = [record for split, parts in measured.items() for record in _groups(split, *parts, shares)]
        logger.log_table("fairbatch/groups", list(records[0]), [list(record.values()) for record in records])
        if path:
            logger.log_image("fairbatch/trade_off", [_trade_off(settings, np.array(path), list(measured)[-1])])


def _groups(
    split: str, sums: np.ndarray, layout: CellLayout, shares: dict[tuple[Any, Any], float]
) -> Iterator[dict[str, Any]]:
    columns = {"rows": layout.sizes.sum(0), "accuracy": measuring.group_means(sums, RIGHT, layout)}
    if layout.positive is not None:
        columns["selection_rate"] = measuring.group_means(sums, FAVOURED, layout)
    recalls = zip(layout.labels, measuring.cell_means(sums, RIGHT), strict=True)
    columns |= {f"recall of {label}": recall for label, recall in recalls}
    for place, group in enumerate(layout.groups):
        share = sum(share for (_, own), share in shares.items() if own == group)
        figures = {name: float(column[place]) for name, column in columns.items()}
        yield {"split": split, "group": str(group), "share of a batch": float(share)} | figures


def _trade_off(settings: Settings, path: np.ndarray, split: str) -> Any:
    from matplotlib.figure import Figure

    steps, gaps, accuracies = path.T
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvline(settings.bound, color="grey", linestyle="--", label="max_gap")
    axes.plot(gaps, accuracies, color="lightgrey", zorder=1)
    figure.colorbar(axes.scatter(gaps, accuracies, c=steps, zorder=2), label="Step")
    gap = GAP_OF[settings.criterion].replace("_", " ").capitalize()
    axes.set(xlabel=gap, ylabel="Accuracy", xlim=(0, None), title=f"Accuracy against the gap, on {split} rows")
    axes.legend()
    return figure
