"""Tasks with a score, from a population whose true gaps are known."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

from lightning_fairmeta import EpisodicDataModule, TaskCorrection
from tests.helpers import ROLES


def task(rng, rows, name="new", tilt=0.0, share=0.5, base=0.0, groups="fm"):
    """``risk`` is the true chance of the label at ``base=0``. ``tilt`` widens the gap in it, unseen by the proxy."""
    group = rng.choice(len(groups), rows, p=[1 - share, share] if len(groups) == 2 else None)
    side = group / (len(groups) - 1) - 0.5
    skill, proxy = rng.normal(size=rows) + tilt * side, group + rng.normal(size=rows) * 0.5
    logit = 1.5 * skill + 1.2 * (proxy / (len(groups) - 1) - 0.5)
    outcome = np.where(rng.random(rows) < expit(logit + base), "yes", "no")
    columns = {"skill": skill, "proxy": proxy, "risk": expit(logit), "sex": np.array(list(groups))[group]}
    return pd.DataFrame({"site": name} | columns | {"outcome": outcome})


def tasks(count=12, rows=400, spread=0.15, seed=0, **options):
    rng = np.random.default_rng(seed)
    parts = [task(rng, rows, f"site-{number}", rng.normal() * spread, **options) for number in range(count)]
    return pd.concat(parts, ignore_index=True)


def new_task(rows=12_000, seed=1, **options):
    return task(np.random.default_rng(seed), rows, **options)


def corrected(table=None, score_column="risk", data=None, **options):
    module = EpisodicDataModule(tasks() if table is None else table, **ROLES | {"test_tasks": 0} | (data or {}))
    return TaskCorrection(score_column, **options).fit(module, verbose=False)


@cache
def shared(groups="fm", **options):
    """Return the correction of the usual tasks, fitted once for all tests."""
    return corrected(tasks(groups=groups), **options)


def rates(site, rows):
    return (site.predict(rows) == "yes").groupby(rows.sex).mean()
