"""Measure FairBatch with real Trainers: ``python benchmarks/fairbatch.py [PART ...]``.

Every figure is a mean over seeds, on rows that took no part in training. The parts ``published``, ``noisy`` and
``tables`` need the folder that ``FAIRMETA_DATA`` names. With ``--keep FILE``, finished runs are not repeated.
"""

import argparse
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fairbatch_data as data
import fairbatch_runs as runs
import pandas as pd
import torch

CRITERIA = ("demographic_parity", "equal_opportunity", "equalized_odds")
MODELS = {"logistic": (), "mlp": (40, 40)}
GAPS = ["accuracy", "parity", "opportunity", "odds"]

Row = tuple[str, int, Callable[[int], dict[str, float]]]
"""A line of a table: its name, its number of seeds, and the run of one seed."""


def _networks(title: str, load: Callable[[], Any], seeds: int, **options: Any) -> Iterator[Row]:
    for name, hidden in MODELS.items():
        for criterion in (None, *CRITERIA):
            fair = criterion and {"criterion": criterion}
            run = partial(runs.network, load, hidden=hidden, fair=fair, **options)
            yield f"{title}{name}, {criterion or 'no callback'}", seeds, run


def adult() -> Iterator[Row]:
    yield from _networks("", data.adult, 5)
    for criterion in CRITERIA:
        yield f"ExponentiatedGradient, {criterion}", 1, partial(runs.reduction, data.adult, criterion)


def harder() -> Iterator[Row]:
    yield from _networks("batch 512: ", data.adult, 2, batch_size=512)
    yield from _networks("3 epochs: ", data.adult, 2, epochs=3)
    yield from _networks("five races: ", partial(data.adult, "race"), 2)
    yield from _networks("sex is no feature: ", partial(data.adult, blind=True), 2)


def tables() -> Iterator[Row]:
    for name in ("communities", "bank"):
        yield from _networks(f"{name}: ", partial(data.built_in, name), 5 if name == "communities" else 2)


def published() -> Iterator[Row]:
    for criterion, epochs in ((None, 300), (CRITERIA[1], 300), (CRITERIA[2], 400), (CRITERIA[0], 450)):
        fair = criterion and {"criterion": criterion, "rule": "published"}
        yield criterion or "no callback", 10, partial(runs.synthetic, epochs=epochs, lr=0.0005, fair=fair)


def noisy() -> Iterator[Row]:
    for rule in ("adaptive", "published"):
        fair: dict[str, Any] = {"criterion": "equalized_odds", "rule": rule}
        fair |= {"alpha": 0.02} if rule == "published" else {}
        for group in (0, 1):
            for of_all_rows in (False, True):
                title = f"{rule}, z={group}, 10% of {'all labels' if of_all_rows else 'its labels'}"
                run = partial(runs.synthetic, epochs=100, lr=0.002, flips=(group, of_all_rows))
                selection = {"clean_share": 0.9 if of_all_rows else 0.95, "warmup_epochs": 25}
                yield f"{title}: plain", 10, partial(run, fair=fair)
                yield f"{title}: selection", 10, partial(run, fair=fair | selection)


def losses() -> Iterator[Row]:
    for name, hidden in MODELS.items():
        for fair in (None, {"criterion": "loss_parity"}):
            run = partial(runs.network, partial(data.rare_and_harder, 0), hidden=hidden, fair=fair, lr=0.01)
            yield f"{name}, {'loss_parity' if fair else 'no callback'}", 5, run


def trees() -> Iterator[Row]:
    for name in runs.ESTIMATORS:
        for criterion in (None, "demographic_parity"):
            yield f"{name}, {criterion or 'unweighted'}", 3, partial(runs.black_box, name, criterion)


def federated() -> Iterator[Row]:
    criterion = "demographic_parity"
    yield "pooled", 3, partial(runs.network, data.adult, hidden=(), fair={"criterion": criterion})
    yield "two private shards", 3, partial(runs.private_shards, criterion)


def overhead() -> Iterator[Row]:
    for name in ("mlp", "convolutional"):
        yield name, 5, partial(runs.overhead, name)


PARTS = {
    adult: GAPS,
    harder: GAPS,
    tables: GAPS,
    published: ["accuracy", "parity_distance", "opportunity_distance", "odds_distance"],
    noisy: ["accuracy", "odds"],
    losses: ["accuracy", "loss"],
    trees: GAPS,
    federated: GAPS,
    overhead: ["plain_seconds", "steered_seconds", "added"],
}


def main() -> None:
    by_name = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(by_name)}; all by default")
    parser.add_argument("--only", default="", help="run only the lines whose name holds this")
    parser.add_argument("--seeds", type=int, help="instead of each line's own number")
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
        if part in (published, noisy, tables) and not os.environ.get("FAIRMETA_DATA"):
            print(f"\n{part.__name__}: skipped, since FAIRMETA_DATA names no folder")
            continue
        table = {}
        for name, seeds, run in (row for row in part() if arguments.only in row[0]):
            keys = [f"{part.__name__}: {name}: {seed}" for seed in range(arguments.seeds or seeds)]
            for seed, key in enumerate(keys):
                if key in done:
                    continue
                if arguments.seconds is not None and time.monotonic() - began > arguments.seconds:
                    sys.exit(3)
                done[key] = run(seed)
                if arguments.keep:
                    with arguments.keep.open("a") as file:
                        print(json.dumps([key, done[key]]), file=file)
            table[name] = {**pd.DataFrame([done[key] for key in keys])[PARTS[part]].mean(), "seeds": len(keys)}
        print(f"\n{part.__name__}\n{pd.DataFrame.from_dict(table, orient='index').round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
