"""A column that holds the scores of the user's own model."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.features.columns import plain_number
from lightning_fairmeta.tables.dialect import Notation
from lightning_fairmeta.tables.kinds import Kind, as_numbers, typed


def read_scores(column: pd.Series, notation: Notation) -> np.ndarray:
    """Return scores as they stand. None may be missing, since no decision could follow from it."""
    advice = "A score must be a number. Mend those cells, or check decimal="
    scores = as_numbers(typed(column, "number", notation, advice), "number")
    missing = np.isnan(scores)
    if missing.any():
        raise InputError(
            f"The score {column.name!r} is missing in {counted(missing.sum(), 'row')}, at index "
            f"{quoted(column.index[missing], 5)}. Score those rows, or leave them out."
        )
    return scores


@dataclass(frozen=True)
class ScoreColumn:
    """Maps a score to its logit by linear interpolation between ``scores``, and is constant beyond them."""

    name: str
    kind: Kind
    scores: list[float]
    logits: list[float]
    width: ClassVar[int] = 1

    @cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.scores), np.array(self.logits)

    def read(self, column: pd.Series, notation: Notation) -> np.ndarray:
        return read_scores(column, notation)

    def read_ordinary(self, cell: Any) -> float | None:
        """Return what `read` would, or None for a cell that needs parsing or is missing."""
        score = plain_number(cell)
        return None if score is None or math.isnan(score) else score

    def standardise(self, scores: np.ndarray) -> np.ndarray:
        return np.interp(scores, *self._curve)

    def write(self, scores: np.ndarray, out: np.ndarray) -> None:
        out[:, 0] = self.standardise(scores)

    def describe(self, mark: float) -> str:
        """Say which rows have a logit above a mark."""
        return f"are above {np.interp(mark, self.logits, self.scores):.4g}"
