"""What each of several bounds costs, by cross-validation over the earlier tasks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.groups import FOLDS, GroupModel, folds_of
from lightning_fairmeta.correction.prior import Correction, correcting
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.correction.task_rules import TaskRules
from lightning_fairmeta.correction.tasks import ScoredTasks
from lightning_fairmeta.correction.tradeoff_figures import record_draws, summarise_draws
from lightning_fairmeta.errors import InputError, check_amounts, check_counts
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, Episodes, Rows, append_groups, join_rows, map_rows
from lightning_fairmeta.labels import LabelType

SITE_ROWS = 200
"""The rows that a new task is assumed to have, which is the middle case of a fit's outlook."""
_GAPS = (0.02, 0.05, 0.1, 0.2)
_RATIOS = (0.95, 0.9, 0.8, 0.6)
# Half of a smaller task's rows could not show a gap.
_LEAST_TASK_ROWS = 20
# On a fit's thousand rows of each of a dozen tasks, a true gap of 0.05 can come out as 0.02.
_SCORED_ROWS = 4000
# Each task is drawn several times, toward so many draws in all. With one draw of each of 69 tasks, the luck of which
# rows adapt and which are scored turns a true gap of 0.05 into anything from 0 to 0.07.
_DRAWS = 600
_MOST_DRAWS_OF_A_TASK = 24
# Beside its features, a row has its logits under each bound and its figures.
_WORKING_VALUES_OF_A_ROW = 20

Score = Callable[[Rows, Rows], Tensor]
"""From some tasks' labelled rows and all their rows, to the uncorrected logits of the latter."""


@dataclass(frozen=True)
class Plan:
    """The bounds to try, of which the last accepts any gap, and the rows that a new task is assumed to have."""

    aims: list[Aim]
    rows: int
    labelled: int

    @classmethod
    def checked(cls, aim: Aim, bounds: Any, rows: int, labelled: int) -> "Plan":
        """Return the plan of a user's arguments. The bounds are of the same kind as that of ``aim``."""
        check_counts(0, rows=rows, labelled=labelled)
        if labelled > rows:
            raise InputError(f"labelled={labelled} of a task's rows={rows} cannot have a label. Raise rows.")
        given = as_list(bounds)
        for bound in given:
            check_amounts(bounds=bound)
        if aim.min_ratio is None:
            aims = [replace(aim, max_gap=float(gap)) for gap in sorted(set(given or [*_GAPS, aim.max_gap]))]
        else:
            ratios = sorted(set(given or [*_RATIOS, aim.min_ratio]), reverse=True)
            aims = [replace(aim, min_ratio=float(ratio)) for ratio in ratios]
        for one in aims:
            Aim.checked(**one.to_plain())
        return cls([*aims, aim.without_bound()], int(rows), int(labelled))

    @property
    def rows_of_a_task(self) -> int:
        """The most rows of an earlier task to adapt and score on."""
        return self.rows + max(self.rows, _SCORED_ROWS)

    def bounds(self) -> list[dict[str, float]]:
        """Return each aim's bound, as the columns of the curve."""
        if self.aims[0].min_ratio is None:
            return [{"max_gap": aim.max_gap} for aim in self.aims[:-1]] + [{"max_gap": math.inf}]
        return [{"max_gap": math.nan, "min_ratio": aim.min_ratio or 0.0} for aim in self.aims]


class _Draws(NamedTuple):
    """Rehearsals of new tasks, each of which adapts on some rows of an earlier one and is scored on the others."""

    tasks: Tensor
    adapting: ScoredTasks
    scored: ScoredTasks


