"""Laying out a table for a terminal."""

from typing import Any

import pandas as pd


def printable(cell: Any) -> str:
    """Give a cell as one line."""
    text = "" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)
    # A name from the table must not steer the terminal.
    return text if text.isprintable() else repr(text)


def as_table(records: list[dict[str, Any]]) -> str:
    """Lay out records with text to the left and numbers to the right."""
    columns = []
    for name, cells in pd.DataFrame(records, dtype=object).items():
        texts = [printable(name), *map(printable, cells)]
        pad = str.ljust if any(isinstance(cell, str) for cell in cells) else str.rjust
        width = max(map(len, texts))
        columns.append([pad(text, width) for text in texts])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
