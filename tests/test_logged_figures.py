"""The figures that a Trainer logs are of the model as it is used, and of its own criterion."""

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import MetricFrame, selection_rate, true_positive_rate
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

from lightning_fairmeta import FMAML, LAFTR, PDFM, DecisionPDFM, FairnessReport
from tests.helpers import datamodule, sites, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
HELD_OUT = {"val_tasks": ["site-4"], "test_tasks": ["site-5", "site-6"], "draws": 1}
TABLE = sites((400,) * 5 + (3010,) * 2)
# At the test sites skill goes with the group, so what was learned elsewhere leaves a gap there.
TABLE["skill"] += np.where(TABLE["sex"] == "m", 0.3, -0.3) * TABLE["site"].isin(HELD_OUT["test_tasks"])


def data(**options):
    return datamodule(TABLE, **HELD_OUT | options)


def fit(method, *arguments, **options):
    torch.manual_seed(0)
    model = method(*arguments, hidden=[8], meta_lr=0.03, **options)
    trainer(max_steps=40, limit_val_batches=0).fit(model, data())
    return model


@pytest.fixture(scope="module")
def parity():
    return fit(DecisionPDFM)


@pytest.fixture(scope="module")
def plain():
    return fit(PDFM)


@pytest.fixture(
    scope="module",
    params=[(DecisionPDFM, "equal_opportunity"), (DecisionPDFM, "equalized_odds"), (FMAML, "equal_opportunity")],
    ids=["opportunity", "odds", "FMAML"],
)
def by_label(request):
    """A model whose criterion compares rows of one label, the labels, and the name of its gap."""
    method, criterion = request.param
    labels, gap = (["yes"], "opportunity_gap") if criterion == "equal_opportunity" else (["yes", "no"], "odds_gap")
    return fit(method, criterion=criterion), labels, gap


def logged(model, loaders):
    return trainer().test(model, loaders, verbose=False)[0]


def decided(model, module):
    """Return the scored rows of the table, with the decisions of `Trainer.predict`."""
    predicted = pd.concat(trainer().predict(model, module)).set_index("index")
    return TABLE.loc[predicted.index].assign(selected=predicted["score"] > 0.5)


def squared_true_gap(rows):
    groups = rows.groupby("sex")["selected"]
    return np.ptp(groups.mean()) ** 2 - (groups.sem() ** 2).sum()


def test_the_true_and_guarded_gaps_are_of_the_models_own_criterion(by_label):
    model, labels, _ = by_label
    tasks = [rows for _, rows in decided(model, data()).groupby("site")]
    squares = [max(squared_true_gap(rows[rows["outcome"] == label]) for label in labels) for rows in tasks]
    expected = np.sqrt(max(np.mean(squares), 0))
    figures = logged(model, data())
    assert figures["test/true_gap"] == figures["test/guarded_gap"] == pytest.approx(expected, abs=1e-6)
    assert expected < figures["test/true_gap_high"] < expected + 0.1
    assert abs(np.sqrt(np.mean([squared_true_gap(rows) for rows in tasks])) - expected) > 0.01


def test_the_progress_bar_and_the_report_show_the_models_own_gap(by_label):
    model, _, gap = by_label
    run = trainer(callbacks=[FairnessReport()])
    run.validate(model, data(val_tasks=["site-4", "site-5", "site-6"], test_tasks=0), verbose=False)
    assert set(run.progress_bar_metrics) == {"val/accuracy", f"val/{gap}"}
    assert pd.read_csv("val-tasks.csv")[gap].is_monotonic_decreasing


