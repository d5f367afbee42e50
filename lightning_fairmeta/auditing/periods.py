"""When two cells name one period, and in which order periods come."""

from collections.abc import Sequence
from typing import Any

from lightning_fairmeta.core.codebook import normalise, plain
from lightning_fairmeta.errors import InputError


def period_name(period: Any) -> str:
    """Return the text by which a period is recorded and shown."""
    if period is None or not normalise(period):
        raise InputError("Name the period, such as period='2027-01'.")
    return str(plain(period))


def in_order(names: Sequence[str]) -> list[str]:
    """Sort some distinct names of periods, which are given in the order of their first appearance, by time."""
    return sorted(names, key=lambda name: (len(name), name))
