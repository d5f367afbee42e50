"""Tables and episodes whose label is a class or a number."""

from functools import cache

import numpy as np
import pytest
import torch

from lightning_fairmeta import Episodes, TaskCorrection
from lightning_fairmeta.methods.catalogue import METHODS
from tests import helpers
from tests.rollout.helpers import fit

TYPES = ["multiclass", "continuous"]
each_type = pytest.mark.parametrize("target_type", TYPES)
quiet = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
CLASSES = ["high", "low", "mid"]
SCORES = {"multiclass": {name: f"p_{name}" for name in CLASSES}, "continuous": "guess"}


def sites(target_type, sizes=(90,) * 8, seed=0, groups=("f", "m"), scored=False):
    """The label follows ``skill`` and a proxy of the group. ``scored`` adds the columns of a good model."""
    table = helpers.sites(sizes, seed, groups)
    signal = 1.5 * table["skill"] + table["proxy"] - (len(groups) - 1) / 2
    level = signal + np.random.default_rng(seed + 100).normal(size=len(table)) / 2
    if target_type == "continuous":
        return table.assign(outcome=50_000 + 8000 * level, **{"guess": 50_000 + 8000 * signal} if scored else {})
    low, high = 1 / (1 + np.exp(3.5 * (signal + 0.7))), 1 / (1 + np.exp(-3.5 * (signal - 0.7)))
    scores = {"p_high": high, "p_low": low, "p_mid": 1 - low - high} if scored else {}
    return table.assign(outcome=np.select([level < -0.7, level > 0.7], ["low", "high"], "mid"), **scores)


def new_site(target_type, rows, seed=1, **options):
    return sites(target_type, (rows,), seed, **options).assign(site="new")


def datamodule(target_type, table=None, **options):
    table = sites(target_type) if table is None else table
    return helpers.datamodule(table, positive=None, target_type=target_type, **options)


@cache
def fitted(target_type, name, groups=("f", "m"), **options):
    torch.manual_seed(0)
    scored = name == "TaskCorrection"
    model = TaskCorrection(SCORES[target_type], **options) if scored else METHODS[name](**options)
    return fit(model, datamodule(target_type, sites(target_type, (400,) * 8, groups=groups, scored=scored)))


def random_episodes(target_type, classes=5, **options):
    def labelled(rows):
        targets = (
            torch.randn_like(rows.targets) if target_type == "continuous" else torch.randint_like(rows.targets, classes)
        )
        return rows._replace(targets=targets.where(rows.mask, torch.nan))

    return Episodes(*map(labelled, helpers.random_episodes(**options)))
