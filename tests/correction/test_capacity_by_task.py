"""Adapting gives each task a capacity of its own, whatever the fit's operating point was."""

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import EpisodicDataModule, TaskCorrection, load
from lightning_fairmeta.errors import InputError
from tests.correction.helpers import corrected, new_task, rates, shared, tasks
from tests.rollout.helpers import adapt_all, fitted, new_sites

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
NEW = new_task().drop(columns="site")


def sites_of(*names, rows=200):
    return NEW[: rows * len(names)].assign(site=np.repeat(names, rows))


def selected(site, rows):
    return (site.predict(rows) == "yes").mean()


def capacities(sites):
    return {name: site.forecaster.aim.capacity for name, site in sites.items()}


@pytest.mark.parametrize(
    "options", [{}, {"capacity": 0.2}, pytest.param({"group_aware": True}, marks=pytest.mark.slow)]
)
def test_each_task_selects_its_own_share_with_a_small_gap(options):
    asked = {"north": 0.1, "south": 0.7}
    sites = adapt_all(shared(**options), unlabelled=sites_of(*asked, rows=2000), capacity=asked)
    for name, capacity in asked.items():
        assert selected(sites[name], NEW[4000:]) == pytest.approx(capacity, abs=0.025)
        assert np.ptp(rates(sites[name], NEW[4000:])) < 0.05
    assert sites.summary.selected_share.tolist() == pytest.approx([0.1, 0.7], abs=0.002)
    assert not sites.summary.cautions.any()


def test_the_forecast_is_of_the_tasks_own_share():
    fair = shared(capacity=0.2)
    forecast = fair.adapt(unlabelled=NEW[:200], capacity=0.6).forecast()
    error = 1.645 * np.sqrt(0.6 * 0.4 / 200)
    assert forecast.selected_share_interval == pytest.approx((0.6 - error, 0.6 + error), abs=0.006)
    # Two rates that lie evenly around 0.6 have this ratio.
    assert forecast.impact_ratio == pytest.approx((0.6 - forecast.gap / 2) / (0.6 + forecast.gap / 2), abs=0.005)


@pytest.mark.parametrize("options", [{}, {"capacity": 0.2}])
def test_a_task_gets_the_same_rule_alone_and_among_others(options):
    fair = shared(**options)
    rows = sites_of("a", "b", "c", "d")
    asked = {"a": 0.1, "b": 0.2, "d": 0.45}
    sites = adapt_all(fair, unlabelled=rows, capacity=asked)
    for name, own in rows.groupby("site"):
        alone = fair.adapt(unlabelled=own, capacity=asked.get(name))
        assert sites[name].predict_proba(NEW[:50]).tolist() == pytest.approx(alone.predict_proba(NEW[:50]).tolist())
    assert capacities(sites) == asked | {"c": options.get("capacity")}


def test_the_fits_own_capacity_changes_nothing_and_needs_no_rows():
    fair = shared(capacity=0.2)
    for rows in (NEW[:0], NEW[:7], NEW[:200]):
        given = fair.adapt(unlabelled=rows, capacity=0.2)
        assert given.predict_proba(NEW[:50]).equals(fair.adapt(unlabelled=rows).predict_proba(NEW[:50]))


def test_capacities_are_saved_and_shown_also_from_a_loaded_correction():
    shared().save("fair")
    adapt_all(load("fair"), unlabelled=sites_of("a", "b"), capacity={"b": 0.25}).save("sites")
    sites = load("sites")
    assert capacities(sites) == {"a": None, "b": 0.25}
    assert sites.summary.capacity.tolist() == pytest.approx([np.nan, 0.25], nan_ok=True)
    assert "0.250" in repr(sites)
    assert selected(sites["b"], NEW[200:400]) == pytest.approx(0.25, abs=0.006)


@pytest.mark.slow
def test_a_capacity_takes_the_place_of_costs():
    site = shared(miss_cost=4).adapt(unlabelled=NEW[:2000], capacity=0.15)
    assert selected(site, NEW[:2000]) == pytest.approx(0.15, abs=0.001)
    assert np.ptp(rates(site, NEW[2000:])) < 0.04
    assert (site.forecaster.aim.capacity, site.forecaster.aim.miss_cost) == (0.15, 1)


@pytest.mark.parametrize("name", ["DecisionPDFM", pytest.param("odds", marks=pytest.mark.slow)])
def test_a_trained_model_takes_capacities(name):
    rows = new_sites()
    asked = {"new-0": 0.1, "new-1": 0.3, "new-2": 0.6}
    sites = adapt_all(fitted(name), rows, capacity=asked)
    shares = (sites.predict(rows) == "yes").groupby(rows.site).mean()
    assert shares.to_dict() == pytest.approx(asked, abs=0.004)


@pytest.mark.parametrize(
    "capacity",
    [
        {" NORTH": 0.1, 7: 0.3},
        {"north": 0.1, "7": np.float64(0.3), "closed": np.nan},
        pd.Series([0.1, 0.3, 0.3], ["North", 7.0, 7.0]),
    ],
)
def test_names_match_as_tasks_do_and_a_full_mapping_may_name_others(capacity):
    sites = adapt_all(shared(), unlabelled=sites_of("North", "7", rows=40), capacity=capacity)
    assert capacities(sites) == {"North": 0.1, "7": 0.3}


