"""Logs of decisions whose counts are known."""

import numpy as np
import pandas as pd

from lightning_fairmeta import audit

MONTHS = [str(month) for month in pd.period_range("2027-01", periods=24, freq="M")]


def counts_of(*cells):
    """Take (site, month from 0, group, selected, rows), and give what a GROUP BY would."""
    rows = [
        (site, MONTHS[month], group, hired, n)
        for site, month, group, yes, size in cells
        for hired, n in [(True, yes), (False, size - yes)]
    ]
    return pd.DataFrame(rows, columns=["site", "month", "sex", "hired", "n"])


def months_of(site, months, women, men, size=100):
    """Give the cells of some months, in each of which so many of ``size`` women and men are selected."""
    return [(site, month, sex, yes, size) for month in months for sex, yes in (("f", women), ("m", men))]


def people_of(*cells):
    counts = counts_of(*cells)
    return counts.loc[counts.index.repeat(counts.pop("n"))].reset_index(drop=True)


def audit_counts(*cells, **options):
    return audit(counts_of(*cells), "hired", sensitive="sex", task="site", count="n", period="month", **options)


def audit_log(log, sensitive="sex", **options):
    return audit(log, "hired", sensitive=sensitive, task="site", **{"period": "month"} | options)


def random_log(sites=2, months=5, rows=120, seed=0):
    rng = np.random.default_rng(seed)
    size = sites * months * rows
    log = pd.DataFrame(
        {
            "site": np.repeat([f"site-{number}" for number in range(sites)], months * rows),
            "month": np.tile(np.repeat(MONTHS[:months], rows), sites),
            "sex": rng.choice(["f", "m"], size),
            "race": rng.choice(["a", "b", "c"], size),
            "good": rng.random(size) < 0.5,
        }
    )
    return log.assign(hired=rng.random(size) < 0.2 + 0.4 * log["good"] + 0.1 * (log["sex"] == "m"))
