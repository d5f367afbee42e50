"""Primal-dual fair meta-learning."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.base import Backend, trainable
from lightning_fairmeta.backends.batched import BatchedNetwork
from lightning_fairmeta.backends.choice import BACKENDS, BackendName, choose_backend
from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.data.schema import Schema
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_counts
from lightning_fairmeta.functional.constraints import BoundedCovariance, CellConstraint, Constraint, violations_on
from lightning_fairmeta.functional.episodes import Episodes, Rows, clear_padding, count_constraints
from lightning_fairmeta.functional.inner_loop import InnerLoop
from lightning_fairmeta.methods import checkpoints, trainers
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.outer_loop import FlatAdam, OuterStep, seeded_step


class PDFM(MetaLearner):
    """Learns weights and multipliers from which a few primal-dual steps make a new task's model accurate and fair.

    Each task adapts on its support rows. With f its loss and g its violations on the query rows, a step is::

        weights     <- Adam step on mean(f + multipliers . g), differentiated through the adaptation
        multipliers <- max(0, multipliers + meta_dual_lr * mean(g))

    The means are over the tasks of all processes. From Zhao, Chen, Wang and Khan, ICDM 2020.

    >>> from pytorch_lightning import Trainer
    >>> from lightning_fairmeta import EpisodicDataModule
    >>> model = PDFM()
    >>> Trainer(max_steps=2, barebones=True).fit(model, EpisodicDataModule("adult-occupation"))
    >>> model.multipliers.shape
    torch.Size([1])

    Args:
        network: Maps (rows, ...) to logits of shape (rows,) or (rows, 1). By default an MLP sized from the data.
        num_groups: The number of protected groups. Needed only with a loader of your own.
        hidden: The widths of the default network's hidden layers.
        tolerance: The largest decision boundary covariance that is no violation.
        initial_multiplier: Where each multiplier starts.
        inner_steps: Primal-dual steps on a task's support rows.
        primal_steps: Gradient steps before each dual step.
        inner_lr: Their step size.
        inner_dual_lr: The step size of a task's multipliers.
        meta_lr: Adam's step size for the shared weights.
        meta_dual_lr: The step size of the shared multipliers.
        first_order: Do not differentiate through the inner gradients.
        score: Whether the covariance is taken of the logit or of the probability.
        group_aware: Append the group to the network's input: one column for two groups, else one for each.
        constraint: From (logits, Rows) to the violations and whether each is active, both (tasks, constraints).
            It replaces the covariance, and with it tolerance and score.
        max_grad_norm: Clip the meta-gradient to this norm.
        backend: How the inner loop runs, with the same results. auto takes the fused CPU kernel where it applies.
    """

    multipliers: Tensor

    def __init__(
        self,
        network: nn.Module | None = None,
        num_groups: int | None = None,
        hidden: Sequence[int] = (40, 40),
        tolerance: float = 0.05,
        initial_multiplier: float = 1.0,
        inner_steps: int = 10,
        primal_steps: int = 1,
        inner_lr: float = 0.01,
        inner_dual_lr: float = 0.01,
        meta_lr: float = 0.001,
        meta_dual_lr: float = 0.08,
        first_order: bool = False,
        score: Literal["logit", "probability"] = "logit",
        group_aware: bool = False,
        constraint: Callable[[Tensor, Rows], tuple[Tensor, Tensor]] | None = None,
        max_grad_norm: float | None = None,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(network, num_groups, hidden, group_aware)
        check_counts(0, inner_steps=inner_steps)
        check_counts(1, primal_steps=primal_steps)
        check_amounts(tolerance=tolerance, initial_multiplier=initial_multiplier, max_grad_norm=max_grad_norm or 0)
        check_amounts(inner_lr=inner_lr, inner_dual_lr=inner_dual_lr, meta_lr=meta_lr, meta_dual_lr=meta_dual_lr)
        check_choice("score", score, ("logit", "probability"))
        check_choice("backend", backend, BACKENDS)
        if max_grad_norm == 0:
            raise InputError("max_grad_norm=0 would stop all learning. Give None for no clipping.")
        if constraint is not None and not callable(constraint):
            raise InputError(f"constraint must be a function of (logits, rows), but is {constraint!r}.")
        self.save_hyperparameters(ignore=["network", "constraint"])
        self._keep_plain_settings()
        self._settings = checkpoints.plain_setting(
            {"tolerance": tolerance, "score": score, "initial_multiplier": initial_multiplier, "backend": backend}
            | {"meta_lr": meta_lr, "meta_dual_lr": meta_dual_lr, "max_grad_norm": max_grad_norm}
        )
        self._loop_settings = checkpoints.plain_setting(
            {"steps": inner_steps, "primal_steps": primal_steps, "lr": inner_lr, "dual_lr": inner_dual_lr}
            | {"first_order": first_order}
        )
        self._own_constraint = constraint
        self._runner: Backend | None = None
        self._step_seed = 0
        # A buffer, since DDP refuses a parameter that gets no gradient.
        self.register_buffer(
            "multipliers", torch.full((count_constraints(num_groups or 2),), float(initial_multiplier))
        )

    def _constraint(self) -> CellConstraint | Constraint:
        """Give the constraint. A preset with another one overrides this."""
        if self._own_constraint is not None:
            return self._own_constraint
        return BoundedCovariance(self._settings["tolerance"], self._settings["score"], self._known_schema.num_groups)

    def _count_constraints(self) -> int:
        if self._own_constraint is None:
            return count_constraints(self._known_schema.num_groups)
        rows = clear_padding(self._network_rows(self._sample().support))
        return violations_on(self._constraint(), rows)(torch.zeros(rows.mask.shape, dtype=self.dtype)).shape[1]  # type: ignore[arg-type]

    def _resize_multipliers(self, count: int) -> None:
        if len(self.multipliers) != count:
            self.multipliers = self.multipliers.new_full((count,), self._settings["initial_multiplier"])

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._runner = None
        if not trainable(self.network):
            raise InputError("The network has no parameter that requires a gradient, so there is nothing to learn.")
        if not self._fitted:
            self._resize_multipliers(self._count_constraints())
            self._step_seed = torch.initial_seed() % 2**31

    def __getstate__(self) -> dict[str, Any]:
        # Both hold this network's own tensors, and a copy makes its own.
        return super().__getstate__() | {"_runner": None, "_outer": None}

    def _bind(self, schema: Schema) -> None:
        super()._bind(schema)
        self._runner = None

    @property
    def _backend(self) -> Backend:
        # Chosen at first use, when the network is on its device and has its precision.
        if self._runner is None:
            loop = InnerLoop(self._constraint(), **self._loop_settings)
            self._runner = choose_backend(self._settings["backend"], self.network, loop, self._say_once)
        return self._runner

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return FlatAdam(trainable(self.network).values(), self._settings["meta_lr"])

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._settings["backend"] == "cuda_graph" and self.device.type != "cuda":
            raise InputError(
                f"backend='cuda_graph' needs a CUDA device, but the model is on {self.device}. Use 'auto'."
            )
        if type(self._backend) is not GeneralBackend:
            trainers.calm_progress_bar(self.trainer)
        self._outer = OuterStep(self.network, self.optimizers(), self._settings["max_grad_norm"])

    def training_step(self, batch: Episodes, batch_idx: int) -> None:
        with self._randomness():
            means, logits = self._backend.meta_step(self._training_episodes(batch), self.multipliers)
        # Neither the gradient nor the violation passes through DDP's hooks, so the processes agree here.
        measured = self._outer.descend(trainers.average(self.trainer, means))
        self.multipliers.add_(measured[:-1], alpha=self._settings["meta_dual_lr"]).clamp_(min=0)
        self._progress.add(measured, logits, batch.query)
        if trainers.is_logging_step(self.trainer):
            self._log_progress({"multiplier": self.multipliers.max().cpu()})

    def _randomness(self) -> AbstractContextManager[None]:
        if not self._own_network:
            return nullcontext()
        return seeded_step([self._step_seed, self.global_step, self.global_rank])

    def _query_logits(self, batch: Episodes) -> Tensor:
        weights, _ = self._backend.adapt(self._network_rows(batch.support), self.multipliers)
        return BatchedNetwork(self.network).score(weights, self._network_rows(batch.query).features)

    def _structure(self) -> dict[str, Any]:
        return super()._structure() | {"constraint": "built in" if self._own_constraint is None else "your own"}

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | {"step_seed": self._step_seed}

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        super()._restore(entry, state)
        self._step_seed = entry["step_seed"]
        self._resize_multipliers(len(state["multipliers"]))
