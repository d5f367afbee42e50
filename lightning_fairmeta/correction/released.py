"""Converts the correction in a checkpoint of format version 1, which solved for each task's gap in another way."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_fairmeta.correction.binary import BinaryCorrection
from lightning_fairmeta.correction.variation import SPREADS

MARK = "prior_rows"
"""Only version 1 has this tensor."""


def convert(stored: Mapping[str, Tensor], correction: BinaryCorrection) -> None:
    """Fill a new correction. It keeps the stored rule with its linear group model, and the spreads of that version.

    What was not stored keeps its default, such as a rate of positive decisions of one half, at which a contrast is
    twice a difference of rates.
    """
    rule = correction.rule
    gaps = correction.gaps
    groups = correction.num_groups
    rule.load_state_dict({key.removeprefix("rule."): part for key, part in stored.items() if key.startswith("rule.")})

    def of_each_group(columns: Tensor, total: float) -> Tensor:
        return torch.cat([total - columns, columns], dim=1) if groups == 2 else columns

    correction.mixes.usual = of_each_group(rule.shares, 1).clamp(min=1e-6).log().softmax(1)
    gaps.limit_multipliers(correction.mixes.usual, rule.compared.mean(0))
    # Its spreads were those of one group's rate less the others'. Two groups each get half of that variance.
    spreads = stored["spreads"].to(rule.shares).view_as(rule.shares)
    halved = 0.5 if groups == 2 else 1
    gaps.spread.set_typical(2 * halved**0.5 * spreads.mean(1))
    correction.label_shift.set_typical((stored["offset_variance"].to(spreads) / 2).sqrt().clamp(min=1e-3))
    # Wherever a multiplier was needed, it held the mean gap one spread inside the limit.
    limit = correction.aim.max_gap * (1 if groups == 2 else 0.5)
    left = rule.multipliers.view_as(spreads).sign() * (limit - spreads).clamp(min=0)
    gaps.multipliers = rule.multipliers.clone()
    gaps.contrasts = of_each_group(2 * halved * left, 0)
    if correction.aim.needs_labels:
        logit, surprise, bias = stored["label_model"].to(spreads).split([1, rule.columns, 1])
        correction.stand_in_shift.set_typical(SPREADS[0].expand(groups))
        correction.label_model[-1] = torch.cat([logit, surprise, -surprise, bias])