def test_a_correction_is_tested_as_it_is_used(parity):
    scored = decided(parity, data())
    assert scored.groupby("site").size().tolist() == [1500, 1500]
    gaps = []
    for site, rows in scored.groupby("site"):
        others = TABLE[TABLE["site"] == site].drop(index=rows.index)
        in_use = parity.adapt(others[:10], unlabelled=others[10:].drop(columns="outcome")).predict(rows) == "yes"
        rates = MetricFrame(metrics=selection_rate, y_true=in_use, y_pred=in_use, sensitive_features=rows["sex"])
        gaps.append(rates.difference())
    gap = logged(parity, data())["test/parity_gap"]
    assert gap == pytest.approx(np.mean(gaps), abs=0.02)
    assert gap == logged(parity, data(unlabelled=0.5))["test/parity_gap"]
    assert gap < 0.06 < 0.12 < logged(parity, data(unlabelled=0))["test/parity_gap"]


def test_validation_gives_a_correction_its_unlabelled_rows_also_during_a_fit():
    model, run = DecisionPDFM(hidden=[4]), trainer()
    run.fit(model, data())
    during = {key: float(value) for key, value in run.callback_metrics.items() if "val/" in key}
    for module in (data(), data(unlabelled=0.5)):
        assert trainer().validate(model, module, verbose=False)[0] == pytest.approx(during, nan_ok=True)


def test_the_reports_audit_is_of_the_decisions_that_were_tested(parity):
    trainer(callbacks=[FairnessReport(audit=True)]).test(parity, data(), verbose=False)
    audited = pd.read_csv("test-audit/groups.csv").set_index(["task", "group"])["selection_rate"]
    expected = decided(parity, data()).groupby(["site", "sex"])["selected"].mean()
    assert audited.to_dict() == pytest.approx(expected.to_dict(), abs=2e-3)


def test_a_loader_that_was_made_without_the_model_is_refused_only_where_it_would_mislead(parity, plain):
    with pytest.raises(ValueError, match="unlabelled="):
        logged(parity, data().test_dataloader())
    assert logged(parity, data(unlabelled=0.5).test_dataloader()) == logged(parity, data())
    assert logged(plain, data().test_dataloader()) == logged(plain, data())


def test_a_method_without_a_correction_is_scored_on_all_other_rows_and_by_parity(plain):
    scored = decided(plain, data(max_scored_rows=5000))
    assert scored.groupby("site").size().tolist() == [3000, 3000]
    figures = logged(plain, data(max_scored_rows=5000))
    tasks = [rows for _, rows in scored.groupby("site")]
    assert figures["test/true_gap"] == pytest.approx(np.sqrt(np.mean(list(map(squared_true_gap, tasks)))), abs=1e-6)
    recalls = [
        MetricFrame(
            metrics=true_positive_rate, y_true=rows.outcome == "yes", y_pred=rows.selected, sensitive_features=rows.sex
        )
        for rows in tasks
    ]
    assert figures["test/opportunity_gap"] == pytest.approx(np.mean([task.difference() for task in recalls]))


@pytest.mark.parametrize("method", [PDFM, DecisionPDFM, LAFTR])
@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_an_unfitted_model_is_refused(method, call):
    with pytest.raises(ValueError, match="not been fitted"):
        getattr(trainer(), call)(method(), datamodule())


@pytest.mark.parametrize(
    "callback",
    [EarlyStopping("val/disc"), ModelCheckpoint(monitor="val/disc"), ModelCheckpoint(filename="{val/disc:.2f}")],
)
def test_a_callback_that_reads_disc_is_told_the_figures_name(callback):
    with pytest.raises(ValueError, match="parity_gap"):
        trainer(callbacks=[callback], enable_checkpointing=True).fit(PDFM(), datamodule())


def test_a_checkpoint_of_a_run_that_monitored_another_key_resumes():
    first = ModelCheckpoint("run", monitor="val/loss")
    trainer(callbacks=[first], enable_checkpointing=True).fit(PDFM(), datamodule())
    second = ModelCheckpoint("run", monitor="val/guarded_gap")
    trainer(callbacks=[second], enable_checkpointing=True, max_steps=8).fit(
        PDFM(), datamodule(), ckpt_path=first.best_model_path
    )
    assert torch.load(second.best_model_path, weights_only=True)["global_step"] == 8