def test_a_task_that_is_mapped_to_none_keeps_the_fits_setting():
    asked = {"a": None, "b": 0.3, "closed": 0.1}
    sites = adapt_all(shared(capacity=0.2), unlabelled=sites_of("a", "b", rows=40), capacity=asked)
    assert capacities(sites) == {"a": 0.2, "b": 0.3}


def test_a_task_of_two_columns_is_named_by_a_tuple_or_as_the_summary_does():
    rows = sites_of("a", "b", rows=40).assign(year=2027)
    asked = {("A", 2027): 0.1, "b / 2027": 0.3}
    sites = adapt_all(shared(), unlabelled=rows, task=["site", "year"], capacity=asked)
    assert sites.summary.capacity.tolist() == [0.1, 0.3]


@pytest.mark.parametrize(
    ("capacity", "message"),
    [
        *(({"north": 0.1, "south": share}, f"capacity={share} at 'south'") for share in (15, np.nan, True, 0, 1)),
        (15, "capacity=15 must be a share"),
        (0, "capacity=0 must be a share"),
        ("15%", "capacity='15%' must be a share"),
        ([0.1, 0.2], "is a list"),
        ({"north": 0.1, "suoth": 0.2}, "'suoth'.*leaves out 'south'"),
        (pd.Series([0.1, 0.2]), "names 0, 1.*leaves out 'north', 'south'"),
        ({"north": 0.1, "North": 0.2}, "'north' both 0.1 and 0.2"),
    ],
)
def test_a_slip_in_the_capacities_is_refused_by_name(capacity, message):
    with pytest.raises(InputError, match=message):
        adapt_all(shared(), unlabelled=sites_of("north", "south", rows=40), capacity=capacity, check=False)


def test_adapt_takes_no_mapping():
    with pytest.raises(InputError, match="adapt_all"):
        shared().adapt(unlabelled=NEW[:40], capacity={"all": 0.1})


def test_a_method_without_a_correction_refuses_a_capacity():
    with pytest.raises(InputError, match="capacity= needs a correction.*DecisionPDFM"):
        adapt_all(fitted("Pretrain"), new_sites(), capacity=0.1)


@pytest.mark.slow
def test_a_number_refuses_a_capacity():
    table = tasks(4, 100).assign(outcome=lambda rows: rows.skill + rows.proxy)
    data = EpisodicDataModule(table, "site", "outcome", sensitive="sex", test_tasks=0, target_type="continuous")
    fair = TaskCorrection("skill", max_gap=1, group_aware=True).fit(data, verbose=False)
    with pytest.raises(InputError, match="capacity= needs a favourable label"):
        fair.adapt(unlabelled=NEW[:40].drop(columns="outcome"), capacity=0.1)


@pytest.mark.parametrize("size", [3, 19])
def test_a_task_with_too_few_rows_for_its_capacity_is_refused_or_marked(size):
    rows = sites_of("large", "small", rows=20)[: 20 + size]
    with pytest.raises(InputError, match="At 'small': capacity=0.1 takes at least 20 rows.*check=False"):
        adapt_all(shared(), unlabelled=rows, capacity=0.1)
    sites = adapt_all(shared(), unlabelled=rows, capacity=0.1, check=False)
    assert sites.summary.cautions.str.contains("at least 20 rows").tolist() == [False, True]
    low, high = sites["small"].forecast().selected_share_interval
    assert low < selected(sites["small"], NEW) < high


def test_a_task_without_rows_keeps_the_fits_rule_and_its_forecast():
    site = shared().adapt(capacity=0.1, check=False)
    assert site.predict(NEW[:200]).equals(shared().adapt().predict(NEW[:200]))
    assert site.forecast().gap == pytest.approx(shared().adapt().forecast().gap)


def test_ties_that_would_select_many_times_a_tasks_capacity_are_refused():
    def banded(rows):
        return rows.assign(risk=np.digitize(rows.risk, [0.3, 0.5, 0.7]))

    fair = corrected(banded(tasks(6)), max_gap=1, group_aware=True)
    with pytest.raises(InputError, match="capacity=0.05.*finer score"):
        fair.adapt(unlabelled=banded(NEW[:1000]), capacity=0.05)


def test_the_spread_is_that_of_the_corrected_logits_and_is_saved():
    shared().adapt(unlabelled=NEW[:1000]).save("site")
    site = load("site")
    chances = site.predict_proba(NEW[:1000])
    assert site.forecaster.selected.spread == pytest.approx(np.log(chances / (1 - chances)).std(), rel=0.005)
    assert shared().adapt().forecaster.selected.spread == 1


@pytest.mark.slow
def test_the_interval_holds_a_gap_that_only_appears_at_the_new_capacity():
    """One group's scores vary more, so it leads among the highest tenth, although the groups are level at a half."""

    def stretched(rows):
        logits = 1.5 * rows.skill * np.where(rows.sex == "m", 1.1, 0.9)
        chances = 1 / (1 + np.exp(-logits))
        is_positive = np.random.default_rng(0).random(len(rows)) < chances
        return rows.assign(risk=chances, outcome=np.where(is_positive, "yes", "no"))

    fair = corrected(stretched(tasks(24, 1000, spread=0)), group_aware=True)
    rows = stretched(new_task(32_000)).assign(site=np.arange(32_000) // 200)
    sites = adapt_all(fair, unlabelled=rows[:12_000], capacity=0.1)
    later = rows[12_000:].drop(columns="site")
    gaps = np.array([np.ptp(rates(site, later)) for site in sites.values()])
    assert np.mean(gaps > sites.summary.gap_high) <= 0.1
    assert gaps.mean() < 0.03
