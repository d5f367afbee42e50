"""The model of one task."""

import copy
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor, nn

from lightning_fairmeta.auditing.evidence import Evidence, weigh_evidence
from lightning_fairmeta.auditing.independence import are_copies, fingerprint, overlaps
from lightning_fairmeta.auditing.task_identity import AdaptedTask, tasks_in
from lightning_fairmeta.correction.forecast import CONFIDENCE, Forecast, Forecaster
from lightning_fairmeta.deploy.classifier import Architecture, Classifier
from lightning_fairmeta.deploy.files import write_model
from lightning_fairmeta.deploy.rows import EncodedRows, encode_rows, warn_unscored
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_flags, quoted, warn
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.functional.label_types import Criterion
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

    Examples:
        >>> from pytorch_lightning import Trainer
        >>> from lightning_fairmeta import PDFM, EpisodicDataModule
        >>> data, model = EpisodicDataModule("adult-occupation", test_tasks=["Sales"]), PDFM()
        >>> Trainer(max_steps=2, barebones=True).fit(model, data)
        >>> rows = data.rows_of("Sales")
        >>> site = model.adapt(rows[:20])
        >>> site.predict(rows[20:25]).shape, site.evaluate(rows[20:520]).rows
        ((5,), 500)
    """

    def __init__(
        self, classifier: Classifier, used_rows: Tensor, task: AdaptedTask, forecaster: Forecaster | None = None
    ) -> None:
        self.classifier, self._used_rows, self.task, self.forecaster = classifier, used_rows, task, forecaster

    def __repr__(self) -> str:
        return f"<AdaptedModel: {self.classifier.architecture.method} adapted on {len(self._used_rows):,} rows>"

    def _read(self, rows: TableLike | Rows | Tensor, dialect: dict[str, Any]) -> EncodedRows:
        encoded = self.classifier.read(rows, Dialect(**dialect))
        warn_unscored(encoded.empty_rows)
        warn(*self.task.mismatch(tasks_in(encoded.unread, self.task.columns)))
        return encoded

    def predict(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> pd.Series:
        """Give each row's decision as the table's own label, or as 0 and 1 where several values made up a class."""
        return self.classifier.predict(self._read(rows, dialect))["prediction"]

    def predict_proba(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> pd.Series:
        """Give each row's score from 0 to 1. The decision is positive exactly where it is above .5."""
        return self.classifier.predict(self._read(rows, dialect))["score"]

    def encode(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> Tensor:
        """Give rows as the input of the module from `export`."""
        return self.classifier.inputs(self._read(rows, dialect))

    def export(self) -> nn.Module:
        """Give a copy of the whole classifier as a plain module, from `encode`'s tensor to logits."""
        return copy.deepcopy(self.classifier.network)

    def forecast(self, confidence: float = CONFIDENCE) -> Forecast:
        """Predict this task's true gap from the rows that the model adapted on, before any held-out row exists.

        The result has ``gap``, ``interval``, ``chance_met``, ``unlabelled_needed`` and ``cautions``; print it for a
        summary. It assumes a task like those of training, and warns where the rows contradict that.

        Args:
            confidence: Of the interval. It is also the chance that ``unlabelled_needed`` is to reach.
        """
        check_amounts(confidence=confidence)
        if not 0 < confidence < 1:
            raise InputError(f"confidence={confidence} must be a share below 1, such as 0.9.")
        if not (architecture := self.classifier.architecture).corrected:
            raise InputError(
                f"A forecast needs a correction, which {architecture.method} has not. Use DecisionPDFM or "
                "TaskCorrection, or evaluate this model on held-out rows."
            )
        if self.forecaster is None or not self.forecaster.learned:
            raise InputError(
                "This model was fitted by release 0.1.0, which did not store what a forecast needs. Refit it, or "
                "resume its checkpoint for a step, and adapt again."
            )
        warn(*self.forecaster.cautions)
        return self.forecaster.forecast(float(confidence))

    def evaluate(
        self,
        rows: TableLike | Rows,
        max_gap: float = 0.1,
        confidence: float = 0.95,
        criterion: Criterion | None = None,
        *,
        adverse: bool | None = None,
        **dialect: Any,
    ) -> Evidence:
        """Judge whether the gap is within ``max_gap``, on labelled rows that the model did not adapt on.

        The result has ``groups``, ``accuracy``, ``gap``, ``interval``, ``impact_ratio``, ``verdict`` and
        ``cautions``; print it for a summary. A model that was given a ``min_ratio`` is judged on that too.

        Args:
            criterion: Which gap to judge. By default the one that the model was made to close.
            adverse: The positive label is the bad outcome, so the impact ratio is of the other one. By default as the
                model was told.
        """
        schema, judged = self.classifier.schema, criterion or self.classifier.architecture.criterion
        check_choice("criterion", judged, schema.label_type.compared_classes)
        check_amounts(max_gap=max_gap, confidence=confidence)
        if max_gap >= 1 or not 0 < confidence < 1:
            raise InputError(
                f"max_gap={max_gap} and confidence={confidence} must be shares below 1, such as 0.1 and 0.95."
            )
        encoded = encode_rows(schema, rows, Dialect(**dialect), labels=True, groups=True)
        named = tasks_in(encoded.unread, self.task.columns)
        warn(*(cautions := self.task.mismatch(named)))
        cautions += self.task.seen_in_training(named)
        label = [schema.labels.column] if schema.labels else []
        for lacking, columns in ((encoded.targets.isnan(), label), (encoded.groups < 0, schema.sensitive)):
            if lacking.any():
                warn_left_out(encoded.index[lacking.numpy()], columns)
                cautions.append(f"{int(lacking.sum()):,} rows have no value in {quoted(columns)}, and are left out.")
        encoded = encoded.select(~encoded.targets.isnan() & (encoded.groups >= 0))
        if not len(encoded.index):
            raise InputError("No row has both a label and a group, so there is nothing to evaluate.")
        if unseen := encoded.group_names[schema.num_groups :]:
            warn(f"Training did not see the groups {quoted(unseen)}. They count in the gap like any other.")
        in_sample = overlaps(self._used_rows, fingerprint(encoded.features, encoded.groups, encoded.index))
        repeated = are_copies(encoded.features, encoded.groups, encoded.targets)
        counts = self.classifier.count_cells(encoded)
        doubts = {"in_sample": in_sample, "repeated": repeated}
        adverse = self.classifier.architecture.adverse if adverse is None else adverse
        check_flags(adverse=adverse)
        min_ratio = self.forecaster.aim.min_ratio if self.forecaster else None
        return weigh_evidence(
            counts, encoded.group_names, judged, max_gap, confidence, adverse, cautions, min_ratio, **doubts
        )

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model as JSON and safetensors. An earlier model there stays whole until this one is."""
        network, architecture, schema = self.classifier.network, self.classifier.architecture, self.classifier.schema
        description = {"blueprint": asdict(architecture), "schema": schema.to_plain(), "task": asdict(self.task)}
        if self.forecaster:
            description["forecast"] = self.forecaster.to_plain()
        write_model(Path(folder), description, {**network.state_dict(), _USED_ROWS: self._used_rows})

    @classmethod
    def from_files(
        cls, description: dict[str, Any], tensors: dict[str, Tensor], network: nn.Module | None
    ) -> "AdaptedModel":
        """Build what `save` wrote, around the user's own network if it had one."""
        architecture, schema = Architecture(**description["blueprint"]), Schema.from_plain(description["schema"])
        used_rows = tensors.pop(_USED_ROWS)
        adapted = architecture.build_adapted(schema, network).eval()
        adapted.to(next(t.dtype for t in tensors.values() if t.is_floating_point())).load_state_dict(tensors)
        forecaster = Forecaster.from_plain(description["forecast"]) if "forecast" in description else None
        task = AdaptedTask(**description.get("task", {}))
        return cls(Classifier(adapted, architecture, schema), used_rows, task, forecaster)
