"""``fairmeta predict``."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.core.codebook import find_columns, normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.serving.loading import load_adapted
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.spreadsheet import as_csv


def run(arguments: list[str]) -> None:
    parser = Parser.of_command(predict)
    parser.add_dialect()
    predict(**parser.given(arguments[1:], names=["keep"]))


def predict(folder: str, rows: Path, *, out: Path, keep: list[str] | None = None, **dialect: Any) -> None:
    """Write each row's prediction and score, in order. It reads a part at a time, so memory does not grow with rows.

    Args:
        folder: A folder that fairmeta adapt wrote.
        rows: The rows to score.
        out: The CSV file to write.
        keep: Columns to copy to the output, such as '[id,site]'.
    """
    if out.exists() and rows.exists() and out.samefile(rows):
        raise InputError(f"--out {out} would overwrite the rows. Choose another file.")
    if out.is_dir() or out.suffix.lower() in (".xlsx", ".parquet", ".tsv", ".gz", ".zip", ".json"):
        raise InputError(f"--out names the CSV file to write, which {out} cannot be. End it in .csv.")

    model = load_adapted(folder)
    label_type = model.schema.label_type
    keep = list({normalise(name): name for name in keep or ()}.values())
    own = set(map(normalise, label_type.table(torch.zeros(0, *label_type.shape))))
    if taken := [name for name in keep if normalise(name) in own]:
        raise InputError(f"--keep cannot copy {quoted(taken)}, since the output has its own column of that name.")

    written = 0
    with atomic_write(out) as file:
        for cells, predictions in model.predict_in_parts(rows, Dialect(**dialect)):
            kept = cells[find_columns(cells, keep, "--keep")].set_axis(predictions.index)
            file.write(as_csv(pd.concat([kept, predictions], axis=1), header=not file.tell()))
            written += len(predictions)
    print(f"Wrote {written:,} predictions to {out}.")
