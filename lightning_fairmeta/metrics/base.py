"""What all the metrics share: reading a model's output, and keeping their precision."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_fairmeta.errors import InputError, check_choice, check_counts, quoted
from lightning_fairmeta.labels import NUMBER

PredsAre = Literal["logits", "probabilities", "decisions", "numbers"]
ROWS_BEYOND_CHANCE = 20
"""From so many rows on, a pattern that all of them show is no accident."""
_NO_LOGITS = (
    "No value of preds is negative and some exceed 1, so they look like classes or points. As logits, all but 0 would "
    "count as selected. For classes give num_classes=, divide percentages by 100, and cut other scores at your "
    "threshold. If they are logits, give preds_are='logits'."
)


def as_array(values: Any) -> np.ndarray:
    """Return a tensor of any device and precision, a pandas object or a list as an array."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def as_column(name: str, values: Any, rows: int | None = None) -> np.ndarray:
    """Return one value for each row, and refuse any other shape."""
    column = as_array(values)
    if column.ndim > 2 or (column.ndim == 2 and column.shape[1] != 1):
        raise InputError(f"{name} has shape {column.shape}. Give one value a row: (rows,) or (rows, 1).")
    if rows is not None and column.size != rows:
        raise InputError(f"{name} has {column.size} rows, but preds has {rows}. Give the same rows to both.")
    return column.reshape(-1)


def as_codes(name: str, values: Any, rows: int, count: int, advice: str) -> np.ndarray:
    """Return a column of the whole numbers from 0 to ``count - 1``, and refuse any other value."""
    column = as_column(name, values, rows)
    try:
        with np.errstate(invalid="ignore"):
            codes = column.astype(int, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} holds {quoted(dict.fromkeys(column))}, which are no codes. {advice}") from error
    valid = (codes == column) & (codes >= 0) & (codes < count)
    if not valid.all():
        wrong = quoted(dict.fromkeys(column[~valid]))
        raise InputError(f"{name} holds {wrong}, outside the codes 0 to {count - 1}. {advice}")
    return codes


