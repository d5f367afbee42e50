"""A network together with what it takes to feed it a table's rows."""

import copy
from dataclasses import dataclass
from math import prod

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.deploy.rows import EncodedRows, encode_rows
from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, Rows, append_groups
from lightning_fairmeta.functional.networks import build_mlp
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.reading import TableLike
from lightning_fairmeta.tables.schema import Schema

# Narrow rows still widen inside a network or its trees.
_MOST_ROWS_AT_ONCE = 2**14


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
        network = self.build_network(schema, initialise=False) if network is None else copy.deepcopy(network).cpu()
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

    def read(self, rows: TableLike | Table | Rows | Tensor, dialect: Dialect) -> EncodedRows:
        """Encode rows to be scored."""
        return encode_rows(self.schema, rows, dialect, labels=False, groups=self.architecture.group_aware)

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

    def logits(self, rows: EncodedRows) -> Tensor:
        inputs = self.inputs(rows)
        if not len(inputs):
            return torch.zeros(0)
        with torch.no_grad():
            parts = inputs.split(min(max(1, VALUES_AT_ONCE // inputs[0].numel()), _MOST_ROWS_AT_ONCE))
            logits = torch.cat([self.schema.label_type.read_output(self.network(part), len(part)) for part in parts])
        if (broken := logits.isnan()).any():
            raise InputError(f"The rows at index {quoted(rows.index[broken.numpy()])} hold values too large to score.")
        return logits

    def predict(self, rows: EncodedRows) -> pd.DataFrame:
        """Give each row's ``prediction``, as the table spells it, and its ``score``."""
        logits, label_type = self.logits(rows), self.schema.label_type
        names = pd.Series(self.schema.labels.values if self.schema.labels else range(label_type.num_classes))
        predictions = names.take(label_type.decide(logits).long().numpy()).set_axis(rows.index)
        return predictions.to_frame("prediction").assign(score=label_type.scores(logits).numpy())

    def count_cells(self, rows: EncodedRows) -> np.ndarray:
        """Count labelled rows by (group, class, decision)."""
        label_type, (_, targets, groups, mask) = self.schema.label_type, rows.as_rows()
        decisions = label_type.decide(self.logits(rows))
        return label_type.count_cells(decisions, targets, groups, mask, len(rows.group_names)).numpy()
