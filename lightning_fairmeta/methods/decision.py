"""The recommended method: a network that scores rows, and a correction that makes its decisions fair."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_fairmeta import _lightning
from lightning_fairmeta.backends.adapter import Adapter, BackendName
from lightning_fairmeta.backends.batched import BatchedNetwork
from lightning_fairmeta.core.sums import Criterion
from lightning_fairmeta.correction import blend, remarks
from lightning_fairmeta.correction.aim import Aim, MissCost
from lightning_fairmeta.correction.prior import Correction, correcting
from lightning_fairmeta.correction.proxies import Proxies, proxy_inputs, read_proxies
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.correction.task_rules import TaskRules
from lightning_fairmeta.correction.tasks import ScoredTasks, with_unknown_groups_midway
from lightning_fairmeta.correction.tradeoff import SITE_ROWS, Plan
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, check_amounts, check_counts, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.constraints import BoundedCovariance
from lightning_fairmeta.functional.episodes import Episodes, Rows, join_rows, map_rows
from lightning_fairmeta.functional.hidden import are_raw
from lightning_fairmeta.functional.networks import Weights, freeze_only
from lightning_fairmeta.functional.primal_dual import InnerLoop, MetaGradient
from lightning_fairmeta.methods import checkpoints, trainer_setup
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.tradeoff import curve_of_scorer
from lightning_fairmeta.methods.weight_average import WeightAverage
from lightning_fairmeta.methods.whole_tasks import WholeTasks
from lightning_fairmeta.serving.adapting import Adapted, Learned
from lightning_fairmeta.serving.review import Review
from lightning_fairmeta.serving.rows import require_table
from lightning_fairmeta.tables import limits

_STEPS_BETWEEN_CHECKS = 50
_STEPS_OF_OWN_NETWORK = 5
_NEEDS_TASKS = "DecisionPDFM measures gaps on whole tasks, so it needs an EpisodicDataModule, not a loader."
_PRIOR = "prior."
# Training does not depend on these, and every fit ends by fitting the correction anew.
_FREE_ON_RESUMING = ("max_gap", "min_ratio", "capacity", "miss_cost", "adverse", "proxies")


class DecisionPDFM(MetaLearner):
    """Gives each task the most accurate decisions whose gap is within ``max_gap``, as far as its rows can show it.

    It learns the chance p(x) of the favourable label, and decides:

        logit p(x) > threshold + multipliers . (q(x) - the group's share)

    where q(x) is the chance that the row is in a group, estimated from its features. The multipliers are solved
    for on the gap in decisions: first over the training tasks, then on a new task's rows, as far as there are
    enough of them. The validation tasks choose when training was best, and how much of a pooled logistic model
    to blend in.

    With several classes it takes the term on the right from each class's logit, and with a number from the prediction.

    A fit whose decisions are no better than a constant, or leave most of the gap, is refused once its checkpoints are
    written. They resume with another bound or operating point. ``check=False`` on the DataModule accepts such a fit.

    Args:
        criterion: Which rates of positive decisions must agree between the groups.
        max_gap: The largest difference between two groups' rates that is acceptable at a task. For a number,
            it is that between their mean predictions, in standard deviations of the training labels.
        group_aware: Use the protected column to predict. The gap then costs less accuracy, where the law allows it.
        network: Maps (rows, ...) to one output a row, or to a logit for each class. By default an MLP.
        encoder: A frozen module from a batch of items to (rows, width). It runs once for each item of
            ``from_dataset``, and the network and the model of the group work on its output.
        hidden: The widths of the default network's hidden layers.
        inner_steps: Gradient steps of the whole network on a task's labelled rows, through which it is meta-learned.
            By default those of a checkpoint that is loaded, and else 5 for a network of your own. The default network
            takes none, since on tables they add nothing to the task's own linear head.
        inner_lr: Their step size.
        meta_lr: Adam's step size for the shared weights.
        weight_decay: Adam's decoupled weight decay.
        first_order: Do not differentiate through the inner gradients.
        max_grad_norm: Clip the meta-gradient to this norm.
        backend: How the inner loop runs, with the same results. auto takes the fused CPU kernel where it applies.
        min_ratio: Bound the impact ratio, such as by 0.8, in place of max_gap. For demographic parity only.
        capacity: Select this share of each task's rows, such as 0.15. Adapting can give a task another.
        miss_cost: The cost of a missed positive, in false alarms. With balanced, both labels weigh the same in all,
            which suits a rare outcome.
        adverse: The positive label is the bad outcome. The impact ratio is then of the other decision, and min_ratio
            bounds the ratios of both.
        proxies: The only columns from which the group may be estimated. By default all features. The network still
            sees the others.

    Examples:
        >>> from pytorch_lightning import Trainer
        >>> from lightning_fairmeta import EpisodicDataModule
        >>> model = DecisionPDFM("equalized_odds")
        >>> Trainer(max_steps=2, devices=1, barebones=True).fit(model, EpisodicDataModule("adult-occupation"))
        >>> model.multipliers.shape
        torch.Size([2])
    """

    learns_from = ("train", "val")
    task_size_cap = 1000
    prior: Correction
    _zeros: Tensor

    def __init__(
        self,
        criterion: Criterion = "demographic_parity",
        max_gap: float = 0.02,
        group_aware: bool = False,
        *,
        network: nn.Module | None = None,
        encoder: nn.Module | None = None,
        hidden: Sequence[int] = (40, 40),
        inner_steps: int | None = None,
        inner_lr: float = 0.02,
        meta_lr: float = 0.001,
        weight_decay: float = 0.5,
        first_order: bool = False,
        max_grad_norm: float | None = None,
        backend: BackendName = "auto",
        min_ratio: float | None = None,
        capacity: float | None = None,
        miss_cost: MissCost = 1.0,
        adverse: bool = False,
        proxies: Proxies = None,
    ) -> None:
        super().__init__(network, None, hidden, group_aware, meta_lr, max_grad_norm, weight_decay, encoder=encoder)
        self.aim = Aim.checked(criterion, max_gap, min_ratio, adverse, capacity, miss_cost)
        self._follows_checkpoint = inner_steps is None
        if inner_steps is None:
            inner_steps = 0 if network is None else _STEPS_OF_OWN_NETWORK
        check_counts(0, inner_steps=inner_steps)
        check_amounts(inner_lr=inner_lr)
        self.proxies = read_proxies(proxies)
        self.save_hyperparameters(ignore=["network", "encoder"])
        self.hparams.update(proxies=self.proxies, inner_steps=inner_steps)
        self._keep_plain_hparams()
        self.architecture = replace(self.architecture, criterion=criterion, corrected=True, adverse=bool(adverse))
        self.adapter = Adapter(backend)
        self._loop = InnerLoop(
            int(inner_steps), primal_steps=1, lr=float(inner_lr), dual_lr=0.0, first_order=first_order
        )
        self._tasks: WholeTasks = None  # type: ignore[assignment]
        self._corrected_for: Tensor | None = None
        self._refusal: str | None = None
        self._data: EpisodicDataModule | None = None

    @property
    def multipliers(self) -> Tensor:
        """The meta-learned multipliers, one for each constraint. Their sign says which group they hold back.

        During a fit they are those of the latest validation or checkpoint.
        """
        return self.prior.rule.multipliers.to(self._zeros)

    def _schema_of_loader(self, with_shape: bool = False) -> Schema:
        raise InputError(_NEEDS_TASKS)

    def _build(self, schema: Schema) -> None:
        if self.aim.criterion == "equalized_odds":
            advice = "Join rare groups, or choose another criterion."
            limits.check_limit(schema.num_groups, limits.GROUPS_FOR_ODDS, "groups for equalized odds", advice)
        self.aim = self.aim.for_label(schema.label_type)
        super()._build(schema)
        self._reset_correction()
        self.average = WeightAverage(self.network)
        constraint = BoundedCovariance(0.0, "logit", schema.num_groups)
        self._loop = replace(self._loop, constraint=constraint, label_type=schema.label_type)
        weight = next(self.network.parameters())
        self.register_buffer(
            "_zeros", weight.new_zeros(schema.num_constraints * schema.label_type.num_outputs), persistent=False
        )

    def _reset_correction(self) -> None:
        inputs = self.architecture.count_rule_inputs(self.schema)
        correction = regression_for(self.schema.label_type).correction
        # It is no submodule, so that it stays on the CPU in float64 wherever the model goes.
        with correcting():
            vars(self)["prior"] = correction(inputs, self.schema.num_groups, self.aim, self.architecture.group_aware)
        self.prior.rule.reads_hidden_layer = self.architecture.hidden_layer is not None

    # The scorer, which is trained free of the constraint: its multipliers stay 0

    def _adapt_scorer(self, scorer: nn.Module, support: Rows) -> Weights:
        return self.adapter.adapt(scorer, self._loop, support, self._zeros)

    def _scorer(self, best: bool = True) -> nn.Module:
        """Give a copy that adapts the layers which training did, since the correction was fitted for that."""
        return freeze_only((self.average.chosen if best else self.average.current)(self.network), self._frozen)

    def _begin_fit(self) -> None:
        super()._begin_fit()
        if (data := self._episodic_data()) is None:
            raise InputError(_NEEDS_TASKS)
        proxies = proxy_inputs(self.schema, self.proxies)
        self._data = data
        training, validation = (
            [Episodes(*map(self._network_rows, batch)) for batch in data.whole_tasks(split, self.aim.rows_of_a_task)]
            for split in self.learns_from
        )
        users_network = self.architecture.users_network
        tasks = WholeTasks(training, validation, data.balance_classes, proxies, data.check, users_network)
        if are_raw(training[0].query.features) and not self.architecture.group_aware:
            self._read_hidden_layer(training[0].query.features[:1, :2])
        else:
            tasks.fit_to_features(self.prior)
        self._tasks = tasks
        # The validation tasks may be others than those on which the best weights were chosen, or there may be none.
        if self.average.has_best:
            self.average.rescore(self._validation_loss(self._scorer()) if validation else None)
        self._corrected_for = None

    def _read_hidden_layer(self, some_features: Tensor) -> None:
        """Have the correction work on what the network makes of tokens or pixels."""
        scorer = BatchedNetwork(self._scorer(), self.schema.label_type, with_hidden_layer=True)
        _, hidden = scorer.score_with_features({}, some_features.to(self.device))
        self.architecture = replace(self.architecture, hidden_layer=hidden.shape[2])
        self._reset_correction()

    def _begin_training(self) -> None:
        super()._begin_training()
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if _lightning.is_one_of(callback, *trainer_setup.CHANGE_WEIGHTS):
                warn(
                    f"{type(callback).__name__} does not do its job on DecisionPDFM, which scores with the best of its "
                    "own running averages of the weights. Leave it out."
                )

    def _connect(self) -> None:
        super()._connect()
        self.average.cover(self.network)
        self._start_backend(self.adapter, self._loop)

    def _meta_gradient(self, episodes: Episodes) -> MetaGradient:
        return self.adapter.backend.meta_gradient(episodes, self._zeros)

    def _expect(self, episodes: Episodes) -> None:
        self.adapter.begin(episodes, self._zeros)

    def _update(self, meta: MetaGradient) -> None:
        self._descend(meta.gradient)
        self.average.update(self.network)
        # By the step and not by the epoch, so that where a run was stopped and resumed has no effect.
        if self._tasks.validation and self.global_step % _STEPS_BETWEEN_CHECKS == 0:
            self.average.offer(self._validation_loss(self._scorer(best=False)))

    def _validation_loss(self, scorer: nn.Module) -> Tensor:
        total = self._zeros.new_zeros(())
        for support, query in (batch.to(self.device) for batch in self._tasks.validation):
            weights = self._adapt_scorer(scorer, support)
            logits = BatchedNetwork(scorer, self.schema.label_type).score(weights, query.features)
            total += blend.validation_loss(logits, query.targets, query.mask, self.schema.label_type)
        return total

    def _constraint_figures(self, violations: Tensor) -> dict[str, Tensor]:
        return {"multiplier": self.prior.rule.multipliers.abs().max().float()}

    # The correction

    def _scored(self, scorer: nn.Module, weights: Weights, *parts: Rows) -> ScoredTasks:
        """Score each task's support rows, which come first, and its other rows with its adapted weights."""
        rows = join_rows((map_rows(part, Tensor.cpu) for part in parts), dim=1)
        rows = with_unknown_groups_midway(rows, self.prior.rule)
        batched = BatchedNetwork(scorer, self.schema.label_type, self.prior.rule.reads_hidden_layer)
        with torch.autocast(self.device.type, enabled=False):
            logits, features = batched.score_with_features(weights, rows.features.to(self.device))
        if self.prior.rule.reads_hidden_layer:
            rows = rows._replace(features=features.cpu())
        return ScoredTasks(rows, logits.cpu().double(), parts[0].mask.shape[1])

    @property
    def _outdated(self) -> bool:
        """Whether the scorer has changed since the correction was fitted, by a step or by a callback."""
        if self._tasks is None:
            return False
        return self._corrected_for is None or not self._corrected_for.equal(self.average.chosen_vector.cpu())

    def fit_correction(self) -> None:
        """Bring the correction up to date with the scorer. It depends on that and on the whole tasks alone.

        This costs as much as hundreds of steps, so it waits until the model is evaluated, adapted or saved.
        """
        if not self._outdated:
            return
        self._check_finite()
        scorer = self._scorer()
        scored = []
        with correcting(), torch.autocast(self.device.type, enabled=False):
            for batch in self._tasks.training + self._tasks.validation:
                weights = self._adapt_scorer(scorer, batch.to(self.device).support)
                scored.append(self._scored(scorer, weights, *batch))
        is_trained = bool(self.average.steps >= _STEPS_BETWEEN_CHECKS)
        self._refusal = self._tasks.fit(self.prior, scored, is_trained)
        self._corrected_for = self.average.chosen_vector.cpu()

    def _adapt_to(self, support: Rows, unlabelled: Rows, capacities: Tensor | None = None) -> Adapted:
        self.fit_correction()
        scorer = self._scorer()
        support = self._on_device(support)
        weights = self._adapt_scorer(scorer, support)
        with correcting():
            scored = self._scored(scorer, weights, support, self._network_rows(unlabelled))
        return Adapted(scorer, weights, TaskRules(self.prior, scored, capacities))

    def _learned(self) -> Learned:
        self.fit_correction()
        return replace(super()._learned(), refusal=self._refusal, capacity=self.aim.capacity)

    def _end_training(self) -> None:
        # This replaces the base class's check, whose figures are of the scorer without its correction.
        self.fit_correction()

    def _end_fit(self) -> None:
        # A run that had no step left to take never reaches _end_training.
        super()._end_fit()
        self.fit_correction()
        self._tasks = None  # type: ignore[assignment]

    def _report_fit(self) -> None:
        # Not earlier, so that every callback has finished and no checkpoint is lost.
        if self._refusal:
            raise InputError(
                f"{self._refusal} The training is not lost: a checkpoint of it resumes with another max_gap, "
                "min_ratio, capacity or miss_cost, and adapt takes it as it is with check=False."
            )
        warn(*remarks.about_cost(self.prior.forecaster(), self.architecture.group_aware))
        # In a notebook, printing while rich's bar is open recurses without end.
        if self.fitted and self.trainer.progress_bar_callback and self.trainer.is_global_zero:
            self.print_outlook()

    def print_outlook(self) -> None:
        """Say what to expect at a new task and, after a fit on a table, who gains and who loses."""
        self.fit_correction()
        if self._data is not None and self.schema.encoder:
            print(self.review(), end="\n\n")
        print(self.prior.forecaster().outlook())

    def review(self, data: EpisodicDataModule | None = None) -> Review:
        """Return what a fit prints first: its ``proxies``, and its ``changes`` at the earlier tasks."""
        learned = self._learned()
        require_table(self.schema)
        tasks = self._data_or_latest(data).task_set
        learned_from = np.concatenate([tasks.of(split) for split in self.learns_from])
        return Review.of(learned, tasks.table, tasks.store(self.schema), learned_from)

    def tradeoff(
        self,
        data: EpisodicDataModule | None = None,
        *,
        bounds: Sequence[float] | None = None,
        rows: int = SITE_ROWS,
        labelled: int = 0,
    ) -> pd.DataFrame:
        """Show what each of several bounds costs, as `TaskCorrection.tradeoff` does, and with the same arguments.

        The network stays as it is, and is judged on the validation and test tasks. One that was trained with
        ``group_aware=True`` cannot do without the group, and so has only the rows with it.
        """
        learned = self._learned()
        if self.architecture.hidden_layer:
            raise InputError("A trade-off cannot be drawn from tokens or pixels. Fit with a pretrained encoder=.")
        plan = Plan.checked(self.aim, bounds, rows, labelled)
        scorer = self._scorer()

        def score(support: Rows, whole: Rows) -> Tensor:
            weights = self._adapt_scorer(scorer, self._on_device(support))
            scored = self._scored(scorer, weights, self._network_rows(whole))
            logits = self.prior.rule.uncorrected(
                scored.rows.features.flatten(0, 1), scored.network_logits.flatten(0, 1)
            )
            return logits.view_as(scored.network_logits)

        return curve_of_scorer(learned, score, self._data_or_latest(data), plan, self.proxies)

    def _data_or_latest(self, data: Any) -> EpisodicDataModule:
        data = self._data if data is None else data
        if not isinstance(data, EpisodicDataModule):
            raise InputError("A checkpoint holds no rows. Give the EpisodicDataModule of the fit as data=.")
        return data

    # Checkpoints and copies

    def _structure(self) -> dict[str, Any]:
        # At their defaults the newer settings are None, as they are in a checkpoint that lacks them.
        settings = self.aim.to_plain() | {"miss_cost": None if self.aim.miss_cost == 1 else self.aim.miss_cost}
        settings["proxies"] = self.proxies
        return super()._structure() | settings | {"adverse": self.aim.min_ratio and self.aim.adverse}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.fit_correction()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.schema:
            destination.update(self.prior.state_dict(prefix=prefix + _PRIOR))

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *errors: Any
    ) -> None:
        if self.schema:
            keys = [key for key in state if key.startswith(prefix + _PRIOR)]
            stored = {key.removeprefix(prefix + _PRIOR): state.pop(key) for key in keys}
            if stored:
                self.prior.load_state_dict(stored)
            else:
                missing += self.prior.state_dict(prefix=prefix + _PRIOR)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *errors)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        keys = super().load_state_dict(state_dict, *args, **kwargs)
        if self.schema:
            self._corrected_for = self.average.chosen_vector.cpu()
        return keys

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A callback may have put its own version there, but the correction belongs to this model's average.
        state = self.state_dict()
        given = checkpoint["state_dict"]
        for key in [key for key in state if key.startswith("network.")]:
            del state[key]
        state.update({key: tensor for key, tensor in given.items() if key.startswith("network.")})
        checkpoint["state_dict"] = state
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _lightning.is_fitting(self):
            checkpoint.update(checkpoints.up_to_date(checkpoint))
            entry = checkpoint[checkpoints.KEY]
            settings = {name: value for name, value in self._structure().items() if name in _FREE_ON_RESUMING}
            checkpoint[checkpoints.KEY] = entry | {"structure": entry["structure"] | settings}
        super().on_load_checkpoint(checkpoint)

    def _checkpoint_entry(self) -> dict[str, Any]:
        return super()._checkpoint_entry() | {
            "averaged": self.average.names,
            "refusal": self._refusal,
            "inner_steps": self._loop.steps,
            "hidden_layer": self.architecture.hidden_layer,
        }

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        self.architecture = replace(self.architecture, hidden_layer=entry.get("hidden_layer"))
        super()._restore(entry, state)
        self.average = WeightAverage(self.network, entry["averaged"])
        self._corrected_for = None
        self._refusal = entry["refusal"]
        if self._follows_checkpoint:
            self._loop = replace(self._loop, steps=entry["inner_steps"])
            self.hparams["inner_steps"] = entry["inner_steps"]

    def __getstate__(self) -> dict[str, Any]:
        # Only a copy that has yet to update its correction needs the rows.
        return super().__getstate__() | {"_tasks": self._tasks if self._outdated else None, "_data": None}
