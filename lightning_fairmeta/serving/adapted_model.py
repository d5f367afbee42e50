"""One task's model, as users get it."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.core.codebook import digest
from lightning_fairmeta.correction.forecast import CONFIDENCE, Forecast, Forecaster
from lightning_fairmeta.errors import InputError, check_amounts, warn
from lightning_fairmeta.functional.networks import copied
from lightning_fairmeta.labels import NumberLabel
from lightning_fairmeta.outputs import ONNX_MODEL
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.routing import AnyRows, route
from lightning_fairmeta.serving.task import Task
from lightning_fairmeta.serving.task_checks import check_one_task
from lightning_fairmeta.tables.dialect import Dialect


class InUnit(nn.Module):
    """Gives a network's predictions in the label's unit."""

    def __init__(self, network: nn.Module, label: NumberLabel) -> None:
        super().__init__()
        self.network = network
        self.mean = label.mean
        self.scale = label.scale
        self.least = -math.inf if label.floor is None else label.floor

    def forward(self, features: Tensor) -> Tensor:
        return (self.network(features) * self.scale + self.mean).clamp(min=self.least)


class AdaptedModel(Model):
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

    kind = "model"
    KEY = ""
    """The key of its one task."""

    @property
    def task(self) -> Task:
        return self.tasks[self.KEY]

    @property
    def forecaster(self) -> Forecaster | None:
        return self.task.forecaster

    @property
    def rows_used(self) -> int:
        """The number of rows that it adapted on."""
        return self.task.rows_used(self.architecture.corrected)

    def __repr__(self) -> str:
        return f"<AdaptedModel: {self.architecture.method} adapted on {self.rows_used:,} rows>"

    def task_columns_in(self, cells: pd.DataFrame) -> list[Any]:
        return (
            self.seen.columns_among(self.schema.other_columns(cells))
            if self.schema.encoder or self.schema.embedder
            else []
        )

    def key_for(self, key: str | None) -> str:
        return self.KEY

    def strangers(self, named: Mapping[str, Any]) -> list[Any]:
        """Return the names of the other tasks. A model whose rows named no task may serve any."""
        return [name for key, name in named.items() if self.task.hashes and digest(key) not in self.task.hashes]

    def check_tasks(self, named: Mapping[str, Any], nameless: int) -> None:
        # A model without rows is the rule for any task.
        if self.rows_used:
            check_one_task(named, self.strangers(named), knows_its_task=bool(self.task.hashes))

    def encode(self, rows: AnyRows, *, check: bool = True, **dialect: Any) -> Tensor:
        """Return rows as the input of the module from `export`. An empty row is all NaN."""
        routed = route(self, rows, Dialect.of(dialect), check)
        count = len(routed.rows.index)
        if self.schema.encoder:
            self.schema.encoder.check_size(count)
        inputs = self.inputs(routed.rows, np.arange(count))
        if routed.empty is None:
            return inputs
        placed = inputs.new_full((len(routed.empty), inputs.shape[1]), torch.nan)
        placed[np.flatnonzero(~routed.empty)] = inputs
        return placed

    def export(self) -> nn.Module:
        """Return a copy of the whole classifier as a plain module, from `encode`'s tensor to logits or numbers."""
        classifier = copied(self.classifier_for(None))
        label_type = self.schema.label_type
        if isinstance(label_type, NumberLabel):
            return InUnit(classifier, label_type).eval()
        return classifier

    def export_onnx(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write one ONNX file, from a table's raw columns to ``score`` and ``prediction``. It needs the extra ``onnx``.

        It has an input of shape (rows,) for each column: float64 for numbers, with NaN where missing, and for dates, in
        seconds since 1970; and strings for categories, empty where missing. For classes, ``score`` has a column for
        each. For a number, both outputs are the prediction. The file's metadata has the model's ``version``.

        Args:
            overwrite: Also replace a file that is no earlier export.
        """
        if self.schema.estimator:
            raise InputError(
                "ONNX cannot hold your estimator. Serve the model with joblib or MLflow, or fit the correction on a "
                "score column, which the file then takes as an input."
            )
        ONNX_MODEL.check(Path(path), overwrite)
        if find_spec("onnx") is None:
            raise InputError("This needs onnx. Install lightning-fairmeta with its extra 'onnx'.")
        from lightning_fairmeta.serving.onnx.export import as_onnx

        content = as_onnx(self.classifier_for(None), self.architecture, self.schema, self.version)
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
        self.architecture.require_correction("A forecast", ", or evaluate this model on held-out rows")
        if self.forecaster is None or not self.forecaster.learned:
            raise InputError(
                "This model was fitted by release 0.1.0, which did not store what a forecast needs. Refit it, or "
                "resume its checkpoint for a step, and adapt again."
            )
        warn(*self.forecaster.cautions)
        return self.forecaster.forecast(float(confidence))
