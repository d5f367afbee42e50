"""Messages in the shell's own terms."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from lightning_fairmeta.cli.parser import DIALECT
from lightning_fairmeta.errors import escaped

_OF_DATA = [
    *("task", "target", "target_type", "positive", "sensitive", "drop", "kinds", "missing", "check"),
    *("val_tasks", "test_tasks", "min_rows", "seed"),
]
_OF_MODEL = ["group_aware", "max_grad_norm", "miss_cost", "max_gap", "min_ratio", "capacity"]
_OF_EVALUATE = [*DIALECT, "person", "missing", "criterion", "max_gap", "min_ratio", "min_cell", "check"]
_OF_AUDIT = [
    *("decision", "positive", "sensitive", "task", "target", "positive_target"),
    *("score_column", "threshold", "target_type", "count", "period", "window", "capacity"),
]
_OWN_OPTIONS = {
    "adapt": [*DIALECT, "task", "capacity", "check"],
    "audit": _OF_EVALUATE + _OF_AUDIT,
    "correct": [*_OF_MODEL, "score_column", "check"],
    "evaluate": _OF_EVALUATE,
    "predict": [*DIALECT, "check"],
    "update": [*DIALECT, "period", "decision", "window", "capacity", "check"],
}
"""The arguments that a command takes with no prefix. Any other is that of a fit."""


def as_argument(path: str | Path) -> str:
    """Write a path so that it can be pasted into a command."""
    text = str(path).removeprefix(f"{Path.cwd()}{os.sep}")
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)


def with_flags(message: object, command: str = "fit") -> str:
    """Return a message as plain text, with the flags for the arguments that it names as Python spells them.

    >>> with_flags("Leave it out with drop=.")
    'Leave it out with drop=. In the shell: --data.drop.'
    """
    text = escaped(str(message))
    named = dict.fromkeys(re.findall(r"(?<=[ (])([a-z_]+)=", text))
    prefixes = dict.fromkeys([*_OF_DATA, *DIALECT], "--data.") | dict.fromkeys(_OF_MODEL, "--model.")
    if command == "update":
        # It fits nothing, and the flags of a fit depend on the command that did.
        prefixes = {}
    prefixes |= dict.fromkeys(_OWN_OPTIONS.get(command, ()), "--")
    prefixes["overwrite"] = "--"
    values = {name: f' "{mapping}"' for name, mapping in re.findall(r"(kinds|missing)=({.*?})", text)}
    values["check"] = " false"
    flags = [prefixes[name] + name + values.get(name, "") for name in named if name in prefixes]
    return f"{text} In the shell: {', '.join(flags)}." if flags else text
