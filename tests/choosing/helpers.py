"""Schools at which closing the gap by sex and age costs disabled students their places."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

from lightning_fairmeta import EpisodicDataModule, TaskCorrection

ROLES = {"task": "school", "target": "passed", "positive": "yes", "sensitive": ["sex", "age"]}
OTHERS = ["grade", "hours", "commute"]


def students(count=6, rows=300, seed=0):
    """Younger students score higher, and more of them are disabled. Disability itself says nothing of the label."""
    rng = np.random.default_rng(seed)
    size = count * rows
    young = rng.random(size) < 0.5
    male = rng.random(size) < 0.5
    grade = rng.normal(size=size)
    hours = young + rng.normal(size=size) * 0.6
    logit = 1.5 * grade + 1.2 * hours - 1.5
    return pd.DataFrame(
        {
            "school": np.repeat([f"school-{seed}-{number}" for number in range(count)], rows),
            "grade": grade,
            "hours": hours,
            "commute": np.where(rng.random(size) < 0.1, np.nan, male + rng.normal(size=size)),
            "disabled": np.where(rng.random(size) < np.where(young, 0.35, 0.02), "yes", "no"),
            "risk": expit(logit),
            "sex": np.where(male, "male", "female"),
            "age": np.where(young, "young", "old"),
            "passed": np.where(rng.random(size) < expit(logit), "yes", "no"),
        }
    )


def school_data(table=None, **options):
    return EpisodicDataModule(students() if table is None else table, **ROLES | {"test_tasks": 0} | options)


@cache
def fitted(**options):
    return TaskCorrection("risk", **options).fit(school_data(), verbose=False)


def adapted(fair, rows, **options):
    with warnings.catch_warnings(action="ignore"):
        return fair.adapt_all(unlabelled=rows, verbose=False, **options)
