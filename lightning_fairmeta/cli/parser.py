"""The parser of the commands that take no config. It imports nothing large, so that ``--help`` is quick."""

import argparse
import sys
from typing import Any, NoReturn

DIALECT = ("encoding", "separator", "header_row", "sheet", "decimal", "day_first")


def fail(message: object, status: int = 2) -> NoReturn:
    """Print one message, without a traceback or a page of usage, and exit."""
    print(f"fairmeta: error: {message}", file=sys.stderr)
    raise SystemExit(status)


class PlainParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"{message}. See {self.prog} --help.")


def as_truth(text: str) -> bool | str:
    """Read true or false. Other text is left for the argument's own check to refuse."""
    return {"true": True, "false": False}.get(text.lower(), text)


def names(text: str) -> list[str]:
    """Read one name, or a list of them such as ``[id,site]``. Each keeps its spelling."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    import yaml

    try:
        return list(map(str, yaml.load(text, yaml.BaseLoader)))
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError("put double quotes round a name that has punctuation") from error


def add_names(parser: Any, flag: str, summary: str) -> None:
    """Add a flag that takes `names`, and may be repeated."""
    parser.add_argument(flag, type=names, action="extend", help=summary)


def parse_with_dialect(parser: PlainParser, arguments: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Give the options, and among them those that settle an ambiguous file."""
    group = parser.add_argument_group("where a file is ambiguous")
    group.add_argument("--encoding", help="of a text file, such as cp1250")
    group.add_argument("--separator", help="between a text file's cells")
    group.add_argument("--header_row", type=int, help="the line that names the columns, counted from 1")
    group.add_argument("--sheet", help="the name of a workbook's sheet")
    group.add_argument("--decimal", help="the decimal mark, a point or a comma")
    group.add_argument("--day_first", type=as_truth, help="true if 01/02/2024 is in February")
    options = parser.parse_intermixed_args(arguments)
    return options, {name: getattr(options, name) for name in DIALECT}
