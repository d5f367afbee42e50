"""``fairmeta predict``."""

import warnings
from pathlib import Path

import pandas as pd

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.auditing.task_identity import tasks_in
from lightning_fairmeta.cli.parser import PlainParser, parse_with_dialect
from lightning_fairmeta.deploy.loading import load_adapted
from lightning_fairmeta.deploy.rows import warn_unscored
from lightning_fairmeta.errors import FairMetaWarning, InputError, warn
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import read_in_parts
from lightning_fairmeta.tables.spreadsheet import as_csv

_CELLS_AT_ONCE, _LEAST_ROWS_AT_ONCE = 18_000_000, 500
_MOST_WARNINGS = 5


def run(arguments: list[str]) -> None:
    """Score the file a part at a time, so that memory does not grow with its rows."""
    parser = PlainParser(prog="fairmeta predict", description="Write each row's prediction and score, in order.")
    parser.add_argument("model", metavar="DIR", help="a folder that fairmeta adapt wrote")
    parser.add_argument("rows", metavar="ROWS", type=Path, help="the rows to score")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="the CSV file to write")
    options, dialect = parse_with_dialect(parser, arguments[1:])
    if options.out.exists() and options.rows.exists() and options.out.samefile(options.rows):
        raise InputError(f"--out {options.out} would overwrite the rows. Choose another file.")
    if options.out.is_dir() or options.out.suffix.lower() in (".xlsx", ".parquet", ".tsv", ".gz", ".zip", ".json"):
        raise InputError(f"--out names the CSV file to write, which {options.out} cannot be. End it in .csv.")

    model, written, remarks = load_adapted(options.model), 0, []
    classifier, tasks = model.classifier, dict[str, object]()
    # A cell's text takes the room of about two encoded values more.
    room = (classifier.schema.feature_shape or [1])[0] + 2 * len(classifier.schema.expected_columns.names)
    rows_at_once = max(_LEAST_ROWS_AT_ONCE, _CELLS_AT_ONCE // room)
    with atomic_write(options.out) as file:
        file.write(as_csv(pd.DataFrame(columns=["prediction", "score"])))
        for part in read_in_parts(options.rows, Dialect(**dialect), classifier.schema.expected_columns, rows_at_once):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", FairMetaWarning)
                predictions = classifier.predict(rows := classifier.read(part, Dialect()))
            tasks |= tasks_in(rows.unread, model.task.columns)
            remarks += [f"Rows {written + 1:,} to {written + len(predictions):,}: {one.message}" for one in caught]
            file.write(as_csv(predictions, header=False))
            written, empty_rows = written + len(predictions), rows.empty_rows
            del part, rows
    warn_unscored(empty_rows)
    warn(*model.task.mismatch(tasks), *remarks[:_MOST_WARNINGS])
    if len(remarks) > _MOST_WARNINGS:
        warn(f"Later rows gave {len(remarks) - _MOST_WARNINGS:,} more such warnings.")
    print(f"Wrote {written:,} predictions to {options.out}.")
