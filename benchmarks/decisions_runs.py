"""The runs behind `benchmarks.decisions`: one method on one fold, kept as a file of each task's figures."""

import logging
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import joblib
import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor

from lightning_fairmeta import DecisionPDFM, EpisodicDataModule
from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.comparison import pooled_trees, protocol
from lightning_fairmeta.comparison.candidates import RIVALS
from lightning_fairmeta.comparison.rivals import Scorer, on_query
from lightning_fairmeta.comparison.thresholds import at_each_task
from lightning_fairmeta.comparison.tree_rivals import CorrectedTrees, CrossFitted
from lightning_fairmeta.core.gaps import gap
from lightning_fairmeta.core.sums import GroupSums
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.forecast import CONFIDENCE, Forecaster
from lightning_fairmeta.correction.groups import boosted_trees, fit_group_model
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional.episodes import Episodes, Rows, as_batch, join_rows, map_rows, unpadded
from lightning_fairmeta.functional.networks import sharing_weights
from lightning_fairmeta.labels import BINARY

FOLDS, STEPS = 3, 1000
OURS = ("DecisionPDFM", "trees_corrected")
WITHOUT_HEAD = "trees_corrected_without_head"
FILES = {
    "acs-income": ("acs-income", "group"),
    "acs-income-race": ("acs-income", "race"),
    "nypd-stops-race": ("nypd-stops", "group"),
    "nypd-stops-sex": ("nypd-stops", "sex"),
    "stroke-hospitals": ("stroke-hospitals", "group"),
    "gusto": ("gusto", "group"),
}
"""The file and the protected column of each table that is not built in."""
AIMS: dict[str, dict[str, Any]] = {
    "parity": {},
    "free": {"max_gap": 1.0},
    "opportunity": {"criterion": "equal_opportunity"},
    "odds": {"criterion": "equalized_odds"},
    "capacity": {"capacity": 0.15, "min_ratio": 0.8},
    "capacity-free": {"capacity": 0.15, "max_gap": 1.0},
    "balanced": {"miss_cost": "balanced"},
    "balanced-free": {"miss_cost": "balanced", "max_gap": 1.0},
}
UNLABELLED = {"0": 0, "200": 200, "all": None}
"""The numbers of unlabelled rows at which forecasts are checked."""
MULTIPLIERS = np.r_[0, np.outer(np.geomspace(0.05, 30, 200), [1, -1]).ravel()]
"""Those that the fixed blend tries, from the smallest up."""


class Site(NamedTuple):
    """One task's rule, the function that gives its inputs, and whether ``adapt`` would refuse it."""

    rule: FairRule
    encode: Callable[[Rows], Tensor]
    forecaster: Forecaster
    is_refused: bool


Adapt = Callable[[Rows, Rows], Site]


@dataclass(frozen=True, order=True)
class Run:
    table: str
    seed: int
    fold: int
    method: str
    aim: str = "parity"

    def path(self, keep: Path) -> Path:
        return keep / f"{self.table}-{self.method}-{self.aim}-{self.seed}-{self.fold}.csv"


@cache
def _table(name: str) -> EpisodicDataModule:
    if name not in FILES:
        return EpisodicDataModule(name)
    file, sensitive = FILES[name]
    path = Path(os.environ["FAIRMETA_DATA"]) / "tables" / f"{file}.csv.xz"
    return EpisodicDataModule(path, "task", "label", sensitive=sensitive)


@lru_cache(maxsize=1)
def _fold(table: str, seed: int, fold: int) -> EpisodicDataModule:
    return list(protocol.folds(_table(table), FOLDS, seed))[fold]


@lru_cache(maxsize=2)
def _trees(data: EpisodicDataModule, needs_labels: bool) -> CrossFitted:
    return CrossFitted(data, Aim("equal_opportunity") if needs_labels else Aim())


@lru_cache(maxsize=1)
def _groups(data: EpisodicDataModule) -> tuple[Any, Tensor]:
    """Return the rivals' model of the group, and its held-out logits of the earlier tasks' rows."""
    model, logits = fit_group_model(list(map(join_rows, _trees(data, False).tasks)), data.num_groups)
    return model, torch.cat(logits)


def _group_probabilities(data: EpisodicDataModule, rows: Rows) -> np.ndarray:
    flat = rows.features.flatten(0, rows.mask.ndim - 1).double()
    return _groups(data)[0].logits(flat).softmax(1).reshape(*rows.mask.shape, -1).numpy()


def linear_post(data: EpisodicDataModule) -> Scorer:
    """LinearPost (Xian and Zhao, 2024) on each new task's rows, over the same trees and model of the group."""
    return at_each_task(_trees(data, False).trees.of_rows, partial(_group_probabilities, data), Aim())


def _multiplier(logits: np.ndarray, chances: np.ndarray, groups: np.ndarray) -> float:
    """Return the smallest multiplier that brings two groups' rates within the bound, or else nearest to it."""
    if len(np.unique(groups)) < 2:
        return 0.0
    selected = logits > MULTIPLIERS[:, None] * (chances - chances.mean())
    gaps = np.abs(selected[:, groups == 1].mean(1) - selected[:, groups == 0].mean(1))
    return float(MULTIPLIERS[gaps.clip(Aim.max_gap / 2).argmin()])


