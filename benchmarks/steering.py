"""Two years of decisions with `update`, beside adapting once and adapting each quarter.

    python -m benchmarks.steering [--keep DIR] [PART ...]

Finished runs stay in DIR, and a second call goes on from them. The tables that are not built in are read from
$FAIRMETA_DATA/tables. Run nothing else beside the part speed.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import scale
from benchmarks.steering_streams import JUMP, MONTHS, ROWS, Streams, fitted
from benchmarks.tables import header, row
from lightning_fairmeta import AdaptedTasks, EpisodicDataModule, TaskCorrection, load
from lightning_fairmeta.atomic import atomic_write

TEST_FOLDS = (1, 2)
LARGE = ("acs-income", "adult-occupation", "nypd-stops-race", "nypd-stops-sex")
WAYS = ("Adapt once", "Adapt each quarter", "`update`")
BOUND = 0.02
CAPACITY = 0.15
RATIO = 0.8
AIMS: dict[str, dict[str, Any]] = {"gap": {}, "capacity": {"capacity": CAPACITY, "min_ratio": RATIO}}


@dataclass(frozen=True)
class Case:
    """Some streams.

    Attributes:
        repeats: The streams of each task and kind of drift.
        is_unequal: A month has a lognormal number of rows, with a median of 120 and a mean of 200, and one in ten none.
        is_log: `update` gets only the task, the group and the decision.
    """

    name: str
    tables: Sequence[str] = LARGE
    aim: str = "gap"
    repeats: int = 1
    jump: float = JUMP
    is_unequal: bool = False
    is_log: bool = False
    ways: Sequence[str] = (WAYS[0], WAYS[2])

    def sizes(self, streams: int, generator: np.random.Generator) -> np.ndarray:
        if not self.is_unequal:
            return np.full(streams, ROWS)
        return generator.lognormal(np.log(120), 1.1, streams).astype(int) * (generator.random(streams) > 0.1)


def _correction(table: str, fold: int, aim: str, group_aware: bool, keep: Path) -> TaskCorrection:
    folder = keep / "fits" / f"{table}-{fold}-{aim}-{group_aware}"
    if not (folder / "model.json").exists():
        fitted(table, fold, group_aware=group_aware, **AIMS[aim]).save(folder)
    return load(folder)


def _sums(rows: pd.DataFrame, decisions: pd.Series, unit: float | None) -> pd.DataFrame:
    """Add up each stream's and group's outputs, their squares, and how well they predict."""
    if unit:
        outputs = (decisions / unit).to_frame("number")
        quality = -(((decisions - rows["label"]) / unit) ** 2)
    else:
        outputs = pd.get_dummies(decisions).filter(items=[1]) if decisions.dtype == int else pd.get_dummies(decisions)
        quality = decisions == rows["label"]
    cells = rows[["task", "group"]].assign(rows=1, quality=quality.astype(float))
    each = [cells.assign(output=name, sum=values * 1.0, squares=values**2.0) for name, values in outputs.items()]
    return pd.concat(each).groupby(["task", "output", "group"], as_index=False).sum()


def _months(case: Case, table: str, fold: int, fair: TaskCorrection) -> Iterator[pd.DataFrame]:
    """Yield the sums of each month and way. All ways decide on the same rows, and none sees a label."""
    generator = np.random.default_rng(fold)
    streams = Streams.of(table, fold, case.repeats, case.jump, generator)
    seen = [streams.draw(0, ROWS, generator).drop(columns="label")]
    models: dict[str, AdaptedTasks] = dict.fromkeys(case.ways, fair.adapt_all(seen[0], verbose=False, check=False))
    for month in range(1, MONTHS + 1):
        rows = streams.draw(month, case.sizes(len(streams.plan), generator), generator)
        seen = [*seen[-5:], rows.drop(columns="label")]
        for way, sites in models.items():
            decisions = sites.predict(seen[-1], check=False)
            if way == WAYS[1] and month % 3 == 0:
                adapted = fair.adapt_all(pd.concat(seen, ignore_index=True), verbose=False, check=False)
                models[way] = sites.updated_by(adapted)
            if way == WAYS[2]:
                log = seen[-1][["task", "group"]] if case.is_log else seen[-1]
                models[way] = sites.update(log.assign(decided=decisions), month, "decided", check=False)
            limited = [task.name for task in models[way].tasks.values() if "limit on steering" in str(task.cautions)]
            sums = _sums(rows, decisions, streams.unit)
            yield sums.assign(way=way, month=month, is_limited=sums["task"].isin(limited))


def _squared_gaps(sums: pd.DataFrame) -> pd.Series:
    """Return each stream's mean squared difference between two groups in one month, without its sampling variance."""
    sums = sums[sums["rows"] > 1].set_index(["way", "task", "month", "output", "group"])
    means = sums["sum"] / sums["rows"]
    variances = ((sums["squares"] / sums["rows"] - means**2) / (sums["rows"] - 1)).unstack()
    means = means.unstack()
    pairs = [(means[one] - means[two]) ** 2 - variances[one] - variances[two] for one, two in combinations(means, 2)]
    return pd.concat(pairs).groupby(["way", "task"]).mean()


