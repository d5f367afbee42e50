"""A network that memorises: a small conv net on noisy digits whose colour is the group.

The label says whether a digit is 5 or more, and the colour agrees with it 80% of the time. Training, validation and
test rows are drawn from different handwritten digits of scikit-learn's set.
"""

import fairbatch_data as data
import fairbatch_runs as runs
import numpy as np
import torch
from pytorch_lightning import seed_everything
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_fairmeta import FairBatch

ROWS = {"training": 1536, "validation": 768, "test": 8000}
FIRST_DIGITS = (1100, 1400)
NOISE = 0.45
AGREEMENT = 0.8
EPOCHS = 30
BATCH_SIZE = 64


def parts(seed: int) -> list[data.Part]:
    digits = load_digits()
    generator = np.random.default_rng(seed)
    made = []
    for pool, rows in zip(
        np.split(generator.permutation(len(digits.target)), FIRST_DIGITS), ROWS.values(), strict=True
    ):
        drawn = generator.choice(pool, rows)
        targets = (digits.target[drawn] >= 5).astype(np.int64)
        colours = np.where(generator.random(rows) < AGREEMENT, targets, 1 - targets)
        images = np.zeros((rows, 2, 8, 8), np.float32)
        images[np.arange(rows), colours] = digits.images[drawn] / 16 + generator.normal(0, NOISE, (rows, 8, 8))
        made.append(data.Part(images, targets, colours))
    return made


class Augmented(TensorDataset):
    """Each loading changes the brightness and adds a little noise."""

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        images, targets = self[torch.tensor(rows)]
        return images * (0.8 + 0.4 * torch.rand(len(rows), 1, 1, 1)) + 0.1 * torch.randn_like(images), targets


class Validated(runs.Plain):
    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        pass


def conv_net(seed: int, fair: dict | None, validates: bool = False) -> runs.Figures:
    """Return the test figures, and the gap that was logged last with its standard error."""
    train, validation, test = parts(seed)
    seed_everything(seed, verbose=False)
    layers = [nn.Conv2d(2, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 64)]
    module = Validated(nn.Sequential(*layers, nn.ReLU(), nn.Linear(64, 1)), lr=0.002)
    callbacks = []
    if fair is not None:
        callbacks = [
            FairBatch(train.targets, train.groups, val_groups=validation.groups if validates else None, **fair)
        ]
    loader = DataLoader(Augmented(*runs.tensors(train)), BATCH_SIZE, shuffle=True, collate_fn=tuple)
    trainer = runs.trainer(EPOCHS, callbacks, check_val_every_n_epoch=EPOCHS, num_sanity_val_steps=0)
    trainer.fit(module, loader, runs.loader(validation, BATCH_SIZE, shuffle=False))
    figures = runs.judge(module, test)
    if fair is None:
        return figures
    prefix = "fairbatch/val" if validates else "fairbatch"
    logged = float(trainer.callback_metrics[f"{prefix}/opportunity_gap"])
    error = float(trainer.callback_metrics[f"{prefix}/gap_error"])
    return figures | {"logged": logged, "logged_error": error, "logged_off": abs(logged - figures["opportunity"])}
