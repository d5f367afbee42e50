"""The columns from which a row's group may be estimated, and how much the estimate rests on each."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.core.codebook import as_list, normalise
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.features.encoding import Encoder
from lightning_fairmeta.features.schema import Schema

Proxies = str | int | Sequence[str | int] | None


def read_proxies(proxies: Any) -> list[str] | None:
    """Return a user's ``proxies`` as a list of names, or None for all features."""
    if proxies is None:
        return None
    names = list(proxies) if pd.api.types.is_list_like(proxies) else as_list(proxies)
    if not names:
        raise InputError(
            "proxies=[] leaves no column from which to estimate the group, so no gap could be closed. Name some "
            "columns, or give group_aware=True and leave out proxies."
        )
    if not all(isinstance(name, str) or pd.api.types.is_integer(name) for name in names):
        raise InputError(f"proxies must be the names of columns, but is {proxies!r}.")
    return list(map(str, names))


def check_proxies(proxies: Sequence[str] | None, features: Iterable[Any]) -> None:
    """Refuse a proxy that is none of the features."""
    names = {normalise(name): name for name in features}
    unknown = [name for name in proxies or () if normalise(name) not in names]
    if unknown:
        close = get_close_matches(normalise(unknown[0]), names, n=1)
        hint = f" Did you mean {names[close[0]]!r}?" if close else ""
        raise InputError(
            f"proxies= names {quoted(unknown)}, which is no feature.{hint} Choose among {quoted(names.values(), 30)}."
        )


def proxy_inputs(schema: Schema, proxies: Sequence[str] | None) -> Tensor | None:
    """Mark the encoded inputs of some columns, with all their indicators and flags. None stands for all inputs."""
    if proxies is None:
        return None
    if schema.encoder is None:
        raise InputError("proxies= names a table's columns, and a data set has none. Leave it out.")
    check_proxies(proxies, (column.name for column in schema.encoder.columns))
    allowed = set(map(normalise, proxies))
    is_proxy = torch.tensor([key in allowed for key in schema.encoder.keys])
    return is_proxy[_column_of_each_input(schema.encoder)]


def _column_of_each_input(encoder: Encoder) -> Tensor:
    return torch.repeat_interleave(torch.tensor([column.width for column in encoder.columns]))


def proxy_shares(rule: FairRule, encoder: Encoder, features: Tensor, others: Tensor) -> pd.Series:
    """Return each column's share of the permutation importance for the estimated group, from the largest.

    A column's importance is how far the estimate moves, in mean squares, when the rows take that column from
    ``others``, which are other rows of the same tasks. A column that moves nothing is left out.
    """
    estimate = rule.group_logits(features).softmax(1)
    columns = _column_of_each_input(encoder)
    importances = {}
    for place, column in enumerate(encoder.columns):
        permuted = torch.where(columns == place, others, features)
        importances[column.name] = float((rule.group_logits(permuted).softmax(1) - estimate).square().mean())
    ranked = pd.Series(importances, dtype=float).sort_values(ascending=False, kind="stable")
    return ranked[ranked > 0] / ranked.sum()
