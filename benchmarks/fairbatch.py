"""Measure FairBatch with real Trainers: ``python benchmarks/fairbatch.py [PART ...]``.

Every figure is a mean over seeds, on rows that took no part in training. A seed also sets the split of a table. Tables
other than Adult come from the folder that ``FAIRMETA_DATA`` names. ``--keep FILE`` reuses finished runs.
"""

import argparse
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fairbatch_data as data
import fairbatch_digits
import fairbatch_runs as runs
import pandas as pd
import scipy
import torch

CRITERIA = ("demographic_parity", "equal_opportunity", "equalized_odds")
GAP_OF = dict(zip(CRITERIA, ("parity", "opportunity", "odds"), strict=True))
MODELS = {"logistic": (), "mlp": (40, 40)}
GAPS = ["accuracy", "parity", "opportunity", "odds"]


class Line(NamedTuple):
    """A line of a table, with the run of one seed. Its ``gap`` and accuracy are paired with those of ``against``."""

    name: str
    seeds: int
    run: Callable[[int], dict[str, float]]
    against: str | None = None
    gap: str = "parity"


def _mlp(table: str, criterion: str | None, **options: Any) -> Callable[[int], dict[str, float]]:
    fair = criterion and {"criterion": criterion}
    return partial(runs.network, partial(data.split, table), hidden=MODELS["mlp"], fair=fair, **options)


def _steered(title: str, table: str, seeds: int, criteria: Sequence[str] = CRITERIA, **options: Any) -> Iterator[Line]:
    yield Line(plain := f"{title}: no callback", seeds, _mlp(table, None, **options))
    for criterion in criteria:
        yield Line(f"{title}: {criterion}", seeds, _mlp(table, criterion, **options), plain, GAP_OF[criterion])


def rivals() -> Iterator[Line]:
    for table, seeds in (("adult", 10), ("acs-income", 10), ("acs-income-race", 3)):
        yield Line(f"{table}: no callback", seeds, _mlp(table, None))
        for criterion in CRITERIA:
            reduction = partial(runs.reduction, partial(data.split, table), criterion)
            yield Line(rival := f"{table}: fairlearn, {criterion}", seeds, reduction)
            yield Line(f"{table}: FairBatch, {criterion}", seeds, _mlp(table, criterion), rival, GAP_OF[criterion])


def short() -> Iterator[Line]:
    for table in ("adult", "acs-income"):
        yield from _steered(table, table, 5, CRITERIA[:1], batch_size=32, steps=150)


def decaying() -> Iterator[Line]:
    short_run = {"batch_size": 32, "steps": 150, "lr": 0.003, "decays": True}
    for table in ("adult", "acs-income", "acs-income-race", "communities", "nypd-stops", "stroke-hospitals", "bank"):
        yield from _steered(table, table, 5, CRITERIA[:1], **short_run)
    yield from _steered("gusto at 0.07", "gusto", 5, CRITERIA[:1], threshold=0.07, **short_run)


def digits() -> Iterator[Line]:
    run = fairbatch_digits.conv_net
    yield Line(plain := "no callback", 5, partial(run, fair=None))
    for lever in ("sampling", "weights"):
        for validates in (False, True):
            name = f"{lever}, {'with' if validates else 'without'} val_groups"
            yield Line(name, 5, partial(run, fair={"lever": lever}, validates=validates), plain, "opportunity")


def loaders() -> Iterator[Line]:
    for table in ("adult", "acs-income"):
        for criterion in CRITERIA[:2]:
            yield Line(sampled := f"{table}: FairBatch, {criterion}", 5, _mlp(table, criterion))
            for kind in ("stream", "buckets"):
                run = partial(runs.other_loader, table, kind, criterion)
                yield Line(f"{table}: {kind}, {criterion}", 5, run, sampled, GAP_OF[criterion])


def threshold() -> Iterator[Line]:
    yield from _steered("gusto at 0.07", "gusto", 5, CRITERIA[:2], threshold=0.07)


def harder() -> Iterator[Line]:
    yield from _steered("a tenth of the groups", "adult", 5, CRITERIA[:1], known=0.1)
    yield from _steered("balanced labels", "adult", 5, CRITERIA[1:2], balanced=True)
    yield from _steered("sex is no feature", "adult-blind", 5, CRITERIA[:1])


def tables() -> Iterator[Line]:
    for table, seeds in (("bank", 10), ("communities", 10), ("nypd-stops", 3), ("stroke-hospitals", 10)):
        yield from _steered(table, table, seeds)


def published() -> Iterator[Line]:
    for criterion, epochs in ((None, 300), (CRITERIA[1], 300), (CRITERIA[2], 400), (CRITERIA[0], 450)):
        fair = criterion and {"criterion": criterion, "rule": "published"}
        yield Line(criterion or "no callback", 10, partial(runs.synthetic, epochs=epochs, lr=0.0005, fair=fair))


