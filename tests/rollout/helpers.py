"""Fitted models, which are made once, and tables of new tasks."""

import warnings
from functools import cache
from html.parser import HTMLParser

import numpy as np
import torch
from torch import nn

from lightning_fairmeta import FMAML, LAFTR, MAML, PDFM, DecisionPDFM, FairMAML, MaskedMAML, Pretrain, TaskCorrection
from tests.helpers import datamodule, sites, trainer

HOSTILE = ["../x", "=1+1", "<b>"]


def own_network():
    return nn.Sequential(nn.Linear(5, 64).requires_grad_(False), nn.Tanh(), nn.LayerNorm(64), nn.Linear(64, 1))


BUILDERS = {
    method.__name__: method for method in (PDFM, DecisionPDFM, LAFTR, MAML, MaskedMAML, FairMAML, FMAML, Pretrain)
} | {
    "own network": lambda: DecisionPDFM(network=own_network(), inner_steps=5),
    "odds": lambda: DecisionPDFM(criterion="equalized_odds", inner_steps=5),
    "capacity": lambda: DecisionPDFM(capacity=0.2, min_ratio=0.8, group_aware=True),
    "TaskCorrection": lambda: TaskCorrection("skill"),
}


def fit(model, data):
    with warnings.catch_warnings(action="ignore"):
        if isinstance(model, TaskCorrection):
            return model.fit(data, verbose=False)
        trainer(max_steps=8).fit(model, data)
    return model


@cache
def fitted(name):
    torch.manual_seed(0)
    return fit(BUILDERS[name](), datamodule(sites((200,) * 8)))


def new_sites(sizes=(300,) * 3, seed=1, labelled=20, names=None):
    """Shuffled rows of tasks that training never saw, of which only the first few of each have a label."""
    rows = sites(sizes, seed)
    number = np.repeat(np.arange(len(sizes)), sizes)
    rows["site"] = np.array(names or [f"new-{place}" for place in range(len(sizes))])[number]
    rows["outcome"] = rows["outcome"].where(rows.groupby("site").cumcount() < labelled)
    return rows.sample(frac=1, random_state=seed)


def adapt_all(model, *tables, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The summary has cautions")
        return model.adapt_all(*tables, verbose=False, **options)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join("".join(self.words).split())

    def handle_data(self, data):
        self.words.append(data)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
