"""How each type of label's decisions are judged."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_fairmeta.auditing.bounds import USUAL_RATIO, Bounds
from lightning_fairmeta.auditing.evidence import Evidence, weigh_evidence
from lightning_fairmeta.auditing.intervals import count_rows, gap_interval
from lightning_fairmeta.auditing.judging import Attribute, Doubts, join_tables
from lightning_fairmeta.auditing.outcome_evidence import weigh_outcomes
from lightning_fairmeta.auditing.outcome_tables import ClassAudit, NumberAudit, OutcomeTables
from lightning_fairmeta.auditing.outcomes import ClassOutcomes, NumberOutcomes, Outcomes
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.auditing.selection_tables import SelectionTables
from lightning_fairmeta.auditing.tally import Tally
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.labels import LabelType


@dataclass(frozen=True)
class Judge(ABC):
    """Takes decisions and `Rows` with NaN for a missing target. ``result`` is the class of its audits."""

    labels: LabelType
    result: ClassVar[type[Audit]] = Audit

    @abstractmethod
    def weigh(
        self,
        decisions: Tensor,
        rows: Rows,
        names: Sequence[Any],
        criterion: str,
        bounds: Bounds,
        cautions: Sequence[str],
        **doubts: bool,
    ) -> Evidence:
        """Judge one task's rows."""

    @abstractmethod
    def least_gaps(self, decisions: Tensor, rows: Rows, num_groups: int, criterion: str, confidence: float) -> Any:
        """Give the lower limit of each task's gap, for a batch of tasks."""

    @abstractmethod
    def _attribute(
        self, name: str, groups: list[Any], cells: pd.DataFrame, count: int, bounds: Bounds
    ) -> Attribute: ...

    def tables(self, tally: Tally, bounds: Bounds, doubts: Mapping[int, Doubts]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Give an audit's tables of groups and of tasks."""
        attributes = [
            self._attribute(name, groups, cells, len(tally.tasks.names), bounds)
            for name, groups, cells in tally.attributes()
        ]
        return join_tables(tally, attributes, doubts)


class SelectionJudge(Judge):
    def weigh(
        self,
        decisions: Tensor,
        rows: Rows,
        names: Sequence[Any],
        criterion: str,
        bounds: Bounds,
        cautions: Sequence[str],
        **doubts: bool,
    ) -> Evidence:
        assert bounds.max_gap is not None
        counts, limits = (
            count_rows(decisions, *rows[1:], len(names)),
            (bounds.max_gap, bounds.confidence),
        )
        return weigh_evidence(counts, names, criterion, *limits, bounds.adverse, cautions, bounds.min_ratio, **doubts)

    def least_gaps(self, decisions: Tensor, rows: Rows, num_groups: int, criterion: str, confidence: float) -> Any:
        return gap_interval(count_rows(decisions, *rows[1:], num_groups), criterion, confidence)[0]

    def _attribute(self, name: str, groups: list[Any], cells: pd.DataFrame, count: int, bounds: Bounds) -> Attribute:
        return SelectionTables(name, groups, cells, count, bounds)


class OutcomeJudge(Judge):
    outcomes: ClassVar[type[Outcomes]]

    def _of_task(self, decisions: Tensor, targets: Tensor, groups: Tensor, mask: Tensor, names: Any) -> Outcomes:
        ours, theirs = (values[mask].double().numpy() for values in (decisions, targets))
        return self.outcomes(self.labels, ours, theirs, groups[mask].long().numpy(), names)

    def weigh(
        self,
        decisions: Tensor,
        rows: Rows,
        names: Sequence[Any],
        criterion: str,
        bounds: Bounds,
        cautions: Sequence[str],
        **doubts: bool,
    ) -> Evidence:
        return weigh_outcomes(self._of_task(decisions, *rows[1:], names), bounds, cautions, **doubts)

    def least_gaps(self, decisions: Tensor, rows: Rows, num_groups: int, criterion: str, confidence: float) -> Any:
        tasks = zip(decisions, rows.targets, rows.groups, rows.mask, strict=True)
        return np.array([self._of_task(*task, range(num_groups)).interval(confidence)[0] for task in tasks])

    def _attribute(self, name: str, groups: list[Any], cells: pd.DataFrame, count: int, bounds: Bounds) -> Attribute:
        return OutcomeTables(name, groups, cells, count, bounds, partial(self.outcomes, self.labels))


class ClassJudge(OutcomeJudge):
    outcomes, result = ClassOutcomes, ClassAudit


class NumberJudge(OutcomeJudge):
    outcomes, result = NumberOutcomes, NumberAudit


_JUDGES: dict[str, type[Judge]] = {"binary": SelectionJudge, "multiclass": ClassJudge, "continuous": NumberJudge}


def judge_of(labels: LabelType) -> Judge:
    return _JUDGES[labels.name](labels)


def bounds_for(
    label_type: LabelType, max_gap: float | None, min_ratio: float | None, confidence: float, adverse: bool
) -> Bounds:
    """Read a user's arguments, and refuse those that mean nothing for the type of label."""
    if adverse:
        label_type.require_favourable("adverse=")
    if min_ratio is USUAL_RATIO:
        min_ratio = float(USUAL_RATIO) if label_type.has_favourable else None
    elif min_ratio is not None:
        label_type.require_favourable("min_ratio=")
    return Bounds(max_gap, min_ratio, confidence, adverse, label_type.gap_unit)
