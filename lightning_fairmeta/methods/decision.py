"""The recommended method: the primal-dual idea of PDFM, applied to decisions."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.batched import BatchedNetwork
from lightning_fairmeta.backends.choice import BackendName
from lightning_fairmeta.deploy.blueprint import Blueprint
from lightning_fairmeta.deploy.model import AdaptedModel
from lightning_fairmeta.deploy.rows import NewTask
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_counts
from lightning_fairmeta.functional.constraints import BoundedCovariance
from lightning_fairmeta.functional.decisions import COMPARED_LABELS, Criterion, FairRule
from lightning_fairmeta.functional.episodes import Episodes, Rows, count_constraints
from lightning_fairmeta.functional.inner_loop import InnerLoop, Weights, task_losses
from lightning_fairmeta.methods import shortfall, trainers
from lightning_fairmeta.methods.gradient import GradientLearner
from lightning_fairmeta.methods.linear import fit_logistic
from lightning_fairmeta.methods.task_pool import Balance
from lightning_fairmeta.methods.task_prior import Observed, TaskPrior
from lightning_fairmeta.methods.weight_average import WeightAverage
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.schema import Schema

_STEPS_BETWEEN_CHECKS = 50
# Bounds on the sample of whole tasks that is held in memory to tune on.
_MOST_TASKS, _MOST_VALUES = {"train": 200, "val": 40}, 2**24


class DecisionPDFM(GradientLearner):
    """Gives each task the most accurate decisions whose gap is within ``max_gap``, as far as its rows can show it.

    It meta-learns the chance p(x) of the favourable label, and decides::

        logit p(x) > multipliers . (q(x) - the group's share)

    where q(x) is the chance that the row is in a group, estimated from its features. The multipliers are solved
    for on the gap in decisions: first over the training tasks, then on a new task's rows, as far as there are
    enough of them. The validation tasks choose when training was best, and how much of a pooled logistic model
    to blend in.

    >>> from pytorch_lightning import Trainer
    >>> from lightning_fairmeta import EpisodicDataModule
    >>> model = DecisionPDFM("equalized_odds")
    >>> Trainer(max_steps=2, barebones=True).fit(model, EpisodicDataModule("adult-occupation"))
    >>> model.multipliers.shape
    torch.Size([2])

    Args:
        criterion: Which rates of positive decisions must agree between the groups.
        max_gap: The largest difference between two groups' rates that is acceptable at a task.
        group_aware: Use the protected column to predict. The gap then costs less accuracy, where the law allows it.
        network: Maps (rows, ...) to logits of shape (rows,) or (rows, 1). By default an MLP sized from the data.
        hidden: The widths of the default network's hidden layers.
        inner_steps: Gradient steps on a task's support rows.
        inner_lr: Their step size.
        meta_lr: Adam's step size for the shared weights.
        weight_decay: Adam's decoupled weight decay.
        first_order: Do not differentiate through the inner gradients.
        max_grad_norm: Clip the meta-gradient to this norm.
        backend: How the inner loop runs, with the same results. auto takes the fused CPU kernel where it applies.
    """

    _held_out_from = ("train", "val")
    _uses_unlabelled = True
    _task_size_cap = 1000

    def __init__(
        self,
        criterion: Criterion = "demographic_parity",
        max_gap: float = 0.02,
        group_aware: bool = False,
        *,
        network: nn.Module | None = None,
        hidden: Sequence[int] = (40, 40),
        inner_steps: int = 5,
        inner_lr: float = 0.02,
        meta_lr: float = 0.001,
        weight_decay: float = 0.5,
        first_order: bool = False,
        max_grad_norm: float | None = None,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(network, None, hidden, group_aware, meta_lr, max_grad_norm, backend, weight_decay)
        check_choice("criterion", criterion, COMPARED_LABELS)
        check_counts(0, inner_steps=inner_steps)
        check_amounts(max_gap=max_gap, inner_lr=inner_lr)
        if max_gap > 1:
            raise InputError(f"max_gap={max_gap} is a difference of rates, from 0 to 1. For 5 points give 0.05.")
        self.save_hyperparameters(ignore=["network"])
        self._keep_plain_settings()
        self._criterion, self._max_gap = criterion, float(max_gap)
        self._steps = (int(inner_steps), 1, float(inner_lr), 0.0, bool(first_order))
        self._tasks: dict[str, list[Episodes]] = {}
        self._stale, self._balance = False, Balance()

    @property
    def multipliers(self) -> Tensor:
        """The meta-learned multipliers, one for each constraint. Their sign says which group they hold back."""
        self._calibrate()
        return self.prior.rule.multipliers

    def _inner_loop(self) -> InnerLoop:
        # The score is learned free of the constraint, whose multipliers stay 0; the threshold makes it fair.
        return InnerLoop(BoundedCovariance(0.0, "logit", self._known_schema.num_groups), *self._steps)

    def _schema_of_loader(self) -> Schema:
        raise InputError("DecisionPDFM measures gaps on whole tasks, so it needs an EpisodicDataModule, not a loader.")

    def _bind(self, schema: Schema) -> None:
        if self._criterion == "equalized_odds":
            advice = "Join rare groups, or choose another criterion."
            limits.check_limit(schema.num_groups, limits.GROUPS_FOR_ODDS, "groups for equalized odds", advice)
        super()._bind(schema)
        columns = count_constraints(schema.num_groups)
        inputs = prod(schema.feature_shape or []) + self._group_aware * columns
        weight = next(self.network.parameters())
        self.prior = TaskPrior(inputs, schema.num_groups, self._criterion, self._max_gap, self._group_aware).to(weight)
        self.average = WeightAverage(self.network)
        self.register_buffer("_zeros", weight.new_zeros(columns), persistent=False)

    def __getstate__(self) -> dict[str, Any]:
        self._calibrate()
        return super().__getstate__() | {"_tasks": {}}

    def on_fit_start(self) -> None:
        super().on_fit_start()
        data = trainers.episodic_data(self.trainer)
        if data is None:
            self._schema_of_loader()
            return
        # A gap within one label rests on few of a task's rows, and so needs more of them.
        rows = 1000 if self._criterion == "demographic_parity" else 4000
        self._tasks = {split: data._whole_tasks(split, most, rows, _MOST_VALUES) for split, most in _MOST_TASKS.items()}
        self._stale = True
        self._fit_linear_models()
        # The validation tasks may be others than those on which the best weights were chosen, or there may be none.
        if self.average.has_best:
            self.average.rescore(
                self._validation_loss(self.average.chosen(self.network)) if self._tasks["val"] else None
            )

    def _fit_linear_models(self) -> None:
        def pooled(split: str) -> list[Tensor]:
            halves = [self._network_rows(rows) for batch in self._tasks[split] for rows in batch]
            parts = [
                (rows.features[rows.mask].flatten(1), rows.targets[rows.mask], rows.groups[rows.mask])
                for rows in halves
            ]
            return [torch.cat(part) for part in zip(*parts, strict=True)]

        (features, targets, groups), held_out = pooled("train"), pooled("val")
        self.prior.linear.copy_(fit_logistic(features, targets, 2, held_out[:2]).diff(dim=0)[0])
        if not self._group_aware:
            weights = fit_logistic(features, groups, self._known_schema.num_groups, held_out[::2])
            self.prior.rule.groups.weight.copy_(weights[:, :-1])
            self.prior.rule.groups.bias.copy_(weights[:, -1])

    def training_step(self, batch: Episodes, batch_idx: int) -> None:
        self._descend(batch, self.get_buffer("_zeros"))
        self.average.update(self.network)
        # By the step and not by the epoch, so that where a run was stopped and resumed has no effect.
        if self._tasks["val"] and self.global_step % _STEPS_BETWEEN_CHECKS == 0:
            self._stale |= self.average.offer(self._validation_loss(self.average.current(self.network)))
        # Until the first check, the running average stands in for the best.
        self._stale |= not self._tasks["val"] or self.global_step < _STEPS_BETWEEN_CHECKS
        if trainers.is_logging_step(self.trainer):
            self._log_progress(violation=None, multiplier=self.prior.rule.multipliers.abs().max().cpu())

    def _validation_loss(self, weights: Weights) -> float:
        network, total = self._network_with(weights), 0.0
        for batch in self._tasks["val"]:
            batch = batch.to(self.device)
            logits = BatchedNetwork(network).score(
                self._adapted_weights(network, batch.support), self._network_rows(batch.query).features
            )
            total += float((task_losses(logits, batch.query) * batch.query.mask.sum(1).clamp(max=100)).sum())
        return total

    def _observe(self, network: nn.Module, weights: Weights, support: Rows, others: Sequence[Rows]) -> list[Observed]:
        """Score each task's support rows, and then its other rows, with its adapted weights."""
        forward, support = BatchedNetwork(network), self._network_rows(support)
        tasks = []
        for place in range(len(support.mask)):
            parts = [Rows(*(part[place][support.mask[place]] for part in support))]
            parts += [
                Rows(*(part[0][rows.mask[0]].to(self.device) for part in self._network_rows(rows)))
                for rows in others[place : place + 1]
            ]
            features, targets, groups, _ = (torch.cat(part) for part in zip(*parts, strict=True))
            own = {name: weight[place : place + 1] for name, weight in weights.items()}
            logits = forward.score(own, features[None])[0] if len(features) else targets.to(self.prior.spreads)
            tasks.append(Observed(features.cpu(), targets.cpu(), groups.cpu().long(), logits.cpu(), len(parts[0].mask)))
        return tasks

    def _calibrate(self) -> None:
        """Bring the prior up to date with the chosen weights. It depends on them and on the data alone."""
        if not self._stale:
            return
        self._check_finite()
        self._stale = False
        network, observed = self._network_with(self.average.chosen(self.network)), {"train": [], "val": []}  # type: ignore[var-annotated]
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for split, batches in self._tasks.items():
                for batch in batches:
                    support = batch.to(self.device).support
                    queries = [Rows(*(part[None] for part in rows)) for rows in zip(*batch.query, strict=True)]
                    observed[split] += self._observe(network, self._adapted_weights(network, support), support, queries)
            prior = copy.deepcopy(self.prior).cpu()
            self._balance = prior.learn(observed["train"], observed["val"], blend=1.0 if self._own_network else 0.5)
            self.prior.load_state_dict(prior.state_dict())

    def _rules(self, support: Rows, unlabelled: Sequence[Rows]) -> tuple[nn.Module, Weights, list[FairRule]]:
        self._calibrate()
        network = self._network_with(self.average.chosen(self.network))
        weights = self._adapted_weights(network, support)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            prior = self.prior if self.device.type == "cpu" else copy.deepcopy(self.prior).cpu()
            return (
                network,
                weights,
                [prior.rule_for(task) for task in self._observe(network, weights, support, unlabelled)],
            )

    def _query_logits(self, batch: Episodes, unlabelled: Sequence[Rows] = ()) -> Tensor:
        network, weights, rules = self._rules(batch.support, unlabelled)
        features = self._network_rows(batch.query).features
        tasks = zip(rules, features.cpu(), BatchedNetwork(network).score(weights, features).cpu(), strict=True)
        with torch.autocast("cpu", enabled=False):
            return torch.stack([rule.corrected(own, logits) for rule, own, logits in tasks]).to(self.device)

    def _adapted_network(self, support: Rows, unlabelled: Rows | None) -> nn.Module:
        _, weights, (rule,) = self._rules(support, [] if unlabelled is None else [unlabelled])
        rule.network = self._network_with(weights).cpu()
        return rule.eval()

    def _check_adapted(self, site: AdaptedModel, task: NewTask) -> None:
        shortfall.check_adapted(site, task, self._max_gap)

    def _blueprint(self) -> Blueprint:
        return replace(super()._blueprint(), criterion=self._criterion, corrected=True)

    def on_train_end(self) -> None:
        self._calibrate()
        self._tasks = {}
        shortfall.check_fit(self._balance, self._max_gap, self._group_aware)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._calibrate()
        return super().state_dict(*args, **kwargs)

    def _structure(self) -> dict[str, Any]:
        return super()._structure() | {"criterion": self._criterion, "max_gap": self._max_gap}
