"""Audits of a log of decisions with its periods."""

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import audit
from lightning_fairmeta.errors import InputError
from tests.audit.helpers import UNDECIDED, codes
from tests.over_time.logs import MONTHS, audit_counts, audit_log, counts_of, months_of, random_log

LOG = random_log()
slow = pytest.mark.slow


def test_a_period_has_its_own_figures_and_the_running_total_with_their_direction():
    periods = audit_counts(
        *months_of("a", [0], 30, 50), *months_of("a", [2], 150, 90, 300), *months_of("b", [1], 5, 5)
    ).periods
    expected = {
        "period": MONTHS[:3],
        "rows": [200, 0, 600],
        "selected_share": [0.4, np.nan, 0.4],
        "gap": [0.2, np.nan, 0.2],
        "impact_ratio": [0.6, np.nan, 0.6],
        "signed_gap": [-0.2, np.nan, 0.2],
        "total_rows": [200, 200, 800],
        "total_gap": [0.2, 0.2, 0.1],
        "total_signed_gap": [-0.2, -0.2, 0.1],
        "direction": "f minus m",
    }
    pd.testing.assert_frame_equal(periods[:3][list(expected)], pd.DataFrame(expected), check_dtype=False)
    assert periods["total_rows"][3:].tolist() == [0, 200, 200]


