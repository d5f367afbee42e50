"""What steering does to a site's gap and its selected share, measured on the log with pandas."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

from lightning_fairmeta import EpisodicDataModule, TaskCorrection, load
from tests.label_types import helpers as label_types
from tests.over_time.streams import GROUPS, adapted, gaps, people, rates, run
from tests.rollout.helpers import adapt_all, fitted, new_sites

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
LOG = ["site", "sex", "hired"]
DRIFTED = {"north": 1.0, "south": -0.2}
STILL = {"north": 0.4, "south": 0.4}


def months(leads=DRIFTED, rows=200, count=24, **options):
    return [people(leads, rows, 100 + number, **options) for number in range(count)]


def decided(sites, rows):
    return rows.assign(hired=sites.predict(rows, check=False) == "yes")


def expected_accuracy(log):
    """The score is each row's true logit."""
    chance = expit(log["score"])
    return chance.where(log["hired"] == 1, 1 - chance).groupby(log["site"]).mean()


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({}, None),
        pytest.param({}, LOG, marks=pytest.mark.slow),
        pytest.param({"group_aware": False}, None, marks=pytest.mark.slow),
    ],
    ids=["rows", "log", "without the group"],
)
def test_the_gap_of_all_decisions_returns_to_the_bound_after_a_drift(options, columns):
    first = adapted(**options)
    _, log = run(first, months(), columns=columns)
    assert gaps(decided(first, log)).min() > 0.06
    assert gaps(log).max() <= 0.02


@pytest.mark.slow
def test_four_groups_are_brought_together():
    groups = ("a", "b", "c", "d")
    first = adapted(groups)
    _, log = run(first, months(rows=400, groups=groups))
    assert gaps(decided(first, log)).min() > 0.06
    assert gaps(log).max() <= 0.02


@pytest.mark.slow
def test_a_ratio_and_a_capacity_are_both_kept():
    first = adapted(capacity=0.15, min_ratio=0.8)
    _, log = run(first, months(level=0.6))
    once = decided(first, log)
    assert once["hired"].mean() > 0.25
    assert (rates(once).min(axis=1) / rates(once).max(axis=1)).min() < 0.8
    assert log.groupby("site")["hired"].mean().tolist() == pytest.approx([0.15, 0.15], abs=0.005)
    assert (rates(log).min(axis=1) / rates(log).max(axis=1)).min() >= 0.8


@pytest.mark.slow
def test_an_adverse_label_has_both_its_ratios_kept():
    first = adapted(min_ratio=0.8, adverse=True)
    _, log = run(first, months({"north": 1.2, "south": 1.2}, level=1.0))

    def lower_ratio(log):
        return min((own.min(axis=1) / own.max(axis=1)).min() for own in (rates(log), 1 - rates(log)))

    assert lower_ratio(decided(first, log)) < 0.7
    assert lower_ratio(log) >= 0.8


@pytest.mark.slow
@label_types.each_type
def test_classes_and_numbers_are_steered(target_type):
    def drifted(seed):
        rows = label_types.new_site(target_type, 300, seed, scored=True)
        is_man = rows["sex"] == "m"
        if target_type == "continuous":
            return rows.assign(guess=rows["guess"] + 1500 * is_man)
        scores = rows[["p_high", "p_low", "p_mid"]] * np.where(is_man.to_numpy()[:, None], [4, 1, 1], 1)
        return rows.assign(**scores.div(scores.sum(axis=1), axis=0))

    def gap(rows, decisions):
        outputs = decisions.to_frame() / 15_000 if target_type == "continuous" else pd.get_dummies(decisions)
        return outputs.groupby(rows["sex"]).mean().diff().abs().max().max()

    fair = label_types.fitted(target_type, "TaskCorrection", group_aware=True)
    sites = first = adapt_all(fair, label_types.new_site(target_type, 1000, scored=True))
    log = []
    for month in range(20):
        rows = drifted(10 + month)
        log.append(rows.assign(decided=sites.predict(rows)))
        sites = sites.update(log[-1], month, "decided")
    log = pd.concat(log, ignore_index=True)
    assert gap(log, log["decided"]) < gap(log, first.predict(log)) - 0.025


