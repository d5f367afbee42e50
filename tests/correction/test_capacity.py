"""A capacity is kept, and the forecast says how closely."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_fairmeta import DecisionPDFM, load
from lightning_fairmeta.errors import InputError
from tests.correction.helpers import corrected, new_task, shared, tasks
from tests.helpers import datamodule, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
TABLE = tasks(6)
NEW = new_task()


def selected(site, rows):
    return (site.predict(rows) == "yes").mean()


def banded(rows, top):
    """Five bands, of which the highest holds about a share ``top`` of the rows."""
    return rows.assign(risk=np.digitize(rows.risk, TABLE.risk.quantile(np.linspace(0, 1 - top, 5)[1:])))


@pytest.mark.parametrize(("top", "capacity", "reached"), [(0.2, 0.15, 0.2), (0.1, 0.15, 0.1), (0.1, 0.25, 0.325)])
def test_a_score_of_five_bands_selects_the_nearest_share_that_it_can(top, capacity, reached):
    rows = banded(NEW, top)
    fair = corrected(banded(TABLE, top), capacity=capacity, max_gap=1, group_aware=True)
    with pytest.warns(UserWarning, match=f"against capacity={capacity}"):
        site = fair.adapt(unlabelled=rows[:4000])
    assert selected(site, rows) == pytest.approx(reached, abs=0.03)
    assert site.forecast().selected_share == pytest.approx(selected(site, rows[4000:]), abs=0.02)
    assert selected(fair.adapt(), rows) == selected(site, rows)


def test_the_features_break_ties_where_they_close_the_gap():
    rows = banded(NEW, 0.2)
    site = corrected(banded(TABLE, 0.2), capacity=0.15).adapt(unlabelled=rows[:4000])
    assert selected(site, rows[4000:]) == pytest.approx(0.15, abs=0.015)


def test_ties_that_would_select_many_times_the_capacity_are_refused():
    with pytest.raises(InputError, match="capacity=0.05.*finer score"):
        corrected(banded(TABLE, 0.3), capacity=0.05, max_gap=1, group_aware=True)


@pytest.mark.parametrize("size", [20, 100])
def test_stronger_sites_keep_the_capacity_and_the_forecast_covers_their_share(size):
    fair = shared(capacity=0.2)
    stronger = NEW[(NEW.risk > 0.5) | (NEW.index % 4 == 0)]
    later = stronger[-1500:]
    assert selected(fair.adapt(), later) > 0.28
    first = stronger[: 50 * size].assign(site=np.arange(50).repeat(size))
    sites = fair.adapt_all(unlabelled=first, verbose=False)
    shares = np.array([selected(site, later.drop(columns="site")) for site in sites.values()])
    low, high = np.array([site.forecaster.selected.median_and_interval(0.9)[1] for site in sites.values()]).T
    assert shares.mean() == pytest.approx(0.2, abs=0.03)
    assert np.mean((low < shares) & (shares < high)) > 0.8


def meta_trained(**options):
    torch.manual_seed(0)
    model = DecisionPDFM(**options)
    trainer().fit(model, datamodule(TABLE, drop="risk"))
    return model


@pytest.mark.parametrize(
    ("make", "options"), [(shared, {}), (shared, {"group_aware": True}), (meta_trained, {"group_aware": True})]
)
def test_rows_without_a_group_count_toward_the_capacity(make, options):
    rows = NEW.assign(sex=NEW.sex.mask((NEW.risk > 0.5) & (NEW.index % 5 > 0)))
    assert rows.sex.isna().mean() > 0.35
    site = make(capacity=0.2, **options).adapt(rows[:20], rows[20:3000])
    assert selected(site, rows[20:3000]) == pytest.approx(0.2, abs=0.003)
    assert site.forecast().rows == 3000


def test_the_forecast_of_the_selected_share_is_its_sampling_error_and_is_saved():
    shared().adapt(unlabelled=NEW[:1000]).save("site")
    site = load("site")
    share = selected(site, NEW[:1000])
    error = 1.645 * np.sqrt(share * (1 - share) / 1000)
    assert site.forecast().selected_share_interval == pytest.approx((share - error, share + error), abs=0.001)
    summary = shared().adapt_all(unlabelled=NEW[:1000], verbose=False).summary
    pd.testing.assert_series_equal(summary.selected_share, pd.Series([share], name="selected_share"), atol=0.001)
