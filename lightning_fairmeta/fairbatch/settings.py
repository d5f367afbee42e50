"""The arguments that the callback, the sampler and the classifier share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.core.sums import GAP_NAMES
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_counts, check_flags, quoted
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.coding import distinct, find_positive
from lightning_fairmeta.fairbatch.measurement import GAP_OF, Measurement
from lightning_fairmeta.fairbatch.rules import AdaptiveRule, PublishedRule, Rule
from lightning_fairmeta.features.dataset_columns import plain_values

_USUAL_BOUND = 0.05
_SMALL_STEPS: dict[str, Any] = {"step": 0.25, "gain": 0.75}
"""A threshold or a capacity usually cuts where scores are crowded, and larger steps would swing the gap to and fro."""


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
    threshold: Any = None
    capacity: Any = None
    lever: str | None = None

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
        self._check_decision()
        if self.lever is not None:
            check_choice("lever", self.lever, ("sampling", "weights"))
        if self.lever == "weights" and self.needs_sampling:
            raise InputError(f"{self.needs_sampling} chooses the rows itself, so leave lever='weights' out.")

    def _check_decision(self) -> None:
        if self.threshold is not None and self.capacity is not None:
            raise InputError("A model decides by a threshold or by a capacity. Leave one of the two out.")
        if self.capacity is not None and self.federated:
            raise InputError("capacity ranks all rows' scores, which federated=True keeps private. Give threshold=.")
        for name in ("threshold", "capacity"):
            for share in as_list(getattr(self, name)):
                check_amounts(**{name: share})
                if not 0 < share < 1:
                    raise InputError(f"{name} must be above 0 and below 1, as 0.07 is for 7%, but is {share!r}.")

    def of_outputs(self, count: int) -> list["Settings"]:
        """Return the settings for each of so many independent labels, with one threshold or capacity each."""
        name = "threshold" if self.capacity is None else "capacity"
        shares = as_list(getattr(self, name)) or [None]
        if len(shares) not in (1, count):
            raise InputError(
                f"{name} has {len(shares)} values, but each row has {count} labels. Give one, or one each."
            )
        if len(shares) == 1:
            shares = shares * count
        return [replace(self, **{name: share}) for share in shares]

    @property
    def is_deployed(self) -> bool:
        """Whether the user has given a threshold or a capacity."""
        return self.threshold is not None or self.capacity is not None

    @property
    def needs_sampling(self) -> str | None:
        """The argument, if any, that only works where FairBatch chooses the rows."""
        uses = {
            "lever='sampling'": self.lever == "sampling",
            "rule='published'": self.published,
            "clean_share": self.clean_share is not None,
            "federated=True": self.federated,
        }
        return next((argument for argument, is_used in uses.items() if is_used), None)

    @property
    def published(self) -> bool:
        return self.rule == "published"

    @property
    def bound(self) -> float:
        """The largest gap that counts as closed."""
        return max(_USUAL_BOUND, self.tolerance) if self.max_gap is None else self.max_gap

    def positive_among(self, labels: list[Any]) -> int | None:
        """Return the favourable label's place, or None where there are more than two and nothing needs one."""
        positive = find_positive(self.positive, labels)
        if positive is None and self.criterion in ("equal_opportunity", "demographic_parity"):
            raise InputError(
                f"criterion={self.criterion!r} is about one favourable label, but targets holds {len(labels)} "
                f"classes: {quoted(labels)}. Name it with positive=, or use 'equalized_odds' or 'loss_parity'."
            )
        if positive is None and self.is_deployed:
            raise InputError(f"A threshold or a capacity is for one of {quoted(labels)}. Name it with positive=.")
        return positive

    def is_trivial(self, measured: Measurement) -> bool:
        """Say whether gaps are small only because nearly all rows get one decision, which the user did not ask for."""
        if self.is_deployed:
            return measured.is_constant()
        return measured.is_nearly_constant() or measured.hardly_selects()

    def figures(self, measured: Measurement) -> dict[str, float]:
        """Return what is logged of a measurement. The gaps of trivial decisions are NaN."""
        figures = measured.figures()
        if self.is_trivial(measured):
            figures |= {name: math.nan for name in GAP_NAMES.values() if name in figures}
        figures["gap_error"] = measured.standard_error(self.criterion)
        return figures

    def rule_for(self, layout: CellLayout, **options: Any) -> Rule:
        """Return the update rule. ``options`` are for `AdaptiveRule`."""
        if not self.published:
            if self.is_deployed:
                options |= _SMALL_STEPS
            return AdaptiveRule(layout, self.criterion, self.tolerance, **options)
        if self.criterion == "demographic_parity" and len(layout.labels) > 2:
            raise InputError(
                f"The published rule for demographic parity needs two classes, but targets holds {len(layout.labels)}. "
                "Leave rule out."
            )
        return PublishedRule(layout, self.criterion, self.alpha)
