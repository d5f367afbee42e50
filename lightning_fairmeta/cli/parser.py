"""The parser of every command. It imports nothing large, so that ``--help`` is quick."""

import re
import sys
from collections.abc import Callable, Collection, Sequence
from inspect import getdoc
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, set_loader

from lightning_fairmeta.cli import spelling

DIALECT = {
    "encoding": (str, "Of a text file, such as cp1250."),
    "separator": (str, "Between a text file's cells."),
    "header_row": (int, "The line that names the columns, counted from 1."),
    "sheet": (str, "The name of a workbook's sheet."),
    "decimal": (str, "The decimal mark, a point or a comma."),
    "day_first": (bool, "Whether 01/02/2024 is the first of February."),
}
"""The type and the help of each option that settles an ambiguous file."""
_MODE = "fairmeta"


def _load(text: str) -> Any:
    """Read a flag's value or a config, which may be that of a fit by an earlier release."""
    content = spelling.load_yaml(text)
    if not isinstance(content, dict) or "model" not in content:
        return content
    from lightning_fairmeta.serving.migrations import migrate_config

    return migrate_config(content)


set_loader(_MODE, _load, exceptions=(yaml.YAMLError,))


def fail(message: object, status: int = 2) -> NoReturn:
    """Print one message, without a traceback or a page of usage, and exit."""
    print(f"fairmeta: error: {message}", file=sys.stderr)
    raise SystemExit(status)


class Parser(ArgumentParser):
    """Keeps the spelling of names, and reports a mistake without the page of usage before it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["parser_mode"] = _MODE
        super().__init__(*args, **options)

    @classmethod
    def of_command(cls, function: Callable[..., None], skip: Collection[str] = ()) -> "Parser":
        """Return the parser of the command that a function runs, from its name, signature and docstring."""
        summary = (getdoc(function) or "").partition("\n")[0]
        parser = cls(prog=f"fairmeta {function.__name__}", description=summary)
        parser.add_function_arguments(function, as_group=False, as_positional=True, skip={*skip, *DIALECT})
        return parser

    def add_argument(self, *args: Any, **options: Any) -> Any:
        if args[0] in spelling.SWITCHES_WITH_VALUE:
            options |= {"nargs": "?", "const": True}
        return super().add_argument(*args, **options)

    def add_dialect(self) -> None:
        """Add the options that settle an ambiguous file."""
        group = self.add_argument_group("Where a file is ambiguous")
        for name, (kind, summary) in DIALECT.items():
            group.add_argument(f"--{name}", type=kind, help=summary)

    def given(self, arguments: Sequence[str], names: Collection[str] = ()) -> dict[str, Any]:
        """Return only the options that were given, so that the called function's own defaults apply.

        Args:
            names: The options that take one name or a list of them, and may be repeated.
        """
        flags = [f"--{name}" for name in names]
        return self.parse_args(spelling.normalised(arguments, flags), defaults=False).as_dict()

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        if "data.table" in message and "required" in message:
            fail("Give --data.table a file, or the name of a built-in data set.")
        if 'key "data.kinds"' in message:
            example = "--data.kinds '{age: number, zip: category}'"
            fail(f"--data.kinds gives each column its kind, which is number, category or date, as in {example}.")
        if re.match("unrecognized arguments: [^-]", message, re.IGNORECASE):
            example = "--data.table sites.csv or --data.drop '[id,name]'"
            fail(f"{message}. Each value follows its flag, and several make one list, as in {example}.")
        fail(message)
