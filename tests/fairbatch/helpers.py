"""A user's data and modules, written without knowledge of the package."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests import helpers


class Table(TensorDataset):
    """Loads a batch in one step, which is several times as fast as row by row."""

    def __getitems__(self, rows):
        return list(zip(*(tensor[rows].unbind() for tensor in self.tensors), strict=True))


def biased(rows=512, seed=0):
    """Features (skill, group), labels that favour group 1, the groups, and the rows' numbers."""
    generator = torch.Generator().manual_seed(seed)
    groups = (torch.rand(rows, generator=generator) < 0.6).long()
    skill, noise = torch.randn(2, rows, generator=generator)
    targets = (1.5 * skill + 1.6 * groups - 1 + noise > 0).long()
    return Table(torch.stack([skill, 2.0 * groups - 1], 1), targets, groups, torch.arange(rows))


def columns(data):
    return {"targets": data.tensors[1], "groups": data.tensors[2]}


def loader(data, **options):
    return DataLoader(data, **{"batch_size": 32, "shuffle": True} | options)


class Stream(IterableDataset):
    """Gives whole batches as dicts, in the table's order, and each process its own."""

    def __init__(self, data, batch_size=32):
        self.batches = [named(data[rows]) for rows in torch.arange(len(data)).split(batch_size)]

    def __iter__(self):
        if not torch.distributed.is_initialized():
            return iter(self.batches)
        return iter(self.batches[torch.distributed.get_rank() :: torch.distributed.get_world_size()])


def named(batch):
    return dict(zip(("features", "label", "sex", "row"), batch, strict=True))


def stream(data, batch_size=32):
    return DataLoader(Stream(data, batch_size), batch_size=None)


class Steps:
    """A logistic model that notes the rows of every batch."""

    def __init__(self, lr=0.05):
        super().__init__()
        self.network, self.lr, self.seen = nn.Linear(2, 1), lr, []
        nn.init.zeros_(self.network.weight)
        nn.init.zeros_(self.network.bias)

    def forward(self, features):
        return self.network(features).squeeze(1)

    def training_step(self, batch, batch_idx):
        batch = list(batch.values()) if isinstance(batch, dict) else batch
        self.seen.append(batch[3].tolist())
        return binary_cross_entropy_with_logits(self(batch[0]), batch[1].float())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Logistic(Steps, pl.LightningModule):
    pass


class Validated(Logistic):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    test_step = validation_step


class Fixed(Logistic):
    """Its first feature is its logit, whatever it is trained on."""

    def forward(self, features):
        return features[:, 0] + 0 * self.network.bias


def trainer(*callbacks, epochs=2, make=helpers.trainer, **options):
    return make(**{"callbacks": list(callbacks), "max_epochs": epochs, "max_steps": -1} | options)


NEW_ROWS = biased(20000, seed=99)


def held_out_gaps(module, rows=NEW_ROWS, cutoff=0):
    """Accuracy and the gaps on new rows, by plain arithmetic."""
    features, targets, groups, _ = rows.tensors
    decided = (module(features) > cutoff).float()

    def gap(inside):
        return abs(decided[inside & (groups == 0)].mean() - decided[inside & (groups == 1)].mean()).item()

    return {
        "accuracy": (decided == targets).float().mean().item(),
        "demographic_parity": gap(targets >= 0),
        "equal_opportunity": gap(targets == 1),
        "equalized_odds": max(gap(targets == 0), gap(targets == 1)),
    }
