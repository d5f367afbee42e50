"""What is stored at a release, and what is read back from it. It uses public names only."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_fairmeta as fairmeta
from tests.fairbatch import helpers as project
from tests.helpers import datamodule, random_episodes, sites, trainer
from tests.label_types import helpers as typed

STEPS, RESUMED_STEPS = 6, 8
SMALL = {"hidden": [4], "meta_lr": 0.02}


def own_network():
    return nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1))


# Each has the type of its label, its groups, and what builds it.
MODELS = {
    "ratio": ("binary", "fm", partial(fairmeta.DecisionPDFM, min_ratio=0.8, capacity=0.3, group_aware=True, **SMALL)),
    "costs": ("binary", "abc", partial(fairmeta.DecisionPDFM, miss_cost="balanced", adverse=True, **SMALL)),
    "own-network": ("binary", "fm", lambda: fairmeta.DecisionPDFM(network=own_network())),
    "classes": ("multiclass", "fm", partial(fairmeta.DecisionPDFM, **SMALL)),
    "numbers": ("continuous", "fm", partial(fairmeta.DecisionPDFM, **SMALL)),
    "PDFM-classes": ("multiclass", "fm", partial(fairmeta.PDFM, **SMALL)),
    "LAFTR-numbers": ("continuous", "fm", partial(fairmeta.LAFTR, **SMALL)),
    "scores": ("binary", "fm", partial(fairmeta.TaskCorrection, "skill")),
    "scores-odds": ("binary", "fm", partial(fairmeta.TaskCorrection, "skill", "equalized_odds", group_aware=True)),
    "scores-classes": ("multiclass", "fm", partial(fairmeta.TaskCorrection, typed.SCORES["multiclass"])),
    "scores-numbers": ("continuous", "fm", partial(fairmeta.TaskCorrection, "guess")),
}
FAIRBATCH = {
    "published": {"rule": "published", "alpha": 0.05},
    "selection": {"clean_share": 0.9, "warmup_epochs": 1},
    "parity": {"criterion": "demographic_parity"},
}


def table(name, sizes, seed):
    target_type, groups, _ = MODELS[name]
    if target_type != "binary":
        return typed.sites(target_type, sizes, seed, groups, scored=name.startswith("scores"))
    rows = sites(sizes, seed, groups)
    if name == "scores":
        # Only trees can read the group from this column.
        rows["proxy"] *= np.where(rows.index % 2, 1, -1)
    return rows


def network_of(name):
    return {"network": own_network()} if name == "own-network" else {}


def fit(name, steps=STEPS, ckpt_path=None):
    """Give the fitted model, and its Trainer if it has one."""
    torch.manual_seed(0)
    target_type, _, build = MODELS[name]
    roles = {} if target_type == "binary" else {"positive": None, "target_type": target_type}
    model, data = build(), datamodule(table(name, (120,) * 8, 0), steps_per_epoch=40, **roles)
    if isinstance(model, fairmeta.TaskCorrection):
        return model.fit(data, verbose=False), None
    run = trainer(max_steps=steps)
    run.fit(model, data, ckpt_path=ckpt_path)
    return model, run


def new_rows(name, seed):
    rows = table(name, (100, 100), seed)
    return rows.assign(site=rows["site"].str.replace("site", "new"))


def adapt_all(name, model):
    rows = new_rows(name, 1)
    return model.adapt_all(rows.assign(outcome=rows["outcome"].where(rows.index % 100 < 20)), verbose=False)


def figures(name, adapted):
    """Give what the models of two tasks, or that of one, make of new rows."""
    rows = new_rows(name, 2)[::20]
    if isinstance(adapted, fairmeta.AdaptedModel):
        rows = rows.drop(columns="site")
    scores = adapted.predict(rows) / 1e4 if MODELS[name][0] == "continuous" else adapted.predict_proba(rows)
    found = {"scores": np.ravel(scores).tolist()}
    if not name.startswith(("PDFM", "LAFTR")):
        forecast = (adapted["new-0"] if isinstance(adapted, fairmeta.AdaptedTasks) else adapted).forecast()
        found["forecast"] = [forecast.gap, *forecast.interval, forecast.rows]
    return found


def fit_on_own_loader(steps=STEPS, ckpt_path=None):
    torch.manual_seed(0)
    batches = [random_episodes()] * 20
    model, run = fairmeta.PDFM(num_groups=2, **SMALL), trainer(max_steps=steps)
    run.fit(model, DataLoader(batches, batch_size=None), ckpt_path=ckpt_path)
    return model, run


def tensor_rows():
    features = torch.linspace(-2, 2, 36).sin().view(12, 3)
    return fairmeta.Rows(features, (features[:, 0] > 0).float(), torch.arange(12) % 2)


def new_sampler():
    return fairmeta.FairBatchSampler(**project.columns(project.biased()), batch_size=32, seed=0)


def steered_batches(sampler, steps):
    """Steer a model that does not learn, and give the rows of each batch."""
    loader, module, seen = DataLoader(project.biased(), batch_sampler=sampler), project.Fixed(), []
    while True:
        for batch in loader:
            seen.append(batch[3].tolist())
            sampler.step(module, loader)
            if len(seen) == steps:
                return seen
