"""The recommended method: a meta-learned scorer, and a correction that makes its decisions fair."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor, nn

from lightning_fairmeta import _lightning
from lightning_fairmeta.auditing.intervals import gap_interval
from lightning_fairmeta.backends.adapter import Adapter, BackendName
from lightning_fairmeta.backends.batched import BatchedNetwork
from lightning_fairmeta.correction.pool import TradeOff
from lightning_fairmeta.correction.prior import Correction, ScoredTask
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.deploy.classifier import Classifier
from lightning_fairmeta.deploy.rows import NewTask
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_counts, check_flags, warn
from lightning_fairmeta.functional.constraints import BoundedCovariance
from lightning_fairmeta.functional.episodes import Episodes, Rows, join_rows, map_rows, unpadded
from lightning_fairmeta.functional.label_types import Criterion
from lightning_fairmeta.functional.networks import Weights, with_weights
from lightning_fairmeta.functional.primal_dual import InnerLoop, MetaGradient
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.weight_average import WeightAverage
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.schema import Schema

_STEPS_BETWEEN_CHECKS = 50
# Bounds on the sample of whole tasks that is held in memory to tune on.
_MOST_TASKS, _MOST_VALUES = {"train": 200, "val": 40}, 2**24
_GAP_WORTH_A_WARNING, _COST_WORTH_A_WARNING = 0.02, 0.1
_NEEDS_TASKS = "DecisionPDFM measures gaps on whole tasks, so it needs an EpisodicDataModule, not a loader."


class DecisionPDFM(MetaLearner):
    """Gives each task the most accurate decisions whose gap is within ``max_gap``, as far as its rows can show it.

    It meta-learns the chance p(x) of the favourable label, and decides:

        logit p(x) > multipliers . (q(x) - the group's share)

    where q(x) is the chance that the row is in a group, estimated from its features. The multipliers are solved
    for on the gap in decisions: first over the training tasks, then on a new task's rows, as far as there are
    enough of them. The validation tasks choose when training was best, and how much of a pooled logistic model
    to blend in.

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
        adverse: The positive label is the bad outcome. The adapted models remember it, for their impact ratio.

    Examples:
        >>> from pytorch_lightning import Trainer
        >>> from lightning_fairmeta import EpisodicDataModule
        >>> model = DecisionPDFM("equalized_odds")
        >>> Trainer(max_steps=2, barebones=True).fit(model, EpisodicDataModule("adult-occupation"))
        >>> model.multipliers.shape
        torch.Size([2])
    """

    learns_from = ("train", "val")
    uses_unlabelled = True
    task_size_cap = 1000
    _zeros: Tensor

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
        adverse: bool = False,
    ) -> None:
        super().__init__(network, None, hidden, group_aware, meta_lr, max_grad_norm, weight_decay)
        check_choice("criterion", criterion, get_args(Criterion))
        check_flags(adverse=adverse)
        check_counts(0, inner_steps=inner_steps)
        check_amounts(max_gap=max_gap, inner_lr=inner_lr)
        if max_gap > 1:
            raise InputError(f"max_gap={max_gap} is a difference of rates, from 0 to 1. For 5 points give 0.05.")
        self.save_hyperparameters(ignore=["network"])
        self._keep_plain_hparams()
        self.architecture = replace(self.architecture, criterion=criterion, corrected=True, adverse=bool(adverse))
        self.adapter, self._max_gap = Adapter(backend), float(max_gap)
        self._loop = InnerLoop(
            int(inner_steps), primal_steps=1, lr=float(inner_lr), dual_lr=0.0, first_order=first_order
        )
        self._whole_tasks: dict[str, list[Episodes]] = {}
        self._outdated, self._trade_off = False, TradeOff()

    @property
    def multipliers(self) -> Tensor:
        """The meta-learned multipliers, one for each constraint. Their sign says which group they hold back.

        During a fit they are those of the latest validation or checkpoint.
        """
        return self.prior.rule.multipliers

    def _schema_of_loader(self, with_shape: bool = False) -> Schema:
        raise InputError(_NEEDS_TASKS)

    def _build(self, schema: Schema) -> None:
        criterion, group_aware = self.architecture.criterion, self.architecture.group_aware
        if criterion == "equalized_odds":
            advice = "Join rare groups, or choose another criterion."
            limits.check_limit(schema.num_groups, limits.GROUPS_FOR_ODDS, "groups for equalized odds", advice)
        super()._build(schema)
        inputs, weight = self.architecture.count_inputs(schema), next(self.network.parameters())
        # Checkpoints store the correction and the scorer's averaged weights under these two names.
        self.prior = Correction(inputs, schema.num_groups, criterion, self._max_gap, group_aware).to(weight)
        self.average = WeightAverage(self.network)
        constraint = BoundedCovariance(0.0, "logit", schema.num_groups)
        self._loop = replace(self._loop, constraint=constraint, label_type=schema.label_type)
        self.register_buffer("_zeros", weight.new_zeros(schema.num_constraints), persistent=False)

    # The scorer, which is meta-learned free of the constraint: its multipliers stay 0

    def _adapt_scorer(self, scorer: nn.Module, support: Rows) -> Weights:
        return self.adapter.adapt(scorer, self._loop, support, self._zeros)

    def _score(self, scorer: nn.Module, weights: Weights, features: Tensor) -> Tensor:
        return BatchedNetwork(scorer, self.schema.label_type).score(weights, features)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if (data := self._episodic_data()) is None:
            raise InputError(_NEEDS_TASKS)
        # A gap within one label rests on few of a task's rows, and so needs more of them.
        rows = 1000 if self.architecture.criterion == "demographic_parity" else 4000
        for split, most in _MOST_TASKS.items():
            batches = data.whole_tasks(split, most, rows, _MOST_VALUES)
            self._whole_tasks[split] = [Episodes(*map(self._network_rows, batch)) for batch in batches]
        # The validation tasks may be others than those on which the best weights were chosen, or there may be none.
        if self.average.has_best:
            best = self.average.chosen(self.network)
            self.average.rescore(self._validation_loss(best) if self._whole_tasks["val"] else None)
        training, validation = (
            [task for batch in batches for rows in batch for task in unpadded(rows)]
            for batches in self._whole_tasks.values()
        )
        self.prior.fit_pooled_models(training, validation)
        self._outdated = True

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.adapter.start_training(self.network, self._loop, self.warn_once):
            _lightning.slow_tqdm_bar(self.trainer)

    def _meta_gradient(self, episodes: Episodes) -> MetaGradient:
        return self.adapter.backend.meta_gradient(episodes, self._zeros)

    def _update(self, meta: MetaGradient) -> None:
        self._descend(meta.gradient)
        self.average.update(self.network)
        # By the step and not by the epoch, so that where a run was stopped and resumed has no effect.
        if self._whole_tasks["val"] and self.global_step % _STEPS_BETWEEN_CHECKS == 0:
            self._outdated |= self.average.offer(self._validation_loss(self.average.current(self.network)))
        # Until the first check, the running average stands in for the best.
        self._outdated |= not self._whole_tasks["val"] or self.global_step < _STEPS_BETWEEN_CHECKS

    def _validation_loss(self, scorer: nn.Module) -> float:
        total = 0.0
        for support, query in (batch.to(self.device) for batch in self._whole_tasks["val"]):
            logits = self._score(scorer, self._adapt_scorer(scorer, support), query.features)
            losses = self.schema.label_type.loss(logits, query.targets, query.mask)
            total += float((losses * query.mask.sum(1).clamp(max=100)).sum())
        return total

    def _constraint_figures(self, violations: Tensor) -> dict[str, Tensor]:
        return {"multiplier": self.multipliers.abs().max().cpu()}

    # The correction

    @contextmanager
    def _correction_on_cpu(self) -> Iterator[Correction]:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield copy.deepcopy(self.prior).cpu()

    def _score_tasks(self, scorer: nn.Module, weights: Weights, support: Rows, others: list[Rows]) -> list[ScoredTask]:
        """Score each task's support rows, and then its other rows, with its adapted weights."""
        tasks = []
        for place, labelled in enumerate(unpadded(map_rows(support, Tensor.cpu))):
            features, targets, groups, _ = join_rows([labelled, *others[place : place + 1]])
            adapted = {name: weight[place : place + 1] for name, weight in weights.items()}
            logits = self._score(scorer, adapted, features[None].to(self.device))[0] if len(targets) else targets
            tasks.append(
                ScoredTask(
                    features, targets, groups.long(), logits.cpu().to(self.prior.spreads.dtype), len(labelled.mask)
                )
            )
        return tasks

    def fit_correction(self) -> None:
        """Bring the correction up to date with the scorer. It depends on that and on the whole tasks alone.

        This costs as much as hundreds of steps, so it waits until the model is evaluated, adapted or saved.
        """
        if not self._outdated:
            return
        self._check_finite()
        scorer = self.average.chosen(self.network)

        def score(split: str) -> Iterator[ScoredTask]:
            for batch in self._whole_tasks[split]:
                weights = self._adapt_scorer(scorer, batch.to(self.device).support)
                yield from self._score_tasks(scorer, weights, batch.support, unpadded(batch.query))

        with self._correction_on_cpu() as correction:
            blend = 1.0 if self.architecture.users_network else 0.5
            self._trade_off = correction.fit(list(score("train")), list(score("val")), blend)
            self.prior.load_state_dict(correction.state_dict())
        self._outdated = False

    def _rules(self, support: Rows, unlabelled: Sequence[Rows]) -> tuple[nn.Module, Weights, list[FairRule]]:
        """Give the scorer, its weights for each task, and each task's rule."""
        self.fit_correction()
        scorer = self.average.chosen(self.network)
        weights = self._adapt_scorer(scorer, support)
        with self._correction_on_cpu() as correction:
            tasks = self._score_tasks(scorer, weights, support, list(map(self._network_rows, unlabelled)))
            return scorer, weights, list(map(correction.rule_for, tasks))

    def query_logits(self, batch: Episodes, unlabelled: Sequence[Rows] = ()) -> Tensor:
        support, query = map(self._network_rows, batch)
        scorer, weights, rules = self._rules(support, unlabelled)
        tasks = zip(rules, query.features.cpu(), self._score(scorer, weights, query.features).cpu(), strict=True)
        with torch.autocast("cpu", enabled=False):
            return torch.stack([rule.corrected(features, logits) for rule, features, logits in tasks]).to(self.device)

    def _adapted_network(self, support: Rows, unlabelled: Rows) -> nn.Module:
        scorer, weights, (rule,) = self._rules(support, [unlabelled])
        rule.network = with_weights(scorer, weights)
        return rule

    def on_train_end(self) -> None:
        self.fit_correction()
        # The training figures are of the scorer alone, without the correction.
        self._whole_tasks, self._rates = {}, self._trade_off.rates
        super().on_train_end()
        self._warn_if_open("On the tasks that it learned from, the mean gap", self._trade_off.open_gap)
        if (cost := self._trade_off.accuracy_cost) > _COST_WORTH_A_WARNING:
            advice = ", or train with group_aware=True, since the features may say little of the group"
            advice *= not self.architecture.group_aware
            warn(f"Closing the gap costs about {cost:.2f} in accuracy. Raise max_gap={self._max_gap}{advice}.")

    def on_fit_end(self) -> None:
        # A run that had no step left to take never reaches on_train_end.
        self.fit_correction()

    def _check_adapted(self, classifier: Classifier, task: NewTask) -> None:
        criterion = self.architecture.criterion
        counts = classifier.count_cells(task.labelled)
        if criterion == "demographic_parity":
            # Parity ignores the labels, so a missing one may count as either.
            counts += classifier.count_cells(task.unlabelled._replace(targets=task.unlabelled.targets.nan_to_num()))
        self._warn_if_open("On the rows that it adapted on, the gap", gap_interval(counts, criterion, 0.99)[0])

    def _warn_if_open(self, where: str, least: float) -> None:
        if least > self._max_gap + _GAP_WORTH_A_WARNING:
            advice = "" if self.architecture.group_aware else ", or train with group_aware=True"
            warn(
                f"{where} is still at least {least:.2f}, against max_gap={self._max_gap}. Give adapt more unlabelled "
                f"rows{advice}, and use evaluate before relying on a model."
            )

    # Checkpoints and copies

    def _structure(self) -> dict[str, Any]:
        return super()._structure() | {"criterion": self.architecture.criterion, "max_gap": self._max_gap}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._outdated:
            self.fit_correction()
            checkpoint["state_dict"] = self.state_dict()
        super().on_save_checkpoint(checkpoint)

    def _checkpoint_entry(self) -> dict[str, Any]:
        return super()._checkpoint_entry() | ({"outdated": True} if self._outdated else {})

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        super()._restore(entry, state)
        if entry.get("outdated"):
            warn(
                "This state_dict was taken during a fit, and its fairness correction belongs to earlier weights, so "
                "its gaps may be open. Fit again, or use Trainer.save_checkpoint, which updates the correction first."
            )

    def __getstate__(self) -> dict[str, Any]:
        # Only a copy that has yet to update its correction needs the rows.
        return super().__getstate__() | {"_whole_tasks": self._whole_tasks if self._outdated else {}}
