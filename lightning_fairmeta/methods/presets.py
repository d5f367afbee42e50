"""The paper's baselines that are PDFM with some of its arguments held fixed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from lightning_fairmeta.backends.adapter import BackendName
from lightning_fairmeta.errors import InputError, check_choice
from lightning_fairmeta.functional.constraints import Constraint, LowGroupScore
from lightning_fairmeta.functional.primal_dual import InnerLoop
from lightning_fairmeta.labels import TargetType
from lightning_fairmeta.methods.loader_arguments import first_batch
from lightning_fairmeta.methods.pdfm import PDFM
from lightning_fairmeta.processes import Processes

# Without dual steps the tolerance only shifts the loss by a constant, and so has no effect on any weight.
_NO_DUAL_STEPS: dict[str, Any] = {"inner_dual_lr": 0.0, "meta_dual_lr": 0.0, "tolerance": 0.05}


class FairMAML(PDFM):
    """PDFM whose multipliers stay at ``initial_multiplier``: a fixed penalty on the covariance.

    Like the other presets, it takes those arguments of `PDFM` that can affect it.

    Examples:
        >>> FairMAML(initial_multiplier=10).multipliers
        tensor([10.])
    """

    weight_argument = "initial_multiplier"
    _fixed = _NO_DUAL_STEPS

    def __init__(
        self,
        network: nn.Module | None = None,
        num_groups: int | None = None,
        hidden: Sequence[int] = (40, 40),
        *,
        encoder: nn.Module | None = None,
        initial_multiplier: float = 1.0,
        inner_steps: int = 10,
        primal_steps: int = 1,
        inner_lr: float = 0.01,
        meta_lr: float = 0.001,
        first_order: bool = False,
        score: Literal["logit", "probability"] = "logit",
        group_aware: bool = False,
        constraint: Constraint | None = None,
        max_grad_norm: float | None = None,
        backend: BackendName = "auto",
        adapt_only: str | Sequence[str] | None = None,
        target_type: TargetType | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(
            network,
            num_groups,
            hidden,
            encoder=encoder,
            initial_multiplier=initial_multiplier,
            inner_steps=inner_steps,
            primal_steps=primal_steps,
            inner_lr=inner_lr,
            meta_lr=meta_lr,
            first_order=first_order,
            score=score,
            group_aware=group_aware,
            constraint=constraint,
            max_grad_norm=max_grad_norm,
            backend=backend,
            adapt_only=adapt_only,
            target_type=target_type,
            num_classes=num_classes,
            **_NO_DUAL_STEPS,
        )


class Pretrain(FairMAML):
    """One network for all tasks, with a fixed penalty on the covariance. The inner steps run only at a new task."""

    _fixed = _NO_DUAL_STEPS | {"first_order": False}

    def __init__(
        self,
        network: nn.Module | None = None,
        num_groups: int | None = None,
        hidden: Sequence[int] = (40, 40),
        *,
        encoder: nn.Module | None = None,
        initial_multiplier: float = 1.0,
        inner_steps: int = 10,
        primal_steps: int = 1,
        inner_lr: float = 0.01,
        meta_lr: float = 0.001,
        score: Literal["logit", "probability"] = "logit",
        group_aware: bool = False,
        constraint: Constraint | None = None,
        max_grad_norm: float | None = None,
        backend: BackendName = "auto",
        adapt_only: str | Sequence[str] | None = None,
        target_type: TargetType | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(
            network,
            num_groups,
            hidden,
            encoder=encoder,
            initial_multiplier=initial_multiplier,
            inner_steps=inner_steps,
            primal_steps=primal_steps,
            inner_lr=inner_lr,
            meta_lr=meta_lr,
            score=score,
            group_aware=group_aware,
            constraint=constraint,
            max_grad_norm=max_grad_norm,
            backend=backend,
            adapt_only=adapt_only,
            target_type=target_type,
            num_classes=num_classes,
        )

    def _inner_loop(self, network: nn.Module, training: bool = False) -> InnerLoop:
        loop = super()._inner_loop(network, training)
        return replace(loop, steps=0) if training else loop


class MaskedMAML(PDFM):
    """MAML (model-agnostic meta-learning; Finn, Abbeel and Levine, 2017): `PDFM` without constraint or group input."""

    _fixed = _NO_DUAL_STEPS | {"initial_multiplier": 0.0, "score": "logit"}

    def __init__(
        self,
        network: nn.Module | None = None,
        num_groups: int | None = None,
        hidden: Sequence[int] = (40, 40),
        *,
        encoder: nn.Module | None = None,
        inner_steps: int = 10,
        primal_steps: int = 1,
        inner_lr: float = 0.01,
        meta_lr: float = 0.001,
        first_order: bool = False,
        group_aware: bool = False,
        max_grad_norm: float | None = None,
        backend: BackendName = "auto",
        adapt_only: str | Sequence[str] | None = None,
        target_type: TargetType | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(
            network,
            num_groups,
            hidden,
            encoder=encoder,
            inner_steps=inner_steps,
            primal_steps=primal_steps,
            inner_lr=inner_lr,
            meta_lr=meta_lr,
            first_order=first_order,
            group_aware=group_aware,
            max_grad_norm=max_grad_norm,
            backend=backend,
            adapt_only=adapt_only,
            target_type=target_type,
            num_classes=num_classes,
            **self._fixed,
        )


class MAML(MaskedMAML):
    """`MaskedMAML` whose network sees the group."""

    def __init__(
        self,
        network: nn.Module | None = None,
        num_groups: int | None = None,
        hidden: Sequence[int] = (40, 40),
        *,
        encoder: nn.Module | None = None,
        inner_steps: int = 10,
        primal_steps: int = 1,
        inner_lr: float = 0.01,
        meta_lr: float = 0.001,
        first_order: bool = False,
        group_aware: bool = True,
        max_grad_norm: float | None = None,
        backend: BackendName = "auto",
        adapt_only: str | Sequence[str] | None = None,
        target_type: TargetType | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(
            network,
            num_groups,
            hidden,
            encoder=encoder,
            inner_steps=inner_steps,
            primal_steps=primal_steps,
            inner_lr=inner_lr,
            meta_lr=meta_lr,
            first_order=first_order,
            group_aware=group_aware,
            max_grad_norm=max_grad_norm,
            backend=backend,
            adapt_only=adapt_only,
            target_type=target_type,
            num_classes=num_classes,
        )


class FMAML(PDFM):
    """MAML with a fixed weight on ``1 - mean p`` over the disadvantaged group's rows (Slack et al., 2020).

    Args:
        criterion: For equal opportunity, only that group's positive rows count.
        initial_multiplier: The weight.
        group: The code of the disadvantaged group. By default the one with the lowest rate of positive labels in
            the training tasks, or, with a loader of your own, in the first batches of all processes.
    """

    weight_argument = "initial_multiplier"
    _fixed = _NO_DUAL_STEPS | {"tolerance": 0.0, "score": "probability", "target_type": None, "num_classes": None}

    def __init__(
        self,
        network: nn.Module | None = None,
        num_groups: int | None = None,
        hidden: Sequence[int] = (40, 40),
        *,
        encoder: nn.Module | None = None,
        criterion: Literal["demographic_parity", "equal_opportunity"] = "demographic_parity",
        group: int | None = None,
        initial_multiplier: float = 0.1,
        inner_steps: int = 10,
        primal_steps: int = 1,
        inner_lr: float = 0.01,
        meta_lr: float = 0.001,
        first_order: bool = False,
        group_aware: bool = False,
        max_grad_norm: float | None = None,
        backend: BackendName = "auto",
        adapt_only: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(
            network,
            num_groups,
            hidden,
            encoder=encoder,
            initial_multiplier=initial_multiplier,
            inner_steps=inner_steps,
            primal_steps=primal_steps,
            inner_lr=inner_lr,
            meta_lr=meta_lr,
            first_order=first_order,
            group_aware=group_aware,
            max_grad_norm=max_grad_norm,
            backend=backend,
            adapt_only=adapt_only,
            **self._fixed,
        )
        check_choice("criterion", criterion, ("demographic_parity", "equal_opportunity"))
        self.architecture = replace(self.architecture, criterion=criterion)
        self._group = group

    def _constraint(self) -> LowGroupScore:
        self.schema.label_type.require_favourable("FMAML", "Use FairMAML or PDFM.")
        count = self.schema.num_groups
        positives_only = self.architecture.criterion == "equal_opportunity"
        if self._group is None:
            self._group = self._disadvantaged()
        if not 0 <= self._group < count:
            raise InputError(f"group={self._group} is none of the codes 0 to {count - 1}.")
        return LowGroupScore(0.0, "probability", count, int(self._group), positives_only)

    def _disadvantaged(self) -> int:
        """Return the code of the group with the lowest rate of positive labels."""
        if data := self._episodic_data():
            negative, positive = data.task_table.counts[data.task_set.of("train")].sum(0)
        else:
            _, targets, groups, mask = first_batch(self.trainer, self.schema).query
            cells = targets[mask].long() * self.schema.num_groups + groups[mask].long()
            counts = cells.bincount(minlength=2 * self.schema.num_groups).view(2, -1)
            negative, positive = Processes.of(self.trainer).add(counts.numpy())
        sizes = negative + positive
        rates = np.where(sizes > 0, positive / np.maximum(sizes, 1), np.inf)
        return int(rates.argmin())

    def _structure(self) -> dict[str, Any]:
        return super()._structure() | {"criterion": self.architecture.criterion}

    def _checkpoint_entry(self) -> dict[str, Any]:
        return super()._checkpoint_entry() | {"group": self._constraint().group}

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        super()._restore(entry, state)
        self._group = entry["group"]
