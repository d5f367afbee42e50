"""Parsers whose flags come from signatures, and which read YAML configs."""

import re
from argparse import SUPPRESS
from typing import Any, NoReturn

from pytorch_lightning.cli import LightningArgumentParser

from lightning_fairmeta.cli import spelling
from lightning_fairmeta.cli.parser import fail
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import warn

_OF_A_FIT = ("model", "trainer", "seed_everything", "ckpt_path", "weights_only")
_OF_LISTS = (
    *(f"--data.{name}" for name in ("task", "positive", "sensitive", "drop", "val_tasks", "test_tasks")),
    *("--methods", "--shots", "--seeds"),
)


class Parser(LightningArgumentParser):
    """Keeps the spelling of names, and reports a mistake without the page of usage before it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["parser_mode"] = spelling.MODE
        super().__init__(*args, **options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        if "data.table" in message and "required" in message:
            message = "Give --data.table a file, or the name of a built-in data set."
        elif re.match("unrecognized arguments: [^-]", message, re.IGNORECASE):
            message += ". Each value follows its flag, as in --data.table sites.csv or --data.drop '[id,name]'."
        fail(message)


def warn_repeated(arguments: list[str]) -> None:
    """Warn where a flag that takes several values is given once for each."""
    flags = [argument.partition("=")[0] for argument in arguments]
    for flag in _OF_LISTS:
        if flags.count(flag) > 1:
            warn(f"Only the last {flag} counts. Give several values as one list, as in {flag} '[a,b]'.")


def data_parser(command: str, description: str) -> Parser:
    """Give a parser of ``--config`` and ``--data.*``. It also takes the config of a fit."""
    parser = Parser(prog=f"fairmeta {command}", description=description)
    parser.add_argument("--config", action="config", help="a YAML file with any of these options")
    parser.add_class_arguments(EpisodicDataModule, "data")
    for name in _OF_A_FIT:
        parser.add_argument(f"--{name}", type=Any, default=SUPPRESS, help=SUPPRESS)
    return parser


def parse_options(parser: Parser, arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Parse what follows the subcommand. Also name the settings of a fit that were given, and are left out."""
    warn_repeated(arguments)
    options = parser.parse_args(arguments[1:]).as_dict()
    options.pop("config", None)
    return options, [name for name in _OF_A_FIT if options.pop(name, None) is not None]
