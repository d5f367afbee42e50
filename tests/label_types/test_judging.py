"""Evidence, audits, metrics and comparisons for classes and numbers, against pandas, SciPy and scikit-learn."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, root_mean_squared_error
from torchmetrics import MetricCollection

import lightning_fairmeta as fairmeta
from lightning_fairmeta import audit, compare
from lightning_fairmeta.auditing import decisions
from lightning_fairmeta.cli import main
from tests.helpers import trainer
from tests.label_types.helpers import datamodule, each_type, fitted, new_site, quiet, sites
from tests.rollout.helpers import HOSTILE, Page, adapt_all

pytestmark = quiet


def largest_gap(predictions, groups, unit):
    outcomes = predictions.to_frame() / unit if predictions.dtype.kind == "f" else pd.get_dummies(predictions)
    means = outcomes.groupby(groups).mean()
    return (means.max() - means.min()).max()


def audited(rows, target_type, **options):
    return audit(rows, "outcome", sensitive="sex", target_type=target_type, **options)


@each_type
def test_evidence_has_the_figures_of_other_libraries(target_type):
    rows, model = new_site(target_type, 900), fitted(target_type, "MAML")
    site, rows = model.adapt(rows[:20]), rows[20:].copy()
    rows.loc[:200, "outcome"] = None
    found, predictions, known = site.evaluate(rows), site.predict(rows), rows["outcome"].dropna()
    assert found.gap == pytest.approx(largest_gap(predictions, rows["sex"], model.schema.label_type.unit))
    assert (found.rows, found.labelled_rows) == (880, 699)
    if target_type == "continuous":
        assert found.rmse == pytest.approx(root_mean_squared_error(known, predictions[known.index]))
        assert found.distribution_gap == pytest.approx(
            stats.ks_2samp(*dict(list(predictions.groupby(rows["sex"]))).values())[0]
        )
        np.testing.assert_allclose(found.groups["mean"], predictions.groupby(rows["sex"]).mean())
    else:
        assert found.accuracy == pytest.approx((predictions[known.index] == known).mean())
        assert found.balanced_accuracy == pytest.approx(balanced_accuracy_score(known, predictions[known.index]))
    assert f"the gap is {found.gap:.3f}" in str(found)
    assert site.audit(rows).tasks["gap"].item() == pytest.approx(found.gap)


@each_type
def test_the_logged_figures_are_those_of_the_predictions(target_type):
    model, data = fitted(target_type, "MAML"), datamodule(target_type, table := sites(target_type, (400,) * 8), draws=1)
    (logged,), predicted = trainer().test(model, data, verbose=False), pd.concat(trainer().predict(model, data))
    tasks = [own.set_index("index")["prediction"] for _, own in predicted.groupby("task")]
    unit = table["outcome"][table["site"].isin(data.describe().query("split == 'train'")["task"])]
    unit = unit.std(ddof=0) if target_type == "continuous" else None
    assert logged["test/parity_gap"] == pytest.approx(
        np.mean([largest_gap(own, table["sex"], unit) for own in tasks]), rel=1e-4
    )
    if target_type == "continuous":
        errors = [root_mean_squared_error(table["outcome"][own.index], own) for own in tasks]
        distances = [stats.ks_2samp(*(part for _, part in own.groupby(table["sex"])))[0] for own in tasks]
        assert [logged["test/rmse"], logged["test/distribution_gap"]] == pytest.approx(
            [np.mean(errors), np.mean(distances)], rel=1e-4
        )


@each_type
def test_rows_that_the_model_adapted_on_and_copies_are_never_met(target_type):
    rows = new_site(target_type, 1200, scored=True)
    site = fitted(target_type, "TaskCorrection").adapt(rows[:20], rows[20:600].drop(columns="outcome"))
    assert site.evaluate(rows[600:], max_gap=0.5).verdict == "met"
    for unfit in (rows[:600], pd.concat([rows[600:]] * 3, ignore_index=True)):
        assert site.evaluate(unfit, max_gap=0.5).verdict == "not enough evidence"
        assert site.audit(unfit, max_gap=0.5).tasks["verdict"].item() == "not enough evidence"


@each_type
def test_an_audit_read_in_parts_has_each_tasks_and_intersections_gap(target_type, monkeypatch):
    monkeypatch.setattr(decisions, "_ROWS_AT_ONCE", 170)
    rows = sites(target_type, (300, 500, 200))
    rows.to_csv("rows.csv", index=False)
    found = audit("rows.csv", "outcome", sensitive=["sex", "colour"], task="site", target_type=target_type)
    unit = rows["outcome"].std(ddof=0) if target_type == "continuous" else None
    assert len(found.tasks) == 9
    for task in found.tasks.itertuples():
        own = rows[rows["site"] == task.task]
        assert task.gap == pytest.approx(
            largest_gap(own["outcome"], [own[name] for name in task.attribute.split(" x ")], unit)
        )


def at_the_bound(target_type, tasks, size, gap):
    """Tasks whose true gap is exactly ``gap``: in two of four classes, or in skewed numbers."""
    rng, sex = np.random.default_rng(0), np.tile(np.arange(size) % 4 == 0, tasks)
    if target_type == "continuous":
        outcome = rng.exponential(size=len(sex)) + sex * gap / np.sqrt(1 - gap**2 * 3 / 16)
    else:
        outcome = (rng.random(len(sex))[:, None] > np.array([0.3, 0.6, 0.9]) + np.outer(sex, [gap, 0, 0])).sum(1)
    return pd.DataFrame({"site": np.arange(tasks).repeat(size), "sex": sex, "outcome": outcome})


@each_type
@pytest.mark.parametrize("size", [140, 800])
def test_a_gap_at_the_bound_is_rarely_given_either_verdict_and_a_far_one_usually(target_type, size):
    rows = at_the_bound(target_type, 300, size, 0.25)
    tasks = audited(rows, target_type, task="site", max_gap=0.25, min_ratio=None).tasks
    assert (tasks["verdict"] == "met").mean() <= 0.05
    assert not (tasks["verdict"] == "not met").any()
    assert audited(rows, target_type, max_gap=0.2).tasks["verdict"].item() == "not met"
    assert audited(rows, target_type, max_gap=0.3, min_ratio=None).tasks["verdict"].item() == "met"


def test_equal_means_do_not_hide_different_distributions():
    sex = np.arange(8000) % 2
    rows = pd.DataFrame({"sex": sex, "outcome": np.random.default_rng(0).normal(size=8000) * (0.1 + sex)})
    (task,) = audited(rows, "continuous").tasks.itertuples()
    assert task.verdict == "met"
    assert task.distribution_gap == pytest.approx(stats.ks_2samp(rows["outcome"][::2], rows["outcome"][1::2])[0])
    assert "The gap compares only means" in task.cautions


def test_a_small_gap_does_not_hide_a_class_that_one_group_never_gets():
    rows = pd.DataFrame({"sex": ["f", "m"] * 4000, "outcome": ["a", "a", "b", "b"] * 1900 + ["a", "top"] * 200})
    (task,) = audited(rows, "multiclass").tasks.itertuples()
    assert task.verdict == "met"
    assert "'top' is given more than twice as often to 'm' (5.0%) as to 'f' (0.0%)" in task.cautions


@each_type
def test_constant_or_missing_decisions_and_lone_groups_are_never_met(target_type):
    even = pd.DataFrame({"sex": ["f", "m"] * 3000, "outcome": [1.0, 1, 2, 2, 3, 3] * 1000})
    tasks = {
        "even": (even, "met", ""),
        "constant": (even.assign(outcome=2), "not enough evidence", "constant"),
        "blanks": (
            pd.concat([even, even[:2000:2].assign(outcome=np.nan)]),
            "not enough evidence",
            "missing_decisions_could_hide",
        ),
        "lone": (even.assign(sex="f"), "not enough evidence", "nothing_to_compare"),
        "unknown": (even.assign(sex=None), "not enough evidence", "nothing_to_compare"),
        "undecided": (even.assign(outcome=np.nan), "not enough evidence", "nothing_to_compare"),
        "one row": (pd.concat([even[::2], even[1:2]]), "not enough evidence", "small_groups"),
    }
    result = audited(pd.concat(rows.assign(site=name) for name, (rows, *_) in tasks.items()), target_type, task="site")
    for task in result.tasks.itertuples():
        assert task.verdict == tasks[task.task][1]
        assert tasks[task.task][2] in task.caution_codes
    result.save("audit")
    assert "nan" not in Page(Path("audit/audit.html")).text.split()


@each_type
def test_a_models_audit_names_its_figures_and_keeps_text_as_text(target_type):
    rows = sites(target_type, (500,) * 3, seed=4).replace({f"site-{place}": name for place, name in enumerate(HOSTILE)})
    first = rows.groupby("site").cumcount() < 20
    result = adapt_all(fitted(target_type, "MAML"), rows[first]).audit(rows[~first], max_gap=0.0)
    result.save("audit")
    page = Page(Path("audit/audit.html"))
    assert all(f"site {name}:" in page.text for name in HOSTILE)
    assert f"The gap is {result.tasks['gap'][0]:.3f}" in page.text
    assert ("ratio" in page.text) == (target_type == "continuous")


def test_an_audit_refuses_classes_that_are_spelled_unlike_the_labels_and_suggests_the_type():
    rows = sites("multiclass").assign(truth=lambda rows: rows["outcome"].map({"low": 1, "mid": 2, "high": 3}))
    with pytest.raises(ValueError, match="Spell the classes alike"):
        audited(rows, "multiclass", target="truth")
    with pytest.raises(ValueError, match="target_type='multiclass'"):
        audited(rows, "binary")
    with pytest.raises(ValueError, match="positive=.* no meaning"):
        audited(rows, "multiclass", positive="high")


def test_the_metrics_take_numbers_a_batch_at_a_time():
    preds, groups, features = torch.randn(90) * 3, torch.randint(3, (90,)), torch.randn(90, 2)
    named = (fairmeta.Discrimination, fairmeta.DecisionBoundaryCovariance)
    metrics = MetricCollection([metric(3, "numbers") for metric in named] + [fairmeta.Consistency(1, "numbers")])
    for part in torch.arange(90).split(20):
        metrics.update(preds[part], groups=groups[part], features=features[part])
    means, nearest = pd.Series(preds).groupby(groups.numpy()).mean(), torch.cdist(features, features).argsort(1)[:, 1]
    assert {name: float(value) for name, value in metrics.compute().items()} == pytest.approx(
        {
            "Discrimination": means.max() - means.min(),
            "DecisionBoundaryCovariance": max(abs(np.cov(groups == own, preds, ddof=0)[0, 1]) for own in range(3)),
            "Consistency": 1 - float((preds - preds[nearest]).abs().mean()),
        },
        rel=1e-5,
    )
    for metric in (fairmeta.ImpactRatio, fairmeta.EqualOpportunityGap, fairmeta.EqualizedOddsGap):
        with pytest.raises(ValueError, match=f"{metric.__name__} needs a favourable label"):
            metric(preds_are="numbers")


@each_type
@pytest.mark.slow
def test_a_comparison_has_fitting_rivals_and_measures(target_type):
    data = datamodule(target_type, sites(target_type, (500,) * 9), draws=2)
    results = compare(data, ["DecisionPDFM", "FairMAML"], folds_run=1, steps=30, grid=[1.0], workers=1, out="out")
    assert not results["failed"].any(), results["error"].tolist()
    found, measure = results.set_index("method"), "correlation" if target_type == "continuous" else "accuracy"
    assert list(found.index[2:]) == [
        "constant",
        "pooled_linear",
        "pooled_decorrelated",
        "pooled_trees",
        "trees_corrected",
    ]
    assert found["guarded_gap"]["constant"] == 1 and found["needs_group"].sum() == 1
    assert found[measure]["pooled_trees"] > found[measure]["constant"] + 0.3
    for fair, plain in (("trees_corrected", "pooled_trees"), ("pooled_decorrelated", "pooled_linear")):
        assert found["true_gap"][fair] < found["true_gap"][plain] / 2
    assert ("RMSE" in Page(Path("out/report.html")).text) == (target_type == "continuous")
    for options in ({"methods": ["FMAML"]}, {"criterion": "equalized_odds"}):
        with pytest.raises(ValueError, match="no meaning"):
            compare(data, **options)


def test_a_small_group_that_drew_none_of_the_rare_large_values_is_not_met():
    """The true gap is 0.28 standard deviations, and a third of the small groups hold only zeros."""
    rng, small = np.random.default_rng(0), np.tile(np.arange(3040) < 40, 100)
    outcome = rng.random(len(small)) < np.where(small, 0.028, 0.006)
    rows = pd.DataFrame({"site": np.arange(100).repeat(3040), "sex": small, "outcome": outcome * 1.0})
    assert (audited(rows, "continuous", task="site", max_gap=0.25).tasks["verdict"] == "met").mean() <= 0.05


def test_tasks_at_far_levels_are_told_that_their_gaps_look_small():
    site, sex = np.arange(4000) // 2000, np.arange(4000) % 2
    rows = pd.DataFrame({"site": site, "sex": sex, "outcome": 1000 * site + 5 * sex + np.arange(4000) // 2 % 40})
    for cautions in audited(rows, "continuous", task="site").tasks["cautions"]:
        assert "have one of only 11.8" in cautions


@pytest.mark.parametrize("fault", ["one cell", "another currency"])
def test_far_values_at_one_task_make_no_other_task_met(fault):
    rng, site, sex = np.random.default_rng(0), np.arange(12_000) // 3000, np.arange(12_000) % 2
    outcome = 50_000 + 10_000 * rng.normal(size=len(site)) + 4500 * sex * (site != 2)
    outcome[-1 if fault == "one cell" else site == 3] *= 150
    result = audited(pd.DataFrame({"site": site, "sex": sex, "outcome": outcome}), "continuous", task="site")
    # One cell cannot inflate the unit. A whole task can, and then the others' own spread keeps them from passing.
    unfair = "not met" if fault == "one cell" else "not enough evidence"
    assert result.tasks["verdict"][:3].tolist() == [unfair, unfair, "met"]
    assert any("A few values" in note for note in result.notes) == (fault == "one cell")


def test_classes_that_differ_only_in_capitals_are_named(monkeypatch):
    monkeypatch.setattr(decisions, "_ROWS_AT_ONCE", 100)
    rows = pd.DataFrame({"sex": ["f"] * 100 + ["m"] * 100, "outcome": ["AA", "B"] * 50 + ["Aa", " B"] * 50})
    audited(rows, "multiclass").save("audit")
    assert "count as one class" in Page(Path("audit/audit.html")).text
    with pytest.warns(UserWarning, match="count as one class"):
        datamodule("multiclass", sites("multiclass").replace({"low": "AA", "mid": "Aa"})).describe()


def test_one_class_for_all_is_judged_as_a_constant():
    (task,) = audited(pd.DataFrame({"sex": ["f", "m"] * 900, "outcome": "a"}), "multiclass").tasks.itertuples()
    assert task.verdict == "not enough evidence" and "the same decision" in task.cautions
    with pytest.raises(ValueError, match="nothing to audit"):
        audited(pd.DataFrame({"sex": ["f", "m"], "outcome": None}), "multiclass")


def test_a_ratio_of_classes_is_refused_even_at_its_usual_value():
    rows = new_site("multiclass", 100)
    with pytest.raises(ValueError, match="min_ratio=.* no meaning"):
        audited(rows, "multiclass", min_ratio=0.8)
    with pytest.raises(ValueError, match="min_ratio=.* no meaning"):
        fitted("multiclass", "MAML").adapt(rows[:20]).audit(rows[20:], min_ratio=0.8)


def test_the_audit_command_names_its_own_flag_for_the_type(capsys):
    sites("continuous").to_csv("rows.csv", index=False)
    with pytest.raises(SystemExit) as stopped:
        main(["audit", "rows.csv", "--decision", "outcome", "--sensitive", "sex"])
    assert " --target_type." in f"{stopped.value} {capsys.readouterr().err}"
