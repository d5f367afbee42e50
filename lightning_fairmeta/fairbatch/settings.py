"""The arguments that the callback, the sampler and the classifier share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_counts, check_flags
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.coding import distinct
from lightning_fairmeta.fairbatch.columns import plain_values
from lightning_fairmeta.fairbatch.measurement import GAP_OF
from lightning_fairmeta.fairbatch.rules import AdaptiveRule, PublishedRule, Rule

_USUAL_BOUND = 0.05


@dataclass(frozen=True)
class Settings:
    """Checked arguments; `FairBatch` describes them."""

    criterion: str
    positive: Any = None
    rule: str = "adaptive"
    tolerance: float = 0.005
    alpha: float = 0.005
    clean_share: float | None = None
    warmup_epochs: int = 5
    federated: bool = False
    seed: int | None = None
    classes: Sequence[Any] | None = None
    max_gap: float | None = None
    check: bool = True

    def __post_init__(self) -> None:
        check_choice("criterion", self.criterion, GAP_OF)
        check_choice("rule", self.rule, ("adaptive", "published"))
        check_amounts(tolerance=self.tolerance, alpha=self.alpha, max_gap=self.max_gap or 0)
        check_counts(1, warmup_epochs=self.warmup_epochs)
        check_flags(check=self.check)
        if self.classes is not None:
            classes = plain_values("classes", self.classes)
            object.__setattr__(self, "classes", classes)
            if len(distinct(classes)) < max(2, len(classes)):
                raise InputError(f"classes={classes!r} must name each label once, in the order of the model's outputs.")
        for name, gap in {"tolerance": self.tolerance, "max_gap": self.max_gap or 0}.items():
            if gap >= 1 and self.criterion != "loss_parity":
                raise InputError(f"{name}={gap!r} would allow every gap. Give a difference of rates below 1.")
        if self.seed is not None:
            check_counts(0, seed=self.seed)
        if not 0 < self.alpha <= 1:
            raise InputError(f"alpha is a step of a share, so above 0 and at most 1, but is {self.alpha!r}.")
        if not self.published and self.alpha != Settings.alpha:
            raise InputError("alpha is the step of rule='published'. Choose that rule, or leave alpha out.")
        if self.published and self.tolerance != Settings.tolerance:
            raise InputError("rule='published' never rests, so it has no tolerance. Leave one of the two out.")
        if self.clean_share is not None:
            check_amounts(clean_share=self.clean_share)
            if not 0 < self.clean_share <= 1:
                raise InputError(f"clean_share must be above 0 and at most 1, but is {self.clean_share!r}.")
            if self.federated:
                raise InputError(
                    "clean_share ranks all rows by their losses, which federated=True keeps private. Leave one out."
                )

    @property
    def published(self) -> bool:
        return self.rule == "published"

    @property
    def bound(self) -> float:
        """The largest gap that counts as closed."""
        return max(_USUAL_BOUND, self.tolerance) if self.max_gap is None else self.max_gap

    def rule_for(self, layout: CellLayout, **options: Any) -> Rule:
        """Return the update rule, or refuse cells that it cannot serve. ``options`` are for `AdaptiveRule`."""
        layout.check(self.criterion)
        if not self.published:
            return AdaptiveRule(layout, self.criterion, self.tolerance, **options)
        if self.criterion == "demographic_parity" and len(layout.labels) > 2:
            raise InputError(
                f"The published rule for demographic parity needs two classes, but targets holds {len(layout.labels)}. "
                "Leave rule out."
            )
        return PublishedRule(layout, self.criterion, self.alpha)
