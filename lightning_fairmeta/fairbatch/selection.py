"""Choosing the rows whose labels are likely clean (Roh, Lee, Whang and Suh, NeurIPS 2021)."""

import math

import numpy as np

_LEAST_KEPT = 0.1


def select_clean(losses: np.ndarray, cells: np.ndarray, shares: np.ndarray, clean_share: float) -> np.ndarray:
    """Say which rows to train on.

    Rows join the selection S in order of rising loss, for as long as |S| and every cell's
    ``|S| + |S_yz| - λ_yz |S_y|`` stay within ``clean_share`` of all rows, where λ_yz is the cell's share of its label.
    A hard cell could be left out altogether, so each keeps at least its easiest tenth.
    """
    order, groups = losses.argsort(kind="stable"), shares.shape[1]
    ranked, load = cells[order], np.zeros(len(cells))
    kept = np.zeros(len(cells), dtype=bool)
    for label, own in enumerate(shares):
        of_label = (ranked // groups == label).cumsum()
        for group, share in enumerate(own):
            inside = ranked == label * groups + group
            load = np.maximum(load, inside.cumsum() - share / max(own.sum(), 1e-300) * of_label)
            kept[order[inside][: math.ceil(_LEAST_KEPT * inside.sum())]] = True
    over = np.arange(1, len(cells) + 1) + load > clean_share * len(cells) + 1e-9
    kept[order[: over.argmax() if over.any() else None]] = True
    return kept
