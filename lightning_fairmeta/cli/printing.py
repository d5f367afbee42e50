"""Messages in the shell's own terms."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path

from lightning_fairmeta.cli.parser import DIALECT

_OF_DATA = [
    "task",
    "target",
    "target_type",
    "positive",
    "sensitive",
    "drop",
    "kinds",
    "val_tasks",
    "test_tasks",
    "min_rows",
    "seed",
]
_PREFIXES = dict.fromkeys(_OF_DATA, "--data.") | {"score_column": "--"}
_OF_MODEL = ["group_aware", "max_grad_norm", "miss_cost"]


def as_argument(path: str | Path) -> str:
    """Write a path so that it can be pasted into a command."""
    text = str(path).removeprefix(f"{Path.cwd()}{os.sep}")
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)


def with_flags(
    message: object, file_prefix: str = "--data.", model_prefix: str = "--model.", own: Iterable[str] = ()
) -> str:
    """Add the flags for the arguments that a message names as Python spells them.

    >>> with_flags("Leave it out with drop=.")
    'Leave it out with drop=. In the shell: --data.drop.'
    """
    named = dict.fromkeys(re.findall(r"(?<= )([a-z_]+)=", str(message)))
    prefixes = _PREFIXES | dict.fromkeys(DIALECT, file_prefix) | dict.fromkeys(_OF_MODEL, model_prefix)
    prefixes |= dict.fromkeys(own, "--")
    flags = [prefixes[name] + name for name in named if name in prefixes]
    return f"{message} In the shell: {', '.join(flags)}." if flags else str(message)
