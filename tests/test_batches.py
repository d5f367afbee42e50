"""Evaluating many tasks at once gives the figures of evaluating them one by one."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_fairmeta import PDFM, DecisionPDFM, compare
from lightning_fairmeta.comparison import rivals
from lightning_fairmeta.functional.neighbours import consistency, find_neighbours, neighbours_within_tasks
from tests.helpers import datamodule, sites, trainer

MODELS = {
    "PDFM": PDFM,
    "parity": DecisionPDFM,
    "odds, aware": lambda: DecisionPDFM("equalized_odds", group_aware=True, inner_steps=5),
    "opportunity": lambda: DecisionPDFM("equal_opportunity"),
    "capacity and ratio": lambda: DecisionPDFM(capacity=0.2, min_ratio=0.8),
}


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("PDFM", "fm"),
        ("odds, aware", "abc"),
        ("capacity and ratio", "fm"),
        pytest.param("parity", "abc", marks=pytest.mark.slow),
        pytest.param("opportunity", "fm", marks=pytest.mark.slow),
    ],
)
def test_each_tasks_figures_are_those_that_it_gets_alone(name, groups, monkeypatch):
    table = sites([150] * 6 + np.random.default_rng(0).integers(4, 120, 34).tolist(), groups=list(groups))
    table.loc[table.site == "site-7", "sex"], table.loc[table.site == "site-8", "outcome"] = groups[0], "no"
    settings = {"test_tasks": table.site.unique()[6:].tolist(), "val_tasks": 1, "unlabelled": 0.4, "draws": 1}
    model, run = MODELS[name](), trainer(precision="64-true", limit_val_batches=0)
    run.fit(model, datamodule(table, **settings))

    def figures(tasks_per_batch):
        run.test(model, datamodule(table, **settings, tasks_per_batch=tasks_per_batch), verbose=False)
        return len(run.test_dataloaders), model.evaluator.task_figures["test"].sort_index()

    (few, together), (some, _) = figures(34), figures(1)
    monkeypatch.setattr(type(model), "tasks_at_once", 0)
    many, alone = figures(1)
    assert (few, some, many) == (1, 9, 34)
    pd.testing.assert_frame_equal(together, alone, rtol=0, atol=1e-6)


@pytest.mark.parametrize("rows", [3, 6, 7, 40])
@pytest.mark.parametrize("values", [2, 5, 10**6])
def test_a_batchs_neighbours_are_each_tasks_own_with_and_without_ties(rows, values):
    features, decisions = torch.randint(values, (30, rows, 3)).float(), torch.rand(30, rows) < 0.4
    mask = torch.rand(30, rows) < torch.rand(30, 1) * 1.5
    found = consistency(decisions, neighbours_within_tasks(features, mask, 5), mask)
    each = zip(features, decisions, mask, strict=True)
    alone = [consistency(decided[kept], find_neighbours(task[kept], 5)) for task, decided, kept in each]
    torch.testing.assert_close(found, torch.stack(alone), equal_nan=True, rtol=0, atol=1e-12)


@pytest.mark.slow
def test_the_slow_rival_is_fitted_a_few_times_however_many_tasks_there_are_and_that_is_said(monkeypatch):
    sizes, fit = [], rivals.ExponentiatedGradient.fit
    monkeypatch.setattr(
        rivals.ExponentiatedGradient, "fit", lambda *own, **groups: sizes.append(len(own[1])) or fit(*own, **groups)
    )
    results = compare(datamodule(sites([40] * 60), shots=5), [], folds=2, folds_run=1, workers=1)
    tasks = results.set_index("method")["tasks"]
    assert sizes.count(10) <= tasks.pop("site_fairlearn") == 6 and set(tasks) == {30}
    assert "site_fairlearn is slow, so it was tried on only 6 of the 30 tasks" in results.attrs["finding"]
