"""The correction, many tasks at once, and ONNX, for classes and for numbers."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from lightning_fairmeta import FMAML, PDFM, DecisionPDFM, FairBatch, TaskCorrection, load
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.labels import ClassLabel
from tests.helpers import trainer
from tests.label_types.helpers import CLASSES, SCORES, datamodule, each_type, fitted, new_site, quiet, sites
from tests.rollout.helpers import adapt_all, fit
from tests.rollout.test_onnx import served

pytestmark = quiet
THREE = ("f", "m", "x")


def gap_of(predictions, rows):
    outcomes = (
        pd.get_dummies(predictions) if predictions.dtype.kind != "f" else predictions.to_frame() / rows["outcome"].std()
    )
    means = outcomes.groupby(rows["sex"]).mean()
    return (means.max() - means.min()).max()


def adapted(model, rows):
    return model.adapt(rows[:20], rows[20:2000].drop(columns="outcome"))


@each_type
@pytest.mark.parametrize("groups", [("f", "m"), pytest.param(THREE, marks=pytest.mark.slow)])
@pytest.mark.parametrize("aware", [False, True])
def test_the_correction_closes_most_of_the_gap_on_later_rows(target_type, groups, aware):
    rows = new_site(target_type, 30_000, groups=groups, scored=True)
    fair, free = (
        adapted(fitted(target_type, "TaskCorrection", groups, group_aware=aware, max_gap=bound), rows).predict(
            rows[2000:]
        )
        for bound in (0.02, 1)
    )
    assert gap_of(free, rows) > 0.2
    assert gap_of(fair, rows) < 0.3 * gap_of(free, rows)
    if target_type == "continuous":
        assert fair.corr(rows["outcome"]) > 0.6
        assert abs(fair.mean() - rows["outcome"].mean()) < 2000
    else:
        assert (fair == rows["outcome"][2000:]).mean() > 0.55


@each_type
def test_the_terms_of_an_explanation_add_up_to_the_prediction(target_type):
    rows = new_site(target_type, 2200)
    site, rows = adapted(fitted(target_type, "DecisionPDFM"), rows), rows[2000:]
    terms = site.explain(rows)
    if target_type == "continuous":
        total = terms[["prediction_before", "task_shift", "task_head", "correction"]].sum(axis=1)
        np.testing.assert_allclose(total, site.predict(rows), atol=0.05)
    else:
        before, shift, head, correction = (
            terms.filter(like=name).to_numpy() for name in ("score_before", "task_shift", "task_head", "correction")
        )
        after = before * np.exp(shift + head + correction)
        np.testing.assert_allclose(after / after.sum(1, keepdims=True), site.predict_proba(rows), atol=1e-5)
        assert site.predict(rows).tolist() == site.predict_proba(rows).idxmax(axis=1).tolist()
        assert site.predict_proba(rows).columns.tolist() == CLASSES


@each_type
@pytest.mark.parametrize("name", ["PDFM", "DecisionPDFM", "TaskCorrection", "LAFTR"])
def test_all_tasks_at_once_get_the_models_that_each_would_and_keep_them_when_saved(target_type, name):
    rows = sites(target_type, (300, 25, 140), seed=3, scored=name == "TaskCorrection").replace(
        "site-", "new-", regex=True
    )
    rows["outcome"] = rows["outcome"].where(rows.groupby("site").cumcount() < 20)
    adapt_all(model := fitted(target_type, name), rows).save("sites")
    for _, own in rows.groupby("site"):
        together, alone = (
            site.predict(own) if target_type == "continuous" else site.predict_proba(own)
            for site in (load("sites"), model.adapt(own))
        )
        np.testing.assert_allclose(together, alone, rtol=1e-4, atol=1e-4)


@each_type
def test_a_saved_correction_gives_the_same_model(target_type):
    rows = new_site(target_type, 400, scored=True)
    (fair := fitted(target_type, "TaskCorrection")).save("fair")
    assert adapted(load("fair"), rows).predict(rows).equals(adapted(fair, rows).predict(rows))


@each_type
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PDFM", {}),
        ("DecisionPDFM", {}),
        ("TaskCorrection", {"groups": THREE}),
        ("TaskCorrection", {"groups": THREE, "group_aware": True}),
        pytest.param("own", {}, marks=pytest.mark.slow),
    ],
)
def test_onnxruntime_gives_the_same_predictions(target_type, name, options):
    rows = new_site(target_type, 500, groups=options.get("groups", ("f", "m")), scored=name == "TaskCorrection")
    if name == "own":
        data = datamodule(target_type)
        model = fit(
            DecisionPDFM(
                network=nn.Sequential(nn.Linear(5, 8), nn.GELU(), nn.Linear(8, data.num_outputs)), inner_steps=5
            ),
            data,
        )
    else:
        model = fitted(target_type, name, **options)
    site = adapted(model, rows)
    rows.loc[:3, ["skill", "colour"]] = np.nan, "unseen"
    scores, predictions = served(site, rows)
    if target_type == "continuous":
        np.testing.assert_allclose(predictions, site.predict(rows), atol=0.1)
        np.testing.assert_allclose(site.export()(site.encode(rows)).detach().flatten(), predictions, atol=0.1)
    else:
        np.testing.assert_allclose(scores, site.predict_proba(rows), atol=1e-5)
        assert predictions.tolist() == site.predict(rows).tolist()


def test_the_labels_unit_changes_the_predictions_unit_and_nothing_else():
    def predictions(convert):
        torch.manual_seed(0)
        table, rows = (
            own.assign(outcome=convert(own["outcome"])) for own in (sites("continuous"), new_site("continuous", 200))
        )
        return adapted(fit(DecisionPDFM(), datamodule("continuous", table)), rows).predict(rows)

    np.testing.assert_allclose(
        predictions(lambda dollars: dollars / 1e9 - 3), predictions(lambda dollars: dollars) / 1e9 - 3, atol=1e-8
    )


@each_type
@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: FMAML(), "FMAML"),
        (lambda: DecisionPDFM(criterion="equalized_odds"), "criterion='equalized_odds'"),
        (lambda: DecisionPDFM(capacity=0.2), "capacity="),
        (lambda: DecisionPDFM(min_ratio=0.8), "min_ratio="),
        (lambda: DecisionPDFM(miss_cost=3), "miss_cost="),
        (lambda: DecisionPDFM(adverse=True), "adverse="),
    ],
)
def test_what_needs_a_favourable_label_is_refused_by_name(target_type, build, named):
    with pytest.raises(ValueError, match=f"{named}.* no meaning for target_type='{target_type}'"):
        trainer().fit(build(), datamodule(target_type))


@each_type
def test_so_it_is_at_a_new_task_and_with_fairbatch(target_type):
    site = fitted(target_type, "PDFM").adapt(rows := new_site(target_type, 60))
    calls = [
        lambda: trainer(callbacks=[FairBatch()]).fit(PDFM(), datamodule(target_type)),
        lambda: site.evaluate(rows, criterion="equal_opportunity"),
        lambda: site.evaluate(rows, adverse=True),
        lambda: site.predict_proba(rows) if target_type == "continuous" else site.audit(rows, min_ratio=0.9),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=f"no meaning for target_type='{target_type}'"):
            call()


def test_score_columns_must_match_the_classes():
    data = datamodule("multiclass", sites("multiclass", (200,) * 8, scored=True))
    with pytest.raises(ValueError, match="a column of its own for each of the classes 'high', 'low', 'mid'"):
        TaskCorrection("p_high").fit(data, verbose=False)
    backwards = dict(reversed(SCORES["multiclass"].items()))
    found, expected = (
        TaskCorrection(given).fit(data, verbose=False) for given in (backwards, ["p_high", "p_low", "p_mid"])
    )
    assert found.multipliers.equal(expected.multipliers)


@pytest.mark.parametrize("name", ["PDFM", "DecisionPDFM", "TaskCorrection"])
def test_a_mistyped_number_is_reported_and_counts_as_missing(name):
    model, rows = fitted("continuous", name), new_site("continuous", 60, scored=name == "TaskCorrection")
    slip, blank = (rows.assign(outcome=rows["outcome"].mask(rows.index == 7, value)) for value in (5e6, np.nan))
    with pytest.warns(UserWarning, match="1 label very far"):
        site = model.adapt(slip)
    np.testing.assert_array_equal(site.predict(rows), model.adapt(blank).predict(rows))
    both = model.adapt_all(pd.concat([rows.assign(site="clean"), slip], ignore_index=True), verbose=False)
    assert both.summary["cautions"].str.contains("1 label").tolist() == [False, True]


@pytest.mark.parametrize(
    ("bound", "gap", "expected"),
    [(0.02, 0.01, 0), (0.02, 0.06, 0.01 + 0.005), (0.02, 0.3, 0.02 + 0.2 + 0.005), (0.15, 0.3, 0.15 + 0.005)],
)
def test_an_excess_among_classes_counts_a_quarter_up_to_a_gap_of_a_tenth(bound, gap, expected):
    rates = torch.tensor([[0.5, 0.5 - gap], [0.25, 0.25 + gap / 2], [0.25, 0.25 + gap / 2]], dtype=torch.float64)
    assert Aim(max_gap=bound, label_type=ClassLabel.of_codes(3)).loss(rates).item() == pytest.approx(expected)
