"""Intervals and verdicts, in simulations whose true gap is known."""

import numpy as np
import pytest
from scipy.stats import binom

from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.judge import Comparison
from lightning_fairmeta.core.sums import GroupMeans
from tests.audit.helpers import UNDECIDED, audit_counts, codes


def judged(selected, sizes, confidence=0.95, tests=1):
    """Judge many tasks at once, from the selected rows of (tasks, groups) or (tasks, sets, groups)."""
    rates = (selected / sizes).reshape(len(selected), 1, -1, selected.shape[-1])
    means = GroupMeans.of_rates(np.broadcast_to(sizes, rates.shape), rates)
    criterion = "demographic_parity" if selected.ndim == 2 else "equalized_odds"
    return Comparison(means, means, Bounds(0.1, 0.8, confidence, criterion=criterion), tests)


@pytest.mark.parametrize("sizes", [(1, 4), (3, 9), (10, 10), (5, 60), (25, 30), (3, 4, 6)])
@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_intervals_of_the_gap_and_the_ratio_cover_at_their_rate_for_any_true_rates(sizes, confidence):
    outcomes = np.array(list(np.ndindex(*(size + 1 for size in sizes))))
    found = judged(outcomes, np.array(sizes), confidence)
    grid = np.r_[0, 0.01, 0.03, np.linspace(0.05, 1, 20 if len(sizes) == 2 else 6)]
    chances = [binom.pmf(outcomes[:, group], size, grid[:, None]) for group, size in enumerate(sizes)]
    for places in list(np.ndindex(*[len(grid)] * len(sizes)))[1:]:
        rates = grid[list(places)]
        weights = np.prod([part[at] for part, at in zip(chances, places, strict=True)], 0)
        for true, (_, low, high) in ((np.ptp(rates), found.gap), (rates.min() / rates.max(), found.ratios[0])):
            assert weights[(low <= true + 1e-12) & (true <= high + 1e-12)].sum() >= confidence


@pytest.mark.parametrize(
    ("rates", "gap"),
    [
        ([0.3] * 5, 0),
        ([0.3, 0.3, 0.4, 0.41], 0.11),
        ([0.6, 0.71], 0.11),
        ([[0.1, 0.21, 0.15], [0.6, 0.5, 0.6]], 0.11),
    ],
)
@pytest.mark.parametrize("rows", [8, 500])
def test_intervals_cover_with_more_groups_and_an_unfair_model_is_rarely_met(rates, gap, rows):
    _, low, high = judged(np.random.default_rng(0).binomial(rows, rates, (1500, *np.shape(rates))), rows).gap
    assert np.mean((low <= gap) & (gap <= high)) >= 0.95
    assert gap == 0 or np.mean(high <= 0.1) < 0.05


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_gap_of_a_fair_model_is_within_the_bound_on_1000_rows_a_group(rate):
    assert np.mean(judged(np.random.default_rng(0).binomial(1000, rate, (1500, 2)), 1000).gap.high <= 0.1) >= 0.9


@pytest.mark.parametrize("rates", [[0.064, 0.09], [0.5, 0.5], [0.2, 0.25, 0.25], [0.3] * 5, [0.9, 0.72, 0.8]], ids=str)
def test_the_ratios_interval_covers_on_many_rows_and_is_not_idly_wide(rates):
    _, low, high = judged(np.random.default_rng(0).binomial(3000, rates, (600, len(rates))), 3000).ratios[0]
    ratio = min(rates) / max(rates)
    assert np.mean((low <= ratio) & (ratio <= high)) >= 0.95
    error = ratio * np.sqrt(sum((1 - rate) / rate / 3000 for rate in (min(rates), max(rates))))
    assert np.mean(high - low) < 5.5 * error


@pytest.mark.parametrize("classes", [4, 30])
@pytest.mark.parametrize("distance", [0, 0.1, 0.4])
@pytest.mark.parametrize("rows", [40, 3000])
def test_the_interval_of_the_distance_between_classes_covers(classes, distance, rows):
    chances = (1 + np.outer([-distance, distance], np.resize([1, -1], classes))) / classes
    rates = np.random.default_rng(0).multinomial(rows, chances, (300, 1, 2)).swapaxes(2, 3) / rows
    means = GroupMeans.of_rates(np.full(rates.shape, rows), rates)
    _, low, high = Comparison(means, None, Bounds(0.1, None)).distance
    assert np.mean((low <= distance) & (distance <= high)) >= 0.95


def flagged(rates, sizes):
    """Say which tasks are "not met" in each of 1,000 audits."""
    selected = np.random.default_rng(0).binomial(sizes, rates, (1000, *np.shape(rates)))
    # Few counts are distinct, and each is judged once.
    distinct, places = np.unique(selected.reshape(-1, selected.shape[-1]), axis=0, return_inverse=True)
    return judged(distinct, sizes, tests=len(rates) / 2).is_beyond()[places].reshape(selected.shape[:2])


@pytest.mark.parametrize("rates", [(0.4, 0.5), (0.88, 0.98), (0.08, 0.1), (0.4, 0.5, 0.5)])
@pytest.mark.parametrize("sizes", [(15, 15), (170, 30), (500, 500), (100, 900)])
def test_chance_seldom_flags_any_of_100_tasks_at_the_bound(rates, sizes):
    assert flagged([rates] * 100, np.resize(sizes, len(rates))).any(1).mean() <= 0.07


@pytest.mark.parametrize("rates", [(0.375, 0.625), (0.25, 0.5), (0.6, 0.85)])
def test_a_wide_gap_among_them_is_flagged(rates):
    assert flagged([rates] + [(0.4, 0.5)] * 99, np.array([500, 500]))[:, 0].mean() >= 0.9


def test_nobody_selected_among_few_is_not_enough_evidence():
    row = audit_counts(("a", "f", 0, 9), ("a", "m", 0, 3)).tasks.iloc[0]
    assert (row["gap"], row["verdict"]) == (0, UNDECIDED) and row["gap_high"] > 0.5


def test_a_small_gap_between_small_rates_shows_its_impact_ratio():
    row = audit_counts(("a", "f", 128, 2000), ("a", "m", 180, 2000), min_ratio=None).tasks.iloc[0]
    assert (row["verdict"], row["impact_ratio"], codes(row)) == ("met", pytest.approx(128 / 180), {"under_four_fifths"})
    # Katz's interval on the logarithm, which is accurate at these counts.
    katz = 128 / 180 * np.exp(np.array([-1.96, 1.96]) * np.sqrt(1 / 128 + 1 / 180 - 2 / 2000))
    assert [row["impact_ratio_low"], row["impact_ratio_high"]] == pytest.approx(katz, abs=0.03)
