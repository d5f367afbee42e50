"""What to expect of a task's gap before any held-out row exists."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_fairmeta.correction.aim import PRICE_OF_ACCURACY, Aim
from lightning_fairmeta.correction.belief import DRAWS, Belief
from lightning_fairmeta.correction.solver import Response
from lightning_fairmeta.labels import BINARY, LabelType

CONFIDENCE, OUTLOOK_ROWS = 0.9, (20, 200, 2000)
_ROWS_TO_TRY = [4**power for power in range(2, 11)]
_FORECAST_DRAWS, _FUTURES, _DRAWS_TO_CHOOSE = 4096, 64, 64
_CLOSED = torch.linspace(0.03, 0.999, 33, dtype=torch.float64)
_UNKEPT_PROMISE = 0.01
ASSUMPTION = "This assumes a task like the earlier ones. Only evaluate, on held-out rows, can confirm it."


@dataclass(frozen=True, repr=False)
class Forecast:
    """A task's true gap, as the rows so far predict it. Printing it gives it in words.

    Attributes:
        gap: The likely gap under the model's criterion, which is the median of the forecast.
        interval: The true gap lies in it with the chance ``confidence``.
        chance_met: That the gap is within ``max_gap`` or, where ``min_ratio`` was given, the ratio is at least that.
        unlabelled_needed: How many more unlabelled rows are expected to raise that chance to ``confidence``. It is 0
            where it is that high already, and None where no number would do.
        impact_ratio: The likely impact ratio. It and its interval are NaN except for parity and a binary label.
        rows: The number of rows that the model adapted on.
        cautions: Where those rows contradict the forecast's assumption, or a small gap would say little.
    """

    gap: float
    interval: tuple[float, float]
    chance_met: float
    unlabelled_needed: int | None
    impact_ratio: float
    impact_ratio_interval: tuple[float, float]
    confidence: float
    rows: int
    cautions: list[str]
    aim: Aim

    def __repr__(self) -> str:
        level, (low, high) = f"{self.confidence * 100:g}%", self.impact_ratio_interval
        lines = [
            f"From {self.rows:,} rows, the likely {self.aim.criterion.replace('_', ' ')} gap is {self.gap:.3f}"
            f"{self.aim.label_type.gap_unit} "
            f"({level} interval {self.interval[0]:.3f} to {self.interval[1]:.3f})."
        ]
        if not math.isnan(self.impact_ratio):
            of = " of negative decisions" * self.aim.adverse
            lines.append(f"The likely impact ratio{of} is {self.impact_ratio:.2f} ({low:.2f} to {high:.2f}).")
        lines.append(f"The chance that {self.aim} is {_percent(self.chance_met)}.")
        if self.unlabelled_needed is None:
            lines[-1] += f" No number of unlabelled rows would raise it to {level}."
        elif self.unlabelled_needed:
            lines[-1] += f" It would take about {self.unlabelled_needed:,} more unlabelled rows to reach {level}."
        return "\n".join([*lines, *(f"Caution: {caution}" for caution in self.cautions), ASSUMPTION])


def _percent(chance: float) -> str:
    return "over 99%" if chance > 0.99 else "under 1%" if chance < 0.01 else f"{int(100 * chance)}%"


def _limits(values: Tensor, confidence: float) -> tuple[float, tuple[float, float]]:
    tail = (1 - confidence) / 2
    median, low, high = values.flatten().quantile(values.new_tensor([0.5, tail, 1 - tail])).tolist()
    return median, (low, high)


@dataclass(frozen=True)
class Forecaster:
    """What a model keeps for its forecast. It holds no row.

    Attributes:
        worth: (sets, groups), how much one more unlabelled row adds to the belief's ``rows``.
        extra_cost: By how much more accuracy the earlier tasks' labels showed to be lost than their scores implied.
        learned: False for a converted checkpoint, whose belief is too rough for a forecast.
    """

    aim: Aim
    belief: Belief
    response: Response
    worth: Tensor
    rows: int
    cautions: list[str]
    extra_cost: float
    learned: bool

    @cached_property
    def cost(self) -> float:
        """The accuracy that the multipliers are expected to lose."""
        return float(self.response.cost_at(self.response.multipliers)) + self.extra_cost

    @cached_property
    def _follows_response(self) -> bool:
        """False where the real decisions left much more of the gap than their slopes promise, as tied scores do."""
        response, errors = self.response, self.belief.errors()
        candidates = torch.cat([response.multipliers[None], response.path(closed=_CLOSED)])
        losses = self.aim.loss(self.belief.rates(response.contrasts_at(candidates)[:, None] + errors)).mean(1)
        losses += PRICE_OF_ACCURACY * response.cost_at(candidates)
        return bool(losses[0] - losses.min() < _UNKEPT_PROMISE)

    def _with_more(self, rows: int) -> tuple[Tensor, float]:
        """Draw the true rates after adapting on more unlabelled rows, and give the mean cost in accuracy."""
        belief, response, errors = self.belief, self.response, self.belief.errors(DRAWS, rows * self.worth)
        revealed = belief.errors(_FUTURES) - belief.errors(_FUTURES, rows * self.worth)
        candidates = (
            response.path(revealed, _CLOSED) if self._follows_response else response.multipliers.expand(1, _FUTURES, -1)
        )
        expected, costs = (
            belief.rates(response.contrasts_at(candidates) + revealed),
            response.cost_at(candidates),
        )
        errors = belief.rates(errors) - belief.levels[:, None]
        # One draw at a time keeps this small among many groups.
        losses = sum(self.aim.loss(expected + error) for error in errors[:_DRAWS_TO_CHOOSE]) / _DRAWS_TO_CHOOSE
        best = (losses + PRICE_OF_ACCURACY * costs).argmin(0), torch.arange(_FUTURES)
        return (expected[best][:, None] + errors).flatten(0, 1), float(costs[best].mean()) + self.extra_cost

    def _chance_met(self, rates: Tensor) -> float:
        return float((self.aim.excess(rates) == 0).double().mean())

    def _rows_for(self, chance: float, now: float) -> int | None:
        """Find the rows that raise the chance from ``now``, to two digits."""
        # Where the linear response promises more without a new row than the real decisions deliver, it is discounted.
        discount = min((1 - self._chance_met(self._with_more(0)[0])) / (1 - now), 1)

        def suffice(rows: int) -> bool:
            return 1 - self._chance_met(self._with_more(rows)[0]) < (1 - chance) * discount

        # Each chance is a noisy estimate, so the search goes upward and stops at the first that suffices.
        enough = next(filter(suffice, _ROWS_TO_TRY), None)
        if enough is None:
            return None
        few = enough // 4
        while enough > 1.05 * few + 1:
            middle = (few + enough) // 2
            few, enough = (few, middle) if suffice(middle) else (middle, enough)
        return enough + -enough % 10 ** max(len(str(enough)) - 2, 0)

    def draw_rates(self) -> Tensor:
        """Draw the groups' true rates of positive decisions, as (draws, sets of labels, groups)."""
        return self.belief.rates(self.response.contrasts + self.belief.errors(_FORECAST_DRAWS))

    def figures(self) -> dict[str, float]:
        """Give those of `forecast` that are quick to find."""
        gap, (low, high) = _limits(self.aim.gap(rates := self.draw_rates()), CONFIDENCE)
        return {"likely_gap": gap, "gap_low": low, "gap_high": high, "chance_met": self._chance_met(rates)}

    def forecast(self, confidence: float) -> Forecast:
        rates = self.draw_rates()
        gap, ratio = _limits(self.aim.gap(rates), confidence), (math.nan, (math.nan, math.nan))
        if self.aim.label_type.has_favourable and not self.aim.needs_labels:
            ratio = _limits(self.aim.impact_ratio(rates), confidence)
        needed = 0 if (chance := self._chance_met(rates)) >= confidence else self._rows_for(confidence, chance)
        return Forecast(*gap, chance, needed, *ratio, confidence, self.rows, list(self.cautions), self.aim)

    def outlook(self) -> str:
        """Say what to expect at a new task with each of `OUTLOOK_ROWS`."""
        by_ratio = self.aim.min_ratio is not None
        name, measure = ("ratio", self.aim.impact_ratio) if by_ratio else ("gap", self.aim.gap)
        lines = [
            f"At a new task like the earlier ones, under {self.aim.criterion} and {self.aim.bound}"
            f"{self.aim.label_type.gap_unit}:",
            f" rows  likely {name:5}    90% interval  chance within bound  {self.aim.label_type.cost_heading:>13}",
        ]
        for rows in OUTLOOK_ROWS:
            rates, cost = self._with_more(rows)
            likely, (low, high) = _limits(measure(rates), CONFIDENCE)
            chance = _percent(self._chance_met(rates))
            lines.append(f"{rows:5,}  {likely:12.3f}  {low:.3f} to {high:.3f}  {chance:>19}  {cost:z13.3f}")
        return "\n".join(lines)

    def to_plain(self) -> dict[str, Any]:
        """Give it in JSON's types."""
        tensors = {"belief": self.belief._asdict(), "response": self.response._asdict()}
        plain = {name: {key: part.tolist() for key, part in parts.items()} for name, parts in tensors.items()}
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return own | plain | {"aim": self.aim.to_plain(), "worth": self.worth.tolist()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any], label_type: LabelType = BINARY) -> "Forecaster":
        belief, response = (
            {key: torch.tensor(part, dtype=torch.float64) for key, part in plain[name].items()}
            for name in ("belief", "response")
        )
        parts = (
            Aim(**plain["aim"], label_type=label_type),
            Belief(**belief),
            Response(**response),
            torch.tensor(plain["worth"], dtype=torch.float64),
        )
        return cls(*parts, *(plain[name] for name in ("rows", "cautions", "extra_cost", "learned")))
