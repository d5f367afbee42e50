"""What the user is told when a run ends."""

from collections.abc import Iterator

import numpy as np

from lightning_fairmeta.fairbatch import measuring
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.measuring import GAP_OF, RIGHT
from lightning_fairmeta.fairbatch.settings import Settings

SHORT_RUN = 500
"""With fewer steps, the rule has had only a few updates."""
ONLY_IN_TRAINING = (
    "It looks closed on the training rows, so the model may be memorising them, or the validation rows may differ. "
    "Regularise the model, stop earlier, or add rows of the smaller groups."
)
_SMALL_GROUP, _MEMORISED = 100, 0.98


def open_gap(settings: Settings, sums: np.ndarray, layout: CellLayout, rows: str, remedies: list[str]) -> Iterator[str]:
    """Say so where the criterion's gap on some ``rows`` is above its bound by more than its standard error."""
    name = GAP_OF[settings.criterion]
    gap, noise = measuring.gaps(sums, layout)[name], measuring.gap_noise(settings.criterion, sums, layout)
    if gap - noise > settings.bound:
        yield (
            f"The {name.replace('_', ' ')} is still open: {gap:.3f} ± {noise:.3f} on {rows} rows, against "
            f"max_gap={settings.bound:g}. {' '.join(remedies)}"
        )


def remedies(settings: Settings, layout: CellLayout, steps: int, at_bound: bool) -> list[str]:
    """Give what to change, by what held this run back."""
    sizes = layout.sizes.sum(0) if settings.criterion in ("demographic_parity", "loss_parity") else layout.sizes
    small = (sizes < _SMALL_GROUP) & (layout.sizes > 0)
    found = {
        "The published rule needs hundreds of epochs, so try the default one.": settings.published,
        f"{steps:,} steps are few: train for longer, in smaller batches, or at a higher rate.": steps < SHORT_RUN,
        f"Merge small groups or add rows, for {layout.where(small)}.": small.any(),
        "The shares can move no further, so give the model features that tell the groups apart.": at_bound,
    }
    return [remedy for remedy, applies in found.items() if applies] or [
        "Train for longer, and keep the checkpoint with the best fairbatch/val/fair_accuracy."
    ]


def memorised(sums: np.ndarray, layout: CellLayout) -> Iterator[str]:
    """Say so where the training rows can show no gap."""
    if (accuracy := measuring.overall_mean(sums, RIGHT, layout)) > _MEMORISED:
        yield (
            f"The model is right on {accuracy:.1%} of its training rows, so FairBatch's gaps there say little about "
            "new rows. Give it val_groups=, and a validation loader."
        )
