"""A user's fitted estimator as the source of the rows' scores. It is recognised by its outputs, and never stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import find_columns
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.features.estimator_inputs import Input, frame_of
from lightning_fairmeta.tables.dialect import Notation

_PROBES = 256
# These go along with every batch, where they add next to nothing to the cost of a call.
_PROBES_OF_A_BATCH = 32
# In standard deviations of the scores, and relative to one. Both are well above the rounding of float32.
_TOLERANCE = 1e-5
_RELATIVE_TOLERANCE = 1e-6
_MOST_NAMED = 20
_NOT_GIVEN = (
    "These rules were made for an estimator, which their files do not hold. In Python, hand back the correction's "
    "estimator_ with load(folder, estimator=...). For the shell, fit the correction on a score column instead."
)
_ANOTHER = (
    "This is not the estimator that the rules were made for: {}. Give the correction's own estimator_, as it was when "
    "fit ended. For a retrained one, fit the correction again."
)


class EstimatorError(InputError):
    """The user's estimator raised an error, which is this one's ``__cause__``."""

    @property
    def cause(self) -> str:
        return _described(self.__cause__)


def _described(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}"


@contextmanager
def reporting_errors(estimator: Any, doing: str, frame: pd.DataFrame) -> Iterator[None]:
    """Report an error of the user's estimator with its cause, and with the columns that it was given."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        columns = ", ".join(f"{name!r} ({dtype})" for name, dtype in frame.dtypes.iloc[:_MOST_NAMED].items())
        more = f" and {frame.shape[1] - _MOST_NAMED:,} more" if frame.shape[1] > _MOST_NAMED else ""
        raise EstimatorError(
            f"The {type(estimator).__name__} failed to {doing}. {_described(error)}. It was given the table's "
            f"features, which are {columns}{more}. Change the estimator, or those with drop= and kinds=."
        ) from error


@dataclass(frozen=True)
class Estimator:
    """Scores a table's rows. A probe is a made-up row, with independent draws from each column's levels.

    Attributes:
        method: The estimator's method that gives the scores.
        classes: For each class of the label, whether the estimator was trained on it. Empty for a number.
        memorises: Whether it scores its own training rows better than others.
        probes: The numbers of those probes that the estimator could score, and ``answers`` its scores of them.
        fitted: The user's object, or None where it has not been handed back.
    """

    inputs: list[Input]
    method: str
    classes: list[bool]
    memorises: bool = True
    probes: list[int] = field(default_factory=list)
    answers: list[list[float]] = field(default_factory=list)
    fitted: Any = field(default=None, compare=False, repr=False)

    def run(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the scores of (rows, outputs) for the estimator's own DataFrame."""
        with reporting_errors(self.fitted, "score the rows", frame):
            output = np.asarray(getattr(self.fitted, self.method)(frame), dtype=float).reshape(len(frame), -1)
            if len(self.classes) <= 2:
                return output[:, -1:]
            if output.shape[1] == 1:
                output = np.c_[-output, output]
            scores = np.zeros((len(frame), len(self.classes)))
            if self.method == "decision_function":
                scores += output.min(1, keepdims=True)
            scores[:, self.classes] = output
            return scores

    def scores(self, table: pd.DataFrame, notation: Notation) -> np.ndarray:
        """Score a table's rows, and refuse if the estimator has changed since the rules were made."""
        if self.fitted is None:
            raise InputError(_NOT_GIVEN)
        headers = find_columns(table, [column.name for column in self.inputs], "the estimator's inputs")
        values = [
            np.concatenate([probes[:_PROBES_OF_A_BATCH], column.read(table[header], notation)])
            for column, header, probes in zip(self.inputs, headers, self._probe_values, strict=True)
        ]
        num_probes = len(values[0]) - len(table)
        answers, scores = np.split(self.run(frame_of(self.inputs, values)), [num_probes])
        self._check_answers(answers)
        check_finite(scores, table.index)
        return scores

    @cached_property
    def _probe_values(self) -> list[np.ndarray]:
        return self._made_up(self.probes)

    def _made_up(self, probes: Sequence[int]) -> list[np.ndarray]:
        # Unlike that of a Generator, NumPy promises never to change this stream.
        draws = np.random.RandomState(0).random_sample((max(probes) + 1, len(self.inputs)))[list(probes)]
        return [column.made_up(uniforms) for column, uniforms in zip(self.inputs, draws.T, strict=True)]

    def _answers_to(self, probes: Sequence[int]) -> np.ndarray:
        return self.run(frame_of(self.inputs, self._made_up(probes)))

    def probed(self) -> "Estimator":
        """Record the estimator's scores of the probes, by which it is recognised later."""
        probes = list(range(_PROBES))
        try:
            answers = dict(zip(probes, self._answers_to(probes), strict=True))
        except EstimatorError:
            # A pipeline may refuse cells that no real row has together, such as an end before its start.
            answers = {}
            for probe in probes:
                with suppress(EstimatorError):
                    answers[probe] = self._answers_to([probe])[0]
            if not answers:
                raise
        finite = {probe: scores.tolist() for probe, scores in answers.items() if np.isfinite(scores).all()}
        probed = replace(self, probes=list(finite), answers=list(finite.values()))
        if not finite or _differ(self._answers_to(probed.probes[:_PROBES_OF_A_BATCH]), probed.answers).any():
            raise InputError(
                f"The {type(self.fitted).__name__} does not give a row the same finite score each time, so no rule "
                "would hold. Take out any step that is random at prediction, or that depends on the other rows."
            )
        return probed

    def _check_answers(self, answers: np.ndarray) -> None:
        differ = _differ(answers, self.answers)
        if differ.any():
            raise InputError(_ANOTHER.format(f"it gives {differ.sum()} of {len(differ)} made-up rows other scores"))

    def given(self, fitted: Any) -> "Estimator":
        """Take the user's object back, if it is the one that was recorded."""
        if fitted is None:
            raise InputError(_NOT_GIVEN)
        estimator = replace(self, fitted=fitted)
        try:
            answers = estimator.run(frame_of(self.inputs, self._probe_values))
        except EstimatorError as error:
            raise InputError(_ANOTHER.format(f"it raises {error.cause}")) from error.__cause__
        self._check_answers(answers)
        return estimator

    def to_plain(self) -> dict[str, Any]:
        plain = asdict(replace(self, fitted=None))
        del plain["fitted"]
        return plain

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Estimator":
        fields: dict[str, Any] = plain | {"inputs": [Input(**column) for column in plain["inputs"]]}
        return cls(**fields)


def _differ(answers: np.ndarray, recorded: list[list[float]]) -> np.ndarray:
    """Mark those of the first probes whose scores are not the recorded ones."""
    tolerance = _TOLERANCE * np.std(recorded)
    are_close = np.isclose(answers, recorded[: len(answers)], rtol=_RELATIVE_TOLERANCE, atol=tolerance)
    return ~np.asarray(are_close.all(1))


def check_finite(scores: np.ndarray, index: pd.Index) -> None:
    """Refuse scores of (rows, outputs) from which no decision could follow."""
    broken = ~np.isfinite(scores).all(1)
    if broken.any():
        raise InputError(
            f"The estimator's score is NaN or infinite in {counted(broken.sum(), 'row')}, at index "
            f"{quoted(index[broken], 5)}. Mend those rows or the estimator."
        )
