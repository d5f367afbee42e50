"""``fairmeta adapt | evaluate | predict``: the commands for a new task."""

import warnings
from argparse import Namespace
from dataclasses import fields
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fairmeta.atomic import replacing
from lightning_fairmeta.cli.parser import PlainParser
from lightning_fairmeta.cli.printing import as_argument, as_table
from lightning_fairmeta.data.dialect import Dialect
from lightning_fairmeta.data.files.reading import read_in_parts
from lightning_fairmeta.deploy.model import AdaptedModel, load
from lightning_fairmeta.deploy.rows import notify_unscored
from lightning_fairmeta.deploy.spreadsheet import as_csv
from lightning_fairmeta.errors import FairMetaWarning, InputError, notify
from lightning_fairmeta.functional.decisions import COMPARED_LABELS

_CELLS_AT_ONCE, _LEAST_ROWS_AT_ONCE = 2_000_000, 500
_MOST_WARNINGS = 5
_TRUTHS = {"true": True, "false": False}


def _parse(parser: PlainParser, arguments: list[str]) -> tuple[Namespace, dict[str, Any]]:
    """Give the options, and among them those that settle an ambiguous file."""
    group = parser.add_argument_group("where a file is ambiguous")
    group.add_argument("--encoding", help="of a text file, such as cp1250")
    group.add_argument("--separator", help="between a text file's cells")
    group.add_argument("--header_row", type=int, help="the line that names the columns, counted from 1")
    group.add_argument("--sheet", help="the name of a workbook's sheet")
    group.add_argument("--decimal", help="the decimal mark, a point or a comma")
    group.add_argument(
        "--day_first", type=lambda text: _TRUTHS.get(text.lower(), text), help="true if 01/02/2024 is in February"
    )
    options = parser.parse_args(arguments)
    return options, {field.name: getattr(options, field.name) for field in fields(Dialect)}


def _adapt(arguments: list[str]) -> None:
    parser = PlainParser(prog="fairmeta adapt", description="Give a new task its own model.")
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="one that fairmeta fit wrote, or a folder with just one"
    )
    parser.add_argument("rows", metavar="ROWS", help="the task's labelled rows")
    parser.add_argument("--unlabelled", metavar="ROWS", help="more of its rows, with their group but no label")
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder for the model")
    options, dialect = _parse(parser, arguments)

    from lightning_fairmeta.cli.resuming import only_checkpoint
    from lightning_fairmeta.methods.catalogue import load_method

    method = load_method(only_checkpoint(options.checkpoint))
    method.adapt(options.rows, options.unlabelled, **dialect).save(options.out)
    folder = as_argument(options.out)
    print(f"Saved. Check its gap on other labelled rows, and predict, with:\n  fairmeta evaluate {folder} ROWS")
    print(f"  fairmeta predict {folder} ROWS --out predictions.csv")


def _evaluate(arguments: list[str]) -> None:
    parser = PlainParser(prog="fairmeta evaluate", description="Judge whether a model's gap is within a bound.")
    parser.add_argument("model", metavar="DIR", help="a folder that fairmeta adapt wrote")
    parser.add_argument("rows", metavar="ROWS", help="labelled rows that the model did not adapt on")
    usual = {name: own.default for name, own in signature(AdaptedModel.evaluate).parameters.items()}
    parser.add_argument("--max_gap", type=float, default=usual["max_gap"], help="the bound (%(default)s)")
    parser.add_argument("--confidence", type=float, default=usual["confidence"], help="of the interval (%(default)s)")
    parser.add_argument("--criterion", choices=COMPARED_LABELS, help="the gap to judge (the model's own)")
    options, dialect = _parse(parser, arguments)

    found = load(options.model).evaluate(
        options.rows, options.max_gap, options.confidence, options.criterion, **dialect
    )
    groups = found.groups[["rows", "selection_rate", "true_positive_rate", "false_positive_rate"]]
    tables = (groups, found.gaps.rename_axis("criterion"))
    print(found, *(as_table(table.reset_index().to_dict("records")) for table in tables), sep="\n\n")


def _predict(arguments: list[str]) -> None:
    parser = PlainParser(prog="fairmeta predict", description="Write each row's prediction and score, in order.")
    parser.add_argument("model", metavar="DIR", help="a folder that fairmeta adapt wrote")
    parser.add_argument("rows", metavar="ROWS", type=Path, help="the rows to score")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="the CSV file to write")
    options, dialect = _parse(parser, arguments)
    if options.out.exists() and options.rows.exists() and options.out.samefile(options.rows):
        raise InputError(f"--out {options.out} would overwrite the rows. Choose another file.")
    if options.out.is_dir() or options.out.suffix.lower() in (".xlsx", ".parquet", ".tsv", ".gz", ".zip", ".json"):
        raise InputError(f"--out names the CSV file to write, which {options.out} cannot be. End it in .csv.")

    model, written, remarks = load(options.model), 0, []
    rows_at_once = max(_LEAST_ROWS_AT_ONCE, _CELLS_AT_ONCE // (model._schema.feature_shape or [1])[0])
    with replacing(options.out) as file:
        file.write(as_csv(pd.DataFrame(columns=["prediction", "score"])))
        for part in read_in_parts(options.rows, Dialect(**dialect), model._schema.wanted, rows_at_once):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", FairMetaWarning)
                scores = model.predict_proba(part)
            remarks += [f"Rows {written + 1:,} to {written + len(part):,}: {one.message}" for one in caught]
            file.write(as_csv(pd.concat([model._labelled(scores), scores], axis=1), header=False))
            written += len(part)
    notify_unscored(part)
    for remark in remarks[:_MOST_WARNINGS]:
        notify(remark)
    if len(remarks) > _MOST_WARNINGS:
        notify(f"Later rows gave {len(remarks) - _MOST_WARNINGS:,} more such warnings.")
    print(f"Wrote {written:,} predictions to {options.out}.")


def run(arguments: list[str]) -> None:
    """Run the subcommand with which ``arguments`` begins."""
    {"adapt": _adapt, "evaluate": _evaluate, "predict": _predict}[arguments[0]](arguments[1:])
