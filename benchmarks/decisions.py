"""The correction with its defaults against its rivals, on tasks that none of them saw.

    python -m benchmarks.decisions [--seeds 21 22 23] [--keep DIR] [--plot FILE] [--csv FILE] [--jobs N] [PART ...]

The defaults were chosen on seeds 0 and 1. Finished runs stay in DIR, and a second call goes on from them. The tables
that are not built in are read from $FAIRMETA_DATA/tables.
"""

import argparse
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, product
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from matplotlib.figure import Figure

from benchmarks.decisions_runs import FOLDS, OURS, UNLABELLED, WITHOUT_HEAD, Run, execute
from benchmarks.tables import header, row

TABLES = ("acs-income", "adult-occupation", "nypd-stops-race", "nypd-stops-sex", "stroke-hospitals")
SMALL_TASKS = ("adult", "communities", "bank")
RIVALS = ("pooled_trees", "pooled_fairlearn", "OxonFair", "LinearPost", "fixed_blend")
RIVALS += ("trees_fairlearn", "trees_site_thresholds")
RESAMPLES = 2000
CLEAR_GAP = 0.06
"""Three times the default bound. Only the folds that begin with a wider gap are judged."""


@cache
def _read(runs: tuple[Run, ...], keep: Path) -> pd.DataFrame:
    return pd.concat(
        pd.read_csv(run.path(keep), dtype={"task": str}).assign(seed=run.seed, fold=run.fold) for run in runs
    )


@dataclass(frozen=True)
class Results:
    seeds: Sequence[int]
    keep: Path
    execute: Callable[[Sequence[Run], Path], None] = execute
    jobs: int = -1

    def need(self, tables: Iterable[str], methods: Iterable[str], aims: Iterable[str] = ("parity",)) -> None:
        """Do the runs that are not done yet."""
        runs = (Run(*run) for run in product(tables, self.seeds, range(FOLDS), methods, aims))
        folds = groupby((run for run in runs if not run.path(self.keep).exists()), lambda run: (run.table, run.seed))
        Parallel(self.jobs)(delayed(self.execute)(list(same), self.keep) for _, same in folds)

    def records(self, table: str, method: str, aim: str = "parity") -> pd.DataFrame:
        """Give one row for each task and seed."""
        runs = (Run(table, seed, fold, method, aim) for seed, fold in product(self.seeds, range(FOLDS)))
        return _read(tuple(runs), self.keep)

    def figure(self, tables: Sequence[str], method: str, column: str, aim: str = "parity") -> np.ndarray:
        """Give a mean over tasks and then over tables, followed by its value in each resample of the tasks.

        A table's resamples are the same at every call, so differences between results are paired.
        """
        means = []
        for table in tables:
            tasks = self.records(table, method, aim).groupby("task")[column].agg(["sum", "count"])
            generator, count = np.random.default_rng(zlib.crc32(table.encode())), len(tasks)
            weights = np.vstack([np.ones(count), generator.multinomial(count, [1 / count] * count, RESAMPLES)])
            mean = weights @ tasks["sum"].to_numpy() / (weights @ tasks["count"].to_numpy())
            means.append(mean.clip(0) ** 0.5 if column.startswith("squared") else mean)
        return np.mean(means, axis=0)


def value(figure: np.ndarray, form: str = ".3f") -> str:
    return format(figure[0], form)


def interval(figure: np.ndarray, form: str = ".3f") -> str:
    low, high = np.nanquantile(figure[1:], [0.025, 0.975])
    return f"{figure[0]:{form}} ({low:{form}} to {high:{form}})"


def each_and_all(tables: Sequence[str]) -> list[tuple[str, Sequence[str]]]:
    return [*((f"`{table}`", [table]) for table in tables), ("Mean", tables)]


