"""Reading the capacities that a user gives some tasks."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeAlias

import pandas as pd

from lightning_fairmeta.core.codebook import joint_key, normalise
from lightning_fairmeta.errors import InputError, quoted

Capacities: TypeAlias = float | Mapping[Any, float | None] | pd.Series | None


def check_capacity(capacity: Any, at: str = "") -> None:
    """Refuse a capacity that is no share. ``at`` names its task in the message."""
    if not isinstance(capacity, Real) or not 0 < float(capacity) < 1:
        shown = repr(capacity) if isinstance(capacity, str) else capacity
        raise InputError(f"capacity={shown}{at} must be a share of a task's rows, between 0 and 1. For 15% give 0.15.")


def read_capacities(capacity: Capacities, tasks: Mapping[str, Any]) -> dict[str, float]:
    """Return the capacity of each task that is given one, by its key.

    A mapping may leave tasks out, or name others too. Both at once may be a slip of spelling, and is refused. A task
    that is mapped to None is named, and gets no capacity.

    Args:
        capacity: One share for all tasks, or a mapping from their names to shares.
        tasks: Their names, by key.

    >>> read_capacities({"NORTH": 0.15, "7": 0.25, "closed": 0.5}, {"north": "North", "7": 7})
    {'north': 0.15, '7': 0.25}
    """
    if capacity is None:
        return {}
    if not isinstance(capacity, Mapping | pd.Series):
        if pd.api.types.is_list_like(capacity):
            raise InputError(
                "capacity must be one share, or a dict or Series from the tasks' names to their shares, but is a "
                f"{type(capacity).__name__}."
            )
        check_capacity(capacity)
        return dict.fromkeys(tasks, float(capacity))

    # The name of a task of several columns joins its parts.
    keys = {normalise(name): key for key, name in tasks.items()} | {key: key for key in tasks}
    shares: dict[str, float | None] = {}
    unknown_names = []
    for name, share in capacity.items():
        key = keys.get(joint_key(name))
        if key is None:
            unknown_names.append(name)
            continue
        if share is not None:
            check_capacity(share, at=f" at {tasks[key]!r}")
        if shares.setdefault(key, share) != share:
            raise InputError(f"capacity gives {tasks[key]!r} both {shares[key]} and {share}. Give each task one share.")

    left_out = [name for key, name in tasks.items() if key not in shares]
    if unknown_names and left_out:
        raise InputError(
            f"capacity names {quoted(unknown_names, 5)}, which no task here is called, and leaves out "
            f"{quoted(left_out, 5)}. Mend the spelling. Or map each task that is to keep its setting to None."
        )
    return {key: float(share) for key, share in shares.items() if share is not None}