def noisy() -> Iterator[Line]:
    for rule in ("adaptive", "published"):
        fair: dict[str, Any] = {"criterion": "equalized_odds", "rule": rule}
        fair |= {"alpha": 0.02} if rule == "published" else {}
        for group in (0, 1):
            for of_all_rows in (False, True):
                title = f"{rule}, z={group}, 10% of {'all labels' if of_all_rows else 'its labels'}"
                run = partial(runs.synthetic, epochs=100, lr=0.002, flips=(group, of_all_rows))
                selection = {"clean_share": 0.9 if of_all_rows else 0.95, "warmup_epochs": 25}
                yield Line(f"{title}: plain", 10, partial(run, fair=fair))
                yield Line(f"{title}: selection", 10, partial(run, fair=fair | selection))


def losses() -> Iterator[Line]:
    for name, hidden in MODELS.items():
        for fair in (None, {"criterion": "loss_parity"}):
            run = partial(runs.network, data.rare_and_harder, hidden=hidden, fair=fair, lr=0.01)
            yield Line(f"{name}, {'loss_parity' if fair else 'no callback'}", 5, run)


def trees() -> Iterator[Line]:
    for name in runs.ESTIMATORS:
        for criterion in (None, "demographic_parity"):
            yield Line(f"{name}, {criterion or 'unweighted'}", 3, partial(runs.black_box, name, criterion))


def federated() -> Iterator[Line]:
    criterion = "demographic_parity"
    yield Line(
        "pooled", 3, partial(runs.network, partial(data.split, "adult"), hidden=(), fair={"criterion": criterion})
    )
    yield Line("two private shards", 3, partial(runs.private_shards, criterion))


def overhead() -> Iterator[Line]:
    for name in ("mlp", "convolutional"):
        yield Line(name, 7, partial(runs.overhead, name))


PARTS = {
    rivals: GAPS,
    short: GAPS,
    decaying: GAPS,
    digits: [*GAPS, "logged", "logged_error", "logged_off"],
    loaders: GAPS,
    threshold: GAPS,
    harder: [*GAPS, "balanced_accuracy"],
    tables: GAPS,
    published: ["accuracy", "parity_distance", "opportunity_distance", "odds_distance"],
    noisy: ["accuracy", "odds"],
    losses: ["accuracy", "loss"],
    trees: GAPS,
    federated: GAPS,
    overhead: ["plain_seconds", "steered_seconds", "added"],
}


def _interval(differences: pd.Series) -> str:
    """Give the mean of paired differences, with its 95% interval."""
    mean, reach = differences.mean(), scipy.stats.t.ppf(0.975, len(differences) - 1) * differences.sem()
    return f"{mean:+.3f} ({mean - reach:+.3f} to {mean + reach:+.3f})"


def main() -> None:
    by_name = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(by_name)}; all by default")
    parser.add_argument("--only", default="", help="run only the lines whose name holds this")
    parser.add_argument("--seeds", type=int, help="instead of each line's own number")
    parser.add_argument("--first_seed", type=int, default=0, help="the published runs begin at 0, so tune on others")
    parser.add_argument("--keep", type=Path, help="a file of finished runs, to read and to add to")
    parser.add_argument("--seconds", type=float, help="start no run after so long, and exit with status 3")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(by_name):
        parser.error(f"there is no part {unknown.pop()!r}")

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch"):
        logging.getLogger(package).setLevel(logging.ERROR)
    kept = arguments.keep.read_text().splitlines() if arguments.keep and arguments.keep.exists() else []
    done, began = dict(map(json.loads, kept)), time.monotonic()

    for part in [by_name[name] for name in arguments.parts] or PARTS:
        if part in (rivals, short, decaying, loaders, threshold, published, noisy, tables) and not os.environ.get(
            "FAIRMETA_DATA"
        ):
            print(f"\n{part.__name__}: skipped, since FAIRMETA_DATA names no folder")
            continue
        table, each = {}, {}
        for name, seeds, run, against, gap in (line for line in part() if arguments.only in line.name):
            own_seeds = range(arguments.first_seed, arguments.first_seed + (arguments.seeds or seeds))
            # Parts share the runs that they name alike.
            keys = [f"{part.__name__.replace('loaders', 'rivals')}: {name}: {seed}" for seed in own_seeds]
            for seed, key in zip(own_seeds, keys, strict=True):
                if key in done:
                    continue
                if arguments.seconds is not None and time.monotonic() - began > arguments.seconds:
                    sys.exit(3)
                done[key] = run(seed)
                if arguments.keep:
                    with arguments.keep.open("a") as file:
                        print(json.dumps([key, done[key]]), file=file)
            each[name] = pd.DataFrame([done[key] for key in keys])
            table[name] = {
                **each[name].reindex(columns=PARTS[part]).agg("median" if part is overhead else "mean"),
                "seeds": len(keys),
            }
            for title, column in (("gap", gap), ("accuracy", "accuracy")) if against in each else ():
                table[name][f"paired {title}"] = _interval(each[name][column] - each[against][column])
        shown = pd.DataFrame.from_dict(table, orient="index").loc[list(table)].round(3)
        print(f"\n{part.__name__}\n{shown.to_string(na_rep='')}", flush=True)


if __name__ == "__main__":
    main()
