"""The audit of adapted models. Beyond their decisions it knows the rows, and so can see drift and reused rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta.auditing.bounds import Bounds
from lightning_fairmeta.auditing.cautions import IN_SAMPLE, REPEATED
from lightning_fairmeta.auditing.independence import fingerprint, overlaps, repeat_evenly
from lightning_fairmeta.auditing.judges import judge_of
from lightning_fairmeta.auditing.judging import Doubts
from lightning_fairmeta.auditing.result import Audit, Subject
from lightning_fairmeta.auditing.tally import Tally, name_of, protected_columns
from lightning_fairmeta.core.codebook import digest, normalise, places_by_code
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.serving import drift
from lightning_fairmeta.serving.record import TaskRecord
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike

if TYPE_CHECKING:
    from lightning_fairmeta.serving.predictor import Predictor

_UNCHECKED = (
    "The rows lack the protected column of training, so it is not known whether the model adapted on them, which "
    "would flatter it."
)


def audit_models(predictor: "Predictor", table: TableLike, sensitive: Any, bounds: Bounds, dialect: Dialect) -> Audit:
    """Predict a table a part at a time, and audit the decisions."""
    classifier, schema = predictor.classifier, predictor.classifier.schema
    if schema.encoder is None:
        raise InputError("This model was not fitted on a table. Put its decisions into one, and give that to audit.")
    tally = Tally(protected_columns(schema.sensitive if sensitive is None else sensitive))
    labels, judge = schema.label_type, judge_of(schema.label_type)
    if normalise(labels.column) in map(normalise, tally.sensitive):
        raise InputError(f"sensitive= names the label, {labels.column!r}. Name the protected columns.")
    codes, hashes, profiles, named = [], [], np.zeros((0, 1), dtype=int), dict[str, Any]()
    for part in predictor.parts(table, dialect):
        routed = predictor.route(part, judged=True)
        rows, named = routed.rows, named | routed.named
        decisions = classifier.decide(rows, routed.routes).double().numpy()
        codes.append(tally.add(routed.cells, routed.tasks, rows.targets.double().numpy(), decisions))
        hashes.append(fingerprint(rows.features, rows.groups, rows.index))
        earlier = profiles
        profiles = drift.count_profiles(schema, rows.features, rows.groups.numpy(), codes[-1], len(tally.tasks.names))
        profiles[: len(earlier)] += earlier

    names, records = tally.tasks.names, list(map(predictor.record_of, tally.tasks.codes))
    fingerprints, strangers, doubts = torch.cat(hashes), predictor.strangers(named), {}
    for (key, task), places in zip(
        tally.tasks.codes.items(), places_by_code(np.concatenate(codes), len(names))[1:], strict=True
    ):
        own = {key: names[task]} if named else {}
        unfit = [IN_SAMPLE] * overlaps(records[task].used_rows, fingerprints[places])
        unfit += [REPEATED] * repeat_evenly(fingerprints[places])
        of_groups = profiles[task, 1 : schema.num_groups + 1]
        if of_groups.any() and not of_groups.all():
            absent = quoted(name for name, count in zip(schema.group_names, of_groups, strict=True) if not count)
            unfit.append(f"The model also decides for {absent}, of whom there is no row to judge it by.")
        seen = [_UNCHECKED] * (not of_groups.any()) + records[task].task.seen_in_training(
            {digest(key): name for key, name in own.items()}
        )
        doubts[task] = Doubts([*unfit, *predictor.remarks_on(own), *seen], bool(unfit))
    groups, tasks = judge.tables(tally, bounds, doubts)

    checked = [task for task, record in enumerate(records) if len(record.profile)]
    before = np.array([records[task].profile.numpy() for task in checked]).reshape(profiles[checked].shape)
    moved = drift.find_drift(schema, [names[task] for task in checked], before, profiles[checked], bounds.confidence)
    notes = [
        *tally.remarks(routed.task_columns),
        *_about_models(names, records, doubts, strangers, classifier.architecture.criterion),
    ]
    warn(*notes)
    subject = Subject(name_of(table), f"the model predicts {labels.predicted}", routed.task_columns, labels.unit)
    again = dict.fromkeys([*moved["task"], *strangers])
    return judge.result(groups, tasks, bounds, subject, notes, moved, len(checked), list(again))


def _about_models(
    names: list[Any], records: list[TaskRecord], doubts: dict[int, Doubts], strangers: list[Any], criterion: str
) -> Iterator[str]:
    notes = {
        IN_SAMPLE: "the model adapted on these rows, which flatters it, so no bound counts as met there. Audit later "
        "rows.",
        REPEATED: "many rows look like copies of others, which can distort any verdict. Give each person once.",
        _UNCHECKED: "it could not be checked whether the model adapted on these rows. Add the protected column of "
        "training.",
    }
    for caution, note in notes.items():
        if concerned := [names[task] for task, own in doubts.items() if caution in own.cautions]:
            yield f"At {counted(len(concerned), 'task')} ({quoted(concerned, 5)}) {note}"
    without = (name for name, record in zip(names, records, strict=True) if not len(record.profile))
    if unchecked := list(pd.Index(without).difference(strangers, sort=False)):
        yield (
            f"Drift could not be checked at {counted(len(unchecked), 'task')} ({quoted(unchecked, 5)}). That takes a "
            f"model which adapted on {drift.LEAST_ROWS} rows or more, and is not from release 0.1.0."
        )
    if criterion != "demographic_parity":
        yield (
            f"The model was made to close the gap of {criterion.replace('_', ' ')}, but the verdicts are about "
            "selection rates, which it may leave apart."
        )