class FairnessMetric(Metric):
    """Takes ``preds`` of (rows,) or (rows, 1) for two classes or for numbers, or with a column for each class.

    Without ``preds_are``, only the rows of all updates and processes together tell logits from probabilities. So a
    metric keeps its state under each of its ``readings``, and chooses one in ``compute``.
    """

    is_differentiable: bool | None = False
    higher_is_better: bool | None = False
    full_state_update: bool | None = False
    plot_lower_bound: float | None = 0.0
    _takes_numbers = True
    _needs_threshold = True
    evidence: Tensor

    def __init__(
        self, preds_are: PredsAre | None, num_classes: int | None, settings: tuple[Any, ...] = (), **kwargs: Any
    ) -> None:
        """Take what the model gives, and any other ``settings`` that change what ``update`` stores."""
        super().__init__(**kwargs)
        if preds_are is not None:
            check_choice("preds_are", preds_are, get_args(PredsAre))
        if preds_are == "numbers" and not self._takes_numbers:
            raise NUMBER.refuse(f"{type(self).__name__} needs a favourable label, and so", "Use Discrimination.")
        if num_classes is not None:
            check_counts(2, num_classes=num_classes)
        self.preds_are = preds_are
        self.num_classes = num_classes
        self.readings = ("logits", "probabilities") if preds_are is None else (preds_are,)
        # Under true half precision, Lightning builds a module with that as the default dtype.
        self.set_dtype(torch.promote_types(self.dtype, torch.float32))
        # A MetricCollection merges metrics whose states agree after one batch, also where they agree by chance.
        identity = repr((type(self).__name__, preds_are, num_classes, settings))
        self.add_state("identity", torch.tensor(list(zlib.crc32(identity.encode()).to_bytes(4))), dist_reduce_fx="max")
        self.add_state("evidence", torch.zeros(5, dtype=torch.long), dist_reduce_fx="sum")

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

    def _require(self, name: str, given: Any) -> None:
        """Refuse a call without the groups or the features, as a MetricCollection makes with (preds, target)."""
        if given is None:
            raise InputError(
                f"{type(self).__name__} got no {name}. Its second argument is the target, as in torchmetrics. "
                f"Call it with (preds, {name}=...) or (preds, target, {name}=...)."
            )

    def _scores(self, preds: Any) -> np.ndarray:
        """Check ``preds``, and return them as (rows,) or (rows, classes)."""
        given = as_array(preds)
        has_columns = given.ndim == 2 and given.shape[1] > 1 and self.preds_are != "numbers"
        scores = (given if has_columns else as_column("preds", given)).astype(float)
        classes = self.num_classes or 2
        if classes > 2 and not has_columns and self.preds_are in (None, "decisions"):
            codes = as_codes("preds", scores, len(scores), classes, "Give each row's class, or a column for each.")
            scores = (codes[:, None] == np.arange(classes)).astype(float)
        if self.preds_are != "numbers" and self.num_classes not in (None, count_classes(scores)):
            raise InputError(f"preds has shape {scores.shape}, but num_classes={self.num_classes}.")
        self._check_range(scores)
        if self.preds_are is None:
            self._gather_evidence(scores, are_integers=given.dtype.kind in "iu")
        return scores

    def _check_range(self, scores: np.ndarray) -> None:
        if self.preds_are == "decisions":
            allowed = (scores == 0) | (scores == 1)
        elif self.preds_are == "probabilities":
            allowed = (scores >= 0) & (scores <= 1)
        elif self.preds_are == "numbers":
            allowed = np.isfinite(scores)
        else:
            allowed = ~np.isnan(scores)
        if not allowed.all():
            raise InputError(
                f"preds holds {quoted(scores[~allowed][:3])}, which cannot be {' or '.join(self.readings)}. "
                "Check the model's output, or set preds_are to what it gives. "
                "Decisions among more than two classes need num_classes=."
            )

    def _gather_evidence(self, scores: np.ndarray, are_integers: bool) -> None:
        """Count the values by which `_reading` tells logits from probabilities."""
        negative = np.count_nonzero(scores < 0)
        above_one = np.count_nonzero(scores > 1)
        # The scale matters only to a threshold. Among columns the largest decides.
        thresholded = scores if scores.ndim == 1 and self._needs_threshold else np.empty(0)
        if are_integers and len(thresholded) and above_one and not negative:
            raise InputError(_NO_LOGITS)
        fractions = np.count_nonzero(thresholded != thresholded.round())
        above_fifty = np.count_nonzero(thresholded > 50)
        counted = torch.tensor([negative, above_one, len(thresholded), fractions, above_fifty])
        self.evidence = self.evidence + counted.to(self.evidence.device)

    def _reading(self) -> int:
        """Return the place among ``readings`` of the one that fits all rows so far."""
        negative, above_one, rows, fractions, above_fifty = self.evidence.tolist()
        if self.preds_are is not None or negative:
            return 0
        if not above_one:
            return self.readings.index("probabilities")
        # Percentages that select anybody exceed 50, which no logit of a working model does.
        if rows >= ROWS_BEYOND_CHANCE and (above_fifty or not fractions):
            raise InputError(_NO_LOGITS)
        return self.readings.index("logits")

    def _decisions(self, scores: np.ndarray) -> np.ndarray:
        """Return (readings, rows): each row's class or, for a regression, its number."""
        if self.preds_are == "numbers":
            return scores[None]
        if scores.ndim == 2:
            return np.tile(scores.argmax(1), (len(self.readings), 1))
        return np.stack([scores > (0 if reading == "logits" else 0.5) for reading in self.readings])

    def _as_result(self, value: Any) -> Tensor:
        return torch.tensor(float(value), dtype=self.dtype).to(self.device)

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current result, or the given ones in order, and return matplotlib's figure and axes."""
        return self._plot(val, ax)


def count_classes(scores: np.ndarray) -> int:
    """Return the number of classes that scores of (rows,) or (rows, classes) choose among."""
    return scores.shape[1] if scores.ndim == 2 else 2
