"""The correction over the scores of any model."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_fairmeta.core.capacities import Capacities
from lightning_fairmeta.core.codebook import find_columns
from lightning_fairmeta.core.sums import Criterion
from lightning_fairmeta.correction import remarks
from lightning_fairmeta.correction.aim import Aim, MissCost
from lightning_fairmeta.correction.proxies import Proxies, check_proxies, proxy_inputs, read_proxies
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.correction.score_checks import (
    FOR_A_COLUMN,
    FOR_AN_ESTIMATOR,
    check_score_column,
    check_scores,
    check_varies,
    score_names,
)
from lightning_fairmeta.correction.scores import CorrectedScores
from lightning_fairmeta.correction.tradeoff import SITE_ROWS, EarlierTasks, Plan
from lightning_fairmeta.data.cross_fitting import CrossFit, check_estimator, cross_fit
from lightning_fairmeta.errors import InputError, check_flags, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.features.scores import ScoreColumn, read_scores
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.serving.adapted import AdaptedTasks
from lightning_fairmeta.serving.adapted_model import AdaptedModel
from lightning_fairmeta.serving.adapting import Adapted, Learned
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.files import write_model
from lightning_fairmeta.serving.review import Review
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.training_rows import TrainingRows
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.reading import TableLike

if TYPE_CHECKING:
    from lightning_fairmeta.data.module import EpisodicDataModule

_SPLITS = ("train", "val")


class _FitRows(NamedTuple):
    """What a fit leaves in memory for `tradeoff` and `review`. No file, pickle or copy holds it.

    Attributes:
        data: As it was given, while ``encoded`` has the scores that the correction learned from.
    """

    data: "EpisodicDataModule"
    encoded: "EpisodicDataModule"
    earlier: EarlierTasks
    trained: CrossFit | None

    def curve(self, plan: Plan) -> pd.DataFrame:
        extended: list[Rows] = []
        for split in _SPLITS:
            extended += self.encoded.extended_tasks(split, plan.aims[0].rows_of_a_task, plan.rows_of_a_task)
        return self.earlier.curve(plan, extended)


class TaskCorrection:
    """Makes the decisions of a model that you already have fair at each new task. It needs no Trainer.

    It calibrates your model's score to a logit, and decides:

        logit > threshold + multipliers . (q(x) - the group's share)

    where q(x) is the chance that the row is in a group, estimated from its features. Earlier tasks show which
    multipliers close the gap, and how far tasks differ. A new task's rows then move them, as far as there are enough.

    Args:
        score_column: In place of an estimator, a column of numbers that rise with the chance of the positive label,
            such as probabilities, logits or points. They must come from a model that did not train on these rows.
            For a number it holds predictions.
            For classes, give a column for each: a mapping from class to column, or a list. A list is matched
            by name where each column is named for a class, and is otherwise in the classes' sorted order.
        criterion: Which rates of positive decisions must agree between the groups.
        max_gap: The largest difference between two groups' rates that is acceptable at a task.
        group_aware: Use the protected column to predict, in place of the features. The gap then costs less accuracy,
            where the law allows it.
        estimator: Anything with scikit-learn's ``fit`` and ``predict_proba``, ``decision_function`` or, for a number,
            ``predict``. Copies of it are trained on the table's features, and the models then take raw rows.
        min_ratio: Bound the impact ratio, such as by 0.8, in place of max_gap. For demographic parity only.
        capacity: Select this share of each task's rows, such as 0.15. Adapting can give a task another.
        miss_cost: The cost of a missed positive, in false alarms. With balanced, both labels weigh the same in all,
            which suits a rare outcome.
        adverse: The positive label is the bad outcome, so the impact ratio is of the other decision. min_ratio then
            bounds the ratios of both decisions.
        proxies: The only columns from which the group may be estimated. By default all features and the score. A list
            leaves the score out too unless it names it, since a score carries the columns that it was made from.

    Examples:
        >>> from lightning_fairmeta import EpisodicDataModule
        >>> data = EpisodicDataModule("adult-occupation", test_tasks=["Sales"])
        >>> fair = TaskCorrection("education-num", group_aware=True).fit(data, verbose=False)
        >>> rows = data.rows_of("Sales")
        >>> fair.adapt(rows[:20], unlabelled=rows[20:1000]).forecast().rows
        1000
    """

    def __init__(
        self,
        score_column: str | int | Sequence[str | int] | Mapping[Any, str | int] | None = None,
        criterion: Criterion = "demographic_parity",
        max_gap: float = 0.02,
        group_aware: bool = False,
        *,
        estimator: Any = None,
        min_ratio: float | None = None,
        capacity: float | None = None,
        miss_cost: MissCost = 1.0,
        adverse: bool = False,
        proxies: Proxies = None,
    ) -> None:
        if (score_column is None) == (estimator is None):
            raise InputError("Give either score_column=, the column of your model's scores, or estimator=.")
        if estimator is None:
            check_score_column(score_column)
        else:
            check_estimator(estimator)
        check_flags(group_aware=group_aware)
        self.score_column = score_column
        self.estimator = estimator
        self.group_aware = bool(group_aware)
        self.proxies = read_proxies(proxies)
        self.aim = Aim.checked(criterion, max_gap, min_ratio, adverse, capacity, miss_cost)
        self._fitted: tuple[Learned, CorrectedScores] | None = None
        self._rows: _FitRows | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": None}

    def __repr__(self) -> str:
        scorer = repr(self.score_column) if self.estimator is None else type(self.estimator).__name__
        return f"<TaskCorrection of {scorer}: {self.aim.criterion}, {self.aim.bound}>"

    @property
    def fitted(self) -> tuple[Learned, CorrectedScores]:
        if self._fitted is None:
            raise InputError("The correction has not been fitted. Call fit, or load a saved one.")
        return self._fitted

    @property
    def estimator_(self) -> Any:
        """The estimator as fitted on the training and validation tasks, or None for a score column. `load` needs it."""
        learned, _ = self.fitted
        estimator = learned.schema.estimator
        return estimator.fitted if estimator else None

    @property
    def multipliers(self) -> Tensor:
        """The multipliers of a task without rows, one for each constraint. A sign says which group is held back."""
        _, scores = self.fitted
        return scores.correction.rule.multipliers.float()

    def _parts(self, schema: Schema, seen_tasks: SeenTasks) -> tuple[Learned, CorrectedScores]:
        aim = self.aim.for_label(schema.label_type)
        architecture = Architecture(
            "TaskCorrection",
            [],
            self.group_aware,
            aim.criterion,
            corrected=True,
            adverse=aim.adverse,
            reads_scores=True,
        )
        assert schema.feature_shape is not None
        scores = CorrectedScores(schema.feature_shape[0], schema.num_groups, aim, self.group_aware)
        return Learned(schema, architecture, seen_tasks, self._adapt_to, capacity=aim.capacity), scores

    def _fit_schema(self, data: "EpisodicDataModule", score_column: Any) -> Schema:
        """Encode the features, unless the group is known and no estimator reads them, and then the calibrated score."""
        table = data.task_table
        roles = table.roles
        names = find_columns(table.frame, score_names(score_column, table.labels), "score_column=")
        if taken := [name for name in names if name in (*roles.task, roles.target, *roles.sensitive)]:
            raise InputError(f"score_column={taken[0]!r} is also the task, the label or the protected column.")
        check_proxies(self.proxies, [*table.kinds, *names])
        rows = data.task_set.rows_to_learn_from(_SPLITS)
        labels = table.labels.learned_on(table.targets[data.task_set.rows_to_learn_from(["train"])])
        scores = np.stack([read_scores(table.frame[name], table.notation)[rows] for name in names], axis=1)
        targets = labels.from_users(table.targets[rows])
        advice = FOR_A_COLUMN if self.estimator is None else FOR_AN_ESTIMATOR
        check_varies(scores, names, advice)
        if data.check:
            tasks = np.array(table.task_names, dtype=object)[table.tasks[rows]]
            check_scores(scores, targets, tasks, names, labels, advice)
        curves = regression_for(labels).calibrate_scores(scores, targets)
        columns = [
            ScoreColumn(str(name), "number", knots.tolist(), logits.tolist())
            for name, (knots, logits) in zip(names, curves, strict=True)
        ]
        has_features = not self.group_aware or self.estimator is not None
        kinds = {other: kind for other, kind in table.kinds.items() if other not in names} if has_features else {}
        return data.task_set.fit_schema(rows, kinds, columns, labels)

    def fit(
        self, data: "TableLike | EpisodicDataModule", *, verbose: bool = True, check: bool = True, **options: Any
    ) -> "TaskCorrection":
        """Learn from the training and validation tasks, and return the correction itself.

        Args:
            data: The earlier tasks' rows: a DataFrame, a path or an `EpisodicDataModule`.
            verbose: Print what the group is estimated from, who gains and loses, and what to expect at a new task.
            check: Refuse scores that are shuffled, reversed or of their model's own training rows, and a rule that is
                no better than a constant or leaves most of the gap. ``check=False`` on ``data`` turns it off too.
            options: For a plain table, ``task``, ``target``, ``sensitive`` and any other arguments of
                `EpisodicDataModule`, such as ``positive`` and ``drop``. No task is held out for a test by default.
        """
        check_flags(check=check)
        data = _as_module(data, options)
        data.prepare_data()
        if not check:
            data = data.with_settings(check=False)
        learned, scores, rows = self._learn(data)
        if data.check and scores.refusal:
            raise InputError(f"{scores.refusal} To keep such a rule, give check=False.")
        warn(*remarks.about_cost(scores.correction.forecaster(), self.group_aware))
        self._fitted = learned, scores
        self._rows = rows
        if verbose:
            self.print_outlook()
        return self

    def _learn(
        self, given: "EpisodicDataModule", trained: CrossFit | None = None
    ) -> tuple[Learned, CorrectedScores, _FitRows]:
        """Fit the parts, and leave the correction itself as it is. ``trained`` is an earlier fit of the estimator."""
        data = given
        data.setup("predict")
        if data.task_table.dataset is not None:
            raise InputError("TaskCorrection takes its scores from a table's columns, and a data set has none.")
        self.aim.for_label(data.task_table.labels)
        if self.estimator is not None and (trained is None or (trained.reads_group and not self.group_aware)):
            trained = cross_fit(self.estimator, data, self.group_aware)
        score_column: Any = self.score_column
        estimator = None
        if trained:
            data, score_column, estimator = trained
        schema = self._fit_schema(data, score_column)
        encoded = data.encoded_by(schema)
        batches = [batch for split in _SPLITS for batch in encoded.whole_tasks(split, self.aim.rows_of_a_task)]
        learned, scores = self._parts(schema.scored_by(estimator), SeenTasks())
        # The rule learns from an estimator's held-out scores, but rows are known again by its final ones.
        store = encoded.task_set.store(learned.schema)
        for split in _SPLITS:
            learned.seen_tasks.add(split, data.task_table, data.task_set.of(split), store)
        if trained:
            learned = replace(learned, training_rows=TrainingRows.of(data, store, trained.score_columns))
        proxies = None if self.group_aware else proxy_inputs(schema, self.proxies)
        earlier = scores.fit(batches, data.balance_classes, proxies)
        return learned, scores, _FitRows(given, encoded, earlier, trained)

    def print_outlook(self) -> None:
        """Say what to expect at a new task and, after a fit, who gains and who loses."""
        if self._rows:
            print(self.review(), end="\n\n")
        print(self.fitted[1].correction.forecaster().outlook())

    def review(self) -> Review:
        """Return what a fit prints first: its ``proxies``, and its ``changes`` at the earlier tasks."""
        tasks = self._rows_of_fit().encoded.task_set
        learned_from = np.concatenate([tasks.of(split) for split in _SPLITS])
        return Review.of(self.fitted[0], tasks.table, tasks.store(), learned_from)

    def _rows_of_fit(self) -> _FitRows:
        if self._rows is None:
            raise InputError(
                "This needs the earlier tasks' rows, which only a fit leaves in memory and no file holds. Call fit, or "
                "give tradeoff the data of the fit."
            )
        return self._rows

    def tradeoff(
        self,
        data: "TableLike | EpisodicDataModule | None" = None,
        *,
        bounds: Sequence[float] | None = None,
        rows: int = SITE_ROWS,
        labelled: int = 0,
        **options: Any,
    ) -> pd.DataFrame:
        """Show what each of several bounds costs at a new task, without the group at prediction and with it.

        Each earlier task in turn adapts on some of its rows, under what was learned from other tasks, and is scored
        on its other rows. The result has a row for each bound, and one for none, whose ``max_gap`` is infinite.

        Its ``gap`` is the true gap, and ``gap_high`` the upper limit of that. ``changed`` is the share of decisions
        that differ from those without a bound, or for a number the mean difference. ``refused`` says whether a fit is
        likely to refuse that bound.

        Args:
            data: The earlier tasks. By default those of the latest fit. With it, the correction need not be fitted.
            bounds: The values of ``max_gap`` to try, or of ``min_ratio`` where that is the correction's bound.
            rows: How many rows a new task has to adapt on. An earlier task can spare up to half of its own, so the
                result's ``rows`` may be fewer.
            labelled: How many of those have a label.
            options: For a plain table, as in `fit`.
        """
        fit_rows = self._rows_of_fit() if data is None else None
        data = _as_module(fit_rows.data if fit_rows else data, options)
        data.prepare_data()
        plan = Plan.checked(self.aim.for_label(data.task_table.labels), bounds, rows, labelled)
        if fit_rows is None:
            _, _, fit_rows = self._learn(data)
        curves = [fit_rows.curve(plan)]
        other = copy.copy(self)
        other.group_aware = not self.group_aware
        try:
            _, _, of_other = other._learn(data, fit_rows.trained)  # noqa: SLF001 (of this class)
            curves.append(of_other.curve(plan))
        except InputError as error:
            warn(f"The trade-off has no rows for group_aware={other.group_aware}, whose fit is refused. {error}")
        return pd.concat(curves).sort_values("group_aware", kind="stable", ignore_index=True)

    def adapt(
        self,
        rows: TableLike | Rows | None = None,
        unlabelled: TableLike | Rows | None = None,
        *,
        capacity: float | None = None,
        check: bool = True,
        **dialect: Any,
    ) -> AdaptedModel:
        """Give a new task its own model. Threads may call it at once.

        Args:
            rows: The task's labelled rows, with their groups and any score column: a DataFrame or a path.
            unlabelled: More such rows, without labels. The task's gap is measured on them.
            capacity: Select this share of the task's rows, in place of the fit's capacity or ``miss_cost``.
            check: Refuse rows that are plainly unlike those of training.
            dialect: The options of `EpisodicDataModule` that settle an ambiguous file, such as ``decimal=","``.
        """
        return self.fitted[0].adapt(rows, unlabelled, Dialect.of(dialect), check, capacity)

    def adapt_all(
        self,
        rows: TableLike | None = None,
        unlabelled: TableLike | None = None,
        *,
        task: str | int | Sequence[str | int] | None = None,
        capacity: Capacities = None,
        verbose: bool = True,
        check: bool = True,
        **dialect: Any,
    ) -> AdaptedTasks:
        """Give each task of a table the model that `adapt` would. The arguments are those of `PDFM.adapt_all`."""
        return self.fitted[0].adapt_all(rows, unlabelled, task, verbose, Dialect.of(dialect), check, capacity)

    def _adapt_to(self, support: Rows, unlabelled: Rows, capacities: Tensor | None = None) -> Adapted:
        _, scores = self.fitted
        return Adapted(scores.scorer, {}, scores.rules_for(support, unlabelled, capacities))

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the correction as JSON and safetensors, for `load`. ``overwrite`` also replaces another model."""
        learned, scores = self.fitted
        given: Any = self.score_column
        names = given if isinstance(given, str | int | None) else score_names(given, learned.schema.label_type)
        settings = {"score_column": names, "group_aware": self.group_aware, "proxies": self.proxies}
        settings |= self.aim.to_plain()
        description = {
            "correction": settings,
            "schema": learned.schema.to_plain(),
            "seen_tasks": learned.seen_tasks.to_plain(),
        }
        write_model(Path(folder), "correction", description, scores.correction.state_dict(), overwrite)

    @classmethod
    def from_files(
        cls, description: dict[str, Any], tensors: dict[str, Tensor], estimator: Any = None
    ) -> "TaskCorrection":
        """Build what `save` wrote, around the user's fitted estimator if it had one."""
        schema = Schema.from_plain(description["schema"]).with_estimator(estimator)
        fair = cls(**description["correction"], estimator=estimator)
        seen_tasks = SeenTasks.from_plain(description["seen_tasks"])
        learned, scores = fair._parts(schema, seen_tasks)
        scores.correction.load_state_dict(tensors)
        fair._fitted = learned, scores
        return fair


def _as_module(data: Any, options: dict[str, Any]) -> "EpisodicDataModule":
    # It brings Lightning, which a correction that only adapts does not need.
    from lightning_fairmeta.data.module import EpisodicDataModule

    if isinstance(data, EpisodicDataModule):
        if options:
            raise InputError(
                f"The data module has its own settings. Give {next(iter(options))}= to it, and not to fit."
            )
        return data
    if unknown := options.keys() - signature(EpisodicDataModule).parameters.keys():
        raise InputError(
            f"fit takes no {min(unknown)}=. Its options are those of EpisodicDataModule, and a setting of the "
            "correction goes to its constructor."
        )
    settings: dict[str, Any] = {"test_tasks": 0} | options
    return EpisodicDataModule(data, **settings)
