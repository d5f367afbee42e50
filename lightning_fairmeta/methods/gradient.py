"""What the methods share that meta-learn through gradient steps on the support rows."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.base import Backend, trainable
from lightning_fairmeta.backends.choice import BACKENDS, BackendName, choose_backend
from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.errors import InputError, check_amounts, check_choice
from lightning_fairmeta.functional.episodes import Episodes, Rows, count_constraints
from lightning_fairmeta.functional.inner_loop import InnerLoop, Weights
from lightning_fairmeta.methods import trainers
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.outer_loop import FlatAdam, OuterStep, seeded_step


class GradientLearner(MetaLearner):
    """Owns the backend and the optimiser. A subclass gives ``_inner_loop`` and calls ``_descend`` in its step."""

    def __init__(
        self,
        network: nn.Module | None,
        num_groups: int | None,
        hidden: Sequence[int],
        group_aware: bool,
        meta_lr: float,
        max_grad_norm: float | None,
        backend: BackendName,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(network, num_groups, hidden, group_aware)
        check_amounts(meta_lr=meta_lr, max_grad_norm=max_grad_norm or 0, weight_decay=weight_decay)
        check_choice("backend", backend, BACKENDS)
        if max_grad_norm == 0:
            raise InputError("max_grad_norm=0 would stop all learning. Give None for no clipping.")
        self._meta_lr, self._weight_decay, self._max_grad_norm = float(meta_lr), float(weight_decay), max_grad_norm
        self._backend_name: BackendName = backend
        self._step_seed = 0

    def _inner_loop(self) -> InnerLoop:
        raise NotImplementedError

    def _backend_for(self, network: nn.Module) -> Backend:
        # Only training is worth a notice about speed.
        training = self._trainer is not None and self._trainer.training
        return choose_backend(self._backend_name, network, self._inner_loop(), self._say_once if training else None)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if not trainable(self.network):
            raise InputError("The network has no parameter that requires a gradient, so there is nothing to learn.")
        if not self._fitted:
            self._step_seed = torch.initial_seed() % 2**31

    def __getstate__(self) -> dict[str, Any]:
        # Both hold this network's own tensors, and a copy makes its own when it trains.
        return super().__getstate__() | {"_backend": None, "_outer": None}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return FlatAdam(trainable(self.network).values(), self._meta_lr, self._weight_decay)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._backend_name == "cuda_graph" and self.device.type != "cuda":
            raise InputError(
                f"backend='cuda_graph' needs a CUDA device, but the model is on {self.device}. Use 'auto'."
            )
        self._backend = self._backend_for(self.network)
        if type(self._backend) is not GeneralBackend:
            trainers.calm_progress_bar(self.trainer)
        self._outer = OuterStep(self.network, self.optimizers(), self._max_grad_norm)

    def _descend(self, batch: Episodes, multipliers: Tensor) -> Tensor:
        """Take a step on the shared weights, and give the mean violations over all processes."""
        with seeded_step([self._step_seed, self.global_step, self.global_rank]) if self._own_network else nullcontext():
            means, logits = self._backend.meta_step(self._training_episodes(batch), multipliers)
        # Neither the gradient nor the violation passes through DDP's hooks, so the processes agree here.
        measured = self._outer.descend(trainers.average(self.trainer, means))
        self._progress.add(measured, logits, batch.query)
        return measured[:-1]

    def _adapted_weights(self, network: nn.Module, support: Rows, multipliers: Tensor | None = None) -> Weights:
        """Run the inner loop from a network's weights; without multipliers, free of the constraint."""
        if multipliers is None:
            multipliers = next(network.parameters()).new_zeros(count_constraints(self._known_schema.num_groups))
        return self._backend_for(network).adapt(self._network_support(support), multipliers).weights

    def _network_with(self, weights: Weights) -> nn.Module:
        """Give a copy of the network, in evaluation mode, with other trainable weights."""
        with torch.inference_mode(False), torch.no_grad():
            network = copy.deepcopy(self.network).eval()
            for name, parameter in trainable(network).items():
                parameter.copy_(weights[name].reshape(parameter.shape))
                parameter.grad = None
        return network

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | {"step_seed": self._step_seed}

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        super()._restore(entry, state)
        self._step_seed = entry["step_seed"]
