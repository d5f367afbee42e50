"""The correction for classes and for numbers, on tasks that no method saw.

    python -m benchmarks.label_types [--seeds 21 22 23] [--keep DIR] [TABLE ...]

What a gap among classes is worth was chosen on seeds 0 and 1. Finished runs stay in DIR, and a second call goes on
from them. The tables are read from $FAIRMETA_DATA/tables.
"""

import argparse
import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.decisions import Results, interval, value
from benchmarks.decisions_runs import AIMS, FOLDS, STEPS, Run
from benchmarks.tables import header, row
from lightning_fairmeta import DecisionPDFM, EpisodicDataModule
from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.comparison import protocol
from lightning_fairmeta.comparison.candidates import RIVALS
from lightning_fairmeta.comparison.rivals import Scorer
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.labels import TargetType
from lightning_fairmeta.methods.figures import by_task

TABLES: dict[str, tuple[TargetType, str]] = {
    "crash-injuries": ("multiclass", "accuracy"),
    "stroke-countries": ("multiclass", "accuracy"),
    "salaries": ("continuous", "rmse"),
}
RIVALS_SHOWN = ("constant", "pooled_trees", "pooled_decorrelated", "trees_corrected")


def _scorer(run: Run, data: EpisodicDataModule) -> Scorer:
    if run.method in RIVALS:
        return RIVALS[run.method](data, Aim())
    torch.manual_seed(run.seed)
    protocol.fit(model := DecisionPDFM(**AIMS[run.aim]), data, STEPS)
    return model.query_logits


def execute(runs: Sequence[Run], keep: Path) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for run in runs:
        path = Path(os.environ["FAIRMETA_DATA"]) / "tables" / f"{run.table}.csv.xz"
        table = EpisodicDataModule(path, "task", "label", sensitive="group", target_type=TABLES[run.table][0])
        data = list(protocol.folds(table, FOLDS, run.seed))[run.fold]
        records = protocol.record_rival(_scorer(run, data), data)
        largest = pd.concat(records).groupby("task")["squared_gap"].mean()
        with atomic_write(run.path(keep)) as file:
            by_task(records).assign(squared_largest=largest).to_csv(file)


def _figure(results: Results, table: str, method: str, column: str, aim: str = "parity") -> np.ndarray:
    return results.figure([table], method, column, aim)


def report(results: Results, tables: Sequence[str]) -> None:
    results.need(tables, ["DecisionPDFM"], ["free", "parity"])
    results.need(tables, RIVALS_SHOWN)
    methods = {f"`{name}`": (name, "parity") for name in RIVALS_SHOWN}
    methods |= {"`DecisionPDFM(max_gap=1)`": ("DecisionPDFM", "free"), "`DecisionPDFM`": ("DecisionPDFM", "parity")}
    header("Accuracy or RMSE / true gap", *(f"`{table}`" for table in tables))
    for name, (method, aim) in methods.items():
        pairs = ([_figure(results, own, method, key, aim) for key in (TABLES[own][1], "squared_gap")] for own in tables)
        row(name, *(" / ".join(map(value, pair)) for pair in pairs))

    header("Table", "Share of the gap left", "By the largest class alone", "Change from the bound", "Against the trees")
    shares = []
    for table in tables:
        fair, free = (
            [_figure(results, table, "DecisionPDFM", key, aim) for key in ("squared_gap", "squared_largest")]
            for aim in ("parity", "free")
        )
        shares.append(np.divide(fair, free))
        ours, unbound, trees = (
            _figure(results, table, method, measure := TABLES[table][1], aim)
            for method, aim in (("DecisionPDFM", "parity"), ("DecisionPDFM", "free"), ("pooled_trees", "parity"))
        )
        changes = [
            interval(after / before - 1, "+.1%") if measure == "rmse" else interval(after - before, "+.3f")
            for after, before in ((ours, unbound), (unbound, trees))
        ]
        row(f"`{table}`", *(interval(share, ".0%") for share in shares[-1]), *changes)
    row("Mean", *(interval(share, ".0%") for share in np.mean(shares, axis=0)), "", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--keep", type=Path, default=Path("build/label-types"))
    options = parser.parse_args()
    report(Results(options.seeds, options.keep, execute=execute), options.tables)


if __name__ == "__main__":
    main()
