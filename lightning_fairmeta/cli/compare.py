"""``fairmeta compare``."""

import copy
import json
from functools import partial
from typing import Any

from lightning_fairmeta.cli.config_parser import DEFAULT_MODEL, data_parser, parse_options
from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.comparison.candidates import by_names
from lightning_fairmeta.comparison.runner import compare
from lightning_fairmeta.core.sums import PARITY, Criterion
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.tables.terminal import printable

_SHOWN = ["true_gap", "true_gap_high", "guarded_gap", "impact_ratio", "constant", "failed", "needs_group"]
_CRITERION = "The gap by which all are judged. By default that of the config's model, or else demographic_parity."


def _configured_model(section: Any) -> tuple[MetaLearner, bool]:
    """Return the model of a fit's config, and whether it has settings of its own beside its criterion."""
    parser = Parser(prog="fairmeta compare")
    parser.add_subclass_arguments(MetaLearner, "model")
    written = section if isinstance(section, str) else json.dumps(section)
    given = parser.parse_args([f"--model={DEFAULT_MODEL}", f"--model={written}"])
    usual = parser.parse_args([f"--model={given.model.class_path}"])
    settings = [
        json.dumps(config.model.init_args.as_dict() | {"criterion": None}, sort_keys=True, default=str)
        for config in (given, usual)
    ]
    return parser.instantiate(given).model, settings[0] != settings[1]


def run(arguments: list[str]) -> None:
    """Compare, and print the main figures and the finding."""
    parser = data_parser("compare", "Compare methods on tasks that none of them saw.")
    parser.add_function_arguments(compare, skip={"data", "criterion", "estimator"}, as_group=False)
    parser.add_argument("--criterion", type=Criterion | None, help=_CRITERION)
    options, of_a_fit = parse_options(parser, arguments)
    if options["out"] is None:
        raise InputError("Give --out a folder for the results and the report.")
    criterion = options.pop("criterion")
    if "model" in of_a_fit:
        model, has_own_settings = _configured_model(of_a_fit["model"])
        criterion = criterion or model.architecture.criterion
        if has_own_settings:
            named = {name: name for name in by_names(options["methods"])}
            options["methods"] = named | {f"{type(model).__name__} (config)": partial(copy.deepcopy, model)}
    data = EpisodicDataModule(**options.pop("data"))
    results = compare(data, criterion=criterion or PARITY, **options)
    shown = results.filter(["method", "shots", *data.task_table.labels.measures, *_SHOWN])
    print(shown.to_string(index=False, float_format="%.3f"), end="\n\n")
    print(*map(printable, results.attrs["finding"].split("\n")), sep="\n")
    print(f"The report is {options['out']}/report.html.")
