"""The rules that a correction finds for a batch of new tasks."""

import copy
from functools import cached_property

import torch
from torch import Tensor, nn

from lightning_fairmeta.correction import refusals
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.posterior import DRAWS
from lightning_fairmeta.correction.prior import Correction, correcting
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.tasks import Adjustments, ScoredTasks, Tasks
from lightning_fairmeta.functional.networks import Weights

# Tasks are adapted in chunks of about so many values, which bounds the memory that the search needs.
_VALUES_AT_ONCE = 2**18


class TaskRules:
    """Adapts a correction to each of some tasks. Validation needs only `logits`, so the rest waits to be asked for.

    Args:
        capacities: Each task's capacity, in place of the fit's operating point.
    """

    @correcting()
    def __init__(self, correction: Correction, scored: ScoredTasks, capacities: Tensor | None = None) -> None:
        length = correction.gaps.slopes.numel() + scored.rows.mask.shape[1] + DRAWS
        values_of_a_task = length * correction.num_groups * correction.label_type.num_outputs
        tasks_at_once = max(1, _VALUES_AT_ONCE // values_of_a_task)
        tasks = Tasks.of(scored, correction.rule)
        inputs = correction.rule.head.inputs(scored.rows.features.flatten(2), tasks.logits_by_output)
        self._heads = correction.heads_for(tasks, inputs)
        chunks = tasks.plus(self._heads.outputs(inputs)).split(tasks_at_once)
        of_chunks = [None] * len(chunks) if capacities is None else capacities.split(tasks_at_once)
        self._correction = correction
        self._has_capacities = capacities is not None
        self._solved = list(map(correction.adapt, chunks, of_chunks))
        self._adjustments = Adjustments.joined([solved.adjustments for solved in self._solved])

    @correcting()
    def around(self, scorer: nn.Module) -> FairRule:
        """Return the whole classifier of a task without rows, in the scorer's precision."""
        dtype = next((weight.dtype for weight in scorer.parameters()), torch.float32)
        rule = copy.deepcopy(self._correction.rule).to(dtype)
        rule.network = scorer
        return rule

    @property
    def reads_hidden_layer(self) -> bool:
        return self._correction.rule.reads_hidden_layer

    @property
    def weights(self) -> Weights:
        """The tensors that turn that classifier into each task's, with a leading axis of tasks."""
        of_heads = {"head.weight": self._heads.weight, "head.bias": self._heads.bias}
        return self._adjustments.weights(self._correction.rule) | of_heads

    def logits(self, query: ScoredTasks) -> Tensor:
        """Return the corrected logits of other rows of the same tasks."""
        return self.corrected(self.with_heads(query))

    @correcting()
    def with_heads(self, query: ScoredTasks) -> Tasks:
        """Return other rows of the same tasks with their heads' outputs added, which no bound affects."""
        rule = self._correction.rule
        tasks = Tasks.of(query, rule)
        inputs = rule.head.inputs(query.rows.features.flatten(2), tasks.logits_by_output)
        return tasks.plus(self._heads.outputs(inputs))

    @correcting()
    def corrected(self, tasks: Tasks) -> Tensor:
        """Return the corrected logits of rows from `with_heads`."""
        return self._adjustments.logits(tasks, self._correction.rule)

    @cached_property
    def decisions(self) -> Tensor:
        """Each task's decisions on the rows that it adapted on."""
        decide = self._correction.label_type.decide
        with correcting():
            return torch.cat([decide(one.decisions.final(one.solution.response.multipliers)) for one in self._solved])

    @correcting()
    def refusals(self) -> list[str | None]:
        """Return the reason to refuse each task's rule, if there is one."""
        aim = self._correction.aim
        group_aware = self._correction.rule.group_aware
        reasons = []
        for _, shifted, decisions, solution, _, _ in self._solved:
            reasons += refusals.of_new_tasks(aim, shifted.tasks, decisions, solution.response.multipliers, group_aware)
        if self._has_capacities:
            return [reason or refusals.of_ties(one) for reason, one in zip(reasons, self.forecasters, strict=True)]
        return reasons

    @cached_property
    @correcting()
    def chances_met(self) -> list[float]:
        """Each task's chance to meet the bound, from fewer draws than its forecast takes."""
        chances = []
        for solved in self._solved:
            response, posterior = solved.solution
            rates = posterior.rates(response.contrasts + posterior.errors())
            chances += (self._correction.aim.excess(rates) == 0).double().mean(0).tolist()
        return chances

    @cached_property
    def forecasters(self) -> list[Forecaster]:
        """Each task's forecaster, with its cautions."""
        chunks = self.decisions.split([len(solved.shifted.logits) for solved in self._solved])
        with correcting():
            pairs = zip(self._solved, chunks, strict=True)
            return [one for solved, decided in pairs for one in self._correction.forecasters(solved, decided)]
