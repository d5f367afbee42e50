"""The metrics that compare groups. Each keeps group sums, and reads its figure from them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.core import gaps
from lightning_fairmeta.core.codebook import UNKNOWN_GROUP, CodedColumn, code_columns, missing_beside
from lightning_fairmeta.core.sums import GroupSums
from lightning_fairmeta.errors import InputError, WarnOnce, check_aligned, check_counts, check_flags, quoted
from lightning_fairmeta.metrics.base import (
    ROWS_BEYOND_CHANCE,
    FairnessMetric,
    PredsAre,
    as_array,
    as_codes,
    as_column,
    count_classes,
)

_USUAL_CLASSES = 100
"""A state has a fixed shape, so without ``num_classes`` it has room for this many."""


def _code_groups(values: Any, missing: Collection[str]) -> CodedColumn:
    """Code a column of groups, or the combinations of several columns."""
    cells = as_array(values) if isinstance(values, Tensor) else np.asarray(values, dtype=object)
    if cells.ndim == 1 and len(cells) and isinstance(cells[0], tuple):
        cells = cells.tolist()
    table = pd.DataFrame(cells, dtype=object)
    return code_columns(table, table.columns, missing)


class _GroupMetric(FairnessMetric):
    """Adds up an outcome of each row. Each judged class is set against the rest, so a row of it has the label 1.

    Attributes:
        sums: (judged classes, groups, labels, 3, readings): the counts, sums and squares of `GroupSums`.
    """

    _needs_target = False
    sums: Tensor

    def __init__(
        self,
        num_groups: int = 2,
        preds_are: PredsAre | None = None,
        *,
        group_values: Sequence[Any] | None = None,
        num_classes: int | None = None,
        positive: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Take the groups, and what the model gives.

        Args:
            num_groups: The groups are then the codes from 0 up to this.
            preds_are: Whether ``preds`` are logits, probabilities, decisions, or the numbers of a regression. By
                default they are probabilities if the values of all updates lie from 0 to 1, and otherwise logits.
            group_values: The groups, where they are no such codes. Letter case and spacing do not count. Rows with
                None or NaN are left out, as are those with "NA", "Unknown" and the like, unless that is named here.
            num_classes: Needed only for decisions among more than two classes, or for more than 100 columns.
            positive: The class to judge, by its place. By default the second of two, or else the worst of all.
        """
        keys = None
        if group_values is not None:
            keys = [] if isinstance(group_values, str) else _code_groups(list(group_values), missing=()).keys
            if len(keys) < 2 or num_groups not in (2, len(keys)):
                raise InputError(f"group_values={group_values!r} must name two groups or more. Leave num_groups out.")
            num_groups = len(keys)
        check_counts(2, num_groups=num_groups)
        check_counts(0, positive=positive or 0)
        super().__init__(preds_are, num_classes, (keys, positive), **kwargs)
        self.num_groups = int(num_groups)
        self.group_values = group_values
        self.positive = positive
        self._group_keys = keys
        self._warn = WarnOnce()
        shape = (num_classes or _USUAL_CLASSES, self.num_groups, 2, 3, len(self.readings))
        self.add_state("sums", torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")
        if preds_are == "numbers":
            # torchmetrics refuses to set it in the usual way.
            vars(self)["plot_upper_bound"] = None

    def update(self, preds: Tensor, target: Any = None, groups: Any = None) -> None:
        """Add rows: ``preds``, each row's class by its place where the metric needs it, and its group."""
        self._require("groups", groups)
        if self._needs_target and target is None:
            raise InputError(f"{type(self).__name__} needs the labels. Call it with (preds, target, groups=...).")
        check_aligned(preds=preds, target=target if self._needs_target else None, groups=groups)
        scores = self._scores(preds)
        codes = self._group_codes(groups, len(scores))
        judged = self._judged_classes(count_classes(scores))
        labels = np.zeros((len(judged), len(scores)), dtype=bool)
        if self._needs_target:
            advice = (
                "Give each row's column of preds." if scores.ndim == 2 else "Give 1 for the favourable label, else 0."
            )
            labels = as_codes("target", target, len(scores), count_classes(scores), advice) == judged[:, None]
        self._add(self._outcomes(scores, judged), codes, labels)

    def _group_codes(self, groups: Any, rows: int) -> np.ndarray:
        """Return each row's group, and -1 for a row without one."""
        keys = self._group_keys
        if keys is None:
            advice = "Name all groups in group_values=, or raise num_groups."
            return as_codes("groups", groups, rows, self.num_groups, advice)
        coded = _code_groups(groups, missing_beside(keys, UNKNOWN_GROUP)).spelled_as(keys)
        if others := coded.outside(keys):
            raise InputError(f"groups holds {quoted(others)}, but group_values= names only {self.group_values!r}.")
        return as_column("groups", coded.recode(keys), rows)

    def _judged_classes(self, classes: int) -> np.ndarray:
        if self.positive is not None:
            if self.positive >= classes:
                raise InputError(f"positive={self.positive} is none of the {classes} classes of preds.")
            return np.array([self.positive])
        return np.array([1]) if classes == 2 else np.arange(classes)

    def _outcomes(self, scores: np.ndarray, judged: np.ndarray) -> np.ndarray:
        """Return what is added up, as (readings, judged classes, rows): whether the row got that class."""
        decisions = self._decisions(scores)[:, None]
        return decisions if self.preds_are == "numbers" else decisions == judged[:, None]

    def _add(self, outcomes: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> None:
        readings, classes, _ = outcomes.shape
        if classes > len(self.sums):
            raise InputError(f"preds has {classes} columns. For more than {len(self.sums)}, give num_classes=.")
        # Rows without a group are counted as a group before the others, and dropped.
        index = np.arange(classes).repeat(len(groups)), np.tile(groups + 1, classes), labels.ravel()
        values = outcomes.reshape(readings, -1).T.astype(float, copy=False)
        batch = GroupSums.of_values(values, index, (classes, self.num_groups + 1, 2))[:, 1:]
        added = np.zeros(self.sums.shape)
        added[:classes, :, :, 0] = batch.counts[..., None]
        added[:classes, :, :, 1] = batch.sums
        added[:classes, :, :, 2] = batch.squares
        # Not in place, since a state that trainer.validate reset is an inference tensor.
        self.sums = self.sums + torch.from_numpy(added).to(self.sums.device)

    def _group_sums(self) -> GroupSums:
        """Return the sums of all rows so far, with a leading axis of the judged classes."""
        state = as_array(self.sums)[..., self._reading()]
        state = state[: max(1, np.count_nonzero(state.any((1, 2, 3))))]
        return GroupSums(state[..., 0], state[..., 1:2], state[..., 2:], are_rates=False)


class DecisionBoundaryCovariance(_GroupMetric):
    """DBC: ``|mean((s - mean s) * preds)|``, where s is 1 inside a group and 0 outside it.

    With more than two groups it is the largest over the groups. ``preds`` are used as they come, so
    probabilities give another figure than logits. Shrinking all scores lowers the DBC without changing one
    decision: show it beside `Discrimination`, never alone.

    Examples:
        >>> DecisionBoundaryCovariance()(preds=torch.tensor([-1.0, -1, 1, 1]), groups=torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    _needs_threshold = False

    def _outcomes(self, scores: np.ndarray, judged: np.ndarray) -> np.ndarray:
        if scores.ndim == 1:
            return np.tile(scores, (len(self.readings), 1, 1))
        # Adding one number to all of a row's logits changes nothing, so it must not change the covariance.
        baseline = scores[:, ::-1] if scores.shape[1] == 2 else scores.mean(1, keepdims=True)
        by_reading = [scores - baseline if reading == "logits" else scores for reading in self.readings]
        return np.stack(by_reading).mT[:, judged]

    def compute(self) -> Tensor:
        """Return the DBC of all rows so far."""
        scores = self._group_sums().compared()
        return self._as_result(gaps.covariance(scores).max() if np.isfinite(scores.means).all() else np.nan)


class _DecisionGap(_GroupMetric):
    plot_upper_bound: float | None = 1.0
    _takes_numbers = False

    def _group_sums(self) -> GroupSums:
        sums = super()._group_sums()
        if self.preds_are != "numbers" and sums.counts[0].sum() >= ROWS_BEYOND_CHANCE:
            rates = sums.pooled().compared().means
            if ((rates == 0) | (rates == 1)).all():
                self._warn(
                    f"Every row got the same decision, so {type(self).__name__} shows no gap. If the model is not "
                    f"constant, check that preds holds {self.readings[self._reading()]}, or set preds_are."
                )
        return sums


def _recall_gap(sums: GroupSums) -> float:
    """Return the largest gap in the recall of a class. One that no row has shows none, unless there is no other."""
    recalls = sums.compared("equal_opportunity")
    occurs = recalls.rows.any((1, 2))
    return gaps.gap(recalls.means[occurs]).max() if occurs.any() else np.nan


class Discrimination(_DecisionGap):
    """Disc, the demographic parity gap: the largest minus the smallest group rate of positive decisions.

    For numbers it is the difference between the groups' means, in the unit of ``preds``.

    Examples:
        >>> Discrimination()(preds=torch.tensor([0.9, 0.8, 0.7, 0.1]), groups=torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    _takes_numbers = True

    def compute(self) -> Tensor:
        """Return the gap of all rows so far."""
        return self._as_result(gaps.gap(self._group_sums().compared().means).max())


class ImpactRatio(_DecisionGap):
    """The lowest group's rate of the favourable decision, divided by the highest group's. Four fifths is a usual bound.

    It is NaN while nobody has got that decision. The other arguments are those of `Discrimination`.

    Args:
        adverse: The positive decision is the bad outcome, so the ratio is of the rows that do not get it.

    Examples:
        >>> ImpactRatio(group_values=["f", "m"])(preds=torch.tensor([1, 0, 1, 1]), groups=["f", "F", "m", "m"])
        tensor(0.5000)
    """

    higher_is_better: bool | None = True

    def __init__(
        self, num_groups: int = 2, preds_are: PredsAre | None = None, *, adverse: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(num_groups, preds_are, **kwargs)
        check_flags(adverse=adverse)
        self.adverse = adverse

    def compute(self) -> Tensor:
        """Return the ratio of all rows so far."""
        rates = self._group_sums().compared().means[:, 0]
        return self._as_result(gaps.impact_ratio(1 - rates if self.adverse else rates))


class EqualOpportunityGap(_DecisionGap):
    """The largest minus the smallest of the groups' true positive rates.

    Examples:
        >>> metric = EqualOpportunityGap()
        >>> metric(preds=torch.tensor([2.0, 1, -1]), target=torch.tensor([1, 1, 1]), groups=torch.tensor([0, 1, 1]))
        tensor(0.5000)
    """

    _needs_target = True

    def compute(self) -> Tensor:
        """Return the gap of all rows so far; NaN while a group has no positive row."""
        return self._as_result(_recall_gap(self._group_sums()))


class EqualizedOddsGap(_DecisionGap):
    """The larger of the gaps between the groups in true and in false positive rates.

    With more classes it is the largest gap in any class's recall.

    Examples:
        >>> metric = EqualizedOddsGap()
        >>> metric(torch.tensor([1, 0, 1, 1]), torch.tensor([1, 0, 1, 0]), groups=torch.tensor([0, 0, 1, 1]))
        tensor(1.)
    """

    _needs_target = True

    def _judged_classes(self, classes: int) -> np.ndarray:
        chosen = super()._judged_classes(classes)
        return chosen if classes == 2 else np.arange(classes)

    def compute(self) -> Tensor:
        """Return the gap of all rows so far; NaN while a group lacks either label."""
        sums = self._group_sums()
        if len(sums.counts) > 1:
            return self._as_result(_recall_gap(sums))
        return self._as_result(gaps.gap(sums[0].compared("equalized_odds").means))