def fixed_blend(data: EpisodicDataModule) -> Scorer:
    """Our kind of rule for two groups, whose multiplier blends the task's own with the pooled one by n / (n + 200)."""
    fitted = _trees(data, False)
    pooled = _multiplier(fitted.logits, _groups(data)[1].softmax(1)[:, 1].numpy(), fitted.rows.groups.numpy())

    def scorer(batch: Episodes, unlabelled: Rows) -> Tensor:
        seen = join_rows([batch.support, unlabelled], dim=1)
        logits, scored = map(fitted.trees.of_rows, (seen, batch.query))
        chances, of_scored = (_group_probabilities(data, rows)[..., 1] for rows in (seen, batch.query))
        for task, mask in enumerate(seen.mask.numpy()):
            own = _multiplier(logits[task, mask], chances[task, mask], seen.groups[task].numpy()[mask])
            multiplier = pooled + (own - pooled) * mask.sum() / (mask.sum() + 200)
            scored[task] -= multiplier * (of_scored[task] - chances[task, mask].mean())
        return torch.from_numpy(scored)

    return scorer


def oxonfair(data: EpisodicDataModule) -> Scorer:
    """OxonFair on the pooled tasks, over the same trees and the same kind of group model as `TaskCorrection`."""
    from oxonfair import DataDict, FairPredictor, group_metrics

    fitted = _trees(data, False)
    group_model, group_logits = _groups(data)

    def chances(logits: np.ndarray, of_groups: Tensor) -> np.ndarray:
        return np.c_[expit(-logits), expit(logits), of_groups.softmax(1)]

    rows = chances(fitted.logits, group_logits)
    tuning = DataDict(fitted.rows.targets.long().numpy(), rows, fitted.rows.groups.numpy())
    # Its documentation recommends the hybrid search where groups are inferred. The bound is fairlearn's.
    model = FairPredictor(lambda x: x[:, :2].copy(), tuning, inferred_groups=lambda x: x[:, 2:], use_fast="hybrid")
    model.fit(group_metrics.accuracy, group_metrics.demographic_parity, 0.01)

    def decide(features: np.ndarray) -> np.ndarray:
        rows = chances(fitted.trees.logits(features), group_model.logits(torch.from_numpy(features)))
        return 2.0 * np.asarray(model.predict(rows)) - 1

    return on_query(decide)


def coin(data: EpisodicDataModule) -> Scorer:
    """Selects rows at random, at the pooled rate of positives. Any gap that it shows is the error of the measure."""
    generator, rate = np.random.default_rng(data.seed), data.task_table.targets.mean()
    return on_query(lambda features: rate - generator.random(len(features)))


def _decision_pdfm(data: EpisodicDataModule, options: dict[str, Any]) -> tuple[Adapt, bool]:
    torch.manual_seed(data.seed)
    model = DecisionPDFM(**options)
    fit_is_refused = False
    try:
        protocol.fit(model, data, STEPS)
    except InputError:
        fit_is_refused = True

    def adapt(support: Rows, unlabelled: Rows) -> Any:
        is_refused = False
        try:
            site = model.adapt(support, unlabelled)
        except InputError:
            is_refused = True
            site = model.adapt(support, unlabelled, check=False)
        return Site(site.export(), site.encode, site.forecaster, is_refused)

    return adapt, fit_is_refused


def _trees_corrected(data: EpisodicDataModule, options: dict[str, Any], with_head: bool = True) -> tuple[Adapt, bool]:
    aim = Aim(**options)
    rival = CorrectedTrees(data, _trees(data, aim.needs_labels), aim)
    if not with_head:
        rival.scores.correction.heads.variances.zero_()

    def encode(rows: Rows) -> Tensor:
        return rival.with_score(rows).features.double()

    def adapt(support: Rows, unlabelled: Rows) -> Any:
        rules = rival.scores.rules_for(*(as_batch(rival.with_score(rows)) for rows in (support, unlabelled)))
        rule = sharing_weights(rules.around(rival.scores.scorer).double(), rules.weights)
        return Site(rule, encode, rules.forecasters[0], any(rules.refusals()))

    return adapt, rival.scores.refusal is not None


def _covers(forecaster: Forecaster, sums: GroupSums) -> float:
    """Say whether the measured gap is in the forecast's interval, once that allows for the scored rows' noise."""
    compared = sums.compared(forecaster.aim.criterion)
    sizes = torch.tensor(compared.rows)
    rates = forecaster.draw_rates().clamp(0, 1)
    if sizes.min() < 5:
        return np.nan
    drawn = gap((torch.binomial(sizes.expand_as(rates), rates) / sizes).numpy())
    measured = gap(compared.means)
    # Ties are broken at random, or few rows would make any interval cover too often.
    rank = (drawn < measured).mean() + float(torch.rand(())) * (drawn == measured).mean()
    return float(abs(rank - 0.5) <= CONFIDENCE / 2)


