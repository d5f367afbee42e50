"""What kind of scorer a model has, and whether a correction stands around it."""

from dataclasses import dataclass
from math import prod

from torch import Tensor, nn

from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.scores import ScoreColumns
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import append_groups
from lightning_fairmeta.functional.networks import build_mlp, copied


@dataclass(frozen=True)
class Architecture:
    """The plain description from which a scorer is built, for training or from a saved model.

    Attributes:
        hidden: The widths of the MLP; None for a user's own network.
        criterion: The gap that the model was made to close, and on which it is judged by default.
        corrected: Whether an adapted network stands inside a `FairRule`.
        adverse: Whether the positive label is the bad outcome.
        reads_scores: Whether the scorer is no network, but the columns of the user's own scores.
        hidden_layer: The width of the layer of a user's network that the correction reads in place of tokens or pixels.
    """

    method: str
    hidden: list[int] | None
    group_aware: bool
    criterion: str = "demographic_parity"
    corrected: bool = False
    adverse: bool = False
    reads_scores: bool = False
    hidden_layer: int | None = None

    @property
    def users_network(self) -> bool:
        return self.hidden is None

    def require_correction(self, what: str, advice: str = "") -> None:
        if not self.corrected:
            raise InputError(
                f"{what} needs a correction, which {self.method} has not. Use DecisionPDFM or TaskCorrection{advice}."
            )

    def count_inputs(self, schema: Schema) -> int:
        group_columns = schema.num_constraints if self.group_aware else 0
        return prod(schema.feature_shape or []) + group_columns

    def count_rule_inputs(self, schema: Schema) -> int:
        """Return the width of what the correction reads."""
        return self.hidden_layer or self.count_inputs(schema)

    def inputs(self, features: Tensor, groups: Tensor, num_groups: int, network: nn.Module) -> Tensor:
        """Return features as the network takes them. A user's own network may want integers, such as tokens."""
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
        label_type = schema.label_type
        scorer: nn.Module
        if self.reads_scores:
            scorer = ScoreColumns(prod(schema.feature_shape or []), label_type.num_outputs)
        else:
            scorer = self.build_network(schema, initialise=False) if network is None else copied(network).cpu()
        if not self.corrected:
            return scorer
        inputs = self.count_rule_inputs(schema)
        rule = FairRule(scorer, inputs, schema.num_groups, label_type, self.criterion, self.group_aware)
        rule.reads_hidden_layer = self.hidden_layer is not None
        return rule
