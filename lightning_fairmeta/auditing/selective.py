"""Finding tasks where having a label depends on the decision, so that no error rate can be measured."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.intervals import p_value_of_change
from lightning_fairmeta.core.sums import GroupSums, divide

# Labels are selective where the ratio of the two decisions' labelled shares is below this, and that is significant.
_LABELLED_RATIO = 0.8
_SIGNIFICANT = 0.001
# The z-score of that p-value.
_STANDARD_ERRORS = 3.3


def find_selective_labels(cells: pd.DataFrame, groupings: Sequence[np.ndarray]) -> dict[int, list[Caution]]:
    """Return the cautions of each task with selective labels, from the decided cells and each column's groups."""
    has_label = cells["label"].notna().to_numpy()
    if has_label.all() or not has_label.any():
        return {}
    found: dict[int, list[Caution]] = {}
    for groups in (-1, *groupings):
        keys, units = np.unique(cells["task"].to_numpy() * 2**32 + groups + 1, return_inverse=True)
        labelled, rows = _by_decision(has_label, units, cells)
        for unit, (of_others, of_selected) in _selective_units(labelled, rows):
            caution = Caution.of("selective_labels", of_selected=of_selected, of_others=of_others)
            found.setdefault(int(keys[unit] >> 32), [caution])

    # Whoever has a label, the selected should have a positive one more often than the others.
    known = cells[has_label]
    positive, rows = _by_decision(known["label"].to_numpy() == 1, known["task"].to_numpy(), known)
    rates = divide(positive, rows)
    for task in np.flatnonzero((rates[:, 0] > rates[:, 1]) & _differ(positive, rows)).tolist():
        if task in found:
            accuracy = (1 - rates[task, 0] + rates[task, 1]) / 2
            found[task].append(Caution.of("worse_than_chance", measure="mean accuracy by decision", figure=accuracy))
    return found


def find_selective_periods(cells: pd.DataFrame, groupings: Sequence[np.ndarray]) -> np.ndarray:
    """Mark the cells of each task's periods with selective labels. The arguments are as in `find_selective_labels`."""
    units = cells.groupby(["task", "period"]).ngroup()
    has_labels = (cells["label"].groupby(units).transform("count") > 0).to_numpy()
    found = find_selective_labels(cells.assign(task=units)[has_labels], [groups[has_labels] for groups in groupings])
    return units.isin(list(found)).to_numpy()


def _by_decision(chosen: np.ndarray, units: np.ndarray, cells: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Count the chosen rows and all rows, as (units, decisions)."""
    index = units, cells["decision"].to_numpy(dtype=int)
    sums = GroupSums.of_decisions(chosen, index, (units.max() + 1, 2), cells["rows"].to_numpy())
    return sums.sums[..., 0], sums.counts


def _differ(chosen: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return p_value_of_change(chosen[:, 0], rows[:, 0], chosen[:, 1], rows[:, 1]) < _SIGNIFICANT


def _selective_units(labelled: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the units whose labels are selective, alone or together, with each decision's share of labelled rows."""
    shares = divide(labelled, rows)
    differs = _differ(labelled, rows) & (shares.min(1) < _LABELLED_RATIO * shares.max(1))
    # A small task is selective too, if all rows of one decision have a label and none of the other.
    alone = differs | ((shares.min(1) == 0) & (shares.max(1) == 1) & (rows.min(1) > 2))
    for unit in np.flatnonzero(alone).tolist():
        yield unit, shares[unit]

    # The others are compared within units, by the test of Cochran, Mantel and Haenszel.
    others = ~alone & (rows.min(1) > 0)
    sizes = rows[others].sum(1)
    share = labelled[others].sum(1) / sizes
    weights = np.where((share > 0) & (share < 1), rows[others].prod(1) / sizes, 0)
    variance = weights @ (share * (1 - share) * sizes / (sizes - 1))
    totals = weights @ shares[others]
    if np.ptp(totals) > _STANDARD_ERRORS * np.sqrt(variance) and totals.min() < _LABELLED_RATIO * totals.max():
        for unit in np.flatnonzero(labelled.sum(1) < rows.sum(1)).tolist():
            yield unit, totals / weights.sum()
