"""Small tables, episodes and Trainers."""

import socket
import sys
import time
from importlib import import_module

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer

from lightning_fairmeta import Episodes, EpisodicDataModule, Rows, _lightning

ROLES = {"task": "site", "target": "outcome", "positive": "yes", "sensitive": "sex"}


def sites(sizes=(90,) * 8, seed=0, groups=("f", "m")):
    """A table whose label follows ``skill`` and a proxy of the group."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(len(sizes)), sizes)
    group = rng.integers(len(groups), size=len(site))
    skill, proxy = rng.normal(size=len(site)), group + rng.normal(size=len(site)) * 0.5
    outcome = 1.5 * skill + proxy - proxy.mean() + rng.normal(size=len(site)) * 0.5 > 0
    return pd.DataFrame(
        {
            "site": [f"site-{number}" for number in site],
            "skill": skill,
            "proxy": proxy,
            "colour": rng.choice(["red", "green", "blue"], len(site)),
            "sex": np.array(list(groups))[group],
            "outcome": np.where(outcome, "yes", "no"),
        }
    )


def datamodule(table=None, **options):
    defaults = ROLES | {"shots": 5, "tasks_per_batch": 4, "steps_per_epoch": 4, "val_tasks": 1, "test_tasks": 2}
    return EpisodicDataModule(sites() if table is None else table, **defaults | options)


def trainer(cls=Trainer, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    return cls(**quiet | {"accelerator": "cpu", "max_steps": 4, "num_sanity_val_steps": 0} | options)


def package_of(run):
    """Give ``pytorch_lightning`` or ``lightning.pytorch``, whichever a Trainer or its class is from."""
    return sys.modules[run.__module__.removesuffix(".trainer.trainer")]


def alone(package):
    """Give the plugin by which a Trainer ignores any cluster that it is in."""
    return import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()


def two_processes(cls=Trainer, **options):
    return trainer(cls, **{"devices": 2, "strategy": "ddp_fork", "plugins": [alone(package_of(cls))]} | options)


class LetsGlooFinish(_lightning.Callback):
    """A spawned process aborts if it exits while gloo's thread still waits for the GIL to free its last tensor."""

    def teardown(self, trainer, pl_module, stage):
        time.sleep(0.5)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def random_rows(tasks, rows, shape=(3,), groups=2, kept=1.0, dtype=torch.float32):
    """Rows whose padding holds values that would show if they were used."""
    mask = torch.rand(tasks, rows) < kept
    features = torch.randn(tasks, rows, *shape, dtype=dtype)
    targets, codes = torch.randint(2, (tasks, rows)).to(dtype), torch.randint(groups, (tasks, rows))
    features[~mask], targets[~mask], codes[~mask] = torch.nan, torch.nan, -7
    return Rows(features, targets, codes, mask)


def random_episodes(tasks=3, rows=8, **options):
    return Episodes(random_rows(tasks, rows, **options), random_rows(tasks, 2 * rows, **options))


def unpadded(episodes):
    """Give episodes as the reference takes them."""
    return [
        tuple(tuple(part[task][rows.mask[task]] for part in rows[:3]) for rows in episodes)
        for task in range(len(episodes.support.mask))
    ]


def assert_same_state(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)
