"""Alpha spending, so that a confidence limit holds however often someone looks.

Each function takes a limit's error probability over all looks, and the rows behind each mean. It returns the error
probability of this look.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

Looks = Callable[[float, np.ndarray], Any]

# The mixture's prior is worth so many rows of a group. The boundary is then lowest at a few hundred rows, and within 7%
# of that from 100 to 3,000.
_MIXTURE_ROWS = 30
# Half of the windows' error is spent on the first so many, which is a year of months.
_HALF_SPENT = 12
# The inverse of the beta distribution loses its accuracy on the way to the smallest float.
_SMALLEST_TAIL = 1e-50


def one_look(tail: float, rows: np.ndarray) -> float:
    """Spend all of the error now."""
    return tail


def running_total(tail: float, rows: np.ndarray) -> np.ndarray:
    """Return the tail beyond the normal-mixture boundary (Robbins, 1970), which holds at every number of rows at once.

    >>> (-scipy.special.ndtri(running_total(0.025, np.array([30, 300, 30_000])))).round(2)
    array([3.66, 3.04, 3.59])
    """
    information = rows.clip(1) / _MIXTURE_ROWS
    boundary = np.sqrt((1 + 1 / information) * (np.log1p(information) - 2 * np.log(2 * tail)))
    return scipy.special.ndtr(-boundary).clip(_SMALLEST_TAIL)


def moving_window(moves: int) -> Looks:
    """Give a window that has moved on by so many periods its share of the error. The shares of all moves add up to 1.

    A window forgets, so no boundary in its rows could hold for ever.
    """
    share = _HALF_SPENT / ((_HALF_SPENT + moves - 1) * (_HALF_SPENT + moves))
    return lambda tail, rows: share * tail
