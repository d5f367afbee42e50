"""What the methods share that meta-learn through gradient steps on the support rows."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.base import trainable
from lightning_fairmeta.backends.choice import BACKENDS, BackendName, choose_backend
from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.errors import InputError, check_amounts, check_choice
from lightning_fairmeta.functional.episodes import Episodes, Rows, count_constraints, has_both_classes
from lightning_fairmeta.functional.inner_loop import InnerLoop, Weights
from lightning_fairmeta.methods import trainers
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.outer_loop import FlatAdam, OuterStep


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
        super().__init__(network, num_groups, hidden, group_aware, max_grad_norm)
        check_amounts(meta_lr=meta_lr, weight_decay=weight_decay)
        check_choice("backend", backend, BACKENDS)
        self._meta_lr, self._weight_decay = float(meta_lr), float(weight_decay)
        self._backend_name: BackendName = backend

    def _inner_loop(self) -> InnerLoop:
        raise NotImplementedError

    def _training_loop(self) -> InnerLoop:
        return self._inner_loop()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self._schema and not trainable(self.network):
            raise InputError("The network has no parameter that requires a gradient, so there is nothing to learn.")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return FlatAdam(trainable(self.network).values(), self._meta_lr, self._weight_decay)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._backend_name == "cuda_graph" and self.device.type != "cuda":
            raise InputError(
                f"backend='cuda_graph' needs a CUDA device, but the model is on {self.device}. Use 'auto'."
            )
        self._backend = choose_backend(self._backend_name, self.network, self._training_loop(), self._say_once)
        if type(self._backend) is not GeneralBackend:
            trainers.calm_tqdm_bar(self.trainer)
        self._outer = OuterStep(self.network, self.optimizers(), self._max_grad_norm)

    def _descend(self, batch: Episodes, multipliers: Tensor) -> Tensor:
        """Take a step on the shared weights, and give the mean violations over all processes."""
        with self._seeded_step():
            means, logits = self._backend.meta_step(self._training_episodes(batch), multipliers)
        # Neither the gradient nor the violation passes through DDP's hooks, so the processes agree here.
        measured = self._outer.descend(trainers.average(self.trainer, means))
        self._progress.add(measured, logits, batch.query)
        return measured[:-1]

    def _adapted_weights(self, network: nn.Module, support: Rows, multipliers: Tensor | None = None) -> Weights:
        """Run the inner loop from a network's weights; without multipliers, free of the constraint."""
        if multipliers is None:
            multipliers = next(network.parameters()).new_zeros(count_constraints(self._known_schema.num_groups))
        backend = choose_backend(self._backend_name, network, self._inner_loop())
        usable, shared = has_both_classes(support), trainable(network)
        weights = {name: own.detach().repeat(len(usable), *[1] * own.ndim) for name, own in shared.items()}
        if usable.any():
            rows = self._network_rows(Rows(*(part[usable] for part in support)))
            for name, adapted in backend.adapt(rows, multipliers).weights.items():
                weights[name][usable] = adapted
        return weights

    def _network_with(self, weights: Weights) -> nn.Module:
        """Give a copy of the network, in evaluation mode, with other trainable weights."""
        with torch.inference_mode(False), torch.no_grad():
            network = copy.deepcopy(self.network).eval()
            for name, parameter in trainable(network).items():
                parameter.copy_(weights[name].reshape(parameter.shape))
                parameter.grad = None
        return network
