"""What to expect of a task's gap before any held-out row exists."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from lightning_fairmeta.correction.aim import PRICE_OF_ACCURACY, Aim
from lightning_fairmeta.correction.posterior import Posterior
from lightning_fairmeta.correction.solver import Response
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.labels import LabelType

CONFIDENCE = 0.9
USUAL_SPREAD = 1.0
"""The standard deviation of the calibrated logits of an ordinary score, with an AUC of about 0.75."""
_OUTLOOK_ROWS = (20, 200, 2000)
# From 16 rows to a million, beyond which a user would call it hopeless.
_ROWS_TO_TRY = [4**power for power in range(2, 11)]
# A chance is printed in whole percents, and so many independent draws would give it to within 0.8.
_FORECAST_DRAWS = 4096
# Looking ahead takes this many draws of what more rows reveal, times as many of what stays unknown.
_FUTURES = 64
# Finer than the solver's grid, since looking ahead has no rounds that refine it.
_CLOSED_SHARES = torch.linspace(0.03, 0.999, 33, dtype=torch.float64)
# A point of the gap. Where the local model promises that much more than the search found, it is wrong.
_MODEL_TOLERANCE = 0.01
# The keys of the fields of a `Posterior` in a stored file, in their order.
_POSTERIOR_KEYS = ("levels", "shares", "rows", "measured", "chances", "doubt", "hidden")
_NO_FIGURE = (math.nan, (math.nan, math.nan))


class SelectedShare(NamedTuple):
    """The share of a task's rows that its rule is expected to select, and the effective rows behind that estimate.

    Attributes:
        spread: The standard deviation of the task's corrected logits, which says how far a threshold must move to
            select another share. The default is that of a task without rows, and of a file that lacks it.
    """

    share: float
    rows: float
    spread: float = USUAL_SPREAD

    def median_and_interval(self, confidence: float) -> tuple[float, tuple[float, float]]:
        """Return quantiles of the beta posterior under Jeffreys' prior."""
        tail = (1 - confidence) / 2
        selected = self.share * self.rows
        median, low, high = betaincinv(selected + 0.5, self.rows - selected + 0.5, [0.5, tail, 1 - tail]).tolist()
        return median, (low, high)


@dataclass(frozen=True, repr=False)
class Forecast:
    """A task's true gap, as the rows so far predict it. Printing it gives it in words.

    Attributes:
        gap: The likely gap under the model's criterion, which is the median of the forecast.
        interval: The true gap lies in it with the chance ``confidence``.
        chance_met: That the gap is within ``max_gap`` or, where ``min_ratio`` was given, the ratio is at least that.
            With ``adverse``, the ratios of both decisions must be.
        unlabelled_needed: How many more unlabelled rows are expected to raise that chance to ``confidence``. It is 0
            where it is that high already, and None where no number would do.
        impact_ratio: The likely impact ratio, which is of the favourable decision. It and its interval are NaN except
            for parity and a binary label.
        selected_share: The likely share of the task's rows that get a positive decision. It and its interval are NaN
            except for a binary label.
        rows: The number of rows that the model adapted on.
        cautions: Where those rows contradict the forecast's assumption, or a small gap would say little.
    """

    gap: float
    interval: tuple[float, float]
    chance_met: float
    unlabelled_needed: int | None
    impact_ratio: float
    impact_ratio_interval: tuple[float, float]
    selected_share: float
    selected_share_interval: tuple[float, float]
    confidence: float
    rows: int
    cautions: list[str]
    aim: Aim

    def __repr__(self) -> str:
        level = f"{self.confidence * 100:g}%"
        low, high = self.interval
        lines = [
            f"From {self.rows:,} rows, the likely {self.aim.criterion.replace('_', ' ')} gap is {self.gap:.3f}"
            f"{self.aim.label_type.gap_unit} ({level} interval {low:.3f} to {high:.3f})."
        ]
        if not math.isnan(self.impact_ratio):
            name = "impact ratio of negative decisions" if self.aim.adverse else "impact ratio"
            low, high = self.impact_ratio_interval
            lines.append(f"The likely {name} is {self.impact_ratio:.2f} ({low:.2f} to {high:.2f}).")
        if not math.isnan(self.selected_share):
            low, high = self.selected_share_interval
            lines.append(f"The likely share selected is {self.selected_share:.1%} ({low:.1%} to {high:.1%}).")
        lines.append(f"The chance that {self.aim} is {_percent(self.chance_met)}.")
        if self.unlabelled_needed is None:
            lines[-1] += f" No number of unlabelled rows would raise it to {level}."
        elif self.unlabelled_needed:
            lines[-1] += f" It would take about {self.unlabelled_needed:,} more unlabelled rows to reach {level}."
        lines += [f"Caution: {caution}" for caution in self.cautions]
        lines.append("This assumes a task like the earlier ones. Only evaluate, on held-out rows, can confirm it.")
        return "\n".join(lines)


