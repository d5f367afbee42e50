"""A forest gives its own training rows nearly their labels as scores. No figure may rest on those."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

from lightning_fairmeta import load
from tests.correction.helpers import task
from tests.estimators.helpers import Spy, earlier, fit, later, shared

pytestmark = pytest.mark.filterwarnings("ignore:The summary has cautions", "ignore:Closing the gap costs")


def test_an_audit_of_the_training_rows_is_never_met():
    _, models = shared()
    rows = earlier().assign(site="north").sample(frac=1, random_state=0)
    loose = {"max_gap": 0.9, "min_ratio": None}
    assert models.audit(later(300, seed=2), **loose).tasks["verdict"].tolist() == ["met", "met"]
    assert models.audit(rows, **loose).tasks["verdict"].tolist() != ["met"]


def test_changes_are_not_told_from_the_training_rows():
    _, models = shared()
    assert models.changes(later(), by="sex")["rows"].sum() == 240
    with pytest.raises(ValueError, match="was trained on these rows"):
        models.changes(earlier().assign(site="north"))


def test_training_rows_are_refused_where_their_held_out_scores_are_not_known():
    fair, _ = shared()
    rows = earlier()[:150]
    assert fair.adapt(unlabelled=rows).rows_used == 150
    with pytest.raises(ValueError, match="was trained on these rows"):
        fair.adapt(rows.drop(columns="site"))
    fair.save("fair")
    loaded = load("fair", estimator=fair.estimator_)
    with pytest.raises(ValueError, match="was trained on these rows of 'site-0'"):
        loaded.adapt_all(pd.concat([rows, later()]), verbose=False)
    assert loaded.adapt(later()[:120].assign(site="site-0")).rows_used == 120


@pytest.mark.slow
def test_an_estimator_that_memorises_nothing_may_adapt_on_its_training_rows():
    assert fit(Spy()).adapt(earlier()[:150].drop(columns="site")).rows_used == 150


@pytest.mark.slow
def test_a_forests_forecast_holds_at_new_sites_and_at_those_that_it_was_trained_on():
    rng = np.random.default_rng(0)
    tilts = rng.normal(size=40) * 0.15

    def rows_at(numbers, rows):
        parts = [task(rng, rows, f"site-{number}", tilts[number]) for number in numbers]
        return pd.concat(parts, ignore_index=True).drop(columns="risk")

    table = rows_at(range(20), 400)
    fair = fit(RandomForestClassifier(20, random_state=0), table, max_gap=0.02)
    assert fair.estimator_.score(table[["skill", "proxy"]], table["outcome"] == "yes") > 0.98
    models = fair.adapt_all(unlabelled=pd.concat([table, rows_at(range(20, 40), 400)]), verbose=False)

    future = rows_at(range(40), 3000)
    rates = (models.predict(future) == "yes").groupby([future["site"], future["sex"]]).mean().unstack()
    gaps = (rates["m"] - rates["f"]).abs()
    for numbers in (range(20), range(20, 40)):
        names = [f"site-{number}" for number in numbers]
        highest = [models[name].forecast().interval[1] for name in names]
        # Twice the standard error of a gap on those rows.
        assert (gaps[names] <= np.add(highest, 0.036)).mean() >= 0.9
        assert gaps[names].mean() < np.mean(highest)
