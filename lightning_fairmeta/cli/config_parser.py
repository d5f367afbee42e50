"""The parser of the commands that read a table of tasks, and take the config of a fit."""

from argparse import SUPPRESS
from typing import Any

from lightning_fairmeta.cli import spelling
from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError

DEFAULT_MODEL = "lightning_fairmeta.DecisionPDFM"
_OF_A_FIT = ("model", "trainer", "seed_everything", "ckpt_path", "weights_only")


def data_parser(command: str, description: str) -> Parser:
    """Return a parser of ``--config`` and ``--data.*``."""
    parser = Parser(prog=f"fairmeta {command}", description=description)
    parser.add_argument("--config", action="config", help="A YAML file with any of these options.")
    parser.add_class_arguments(EpisodicDataModule, "data")
    for name in _OF_A_FIT:
        parser.add_argument(f"--{name}", type=Any, default=SUPPRESS, help=SUPPRESS)
    return parser


def parse_options(parser: Parser, arguments: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options that follow the subcommand, and apart from them the sections of a fit's config."""
    of_a_model = [argument.partition("=")[0] for argument in arguments if argument.startswith("--model.")]
    # The model has no bearing on how a table is read.
    if of_a_model and arguments[0] != "inspect":
        raise InputError(f"{of_a_model[0]} is an option of fairmeta fit. See {parser.prog} --help, or use --config.")
    options = parser.parse_args(spelling.normalised(arguments[1:])).as_dict()
    options.pop("config", None)
    sections = {name: options.pop(name, None) for name in _OF_A_FIT}
    return options, {name: section for name, section in sections.items() if section is not None}