def _figures(sums: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each way and stream."""
    totals = sums.groupby(["way", "task", "output", "group"])[["sum", "rows"]].sum()
    rates = (totals["sum"] / totals["rows"]).groupby(["way", "task", "output"])
    whole = sums.groupby(["way", "task"])[["sum", "rows", "quality"]].sum()
    figures = {
        "gap": (rates.max() - rates.min()).groupby(["way", "task"]).max(),
        "ratio": (rates.min() / rates.max()).groupby(["way", "task"]).min(),
        "selected": whole["sum"] / whole["rows"],
        "quality": whole["quality"] / whole["rows"],
        "squared_gap": _squared_gaps(sums),
        "limited": sums.groupby(["way", "task"])["is_limited"].mean(),
    }
    return pd.DataFrame(figures).reset_index()


def results(case: Case, group_aware: bool, keep: Path) -> pd.DataFrame:
    """Run what is not kept yet, and return the figures of all streams."""
    parts = []
    for table in case.tables:
        for fold in TEST_FOLDS:
            path = keep / f"{case.name}-{table}-{fold}-{group_aware}.csv"
            if not path.exists():
                fair = _correction(table, fold, case.aim, group_aware, keep)
                figures = _figures(pd.concat(_months(case, table, fold, fair)))
                with atomic_write(path) as file:
                    figures.to_csv(file, index=False)
            parts.append(pd.read_csv(path).assign(table=table))
    return pd.concat(parts)


def _cells(streams: pd.DataFrame, way: str) -> list[str]:
    once = streams[streams["way"] == WAYS[0]]
    own = streams[streams["way"] == way]
    return [
        f"{own['gap'].mean():.3f}",
        f"{own['gap'].mean() / once['gap'].mean():.0%}",
        f"{(own['gap'] <= BOUND).mean():.0%}",
        f"{own['quality'].mean() - once['quality'].mean():+z.4f}",
        f"{max(own['squared_gap'].mean(), 0) ** 0.5:.3f}",
    ]


def _beside_once(name: str, streams: pd.DataFrame, group_aware: bool) -> None:
    once, steered = _cells(streams, WAYS[0]), _cells(streams, WAYS[2])
    gap, _, within, _, month = (f"{before} → {after}" for before, after in zip(once, steered, strict=True))
    own = streams[streams["way"] == WAYS[2]]
    row(name, _yes(group_aware), len(own), gap, within, steered[3], month, f"{own['limited'].mean():.0%}")


def _yes(group_aware: bool) -> str:
    return "yes" if group_aware else "no"


_BESIDE_ONCE = ("Streams", "Group-aware", "Count", "Gap", "Within .02", "Accuracy", "Gap of a month", "Limit binds")


def two_groups(keep: Path) -> None:
    case = Case("two", repeats=6, ways=WAYS)
    both = {group_aware: results(case, group_aware, keep) for group_aware in (False, True)}
    header("Group-aware", "Way", "Gap", "Of adapting once", "Within .02", "Accuracy", "Gap of a month")
    for group_aware, streams in both.items():
        for way in WAYS:
            row(_yes(group_aware), way, *_cells(streams, way))
    header(*_BESIDE_ONCE)
    for group_aware, streams in both.items():
        for table, own in streams.groupby("table"):
            _beside_once(f"`{table}`", own, group_aware)


def variants(keep: Path) -> None:
    cases = {
        "Unequal months": Case("unequal", is_unequal=True),
        "A log without features": Case("log", is_log=True),
        "Jumps twice as high": Case("jump", jump=2 * JUMP),
        "Small tasks": Case("small", ["stroke-hospitals"], repeats=2),
        "Four groups": Case("four", ["acs-income-four"]),
        "Five classes": Case("classes", ["crash-injuries"], repeats=2),
        "A number": Case("number", ["salaries"]),
    }
    header(*_BESIDE_ONCE)
    for name, case in cases.items():
        for group_aware in (False, True):
            _beside_once(name, results(case, group_aware, keep), group_aware)


def capacity(keep: Path) -> None:
    case = Case("capacity", LARGE[:3], "capacity", repeats=2)
    header("Group-aware", "Way", "Impact ratio", "At least .8", "Off capacity", "Within .005", "Accuracy")
    for group_aware in (False, True):
        streams = results(case, group_aware, keep)
        for way, own in streams.groupby("way", sort=False):
            off = (own["selected"] - CAPACITY).abs()
            ratios = (f"{own['ratio'].mean():.2f}", f"{(own['ratio'] >= RATIO).mean():.0%}")
            shares = (f"{off.mean():.4f}", f"{(off <= 0.005).mean():.0%}")
            row(_yes(group_aware), way, *ratios, *shares, _cells(streams, str(way))[3])


def _seconds(folder: Path, action: Callable[[AdaptedTasks], Any]) -> float:
    sites = load(folder)
    start = time.perf_counter()
    action(sites)
    return time.perf_counter() - start


def speed(keep: Path) -> None:
    """Time 2,000 sites with a million rows, on freshly loaded models."""
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        scale.write(scale.Case(1_420_000), root)
        table = pd.read_csv(root / "table.csv")
        table["x9"] += 2 * table["group"]
        data = EpisodicDataModule(table[:20_000], "task", "label", sensitive="group")
        table = table[20_000:].drop(columns="label").assign(task=np.arange(1_400_000) % 2000)
        first, rows = table[:400_000], table[400_000:]
        header("Correction", "`predict`", "`update`", "Times as long")
        for name, options in {
            "Default": {},
            "Group-aware": {"group_aware": True},
            "Capacity": AIMS["capacity"],
        }.items():
            TaskCorrection("x0", **options).fit(data, verbose=False).adapt_all(first, verbose=False).save(root / name)
            actions = (lambda sites: sites.predict(rows), lambda sites: sites.update(rows, 1))
            predict, update = np.median([[_seconds(root / name, one) for one in actions] for _ in range(3)], axis=0)
            row(name, f"{predict:.1f} s", f"{update:.1f} s", f"{update / predict:.2f}")


def main() -> None:
    parts = {part.__name__: part for part in (two_groups, variants, capacity, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--keep", type=Path, default=Path("build/steering"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in options.parts:
        parts[part](options.keep)


if __name__ == "__main__":
    main()
