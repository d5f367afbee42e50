"""Writing CSV that a spreadsheet shows as it is."""

from typing import Any

import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value


def as_csv(table: pd.DataFrame, header: bool = True) -> bytes:
    """Give a table as UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = [name for name in table.columns if not pd.api.types.is_numeric_dtype(table[name])]
    safe = table.assign(**{name: table[name].map(_as_text) for name in text}).rename(columns=_as_text)
    return safe.to_csv(index=False, header=header, lineterminator="\n").encode()
