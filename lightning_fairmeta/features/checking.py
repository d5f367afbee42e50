"""The check of new rows against what a model saw, task by task.

A task's rows are set against those that it adapted on, or else against the training tasks. A column is broken where a
symptom is both gross and far beyond chance. Lesser changes are drift, which an audit reports.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from lightning_fairmeta.core.codebook import CodedColumn
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.features import profile
from lightning_fairmeta.features.encoding import Column, ReadColumn
from lightning_fairmeta.features.profile import Share, Usual
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.processes import in_threads

# The chance that unchanged rows are refused, over all their tasks and columns.
_FALSE_REFUSALS = 1e-4
# Any symptom is taken to have this share, since cells of real tables go wrong together.
_LEAST_USUAL_SHARE = 0.005
_MOST_NAMED = 5


class Symptom(NamedTuple):
    """One way in which a column breaks.

    Attributes:
        least_cells: Fewer cells than this are a few odd ones.
        limit: Maps the usual share of such cells to the share above which the column is broken. It is nondecreasing.
    """

    words: str
    advice: str
    least_cells: int
    limit: Callable[[Any], np.ndarray]


def _most(usual: np.ndarray) -> np.ndarray:
    """Return the share at which half of the usually sound cells, and a quarter of all, have the symptom."""
    return np.maximum((1 + usual) / 2, usual + 0.25)


def _more_than_a_few(usual: np.ndarray) -> np.ndarray:
    return 2 * usual + 0.04


def _nearly_all(share: float, if_at_most: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda usual: np.where(usual <= if_at_most, share, 1)


_UNIT = "Check its unit, and decimal="
_FILLED_IN = "Empty the cells that were only filled in"
_SCALE = "Check that the same model scored these rows, for the same label and on the same scale"
_SYMPTOMS = {
    "empty": Symptom("is empty", "Fill it in", 5, _most),
    "unseen": Symptom("holds values that training did not", "Spell them as training did", 5, _most),
    "small": Symptom("is far smaller than in training", _UNIT, 5, _most),
    "large": Symptom("is far larger than in training", _UNIT, 5, _most),
    "wild": Symptom(
        "is far outside its range in training", "Check its unit, and empty any code for missing", 5, _more_than_a_few
    ),
    "zero": Symptom("is 0, as it never was before,", _FILLED_IN, 20, _nearly_all(0.9, if_at_most=_LEAST_USUAL_SHARE)),
    "constant": Symptom("has stopped varying", _FILLED_IN, 50, _nearly_all(0.99, if_at_most=0.01)),
    "probability": Symptom("looks like probabilities, unlike before,", _SCALE, 5, _nearly_all(0.99, if_at_most=0.9)),
    "decision": Symptom("is 0 or 1, like a decision,", _SCALE, 5, _nearly_all(0.99, if_at_most=0.5)),
    "repeated": Symptom("has stopped varying", _SCALE, 20, _nearly_all(0.99, if_at_most=0.05)),
    "low": Symptom("is in the lowest quarter of the earlier scores", _SCALE, 50, _nearly_all(0.97, if_at_most=0.45)),
    "high": Symptom("is in the highest quarter of the earlier scores", _SCALE, 50, _nearly_all(0.97, if_at_most=0.45)),
}
# A task may have adapted in one month, and so have seen less of these than it will.
_SEASONAL = ("zero", "constant")
_SHOWN_WITH_EXAMPLE = ("unseen", "small", "large", "wild")
_WARNED_OF = ("empty", "unseen", "wild")


class Fault(NamedTuple):
    """A symptom in one column, at the tasks of these keys. It has ``hits`` of their ``cells``."""

    column: str
    symptom: str
    tasks: list[str]
    hits: int
    cells: int


class RowCheck:
    """Counts the profiles of a table's tasks, a part at a time, and says what is broken in them.

    Attributes:
        names: The names of the tasks counted so far, by key.
        profiles: The tasks' profiles, by key.
        uses_group: Whether a prediction rests on the protected column, which is the last of a profile.
    """

    def __init__(self, schema: Schema, uses_group: bool = False) -> None:
        self.columns, self.usual = schema.profiled
        self.uses_group = uses_group
        self._has_estimator = schema.estimator is not None
        self.names: dict[str, Any] = {}
        self.profiles: dict[str, np.ndarray] = {}
        self._examples: dict[tuple[str, str], pd.Series] = {}

    def add(self, read: Sequence[ReadColumn], tasks: CodedColumn) -> None:
        """Count some rows. They may lack the last columns, as tensors and rows without a group do."""
        codes = tasks.codes + 1
        keys = ["", *tasks.keys]

        def count_column(place: int) -> np.ndarray:
            column = self.columns[place]
            if place >= len(read):
                return np.zeros((len(keys), profile.size_of(column)), dtype=int)
            marks = profile.marked(column, self.usual[place], read[place].values)
            self._keep_examples(column, read[place].cells, marks, codes)
            return profile.count(column, read[place].values, marks, codes, len(keys))

        counts = in_threads(count_column, range(len(self.columns)), len(codes) * len(read))
        self.names |= zip(tasks.keys, tasks.names, strict=True)
        for key, task_profile in zip(keys, np.concatenate(counts, axis=1), strict=True):
            if task_profile.any():
                self.profiles[key] = self.profiles.get(key, 0) + task_profile

    def _keep_examples(self, column: Column, cells: pd.Series, marks: dict[str, np.ndarray], tasks: np.ndarray) -> None:
        """Keep an odd cell of each kind, from the task that has the most."""
        for name in marks.keys() & _SHOWN_WITH_EXAMPLE:
            if (column.name, name) not in self._examples and marks[name].any():
                of_worst_task = tasks == np.bincount(tasks[marks[name]]).argmax()
                self._examples[column.name, name] = cells.iloc[[(marks[name] & of_worst_task).argmax()]]

    def _shares(self, profiles: Sequence[np.ndarray]) -> list[tuple[Column, Usual, dict[str, Share]]]:
        parts = profile.by_column(self.columns, np.array(profiles))
        found = [
            (column, usual, profile.shares(column, counts))
            for column, usual, counts in zip(self.columns, self.usual, parts, strict=True)
        ]
        if self._has_estimator:
            # It is known to be the same model, so only its inputs can be broken.
            found = [(column, usual, shares) for column, usual, shares in found if not isinstance(column, ScoreColumn)]
        return found if self.uses_group else found[:-1]

    def faults(self, earlier: Mapping[str, np.ndarray] | None = None) -> list[Fault]:
        """Find the broken columns. ``earlier`` has the profiles of the rows that some of the tasks adapted on."""
        if not self.profiles:
            return []
        keys = np.array(list(self.profiles))
        now = list(self.profiles.values())
        before = [(earlier or {}).get(key, np.zeros_like(now[0])) for key in self.profiles]
        significance = _FALSE_REFUSALS / (len(keys) * len(self.columns))
        faults = []
        for (column, usual, shares), (_, _, shares_before) in zip(self._shares(now), self._shares(before), strict=True):
            for name, share in shares.items():
                if not (share.hits > _SYMPTOMS[name].limit(_LEAST_USUAL_SHARE) * share.cells).any():
                    continue
                expected = _expected_share(usual, name, shares_before[name])
                is_broken = _are_broken(_SYMPTOMS[name], share, expected, significance)
                if isinstance(column, ScoreColumn) and name == "wild":
                    # The score decides, so even a task of one row must be on its scale.
                    is_broken |= share.hits > _most(expected) * share.cells
                if is_broken.any():
                    hits = int(share.hits[is_broken].sum())
                    cells = int(share.cells[is_broken].sum())
                    faults.append(Fault(column.name, name, keys[is_broken].tolist(), hits, cells))
                    break
        return faults

    def refuse_faults(self, earlier: Mapping[str, np.ndarray] | None = None) -> None:
        """Refuse broken columns, and warn of a few cells of a kind that training never had."""
        faults = self.faults(earlier)
        if faults:
            said = [f"{self._worded(fault)}. {self._advice(fault)}." for fault in faults[:_MOST_NAMED]]
            if len(faults) > _MOST_NAMED:
                said.append(f"So it is with {counted(len(faults) - _MOST_NAMED, 'more column')}.")
            raise InputError(f"{' '.join(said)} If the rows are right as they are, pass check=False.")
        odd = self._odd_cells(earlier or {})
        if odd:
            warn(
                f"{'. '.join(map(self._worded, odd[:_MOST_NAMED]))}. The model takes an empty number for its mean, "
                "caps a far one, and counts any other such cell as none of the known values. Mend any slips."
            )

    def _odd_cells(self, earlier: Mapping[str, np.ndarray]) -> list[Fault]:
        if not self.profiles:
            return []
        now = np.sum(list(self.profiles.values()), axis=0)
        before = sum((earlier[key] for key in self.profiles if key in earlier), np.zeros_like(now))
        odd = []
        for column, usual, shares in self._shares([now, before]):
            for name, share in shares.items():
                hits_now, hits_before = share.hits
                if name in _WARNED_OF and hits_now and not hits_before and not usual.shares.get(name):
                    odd.append(Fault(column.name, name, [], int(hits_now), int(share.cells[0])))
        return odd

    def _advice(self, fault: Fault) -> str:
        scores = [column.name for column in self.columns if isinstance(column, ScoreColumn)]
        return _SCALE if fault.column in scores else _SYMPTOMS[fault.symptom].advice

    def _worded(self, fault: Fault) -> str:
        said = f"Column {fault.column!r} {_SYMPTOMS[fault.symptom].words}"
        said += f" in {fault.hits:,} of {counted(fault.cells, 'row')}"
        names = [self.names[key] for key in fault.tasks if key]
        if names and names != ["all"]:
            said += f" of {quoted(names, _MOST_NAMED)}"
        if (fault.column, fault.symptom) in self._examples:
            said += f", such as {_cell(self._examples[fault.column, fault.symptom])}"
        return said


def warn_of_wild_cells(schema: Schema, read: Sequence[ReadColumn]) -> None:
    """Name the numbers of a training table that lie so far out that they are capped."""
    said = []
    for column, usual, (cells, values) in zip(*schema.profiled, read, strict=False):
        wild = cells[usual.are_wild(values)]
        if len(wild):
            said.append(f"Column {column.name!r} is far out in {counted(len(wild), 'row')}, such as {_cell(wild)}.")
    if said:
        warn(f"{' '.join(said[:_MOST_NAMED])} Such cells are capped. Mend any slips, and name any code in missing=.")


def _cell(cells: pd.Series) -> str:
    return f"{quoted(cells.iloc[:1])} at index {quoted(cells.index[:1])}"


def _expected_share(usual: Usual, name: str, before: Share) -> np.ndarray:
    """Return each task's expected share: training's, clipped between its earlier share and a 99% bound on that."""
    # What an old file did not learn cannot be judged.
    of_training = usual.shares.get(name, 1.0)
    shown = before.hits / before.cells.clip(1)
    at_most = scipy.special.betaincinv(before.hits + 1, (before.cells - before.hits).clip(1e-9), 0.99)
    if name in _SEASONAL:
        at_most = np.ones_like(shown)
    return np.clip(of_training, shown, at_most).clip(_LEAST_USUAL_SHARE)


def _are_broken(symptom: Symptom, share: Share, expected: np.ndarray, significance: float) -> np.ndarray:
    """Mark the tasks whose share is above the symptom's limit, and significant in a one-sided binomial test."""

    def is_gross(hits: Any, cells: Any, usual: Any) -> Any:
        is_many = (hits >= symptom.least_cells) & (hits > symptom.limit(usual) * cells)
        return is_many & (scipy.special.bdtrc(hits - 1, cells, usual) < significance)

    is_broken = is_gross(share.hits, share.cells, expected)
    # Tasks that each have too few rows to show it may do so together.
    together = is_gross(share.hits.sum(), share.cells.sum(), np.average(expected, weights=share.cells))
    if together and not is_broken.any():
        return share.hits > 0
    return is_broken
