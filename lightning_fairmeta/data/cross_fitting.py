"""Training a user's estimator so that every row gets its score from a copy that never saw the row's task."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

from lightning_fairmeta.core.codebook import UNKNOWN_GROUP
from lightning_fairmeta.data.problems import check_table
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.features.encoding import Encoder
from lightning_fairmeta.features.estimator import Estimator, EstimatorError, check_finite, reporting_errors
from lightning_fairmeta.features.estimator_inputs import Input, frame_of
from lightning_fairmeta.tables.kinds import Kind

if TYPE_CHECKING:
    from lightning_fairmeta.data.module import EpisodicDataModule

# Each copy then has four fifths of the rows, and scores much as the final one does.
_FOLDS = 5
# In the correlation of scores and labels. A regression gains about 0.001 on its own rows, and a forest 0.3.
_LEAST_OPTIMISM = 0.01


class CrossFit(NamedTuple):
    """An estimator's held-out scores, as columns of the table.

    Attributes:
        data: The same tasks in the same splits. Test tasks have the scores of the final estimator.
        score_columns: The new column of each output, in the order of the classes.
        estimator: The final estimator, which was trained on the training and validation tasks.
    """

    data: "EpisodicDataModule"
    score_columns: list[str]
    estimator: Estimator

    @property
    def reads_group(self) -> bool:
        """Whether the estimator takes a protected column."""
        protected = set(map(str, self.data.task_table.roles.sensitive))
        return any(str(column.name) in protected for column in self.estimator.inputs)


def check_estimator(estimator: Any) -> None:
    """Refuse what cannot be trained."""
    if isinstance(estimator, type):
        raise InputError(f"estimator= must be an object, but is a class. Give {estimator.__name__}().")
    if not hasattr(estimator, "fit"):
        raise InputError(
            f"estimator= needs a method fit, which a {type(estimator).__name__} has not. For a model that is trained "
            "elsewhere, add its scores to the table and give score_column=."
        )


def cross_fit(estimator: Any, data: "EpisodicDataModule", group_aware: bool = False) -> CrossFit:
    """Train copies of an estimator on folds of the tasks, and one on all but the test tasks.

    With ``group_aware``, an estimator that cannot be fitted without the protected columns gets those too.
    """
    check_estimator(estimator)
    table = data.task_table
    rows = data.task_set.rows_to_learn_from(["train", "val"])
    num_tasks = len(np.unique(table.tasks[rows]))
    if num_tasks < 2:
        raise InputError(
            "An estimator needs two tasks or more, so that one can be held out. Check task= and test_tasks=."
        )
    if not table.kinds:
        raise InputError(
            f"No feature is left for the estimator: the table's columns are {quoted(table.frame.columns)}."
        )
    if data.check:
        check_table(table, table.kinds, rows, ())
    table.features.warn_of_identifiers(used=())

    training, final = _train_final(estimator, table, rows, group_aware)
    final_scores = final.run(training.features(np.arange(len(table.frame))))
    scores = final_scores.copy()
    for trained, held_out in GroupKFold(min(_FOLDS, num_tasks)).split(rows, groups=table.tasks[rows]):
        fold_estimator = training.fit(rows[trained])
        scores[rows[held_out]] = fold_estimator.run(training.features(rows[held_out]))
    check_finite(np.c_[scores, final_scores], table.frame.index)
    targets = table.targets[rows]
    optimism = _correlation(final_scores[rows], targets) - _correlation(scores[rows], targets)
    final = replace(final, memorises=bool(optimism > _LEAST_OPTIMISM))

    names = ["<estimator>"] if scores.shape[1] == 1 else [f"<estimator: {name}>" for name in table.labels.class_names]
    scored = data.with_settings()
    scored.task_table = table.with_scores(dict(zip(names, scores.T, strict=True)))
    return CrossFit(scored, names, final.probed())


def _correlation(scores: np.ndarray, targets: np.ndarray) -> float:
    """Correlate scores of (rows, outputs) with the labels, or with an indicator of each class."""
    outcomes = targets[:, None] if scores.shape[1] == 1 else targets[:, None] == np.arange(scores.shape[1])
    scores = scores - scores.mean(0)
    outcomes = outcomes - outcomes.mean(0)
    return float((scores * outcomes).sum() / (np.linalg.norm(scores) * np.linalg.norm(outcomes) or 1))


class _Training:
    """Trains copies of an estimator on some rows of a table. The columns are described from ``rows`` alone."""

    def __init__(self, estimator: Any, table: TaskTable, rows: np.ndarray, with_group: bool) -> None:
        self.estimator = estimator
        self.table = table
        self.inputs = _inputs(table, rows, with_group)
        cells = table.features.as_written
        headers = {str(header): header for header in cells.columns}
        values = [column.read(cells[headers[str(column.name)]], table.notation) for column in self.inputs]
        self.frame = frame_of(self.inputs, values)

    def features(self, rows: np.ndarray) -> pd.DataFrame:
        return self.frame.iloc[rows].reset_index(drop=True)

    def fit(self, rows: np.ndarray) -> Estimator:
        """Train a copy. Its classes are numbered from 0 without a gap, as some libraries demand."""
        labels = self.table.labels
        targets = self.table.targets[rows]
        classes = []
        if not labels.is_amount:
            present, targets = np.unique(targets, return_inverse=True)
            classes = np.isin(np.arange(labels.num_classes), present).tolist()
            if len(present) < 2:
                raise InputError(
                    f"Without some of the tasks, the others hold only one class of {labels.column!r}, so the "
                    "estimator cannot be tried on unseen tasks. Add tasks, or check task= and target=."
                )
        frame = self.features(rows)
        with reporting_errors(self.estimator, "fit", frame):
            fitted = clone(self.estimator, safe=False)
            fitted.fit(frame, targets)
        return Estimator(self.inputs, _method_of(fitted, labels.is_amount), classes, fitted=fitted)


def _train_final(estimator: Any, table: TaskTable, rows: np.ndarray, group_aware: bool) -> tuple[_Training, Estimator]:
    """Train on all the rows, and without the protected columns if that works."""
    training = _Training(estimator, table, rows, with_group=False)
    try:
        return training, training.fit(rows)
    except EstimatorError as error:
        if not group_aware:
            raise
        training = _Training(estimator, table, rows, with_group=True)
        try:
            return training, training.fit(rows)
        except EstimatorError as second:
            raise InputError(f"{error} With the protected column it fails too. {second.cause}.") from error.__cause__


def _method_of(fitted: Any, is_amount: bool) -> str:
    methods = ["predict"] if is_amount else ["predict_proba", "decision_function"]
    for method in methods:
        if hasattr(fitted, method):
            return method
    way_out = "Give a regressor" if is_amount else "Give a classifier, or target_type='continuous' for a number"
    raise InputError(f"The {type(fitted).__name__} has no method {' or '.join(methods)}. {way_out}.")


def _inputs(table: TaskTable, rows: np.ndarray, with_group: bool) -> list[Input]:
    """Describe the features, and if asked the protected columns, in the table's order."""
    features = table.features
    kinds = table.kinds
    features.check_categories(kinds)
    fitted = features.fit_encoder(kinds, rows)
    columns: dict[Any, Any] = dict(zip(kinds, fitted.columns, strict=True))
    if with_group:
        protected: dict[Any, Kind] = dict.fromkeys(table.roles.sensitive, "category")
        unknown = {name: [*UNKNOWN_GROUP, *table.roles.missing.get(name, ())] for name in protected}
        columns |= zip(protected, Encoder.fit(table.frame, protected, rows, unknown).columns, strict=True)
    return [
        Input.fit(columns[name], cells.iloc[rows], table.notation, table.roles.kinds.get(name) == "category")
        for name, cells in features.as_written.items()
        if name in columns
    ]
