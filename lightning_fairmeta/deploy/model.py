"""The model of one task."""

import copy
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_fairmeta.auditing.evidence import Evidence, weigh_evidence
from lightning_fairmeta.auditing.independence import are_copies, fingerprint, overlaps
from lightning_fairmeta.auditing.task_identity import AdaptedTask
from lightning_fairmeta.deploy.blueprint import Blueprint
from lightning_fairmeta.deploy.files import read_model, write_model
from lightning_fairmeta.deploy.rows import EncodedRows, encode_rows, read_with_rest
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, quoted, warn
from lightning_fairmeta.functional.decisions import COMPARED_LABELS, Criterion
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, Rows, append_groups, count_constraints
from lightning_fairmeta.functional.measures import cell_counts
from lightning_fairmeta.functional.networks import as_logits, as_scores
from lightning_fairmeta.tables.checks import warn_left_out
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike
from lightning_fairmeta.tables.schema import Schema

_USED_ROWS = "fairmeta.used_rows"


class AdaptedModel:
    """One task's classifier, from ``adapt`` or `load`. All that it gives includes the fairness correction.

    Rows are a DataFrame or a path. They need neither the label nor the task, nor the protected column unless the
    method was group-aware. For data that is no table they are a tensor of (rows, ...), or `Rows`.
    ``dialect`` takes the options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.
    """

    def __init__(
        self, network: nn.Module, blueprint: Blueprint, schema: Schema, used_rows: Tensor, own_task: AdaptedTask
    ) -> None:
        self._network, self._blueprint, self._schema, self._used_rows = network.eval(), blueprint, schema, used_rows
        self._own_task = own_task

    def __repr__(self) -> str:
        return f"<AdaptedModel: {self._blueprint.method} adapted on {len(self._used_rows):,} rows>"

    def predict(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> pd.Series:
        """Give each row's decision as the table's own label, or as 0 and 1 where several values made up a class."""
        return self._labelled(self.predict_proba(rows, **dialect))

    def _labelled(self, scores: pd.Series) -> pd.Series:
        values = pd.Series(self._schema.labels.values if self._schema.labels else [0, 1], name="prediction")
        return values.take((scores > 0.5).to_numpy(dtype=int)).set_axis(scores.index)

    def predict_proba(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> pd.Series:
        """Give each row's score from 0 to 1. The decision is positive exactly where it is above .5."""
        people = encode_rows(self._schema, rows, Dialect(**dialect), labels=False, groups=self._blueprint.group_aware)
        return pd.Series(as_scores(self._logits(people)).numpy(), index=people.index, name="score")

    def encode(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> Tensor:
        """Give rows as the input of the module from `export`."""
        return self._inputs(
            encode_rows(self._schema, rows, Dialect(**dialect), labels=False, groups=self._blueprint.group_aware)
        )

    def export(self) -> nn.Module:
        """Give a copy of the whole classifier as a plain module, from `encode`'s tensor to logits."""
        return copy.deepcopy(self._network)

    def _inputs(self, people: EncodedRows) -> Tensor:
        features, count = people.features, self._schema.num_groups
        if features.is_floating_point() or self._blueprint.hidden is not None:
            features = features.to(next(self._network.parameters()).dtype)
        if not self._blueprint.group_aware:
            return features
        features = append_groups(features, people.groups, count)
        if (unknown := (people.groups < 0) | (people.groups >= count)).any():
            features[unknown, -count_constraints(count) :] = 1 / count
            names = people.group_names[count:] + [""] * bool((people.groups < 0).any())
            warn(
                f"{int(unknown.sum()):,} rows have a missing group or one that training did not see: {quoted(names)}. "
                "They are scored as midway between the known groups."
            )
        return features

    def _logits(self, people: EncodedRows) -> Tensor:
        inputs = self._inputs(people)
        if not len(inputs):
            return torch.zeros(0)
        with torch.no_grad():
            parts = inputs.split(max(1, VALUES_AT_ONCE // inputs[0].numel()))
            logits = torch.cat([as_logits(self._network(part), len(part)) for part in parts])
        if (broken := logits.isnan()).any():
            raise InputError(
                f"The rows at index {quoted(people.index[broken.numpy()])} hold values too large to score."
            )
        return logits

    def evaluate(
        self,
        rows: TableLike | Rows,
        max_gap: float = 0.1,
        confidence: float = 0.95,
        criterion: Criterion | None = None,
        **dialect: Any,
    ) -> Evidence:
        """Judge whether the gap is within ``max_gap``, on labelled rows that the model did not adapt on.

        The result has ``groups``, ``accuracy``, ``gap``, ``interval`` and ``verdict``; print it for a summary.

        Args:
            criterion: Which gap to judge. By default the one that the model was made to close.
        """
        judged = criterion or self._blueprint.criterion
        check_choice("criterion", judged, COMPARED_LABELS)
        check_amounts(max_gap=max_gap, confidence=confidence)
        if max_gap >= 1 or not 0 < confidence < 1:
            raise InputError(
                f"max_gap={max_gap} and confidence={confidence} must be shares below 1, such as 0.1 and 0.95."
            )
        people, rest = read_with_rest(self._schema, rows, Dialect(**dialect), labels=True)
        self._own_task.check(rest)
        label = [self._schema.labels.column] if self._schema.labels else []
        for lacking, columns in ((people.targets.isnan(), label), (people.groups < 0, self._schema.sensitive)):
            if lacking.any():
                warn_left_out(people.index[lacking.numpy()], columns)
        people = people.select(~people.targets.isnan() & (people.groups >= 0))
        if not len(people.index):
            raise InputError("No row has both a label and a group, so there is nothing to evaluate.")
        if unseen := people.group_names[self._schema.num_groups :]:
            warn(f"Training did not see the groups {quoted(unseen)}. They count in the gap like any other.")
        in_sample = overlaps(self._used_rows, fingerprint(people.features, people.groups, people.index))
        repeated = are_copies(people.features, people.groups, people.targets)
        return weigh_evidence(
            self._counts(people), people.group_names, judged, max_gap, confidence, in_sample, repeated
        )

    def _counts(self, people: EncodedRows) -> np.ndarray:
        decisions, groups = self._logits(people) > 0, len(people.group_names)
        return cell_counts(decisions, people.targets, people.groups, torch.ones_like(decisions), groups).numpy()

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model as JSON and safetensors. An earlier model there stays whole until this one is."""
        description = {
            "blueprint": asdict(self._blueprint),
            "schema": self._schema.to_plain(),
            "task": asdict(self._own_task),
        }
        write_model(Path(folder), description, {**self._network.state_dict(), _USED_ROWS: self._used_rows})


def load(folder: str | PathLike[str], network: nn.Module | None = None) -> AdaptedModel:
    """Open a model that `AdaptedModel.save` wrote. No code is run from its files.

    Args:
        network: Needed where the method had a network of your own. Only its architecture is used.
    """
    description, tensors = read_model(Path(folder))
    blueprint, schema = Blueprint(**description["blueprint"]), Schema.from_plain(description["schema"])
    used_rows = tensors.pop(_USED_ROWS)
    with torch.random.fork_rng(devices=[]):
        classifier = blueprint.build(schema, network)
    try:
        classifier.to(next(t.dtype for t in tensors.values() if t.is_floating_point())).load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"The given network is not the one that was saved in {folder}. {error}") from error
    return AdaptedModel(classifier, blueprint, schema, used_rows, AdaptedTask(**description.get("task", {})))
