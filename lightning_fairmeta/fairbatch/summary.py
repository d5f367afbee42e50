"""What the user is told of a whole run: warnings of a gap that is still open, and a summary in Weights & Biases."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta._lightning import is_one_of
from lightning_fairmeta.errors import in_words, warn
from lightning_fairmeta.fairbatch.cells import BY_LABEL, LEAST_SHOWN
from lightning_fairmeta.fairbatch.coding import places
from lightning_fairmeta.fairbatch.controller import Controller
from lightning_fairmeta.fairbatch.measurement import FAVOURED, GAP_OF, RIGHT, Measurement
from lightning_fairmeta.fairbatch.settings import Settings

_SHORT_RUN = 500
"""With fewer steps, the rule has had only a few updates."""
_SMALL_GROUP = 100
_MEMORISED = 0.98
_ONLY_IN_TRAINING = (
    "It looks closed on the rows that steered, which may be too few, or differ from the validation rows. Add rows of "
    "the smaller groups."
)


def logged(prefix: str, outputs: dict[str, dict[str, float]]) -> dict[str, float]:
    """Return the keys to log. Of several labels, each has its own figures, and the plain keys have the worst."""
    if "" in outputs:
        return {f"{prefix}/{key}": value for key, value in outputs[""].items()}
    figures = {f"{prefix}/{name}/{key}": value for name in outputs for key, value in outputs[name].items()}
    table = pd.DataFrame(list(outputs.values()))
    for key in table:
        if key in GAP_OF.values():
            figures[f"{prefix}/{key}"] = float(table[key].max(skipna=False))
        elif key in ("accuracy", "fair_accuracy", "impact_ratio"):
            figures[f"{prefix}/{key}"] = float(table[key].min(skipna=False))
    return figures


def warn_of_outcome(
    controller: Controller, output: str, steps: int, training: Measurement | None, validation: Measurement | None
) -> None:
    """Warn of a model that is constant or has memorised its rows, and of a gap that is still open."""
    if training is None:
        return
    settings = controller.settings
    subject = f"For the label {output!r}: " if output else ""
    if settings.is_trivial(training):
        warn(
            f"{subject}The model gave every row that FairBatch last measured, or nearly, the same decision, so it logs "
            "no gap. If you will decide at another probability than 0.5, give threshold= or capacity=. Otherwise "
            "train for longer, or check that forward= gives logits."
        )
    elif validation is None and not controller.is_misled and training.mean(RIGHT) > _MEMORISED:
        warn(
            f"{subject}The model is right on {training.mean(RIGHT):.1%} of its training rows, so FairBatch's gaps "
            "there may say little about new rows. Give it val_groups=, and a validation loader."
        )
    in_training = _open_gap(settings, training, "held-out" if controller.is_misled else "training")
    in_validation = None if validation is None else _open_gap(settings, validation, "validation")
    if in_training or in_validation:
        remedies = " ".join(_remedies(controller, steps)) if in_training else _ONLY_IN_TRAINING
        default = "Train for longer, and keep the checkpoint with the best fairbatch/val/fair_accuracy."
        warn(f"{subject}{in_validation or in_training} {remedies or default}")


def _open_gap(settings: Settings, measured: Measurement, split: str) -> str | None:
    """Describe the criterion's gap, if that is above its bound by more than its standard error."""
    gap = measured.gap(settings.criterion)
    if np.isnan(gap):
        return None
    error = measured.standard_error(settings.criterion)
    if gap - error <= settings.bound:
        return None
    name = in_words(GAP_OF[settings.criterion])
    return f"The {name} is still open: {gap:.3f} ± {error:.3f} on {split} rows, against max_gap={settings.bound:g}."


def _remedies(controller: Controller, steps: int) -> Iterator[str]:
    """Yield what to change, by what held this run back."""
    layout = controller.layout
    sizes = layout.sizes if controller.settings.criterion in BY_LABEL else layout.sizes.sum(0)
    small = (sizes < _SMALL_GROUP) & (layout.sizes > 0)
    if controller.settings.published:
        yield "The published rule needs hundreds of epochs, so try the default one."
    if steps < _SHORT_RUN:
        yield f"{steps:,} steps are few: train for longer, in smaller batches, or at a higher rate."
    if small.any():
        yield f"Merge small groups or add rows, for {layout.where(small)}."
    if controller.rule.at_bound(controller.state).any():
        yield "The shares can move no further, so give the model features that tell the groups apart."
    if controller.state.get("direction") == 0:
        yield "The model's own constraint undid every change of the shares, so tighten that and leave FairBatch out."


def _loggers(trainer: Any) -> list[Any]:
    return [logger for logger in trainer.loggers if trainer.is_global_zero and is_one_of(logger, "WandbLogger")]


def log_settings(trainer: Any, settings: Settings) -> None:
    """Add the callback's arguments to the run's config."""
    for logger in _loggers(trainer):
        logger.log_hyperparams({"fairbatch": asdict(settings) | {"max_gap": settings.bound}})


def log_summary(
    trainer: Any,
    settings: Settings,
    splits: list[tuple[str, Measurement, dict[tuple[Any, Any], float]]],
    path: list[list[float]],
) -> None:
    """Log a table of the groups in each split with its shares, and a plot of a path of (step, gap, accuracy)."""
    for logger in _loggers(trainer):
        records = [record for split in splits for record in _group_records(*split)]
        if records:
            logger.log_table("fairbatch/groups", list(records[0]), [list(record.values()) for record in records])
        if path and splits:
            # The last split's name may end in that of a label.
            last_split = splits[-1][0].split()[0]
            logger.log_image("fairbatch/trade_off", [_trade_off(settings, np.array(path), last_split)])


def _group_records(split: str, measured: Measurement, shares: dict[tuple[Any, Any], float]) -> Iterator[dict[str, Any]]:
    """Yield each group's figures, without those of so few rows that they would be about a person."""
    layout = measured.layout
    is_small = (layout.sizes > 0) & (layout.sizes < LEAST_SHOWN)
    columns = {"rows": layout.sizes.sum(0), "accuracy": measured.group_means(RIGHT)}
    if layout.positive is not None:
        columns["selection_rate"] = measured.group_means(FAVOURED)
    # With the group's accuracy, its other recalls would give a small cell's away.
    for label, recalls in zip(layout.labels, measured.cell_means(RIGHT), strict=True):
        columns[f"recall of {label}"] = np.where(is_small.any(0), np.nan, recalls)
    groups_of_shares = places([group for _, group in shares], layout.groups)
    for place in np.flatnonzero(layout.sizes.sum(0) >= LEAST_SHOWN):
        share = np.array(list(shares.values()))[groups_of_shares == place].sum()
        figures = {name: float(column[place]) for name, column in columns.items()}
        yield {"split": split, "group": str(layout.groups[place]), "share of a batch": float(share)} | figures


def _trade_off(settings: Settings, path: np.ndarray, split: str) -> Any:
    from matplotlib.figure import Figure

    steps, gaps, accuracies = path.T
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvline(settings.bound, color="grey", linestyle="--", label="max_gap")
    axes.plot(gaps, accuracies, color="lightgrey", zorder=1)
    figure.colorbar(axes.scatter(gaps, accuracies, c=steps, zorder=2), label="Step")
    gap = in_words(GAP_OF[settings.criterion]).capitalize()
    axes.set(xlabel=gap, ylabel="Accuracy", xlim=(0, None), title=f"Accuracy against the gap, on {split} rows")
    axes.legend()
    return figure
