"""The paper's baselines that are PDFM with some of it held fixed. Each takes PDFM's other arguments."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor

from lightning_fairmeta.errors import InputError, check_choice
from lightning_fairmeta.functional.constraints import LowGroupScore
from lightning_fairmeta.functional.inner_loop import InnerLoop
from lightning_fairmeta.functional.measures import cell_counts
from lightning_fairmeta.methods import trainers
from lightning_fairmeta.methods.pdfm import PDFM


class FairMAML(PDFM):
    """PDFM whose multipliers stay at ``initial_multiplier``: a fixed penalty on the covariance."""

    _weight_argument: ClassVar[str | None] = "initial_multiplier"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, inner_dual_lr=0.0, meta_dual_lr=0.0, **options)  # type: ignore[misc]
        self._keep_plain_settings(without=["inner_dual_lr", "meta_dual_lr"])


class MaskedMAML(FairMAML):
    """MAML (Finn, Abbeel and Levine, 2017): no constraint, and the network does not see the group."""

    _weight_argument = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, initial_multiplier=0.0, **options)
        self._keep_plain_settings(without=["initial_multiplier"])


class MAML(MaskedMAML):
    """MAML whose network sees the group."""

    def __init__(self, *args: Any, group_aware: bool = True, **options: Any) -> None:
        super().__init__(*args, group_aware=group_aware, **options)


class Pretrain(FairMAML):
    """One network for all tasks, with a fixed penalty on the covariance. The inner steps run only at a new task."""

    def _training_loop(self) -> InnerLoop:
        return replace(self._inner_loop(), steps=0)


class FMAML(FairMAML):
    """MAML with a fixed weight on ``1 - mean p`` over the disadvantaged group's rows (Slack et al., 2020).

    Args:
        criterion: For equal opportunity, only that group's positive rows count.
        initial_multiplier: The weight.
        group: The code of the disadvantaged group. By default the one with the lowest rate of positive labels in
            the training tasks, or, with a loader of your own, in its first batch.
    """

    def __init__(
        self,
        *args: Any,
        criterion: Literal["demographic_parity", "equal_opportunity"] = "demographic_parity",
        initial_multiplier: float = 0.1,
        group: int | None = None,
        **options: Any,
    ) -> None:
        check_choice("criterion", criterion, ("demographic_parity", "equal_opportunity"))
        super().__init__(
            *args, initial_multiplier=initial_multiplier, tolerance=0.0, score="probability", constraint=None, **options
        )
        self._keep_plain_settings(without=["tolerance", "score"])
        self._criterion, self._group = criterion, group

    def _constraint(self) -> LowGroupScore:
        count = self._known_schema.num_groups
        if self._group is None:
            self._group = self._disadvantaged()
        if not 0 <= self._group < count:
            raise InputError(f"group={self._group} is none of the codes 0 to {count - 1}.")
        return LowGroupScore(0.0, "probability", count, int(self._group), self._criterion == "equal_opportunity")

    def _disadvantaged(self) -> int:
        if data := trainers.episodic_data(self.trainer):
            negative, positive = data._table.counts[data._tasks("train")].sum(0)
        else:
            _, targets, groups, mask = self._sample().query
            counts = cell_counts(mask, targets, groups, mask, self._known_schema.num_groups)
            negative, positive = counts.sum((0, 3)).T.numpy()
        return int(np.where(negative + positive > 0, positive / np.maximum(negative + positive, 1), np.inf).argmin())

    def _structure(self) -> dict[str, Any]:
        return super()._structure() | {"criterion": self._criterion}

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | {"group": self._constraint().group}

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        super()._restore(entry, state)
        self._group = entry["group"]