@pytest.mark.slow
def test_months_of_any_size_and_absent_sites_and_groups():
    generator = np.random.default_rng(0)
    year = [people(DRIFTED, rows, 100 + rows) for rows in generator.permutation([1, 3, 8, 40, 150, 400, 900] * 4)]
    year = [rows.assign(score=rows["score"] + 1e-3 * number) for number, rows in enumerate(year)]
    year[2] = year[2].query("site == 'north'")
    year[5] = people(DRIFTED, 30, 0).query("sex == 'f'")
    _, log = run(adapted(), year)
    assert gaps(log).max() <= 0.02


def test_a_site_without_rows_keeps_its_rule_and_no_site_depends_on_another():
    first = adapted()
    (rows,) = months(count=1)
    probe = people(DRIFTED, 50, 0)
    is_north = probe["site"] == "north"
    alone = first.update(rows.query("site == 'north'"), 1).predict_proba(probe)
    together = first.update(rows, 1).predict_proba(probe)
    assert alone[~is_north].equals(first.predict_proba(probe)[~is_north])
    assert not alone[is_north].equals(first.predict_proba(probe)[is_north])
    pd.testing.assert_series_equal(alone[is_north], together[is_north], atol=1e-6)


def test_a_decision_does_not_depend_on_the_rest_of_its_batch():
    sites, _ = run(adapted(capacity=0.15, min_ratio=0.8), months(count=2))
    probe = people(DRIFTED, 20, 0)
    assert [sites.predict(row).item() for row in probe.to_dict("records")] == sites.predict(probe).tolist()


def test_an_earlier_gap_is_repaid_until_the_window_has_passed_it():
    def lead_of_men(window, count):
        favouring_men = people(STILL, 2000, 2).assign(hired=lambda rows: (rows["sex"] == "m") | (rows["score"] > 1))
        sites = adapted().update(favouring_men, 1, "hired", window=window)
        sites, _ = run(sites, months(STILL, 2000, count=count), window=window)
        of_groups = rates(decided(sites, people(STILL, 20_000, 3)))
        return (of_groups["m"] - of_groups["f"]).tolist()

    # Repayment is at its limit, which is a gap of 0.1.
    assert lead_of_men(None, 1) == pytest.approx([-0.1, -0.1], abs=0.025)
    assert max(lead_of_men(None, 5)) < -0.04
    assert lead_of_men(3, 5) == pytest.approx([0, 0], abs=0.04)
    assert lead_of_men(1, 1) == pytest.approx([0, 0], abs=0.025)


def test_a_gap_well_within_a_wide_bound_is_left_alone():
    _, log = run(adapted(max_gap=0.3), months({"north": 0.6, "south": 0.6}, count=6))
    assert (log["hired"] == (log["score"] > 0)).mean() > 0.98
    assert gaps(log).min() > 0.1


def test_steering_gives_up_two_points_of_accuracy_at_most_and_says_so():
    first = adapted()
    leads = {"north": 3.0, "south": 0.4}
    sites, _ = run(first, months(leads, 1000, count=5))
    with pytest.warns(UserWarning, match="At 'north': The limit on steering's cost binds"):
        sites = sites.update(people(leads, 1000, 0), 6)
    assert ["limit" in cautions for cautions in sites.summary["cautions"]] == [True, False]
    probe = people(leads, 50_000, 1)
    lost = expected_accuracy(decided(first, probe)) - expected_accuracy(decided(sites, probe))
    assert lost["north"] == pytest.approx(0.02, abs=0.005)


@pytest.mark.slow
def test_the_forecast_follows_the_steered_rule():
    leads = dict(zip(map(str, range(60)), np.linspace(-0.2, 1.0, 60), strict=True))
    sites, _ = run(adapted(names=tuple(leads)), months(leads, count=8))
    true = gaps(decided(sites, people(leads, 10_000, 0)))
    summary = sites.summary.set_index("task")
    assert true.between(summary["gap_low"], summary["gap_high"]).mean() >= 0.8
    assert (true > summary["gap_high"]).mean() <= 0.1


