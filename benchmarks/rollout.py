"""Adapting many tasks at once, predicting one row, and the audit's size and errors.

    python -m benchmarks.rollout [PART ...]

Each time and peak is that of a new process, after its imports unless it is a command's. Run nothing else meanwhile.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer, seed_everything

import lightning_fairmeta
from benchmarks import scale
from benchmarks.tables import header, row
from benchmarks.waits import measure, peak_megabytes
from lightning_fairmeta import EpisodicDataModule, TaskCorrection, audit

ROOT = Path(__file__).parents[1]
LABELLED, ROWS, TASKS, AUDITS = 20, 200, (500, 2000, 8000), 1000
METHODS = ("DecisionPDFM", "TaskCorrection", "PDFM", "LAFTR")


def _peak() -> float:
    return peak_megabytes(Path("/proc/self/status").read_text())


def _fitted(method: str, data: EpisodicDataModule) -> Any:
    if method == "TaskCorrection":
        return TaskCorrection("x0").fit(data, verbose=False)
    seed_everything(0)
    trainer = Trainer(max_steps=100, accelerator="cpu", barebones=True, limit_val_batches=0)
    trainer.fit(model := getattr(lightning_fairmeta, method)(), data)
    return model


def adapt_many(folder: Path, method: str, tasks: int, with_loop: bool) -> list[float]:
    """Give the seconds and the added megabytes of ``adapt_all``, a loop's seconds, and the largest difference."""
    table = pd.read_csv(folder / "table.csv", nrows=(100 + tasks) * ROWS)
    table["task"] = table.index // ROWS
    model = _fitted(method, EpisodicDataModule(table[: 100 * ROWS], "task", "label", sensitive="group"))
    rows = table[100 * ROWS :].assign(label=lambda rows: rows["label"].where(rows.index % ROWS < LABELLED))
    model.adapt(rows[:ROWS])
    # This sets the peak back to the memory in use.
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _peak(), time.perf_counter()
    sites = model.adapt_all(rows, verbose=False)
    figures = [time.perf_counter() - start, _peak() - before]
    if not with_loop:
        return figures
    start = time.perf_counter()
    alone = {task: model.adapt(own) for task, own in rows.groupby("task")}
    seconds, probe = time.perf_counter() - start, table[:50].drop(columns="task")
    differences = [
        (site.predict_proba(probe) - sites[task].predict_proba(probe)).abs().max() for task, site in alone.items()
    ]
    return [*figures, seconds, max(differences)]


def adapting(folder: Path) -> None:
    scale.write(scale.Case((100 + TASKS[-1]) * ROWS), folder)
    header("Method", "Loop", "`adapt_all`", "Times as fast", "Largest difference")
    for method in METHODS:
        seconds, _, loop, difference = measure(ROOT, adapt_many, folder, method, TASKS[1], True)
        row(method, f"{loop:.1f} s", f"{seconds:.1f} s", f"{loop / seconds:.1f}", f"{difference:.0e}")
    header("Tasks", "Seconds", "Added MB")
    for tasks in TASKS:
        seconds, megabytes = measure(ROOT, adapt_many, folder, METHODS[0], tasks, False)
        row(f"{tasks:,}", f"{seconds:.1f}", f"{megabytes:.0f}")


def one_row(folder: Path) -> None:
    """Time ``predict`` of each of 1,000 rows of Adult, as a dict, by a saved model of two tasks."""
    data = EpisodicDataModule("adult-occupation", test_tasks=["Sales", "Tech-support"])
    rows = pd.concat([data.rows_of("Sales"), data.rows_of("Tech-support")]).sample(frac=1, random_state=0)
    records = rows[-1000:].drop(columns="income").to_dict("records")
    header("Method", "Median ms", "Mean ms", "99th percentile")
    for method in METHODS:
        learned = (
            TaskCorrection("education-num").fit(data, verbose=False)
            if method == "TaskCorrection"
            else _fitted(method, data)
        )
        learned.adapt_all(rows[:2000], verbose=False).save(folder / method)
        sites = lightning_fairmeta.load(folder / method)
        waits = []
        for record in records:
            start = time.perf_counter()
            sites.predict(record)
            waits.append(1000 * (time.perf_counter() - start))
        row(method, *(f"{figure:.2f}" for figure in (np.median(waits), np.mean(waits), np.quantile(waits, 0.99))))