def _percent(probability: float) -> str:
    if probability > 0.99:
        return "over 99%"
    if probability < 0.01:
        return "under 1%"
    return f"{int(100 * probability)}%"


def _median_and_interval(draws: np.ndarray, confidence: float) -> tuple[float, tuple[float, float]]:
    tail = (1 - confidence) / 2
    median, low, high = np.quantile(draws, [0.5, tail, 1 - tail]).tolist()
    return median, (low, high)


@dataclass(frozen=True)
class Forecaster:
    """What a model keeps for its forecast. It holds no row.

    Attributes:
        row_weights: (sets, groups), what one more unlabelled row adds to the posterior's effective ``rows``.
        extra_cost: By how much more accuracy the earlier tasks' labels showed to be lost than their scores implied.
        learned: False for a converted checkpoint, whose posterior is too rough for a forecast.
        selected: None unless the label is binary.
        has_unseen_group: More than a few of the task's rows are of a group that training did not see, so its gap has
            no forecast.
    """

    aim: Aim
    posterior: Posterior
    response: Response
    row_weights: Tensor
    rows: int
    cautions: list[str]
    extra_cost: float
    learned: bool
    selected: SelectedShare | None = None
    has_unseen_group: bool = False

    @cached_property
    def cost(self) -> float:
        """The accuracy that the multipliers are expected to lose."""
        return float(self.response.cost_at(self.response.multipliers)) + self.extra_cost

    def draw_rates(self) -> Tensor:
        """Draw the groups' true rates of positive decisions, as (draws, sets of labels, groups)."""
        return self.posterior.rates(self.response.contrasts + self.posterior.errors(_FORECAST_DRAWS))

    def _chance_met(self, rates: Tensor) -> float:
        return float((self.aim.excess(rates) == 0).double().mean())

    def figures(self) -> dict[str, float]:
        """Return the figures of `forecast` that need no look ahead, and so are quick."""
        rates = self.draw_rates()
        gap, (low, high) = _median_and_interval(self.aim.gap(rates), CONFIDENCE)
        figures = {"likely_gap": gap, "gap_low": low, "gap_high": high, "chance_met": self._chance_met(rates)}
        if self.has_unseen_group:
            figures = dict.fromkeys(figures, math.nan)
        if self.selected:
            figures["selected_share"], _ = self.selected.median_and_interval(CONFIDENCE)
        return figures

    def forecast(self, confidence: float) -> Forecast:
        if self.has_unseen_group:
            raise InputError(
                "A forecast would leave out the task's rows of a group that training did not see. "
                "Measure the gap with evaluate. Or mend those cells, or fit again with that group."
            )
        rates = self.draw_rates()
        gap = _median_and_interval(self.aim.gap(rates), confidence)
        if self.aim.label_type.has_favourable and not self.aim.needs_labels:
            ratio = _median_and_interval(self.aim.impact_ratio(rates), confidence)
        else:
            ratio = _NO_FIGURE
        selected = self.selected.median_and_interval(confidence) if self.selected else _NO_FIGURE
        chance = self._chance_met(rates)
        needed = 0 if chance >= confidence else self._rows_needed(chance, confidence)
        return Forecast(*gap, chance, needed, *ratio, *selected, confidence, self.rows, list(self.cautions), self.aim)

    def outlook(self) -> str:
        """Return a table of what to expect at a new task with few, some and many rows."""
        label_type = self.aim.label_type
        name = "gap" if self.aim.min_ratio is None else "ratio"
        measure = self.aim.gap if self.aim.min_ratio is None else self.aim.bounded_ratio
        lines = [
            f"At a new task like the earlier ones, under {self.aim.criterion} and {self.aim.bound}"
            f"{label_type.gap_unit}:",
            f" rows  likely {name:5}    90% interval  chance within bound  {label_type.cost_heading:>13}",
        ]
        for rows in _OUTLOOK_ROWS:
            rates, cost = self._look_ahead(rows)
            likely, (low, high) = _median_and_interval(measure(rates), CONFIDENCE)
            chance = _percent(self._chance_met(rates))
            lines.append(f"{rows:5,}  {likely:12.3f}  {low:.3f} to {high:.3f}  {chance:>19}  {cost:z13.3f}")
        return "\n".join(lines)

    # Looking ahead to more rows

    @cached_property
    def _follows_response(self) -> bool:
        """False where the real decisions left much more of the gap than their slopes promise, as tied scores do."""
        response = self.response
        candidates = torch.cat([response.multipliers[None], response.path(closed_shares=_CLOSED_SHARES)])
        rates = self.posterior.rates(response.contrasts_at(candidates)[:, None] + self.posterior.errors())
        losses = self.aim.loss(rates).mean(1) + PRICE_OF_ACCURACY * response.cost_at(candidates)
        return bool(losses[0] - losses.min() < _MODEL_TOLERANCE)

    def _look_ahead(self, rows: int) -> tuple[Tensor, float]:
        """Draw the true rates after adapting on more unlabelled rows, and return them with the mean accuracy lost."""
        more_rows = rows * self.row_weights
        revealed = self.posterior.errors(_FUTURES) - self.posterior.errors(_FUTURES, more_rows)
        if self._follows_response:
            candidates = self.response.path(revealed, _CLOSED_SHARES)
        else:
            candidates = self.response.multipliers.expand(1, _FUTURES, -1)
        expected = self.posterior.rates(self.response.contrasts_at(candidates) + revealed)
        costs = self.response.cost_at(candidates)
        errors = self.posterior.rate_errors(more_rows)
        # One draw at a time keeps the memory small among many groups.
        violations = sum(self.aim.loss(expected + error) for error in errors[:_FUTURES]) / _FUTURES
        best = (violations + PRICE_OF_ACCURACY * costs).argmin(0)
        futures = torch.arange(_FUTURES)
        rates = expected[best, futures][:, None] + errors
        return rates.flatten(0, 1), float(costs[best, futures].mean()) + self.extra_cost

    def _rows_needed(self, chance_now: float, chance_wanted: float) -> int | None:
        """Return the further rows that raise the chance of meeting the bound so far, rounded up to two digits."""

        def risk(rows: int) -> float:
            rates, _ = self._look_ahead(rows)
            return 1 - self._chance_met(rates)

        # Where the local model promises more without a new row than the real decisions deliver, it is discounted.
        discount = min(risk(0) / (1 - chance_now), 1)
        accepted = (1 - chance_wanted) * discount
        # Each risk is a noisy estimate, so the search goes upward and stops at the first that is low enough.
        enough = next((rows for rows in _ROWS_TO_TRY if risk(rows) < accepted), None)
        if enough is None:
            return None
        too_few = enough // 4
        while enough > 1.05 * too_few + 1:
            middle = (too_few + enough) // 2
            if risk(middle) < accepted:
                enough = middle
            else:
                too_few = middle
        unit = 10 ** max(len(str(enough)) - 2, 0)
        return math.ceil(enough / unit) * unit

    # Files

    def to_plain(self) -> dict[str, Any]:
        """Return the forecaster in JSON's types."""
        return {
            "aim": self.aim.to_plain(),
            "belief": {key: part.tolist() for key, part in zip(_POSTERIOR_KEYS, self.posterior, strict=True)},
            "response": {key: part.tolist() for key, part in self.response._asdict().items()},
            "worth": self.row_weights.tolist(),
            "rows": self.rows,
            "cautions": self.cautions,
            "extra_cost": self.extra_cost,
            "learned": self.learned,
            "selected": self.selected and list(self.selected),
            "has_unseen_group": self.has_unseen_group,
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any], label_type: LabelType) -> "Forecaster":
        """Build the forecaster that `to_plain` described."""
        return cls(
            Aim(**plain["aim"], label_type=label_type),
            Posterior(*(torch.tensor(plain["belief"][key], dtype=torch.float64) for key in _POSTERIOR_KEYS)),
            Response(*(torch.tensor(plain["response"][key], dtype=torch.float64) for key in Response._fields)),
            torch.tensor(plain["worth"], dtype=torch.float64),
            plain["rows"],
            plain["cautions"],
            plain["extra_cost"],
            plain["learned"],
            SelectedShare(*plain["selected"]) if plain["selected"] else None,
            plain["has_unseen_group"],
        )
