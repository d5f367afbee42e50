"""One seed of each experiment of the FairBatch benchmark."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import fairbatch_data as data
import numpy as np
import torch
from fairlearn import reductions
from pytorch_lightning import LightningModule, Trainer, seed_everything
from pytorch_lightning.plugins.environments import LightningEnvironment
from scipy.special import logit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from lightning_fairmeta import FairBatch, FairBatchClassifier, FairBatchSampler

Load = Callable[[int], tuple[data.Part, data.Part]]
Figures = dict[str, float]

ESTIMATORS = {
    "depth-8 tree": DecisionTreeClassifier(max_depth=8),
    "boosted trees": HistGradientBoostingClassifier(max_iter=50, early_stopping=False),
}


class Plain(LightningModule):
    """A module that knows nothing of fairness."""

    def __init__(self, network: nn.Module, lr: float = 0.001, decays: bool = False) -> None:
        super().__init__()
        self.network = network
        self.lr = lr
        self.decays = decays

    def forward(self, features: Tensor) -> Tensor:
        return self.network(features).squeeze(1)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        if not self.decays:
            return optimizer
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def _mlp(inputs: int, hidden: Sequence[int]) -> nn.Module:
    layers = [layer for sizes in pairwise([inputs, *hidden, 1]) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def trainer(epochs: int, callbacks: list[Any], **options: Any) -> Trainer:
    quiet: Any = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    return Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet, **options)


class _Whole(TensorDataset):
    """Gives a batch in one step, which saves half of a run's time."""

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(rows)]


def tensors(part: data.Part) -> tuple[Tensor, Tensor]:
    return torch.tensor(part.features), torch.tensor(part.targets).float()


def loader(part: data.Part, batch_size: int, balanced: bool = False, shuffle: bool = True) -> DataLoader:
    weights = 1 / np.bincount(part.targets)[part.targets]
    sampler = WeightedRandomSampler(weights.tolist(), len(weights)) if balanced else None
    return DataLoader(
        _Whole(*tensors(part)), batch_size, shuffle=shuffle and not balanced, sampler=sampler, collate_fn=tuple
    )


def judge(module: Callable[[Tensor], Tensor], test: data.Part, threshold: float = 0.5) -> Figures:
    with torch.no_grad():
        return data.judge(module(torch.tensor(test.features)).numpy() - logit(threshold), test)


def network(
    load: Load,
    seed: int,
    hidden: Sequence[int],
    fair: Any,
    batch_size: int = 128,
    epochs: int = 10,
    lr: float = 0.001,
    steps: int = -1,
    known: float = 1.0,
    balanced: bool = False,
    decays: bool = False,
    threshold: float | None = None,
) -> Figures:
    """``known`` is the share of the training rows whose group the callback is told."""
    train, test = load(seed)
    groups = np.where(np.random.default_rng(seed).random(len(train.groups)) < known, train.groups.astype(object), None)
    seed_everything(seed, verbose=False)
    module = Plain(_mlp(train.features.shape[1], hidden), lr, decays)
    callbacks = [FairBatch(train.targets, groups, threshold=threshold, **fair)] if fair else []
    trainer(epochs, callbacks, max_steps=steps).fit(module, loader(train, batch_size, balanced))
    return judge(module, test, threshold or 0.5)


class _Stream(IterableDataset):
    """Gives whole batches, in a new order each time."""

    def __init__(self, columns: list[Tensor], batch_size: int) -> None:
        self.columns = columns
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[list[Tensor]]:
        for rows in torch.randperm(len(self.columns[0])).split(self.batch_size):
            yield [column[rows] for column in self.columns]


class _Buckets:
    """Puts rows with a like first feature, which is age, into one batch, as is done with texts of like length."""

    def __init__(self, keys: Tensor, batch_size: int) -> None:
        self.keys = keys
        self.batch_size = batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.keys) / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        pools = torch.randperm(len(self.keys)).split(20 * self.batch_size)
        batches = [rows for pool in pools for rows in pool[self.keys[pool].argsort()].split(self.batch_size)]
        return (batches[place].tolist() for place in torch.randperm(len(batches)))


def other_loader(table: str, kind: str, criterion: str | None, seed: int) -> Figures:
    """As `network`, on a loader whose rows FairBatch cannot choose."""
    train, test = data.split(table, seed)
    columns = [*tensors(train), torch.tensor(np.unique(train.groups, return_inverse=True)[1])]
    seed_everything(seed, verbose=False)
    module = Plain(_mlp(train.features.shape[1], (40, 40)))
    if kind == "stream":
        batches = DataLoader(_Stream(columns, 128), batch_size=None)
    else:
        batches = DataLoader(_Whole(*columns), batch_sampler=_Buckets(columns[0][:, 0], 128), collate_fn=tuple)
    trainer(10, [FairBatch(1, 2, criterion)] if criterion else []).fit(module, batches)
    return judge(module, test)


