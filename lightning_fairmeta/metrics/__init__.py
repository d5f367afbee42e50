"""Fairness measures as torchmetrics classes, for any project.

No result depends on how the rows were split into batches or among processes. A result that lacks one of the
``num_groups`` groups is NaN, never 0.
"""

from lightning_fairmeta.metrics.consistency import Consistency
from lightning_fairmeta.metrics.groups import (
    DecisionBoundaryCovariance,
    Discrimination,
    EqualizedOddsGap,
    EqualOpportunityGap,
    ImpactRatio,
)

__all__ = [
    "Consistency",
    "DecisionBoundaryCovariance",
    "Discrimination",
    "EqualOpportunityGap",
    "EqualizedOddsGap",
    "ImpactRatio",
]
