"""The dashboard's panels, and which of them the logged keys fill."""

import re
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

Kind = Literal["curves", "cells", "bars", "scatter", "table", "media"]


class Panel(NamedTuple):
    """A panel with the keys that it shows. In `SECTIONS` they are regular expressions.

    A scatter plot has x and then y. ``cells`` are curves that keep their expression, since each table has other groups.
    """

    kind: Kind
    title: str
    keys: tuple[str, ...]


_LOADER = r"(/dataloader_idx_\d+)?"
_PART = r"(_part_\d+_of_\d+)?"
_MEASURED_GAPS = {"parity_gap": "Parity gap", "opportunity_gap": "Opportunity gap", "odds_gap": "Odds gap"}


def _curves(title: str, *names: str) -> Panel:
    return Panel("curves", title, tuple(f"(train|val)/{name}{_LOADER}" for name in names))


def _bars(title: str, *names: str) -> Panel:
    return Panel("bars", title, tuple(f"test/{name}{_LOADER}" for name in names))


def _of_fairbatch(title: str, *names: str) -> Panel:
    return Panel("curves", title, tuple(f"fairbatch/(.+/)?{name}" for name in names))


def _overview(split: str) -> list[Panel]:
    return [
        Panel("scatter", "Accuracy against the gap, by run", (f"{split}/guarded_gap", f"{split}/accuracy")),
        Panel("scatter", "Error against the gap, by run", (f"{split}/guarded_gap", f"{split}/rmse")),
        Panel("media", "The tasks with the widest gaps", (f"{split}/task_gaps",)),
        Panel("media", "Each task's trade-off", (f"{split}/trade_off",)),
        Panel("table", "Tasks", (f"{split}/tasks{_PART}",)),
    ]


SECTIONS = {
    "Accuracy against the gap": [
        *_overview("val"),
        Panel("media", "FairBatch's accuracy against the gap", ("fairbatch/trade_off",)),
        Panel("table", "Groups", ("fairbatch/groups",)),
    ],
    "Test tasks": [
        *_overview("test"),
        _bars("Accuracy", "accuracy", "balanced_accuracy"),
        _bars("Error", "rmse"),
        _bars("Gap without sampling noise", "true_gap", "true_gap_high", "guarded_gap"),
        _bars("Measured gaps", *_MEASURED_GAPS, "distribution_gap"),
    ],
    "Gaps": [
        _curves("Gap without sampling noise", "true_gap", "true_gap_high", "guarded_gap"),
        *(_curves(title, name) for name, title in _MEASURED_GAPS.items()),
        _curves("Distance between the groups' distributions", "distribution_gap"),
        _curves("Covariance of group and logit", "dbc"),
        _curves("Consistency", "cons"),
    ],
    "Learning": [
        _curves("Accuracy", "accuracy", "balanced_accuracy"),
        _curves("Error", "rmse"),
        _curves("Correlation with the label", "correlation"),
        _curves("Loss", "loss"),
        _curves("Selected rows and positive labels", "selection_rate", "positive_rate"),
        _curves("Spread of predictions and labels", "prediction_spread", "label_spread"),
        _curves("Episodes with one decision for all rows", "constant"),
        _curves("Largest multiplier", "multiplier"),
        _curves("Largest violation", "violation"),
    ],
    "FairBatch": [
        *(
            Panel("scatter", f"{title} and accuracy, by run", (f"fairbatch/val/{name}", "fairbatch/val/accuracy"))
            for name, title in _MEASURED_GAPS.items()
        ),
        *(_of_fairbatch(title, name) for name, title in _MEASURED_GAPS.items()),
        _of_fairbatch("Loss gap", "loss_gap"),
        _of_fairbatch("Standard error of the gap", "gap_error"),
        _of_fairbatch("Impact ratio", "impact_ratio"),
        _of_fairbatch("Accuracy", "accuracy", "fair_accuracy"),
        _of_fairbatch("Selected rows", "positive_rate"),
        _of_fairbatch("Memorising", "memorising"),
        Panel("cells", "Each cell's share of a batch", ("fairbatch/(.+/)?share/.+",)),
    ],
    "Audits": [
        Panel("media", "The audit's page", ("(.+/)?audit/page",)),
        Panel("table", "Audit", (f"(.+/)?audit/(tasks|groups|periods|drift){_PART}",)),
    ],
    "What the means leave out": [
        Panel("curves", "Tasks", ("counts/val/tasks", "counts/val/tasks_without_(true_)?gap")),
        Panel("curves", "Groups", ("counts/val/groups_without_(true_)?gap", "counts/val/groups_never_compared")),
    ],
}

KEYS_OF_A_PLAIN_FIT = {
    *(f"train/{name}" for name in ("loss", "accuracy", "balanced_accuracy", "parity_gap", "dbc", "multiplier")),
    *(f"val/{name}" for name in ("loss", "accuracy", "balanced_accuracy", "selection_rate", "positive_rate")),
    *(f"val/{name}" for name in (*_MEASURED_GAPS, "true_gap", "true_gap_high", "guarded_gap", "dbc", "cons")),
    *(f"val/{name}" for name in ("constant", "tasks", "task_gaps", "trade_off")),
    *(f"counts/val/{name}" for name in ("tasks", "tasks_without_gap", "tasks_without_true_gap")),
    *(f"counts/val/{name}" for name in ("groups_without_gap", "groups_without_true_gap", "groups_never_compared")),
}
"""What the panels show of ``fairmeta fit --config configs/wandb.yaml``, for a project without runs."""


def filled_by(logged: Collection[str]) -> dict[str, list[Panel]]:
    """Return the panels that have data under these keys, by section."""
    sections = {
        name: [filled for panel in panels for filled in _filled(panel, logged)] for name, panels in SECTIONS.items()
    }
    return {name: panels for name, panels in sections.items() if panels}


def _filled(panel: Panel, logged: Collection[str]) -> Iterator[Panel]:
    found = tuple(key for pattern in panel.keys for key in sorted(logged) if re.fullmatch(pattern, key))
    if panel.kind in ("table", "media"):
        yield from (panel._replace(keys=(key,)) for key in found)
    elif panel.kind == "scatter":
        if found == panel.keys:
            yield panel
    elif found:
        yield panel if panel.kind == "cells" else panel._replace(keys=found)
