"""Feature columns that give another column away."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.data.kinds import Kind, as_numbers
from lightning_fairmeta.data.values import code_column
from lightning_fairmeta.errors import listing, notify

_SAMPLE = 5000
_LEAST_ROWS = 20


def revealed_share(column: pd.Series, kind: Kind, marked: np.ndarray) -> float:
    """Say how well one column tells the marked rows from the others: from 0 for not at all to 1 for wholly.

    A category predicts its majority, and a number is cut at its best threshold. The figure is the true positive
    rate minus the false positive rate. Categories of a row or two predict nothing.
    """
    if marked.all() or not marked.any():
        return 0.0
    weights = np.where(marked, 1 / marked.sum(), -1 / (~marked).sum())
    if kind == "category":
        codes = code_column(column).codes + 1
        return float(np.abs(np.bincount(codes, weights)[np.bincount(codes) >= 5]).sum() / 2)
    _, ranks = np.unique(as_numbers(column, kind), return_inverse=True)
    return float(np.abs(np.bincount(ranks, weights).cumsum()).max())


def notify_copies_of_label(
    frame: pd.DataFrame, kinds: Mapping[Any, Kind], targets: np.ndarray, rows: np.ndarray
) -> None:
    """Warn of features that alone decide the label in the given rows."""
    sample = np.random.default_rng(0).choice(rows, min(len(rows), _SAMPLE), replace=False)
    shares = {
        name: revealed_share(frame[name].iloc[sample], kind, targets[sample] == 1) for name, kind in kinds.items()
    }
    if len(sample) >= _LEAST_ROWS and (copies := [name for name, share in shares.items() if share > 0.98]):
        notify(
            f"Column {listing(copies)} alone gives the label away, so accuracy will look better than it is. "
            "If it is not known when a decision is made, leave it out with drop=."
        )
