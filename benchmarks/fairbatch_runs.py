"""One seed of each experiment of the FairBatch benchmark."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import fairbatch_data as data
import numpy as np
import torch
from fairlearn import reductions
from pytorch_lightning import LightningModule, Trainer, seed_everything
from pytorch_lightning.plugins.environments import LightningEnvironment
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from lightning_fairmeta import FairBatch, FairBatchClassifier, FairBatchSampler

Load = Callable[[int], tuple[data.Part, data.Part]]
Figures = dict[str, float]

ESTIMATORS = {
    "depth-8 tree": DecisionTreeClassifier(max_depth=8),
    "boosted trees": HistGradientBoostingClassifier(max_iter=50, early_stopping=False),
}


class Plain(LightningModule):
    """A module that knows nothing of fairness."""

    def __init__(self, network: nn.Module, lr: float = 0.001) -> None:
        super().__init__()
        self.network, self.lr = network, lr

    def forward(self, features: Tensor) -> Tensor:
        return self.network(features).squeeze(1)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)


def _mlp(inputs: int, hidden: Sequence[int]) -> nn.Module:
    layers = [layer for sizes in pairwise([inputs, *hidden, 1]) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _trainer(epochs: int, callbacks: list[Any], **options: Any) -> Trainer:
    quiet: Any = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    return Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet, **options)


class _Whole(TensorDataset):
    """Gives a batch in one step, which saves half of a run's time."""

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(rows)]


def _tensors(part: data.Part) -> tuple[Tensor, Tensor]:
    return torch.tensor(part.features), torch.tensor(part.targets).float()


def _loader(part: data.Part, batch_size: int, balanced: bool = False) -> DataLoader:
    weights = 1 / np.bincount(part.targets)[part.targets]
    sampler = WeightedRandomSampler(weights.tolist(), len(weights)) if balanced else None
    return DataLoader(_Whole(*_tensors(part)), batch_size, shuffle=not balanced, sampler=sampler, collate_fn=tuple)


def _judge(module: Callable[[Tensor], Tensor], test: data.Part) -> Figures:
    with torch.no_grad():
        return data.judge(module(torch.tensor(test.features)).numpy(), test)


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
) -> Figures:
    """``known`` is the share of the training rows whose group the callback is told."""
    train, test = load(seed)
    groups = np.where(np.random.default_rng(seed).random(len(train.groups)) < known, train.groups.astype(object), None)
    seed_everything(seed, verbose=False)
    module = Plain(_mlp(train.features.shape[1], hidden), lr)
    callbacks = [FairBatch(train.targets, groups, **fair)] if fair else []
    _trainer(epochs, callbacks, max_steps=steps).fit(module, _loader(train, batch_size, balanced))
    return _judge(module, test)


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
    model, rows = _Doubled(3, 1), _Whole(*_tensors(train))
    sampler = FairBatchSampler(train.targets, train.groups, 100, **fair) if fair else None
    drawing: Any = {"batch_sampler": sampler} if sampler else {"batch_size": 100, "shuffle": True}
    loader, optimizer = (
        DataLoader(rows, collate_fn=tuple, **drawing),
        torch.optim.Adam(model.parameters(), lr, fused=True),
    )
    for _ in range(epochs):
        for features, targets in loader:
            model.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(features), targets).backward()
            optimizer.step()
            if sampler:
                sampler.step(model, loader)
    return _judge(model, test)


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
        loader: Any = _loader(shard, 64)
        loader.dataset.part = shard
        return loader


def private_shards(criterion: str, seed: int) -> Figures:
    train, test = data.split("adult", seed)
    seed_everything(seed, verbose=False)
    module = _Client(_mlp(train.features.shape[1], ()))
    fair = FairBatch(lambda rows: rows.part.targets, lambda rows: rows.part.groups, criterion, federated=True)
    _trainer(10, [fair], devices=2, strategy="ddp_fork", plugins=[LightningEnvironment()]).fit(module)
    return _judge(module, test)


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
        trainer = _trainer(10, [FairBatch(train.targets, train.groups)] if steered else [])
        loader, began = DataLoader(TensorDataset(*_tensors(train)), 128, shuffle=True), time.perf_counter()
        trainer.fit(module, loader)
        seconds[steered] += (time.perf_counter() - began) / 2
    return {
        "plain_seconds": seconds[False],
        "steered_seconds": seconds[True],
        "added": seconds[True] / seconds[False] - 1,
    }
