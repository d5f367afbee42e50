"""DecisionPDFM with its defaults against fairlearn, on tasks that neither saw.

    python -m benchmarks.decisions [--seeds 2 3 4 5 6] [--keep DIR] [PART ...]

The defaults were chosen on seeds 0 and 1. Finished runs stay in DIR, and a second call goes on from them.
"""

import argparse
import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from benchmarks.tables import header, row
from lightning_fairmeta import DecisionPDFM, EpisodicDataModule
from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.comparison import protocol, rivals
from lightning_fairmeta.comparison.results import estimate

FOLDS, STEPS = 3, 1000
DATA_SETS = ("adult-occupation", "adult", "communities", "bank")
MEASURES = ("accuracy", "balanced_accuracy", "true_gap")
CRITERIA = {
    "equal_opportunity": ("sex", "opportunity_gap"),
    "equalized_odds": ("sex", "odds_gap"),
    "demographic_parity": ("race", "true_gap"),
}
Run = Callable[[EpisodicDataModule], pd.DataFrame]


def ours(fold: EpisodicDataModule, **options: Any) -> pd.DataFrame:
    torch.manual_seed(fold.seed)
    model = DecisionPDFM(**options)
    return protocol.score_method(model, fold, protocol.fit(model, fold, STEPS))


def rival(name: str, fold: EpisodicDataModule) -> pd.DataFrame:
    return protocol.score_rival(rivals.RIVALS[name](fold, "demographic_parity"), fold)


def records(run: Run, data: EpisodicDataModule, seeds: list[int], stem: Path) -> pd.DataFrame:
    """Give each task's figures under each seed."""
    paths = []
    for seed in seeds:
        for number, fold in enumerate(protocol.folds(data, FOLDS, seed)):
            paths.append(stem.with_name(f"{stem.name}-{seed}-{number}.csv"))
            if not paths[-1].exists():
                figures = run(fold)
                with atomic_write(paths[-1]) as file:
                    figures.to_csv(file)
    return pd.concat(map(pd.read_csv, paths))


def shown(*figures: float, sign: str = "") -> str:
    value, *limits = (f"{figure:{sign}.3f}".replace("0.", ".") for figure in figures)
    return f"{value} ({limits[0]} to {limits[1]})" if limits else value


def against_fairlearn(seeds: list[int], keep: Path, names: Sequence[str] = DATA_SETS) -> None:
    header("Data", "Method", "Accuracy", "Balanced accuracy", "True gap", "Constant")
    for name in names:
        data = EpisodicDataModule(name)
        runs = {own: partial(rival, own) for own in ("pooled_logistic", "pooled_fairlearn")} | {"DecisionPDFM": ours}
        results = {method: records(run, data, seeds, keep / f"{name}-{method}") for method, run in runs.items()}
        for method, own in results.items():
            row(f"`{name}`", f"`{method}`", *(shown(estimate(own, key)[0]) for key in (*MEASURES, "constant")))
        paired = [estimate(results["DecisionPDFM"], key, results["pooled_fairlearn"]) for key in MEASURES]
        row("", "Minus fairlearn", *(shown(*difference, sign="+") for difference in paired), "")


def other_criteria(seeds: list[int], keep: Path, names: Sequence[str] = tuple(CRITERIA)) -> None:
    header("Constraint", "Measure", "Without", "With", "Difference", "Accuracy without", "With")
    for criterion in names:
        sensitive, measure = CRITERIA[criterion]
        data = EpisodicDataModule("adult-occupation", sensitive=sensitive)
        free = records(partial(ours, max_gap=1), data, seeds, keep / f"free-{sensitive}")
        fair = records(partial(ours, criterion=criterion), data, seeds, keep / f"{criterion}-{sensitive}")
        gaps, accuracies = ([shown(estimate(own, key)[0]) for own in (free, fair)] for key in (measure, "accuracy"))
        row(
            f"`{criterion}`, {sensitive}",
            f"`{measure}`",
            *gaps,
            shown(*estimate(fair, measure, free), sign="+"),
            *accuracies,
        )


def main() -> None:
    parts: dict[str, Callable[..., None]] = {"fairlearn": against_fairlearn, "criteria": other_criteria}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4, 5, 6])
    parser.add_argument("--keep", type=Path, default=Path("build/decisions"))
    parser.add_argument("--data", nargs="+", choices=DATA_SETS, default=DATA_SETS, help="for the part fairlearn")
    parser.add_argument("--criteria", nargs="+", choices=CRITERIA, default=CRITERIA, help="for the part criteria")
    options = parser.parse_args()
    parts["criteria"] = partial(other_criteria, names=options.criteria)
    parts["fairlearn"] = partial(against_fairlearn, names=options.data)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for part in options.parts:
        parts[part](options.seeds, options.keep)


if __name__ == "__main__":
    main()
