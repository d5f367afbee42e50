"""Tables and messages for a terminal."""

import os
import re
import shlex
import subprocess
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fairmeta.cli.parser import DIALECT
from lightning_fairmeta.tables.roles import Roles

_OF_DATA = [*(field.name for field in fields(Roles)), "val_tasks", "test_tasks", "min_rows", "seed"]
_PREFIXES = dict.fromkeys(_OF_DATA, "--data.") | {"score_column": "--"}
_OF_MODEL = ["group_aware", "max_grad_norm", "miss_cost"]


def _shown(cell: Any) -> str:
    text = "" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)
    # A name from the table must not steer the terminal.
    return text if text.isprintable() else repr(text)


def as_table(records: list[dict[str, Any]]) -> str:
    """Lay out records with text to the left and numbers to the right."""
    columns = []
    for name, cells in pd.DataFrame(records, dtype=object).items():
        texts = [_shown(name), *map(_shown, cells)]
        pad = str.ljust if any(isinstance(cell, str) for cell in cells) else str.rjust
        width = max(map(len, texts))
        columns.append([pad(text, width) for text in texts])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def as_argument(path: str | Path) -> str:
    """Write a path so that it can be pasted into a command."""
    text = str(path).removeprefix(f"{Path.cwd()}{os.sep}")
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)


def with_flags(message: object, file_prefix: str = "--data.", model_prefix: str = "--model.") -> str:
    """Add the flags for the arguments that a message names as Python spells them.

    >>> with_flags("Leave it out with drop=.")
    'Leave it out with drop=. In the shell: --data.drop.'
    """
    named = dict.fromkeys(re.findall(r"(?<= )([a-z_]+)=", str(message)))
    prefixes = _PREFIXES | dict.fromkeys(DIALECT, file_prefix) | dict.fromkeys(_OF_MODEL, model_prefix)
    flags = [prefixes[name] + name for name in named if name in prefixes]
    return f"{message} In the shell: {', '.join(flags)}." if flags else str(message)
