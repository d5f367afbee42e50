"""What a user asks of an audit."""

from dataclasses import dataclass

from lightning_fairmeta.auditing.batches import Scale
from lightning_fairmeta.core.bounds import FOUR_FIFTHS, Bounds, MinRatio
from lightning_fairmeta.core.sums import CRITERIA, PARITY
from lightning_fairmeta.errors import check_choice, check_counts
from lightning_fairmeta.labels import LabelType

MIN_CELL = 10
"""By default, no figure of fewer people is shown."""


@dataclass(frozen=True)
class Request:
    """The bounds that a user asked for, before the decisions have been seen."""

    max_gap: float | None
    min_ratio: MinRatio
    confidence: float
    adverse: bool
    criterion: str
    usual_ratio: float = FOUR_FIFTHS
    min_cell: int = MIN_CELL

    def check(self, label_type: LabelType | type[LabelType]) -> None:
        """Refuse what has no meaning for the type of label, before any row is read."""
        check_choice("criterion", self.criterion, CRITERIA)
        check_counts(0, min_cell=self.min_cell)
        label_type.check_criterion(self.criterion)
        if self.adverse:
            label_type.require_favourable("adverse=")
        if self.min_ratio not in ("auto", None) and not label_type.is_amount:
            label_type.require_favourable("min_ratio=")

    def bounds(self, scale: Scale) -> Bounds:
        """Return the bounds. By default the ratio is judged under parity, wherever there is one."""
        min_ratio = self.min_ratio
        if min_ratio == "auto":
            min_ratio = self.usual_ratio if scale.zero is not None and self.criterion == PARITY else None
        elif min_ratio is not None and scale.zero is None:
            raise scale.label_type.refuse("With negative amounts, min_ratio=", "Leave it out.")
        return Bounds(self.max_gap, min_ratio, self.confidence, self.adverse, self.criterion, scale.label_type.gap_unit)
