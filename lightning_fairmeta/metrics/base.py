"""What all the metrics share: reading a model's output, and keeping their precision."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_fairmeta.errors import InputError, check_choice, check_counts, quoted, warn
from lightning_fairmeta.labels import NUMBER

PredsAre = Literal["logits", "probabilities", "decisions", "numbers"]
_THRESHOLDS = {"logits": 0.0, "probabilities": 0.5, "decisions": 0.5}


def as_tensor(values: Any) -> Tensor:
    # torch would look a pandas row up by its label.
    return torch.as_tensor(values.to_numpy(copy=True) if hasattr(values, "to_numpy") else values).detach()


def as_column(name: str, values: Tensor, rows: int | None = None) -> Tensor:
    values = as_tensor(values)
    if values.ndim > 2 or (values.ndim == 2 and values.shape[1] != 1):
        raise InputError(f"{name} has shape {tuple(values.shape)}. Give one value a row: (rows,) or (rows, 1).")
    if rows is not None and values.numel() != rows:
        raise InputError(f"{name} has {values.numel()} rows, but preds has {rows}. Give the same rows to both.")
    return values.reshape(-1)


def as_codes(name: str, values: Tensor, rows: int, count: int, advice: str) -> Tensor:
    values = as_column(name, values, rows)
    codes = values.long()
    if len(wrong := values[(codes != values) | (codes < 0) | (codes >= count)]):
        raise InputError(f"{name} holds {quoted(wrong.unique())}, outside the codes 0 to {count - 1}. {advice}")
    return codes


class FairnessMetric(Metric):
    """Takes ``preds`` of (rows,) or (rows, 1) for two classes or for numbers, or with a column for each class."""

    is_differentiable: bool | None = False
    higher_is_better: bool | None = False
    full_state_update: bool | None = False
    plot_lower_bound: float | None = 0.0
    num_classes: int | None = None
    _takes_numbers = True
    _warned: frozenset[str] = frozenset()
    _ranges_seen: frozenset[str] = frozenset()

    def __init__(self, preds_are: PredsAre, num_classes: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice("preds_are", preds_are, get_args(PredsAre))
        if preds_are == "numbers" and not self._takes_numbers:
            raise NUMBER.refuse(f"{type(self).__name__} needs a favourable label, and so", "Use Discrimination.")
        check_counts(2, num_classes=2 if num_classes is None else num_classes)
        self.preds_are, self.num_classes = preds_are, num_classes
        # A MetricCollection merges metrics whose states agree after one batch. This keeps apart those that
        # read their input differently and agree by chance.
        self.add_state("reading", torch.tensor(get_args(PredsAre).index(preds_are)), dist_reduce_fx="max")
        # Under true half precision, Lightning builds a module with that as the default dtype.
        self.set_dtype(torch.promote_types(self.dtype, torch.float32))

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follow the module to a device, but not to a lower precision, in which sums stop growing."""

        def keeping_precision(tensor: Tensor) -> Tensor:
            try:
                moved = fn(tensor)
                return tensor.to(moved.device) if moved.element_size() < tensor.element_size() else moved
            except TypeError:
                # The device has no float64.
                return tensor.cpu()

        return super()._apply(keeping_precision, *args, **kwargs)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned |= {message}
            warn(message)

    def _inputs(self, name: str, others: tuple[Any, ...], given: Any, target: Any) -> tuple[Any, Any]:
        """Find the input called ``name`` and the optional target, each given by position or by name."""
        if len(others) + (given is not None) + (target is not None) > 2 or (given is None and not others):
            raise TypeError(f"{type(self).__name__} takes (preds, {name}=...), with or without a target between them.")
        if given is None and target is None and len(others) == 1:
            self._warn_once(
                f"{type(self).__name__} takes its second positional argument as the {name}. In a MetricCollection that "
                f"is usually the target, which gives a wrong result. Pass {name}= by its name."
            )
        found = [*others, given] if given is not None else list(others)
        return found[-1], found[0] if len(found) == 2 else target

    def _scores(self, preds: Tensor) -> Tensor:
        """Give (rows,) for the second of two classes, and (rows, classes) for more."""
        if self.preds_are == "numbers":
            NUMBER.check_targets(numbers := as_column("preds", preds), "preds")
            return numbers
        scores = as_tensor(preds)
        wide = scores.ndim == 2 and scores.shape[1] > 1
        if self.preds_are == "decisions" and not wide and (self.num_classes or 2) > 2:
            codes = as_codes("preds", scores, len(scores), self.num_classes or 2, "Give each row's class.")
            return (codes[:, None] == torch.arange(self.num_classes or 2, device=codes.device)).float()
        scores, classes = (scores, scores.shape[1]) if wide else (as_column("preds", scores), 2)
        if self.num_classes not in (None, classes):
            raise InputError(f"preds has shape {tuple(scores.shape)}, but num_classes={self.num_classes}.")
        if self.preds_are == "decisions":
            allowed = (scores == 0) | (scores == 1)
        else:
            allowed = (scores >= 0) & (scores <= 1) if self.preds_are == "probabilities" else ~scores.isnan()
        if not allowed.all():
            raise InputError(
                f"preds holds {quoted(scores[~allowed][:3])}, which cannot be {self.preds_are}. "
                "Check the model's output, or set preds_are to what it gives. "
                "Decisions among more than two classes need num_classes=."
            )
        if self.preds_are == "logits" and not scores.is_floating_point() and not wide and (scores > 1).any():
            self._warn_once(
                "The logits are whole numbers. If they are classes, give preds_are='decisions' and num_classes=, or "
                "all but class 0 count as one."
            )
        if wide and classes == 2:
            return scores[:, 1] - scores[:, 0] if self.preds_are == "logits" else scores[:, 1]
        if self.preds_are == "logits" and not wide and "outside" not in self._ranges_seen:
            ranges = {
                "outside": (scores < 0) | (scores > 1),
                "low": (scores > 0) & (scores <= 0.5),
                "high": scores > 0.5,
            }
            self._ranges_seen |= {name for name, inside in ranges.items() if inside.any()}
            if self._ranges_seen == {"low", "high"}:
                self._warn_once(
                    "The logits look like probabilities: all lie from 0 to 1, so every row counts as selected and no "
                    "gap can show. If they are probabilities, give the metric preds_are='probabilities'."
                )
        return scores

    def _decisions(self, preds: Tensor) -> tuple[Tensor, int]:
        """Give each row's class, and the number of classes."""
        scores = self._scores(preds)
        return (
            (scores.argmax(1), scores.shape[1])
            if scores.ndim == 2
            else ((scores > _THRESHOLDS[self.preds_are]).long(), 2)
        )

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current result, or the given ones in order, and return matplotlib's figure and axes."""
        return self._plot(val, ax)
