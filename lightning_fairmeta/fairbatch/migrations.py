"""Reading FairBatch's stored states of earlier formats."""

from typing import Any

import torch

from lightning_fairmeta.errors import InputError

FORMAT_VERSION = 3


def fairbatch_state_1_to_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Add what format 1 did not record: the run's path, and the adaptive rule's conflict between the labels."""
    state = dict(saved["state"])
    if saved["rule"] == "adaptive":
        state["conflict"] = torch.zeros(len(saved["groups"]), dtype=torch.float64)
        state["updates"] = torch.zeros((), dtype=torch.float64)
    return saved | {"format_version": 2, "state": state, "path": []}


def fairbatch_state_2_to_3(saved: dict[str, Any]) -> dict[str, Any]:
    """Add that the run held no rows out. Format 3 may have None for a small group's name, but needs none."""
    unknown = dict.fromkeys(("compared", "measured", "order", "steered"))
    none_held_out = {"holds_back": False, "held_batches": 0, "credit": 0.0, "distrust": [0.0, 0.0]}
    return saved | unknown | none_held_out | {"format_version": 3}


def current_state(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a stored state in today's format."""
    if saved.get("format_version") == 1:
        saved = fairbatch_state_1_to_2(saved)
    if saved.get("format_version") == 2:
        saved = fairbatch_state_2_to_3(saved)
    if saved.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"FairBatch's saved state has format version {saved.get('format_version')!r}, but this release reads "
            f"up to {FORMAT_VERSION}. Upgrade lightning-fairmeta."
        )
    return saved
