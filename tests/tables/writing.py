"""A clean table, ways to write it, and what the package makes of one."""

import csv
import io
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from tests.helpers import datamodule, sites


def clean(seed=0):
    """A table with a column of each kind, missing values, and sites whose names a reader might spoil."""
    rng, table = np.random.default_rng([seed, 1]), sites((30,) * 6, seed)
    names = ["NA", "007", "7", "Zürich", "St. John's, East; 2", "São Paulo"]
    return table.assign(
        site=np.repeat(names, 30),
        skill=table.skill.round(3).mask(table.index % 11 == 3),
        proxy=table.proxy.round(2),
        colour=table.colour.replace("red", "crème").mask(table.index % 7 == 2),
        income=rng.integers(500, 3_000_000, 180) / 2,
        visits=rng.integers(900, 9000, 180),
        joined=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(2000, size=180), unit="D"),
    )


def cells(table, number=str, date="%Y-%m-%d", missing="", text=str, header=str):
    """Give the header and the rows as text."""

    def written(cell):
        if pd.isna(cell):
            return missing
        if isinstance(cell, pd.Timestamp):
            return cell.strftime(date)
        return text(cell) if isinstance(cell, str) else number(cell)

    return [list(map(header, table.columns)), *([*map(written, row)] for row in table.astype(object).to_numpy())]


def write(rows, name="table.csv", encoding="utf-8", before="", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(rows)
    Path(name).write_bytes((before + buffer.getvalue()).encode(encoding))
    return name


def grouped(thousands, decimal):
    return lambda number: f"{number:,}".translate(str.maketrans({",": thousands, ".": decimal}))


def outcome(table, **options):
    """Give every row as training gets it, and the tasks with their splits and counts."""
    data = datamodule(table, **options)
    return (
        data.task_set.store().gather(np.arange(len(data.task_table.targets))),
        data.task_table.task_keys,
        data.describe(),
    )


@cache
def _clean_outcome():
    return outcome(clean())


def assert_reads_as(table, expected=None, **options):
    """Check that training gets the same from a table as from another, by default the clean one."""
    rows, keys, tasks = outcome(table, **options)
    right_rows, right_keys, right_tasks = _clean_outcome() if expected is None else outcome(expected)
    torch.testing.assert_close(rows, right_rows, rtol=0, atol=1e-6)
    assert keys == right_keys
    assert tasks.iloc[:, 1:].to_numpy().tolist() == right_tasks.iloc[:, 1:].to_numpy().tolist()