def _levels(results: Results, groups: list[tuple[str, Sequence[str]]], methods: Sequence[str]) -> None:
    header("Accuracy / true gap", *(f"`{method}`" for method in methods))
    for name, tables in groups:
        pairs = ([results.figure(tables, method, key) for key in ("accuracy", "squared_gap")] for method in methods)
        row(name, *(" / ".join(map(value, pair)) for pair in pairs))
    header("Table", "Tasks", "Never gave a true gap")
    for name, tables in groups:
        if len(tables) == 1:
            measured = results.records(tables[0], methods[-1]).groupby("task")["squared_gap"].count()
            row(name, len(measured), (measured == 0).sum())


def _differences(results: Results, groups: list[tuple[str, Sequence[str]]], pairs: Iterable[tuple[str, str]]) -> None:
    header("Table", "Method", "Less", "Accuracy", "True gap")
    for (name, tables), (ours, rival) in product(groups, pairs):
        figures = (
            results.figure(tables, ours, key) - results.figure(tables, rival, key)
            for key in ("accuracy", "squared_gap")
        )
        row(name, f"`{ours}`", f"`{rival}`", *(interval(figure, "+.3f") for figure in figures))


def parity(results: Results) -> None:
    results.need(TABLES, RIVALS + OURS)
    _levels(results, groups := each_and_all(TABLES), RIVALS + OURS)
    _differences(results, groups, product(OURS, RIVALS[1:]))


def _folds(records: pd.DataFrame) -> pd.DataFrame:
    """Return each fold's true gap ``before`` and ``after``, and whether over half stays by two standard errors."""
    folds = records.assign(beyond_half=records["squared_gap"] - records["squared_gap_before"] / 4)
    each = folds.groupby(["seed", "fold"])
    return pd.DataFrame(
        {
            "before": each["squared_gap_before"].mean().clip(0) ** 0.5,
            "after": each["squared_gap"].mean().clip(0) ** 0.5,
            "is_clearly_open": each["beyond_half"].mean() > 2 * each["beyond_half"].sem(),
            "is_refused": each["fit_refused"].any() | each["adapt_refused"].any(),
        }
    )


def ours(results: Results) -> None:
    """Report the two methods alone, with the worst fold beside the mean."""
    results.need(TABLES, OURS)
    _levels(results, each_and_all(TABLES), OURS)
    header("Table", "Method", "Mean", "Worst fold", "Over half stays", "Beyond noise", "Refused")
    for table, method in product(TABLES, OURS):
        folds = _folds(results.records(table, method))
        judged = folds[folds["before"] > CLEAR_GAP]
        shares_left = judged["after"] / judged["before"]
        worst = judged.loc[shares_left.idxmax()]
        means = (value(results.figure([table], method, column)) for column in ("squared_gap_before", "squared_gap"))
        row(
            f"`{table}`",
            f"`{method}`",
            " to ".join(means),
            f"{worst['before']:.3f} to {worst['after']:.3f}",
            f"{(shares_left > 0.5).sum()} of {len(judged)}",
            judged["is_clearly_open"].sum(),
            folds["is_refused"].sum(),
        )


def head(results: Results) -> None:
    """Report what a head from 20 labels does where many tasks have few rows of one group."""
    tables = ["nypd-stops-sex"]
    methods = (WITHOUT_HEAD, "trees_corrected")
    results.need(tables, methods)
    groups = each_and_all(tables)[:-1]
    _levels(results, groups, methods)
    _differences(results, groups, [("trees_corrected", WITHOUT_HEAD)])


def small_tasks(results: Results) -> None:
    results.need(SMALL_TASKS, ("pooled_fairlearn", "DecisionPDFM"))
    rivals = ("pooled_fairlearn",)
    groups = each_and_all(SMALL_TASKS)[:-1]
    _levels(results, groups, (*rivals, "DecisionPDFM"))
    _differences(results, groups, product(["DecisionPDFM"], rivals))


