"""The model of one task."""

from collections.abc import Mapping
from dataclasses import asdict
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor, nn
from torch.nn.utils import prune

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.codebook import CodedColumn, digest
from lightning_fairmeta.correction.forecast import CONFIDENCE, Forecast
from lightning_fairmeta.errors import InputError, check_amounts, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.functional.networks import copied
from lightning_fairmeta.labels import NumberLabel
from lightning_fairmeta.serving.classifier import Architecture, Classifier, Routes
from lightning_fairmeta.serving.files import write_model
from lightning_fairmeta.serving.predictor import Predictor
from lightning_fairmeta.serving.record import TaskRecord
from lightning_fairmeta.serving.rows import EncodedRows, encode_rows
from lightning_fairmeta.serving.task_identity import task_columns
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike


class InUnit(nn.Module):
    """Gives a network's predictions in the label's unit."""

    def __init__(self, network: nn.Module, mean: float, scale: float) -> None:
        super().__init__()
        self.network, self.mean, self.scale = network, mean, scale

    def forward(self, features: Tensor) -> Tensor:
        return self.network(features) * self.scale + self.mean


class AdaptedModel(Predictor):
    """One task's classifier, from ``adapt`` or `load`. All that it gives includes the fairness correction.

    Rows are a DataFrame or a path. They need neither the label nor the task, nor the protected column unless the
    method was group-aware. For data that is no table they are a tensor of (rows, ...), or `Rows`.
    ``dialect`` takes the options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.

    Examples:
        >>> from pytorch_lightning import Trainer
        >>> from lightning_fairmeta import PDFM, EpisodicDataModule
        >>> data, model = EpisodicDataModule("adult-occupation", test_tasks=["Sales"]), PDFM()
        >>> Trainer(max_steps=2, devices=1, barebones=True).fit(model, data)
        >>> rows = data.rows_of("Sales")
        >>> site = model.adapt(rows[:20])
        >>> site.predict(rows[20:25]).shape, site.evaluate(rows[20:520]).rows
        ((5,), 500)
    """

    def __init__(self, classifier: Classifier, record: TaskRecord) -> None:
        self.classifier, self.record, self.task, self.forecaster = classifier, record, record.task, record.forecaster

    def __repr__(self) -> str:
        return f"<AdaptedModel: {self.classifier.architecture.method} adapted on {len(self.record.used_rows):,} rows>"

    def find_task_columns(self, table: pd.DataFrame) -> list[Any]:
        return task_columns(self.classifier.schema.other_columns(table), self.task.columns)

    def routes(self, tasks: CodedColumn) -> Routes:
        return ()

    def record_of(self, key: str) -> TaskRecord:
        return self.record

    def strangers(self, named: Mapping[str, Any]) -> list[Any]:
        return [name for key, name in named.items() if self.remarks_on({key: name})]

    def remarks_on(self, named: Mapping[str, Any]) -> list[str]:
        return self.task.mismatch({digest(key): name for key, name in named.items()})

    def _read(self, rows: TableLike | Rows | Tensor, dialect: dict[str, Any]) -> tuple[EncodedRows, Routes]:
        if not isinstance(rows, Rows | Tensor):
            return super()._read(rows, dialect)
        aware = self.classifier.architecture.group_aware
        return encode_rows(self.classifier.schema, rows, Dialect(**dialect), labels=False, groups=aware), ()

    def encode(self, rows: TableLike | Rows | Tensor, **dialect: Any) -> Tensor:
        """Give rows as the input of the module from `export`."""
        return self.classifier.inputs(self._read(rows, dialect)[0])

    def export(self) -> nn.Module:
        """Give a copy of the whole classifier as a plain module, from `encode`'s tensor to logits or numbers."""
        network = copied(self.classifier.network)
        label_type = self.classifier.schema.label_type
        return (
            InUnit(network, label_type.mean, label_type.scale).eval()
            if isinstance(label_type, NumberLabel)
            else network
        )

    def export_onnx(self, path: str | PathLike[str]) -> None:
        """Write one ONNX file, from a table's raw columns to ``score`` and ``prediction``. It needs the extra ``onnx``.

        It has an input of shape (rows,) for each column: float64 for numbers, with NaN where missing, and for dates, in
        seconds since 1970; and strings for categories, empty where missing. For classes, ``score`` has a column for
        each. For a number, both outputs are the prediction.
        """
        if find_spec("onnx") is None:
            raise InputError("This needs onnx. Install lightning-fairmeta with its extra 'onnx'.")
        from lightning_fairmeta.serving.onnx.export import as_onnx

        content = as_onnx(self.classifier)
        with atomic_write(Path(path)) as file:
            file.write(content)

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
        self.classifier.architecture.require_correction("A forecast", ", or evaluate this model on held-out rows")
        if self.forecaster is None or not self.forecaster.learned:
            raise InputError(
                "This model was fitted by release 0.1.0, which did not store what a forecast needs. Refit it, or "
                "resume its checkpoint for a step, and adapt again."
            )
        warn(*self.forecaster.cautions)
        return self.forecaster.forecast(float(confidence))

    @property
    def aim(self) -> Bounds | None:
        return self.record.aim

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model as JSON and safetensors. An earlier model there stays whole until this one is."""
        write_model(Path(folder), *self.to_files())

    def to_files(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        classifier, (description, tensors) = self.classifier, self.record.to_files()
        shape = {"blueprint": asdict(classifier.architecture), "schema": classifier.schema.to_plain()}
        return shape | description, classifier.network.state_dict() | tensors

    @classmethod
    def from_files(
        cls, description: dict[str, Any], tensors: dict[str, Tensor], network: nn.Module | None
    ) -> "AdaptedModel":
        """Build what `to_files` gave, around the user's own network if it had one."""
        architecture, schema = Architecture(**description["blueprint"]), Schema.from_plain(description["schema"])
        record, adapted = (
            TaskRecord.from_files(description, tensors, schema.label_type),
            architecture.build_adapted(schema, network).eval(),
        )
        for place in [name.removesuffix("_orig") for name in tensors if name.endswith("_orig") and network is None]:
            prune.identity(adapted.get_submodule(place.rpartition(".")[0]), place.rpartition(".")[2])
        adapted.to(next(t.dtype for t in tensors.values() if t.is_floating_point())).load_state_dict(tensors)
        return cls(Classifier(adapted, architecture, schema), record)
