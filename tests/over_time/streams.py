"""Sites whose score favours a group by a known amount, and years of their decisions."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

from lightning_fairmeta import EpisodicDataModule, TaskCorrection
from tests.rollout.helpers import adapt_all

GROUPS = ("f", "m")


def people(leads, rows, seed, groups=GROUPS, level=0.0):
    """Rows of each site, where the last group's logits lead by the site's amount. ``proxy`` tells of the group."""
    generator = np.random.default_rng(seed)
    site = np.repeat(list(leads), rows)
    group = generator.integers(len(groups), size=len(site))
    lead = np.repeat(list(leads.values()), rows) * (group == len(groups) - 1)
    score = 1.5 * generator.normal(size=len(site)) + lead + level - 0.5
    proxy = group + 0.4 * generator.normal(size=len(site))
    hired = np.where(generator.random(len(site)) < expit(score), "yes", "no")
    return pd.DataFrame({"site": site, "sex": np.array(groups)[group], "proxy": proxy, "score": score, "good": hired})


@cache
def correction(groups=GROUPS, group_aware=True, **options):
    earlier = people({f"old-{number}": 0.2 + 0.05 * number for number in range(10)}, 400, 0, groups)
    data = EpisodicDataModule(earlier, "site", "good", "yes", "sex", test_tasks=0)
    return TaskCorrection("score", group_aware=group_aware, **options).fit(data, verbose=False)


@cache
def adapted(groups=GROUPS, names=("north", "south"), **options):
    rows = people(dict.fromkeys(names, 0.4), 200, 1, groups).drop(columns="good")
    return adapt_all(correction(groups, **options), rows)


def run(sites, months, decide=None, columns=None, **options):
    """Decide and record some months' rows. Return the last models and the log, with ``hired`` as 0 or 1."""
    log = []
    for number, rows in enumerate(months, len(sites.record.entries["period"].unique()) + 1):
        decided = sites.predict(rows, check=False) == "yes"
        rows = rows.assign(hired=(decide(rows, decided) if decide else decided).astype(int))
        with warnings.catch_warnings(action="ignore"):
            sites = sites.update(rows[columns or rows.columns], number, "hired", **options)
        log.append(rows.assign(month=number))
    return sites, pd.concat(log, ignore_index=True)


def rates(log):
    """The share that was hired, with a row for each site and a column for each group."""
    return log.groupby(["site", "sex"])["hired"].mean().unstack()


def gaps(log):
    return rates(log).max(axis=1) - rates(log).min(axis=1)
