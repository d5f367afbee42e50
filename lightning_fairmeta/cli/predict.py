"""``fairmeta predict``."""

import warnings
from pathlib import Path

import pandas as pd
import torch

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.cli.parser import PlainParser, add_names, parse_with_dialect
from lightning_fairmeta.core.codebook import find_columns, normalise
from lightning_fairmeta.errors import FairMetaWarning, InputError, quoted, warn
from lightning_fairmeta.serving.loading import load_adapted
from lightning_fairmeta.serving.rows import warn_unscored
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.spreadsheet import as_csv

_MOST_WARNINGS = 5


def run(arguments: list[str]) -> None:
    """Score the file a part at a time, so that memory does not grow with its rows."""
    parser = PlainParser(prog="fairmeta predict", description="Write each row's prediction and score, in order.")
    parser.add_argument("model", metavar="DIR", help="a folder that fairmeta adapt wrote")
    parser.add_argument("rows", metavar="ROWS", type=Path, help="the rows to score")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="the CSV file to write")
    add_names(parser, "--keep", "columns to copy to the output, such as '[id,site]'")
    options, dialect = parse_with_dialect(parser, arguments[1:])
    if options.out.exists() and options.rows.exists() and options.out.samefile(options.rows):
        raise InputError(f"--out {options.out} would overwrite the rows. Choose another file.")
    if options.out.is_dir() or options.out.suffix.lower() in (".xlsx", ".parquet", ".tsv", ".gz", ".zip", ".json"):
        raise InputError(f"--out names the CSV file to write, which {options.out} cannot be. End it in .csv.")

    model, written, remarks, tasks = load_adapted(options.model), 0, [], dict[str, object]()
    keep, schema = list({normalise(name): name for name in options.keep or ()}.values()), model.classifier.schema
    own = set(map(normalise, schema.label_type.table(torch.zeros(0, *schema.label_type.shape))))
    if taken := [name for name in keep if normalise(name) in own]:
        raise InputError(f"--keep cannot copy {quoted(taken)}, since the output has its own column of that name.")

    with atomic_write(options.out) as file:
        for part in model.parts(options.rows, Dialect(**dialect)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", FairMetaWarning)
                routed = model.route(part)
                predictions = model.classifier.predict(routed.rows, routed.routes)
            kept = routed.cells[find_columns(routed.cells, keep, "--keep")].set_axis(predictions.index)
            tasks |= routed.named
            remarks += [f"Rows {written + 1:,} to {written + len(predictions):,}: {one.message}" for one in caught]
            file.write(as_csv(pd.concat([kept, predictions], axis=1), header=not file.tell()))
            written, empty_rows = written + len(predictions), routed.rows.empty_rows
            del part, routed, kept
    warn_unscored(empty_rows)
    warn(*model.remarks_on(tasks), *remarks[:_MOST_WARNINGS])
    if len(remarks) > _MOST_WARNINGS:
        warn(f"Later rows gave {len(remarks) - _MOST_WARNINGS:,} more such warnings.")
    print(f"Wrote {written:,} predictions to {options.out}.")
