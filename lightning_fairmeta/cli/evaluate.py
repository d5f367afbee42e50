"""``fairmeta evaluate``."""

from inspect import signature
from typing import get_args

from lightning_fairmeta.cli.parser import PlainParser, as_truth, parse_with_dialect
from lightning_fairmeta.core.sums import Criterion
from lightning_fairmeta.serving.adapted_tasks import AdaptedTasks
from lightning_fairmeta.serving.loading import choose_one, load_adapted
from lightning_fairmeta.serving.model import AdaptedModel
from lightning_fairmeta.serving.rows import read_for
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.terminal import as_table

_OF_ALL_ROWS = ["rows", "selection_rate", "rate", "mean"]
_OF_LABELLED = ["true_positive_rate", "false_positive_rate", "accuracy", "rmse"]


def run(arguments: list[str]) -> None:
    """Print the evidence, the groups' rates or means, and the gaps."""
    parser = PlainParser(prog="fairmeta evaluate", description="Judge whether a model's gap is within a bound.")
    parser.add_argument("model", metavar="DIR", help="a folder that fairmeta adapt wrote")
    parser.add_argument("rows", metavar="ROWS", help="rows that the model did not adapt on; parity needs no labels")
    parser.add_argument("--task", metavar="NAME", help="whose model and rows, if the folder holds those of many tasks")
    usual = {name: parameter.default for name, parameter in signature(AdaptedModel.evaluate).parameters.items()}
    parser.add_argument("--max_gap", type=float, default=usual["max_gap"], help="the bound (%(default)s)")
    parser.add_argument("--confidence", type=float, default=usual["confidence"], help="of the interval (%(default)s)")
    parser.add_argument("--criterion", choices=get_args(Criterion), help="the gap to judge (the model's own)")
    parser.add_argument("--adverse", type=as_truth, nargs="?", const=True, help="the positive label is the bad outcome")
    options, dialect = parse_with_dialect(parser, arguments[1:])

    site, rows = choose_one(loaded := load_adapted(options.model), options.model, options.task), options.rows
    if isinstance(loaded, AdaptedTasks):
        rows = loaded.rows_of(
            options.task or next(iter(loaded)), read_for(site.classifier.schema, rows, Dialect(**dialect))
        )
    found = site.evaluate(
        rows, options.max_gap, options.confidence, options.criterion, adverse=options.adverse, **dialect
    )
    shown = found.groups.columns.intersection(_OF_ALL_ROWS + _OF_LABELLED * bool(found.labelled_rows), sort=False)
    tables = [
        found.groups[shown],
        *[found.gaps.rename_axis("criterion")] * (found.labelled_rows > 0 and len(found.gaps) > 1),
    ]
    print(found, *(as_table(table.reset_index().to_dict("records")) for table in tables), sep="\n\n")