def audit_file(path: Path) -> list[float]:
    start = time.perf_counter()
    audit(path, "hired", "yes", ["sex", "race"], "site", "good").save(path.parent / "audit")
    return [time.perf_counter() - start, _peak()]


def _command_against_pandas(path: Path, sensitive: list[str], others: list[str]) -> list[float]:
    """Give the median seconds of ``fairmeta audit``, and of a program that only reads and groups the same columns."""
    flags = ["--decision", "hired", "--task", "site", "--out", str(path.parent / "audit")]
    flags += [f"--sensitive={name}" for name in sensitive] + [f"--target={name}" for name in others]
    grouping = f"import pandas; pandas.read_csv({str(path)!r}).groupby({['site', 'hired', *sensitive, *others]}).size()"

    def seconds(*arguments: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=ROOT)
        return time.perf_counter() - start

    runs = [
        (seconds("-m", "lightning_fairmeta", "audit", str(path), *flags), seconds("-c", grouping)) for _ in range(5)
    ]
    return np.median(runs, axis=0).tolist()


def streaming(folder: Path) -> None:
    generator, path = np.random.default_rng(0), folder / "decisions.csv"
    values = {"site": np.char.add("site-", np.arange(1000).astype(str)), "sex": ["f", "m"], "race": list("abcde")}
    header("Decisions", "Seconds", "Peak MB")
    for million in range(1, 6):
        columns = values | dict.fromkeys(["hired", "good"], ("yes", "no"))
        table = pd.DataFrame({name: generator.choice(own, 10**6) for name, own in columns.items()})
        table.assign(id=table.index + million * 10**6).to_csv(path, mode="a", header=million == 1, index=False)
        if million in (1, 5):
            row(f"{million} million", *(f"{figure:.0f}" for figure in measure(ROOT, audit_file, path)))
    header("Audited", "`fairmeta audit`", "pandas", "Times as long")
    for sensitive, others in [(["sex"], []), (["sex", "race"], ["good"])]:
        ours, theirs = _command_against_pandas(path, sensitive, others)
        row(", ".join(sensitive + others), f"{ours:.1f} s", f"{theirs:.1f} s", f"{ours / theirs:.1f}")


def errors(folder: Path) -> None:
    """Audit 100 tasks, of which all lie at the bound, or all but the first."""
    generator = np.random.default_rng(0)

    def flagged(rates: np.ndarray, rows: int) -> np.ndarray:
        women = generator.binomial(rows, 0.5, len(rates))
        sizes = np.stack([women, rows - women], axis=1)
        hired = generator.binomial(sizes, rates)
        cells = pd.MultiIndex.from_product(
            [range(len(rates)), ["f", "m"], [False, True]], names=["site", "sex", "hired"]
        )
        table = cells.to_frame(index=False).assign(n=np.stack([sizes - hired, hired], axis=-1).ravel())
        tasks = audit(table, "hired", sensitive="sex", task="site", count="n").tasks
        return tasks["task"][tasks["verdict"] == "not met"].to_numpy()

    header("Rates", "Rows of a task", "Audits that flag any task", "Audits that flag the wide one")
    for usual, wide, rows in [
        ((0.4, 0.5), (0.375, 0.625), 1000),
        ((0.7, 0.8), (0.55, 0.8), 1000),
        ((0.4, 0.5), None, 100),
    ]:
        false = np.mean([len(flagged(np.array([usual] * 100), rows)) > 0 for _ in range(AUDITS)])
        found = wide and np.mean([0 in flagged(np.array([wide] + [usual] * 99), rows) for _ in range(AUDITS)])
        row(usual, f"{rows:,}", f"{false:.1%}", f"{found:.1%} at {wide}" if wide else "")


def main() -> None:
    parts = {part.__name__: part for part in (adapting, one_row, streaming, errors)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
