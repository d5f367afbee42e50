"""Time and memory as a table grows, and at each limit.

    python -m benchmarks.scale [CASE ...]

Each case writes a CSV file. A fresh process reads it, fits DecisionPDFM for 200 steps with one validation, tests it
and adapts it. Another runs ``fairmeta predict`` over the whole file. Imports are not timed.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer

from benchmarks.tables import header, row
from lightning_fairmeta import DecisionPDFM, EpisodicDataModule
from lightning_fairmeta.cli import main as fairmeta


class Case(NamedTuple):
    rows: int
    tasks: int = 100
    numbers: int = 10
    categories: tuple[int, ...] = (10,) * 7
    groups: int = 2
    criterion: Any = "demographic_parity"


CASES = {
    "500,000 rows": Case(500_000),
    "5 million rows": Case(5_000_000),
    "10,000 tasks": Case(500_000, tasks=10_000),
    "200,000 tasks": Case(5_000_000, tasks=200_000),
    "100 groups": Case(500_000, groups=100),
    "20 groups, odds": Case(500_000, groups=20, criterion="equalized_odds"),
    "10,000 columns": Case(5000, numbers=9997, categories=()),
    "20,000 categories": Case(500_000, categories=(9990, 9990)),
}


def write(case: Case, folder: Path) -> None:
    generator = np.random.default_rng(0)
    for start in range(0, case.rows, 250_000):
        rows = min(250_000, case.rows - start)
        groups, numbers = generator.integers(case.groups, size=rows), generator.normal(size=(rows, case.numbers))
        numbers[:, 0] += groups / case.groups
        table = pd.DataFrame(numbers.round(4)).add_prefix("x")
        for place, count in enumerate(case.categories):
            table[f"c{place}"] = np.char.add("v", generator.integers(count, size=rows).astype(str))
        labels = (numbers[:, :3].sum(1) + generator.normal(size=rows) > 0.5).astype(int)
        table = table.assign(task=generator.integers(case.tasks, size=rows), group=groups, label=labels)
        table.to_csv(folder / "table.csv", mode="a" if start else "w", header=not start, index=False)


def seconds(action: Callable[[], object]) -> str:
    start = time.perf_counter()
    action()
    return f"{time.perf_counter() - start:.0f} s"


def peak() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"


def train(case: Case, folder: Path) -> list[str]:
    data = EpisodicDataModule(folder / "table.csv", task="task", target="label", sensitive="group")
    model, trainer = DecisionPDFM(case.criterion), Trainer(max_steps=200, accelerator="cpu", barebones=True)
    times = [seconds(data.train_dataloader), seconds(lambda: trainer.fit(model, data))]
    times.append(seconds(lambda: trainer.test(model, data, verbose=False)))
    model.adapt().save(folder / "site")
    return [*times, peak()]


def predict(case: Case, folder: Path) -> list[str]:
    arguments = ["predict", str(folder / "site"), str(folder / "table.csv"), "--out", str(folder / "out.csv")]
    with contextlib.redirect_stdout(io.StringIO()):
        return [seconds(lambda: fairmeta(arguments)), peak()]


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help="; ".join(CASES))
    names = parser.parse_args().cases
    header("Case", "Rows", "Tasks", "File", "Read", "Fit", "Test", "Peak", "`predict`", "Peak")
    context = multiprocessing.get_context("spawn")
    for name in names:
        case, figures = CASES[name], []
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, context, quieten, max_tasks_per_child=1) as pool,
        ):
            for stage in (write, train, predict):
                figures += pool.submit(stage, case, Path(folder)).result() or []
            size = Path(folder, "table.csv").stat().st_size
        row(name, f"{case.rows:,}", f"{case.tasks:,}", f"{size / 1e6:,.0f} MB", *figures)


if __name__ == "__main__":
    main()
