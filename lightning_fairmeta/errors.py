"""How the package tells its user that something is wrong."""

import math
import warnings
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only


def escaped(text: str) -> str:
    r"""Spell out the characters that could steer a terminal. Line breaks stay.

    >>> print(escaped("\x1b[31mred"))
    \x1b[31mred
    """
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


class InputError(ValueError):
    """A mistake that the user can mend. The command line prints it without a traceback."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class OutOfMemoryError(InputError, MemoryError):
    """Some work needed more memory than there is."""

    def __str__(self) -> str:
        return f"Memory ran out while {self.args[0]}. Give fewer rows or columns, or use a machine with more memory."


class DivergedError(RuntimeError):
    """Training reached a value that is not finite."""


class FairMetaWarning(UserWarning):
    """Something was left out, filled in or done another way than asked."""


def warn(*messages: str) -> None:
    """Give a warning for each message, on the first process only."""
    if getattr(rank_zero_only, "rank", 0) != 0:
        return
    for message in messages:
        warnings.warn(escaped(message), FairMetaWarning, stacklevel=2)


class WarnOnce:
    """Warns of each thing once. Messages with the same ``topic`` count as one."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._topics:
            self._topics.add(topic or message)
            warn(message)


def counted(number: float, noun: str) -> str:
    """Write a count with its noun, such as "1 task" or "1,200 tasks"."""
    return f"{int(number):,} {noun}{'' if number == 1 else 's'}"


def quoted(values: Iterable[Any], most: int = 8) -> str:
    """Quote some values for a message.

    >>> quoted(["a", "b", 3], most=2)
    "'a', 'b' and 1 more"
    """
    items = [value.item() if hasattr(value, "item") else value for value in values]
    shown = ", ".join(repr(item) for item in items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse an argument that is none of its choices."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}={value!r} is not known. Choose one of {quoted(choices)}.")


def check_counts(least: int, **arguments: Any) -> None:
    """Refuse arguments that are not whole numbers of at least ``least``."""
    for name, value in arguments.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"{name} must be a whole number of at least {least}, but is {value!r}.")


def check_amounts(**arguments: Any) -> None:
    """Refuse arguments that are not finite numbers of at least 0."""
    for name, value in arguments.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise InputError(f"{name} must be a finite number of at least 0, but is {value!r}.")


def check_flags(**arguments: Any) -> None:
    """Refuse arguments that are not True or False, such as the text "no"."""
    for name, value in arguments.items():
        if value not in (True, False):
            raise InputError(f"{name} must be True or False, but is {value!r}.")


def check_aligned(**columns: Any) -> None:
    """Refuse pandas objects whose indexes disagree. Either their order or their index may be the right pairing."""
    indexes = {name: given.index for name, given in columns.items() if hasattr(getattr(given, "index", None), "equals")}
    first = next(iter(indexes), "")
    if others := [name for name, index in indexes.items() if not index.equals(indexes[first])]:
        raise InputError(
            f"The pandas index of {' and '.join(others)} disagrees with that of {first}, so it is not clear which rows "
            f"belong together. Align them, as with .loc[{first}.index], or pass .to_numpy() if their order is right."
        )


def as_amount(value: float) -> str:
    """Write a number in a user's own unit, which may be of any size.

    >>> as_amount(52431.7), as_amount(0.61649), as_amount(float("nan"))
    ('52,432', '0.616', 'n/a')
    """
    if not math.isfinite(value):
        return "n/a"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if 0 < abs(value) < 0.01:
        return f"{value:.3g}"
    return f"{value:,.3f}"


def in_words(name: str) -> str:
    """Write the name of a figure or a criterion for a sentence."""
    return name.replace("_", " ").replace("rmse", "RMSE")
