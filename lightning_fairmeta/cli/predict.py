"""``fairmeta predict``."""

import itertools
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.cli.predictions import own_columns, predictions_after, with_version
from lightning_fairmeta.core.codebook import find_columns, normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.outputs import check_no_input
from lightning_fairmeta.serving.files import files_of
from lightning_fairmeta.serving.loading import load_adapted
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.spreadsheet import as_csv


def run(arguments: list[str]) -> None:
    parser = Parser.of_command(predict)
    parser.add_dialect()
    predict(**parser.given(arguments[1:], names=["keep"]))


def predict(
    folder: str,
    rows: Path,
    *,
    out: Path,
    keep: list[str] | None = None,
    check: bool = True,
    overwrite: bool = False,
    **dialect: Any,
) -> None:
    """Write each row's prediction and score in order, with the rules' version. Memory does not grow with the rows.

    Args:
        folder: A folder that fairmeta adapt wrote.
        rows: The rows to score.
        out: The CSV file to write.
        keep: Columns to copy to the output, such as '[id,site]'.
        check: With false, score rows that the checks refuse.
        overwrite: Also replace a file that does not hold earlier predictions.
    """
    check_no_input([out], [rows, *files_of(folder)])
    if out.suffix.lower() in (".xlsx", ".parquet", ".tsv", ".gz", ".zip", ".json"):
        raise InputError(f"--out names the CSV file to write, which {out} cannot be. End it in .csv.")

    model = load_adapted(folder)
    label_type = model.schema.label_type
    keep = list({normalise(name): name for name in keep or ()}.values())
    output_columns = own_columns(label_type)
    if taken := [name for name in keep if normalise(name) in output_columns]:
        raise InputError(f"--keep cannot copy {quoted(taken)}, since the output has its own column of that name.")

    parts = model.predict_in_parts(rows, Dialect(**dialect), check)
    first = next(parts)
    kept = find_columns(first[0], keep, "--keep")
    # A file with labels could be the training table, unless this command would write them too.
    unlabelled = [name for name in first[0].columns if normalise(name) != normalise(label_type.column)]
    predictions_after([*kept, *unlabelled]).check(out, overwrite)

    # Only through an iterator is the first part freed once it is written.
    parts = itertools.chain(iter([first]), parts)
    del first
    written = 0
    with atomic_write(out) as file:
        for cells, predictions in parts:
            table = pd.concat([cells[kept].set_axis(predictions.index), predictions], axis=1)
            file.write(as_csv(with_version(table, model.version), header=not file.tell()))
            written += len(predictions)
    print(f"Wrote {written:,} predictions to {out}.")
