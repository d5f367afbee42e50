"""What can take part in a comparison, by the name that it has in the results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_fairmeta.comparison import rivals, tree_rivals
from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.catalogue import METHODS


@dataclass(frozen=True)
class Candidate:
    """A method with the settings that it enters with.

    Attributes:
        summary: What it does, for the reader of a report.
        takes_aim: Whether the method is given the comparison's criterion and capacity.
        with_fairbatch: Whether it trains with `FairBatch`, which is given that criterion.
        needs_favourable: Whether it has a meaning only for a yes-or-no label.
    """

    method: Callable[..., MetaLearner]
    summary: str = "A method of your own."
    options: dict[str, Any] = field(default_factory=dict)
    takes_aim: bool = False
    with_fairbatch: bool = False
    needs_favourable: bool = False

    @property
    def weight_argument(self) -> str | None:
        """The argument that is a fixed weight on fairness, which the comparison chooses."""
        return getattr(self.method, "weight_argument", None)

    @property
    def needs_group(self) -> bool:
        """Whether it reads the protected column of each row that it decides on."""
        with torch.random.fork_rng(devices=[]):
            return self.build(None, Aim()).architecture.group_aware

    def build(self, weight: float | None, aim: Aim) -> MetaLearner:
        """Return a new model."""
        options = dict(self.options)
        if self.weight_argument and weight is not None:
            options[self.weight_argument] = weight
        if self.takes_aim:
            options |= {"criterion": aim.criterion, "capacity": aim.capacity}
        return self.method(**options)


@dataclass(frozen=True)
class Rival:
    """A way to decide without meta-learning, which takes part in every comparison whose label it suits.

    Attributes:
        summary: What it does, for the reader of a report.
        favourable: True if it is only for yes-or-no labels, and False if it is only for the others.
        needs_group: Whether it reads the protected column of each row that it decides on.
        is_simple: Whether it uses nothing of this package.
        most_draws: A limit on the draws that a run scores.
    """

    fit: Callable[[EpisodicDataModule, Aim], rivals.Scorer]
    summary: str
    favourable: bool | None = None
    needs_group: bool = False
    is_simple: bool = True
    most_draws: int | None = None

    def __call__(self, data: EpisodicDataModule, aim: Aim) -> rivals.Scorer:
        return self.fit(data, aim)


CANDIDATES = {
    "DecisionPDFM": Candidate(
        METHODS["DecisionPDFM"],
        "Learns a model from earlier tasks, and corrects its decisions at each new task to close the gap.",
        takes_aim=True,
    ),
    "FMAML": Candidate(
        METHODS["FMAML"],
        "Learns starting weights for new tasks, with a fixed reward for higher scores in the disadvantaged group.",
        needs_favourable=True,
    ),
    "FairMAML": Candidate(
        METHODS["FairMAML"],
        "Learns starting weights for new tasks, with a fixed penalty on scores that go with the group.",
    ),
    "LAFTR": Candidate(
        METHODS["LAFTR"],
        "Learns a description of each row that hides its group, and fits a regression to that at a new task.",
    ),
    "MAML": Candidate(
        METHODS["MAML"], "Learns starting weights for new tasks with no regard for fairness, and sees each row's group."
    ),
    "MaskedMAML": Candidate(
        METHODS["MaskedMAML"],
        "Learns starting weights for new tasks with no regard for fairness, and does not see the group.",
    ),
    "PDFM": Candidate(
        METHODS["PDFM"],
        "Primal-dual fair meta-learning: learns starting weights from which a few steps give a new task a model "
        "whose scores do not go with the group.",
    ),
    "Pretrain": Candidate(
        METHODS["Pretrain"],
        "Trains one network on all earlier tasks with a fixed penalty, and fine-tunes it at a new task.",
    ),
    "FMAML-opportunity": Candidate(
        METHODS["FMAML"],
        "FMAML, with a reward only for that group's rows with the positive label.",
        {"criterion": "equal_opportunity"},
        needs_favourable=True,
    ),
    "PDFM+FairBatch": Candidate(
        METHODS["PDFM"],
        "PDFM, with the mix of groups in its training rows adjusted to close the gap.",
        with_fairbatch=True,
        needs_favourable=True,
    ),
}
_RIVALS = (
    Rival(
        rivals.constant, "Gives everybody the most common label, or the mean. It shows what no gap at all would cost."
    ),
    Rival(rivals.pooled_linear, "One linear or logistic regression for all tasks, with no regard for fairness."),
    Rival(
        rivals.pooled_fairlearn,
        "That regression, made fair over all earlier tasks together by the library fairlearn.",
        favourable=True,
    ),
    Rival(
        rivals.site_fairlearn,
        "A regression made fair by fairlearn, from the new task's labelled rows alone.",
        favourable=True,
        # It takes up to seconds for one draw, where the others take a millisecond.
        most_draws=6,
    ),
    Rival(
        rivals.pooled_decorrelated,
        "That model, on columns from which fairlearn took what goes with the group. It needs each row's group.",
        favourable=False,
        needs_group=True,
    ),
    Rival(tree_rivals.pooled_trees, "One model of boosted trees for all tasks, with no regard for fairness."),
    Rival(
        tree_rivals.trees_fairlearn,
        "Those trees, with a threshold for each group from fairlearn. It needs each row's group.",
        favourable=True,
        needs_group=True,
    ),
    Rival(
        tree_rivals.trees_site_thresholds,
        "Those trees, with a threshold for each group that is fitted on the new task's own rows. It needs each row's "
        "group.",
        favourable=True,
        needs_group=True,
    ),
    Rival(
        tree_rivals.trees_corrected,
        "Those trees, with their decisions corrected at each new task by TaskCorrection.",
        is_simple=False,
    ),
)
RIVALS = {rival.fit.__name__: rival for rival in _RIVALS}
DEFAULT = ("DecisionPDFM", "PDFM", "MaskedMAML")
Entrants = dict[str, Candidate | Rival]


def entrants(methods: Any, label_type: LabelType) -> Entrants:
    """Return the methods that were asked for, and after them the rivals.

    A method that has no meaning for the label is left out of "all", and refused where it was asked for by name.

    Args:
        methods: Names, or a mapping from names to functions that build a model.
    """
    if isinstance(methods, Mapping):
        asked = {str(name): _own_candidate(str(name), method) for name, method in methods.items()}
    else:
        asked = by_names(methods)
    named = {str(name).casefold() for name in as_list(methods)}
    entered: Entrants = {}
    for name, candidate in asked.items():
        if label_type.has_favourable or not candidate.needs_favourable:
            entered[name] = candidate
        elif name.casefold() in named:
            label_type.require_favourable(name)
    return entered | {
        name: rival for name, rival in RIVALS.items() if rival.favourable in (None, label_type.has_favourable)
    }


def is_built_in(name: str, entrant: Candidate | Rival) -> bool:
    """Return whether a name stands for this package's code. A user's may change between two calls."""
    return name in RIVALS or entrant is CANDIDATES.get(name)


def by_names(names: Any) -> dict[str, Candidate]:
    """Return the methods that some names stand for."""
    known = {name.casefold(): [name] for name in CANDIDATES} | {"all": list(CANDIDATES)}
    known |= {name: [] for name in RIVALS}
    if unknown := [name for name in as_list(names) if str(name).casefold() not in known]:
        raise InputError(
            f"There is no method {quoted(unknown)}. Choose from {quoted([*CANDIDATES, 'all'], 20)}, or give your own "
            "as {name: function that builds it}."
        )
    return {found: CANDIDATES[found] for name in as_list(names) for found in known[name.casefold()]}


def _own_candidate(name: str, method: Any) -> Candidate:
    if name in RIVALS:
        raise InputError(f"{name!r} is the name of a rival, which always takes part. Give your method another.")
    if isinstance(method, str):
        found = list(by_names(method).values())
        if len(found) == 1:
            return found[0]
    if method in METHODS.values():
        return CANDIDATES[method.__name__]
    model = method() if callable(method) and not isinstance(method, MetaLearner) else None
    if not isinstance(model, MetaLearner):
        raise InputError(
            f"methods[{name!r}] must be a function that builds a new model, such as lambda: PDFM(hidden=[8])."
        )
    again = method()
    if model.fitted or model is again or (model.network is not None and model.network is again.network):
        raise InputError(f"methods[{name!r}] gives a fitted model, or one network each time. Build both anew in it.")
    return Candidate(method)
