"""The default network, and the reading of any network's output."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_fairmeta.errors import InputError


def build_mlp(inputs: int, hidden: Sequence[int], outputs: int = 1) -> nn.Sequential:
    """Build linear layers with ReLU between them. Without hidden layers it is logistic regression."""
    layers: list[nn.Module] = []
    for narrow, wide in pairwise([inputs, *hidden, outputs]):
        layers += [nn.Linear(narrow, wide), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode, and then give each submodule its own mode back."""
    modes = {module: module.training for module in network.modules()}
    try:
        network.eval()
        yield
    finally:
        # Parents come first. train() is called, since some layers do more in it than set the flag.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)


def as_logits(output: Tensor, rows: int) -> Tensor:
    """Flatten a network's output to one logit a row, and refuse any other."""
    if not isinstance(output, Tensor) or output.shape not in ((rows,), (rows, 1)):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"The network gave {found} for {rows} rows. It must give one logit a row, of shape (rows,) or (rows, 1): "
            "end it with Linear(..., 1)."
        )
    return output.reshape(rows)


def as_scores(logits: Tensor) -> Tensor:
    """Turn logits into float64 probabilities that are above .5 exactly where the logit is above 0."""
    scores = logits.detach().cpu().double().sigmoid()
    return torch.where(logits.cpu() > 0, scores.clamp(min=0.5 + 2**-53), scores)