@dataclass(frozen=True)
class EarlierTasks:
    """Whole tasks on which to rehearse new ones. They hold people's rows, and so are never saved.

    Attributes:
        batches: With features that lack the group.
        group_logits: Each batch's logits of the group, from a model that did not see the task. None if group-aware.
        group_models: Those models, one for each task.
        unseen: How many of the tasks, counted from the last, the scorer has not trained on. By default all.
    """

    batches: Sequence[Episodes]
    group_logits: Sequence[Tensor | None]
    group_models: Sequence[GroupModel]
    score: Score
    num_groups: int
    label_type: LabelType
    balanced_support: bool
    unseen: int | None = None

    @property
    def group_aware(self) -> bool:
        return self.group_logits[0] is None

    @correcting()
    def curve(self, plan: Plan, extended: Sequence[Rows]) -> pd.DataFrame:
        """Return a row for each bound. A task is scored under priors that were learned from other tasks.

        Args:
            extended: The same tasks one by one, with up to `Plan.rows_of_a_task` rows.
        """
        tasks = self._joined()
        aims = [aim.for_label(self.label_type) for aim in plan.aims]
        records: list[list[pd.DataFrame]] = [[] for _ in plan.aims]
        refusals: list[list[bool]] = [[] for _ in plan.aims]
        folds = self._folds(tasks.rows.mask.sum(1))
        times = min(math.ceil(_DRAWS / sum(len(judged) for _, judged in folds)), _MOST_DRAWS_OF_A_TASK)
        generator = torch.Generator().manual_seed(0)
        for others, judged in folds:
            earlier = self._for_rule(_select(tasks, others))
            fits = list(self._new_correction(earlier, aims[0]).fit_copies([earlier], self.balanced_support, aims))
            for (_, refusal), refused in zip(fits, refusals, strict=True):
                refused.append(refusal is not None)
            for draws in self._draws(extended, judged, times, plan, generator):
                rules = [TaskRules(correction, draws.adapting) for correction, _ in fits]
                scored = rules[0].with_heads(draws.scored)
                logits = [of_aim.corrected(scored) for of_aim in rules]
                used = draws.adapting.rows.mask.sum(1)
                for of_aim, corrected in zip(records, logits, strict=True):
                    figures = record_draws(aims[0], corrected, logits[-1], draws.scored.rows, self.num_groups)
                    of_aim.append(figures.assign(task=draws.tasks.numpy(), rows=used.numpy()))
        return pd.DataFrame(
            bound
            | {"group_aware": self.group_aware}
            | summarise_draws(pd.concat(of_aim), aims[0])
            | {"refused": 2 * sum(refused) > len(refused)}
            for bound, of_aim, refused in zip(plan.bounds(), records, refusals, strict=True)
        )

    def _joined(self) -> ScoredTasks:
        """Return all tasks as one batch, scored as a fit scores them."""
        width = max(batch.support.mask.shape[1] for batch in self.batches)

        def joined(parts: Sequence[Any]) -> Tensor:
            """Pad the support and the query of each batch's (tasks, rows, ...) to one length each."""
            cuts = [batch.support.mask.shape[1] for batch in self.batches]
            tasks = [task.tensor_split([cut]) for part, cut in zip(parts, cuts, strict=True) for task in part]
            return torch.cat([pad_sequence(list(half), batch_first=True) for half in zip(*tasks, strict=True)], dim=1)

        whole = [join_rows(batch, dim=1) for batch in self.batches]
        logits = [self.score(batch.support, rows) for batch, rows in zip(self.batches, whole, strict=True)]
        rows = Rows(*map(joined, zip(*whole, strict=True)))
        return ScoredTasks(rows, joined(logits), width, None if self.group_aware else joined(self.group_logits))

    def _folds(self, sizes: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return, for each fold, the tasks to learn from and those to judge."""
        tasks = torch.arange(len(sizes))
        if len(sizes) < FOLDS:
            raise InputError(
                f"A trade-off holds tasks out in turn, so it needs {FOLDS}, but has {len(sizes)}. Add tasks, or lower "
                "test_tasks."
            )
        if self.unseen is None:
            fold_of_task = folds_of(sizes.tolist())[sizes.cumsum(0) - 1]
            held_out = [fold_of_task == fold for fold in range(FOLDS)]
        else:
            held_out = [tasks >= len(sizes) - self.unseen]
        folds = [(tasks[~fold], tasks[fold & (sizes >= _LEAST_TASK_ROWS)]) for fold in held_out]
        folds = [(others, judged) for others, judged in folds if len(judged)]
        if not folds:
            raise InputError(
                f"A trade-off is measured on held-out tasks of {_LEAST_TASK_ROWS} rows or more, and there is none. "
                "Join small tasks, or hold out larger ones."
            )
        return folds

    def _for_rule(self, tasks: ScoredTasks) -> ScoredTasks:
        if not self.group_aware:
            return tasks
        features = append_groups(tasks.rows.features.flatten(2), tasks.rows.groups, self.num_groups)
        return tasks._replace(rows=tasks.rows._replace(features=features))

    def _new_correction(self, tasks: ScoredTasks, aim: Aim) -> Correction:
        inputs = tasks.rows.features.shape[2:].numel()
        return regression_for(aim.label_type).correction(inputs, self.num_groups, aim, self.group_aware)

    def _padded(self, extended: Sequence[Rows], judged: list[int]) -> ScoredTasks:
        """Return some tasks as one batch, with the held-out logits of their groups. Each draw scores them anew."""
        parts = zip(*(extended[task] for task in judged), strict=True)
        rows = Rows(*(pad_sequence(list(part), batch_first=True) for part in parts))
        group_logits = None
        if not self.group_aware:
            each = [self.group_models[task].logits(extended[task].features.flatten(1).double()) for task in judged]
            group_logits = pad_sequence(each, batch_first=True)
        return ScoredTasks(rows, torch.zeros_like(rows.targets), 0, group_logits)

    def _draws(
        self, extended: Sequence[Rows], judged: Tensor, times: int, plan: Plan, generator: torch.Generator
    ) -> Iterator[_Draws]:
        """Shuffle the rows of each judged task so many times. It adapts on the first, up to half of them."""
        tasks = self._padded(extended, judged.tolist())
        for part, order in _shuffles(tasks.rows, times, generator):
            shuffled = _select(tasks, (part.unsqueeze(1), order))
            rows = shuffled.rows
            places = torch.arange(rows.mask.shape[1])
            is_used = places < (rows.mask.sum(1, keepdim=True) // 2).clamp(max=plan.rows)
            has_label = is_used & (places < plan.labelled)
            support = map_rows(rows._replace(mask=has_label), lambda values: values[:, : max(1, plan.labelled)])
            scored = self._for_rule(shuffled._replace(network_logits=self.score(support, rows), labelled=0))
            known = scored.rows._replace(targets=rows.targets.where(has_label, torch.nan), mask=is_used)
            adapting = scored._replace(rows=known, labelled=plan.labelled)
            yield _Draws(
                judged[part],
                _select(adapting, (slice(None), slice(max(1, plan.rows)))),
                scored._replace(rows=scored.rows._replace(mask=rows.mask & ~is_used)),
            )


def _shuffles(rows: Rows, times: int, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield some tasks and a random order of each one's rows. Tasks of like size go together, which saves padding."""
    sizes = rows.mask.sum(1)
    values_of_a_row = rows.features.shape[2:].numel() + _WORKING_VALUES_OF_A_ROW
    waiting = sizes.argsort(descending=True, stable=True).repeat_interleave(times)
    while len(waiting):
        width = int(sizes[waiting[0]])
        at_once = max(1, 2 * VALUES_AT_ONCE // (width * values_of_a_row))
        tasks, waiting = waiting.tensor_split([at_once])
        noise = torch.rand(len(tasks), width, generator=generator)
        yield tasks, (noise + ~rows.mask[tasks, :width]).argsort(dim=1)


def _select(tasks: ScoredTasks, index: Any) -> ScoredTasks:
    """Index the axes of tasks and rows."""
    group_logits = None if tasks.group_logits is None else tasks.group_logits[index]
    rows = map_rows(tasks.rows, lambda values: values[index])
    return ScoredTasks(rows, tasks.network_logits[index], tasks.labelled, group_logits)
