"""Which periods an audit must hide, so that no figure of a few people can be worked out by subtracting.

A task's periods are joined into blocks, in each of which every group has enough people or none. A running total is
shown only at the end of a block, and a period's own figures only if it is a block alone. So whatever is shown, the
totals of all periods too, is a sum of whole blocks.

The first attribute has blocks of its own. The others share blocks that are made up of those, and that have enough
people in every intersection.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.figures import Tables
from lightning_fairmeta.auditing.redaction import Redaction
from lightning_fairmeta.auditing.rows import CountedRows
from lightning_fairmeta.auditing.running import OF_KNOWN_GROUPS
from lightning_fairmeta.auditing.suppression import cell_keys, count_people_by
from lightning_fairmeta.core.sums import PARITY

_ROUNDING = 1e-9
_NO_FIGURES = ["task", "attribute", "period", "version", "capacity", "direction"]


class _Sets(NamedTuple):
    """Sets of people, each of one task. All but ``tasks`` are (sets, periods).

    Attributes:
        present: Whether the period needs enough people.
        distinct: The people in each period.
        shares: The same, where somebody who is in several periods is shared by them.
    """

    tasks: np.ndarray
    present: np.ndarray
    distinct: np.ndarray
    shares: np.ndarray


def find_block_ends(
    rows: CountedRows, redactions: Sequence[Redaction], criterion: str, periods: int
) -> list[np.ndarray]:
    """Return for each attribute, as (tasks, periods), whether a block ends with that period."""
    cells = rows.cells
    groupings = [redaction.attribute.codes for redaction in redactions]
    is_shown = [
        cells["decision"].notna().to_numpy()
        & (groups >= 0)
        & ~np.isin(cell_keys(cells["task"], groups), redaction.groups.at_tasks)
        for groups, redaction in zip(groupings, redactions, strict=True)
    ]
    strata = _strata(cells, groupings[0], criterion, rows.min_cell)
    atoms = _codes(cells["task"], strata, *groupings)

    def block_ends(chosen: np.ndarray, sets: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        counted = _count_largest_atoms(cells[chosen], _codes(sets[chosen]), _codes(atoms[chosen]), periods)
        return _block_ends(counted, allowed, rows.min_cell)

    anywhere = np.ones((len(rows.tasks), periods), dtype=bool)
    ends = [block_ends(is_shown[0], _codes(cells["task"], strata, groupings[0]), anywhere)]
    if len(redactions) > 1:
        ends += [block_ends(np.any(is_shown, axis=0), atoms, ends[0])] * (len(redactions) - 1)
    return ends


def _codes(*columns: pd.Series | np.ndarray) -> np.ndarray:
    table = pd.DataFrame(dict(enumerate(map(np.asarray, columns))))
    return table.groupby(list(table)).ngroup().to_numpy()


def _strata(cells: pd.DataFrame, groups: np.ndarray, criterion: str, min_cell: int) -> np.ndarray:
    """Return each cell's stratum by label, wherever the shown figures could isolate the rows of one such stratum."""
    labels = cells["label"].fillna(-1).to_numpy()
    # Where whole periods have labels but for a few rows, the labelled rows less those periods leave these few.
    has_label = labels >= 0
    by_period = pd.DataFrame({"with": cells["rows"] * has_label, "without": cells["rows"] * ~has_label})
    keys = cell_keys(cells["task"], groups)
    by_period = by_period.groupby([keys, cells["period"].to_numpy()]).sum()
    strays = by_period.min(axis=1).groupby(level=0).sum()
    is_exposed = (strays < min_cell) & (by_period.groupby(level=0).sum().min(axis=1) >= min_cell)
    strata = has_label & is_exposed[keys].to_numpy()
    if criterion == PARITY:
        return strata
    return _codes(strata, labels == 1 if criterion == "equal_opportunity" else labels)


def _count_largest_atoms(cells: pd.DataFrame, sets: np.ndarray, atoms: np.ndarray, periods: int) -> _Sets:
    """Count each set by its largest atom.

    The totals by atom are shown as well. A reader could subtract them from a block, unless one atom is large in all.
    """
    num_sets = sets.max(initial=-1) + 1
    sizes = pd.Series(np.bincount(atoms, cells["rows"])[atoms])
    is_largest = atoms == atoms[sizes.groupby(sets).idxmax().to_numpy(dtype=int)][sets]
    places = sets * periods + cells["period"].to_numpy()

    def people(within: np.ndarray) -> np.ndarray:
        found = count_people_by(cells.assign(task=within)[is_largest], places[is_largest], ["task"])
        return np.pad(found, (0, num_sets * periods - len(found))).reshape(num_sets, periods)

    tasks = np.zeros(num_sets, dtype=int)
    tasks[sets] = cells["task"]
    present = np.bincount(places, minlength=num_sets * periods).reshape(num_sets, periods) > 0
    return _Sets(tasks, present, people(places), people(sets))


def _block_ends(sets: _Sets, allowed: np.ndarray, min_cell: int) -> np.ndarray:
    """End each block as soon as it has enough people, and the periods after it have too."""

    def lacks_people(present: np.ndarray, distinct: np.ndarray, shares: np.ndarray) -> np.ndarray:
        is_small = present & (np.maximum(distinct, shares) + _ROUNDING < min_cell)
        return np.bincount(sets.tasks, is_small, len(allowed)) > 0

    joins = np.logical_or, np.maximum, np.add
    counts = sets[1:]
    from_here_on = [join.accumulate(count[:, ::-1], axis=1)[:, ::-1] for join, count in zip(joins, counts, strict=True)]
    block = [np.zeros_like(count[:, 0]) for count in counts]
    ends = allowed.copy()
    for period in range(allowed.shape[1] - 1):
        block = [join(so_far, count[:, period]) for join, so_far, count in zip(joins, block, counts, strict=True)]
        ends[:, period] &= ~lacks_people(*block) & ~lacks_people(*(rest[:, period + 1] for rest in from_here_on))
        block = [so_far * ~ends[sets.tasks, period] for so_far in block]
    return ends


def without_small_periods(tables: Tables, ends: np.ndarray, recent_starts: np.ndarray, min_cell: int) -> Tables:
    """Empty the figures that are not of whole blocks, in the tables of one attribute."""
    begins = np.roll(ends, 1, axis=1)
    periods = tables.periods.astype(dict.fromkeys(tables.periods.filter(regex="rows$"), "Int64"))
    if min_cell > 1:
        for name in periods.filter(like=OF_KNOWN_GROUPS):
            periods[name.removesuffix(OF_KNOWN_GROUPS)] = periods[name]
    totals = periods.filter(regex="^total_").columns
    is_hidden = ~(begins & ends).ravel()
    periods.loc[is_hidden, periods.columns.difference([*_NO_FIGURES, *totals])] = np.nan
    periods.loc[~ends.ravel(), totals] = np.nan
    periods["hidden"] = is_hidden

    cuts_a_block = ~begins[np.arange(len(ends)), recent_starts]
    recent = tables.tasks.filter(regex="^recent_(gap|.*_ratio)").columns
    tasks = tables.tasks.copy()
    tasks.loc[cuts_a_block, recent] = np.nan
    overall = tables.overall.copy()
    # With a group hidden at some task, the overall figures may be of everybody, whose periods are not in blocks.
    if cuts_a_block.any() or tables.groups["rows"].isna().any() or tables.groups["labelled_rows"].isna().any():
        overall[recent] = tasks[recent] if len(tasks) == 1 else np.nan
    return tables._replace(tasks=tasks, overall=overall, periods=periods)
