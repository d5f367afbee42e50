"""Primal-dual fair meta-learning."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_fairmeta.backends.adapter import Adapter, BackendName
from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_counts
from lightning_fairmeta.functional.constraints import (
    BoundedCovariance,
    CellConstraint,
    Constraint,
    Constraints,
    violations_on,
)
from lightning_fairmeta.functional.episodes import Episodes, Rows, clear_padding, count_constraints
from lightning_fairmeta.functional.networks import freeze_only, trainable, weights_of_layers, with_weights
from lightning_fairmeta.functional.primal_dual import InnerLoop, Loss, MetaGradient, OuterTerm, meta_update
from lightning_fairmeta.labels import TargetType
from lightning_fairmeta.methods import checkpoints
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.loader_arguments import first_batch
from lightning_fairmeta.serving.adapting import Adapted

_BUILT_IN = "covariance"


class PDFM(MetaLearner):
    """Primal-dual fair meta-learning: starting weights from which a few gradient steps give a new task a fair model.

    Each task adapts on its support rows. With f its loss and g its violations on the query rows, a step is:

        weights     <- Adam step on mean(f + multipliers . g), differentiated through the adaptation
        multipliers <- max(0, multipliers + meta_dual_lr * mean(g))

    The means are over the tasks of all processes. From Zhao, Chen, Wang and Khan, ICDM 2020.

    Args:
        network: Maps (rows, ...) to one output a row, or to a logit for each class. By default an MLP.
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
            It replaces the covariance, and with it tolerance and score. A list gives several, in which "covariance"
            stands for the built-in one.
        max_grad_norm: Clip the meta-gradient to this norm.
        backend: How the inner loop runs, with the same results. auto takes the fused CPU kernel where it applies.
        encoder: A frozen module from a batch of items to (rows, width). It runs once for each item of
            ``from_dataset``, and the network works on its output.
        adapt_only: The layer or layers that adapt to a task, by name, or "head". All are still meta-learned (ANIL).
        loss: From (logits, Rows) to each task's loss, of (tasks,). It replaces the usual one in both loops.
        outer_term: From the query's logits and Rows, the tasks' weights and the shared weights, to a further term of
            the outer loss: one number, or one for each task.
        optimizer: From the parameters to an optimiser, in place of Adam at meta_lr.
        scheduler: From the optimiser to a scheduler of its rate, which is stepped after every step.
        target_type: binary, multiclass or continuous. Needed only with a loader of your own, as is the next.
        num_classes: The number of classes of a multiclass label.

    Examples:
        >>> from pytorch_lightning import Trainer
        >>> from lightning_fairmeta import EpisodicDataModule
        >>> model = PDFM()
        >>> Trainer(max_steps=2, devices=1, barebones=True).fit(model, EpisodicDataModule("adult-occupation"))
        >>> model.multipliers.shape
        torch.Size([1])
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
        constraint: Constraint | Sequence[Constraint | Literal["covariance"]] | None = None,
        max_grad_norm: float | None = None,
        backend: BackendName = "auto",
        *,
        encoder: nn.Module | None = None,
        adapt_only: str | Sequence[str] | None = None,
        loss: Loss | None = None,
        outer_term: OuterTerm | None = None,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        target_type: TargetType | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(
            network, num_groups, hidden, group_aware, meta_lr, max_grad_norm, 0.0, target_type, num_classes, encoder
        )
        check_counts(0, inner_steps=inner_steps)
        check_counts(1, primal_steps=primal_steps)
        check_amounts(tolerance=tolerance, initial_multiplier=initial_multiplier)
        check_amounts(inner_lr=inner_lr, inner_dual_lr=inner_dual_lr, meta_dual_lr=meta_dual_lr)
        check_choice("score", score, ("logit", "probability"))
        listed = _listed_constraints(constraint)
        functions = {"loss": loss, "outer_term": outer_term, "optimizer": optimizer, "scheduler": scheduler}
        _check_functions(functions)
        if adapt_only is not None and not as_list(adapt_only):
            raise InputError("adapt_only names no layer. Give 'head' or some layers' names, or None for all.")
        self.save_hyperparameters(ignore=["network", "encoder", "constraint", *functions])
        self._keep_plain_hparams()
        self.adapter = Adapter(backend)
        self._tolerance = float(tolerance)
        self._score = score
        self._users_constraint = constraint
        self._users_loss = loss
        self._outer_term = outer_term
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._adapt_only = None if adapt_only is None else list(map(str, as_list(adapt_only)))
        self._listed = [checkpoints.USERS_OWN if callable(item) else _BUILT_IN for item in listed] or None
        if modules := [item for item in listed if isinstance(item, nn.Module)]:
            self._constraint_modules = nn.ModuleList(modules)
        self._initial_multiplier = float(initial_multiplier)
        self._meta_dual_lr = float(meta_dual_lr)
        self._loop = InnerLoop(int(inner_steps), int(primal_steps), float(inner_lr), float(inner_dual_lr), first_order)
        # A buffer, since DDP refuses a parameter that gets no gradient.
        self.register_buffer("multipliers", torch.full((count_constraints(num_groups or 2),), self._initial_multiplier))

    def _constraint(self) -> Constraints:
        if self._score not in self.schema.label_type.constraint_scores:
            raise self.schema.label_type.refuse(f"score={self._score!r}", "Leave it out.")
        covariance = BoundedCovariance(self._tolerance, self._score, self.schema.num_groups)
        if self._users_constraint is None:
            return covariance
        if callable(self._users_constraint):
            return self._users_constraint
        return tuple(item if callable(item) else covariance for item in self._users_constraint)

    def _inner_loop(self, network: nn.Module, training: bool = False) -> InnerLoop:
        label_type = self.schema.label_type
        adapted = weights_of_layers(network, self._adapt_only, label_type.num_outputs) if self._adapt_only else None
        return replace(
            self._loop,
            constraint=self._constraint(),
            label_type=label_type,
            loss=self._users_loss,
            outer_term=self._outer_term if training else None,
            adapted=adapted,
        )

    def configure_optimizers(self) -> Any:
        optimizer = super().configure_optimizers()
        if self._optimizer is not None:
            optimizer = self._optimizer([weight for group in optimizer.param_groups for weight in group["params"]])
        if self._scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self._scheduler(optimizer), "interval": "step"}}

    def size_from_data(self, stage: str) -> None:
        super().size_from_data(stage)
        if self.schema and not self.fitted:
            self._resize_multipliers(self._count_constraints())

    def _count_constraints(self) -> int:
        constraint = self._constraint()
        if isinstance(constraint, CellConstraint):
            return constraint.cells().shape[2] * self.schema.label_type.num_outputs
        # The constraint may hold tensors on the device, or use the model's.
        self.to(self.trainer.strategy.root_device)
        rows = clear_padding(self._on_device(first_batch(self.trainer, self.schema).support))
        logits = self.multipliers.new_zeros(*rows.mask.shape, *self.schema.label_type.shape)
        return violations_on(constraint, rows, self.schema.label_type)(logits).shape[1]

    def _resize_multipliers(self, count: int) -> None:
        if len(self.multipliers) != count:
            self.multipliers = self.multipliers.new_full((count,), self._initial_multiplier)

    def _connect(self) -> None:
        super()._connect()
        self._start_backend(self.adapter, self._inner_loop(self.network, training=True))

    def _meta_gradient(self, episodes: Episodes) -> MetaGradient:
        return self.adapter.backend.meta_gradient(episodes, self.multipliers)

    def _expect(self, episodes: Episodes) -> None:
        self.adapter.begin(episodes, self.multipliers)

    def _update(self, meta: MetaGradient) -> None:
        meta_update(meta, self._descend, self.multipliers, self._meta_dual_lr)

    def _constraint_figures(self, violations: Tensor) -> dict[str, Tensor]:
        return {"violation": violations.max(), "multiplier": self.multipliers.max().cpu()}

    def _copy_to_adapt(self) -> nn.Module:
        """Where the whole model has been frozen for inference, the layers that learned in training still adapt."""
        network = with_weights(self.network, {})
        return network if trainable(network) else freeze_only(network, self._frozen)

    def _adapt_to(self, support: Rows, unlabelled: Rows) -> Adapted:
        network = self._copy_to_adapt()
        support = self._on_device(support)
        return Adapted(network, self.adapter.adapt(network, self._inner_loop(network), support, self.multipliers))

    def _structure(self) -> dict[str, Any]:
        return super()._structure() | {
            "constraint": "built in" if self._users_constraint is None else checkpoints.USERS_OWN,
            "list of constraints": self._listed,
            "loss": None if self._users_loss is None else checkpoints.USERS_OWN,
            "adapt_only": self._adapt_only,
        }

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        super()._restore(entry, state)
        self._resize_multipliers(len(state["multipliers"]))


def _listed_constraints(constraint: Any) -> list[Any]:
    """Return the items of a list of constraints, or none for a single one. Refuse anything else."""
    if constraint is None or callable(constraint):
        return []
    items = list(constraint) if isinstance(constraint, list | tuple) else []
    if not items or not all(callable(item) or item == _BUILT_IN for item in items):
        raise InputError(
            "constraint must be a function of (logits, rows), or a list of them in which 'covariance' stands for "
            f"the built-in one, but is {constraint!r}."
        )
    return items


def _check_functions(functions: dict[str, Any]) -> None:
    """Refuse those of PDFM's arguments that should be functions of its own kind, and are not."""
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise InputError(f"{name} must be a function, but is a {type(function).__name__}.")
    if getattr(functions["loss"], "__module__", "").startswith("torch.nn"):
        raise InputError(
            "loss takes (logits, rows) and gives one value for each task, which torch's own losses do not. Call "
            "that one with reduction='none' on rows.targets, and average over each task's rows.mask."
        )