@torch.no_grad()
def _adapted_to_batch(
    run: Run, adapt: Adapt, batch: Episodes, unlabelled_rows: Rows, num_groups: int
) -> tuple[Tensor, Tensor, list[dict[str, float]]]:
    """Return the logits of a batch of test tasks with and without the correction, and each task's own figures."""
    corrected = torch.zeros(batch.query.mask.shape, dtype=torch.float64)
    uncorrected = torch.zeros_like(corrected)
    records = []
    tasks = zip(*map(unpadded, batch), unpadded(unlabelled_rows), strict=True)
    for task, (support, query, unlabelled) in enumerate(tasks):
        record = {}
        for name, rows in UNLABELLED.items() if run.aim == "parity" else [("all", None)]:
            site = adapt(support, map_rows(unlabelled, partial(_first, rows)))
            *_, correction, logits = site.rule.explain(site.encode(query)).unbind(1)
            decisions = (logits > 0).numpy()
            sums = BINARY.sum_decisions(decisions, query.targets.numpy(), [query.groups.numpy()], [num_groups])
            record[f"covered_{name}"] = _covers(site.forecaster, sums)
        corrected[task, : len(logits)] = logits
        uncorrected[task, : len(logits)] = logits - correction
        record["off_capacity"] = abs(decisions.mean() - (site.forecaster.aim.capacity or np.nan))
        record["adapt_refused"] = site.is_refused
        records.append(record)
    return corrected, uncorrected, records


def _ours(run: Run, data: EpisodicDataModule) -> tuple[list[Tensor], pd.DataFrame]:
    """Return the logits of each batch of test tasks, and each task's figures that rivals do not have."""
    if run.method == "DecisionPDFM":
        adapt, fit_is_refused = _decision_pdfm(data, AIMS[run.aim])
    else:
        adapt, fit_is_refused = _trees_corrected(data, AIMS[run.aim], with_head=run.method != WITHOUT_HEAD)
    torch.manual_seed(run.seed)
    loader = protocol.rivals_loader(data.encoded_by(data.task_set.schema))
    corrected, uncorrected, records = zip(
        *(
            _adapted_to_batch(run, adapt, batch, loader.unlabelled(number), data.num_groups)
            for number, batch in enumerate(loader)
        ),
        strict=True,
    )
    tasks = [task for number in range(len(loader)) for task in loader.task_names(number)]
    figures = pd.DataFrame([record for of_batch in records for record in of_batch], index=tasks).groupby(level=0).mean()
    before = protocol.score_rival(_replay(list(uncorrected)), data)
    figures = figures.assign(squared_gap_before=before["squared_gap"], fit_refused=float(fit_is_refused))
    return list(corrected), figures


def _first(count: int | None, part: Tensor) -> Tensor:
    return part[:count]


def _replay(batches: list[Tensor]) -> Scorer:
    remaining = iter(batches)

    def scorer(batch: Episodes, unlabelled: Rows) -> Tensor:
        return next(remaining)

    return scorer


def _figures(run: Run) -> pd.DataFrame:
    """Return a run's figures for each test task."""
    data = _fold(run.table, run.seed, run.fold)
    more = pd.DataFrame()
    if run.method in (*OURS, WITHOUT_HEAD):
        batches, more = _ours(run, data)
    else:
        own = {"OxonFair": oxonfair, "LinearPost": linear_post, "fixed_blend": fixed_blend, "coin": coin}
        scorer = own[run.method](data) if run.method in own else RIVALS[run.method](data, Aim())
        loader = protocol.rivals_loader(data)
        batches = [scorer(batch, loader.unlabelled(number)) for number, batch in enumerate(loader)]
    figures = protocol.score_rival(_replay(batches), data).join(more)
    if run.method == "coin" or run.aim in ("free", "opportunity", "odds"):
        for criterion in ("equal_opportunity", "equalized_odds"):
            of_criterion = protocol.score_rival(_replay(batches), data, Aim(criterion))
            figures[f"squared_{criterion}"] = of_criterion["squared_gap"]
    return figures


def _remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of arrays or of `Rows` that works out each result once."""
    results: dict[str, Any] = {}

    def remembered(*arguments: Any) -> Any:
        key = joblib.hash([list(map(np.asarray, one)) if isinstance(one, Rows) else one for one in arguments])
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return remembered


def execute(runs: Sequence[Run], keep: Path) -> None:
    """Do some runs. Methods that would fit the same trees, or find the same neighbours, share that work."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    trees = _remembering(boosted_trees)
    with (
        patch("lightning_fairmeta.correction.groups.boosted_trees", trees),
        patch.object(pooled_trees, "boosted_trees", trees),
        patch.object(protocol, "neighbours_of", _remembering(protocol.neighbours_of)),
    ):
        for run in runs:
            figures = _figures(run)
            with atomic_write(run.path(keep)) as file:
                figures.rename_axis("task").to_csv(file)
