"""Laying out a table for a terminal."""

from typing import Any

import pandas as pd

from lightning_fairmeta.errors import escaped


def printable(cell: Any) -> str:
    """Return a cell as one line of text, in which nothing can steer a terminal."""
    if cell is None:
        return ""
    return escaped(f"{cell:.3f}" if isinstance(cell, float) else str(cell)).replace("\n", r"\n")


def as_table(records: list[dict[str, Any]]) -> str:
    """Lay out records under their keys."""
    if not records:
        return ""
    texts = pd.DataFrame(records, dtype=object).map(printable).rename(columns=printable)
    # A second space parts the columns, since a cell may hold one.
    widths = [max(len(name), *map(len, cells)) + 1 for name, cells in texts.items()]
    return texts.to_string(index=False, col_space=widths)