def criteria(results: Results) -> None:
    tables = [table for table in TABLES if table != "adult-occupation"]
    cases = [
        ("opportunity", "squared_equal_opportunity", tables),
        ("odds", "squared_equalized_odds", tables),
        ("parity", "squared_gap", ["acs-income-race"]),
    ]
    for aim, _, own in cases:
        results.need(own, OURS, ("free", aim))
        results.need(own, ["coin"])
    header("Aim", "Method", "Gap without", "With", "Share left", "A coin's gap", "Accuracy without", "With")
    for (aim, column, own), method in product(cases, OURS):
        free, fair = (results.figure(own, method, column, name) for name in ("free", aim))
        accuracies = (value(results.figure(own, method, "accuracy", name)) for name in ("free", aim))
        coin = value(results.figure(own, "coin", column))
        row(aim, f"`{method}`", value(free), value(fair), interval(fair / free, ".0%"), coin, *accuracies)


def operating_points(results: Results) -> None:
    cases = [
        ("acs-income", "capacity", ("selection_rate", "off_capacity", "impact_ratio", "accuracy")),
        ("gusto", "balanced", ("balanced_accuracy", "squared_gap")),
    ]
    for table, aim, _ in cases:
        results.need([table], OURS, (f"{aim}-free", aim))
    for table, aim, columns in cases:
        header("Method", "Aim", *(column.replace("squared", "true") for column in columns))
        for method, name in product(OURS, (f"{aim}-free", aim)):
            row(f"`{method}`", name, *(interval(results.figure([table], method, key, name)) for key in columns))


def forecast(results: Results) -> None:
    results.need(TABLES, OURS)
    header("Table", "Method", *(f"{rows} unlabelled rows" for rows in UNLABELLED))
    for (name, tables), method in product(each_and_all(TABLES), OURS):
        covered = (results.figure(tables, method, f"covered_{rows}") for rows in UNLABELLED)
        row(name, f"`{method}`", *(interval(figure, ".0%") for figure in covered))


def plot(results: Results, path: Path) -> None:
    """Draw each method's accuracy against its true gap, with a panel for each table and one for their mean."""
    figure = Figure(figsize=(10, 6.2), layout="constrained")
    for axes, (name, tables) in zip(figure.subplots(2, 3).flat, each_and_all(TABLES), strict=True):
        for method, marker in zip(RIVALS + OURS, "xs^P*v<oD", strict=True):
            gap, accuracy = (results.figure(tables, method, key) for key in ("squared_gap", "accuracy"))
            (point,) = axes.plot(gap[0], accuracy[0], marker, label=method)
            axes.hlines(accuracy[0], *np.quantile(gap[1:], [0.025, 0.975]), colors=point.get_color(), alpha=0.4)
        axes.set(title=name.strip("`"), xlim=(0, None))
        axes.locator_params(nbins=5)
    figure.supxlabel("True parity gap at unseen tasks, with a 95% interval (lower is fairer)")
    figure.supylabel("Accuracy")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=110)


def write_csv(results: Results, path: Path) -> None:
    """Write each method's accuracy and true gap with their 95% intervals, for each table and for their mean."""
    records = []
    for (name, tables), method in product(each_and_all(TABLES), RIVALS + OURS):
        record = {"table": name.strip("`"), "method": method, "seeds": " ".join(map(str, results.seeds))}
        for column, key in {"accuracy": "accuracy", "true_gap": "squared_gap"}.items():
            figure = results.figure(tables, method, key)
            low, high = np.nanquantile(figure[1:], [0.025, 0.975])
            record |= {column: figure[0], f"{column}_low": low, f"{column}_high": high}
        records.append(record)
    pd.DataFrame(records).to_csv(path, index=False, float_format="%.3f")


def main() -> None:
    parts: dict[str, Callable[[Results], None]] = {
        part.__name__: part for part in (ours, parity, head, small_tasks, criteria, operating_points, forecast)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--keep", type=Path, default=Path("build/decisions"))
    parser.add_argument("--plot", type=Path, help="an image file for the part parity")
    parser.add_argument("--csv", type=Path, help="a file for the figures of the part parity")
    parser.add_argument("--jobs", type=int, default=-1, help="processes; by default one for each core")
    options = parser.parse_args()
    results = Results(options.seeds, options.keep, jobs=options.jobs)
    for part in options.parts:
        parts[part](results)
    if options.plot:
        plot(results, options.plot)
    if options.csv:
        write_csv(results, options.csv)


if __name__ == "__main__":
    main()
