"""Intervals and verdicts, in simulations whose true gap is known."""

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from lightning_fairmeta.auditing.evidence import gap_interval, weigh_evidence


def counts_of(*groups):
    """Give counts from each group's (selected, rows), all of them positive rows."""
    return np.array([[[0, 0], [rows - selected, selected]] for selected, rows in groups])


def judged(counts, max_gap=0.1, criterion="demographic_parity", **options):
    return weigh_evidence(counts, list("abcde"[: len(counts)]), criterion, max_gap, 0.95, **options)


@pytest.mark.parametrize("sizes", [(3, 9), (10, 10), (5, 60), (25, 30)])
@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_two_group_intervals_cover_at_their_rate_for_any_true_rates(sizes, confidence):
    outcomes = np.ndindex(sizes[0] + 1, sizes[1] + 1)
    limits = [
        gap_interval(counts_of(*zip(own, sizes, strict=True)), "demographic_parity", confidence) for own in outcomes
    ]
    low, high = np.array(limits).T
    for first, second in np.ndindex(21, 21):
        chances = np.outer(*(binom.pmf(range(n + 1), n, r / 20) for n, r in zip(sizes, (first, second), strict=True)))
        gap = abs(first - second) / 20
        assert chances.ravel()[(low <= gap + 1e-12) & (gap <= high + 1e-12)].sum() >= confidence
        # A limit just under the true gap is the one most easily called met.
        assert chances.ravel()[high < gap - 1e-12].sum() < 1 - confidence


def simulate(rates, rows, criterion, draws=1500):
    """``rates`` is (group, label), and ``rows`` the size of each such cell."""
    selected = np.random.default_rng(0).binomial(rows, rates, size=(draws, *np.shape(rates)))
    return np.array([gap_interval(np.stack([rows - own, own], -1), criterion, 0.95) for own in selected]).T


@pytest.mark.parametrize(
    ("criterion", "rates", "gap"),
    [
        ("demographic_parity", [[0.3, 0.3]] * 5, 0),
        ("demographic_parity", [[0.3, 0.3], [0.3, 0.3], [0.4, 0.4], [0.41, 0.41]], 0.11),
        ("equal_opportunity", [[0.1, 0.6], [0.5, 0.71]], 0.11),
        ("equalized_odds", [[0.1, 0.6], [0.21, 0.5], [0.15, 0.6]], 0.11),
    ],
)
@pytest.mark.parametrize("rows", [8, 500])
def test_intervals_cover_with_more_groups_and_an_unfair_model_is_rarely_met(criterion, rates, gap, rows):
    low, high = simulate(rates, rows, criterion)
    assert np.mean((low <= gap) & (gap <= high)) >= 0.95
    assert gap == 0 or np.mean(high <= 0.1) < 0.05


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_a_fair_model_is_met_on_1000_rows_a_group(rate):
    _, high = simulate([[rate, rate]] * 2, 500, "demographic_parity")
    assert np.mean(high <= 0.1) >= 0.9


def test_nobody_selected_among_few_is_not_enough_evidence():
    evidence = judged(counts_of((0, 9), (0, 3)))
    assert (evidence.gap, evidence.verdict) == (0, "not enough evidence")
    assert evidence.interval[1] > 0.5


def test_a_groups_limits_are_the_exact_binomial_ones():
    row = judged(counts_of((7, 30), (2, 11))).groups.loc["a"]
    assert (row["rows"], row["true_positives"], row["false_negatives"]) == (30, 7, 23)
    assert (row["selection_rate_low"], row["selection_rate_high"]) == pytest.approx(binomtest(7, 30).proportion_ci())


@pytest.mark.parametrize(("selected", "verdict"), [(4, "met"), (7, "not met")])
def test_the_rows_needed_do_settle_it_and_fewer_do_not(selected, verdict):
    counts = counts_of((4, 10), (selected, 10))
    times = judged(counts).rows_needed / 20
    assert judged(counts * int(np.ceil(times))).verdict == verdict
    assert judged(counts * int(np.ceil(times) - 1)).verdict == "not enough evidence"


def test_a_gap_at_the_limit_is_never_settled():
    assert judged(counts_of((4, 10), (5, 10))).rows_needed is None


def test_a_group_without_rows_is_named_and_prevents_met():
    evidence = judged(counts_of((2000, 5000), (2000, 5000), (0, 0)))
    assert (np.isnan(evidence.gap), evidence.verdict, evidence.rows_needed) == (True, "not enough evidence", None)
    assert "no rows to compare for 'c'" in repr(evidence)
    assert judged(counts_of((1000, 5000), (4000, 5000), (0, 0))).verdict == "not met"


def test_a_constant_predictor_is_flagged():
    evidence = judged(np.array([[[8, 0], [2, 0]]] * 2))
    assert (evidence.accuracy, evidence.balanced_accuracy, evidence.constant) == (0.8, 0.5, True)
    assert "constant" in repr(evidence)