def reduction(load: Load, criterion: str, seed: int) -> Figures:
    """fairlearn over logistic regression, with its default bound of .01. Its decisions are random."""
    train, test = load(seed)
    constraint = {
        "demographic_parity": reductions.DemographicParity,
        "equal_opportunity": reductions.TruePositiveRateParity,
        "equalized_odds": reductions.EqualizedOdds,
    }[criterion]
    fitted = reductions.ExponentiatedGradient(LogisticRegression(solver="newton-cholesky"), constraint())
    fitted.fit(train.features, train.targets, sensitive_features=train.groups)
    return data.judge(fitted.predict(test.features, random_state=seed) - 0.5, test)


class _Doubled(nn.Linear):
    """The paper's logistic model: p = sigmoid(2f)."""

    def forward(self, features: Tensor) -> Tensor:
        return 2 * super().forward(features).squeeze(1)


def synthetic(seed: int, epochs: int, lr: float, fair: Any, flips: tuple[int, bool] | None = None) -> Figures:
    """Hundreds of epochs, so in a plain loop with `FairBatchSampler`, which draws the rows that the callback would."""
    train, test = data.synthetic()
    train = data.flipped(train, *flips, seed) if flips else train
    seed_everything(seed, verbose=False)
    model, rows = _Doubled(3, 1), _Whole(*tensors(train))
    sampler = FairBatchSampler(train.targets, train.groups, 100, **fair) if fair else None
    drawing: Any = {"batch_sampler": sampler} if sampler else {"batch_size": 100, "shuffle": True}
    batches = DataLoader(rows, collate_fn=tuple, **drawing)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for _ in range(epochs):
        for features, targets in batches:
            model.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(features), targets).backward()
            optimizer.step()
            if sampler:
                sampler.step(model, batches)
    return judge(model, test)


def black_box(name: str, criterion: str | None, seed: int) -> Figures:
    train, test = data.split("adult", seed)
    estimator = ESTIMATORS[name].set_params(random_state=seed)
    if criterion:
        estimator = FairBatchClassifier(estimator, criterion, random_state=seed)
    estimator.fit(train.features, train.targets, **{"groups": train.groups} if criterion else {})
    return data.judge(estimator.predict(test.features) - 0.5, test)


class _Client(Plain):
    """The first process holds 90% of the women and 10% of the men, and the second the rest."""

    def train_dataloader(self) -> DataLoader:
        train, _ = data.split("adult", torch.initial_seed())
        first = np.random.default_rng(0).random(len(train.groups)) < np.where(train.groups == "Female", 0.9, 0.1)
        shard = train.take(first if self.global_rank == 0 else ~first)
        batches: Any = loader(shard, 64)
        batches.dataset.part = shard
        return batches


def private_shards(criterion: str, seed: int) -> Figures:
    train, test = data.split("adult", seed)
    seed_everything(seed, verbose=False)
    module = _Client(_mlp(train.features.shape[1], ()))
    fair = FairBatch(lambda rows: rows.part.targets, lambda rows: rows.part.groups, criterion, federated=True)
    trainer(10, [fair], devices=2, strategy="ddp_fork", plugins=[LightningEnvironment()]).fit(module)
    return judge(module, test)


def overhead(name: str, seed: int) -> Figures:
    """Time whole calls of ``fit``, in the order plain, steered, steered, plain, which cancels a drift."""
    train, _ = data.split("adult", 0)
    if name == "convolutional":
        train = train.take(np.arange(8192))
        images = np.random.default_rng(seed).normal(size=(8192, 1, 16, 16)).astype(np.float32)
        train = data.Part(images, train.targets, train.groups)
    seconds = {False: 0.0, True: 0.0}
    for steered in (False, True, True, False):
        layers = [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(576, 1)]
        module = Plain(_mlp(train.features.shape[1], (40, 40)) if name == "mlp" else nn.Sequential(*layers))
        run = trainer(10, [FairBatch(train.targets, train.groups)] if steered else [])
        batches = DataLoader(TensorDataset(*tensors(train)), 128, shuffle=True)
        began = time.perf_counter()
        run.fit(module, batches)
        seconds[steered] += (time.perf_counter() - began) / 2
    return {
        "plain_seconds": seconds[False],
        "steered_seconds": seconds[True],
        "added": seconds[True] / seconds[False] - 1,
    }
