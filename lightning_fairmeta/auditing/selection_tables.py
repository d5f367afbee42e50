"""An audit's rows for decisions of yes and no, in which people are selected or not."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing import intervals
from lightning_fairmeta.auditing.bounds import ROWS_TO_JUDGE, UNDECIDED, Bounds
from lightning_fairmeta.auditing.cautions import (
    CONSTANT,
    FOUR_FIFTHS,
    about_blanks,
    about_sizes,
    nearly_constant,
    nothing_to_compare,
)
from lightning_fairmeta.auditing.intervals import ENDS, with_limits
from lightning_fairmeta.errors import counted, quoted
from lightning_fairmeta.labels import BINARY

_PAIRS_AT_ONCE = 2**20
_OF_LABELS = {"opportunity_gap": "equal_opportunity", "odds_gap": "equalized_odds"}
Columns = dict[str, Any]


class SelectionTables:
    """A protected column or an intersection, at every task.

    Attributes:
        sizes: The number of groups that have rows at each task.
        unknown: Each task's rows without a group, by decision.
        blank: The rows without a decision, of each group in ``codes``.
    """

    def __init__(self, name: str, groups: list[Any], rows: pd.DataFrame, count: int, bounds: Bounds) -> None:
        self.name, self.names, self.bounds = name, np.array([*groups, None], dtype=object), bounds
        self.classes = BINARY.num_classes
        # After the labels come the rows without one, and last those without a decision.
        last = (self.classes + 1) * self.classes
        cell = (rows["label"].fillna(self.classes) * self.classes + rows["decision"]).fillna(last).astype(int)
        counts = rows["rows"].groupby([rows["task"], rows["group"], cell]).sum().unstack(fill_value=0)
        counts = counts.reindex(columns=range(last + 1), fill_value=0)
        tasks, codes = (counts.index.get_level_values(level).to_numpy() for level in (0, 1))
        cells = counts.to_numpy()[:, :-1].reshape(len(counts), -1, self.classes)
        self.unknown = np.zeros((count, self.classes), dtype=int)
        self.unknown[tasks[codes < 0]] = cells[codes < 0].sum(1)
        self.codes, self.cells, self.blank = codes[codes >= 0], cells[codes >= 0], counts.to_numpy()[codes >= 0, -1]
        self.sizes = np.bincount(tasks[codes >= 0], minlength=count)

    def _batches(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Give tasks that have equally many groups, with those groups' codes and counts. None counts as one empty."""
        starts, codes, blank = self.sizes.cumsum() - self.sizes, np.r_[self.codes, -1], np.r_[self.blank, 0]
        cells = np.concatenate([self.cells, np.zeros((1, *self.cells.shape[1:]), dtype=int)])
        for size in np.unique(self.sizes):
            tasks = np.flatnonzero(self.sizes == size)
            for batch in np.array_split(tasks, min(len(tasks), 1 + len(tasks) * size**2 // _PAIRS_AT_ONCE)):
                places = starts[batch, None] + np.arange(size) if size else np.full((len(batch), 1), -1)
                yield batch, codes[places], cells[places], blank[places]

    def tables(self, comparisons: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        groups, tasks = [], []
        for batch, codes, counts, blank in self._batches():
            of_groups, of_tasks = self._figures(counts, self.unknown[batch], comparisons)
            flat = {name: column.ravel() for name, column in of_groups.items()}
            keys = {"task": batch.repeat(codes.shape[1]), "attribute": self.name, "group": self.names[codes.ravel()]}
            groups.append(pd.DataFrame(keys | flat)[codes.ravel() >= 0])
            each = zip(self.names[codes], counts, self.unknown[batch], strict=True)
            of_tasks["cautions"] = [" ".join(self._cautions(*task)) for task in each]
            for place in np.flatnonzero(self._blanks_could_hide(counts, blank) & (of_tasks["verdict"] != "not met")):
                of_tasks["verdict"][place] = UNDECIDED
                said = about_blanks(self.names[codes[place]], counts[place].sum((1, 2)), blank[place])
                of_tasks["cautions"][place] = f"{said} {of_tasks['cautions'][place]}".strip()
            tasks.append(pd.DataFrame({"task": batch, "attribute": self.name} | of_tasks))
        return pd.concat(groups), pd.concat(tasks)

    def _figures(self, counts: np.ndarray, unknown: np.ndarray, comparisons: int) -> tuple[Columns, Columns]:
        """Take counts of (tasks, groups, label, decision). The columns that need labels come last."""
        bounds, decided, labelled = self.bounds, counts.sum(2), counts[:, :, : self.classes]
        rows, right = decided.sum(2), np.trace(labelled, axis1=2, axis2=3)
        rates = intervals.rate_columns(counts, bounds.confidence)
        favoured = intervals.favoured_counts(counts, bounds.adverse)
        ratios = intervals.group_ratios(favoured, bounds.confidence, comparisons)

        def gaps(criterion: str) -> tuple[np.ndarray, ...]:
            limits = intervals.gap_interval(counts, criterion, bounds.confidence, comparisons)
            return intervals.measured_gap(counts, criterion), *limits

        def accuracy(right: np.ndarray, known: np.ndarray) -> Columns:
            return {"labelled_rows": known, "accuracy": intervals.rates_of(np.stack([known - right, right], -1))}

        groups = {"rows": rows, "selected": decided[..., 1]} | {n: rates.pop(n) for n in list(rates)[: len(ENDS)]}
        groups |= with_limits("impact_ratio", ratios) | {"too_small": rows < ROWS_TO_JUDGE}
        groups |= accuracy(right, labelled.sum((2, 3))) | rates
        gap, ratio = gaps("demographic_parity"), [part.min(1) for part in ratios]
        verdicts = bounds.verdict((gap[1], gap[2]), (ratio[1], ratio[2]))
        verdicts[(verdicts == "met") & ~decided.sum(1).all(1)] = UNDECIDED
        tasks = {"rows": rows.sum(1), "unknown_rows": unknown.sum(1)} | with_limits("gap", gap)
        tasks |= with_limits("impact_ratio", ratio) | {"verdict": verdicts, "cautions": ""}
        tasks |= accuracy(right.sum(1), labelled.sum((1, 2, 3)))
        for name, criterion in _OF_LABELS.items():
            tasks |= with_limits(name, gaps(criterion))
        return groups, tasks

    def _blanks_could_hide(self, counts: np.ndarray, blank: np.ndarray) -> np.ndarray:
        """Say at which tasks some way to fill in the missing decisions would put a figure beyond its bound."""
        favoured = intervals.favoured_counts(counts, self.bounds.adverse)
        rows = (favoured.sum(-1) + blank).clip(1)
        least, most = (favoured[..., 1] / rows).min(1), ((favoured[..., 1] + blank) / rows).max(1)
        return blank.any(1) & (self.bounds.excess(most - least, least / most.clip(1e-12)) > 0)

    def _cautions(self, names: np.ndarray, counts: np.ndarray, unknown: np.ndarray) -> Iterator[str]:
        decided = counts.sum(1)
        if unknown.any():
            share = unknown[1] / unknown.sum()
            yield f"Left out: {counted(unknown.sum(), 'row')} of unknown group, selected at a rate of {share:.1%}."
        if len(names) < 2:
            yield nothing_to_compare(names[decided.any(1)])
            return
        if not decided.sum(0).all():
            yield CONSTANT
        else:
            yield from nearly_constant(counts, "decision")
            favoured = intervals.rates_of(intervals.favoured_counts(counts, self.bounds.adverse))
            if (nobody := favoured == 0).any():
                yield f"Nobody in {quoted(names[nobody])} got the favourable decision."
            least, most = np.nanmin(favoured), np.nanmax(favoured)
            lowest, highest = quoted([names[np.nanargmin(favoured)]]), quoted([names[np.nanargmax(favoured)]])
            if least < FOUR_FIFTHS * most - 1e-12:
                yield f"The impact ratio is under four fifths, for {lowest} against {highest}."
            elif self.bounds.adverse and 1 - least > 2 * (1 - most):
                yield (
                    f"The adverse decision is more than twice as common for {lowest} ({1 - least:.1%}) as for "
                    f"{highest} ({1 - most:.1%}), which the ratio of favourable decisions does not show."
                )
        yield from about_sizes(names, decided.sum(1), self.names[:-1])
