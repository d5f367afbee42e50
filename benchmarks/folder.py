"""The size of a folder of many sites as the periods pass, and the CPU seconds of opening and saving it.

python -m benchmarks.folder [--sites 2000] [--periods 24] [--rows 50]
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.tables import header, row
from lightning_fairmeta import EpisodicDataModule, TaskCorrection, load

PARTS = {"Current rules": ("model.json", "weights-*"), "Record": ("record-*",), "Earlier versions": ("earlier-*",)}


def draw(sites: int, rows: int, seed: int) -> pd.DataFrame:
    """Draw scored people, at sites whose groups differ by an amount of their own."""
    random = np.random.default_rng(seed)
    site = np.repeat(np.arange(sites), rows)
    group = random.integers(2, size=len(site))
    score = random.normal(size=len(site)) + (0.5 + 0.3 * np.sin(site)) * (group - 0.5)
    label = score + random.logistic(size=len(site)) > 0
    return pd.DataFrame({"site": [f"site-{number}" for number in site], "group": group, "score": score, "label": label})


def timed(action: Callable[[], Any]) -> tuple[Any, str]:
    start = time.process_time()
    result = action()
    return result, f"{time.process_time() - start:.1f} s"


def megabytes(folder: Path, patterns: tuple[str, ...]) -> str:
    return f"{sum(path.stat().st_size for pattern in patterns for path in folder.glob(pattern)) / 1e6:.2f} MB"


def measure(folder: Path, sites: int, periods: int, rows: int) -> None:
    data = EpisodicDataModule(draw(40, 300, seed=0), "site", "label", sensitive="group")
    fair = TaskCorrection("score", group_aware=True).fit(data, verbose=False)
    first = fair.adapt_all(draw(sites, 200, seed=1), verbose=False)
    first.save(folder)
    header("Updates", *PARTS, "`load`", "`save`", "`load` of the first version")
    for period in range(1, periods + 1):
        models, loading = timed(partial(load, folder))
        models = models.update(draw(sites, rows, seed=1 + period), period)
        _, saving = timed(partial(models.save, folder))
        if period in (1, periods // 2, periods):
            _, restoring = timed(partial(load, folder, version=first.version))
            row(str(period), *(megabytes(folder, patterns) for patterns in PARTS.values()), loading, saving, restoring)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=2000)
    parser.add_argument("--periods", type=int, default=24)
    parser.add_argument("--rows", type=int, default=50, help="Of each site in each period.")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        measure(Path(folder), **vars(parser.parse_args()))


if __name__ == "__main__":
    main()
