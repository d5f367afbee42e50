"""Choosing the rows whose labels are likely clean (Roh, Lee, Whang and Suh, NeurIPS 2021)."""

import math

import numpy as np

_LEAST_KEPT = 0.1


def select_clean(losses: np.ndarray, cells: np.ndarray, clean_share: float, shares: np.ndarray) -> np.ndarray:
    """Say which rows to train on.

    Rows join the selection S in order of rising loss, for as long as |S| stays within ``clean_share`` of all rows.
    So must every cell's ``|S| + |S_yz| - λ_yz |S_y|``, as published, where λ_yz is the cell's share of
    its label. A hard cell could be left out altogether, so each keeps at least its easiest tenth.
    """
    order = losses.argsort(kind="stable")
    ranked, surplus, kept = cells[order], np.zeros(len(cells)), np.zeros(len(cells), dtype=bool)
    for cell in np.unique(cells):
        inside = ranked == cell
        kept[order[inside][: math.ceil(_LEAST_KEPT * inside.sum())]] = True
        label, group = divmod(cell, shares.shape[1])
        of_label = (ranked // shares.shape[1] == label).cumsum()
        wanted = shares[label, group] / max(shares[label].sum(), 1e-300) * of_label
        surplus = np.maximum(surplus, inside.cumsum() - wanted)
    over = np.arange(1, len(cells) + 1) + surplus > clean_share * len(cells) + 1e-9
    kept[order[: over.argmax() if over.any() else None]] = True
    return kept
