"""What can take part in a comparison, by the name that it has in the results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import Callback

from lightning_fairmeta.comparison import rivals, tree_rivals
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.fairbatch.callback import FairBatch
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.catalogue import METHODS


@dataclass(frozen=True)
class Candidate:
    """A method with the settings that it enters with."""

    method: type[MetaLearner]
    options: dict[str, Any] = field(default_factory=dict)
    callbacks: Callable[[str], list[Callback]] = lambda criterion: []
    """Of the comparison's criterion."""
    takes_criterion: bool = False

    def build(self, weight: float | None, criterion: str) -> MetaLearner:
        tuned: dict[Any, Any] = {} if weight is None else {self.method.weight_argument: weight}
        if self.takes_criterion:
            tuned["criterion"] = criterion
        return self.method(**self.options, **tuned)


CANDIDATES = {name: Candidate(method) for name, method in METHODS.items()} | {
    "DecisionPDFM": Candidate(METHODS["DecisionPDFM"], takes_criterion=True),
    "FMAML-opportunity": Candidate(METHODS["FMAML"], {"criterion": "equal_opportunity"}),
    "PDFM+FairBatch": Candidate(METHODS["PDFM"], callbacks=lambda criterion: [FairBatch(criterion=criterion)]),
}
RIVALS = {
    rival.__name__: rival
    for rival in (
        *(rivals.constant, rivals.pooled_logistic, rivals.pooled_fairlearn, rivals.site_fairlearn),
        *(tree_rivals.pooled_trees, tree_rivals.trees_fairlearn, tree_rivals.trees_corrected),
    )
}
SUMMARIES = {
    "DecisionPDFM": "Learns a model from earlier tasks, and corrects its decisions at each new task to close the gap.",
    "PDFM": "Primal-dual fair meta-learning: learns starting weights from which a few steps give a new task a model "
    "whose scores do not go with the group.",
    "PDFM+FairBatch": "PDFM, with the mix of groups in its training rows adjusted to close the gap.",
    "MAML": "Learns starting weights for new tasks with no regard for fairness, and sees each row's group.",
    "MaskedMAML": "Learns starting weights for new tasks with no regard for fairness, and does not see the group.",
    "FairMAML": "Learns starting weights for new tasks, with a fixed penalty on scores that go with the group.",
    "FMAML": "Learns starting weights for new tasks, with a fixed reward for higher scores in the disadvantaged group.",
    "FMAML-opportunity": "FMAML, with a reward only for that group's rows with the positive label.",
    "Pretrain": "Trains one network on all earlier tasks with a fixed penalty, and fine-tunes it at a new task.",
    "LAFTR": "Learns a description of each row that hides its group, and fits a regression to that at a new task.",
    "constant": "Gives everybody the more common label. It shows what no gap at all would cost.",
    "pooled_logistic": "One logistic regression for all tasks, with no regard for fairness.",
    "pooled_fairlearn": "That regression, made fair over all earlier tasks together by the library fairlearn.",
    "site_fairlearn": "A regression made fair by fairlearn, from the new task's labelled rows alone.",
    "pooled_trees": "One model of boosted trees for all tasks, with no regard for fairness.",
    "trees_fairlearn": "Those trees, with a threshold for each group from fairlearn. It needs each row's group.",
    "trees_corrected": "Those trees, with their decisions corrected at each new task by TaskCorrection.",
}
"""For the reader of a report."""
SIMPLE_RIVALS = RIVALS.keys() - {"trees_corrected"}
"""Those that use nothing of this package."""
MOST_DRAWS = {"site_fairlearn": 6}
"""This rival takes up to seconds for one draw, where the others take a millisecond. So a run scores only a few."""
NEED_THE_GROUP = ("MAML", "trees_fairlearn")
"""These read the protected column of each row that they decide on."""
DEFAULT = ("DecisionPDFM", "PDFM", "MaskedMAML")


def resolve(names: list[str]) -> list[str]:
    """Give the methods that ``names`` asks for, and after them the rivals, which always take part."""
    known = {name.casefold(): [name] for name in [*CANDIDATES, *RIVALS]} | {"all": list(CANDIDATES)}
    if unknown := [name for name in names if str(name).casefold() not in known]:
        raise InputError(f"There is no method {quoted(unknown)}. Choose from {quoted([*CANDIDATES, 'all'], 20)}.")
    return list(dict.fromkeys([*(found for name in names for found in known[name.casefold()]), *RIVALS]))


def has_weight(name: str) -> bool:
    """Say whether a method has a fixed weight on fairness to choose."""
    return name in CANDIDATES and CANDIDATES[name].method.weight_argument is not None
