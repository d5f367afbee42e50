"""Tables of counted decisions, and a model whose decisions are known."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_fairmeta import MaskedMAML, audit
from tests.helpers import datamodule, trainer

UNDECIDED = "not enough evidence"
quiet = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")


def counts_of(*cells):
    """Take (site, group, selected, rows), and give what a GROUP BY would."""
    rows = [
        (site, group, hired, n) for site, group, yes, size in cells for hired, n in [(True, yes), (False, size - yes)]
    ]
    return pd.DataFrame(rows, columns=["site", "sex", "hired", "n"])


def people_of(*cells):
    """Give a row for each of those people."""
    counts = counts_of(*cells)
    return counts.loc[counts.index.repeat(counts.pop("n"))].reset_index(drop=True)


def audit_counts(*cells, **options):
    return audit(counts_of(*cells), "hired", sensitive="sex", task="site", count="n", **options)


def codes(row):
    return set(row["caution_codes"].split())


def applicants(*cells, seed=1):
    """Give people whose ``merit`` is high where they are selected, with labels that mostly agree."""
    rng, rows = np.random.default_rng(seed), people_of(*cells)
    hired = rows.pop("hired")
    outcome = np.where(hired ^ (rng.random(len(rows)) < 0.05), "yes", "no")
    return rows.assign(merit=np.where(hired, 1, -1) * rng.uniform(1, 3, len(rows)), outcome=outcome)


class ByMerit(torch.nn.Module):
    """Selects where the first feature is above its mean, whatever it is trained on."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def forward(self, features):
        return features[:, 0] + 0 * self.unused


TRAINING = applicants(*((f"old-{site}", sex, 500, 1000) for site in range(4) for sex in "fm"), seed=0)


@cache
def by_merit():
    """A model of no particular task that selects exactly those `applicants` who are to be selected."""
    model = MaskedMAML(ByMerit())
    trainer(max_steps=1).fit(model, datamodule(TRAINING, val_tasks=0, test_tasks=["old-3"]))
    return model.adapt(applicants(("new", "f", 5, 10), ("new", "m", 5, 10), seed=99).drop(columns="site"))