@pytest.mark.parametrize(
    ("log", "options"),
    [
        (LOG.assign(id=LOG.index % 150 * 2 + (LOG["sex"] == "m")), {"person": "id"}),
        pytest.param(LOG, {"sensitive": ["sex", "race"], "adverse": True}, marks=slow),
        pytest.param(LOG, {"target": "good", "criterion": "equalized_odds"}, marks=slow),
        pytest.param(LOG.assign(hired=LOG.index * 7 % 11 // 2), {"target_type": "multiclass"}, marks=slow),
    ],
)
def test_a_running_total_is_the_audit_of_the_log_up_to_it(log, options):
    periods = audit_log(log, **options).periods
    so_far = audit_log(log[log["month"] <= MONTHS[2]], **options).tasks.filter(regex="^(rows$|gap|.*_ratio|distrib)")
    so_far = so_far.drop(columns=list(so_far.filter(like="recent")))
    totals = periods[periods["period"] == MONTHS[2]][[f"total_{name}" for name in so_far]]
    np.testing.assert_allclose(totals.to_numpy(float), so_far.to_numpy(float))


@slow
def test_numbers_have_the_difference_of_their_means_in_one_unit():
    log = LOG.assign(hired=np.random.default_rng(0).normal(100, 10, len(LOG)))
    result = audit_log(log, target_type="continuous")
    means = log.groupby(["site", "month", "sex"])["hired"].mean().unstack()
    np.testing.assert_allclose(result.periods["signed_gap"], (means["f"] - means["m"]) / log["hired"].std(ddof=0))
    last = result.periods[result.periods["period"] == MONTHS[4]]
    np.testing.assert_allclose(last[["total_gap_low", "total_gap_high"]], result.tasks[["gap_low", "gap_high"]])


@slow
def test_a_file_in_parts_and_its_counts_give_the_same(tmp_path):
    log = random_log(3, 24, 3000)[["site", "month", "sex", "hired"]]
    log[::-1].to_csv(tmp_path / "log.csv", index=False)
    counted = audit_log(log.value_counts().reset_index(), count="count")
    result = audit_log(tmp_path / "log.csv")
    pd.testing.assert_frame_equal(result.periods, counted.periods)
    pd.testing.assert_frame_equal(result.tasks, counted.tasks)


@slow
def test_the_first_look_over_time_is_already_wider_than_a_single_one_for_each_site_and_for_all():
    cells = [*months_of("a", [0], 400, 420, 1000), *months_of("b", [0], 400, 420, 1000)]
    once = audit(counts_of(*cells), "hired", sensitive="sex", task="site", count="n")
    over_time = audit_counts(*cells)
    for table in ("tasks", "overall"):
        widths = [(getattr(result, table)["gap_high"] - 0.02) for result in (over_time, once)]
        assert (widths[0] / widths[1]).between(1.45, 1.7).all()
    assert once.periods.empty and "recent_verdict" not in once.tasks


def test_a_recent_failure_does_not_hide_behind_a_total_that_is_met():
    earlier = [*months_of("a", range(21), 500, 500, 1000), *months_of("b", range(24), 500, 500, 1000)]
    assert audit_counts(*earlier).verdict == "met"
    result = audit_counts(*earlier, *months_of("a", range(21, 24), 350, 650, 1000))
    assert result.tasks["gap_high"][0] < 0.1 and result.tasks["recent_gap"][0] == pytest.approx(0.3)
    assert result.tasks[["verdict", "recent_verdict"]].to_numpy().tolist() == [[UNDECIDED, "not met"], ["met", "met"]]
    assert result.verdict == "not met" and result.overall["verdict"][0] != "met"
    assert "recent_not_met" in codes(result.tasks.iloc[0]) and "last 3 periods" in str(result)


def test_a_total_that_evens_out_opposite_periods_says_so():
    opposite = [*months_of("a", [0], 3000, 5000, 10_000), *months_of("a", [1], 5000, 3000, 10_000)]
    result = audit_counts(*opposite, *months_of("b", [0], 30, 50), *months_of("b", [1], 50, 30))
    assert ["periods_even_out" in codes(task) for _, task in result.tasks.iterrows()] == [True, False]
    assert result.tasks["verdict"][0] == "met" and "evens out" in str(result)


@slow
def test_all_sites_together_can_show_a_recent_failure_that_none_does_alone():
    cells = [cell for site in range(12) for cell in months_of(site, range(9), 50, 50) + months_of(site, [9], 40, 60)]
    result = audit_counts(*cells, window=1)
    assert set(result.tasks["recent_verdict"]) == {UNDECIDED}
    assert result.overall[["verdict", "recent_verdict"]].iloc[0].tolist() == [UNDECIDED, "not met"]
    assert result.verdict == "not met"


@slow
def test_an_absent_site_keeps_a_recent_failure_but_neither_it_nor_an_absent_group_is_recently_met():
    fair = {"women": 5000, "men": 5000, "size": 10_000}
    tasks = audit_counts(
        *months_of("closed", range(3), **fair),
        *months_of("failed", range(2), **fair),
        *months_of("failed", [2], 3000, 6000, 10_000),
        *months_of("lost a group", range(5), **fair),
        ("lost a group", 0, "x", 5000, 10_000),
        *months_of("open", [0, 4], **fair),
        window=1,
    ).tasks
    assert tasks["recent_verdict"].tolist() == [UNDECIDED, "not met", UNDECIDED, "met"]


def labelled(cells):
    """Give counts of people with a positive label, beside as many with a negative one who were seldom selected."""
    negative = [(site, month, sex, size // 10, size) for site, month, sex, _, size in cells]
    return pd.concat([counts_of(*cells).assign(good=True), counts_of(*negative).assign(good=False)], ignore_index=True)


def test_the_recent_periods_of_a_criterion_with_labels_are_the_last_that_have_any():
    # The later months select more, so their missing labels seem to depend on the decision.
    log = labelled(months_of("a", range(9), 500, 500, 1000) + months_of("a", [9], 300, 700, 1000))
    waiting = counts_of(*months_of("a", range(10, 14), 9000, 9000, 10_000))
    result = audit_log(pd.concat([log, waiting]), count="n", target="good", criterion="equal_opportunity", window=1)
    assert result.tasks[["gap", "recent_gap"]].iloc[0].tolist() == pytest.approx([0.04, 0.4])
    assert result.verdict == "not met" and result.periods["labelled_rows"].tolist() == [4000] * 10 + [0] * 4


def test_labels_that_have_come_in_for_the_selected_alone_are_left_out_of_their_period():
    log = labelled(months_of("a", range(12), 400, 600, 1000))
    log["good"] = log["good"].where((log["month"] != MONTHS[11]) | log["hired"])
    task = audit_log(log, count="n", target="good", criterion="equal_opportunity", window=1).tasks.iloc[0]
    assert task[["gap", "recent_gap"]].tolist() == pytest.approx([0.2, 0.2]) and "selective_periods" in codes(task)


def test_a_site_is_off_its_capacity_only_beyond_chance():
    cells = [
        *months_of("close", range(6), 21, 21),
        *months_of("high", range(6), 30, 30),
        *months_of("lately low", range(3), 35, 35),
        *months_of("lately low", range(3, 6), 5, 5),
        *months_of("no limit", range(6), 90, 90),
    ]
    result = audit_counts(*cells, capacity={"Close": 0.2, "high": 0.2, "lately low": 0.2})
    assert result.tasks["off_capacity"].tolist() == [False, True, True, False]
    np.testing.assert_allclose(result.tasks["selected_share"], [0.21, 0.3, 0.2, 0.9])
    assert "recently_off_capacity" in codes(result.tasks.iloc[2]) and "off_capacity" not in codes(result.tasks.iloc[2])
    assert "More people were selected than the capacity at 1 of 4 sites ('high')" in str(result)
    once = audit(counts_of(*cells), "hired", sensitive="sex", task="site", count="n", capacity=0.2)
    assert once.tasks["off_capacity"].tolist() == [False, True, False, True]


@slow
def test_a_site_that_keeps_its_capacity_is_seldom_reported_at_any_look():
    selected = np.random.default_rng(0).binomial(100, 0.15, (200, 12, 2))
    cells = [(site, month, "fm"[sex], selected[site, month, sex], 100) for site, month, sex in np.ndindex(200, 12, 2)]
    looks = [audit_counts(*(cell for cell in cells if cell[1] <= month), capacity=0.15) for month in range(0, 12, 2)]
    assert not any(result.tasks["off_capacity"].any() for result in looks)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": 0}, "window"),
        ({"period": None, "window": 6}, "period="),
        ({"period": "site"}, "more than one role"),
        ({"period": "mnth"}, "'month'"),
        ({"period": ["month", "race"]}, "one column"),
        ({"capacity": 15}, "0.15"),
        ({"capacity": {"site0": 0.2}}, "site0"),
        ({"capacity": 0.2, "target_type": "multiclass"}, "capacity="),
    ],
)
def test_a_mistake_is_refused_with_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        audit_log(LOG, **options)
