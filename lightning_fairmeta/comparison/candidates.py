"""What can take part in a comparison, by the name that it has in the results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from pytorch_lightning import Callback

from lightning_fairmeta.comparison import rivals, tree_rivals
from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.fairbatch.callback import FairBatch
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.catalogue import METHODS


@dataclass(frozen=True)
class Candidate:
    """A method with the settings that it enters with."""

    method: Callable[..., MetaLearner]
    options: dict[str, Any] = field(default_factory=dict)
    callbacks: Callable[[str], list[Callback]] = lambda criterion: []
    """Of the comparison's criterion."""
    takes_criterion: bool = False
    needs_favourable: bool = False

    @property
    def weight_argument(self) -> str | None:
        """The argument that is a fixed weight on fairness, which the comparison chooses."""
        return getattr(self.method, "weight_argument", None)

    def build(self, weight: float | None, criterion: str) -> MetaLearner:
        tuned: dict[Any, Any] = {} if weight is None else {self.weight_argument: weight}
        if self.takes_criterion:
            tuned["criterion"] = criterion
        return self.method(**self.options, **tuned)


CANDIDATES = {name: Candidate(method) for name, method in METHODS.items()} | {
    "DecisionPDFM": Candidate(METHODS["DecisionPDFM"], takes_criterion=True),
    "FMAML": Candidate(METHODS["FMAML"], needs_favourable=True),
    "FMAML-opportunity": Candidate(METHODS["FMAML"], {"criterion": "equal_opportunity"}, needs_favourable=True),
    "PDFM+FairBatch": Candidate(
        METHODS["PDFM"], callbacks=lambda criterion: [FairBatch(criterion=criterion)], needs_favourable=True
    ),
}
_OF_BINARY = (
    *(rivals.constant, rivals.pooled_linear, rivals.pooled_fairlearn, rivals.site_fairlearn),
    *(tree_rivals.pooled_trees, tree_rivals.trees_fairlearn, tree_rivals.trees_corrected),
)
_OF_OTHERS = (
    *(rivals.constant, rivals.pooled_linear, rivals.pooled_decorrelated),
    *(tree_rivals.pooled_trees, tree_rivals.trees_corrected),
)
RIVALS = {rival.__name__: rival for rival in (*_OF_BINARY, *_OF_OTHERS)}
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
    "constant": "Gives everybody the most common label, or the mean. It shows what no gap at all would cost.",
    "pooled_linear": "One linear or logistic regression for all tasks, with no regard for fairness.",
    "pooled_fairlearn": "That regression, made fair over all earlier tasks together by the library fairlearn.",
    "site_fairlearn": "A regression made fair by fairlearn, from the new task's labelled rows alone.",
    "pooled_decorrelated": "That model, on columns from which fairlearn took what goes with the group. It needs each "
    "row's group.",
    "pooled_trees": "One model of boosted trees for all tasks, with no regard for fairness.",
    "trees_fairlearn": "Those trees, with a threshold for each group from fairlearn. It needs each row's group.",
    "trees_corrected": "Those trees, with their decisions corrected at each new task by TaskCorrection.",
}
"""For the reader of a report."""
SIMPLE_RIVALS = RIVALS.keys() - {"trees_corrected"}
"""Those that use nothing of this package."""
MOST_DRAWS = {"site_fairlearn": 6}
"""This rival takes up to seconds for one draw, where the others take a millisecond. So a run scores only a few."""
NEED_THE_GROUP = ("trees_fairlearn", "pooled_decorrelated")
"""These rivals read the protected column of each row that they decide on."""
OWN_SUMMARY = "A method of your own."
DEFAULT = ("DecisionPDFM", "PDFM", "MaskedMAML")


def resolve(methods: Any) -> dict[str, Candidate]:
    """Give the candidates that some names ask for, or a mapping from names to functions that build a model."""
    if isinstance(methods, Mapping):
        return {str(name): _named(str(name), method) for name, method in methods.items()}
    known = {name.casefold(): [name] for name in CANDIDATES} | {"all": list(CANDIDATES)}
    known |= {name: [] for name in RIVALS}
    if unknown := [name for name in as_list(methods) if str(name).casefold() not in known]:
        raise InputError(
            f"There is no method {quoted(unknown)}. Choose from {quoted([*CANDIDATES, 'all'], 20)}, or give your own "
            "as {name: function that builds it}."
        )
    return {found: CANDIDATES[found] for name in as_list(methods) for found in known[name.casefold()]}


def for_label(entered: Mapping[str, Candidate], methods: Any, label_type: LabelType) -> dict[str, Candidate]:
    """Leave out of "all" what has no meaning for a label, and refuse it where it was asked for by name."""
    named = {str(name).casefold() for name in (methods if isinstance(methods, Mapping) else as_list(methods))}
    for name, candidate in entered.items():
        if candidate.needs_favourable and name.casefold() in named:
            label_type.require_favourable(name)
    return {name: own for name, own in entered.items() if label_type.has_favourable or not own.needs_favourable}


def rivals_for(label_type: LabelType) -> list[str]:
    """fairlearn's reductions and thresholds are for a favourable label."""
    return [rival.__name__ for rival in (_OF_BINARY if label_type.has_favourable else _OF_OTHERS)]


def _named(name: str, method: Any) -> Candidate:
    if name in RIVALS:
        raise InputError(f"{name!r} is the name of a rival, which always takes part. Give your method another.")
    if isinstance(method, str) and len(found := resolve(method)) == 1:
        return found.popitem()[1]
    if method in METHODS.values():
        return CANDIDATES[method.__name__]
    if isinstance(method, MetaLearner) or not callable(method) or not isinstance(model := method(), MetaLearner):
        raise InputError(
            f"methods[{name!r}] must be a function that builds a new model, such as lambda: PDFM(hidden=[8])."
        )
    again = method()
    if model.fitted or model is again or (model.network is not None and model.network is again.network):
        raise InputError(f"methods[{name!r}] gives a fitted model, or one network each time. Build both anew in it.")
    return Candidate(method)


def needing_the_group(entered: Mapping[str, Candidate]) -> list[str]:
    """Name all that read the protected column to decide."""
    with torch.random.fork_rng(devices=[]):
        built = {name: candidate.build(None, "demographic_parity") for name, candidate in entered.items()}
    return [*NEED_THE_GROUP, *(name for name, model in built.items() if model.architecture.group_aware)]


def is_built_in(name: str, entered: Mapping[str, Candidate]) -> bool:
    """Say whether a name stands for our own code. A user's may change between two calls, so its runs are not kept."""
    return name in RIVALS or entered[name] is CANDIDATES.get(name)
