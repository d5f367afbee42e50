"""Reasons not to rely on a verdict alone. A caution is data, and this file words them all."""

from string import Formatter
from typing import Any, NamedTuple

from lightning_fairmeta.errors import as_amount, counted, quoted

_BLOCKING = {
    "constant": "Every row got the same decision, so the gap shows nothing.",
    "worse_than_chance": "The decisions are worse than chance: their {measure} is {figure:.3f}. Check that the label "
    "is not reversed. A small gap says nothing in their favour.",
    "nothing_to_compare": "Fewer than two groups have rows, so there is nothing to compare.",
    "lacks_group": "There are no rows to compare for {groups:names}.",
    "unknown_group_differs": "The {rows:row} of unknown group, written {spelling:name}, {outcome}, which breaks a "
    "bound. If they are a group, rename them or set missing=.",
    "missing_decisions_could_hide": "The missing decisions could put a figure beyond its bound: {share:.1%} of "
    "{group:name} have none.",
    "labels_follow_decisions": "Next to nobody who was turned down has a positive label. If their outcome was never "
    "seen, the error rates mean nothing: empty those labels.",
    "spellings_differ": "Values that count as one here, though spelled in different ways, have different figures, "
    "which break a bound. Rename them if they are not the same.",
    "in_sample": "This is in-sample: the model adapted on these rows. Judge it on others.",
    "training_rows": "These are rows of the training table, which flatters the model. Judge it on others.",
    "maybe_training_rows": "The model learned from this task, and cannot tell whether these are its rows of the "
    "training table. Judge it at a task that training did not see.",
    "overlap_unchecked": "The rows lack the protected column of training, so it is not known whether the model adapted "
    "on them, which would flatter it. Add that column.",
    "copies": "Many rows look like copies of others, so the intervals are too narrow. Give each person once, or name "
    "the column that tells people apart with person=.",
    "broken_rows": "predict refuses rows like these, since {columns:names} look broken. Mend them, or pass check=False "
    "if they are right.",
    "task_not_met": "A bound is not met at {tasks:names}, which a figure for all together cannot make up for.",
    "nameless_rows_differ": "The {rows:row} that name no task break a bound, and could be of any. Name their task.",
    "mostly_uncompared": "Most rows, {rows:,}, are of tasks with one group or one decision for all, and are left out.",
    "task_unfit": "At {tasks:names}: {reason}",
    "gaps_cancel": "The gaps point in different directions, and cancel in this figure. A typical one is {gap:.3f}.",
    "recent_not_met": "A bound is not met in {recent}, which earlier periods cannot make up for.",
    "recorded_twice": "The same rows stand more than once in {periods:names}, so the intervals are too narrow. Record "
    "the right rows with overwrite=True.",
    "rare_groups_joined": "The record joins rare groups that training did not see, which can hide a gap between them. "
    "Audit the log of decisions with period=.",
    "record_lacks_labels": "The record has no labels, which {criterion} needs. Audit the log of decisions with its "
    "labels: audit(log, ..., target=, period=).",
    "far_values": "Some numbers lie so far out that they may inflate the unit of the gap, which the record's sums "
    "cannot show. Audit the log of decisions with period=.",
}
"""With one of these, the verdict is never "met"."""

_OTHERS = {
    "nearly_constant": "The decisions are nearly constant, which makes any gap small: {variety}.",
    "no_better_than_constant": "The decisions are no better than one decision for all: their {measure} is "
    "{figure:amount}, against {of_constant:amount}.",
    "nobody_favoured": "Nobody in {groups:names} got the favourable decision.",
    "under_four_fifths": "The impact ratio is under four fifths: {lowest:name} gets the favourable decision at a rate "
    "of {low:.3f}, and {highest:name} at {high:.3f}.",
    "uneven_class": "The class {name:name} is given more than twice as often to {highest:name} ({high:.1%}) as to "
    "{lowest:name} ({low:.1%}).",
    "uneven_classes": "In all, {count} classes are that uneven.",
    "distributions_differ": "The gap compares only means. A cut-off on these numbers could leave two groups' selection "
    "rates {distance:.0%} apart.",
    "unit_inflated": "Gaps are in a standard deviation of {unit:amount}, but these decisions have one of only "
    "{spread:amount}, so any gap looks small. To be met, the bound must hold in a unit of {strict_unit:amount}.",
    "small_groups": "Too small to judge, with under {least} rows: {groups:names}.",
    "absent_groups": "No row is of {groups:names}.",
    "unknown_group": "Left out: {rows:row} of unknown group, written {spelling:name}, which {outcome}.",
    "missing_decisions": "Left out: {rows:row} without a decision.",
    "selective_labels": "No error rates are given, because having a label depends on the decision: {of_selected:.0%} "
    "of the selected rows have one, and {of_others:.0%} of the others. Label a random sample of all rows.",
    "selective_periods": "The labels of {periods:names} are left out, since having one depends on the decision.",
    "periods_even_out": "The total is within the bounds, but evens out single periods that are not: {periods:names}.",
    "off_capacity": "It selects {side} people than its capacity, beyond what chance explains.",
    "recently_off_capacity": "In its recent periods it selects {side} people than its capacity, beyond what chance "
    "explains.",
    "partly_uncompared": "Left out: {rows:row} of tasks with one group or one decision for all.",
    "labels_may_follow_decisions": "Next to nobody who was turned down has a positive label. If their outcome was "
    "never seen, the error rates mean nothing.",
    "adverse_under_four_fifths": "The ratio of adverse decisions is under four fifths: their rate is {low:.3f} for "
    "{lowest:name}, and {high:.3f} for {highest:name}.",
    "labels_are_groups": "Each group has only one label. Check that the groups are not the labels.",
    "no_labels": "No row has a label, so the figures that need one must wait. Parity and the impact ratio need none.",
    "some_unlabelled": "Of these, {rows:row} have no label. They count only for parity and the impact ratio.",
    "out_of_reach": "At these rates, no realistic number of rows would settle the verdict. A figure is too close to "
    "its bound, or a group is too rare.",
    "hidden_groups": "Some groups are hidden, so that nothing can be worked out about fewer than {least} people. They "
    "count in the verdict, but in no figure here.",
    "hidden_labels": "Some groups' error rates are hidden, since they would tell of fewer than {least} people.",
    "hidden_unknown": "Left out: some rows of unknown group, whose figures would tell of fewer than {least} people.",
    "hidden_not_met": "It is a hidden figure that breaks a bound.",
    "misses_aim": "The model misses its own aim, {aim}.",
    "other_task": "The model was not adapted to {task:name}. Being fair at one task says nothing of another.",
}


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec:
            case "name":
                return quoted([value])
            case "names":
                return quoted(value, 5)
            case "row":
                return counted(value, "row")
            case "amount":
                return as_amount(value)
        return super().format_field(value, format_spec)


class Caution(NamedTuple):
    """A code, and the values that its sentence names."""

    code: str
    values: dict[str, Any]

    @classmethod
    def of(cls, code: str, **values: Any) -> "Caution":
        return cls(code, values)

    @property
    def blocks(self) -> bool:
        """Whether it prevents the verdict "met"."""
        return self.code in _BLOCKING

    def __str__(self) -> str:
        return _Wording().format((_BLOCKING if self.blocks else _OTHERS)[self.code], **self.values)
