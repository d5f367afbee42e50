"""Parsers whose flags come from signatures, and which read YAML configs."""

from typing import Any, NoReturn

from pytorch_lightning.cli import LightningArgumentParser

from lightning_fairmeta.cli.parser import fail
from lightning_fairmeta.data.module import EpisodicDataModule


class Parser(LightningArgumentParser):
    """Reports a mistake without the page of usage before it."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        fail(message)


def data_parser(command: str, description: str) -> Parser:
    """Give a parser of ``--config`` and ``--data.*``."""
    parser = Parser(prog=f"fairmeta {command}", description=description)
    parser.add_argument("--config", action="config", help="a YAML file with any of these options")
    parser.add_class_arguments(EpisodicDataModule, "data")
    return parser


def parse_options(parser: Parser, arguments: list[str]) -> dict[str, Any]:
    """Parse what follows the subcommand."""
    options = parser.parse_args(arguments[1:]).as_dict()
    options.pop("config", None)
    return options
