"""Inputs that are easily taken for others."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import LightningModule
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy

import lightning_fairmeta as fairmeta
from lightning_fairmeta.cli import main
from tests.fairbatch import helpers as project
from tests.helpers import datamodule, random_episodes, sites, trainer
from tests.test_metrics import GROUP_METRICS, sample

ROWS = project.biased(400)
X, Y, GROUPS = pd.DataFrame(ROWS.tensors[0].numpy()), *(pd.Series(part.numpy()) for part in ROWS.tensors[1:3])
SCORED = sample(0, 2)
TAKERS = {
    "classifier": lambda groups: fairmeta.FairBatchClassifier(LogisticRegression(), max_rounds=1).fit(
        X, Y.to_numpy(), groups
    ),
    "callback": lambda groups: trainer(callbacks=[fairmeta.FairBatch(Y, groups)]).fit(
        project.Logistic(), project.loader(ROWS)
    ),
    "sampler": lambda groups: fairmeta.FairBatchSampler(Y, groups, 32),
    "a dict of groups": lambda groups: fairmeta.FairBatchSampler(list(Y), {"sex": groups, "old": X[0] > 0}, 32),
    "a list of groups": lambda groups: fairmeta.FairBatchSampler(Y, [groups, X[0] > 0], 32),
    "a frame of groups": lambda groups: fairmeta.FairBatchSampler(Y, groups.to_frame(), 32),
    "from_dataset": lambda groups: fairmeta.EpisodicDataModule.from_dataset(ROWS, np.arange(400) % 4, Y, groups),
    "parity": lambda groups: fairmeta.Discrimination()(X[0], groups=groups),
    "covariance": lambda groups: fairmeta.DecisionBoundaryCovariance()(X[0], groups=groups),
    "odds": lambda groups: fairmeta.EqualizedOddsGap()(X[0].to_numpy(), Y, groups),
    "consistency": lambda groups: fairmeta.Consistency()(X[0], features=groups),
}
FAIRBATCH = list(TAKERS)[:6]


def said_by(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return " ".join(str(one.message) for one in caught)


@pytest.mark.parametrize("name", TAKERS)
def test_pandas_objects_whose_indexes_disagree_are_refused(name):
    shuffled = GROUPS.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="pandas index of"):
        TAKERS[name](shuffled)
    TAKERS[name](shuffled.loc[Y.index])


@pytest.mark.parametrize("name", FAIRBATCH)
@pytest.mark.parametrize("numbers", [X[0], pd.Series(np.arange(400) % 60 + 18)], ids=["fractions", "ages"])
def test_fairbatch_refuses_a_number_that_is_not_cut_into_bands(name, numbers):
    with pytest.raises(ValueError, match="different numbers.*Cut a continuous column"):
        TAKERS[name](numbers)


@pytest.mark.parametrize(
    "groups", [np.arange(400) % 25, np.arange(400) % 3 / 2, [f"g{row % 25}" for row in range(400)]]
)
def test_codes_with_enough_rows_each_are_groups(groups):
    assert {group for _, group in TAKERS["sampler"](groups).shares} == set(groups)


def test_fairbatch_refuses_identifiers_in_place_of_groups():
    with pytest.raises(ValueError, match="not an identifier"):
        TAKERS["sampler"](pd.Series([f"p{row // 2}" for row in range(400)]))


@pytest.fixture(scope="module")
def of_three_groups():
    table, model = sites((200,) * 5, groups="abc"), fairmeta.DecisionPDFM()
    trainer().fit(model, datamodule(table, val_tasks=["site-3"], test_tasks=["site-4"]))
    return model, dict(list(table.groupby("site")))


def test_adapt_names_a_group_that_its_rows_lack(of_three_groups):
    model, rows = of_three_groups[0], of_three_groups[1]["site-4"]
    assert "No row is of 'c'" in said_by(model.adapt, rows[rows.sex != "c"])
    assert "No row is of" not in said_by(model.adapt, rows)


def test_adapt_warns_of_rows_that_were_multiplied(of_three_groups):
    model, rows = of_three_groups[0], of_three_groups[1]["site-4"]
    assert "copies" in said_by(model.adapt, rows[:20], pd.concat([rows[20:50]] * 40))
    assert "copies" in said_by(model.adapt, rows, rows)
    assert "copies" not in said_by(model.adapt, rows[:20], rows[20:])


@pytest.mark.parametrize("names_its_task", [True, False])
@pytest.mark.parametrize(("task", "learned"), [("site-0", True), ("site-3", True), ("site-4", False)])
def test_a_saved_model_cautions_of_a_task_that_it_learned_from(of_three_groups, names_its_task, task, learned):
    model, rows = of_three_groups[0], of_three_groups[1][task]
    model.adapt(rows[:20] if names_its_task else rows[:20].drop(columns="site")).save("site")
    assert ("training_rows" in fairmeta.load("site").evaluate(rows[20:]).caution_codes) == learned


def test_evidence_prints_the_gaps_that_it_did_not_judge_and_needs_both_labels_to_speak_of_a_constant(of_three_groups):
    model, rows = of_three_groups[0], of_three_groups[1]["site-4"]
    evidence = (site := model.adapt(rows[:20])).evaluate(rows[20:])
    positives = rows[20:].query("outcome == 'yes'")
    rates = (site.predict(positives) == "yes").groupby(positives.sex).mean()
    assert f"not judged: equal opportunity {rates.max() - rates.min():.3f}, equalized odds" in str(evidence)
    assert "than a constant" not in str(site.evaluate(positives, criterion="equal_opportunity"))


def test_a_loader_whose_groups_are_its_labels_is_refused():
    batch = random_episodes(rows=20)
    swapped = batch._replace(query=batch.query._replace(groups=batch.query.targets.long()))
    with pytest.raises(ValueError, match="groups equal its targets"):
        trainer(max_steps=1).fit(fairmeta.PDFM(num_groups=2), iter([swapped]))


@pytest.mark.parametrize("metric", [fairmeta.Discrimination, fairmeta.EqualOpportunityGap, fairmeta.EqualizedOddsGap])
@pytest.mark.parametrize("constant", [lambda z: (z - 9).sigmoid(), lambda z: z + 9, lambda z: z - 9])
def test_a_gap_of_0_from_a_constant_model_comes_with_a_warning(metric, constant):
    preds, target, groups, _ = SCORED.values()
    assert not said_by(metric(), preds, target, groups)
    assert "Every row got the same decision" in said_by(metric(), constant(preds), target, groups)


@pytest.mark.parametrize("metric", GROUP_METRICS)
def test_every_group_metric_shares_a_call_with_torchmetrics_own(metric):
    preds, target, groups, _ = SCORED.values()
    expected, both = (
        MetricCollection([metric()])(**SCORED)[metric.__name__],
        MetricCollection([BinaryAccuracy(), metric()]),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert both(preds, target, groups=groups)[metric.__name__] == expected
        assert metric()(preds, target, groups) == metric()(preds, groups=groups, target=target) == expected


@pytest.mark.parametrize("metric", [*GROUP_METRICS, fairmeta.ImpactRatio, fairmeta.Consistency])
def test_the_target_of_a_collection_is_never_taken_for_the_groups(metric):
    with pytest.raises(ValueError, match="groups=|features="):
        MetricCollection([BinaryAccuracy(), metric()])(SCORED["preds"], SCORED["target"])


def test_another_tasks_rows_are_refused_also_in_the_last_part_of_a_file(capsys, monkeypatch):
    model, table = fairmeta.PDFM(), sites((600,) * 2, seed=1)
    trainer().fit(model, datamodule())
    site = model.adapt(table[:20])
    for call in (site.predict, site.predict_proba, site.encode):
        with pytest.raises(ValueError, match="of 'site-1', but the model adapted to another task"):
            call(table)
        assert len(call(table[:600])) == len(call(table[600:].drop(columns="site"))) == 600
    assert site.evaluate(table).tasks["caution_codes"].str.contains("other_task").tolist() == [False, True]

    site.save("site")
    table.to_csv("rows.csv", index=False)
    monkeypatch.setattr("lightning_fairmeta.serving.routing._CELLS_AT_ONCE", 1)
    with pytest.raises(SystemExit, match="2"):
        main(["predict", "site", "rows.csv", "--out", "out.csv"])
    assert "--check false" in capsys.readouterr().err and not Path("out.csv").exists()


class Measuring(LightningModule):
    def __init__(self):
        super().__init__()
        self.metrics = MetricCollection([*(metric() for metric in GROUP_METRICS), fairmeta.Consistency()])

    def test_step(self, batch):
        # Integers pass Lightning's conversion of the batch unharmed.
        preds, target, groups, features = batch
        self.metrics.update(preds=preds.float() / 8, target=target, groups=groups, features=features)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
@pytest.mark.parametrize("built", ["before", "in that precision"])
def test_metrics_give_the_value_of_full_precision_whatever_the_modules_dtype(precision, built):
    rows = sample(0, 2, rows=6000)
    parts = (rows["preds"] * 8 + 100 * rows["groups"] - 4).long(), rows["target"], rows["groups"]
    loader = DataLoader(TensorDataset(*parts, torch.randint(10**5, (6000, 1))), batch_size=200)
    full, run = Measuring(), trainer(precision=precision)
    with run.init_module() if built != "before" else warnings.catch_warnings():
        half = Measuring()
    trainer().test(full, loader, verbose=False)
    run.test(half, loader, verbose=False)
    torch.testing.assert_close(half.metrics.compute(), full.metrics.compute(), rtol=0, atol=0)
    expected = abs(np.cov(parts[2], parts[0] / 8, bias=True)[0, 1])
    assert half.metrics.compute()["DecisionBoundaryCovariance"].item() == pytest.approx(expected)


def test_fairbatchs_classifier_says_when_its_estimator_hardly_ever_selects():
    rng = np.random.default_rng(0)
    features, groups = rng.normal(size=(4000, 1)), rng.integers(2, size=4000)
    targets = rng.random(4000) < 1 / (1 + np.exp(2.9 - features[:, 0]))
    fair = fairmeta.FairBatchClassifier(LogisticRegression(), "demographic_parity")
    assert "or nearly, the same decision" in said_by(fair.fit, features, targets, groups)
    assert 0 < fair.predict(features).mean() < targets.mean() / 5