@pytest.mark.parametrize("columns", [None, LOG], ids=["rows", "log"])
def test_a_new_capacity_holds_from_the_next_period_on(columns):
    first = adapted(capacity=0.15, min_ratio=0.8)
    (rows,) = months(STILL, 2000, count=1)
    sites, _ = run(first, [rows.query("site == 'north'")], columns=columns, capacity={"north": 0.4, "south": 0.05})
    shares = decided(sites, people(STILL, 20_000, 0)).groupby("site")["hired"].mean()
    assert shares.tolist() == pytest.approx([0.4, 0.05], rel=0.15)
    assert sites.summary["capacity"].tolist() == [0.4, 0.05]
    assert sites.history().periods["capacity"].dropna().tolist() == [0.15]


@pytest.mark.slow
def test_people_who_ignore_the_capacity_cannot_push_the_rule_to_select_nobody():
    def own_choice(rows, _):
        return rows["good"] == "yes"

    first = adapted(capacity=0.15, min_ratio=0.8)
    probe = people(STILL, 5000, 0)
    with_rows, _ = run(first, months(STILL), own_choice)
    # A period repays a quarter of the capacity at most.
    assert decided(with_rows, probe)["hired"].mean() == pytest.approx(0.75 * 0.15, abs=0.02)
    with_log, _ = run(first, months(STILL), own_choice, columns=LOG)
    assert decided(with_log, probe)["hired"].mean() > 0.01
    assert with_log.summary["cautions"].str.contains("does not follow the threshold").all()


@pytest.mark.slow
def test_a_coarse_score_is_not_thrown_from_side_to_side():
    def coarse(rows):
        return rows.assign(score=(rows["score"] / 1.5).round())

    earlier = coarse(people({f"old-{number}": 0.2 + 0.05 * number for number in range(10)}, 400, 0))
    fair = TaskCorrection("score", group_aware=True).fit(
        EpisodicDataModule(earlier, "site", "good", "yes", "sex", test_tasks=0), verbose=False
    )
    leads = dict.fromkeys("abcdef", 1.0)
    first = adapt_all(fair, coarse(people(dict.fromkeys(leads, 0.4), 200, 1)))
    sites, log = run(first, map(coarse, months(leads)))

    def monthly_gap(log):
        return (log.groupby("month")[LOG].apply(gaps) ** 2).to_numpy().mean() ** 0.5

    assert monthly_gap(log) < monthly_gap(decided(first, log))
    assert gaps(log).mean() < 0.6 * gaps(decided(first, log)).mean()
    assert sites.summary["cautions"].str.contains("equal scores").any()


def test_one_group_alone_does_not_narrow_the_forecast():
    (rows,) = months(STILL, 2000, count=1)
    samples = (rows.groupby("site").head(1), rows.query("sex == 'f'"), rows)
    one_row, one_group, both = (adapted().update(given, 1, check=False).summary["gap_high"] for given in samples)
    assert (one_group >= one_row).all()
    assert (both < one_row).all()


def test_steering_goes_on_after_loading_as_it_would_have():
    year = months(count=3)
    sites, _ = run(adapted(capacity=0.15, min_ratio=0.8), year[:2])
    sites.save("sites")
    assert run(load("sites"), year[2:])[0].version == run(sites, year[2:])[0].version != sites.version


@pytest.mark.slow
def test_a_trained_network_is_steered_and_exported_with_its_new_rule():
    first = adapt_all(fitted("DecisionPDFM"), new_sites())
    rows = new_sites(seed=2).assign(hired=lambda rows: rows["sex"] == GROUPS[1])
    sites = first.update(rows, 1, "hired")
    site = sites["new-0"]
    own = rows.query("site == 'new-0'")
    lift = (site.predict_proba(own) - first.predict_proba(own)).groupby(own["sex"]).mean()
    assert lift["f"] > 0 > lift["m"]
    with torch.no_grad():
        assert site.export()(site.encode(own)).sigmoid().numpy() == pytest.approx(site.predict_proba(own), abs=1e-6)
