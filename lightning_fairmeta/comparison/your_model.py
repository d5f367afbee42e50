"""A user's own model in a comparison: as it is, with thresholds fitted at each task, and with the correction."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning_fairmeta.comparison.candidates import Rival
from lightning_fairmeta.comparison.rivals import OfSchema
from lightning_fairmeta.comparison.thresholds import at_each_task, true_members
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.serving.task_correction import TaskCorrection

Model = Mapping[str, Any]
"""The arguments ``score_column`` and ``estimator`` of `TaskCorrection`."""


def entrants_of(model: Model, data: EpisodicDataModule) -> dict[str, Rival]:
    """Return the ways in which a model takes part, once its scores have passed the checks of a fit on some data."""
    _calibrated(model, data)
    entered = {"your_model": Rival(partial(_as_it_is, model), "Your own model, with no regard for fairness.")}
    if data.task_table.labels.has_favourable:
        entered["your_model_thresholds"] = Rival(
            partial(_with_thresholds, model),
            "Your model, with a threshold for each group that is fitted on the new task's own rows. It needs each "
            "row's group.",
            needs_group=True,
        )
    summary = "Your model, with its decisions corrected at each new task by TaskCorrection."
    return entered | {"your_model_corrected": Rival(partial(_corrected, model), summary)}


def _calibrated(model: Model, data: EpisodicDataModule) -> TaskCorrection:
    """Fit a correction without a bound, whose model of the group is never used, and so gets one column."""
    return TaskCorrection(**model, max_gap=1, proxies=list(data.task_table.kinds)[:1] or None).fit(data, verbose=False)


def _as_it_is(model: Model, data: EpisodicDataModule, aim: Aim) -> OfSchema:
    learned, scores = _calibrated(model, data).fitted
    return OfSchema(lambda batch, _: scores.logits(batch.query), learned.schema)


def _with_thresholds(model: Model, data: EpisodicDataModule, aim: Aim) -> OfSchema:
    learned, scores = _calibrated(model, data).fitted
    members_of = partial(true_members, num_groups=data.num_groups)
    return OfSchema(at_each_task(lambda rows: scores.logits(rows).numpy(), members_of, aim), learned.schema)


def _corrected(model: Model, data: EpisodicDataModule, aim: Aim) -> OfSchema:
    learned, scores = TaskCorrection(**model, **aim.to_plain()).fit(data, verbose=False).fitted
    return OfSchema(scores.query_logits, learned.schema)
