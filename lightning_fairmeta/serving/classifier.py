"""A network together with what it takes to feed it a table's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, append_groups
from lightning_fairmeta.functional.networks import build_mlp, copied
from lightning_fairmeta.labels.base import Terms
from lightning_fairmeta.serving.rows import EncodedRows

# Narrow rows still widen inside a network or its trees.
_MOST_ROWS_AT_ONCE = 2**14
Routes = Sequence[tuple[np.ndarray, nn.Module]]
"""The places of some rows, each with the network that scores them."""


@dataclass(frozen=True)
class Architecture:
    """The plain description from which a network is built, for training or from a saved model.

    Attributes:
        hidden: The widths of the MLP; None for a user's own network.
        criterion: The gap that the model was made to close, and on which it is judged by default.
        corrected: Whether an adapted network stands inside a `FairRule`.
        adverse: Whether the positive label is the bad outcome.
    """

    method: str
    hidden: list[int] | None
    group_aware: bool
    criterion: str = "demographic_parity"
    corrected: bool = False
    adverse: bool = False

    @property
    def users_network(self) -> bool:
        return self.hidden is None

    def require_correction(self, what: str, advice: str = "") -> None:
        if not self.corrected:
            raise InputError(
                f"{what} needs a correction, which {self.method} has not. Use DecisionPDFM or TaskCorrection{advice}."
            )

    def count_inputs(self, schema: Schema) -> int:
        return prod(schema.feature_shape or []) + self.group_aware * schema.num_constraints

    def inputs(self, features: Tensor, groups: Tensor, num_groups: int, network: nn.Module) -> Tensor:
        """Give features as the network takes them. A user's own network may want integers, such as tokens."""
        dtype = next(network.parameters()).dtype
        if features.dtype != dtype and (features.is_floating_point() or not self.users_network):
            features = features.to(dtype)
        return append_groups(features, groups, num_groups) if self.group_aware else features

    def build_network(self, schema: Schema, initialise: bool = True) -> nn.Module:
        """Build the default network."""
        if self.hidden is None:
            raise InputError("This model has a network of your own. Hand it back with network=; no code is stored.")
        if schema.feature_shape is None or len(schema.feature_shape) != 1:
            raise InputError(
                f"The default network takes flat rows, but a row has shape {tuple(schema.feature_shape or ())}. "
                "Give a network of your own with network=."
            )
        return build_mlp(self.count_inputs(schema), self.hidden, schema.label_type.num_outputs, initialise)

    def build_adapted(self, schema: Schema, network: nn.Module | None) -> nn.Module:
        """Build what ``adapt`` gave, without its weights, around a copy of the user's network if it had one."""
        network = self.build_network(schema, initialise=False) if network is None else copied(network).cpu()
        if self.corrected:
            inputs = self.count_inputs(schema)
            return FairRule(network, inputs, schema.num_groups, schema.label_type, self.criterion, self.group_aware)
        return network


@dataclass(frozen=True)
class Classifier:
    """An adapted network on the CPU, in evaluation mode, with its correction inside."""

    network: nn.Module
    architecture: Architecture
    schema: Schema

    def inputs(self, rows: EncodedRows) -> Tensor:
        count = self.schema.num_groups
        inputs = self.architecture.inputs(rows.features, rows.groups, count, self.network)
        if self.architecture.group_aware and (unknown := (rows.groups < 0) | (rows.groups >= count)).any():
            inputs[unknown, -self.schema.num_constraints :] = 1 / count
            names = rows.group_names[count:] + [""] * bool((rows.groups < 0).any())
            warn(
                f"{int(unknown.sum()):,} rows have a missing group or one that training did not see: {quoted(names)}. "
                "They are scored as midway between the known groups."
            )
        return inputs

    def _outputs(self, rows: EncodedRows, routes: Routes, run: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """Run each row through the network that its route names, or else through this one's."""
        inputs, others = self.inputs(rows), np.ones(len(rows.index), dtype=bool)
        step = min(max(1, VALUES_AT_ONCE // max(1, inputs[:1].numel())), _MOST_ROWS_AT_ONCE)

        def in_parts(network: nn.Module, own: Tensor) -> Tensor:
            return torch.cat([run(network, part) for part in own.split(step)])

        with torch.no_grad():
            if not routes:
                outputs = in_parts(self.network, inputs)
            else:
                others[np.concatenate([places for places, _ in routes])] = False
                routes = [*routes, *[(np.flatnonzero(others), self.network)] * bool(others.any())]
                outputs = torch.cat([in_parts(network, inputs[places]) for places, network in routes])
                outputs = outputs[np.concatenate([places for places, _ in routes]).argsort()]
        if (broken := outputs.isnan().reshape(len(inputs), -1).any(1)).any():
            raise InputError(f"The rows at index {quoted(rows.index[broken.numpy()])} hold values too large to score.")
        return outputs

    def logits(self, rows: EncodedRows, routes: Routes = ()) -> Tensor:
        if not len(rows.index):
            return torch.zeros(0, *self.schema.label_type.shape)
        return self._outputs(
            rows, routes, lambda network, part: self.schema.label_type.read_output(network(part), len(part))
        )

    def predict(self, rows: EncodedRows, routes: Routes = ()) -> pd.DataFrame:
        """Give each row's ``prediction``, as the table spells it, and its scores."""
        return pd.DataFrame(self.schema.label_type.table(self.logits(rows, routes)), rows.index)

    def probabilities(self, rows: EncodedRows, routes: Routes = ()) -> Any:
        return self.schema.label_type.probabilities(self.logits(rows, routes), rows.index)

    def explain(self, rows: EncodedRows, routes: Routes = ()) -> pd.DataFrame:
        """Give `predict`, after the terms of a `FairRule` that lead to it."""
        none = torch.zeros(0, 4, *self.schema.label_type.shape)
        terms = self._outputs(rows, routes, FairRule.explain) if len(rows.index) else none
        return pd.DataFrame(
            self.schema.label_type.explain(Terms(*terms.double().transpose(0, 1).contiguous())), rows.index
        )

    def decide(self, rows: EncodedRows, routes: Routes = ()) -> Tensor:
        return self.schema.label_type.decide(self.logits(rows, routes))
