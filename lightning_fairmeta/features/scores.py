"""A column that holds the scores of the user's own model."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.tables.dialect import Notation
from lightning_fairmeta.tables.kinds import Kind, as_numbers, typed

_ROWS_TO_VARY = 20


def read_scores(column: pd.Series, notation: Notation) -> np.ndarray:
    """Give scores as they stand. None may be missing, since no decision could follow from it."""
    scores = as_numbers(
        typed(column, "number", notation, "A score must be a number. Mend those cells, or check decimal="), "number"
    )
    if (missing := np.isnan(scores)).any():
        raise InputError(
            f"The score {column.name!r} is missing in {counted(missing.sum(), 'row')}, at index "
            f"{quoted(column.index[missing], 5)}. Score those rows, or leave them out."
        )
    return scores


def _too_many(outside: Any, rows: Any) -> Any:
    return (2 * outside > rows) | (outside > 5 + rows / 20)


@dataclass(frozen=True)
class ScoreColumn:
    """Takes a score to its logit, in straight lines between ``scores`` and level beyond them."""

    name: str
    kind: Kind
    scores: list[float]
    logits: list[float]
    width: ClassVar[int] = 1

    def write(self, column: pd.Series, out: np.ndarray, notation: Notation) -> str | None:
        scores, low, high = read_scores(column, notation), self.scores[0], self.scores[-1]
        out[:, 0] = np.interp(scores, self.scores, self.logits)
        if _too_many(outside := ((scores < low) | (scores > high)).sum(), len(scores)):
            return (
                f"{self.name!r} lies outside its range in training, {low:.4g} to {high:.4g}, in "
                f"{counted(outside, 'row')}; check that the same model scored them, on the same scale"
            )
        if len(scores) >= _ROWS_TO_VARY and scores.min() == scores.max():
            return f"{self.name!r} is constant: the score is {scores[0]:g} in all {len(scores):,} rows"
        return None

    def far_tasks(self, column: pd.Series, tasks: np.ndarray, notation: Notation) -> list[int]:
        """Give the tasks on whose own rows `write` would remark."""
        scores = pd.Series(read_scores(column, notation))
        each, outside = scores.groupby(tasks), (~scores.between(self.scores[0], self.scores[-1])).groupby(tasks).sum()
        constant = (each.size() >= _ROWS_TO_VARY) & (each.min() == each.max())
        return list(outside.index[_too_many(outside, each.size()) | constant])

    def describe(self, place: int, mark: float) -> str:
        """Say which rows have a logit above a mark."""
        return f"are above {np.interp(mark, self.logits, self.scores):.4g}"
