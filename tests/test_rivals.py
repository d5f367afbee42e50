"""The rival that fits thresholds on a task's own rows, and comparisons under a capacity or of a user's model."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from lightning_fairmeta import compare
from lightning_fairmeta.comparison.thresholds import Thresholds, gains_and_cells
from lightning_fairmeta.correction.aim import Aim
from tests.helpers import datamodule, sites

GENERATOR = np.random.default_rng(0)
GROUPS = GENERATOR.integers(3, size=900)
LOGITS = GENERATOR.normal(size=900) + 0.7 * GROUPS - 0.7


def selected(aim, groups=GROUPS):
    rows = gains_and_cells(LOGITS, np.eye(3)[groups], aim)
    return pd.Series(Thresholds.fit(*rows, aim).margins(*rows) > 0)


def test_thresholds_gain_as_much_as_a_search_of_all_fair_rates():
    gains = pd.Series(2 * expit(LOGITS) - 1)
    ranks = gains.groupby(GROUPS).rank(ascending=False, pct=True)
    best = max(gains[ranks <= rate].sum() for rate in np.linspace(0, 1, 301))
    chosen = selected(Aim(max_gap=0))
    assert np.ptp(chosen.groupby(GROUPS).mean()) < 0.01
    assert gains[chosen].sum() == pytest.approx(best, rel=0.01)


def test_thresholds_keep_a_bound_and_a_capacity_and_pass_over_an_absent_group():
    groups = GROUPS.clip(1)
    chosen = selected(Aim(max_gap=0.05, capacity=0.2), groups)
    assert chosen.mean() == pytest.approx(0.2, abs=0.005)
    assert np.ptp(chosen.groupby(groups).mean()) == pytest.approx(0.05, abs=0.005)


def test_thresholds_close_the_expected_opportunity_gap():
    chosen = selected(Aim("equal_opportunity", max_gap=0))
    positive = pd.Series(expit(LOGITS))
    assert np.ptp((chosen * positive).groupby(GROUPS).sum() / positive.groupby(GROUPS).sum()) < 0.01


@pytest.mark.slow
def test_under_a_capacity_all_select_that_share_and_show_their_impact_ratio():
    data = datamodule(sites((1200,) * 4), draws=1)
    options = {"folds": 2, "folds_run": 1, "steps": 20, "workers": 1}
    results = compare(data, ["DecisionPDFM", "MaskedMAML"], capacity=0.2, **options).set_index("method")
    assert results["selection_rate"].tolist() == pytest.approx([0.2] * len(results), abs=0.002)
    assert results["balanced_accuracy"]["constant"] == pytest.approx(0.5, abs=0.04)
    # With two groups of one size, the rates lie half the gap below and above the share.
    half = results["parity_gap"] / 2
    assert results["impact_ratio"].tolist() == pytest.approx(((0.2 - half) / (0.2 + half)).tolist(), abs=0.03)
    ratios = results["impact_ratio"]
    assert ratios[["DecisionPDFM", "trees_corrected", "trees_site_thresholds"]].min() > ratios["pooled_trees"] + 0.1


@pytest.mark.slow
def test_your_own_model_takes_part_as_a_column_of_scores_or_as_an_estimator():
    table = sites((800,) * 6).drop(columns="colour")
    table["risk"] = 1.5 * table["skill"] + table["proxy"]
    options = {"folds": 3, "folds_run": 1, "workers": 1}
    given = compare(datamodule(table, draws=1), [], score_column="risk", **options).set_index("method")
    trained = compare(datamodule(table.drop(columns="risk"), draws=1), [], estimator=LogisticRegression(), **options)
    for results in (given, trained.set_index("method")):
        assert not results["failed"].any()
        # Both are the model that made the labels, which the pooled regression finds too.
        assert results["accuracy"]["your_model"] == pytest.approx(results["accuracy"]["pooled_linear"], abs=0.01)
        gaps = results["parity_gap"]
        assert max(gaps["your_model_thresholds"], gaps["your_model_corrected"]) < gaps["your_model"] / 2
        assert results["needs_group"].filter(like="your").tolist() == [False, True, False]
    with pytest.raises(ValueError, match="no column 'rsk'"):
        compare(datamodule(table), [], score_column="rsk")
