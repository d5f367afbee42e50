"""The trade-off of a trained scorer, on the tasks that it did not train on."""

from collections.abc import Sequence

import pandas as pd
from torch import Tensor

from lightning_fairmeta.correction.groups import GroupModel
from lightning_fairmeta.correction.prior import correcting
from lightning_fairmeta.correction.proxies import proxy_inputs
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.correction.tradeoff import EarlierTasks, Plan, Score
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.functional.episodes import join_rows
from lightning_fairmeta.serving.adapting import Learned

_HELD_OUT = ("val", "test")


def curve_of_scorer(
    learned: Learned, score: Score, data: EpisodicDataModule, plan: Plan, proxies: list[str] | None
) -> pd.DataFrame:
    """Learn the priors on the training tasks, and judge them on the others. The scorer stays as it is."""
    schema = learned.schema
    data.prepare_data()
    data = data.encoded_by(schema)
    tasks = data.task_set
    if not len(tasks.of("train")) or not any(len(tasks.of(split)) for split in _HELD_OUT):
        raise InputError(
            "A trade-off needs training tasks, and others that the network did not train on. Fit with val_tasks= or "
            "test_tasks=."
        )
    if seen := [name for split in _HELD_OUT for name in learned.seen_tasks.among(tasks.hashes(split), ["train"])]:
        raise InputError(
            f"The model trained on the held-out tasks {quoted(seen)}, so their figures would flatter it. Use the split "
            "and seed of its fit."
        )
    most = plan.aims[0].rows_of_a_task
    held_out = [batch for split in _HELD_OUT for batch in data.whole_tasks(split, most)]
    batches = data.whole_tasks("train", most) + held_out
    extended = data.extended_tasks("train", most, most)
    extended += [task for split in _HELD_OUT for task in data.extended_tasks(split, most, plan.rows_of_a_task)]
    unseen = sum(len(batch.query.mask) for batch in held_out)
    ways: list[tuple[Sequence[Tensor | None], Sequence[GroupModel]]] = [([None] * len(batches), [])]
    # A network that takes the group cannot do without it.
    if not learned.architecture.group_aware:
        whole = [join_rows(batch, dim=1) for batch in batches]
        inputs = learned.architecture.count_inputs(schema)
        with correcting():
            correction = regression_for(schema.label_type).correction(inputs, schema.num_groups, plan.aims[0], False)
            group_logits = correction.fit_groups(whole, proxy_inputs(schema, proxies))
        ways.insert(0, (group_logits, correction.held_out_groups))
    earlier = [
        EarlierTasks(batches, *way, score, schema.num_groups, schema.label_type, data.balance_classes, unseen)
        for way in ways
    ]
    return pd.concat([one.curve(plan, extended) for one in earlier], ignore_index=True)
