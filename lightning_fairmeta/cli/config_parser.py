"""The parser of the commands that read a table of tasks, and take the config of a fit."""

from argparse import SUPPRESS
from typing import Any

from lightning_fairmeta.cli import spelling
from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.data.module import EpisodicDataModule

_OF_A_FIT = ("model", "trainer", "seed_everything", "ckpt_path", "weights_only")


def data_parser(command: str, description: str) -> Parser:
    """Return a parser of ``--config`` and ``--data.*``."""
    parser = Parser(prog=f"fairmeta {command}", description=description)
    parser.add_argument("--config", action="config", help="A YAML file with any of these options.")
    parser.add_class_arguments(EpisodicDataModule, "data")
    for name in _OF_A_FIT:
        parser.add_argument(f"--{name}", type=Any, default=SUPPRESS, help=SUPPRESS)
    return parser


def parse_options(parser: Parser, arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the options that follow the subcommand, and the names of a fit's settings, which are left out."""
    options = parser.parse_args(spelling.normalised(arguments[1:])).as_dict()
    options.pop("config", None)
    unused = [name for name in _OF_A_FIT if options.pop(name, None) is not None]
    return options, unused
