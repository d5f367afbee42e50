"""The plain description from which an adapted model's network is rebuilt."""

import copy
from dataclasses import dataclass
from math import prod

from torch import nn

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.decisions import FairRule
from lightning_fairmeta.functional.episodes import count_constraints
from lightning_fairmeta.functional.networks import build_mlp
from lightning_fairmeta.tables.schema import Schema


@dataclass(frozen=True)
class Blueprint:
    """What a saved model says about its network.

    Attributes:
        hidden: The widths of the MLP; None for a user's own network.
        criterion: The gap that the model was made to close, and on which it is judged by default.
        corrected: Whether the network stands inside a `FairRule`.
    """

    method: str
    hidden: list[int] | None
    group_aware: bool
    criterion: str = "demographic_parity"
    corrected: bool = False

    def build(self, schema: Schema, network: nn.Module | None) -> nn.Module:
        """Build the classifier without its weights, around a copy of the user's network if it had one."""
        inputs = prod(schema.feature_shape or []) + self.group_aware * count_constraints(schema.num_groups)
        if network is not None:
            network = copy.deepcopy(network).cpu()
        elif self.hidden is not None:
            network = build_mlp(inputs, self.hidden)
        else:
            raise InputError("This model has a network of your own. Hand it back with network=; no code is stored.")
        if self.corrected:
            return FairRule(network, inputs, schema.num_groups, self.criterion, self.group_aware)
        return network
