"""Intervals and verdicts, in simulations whose true gap is known."""

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from lightning_fairmeta.auditing.evidence import weigh_evidence
from lightning_fairmeta.auditing.intervals import gap_interval, ratio_interval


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


def cautions_of(counts, **options):
    return " ".join(judged(np.array(counts), **options).cautions)


@pytest.mark.parametrize("decision", [0, 1])
def test_a_constant_model_is_never_met_however_many_rows_there_are(decision):
    evidence = judged(np.array([[[8000, 0], [2000, 0]]] * 2)[..., [decision, 1 - decision]])
    assert evidence.interval[1] < 0.001
    assert (evidence.constant, evidence.verdict, evidence.rows_needed) == (True, "not enough evidence", None)
    assert repr(evidence).splitlines()[1].startswith("Caution: The model is constant")


def test_a_useful_and_fair_model_gets_no_caution():
    assert judged(np.array([[[600, 100], [100, 200]]] * 2)).cautions == []


@pytest.mark.parametrize("adverse", [False, True])
def test_one_selected_row_of_501_gets_cautions_beside_its_verdict(adverse):
    evidence = judged(np.array([[[112, 0], [14, 0]], [[354, 0], [20, 1]]]), adverse=adverse)
    verdict, first, second, *_ = repr(evidence).splitlines()
    assert verdict.endswith(": met.")
    assert "nearly constant" in first and "1 of 501 rows" in first
    assert second == "Caution: Nobody in 'a' was selected."


def test_a_small_gap_between_small_rates_shows_its_impact_ratio():
    counts = np.array([[[1840, 28], [32, 100]], [[1780, 40], [40, 140]]])
    evidence = judged(counts)
    low, high = evidence.impact_ratio_interval
    assert (evidence.verdict, evidence.impact_ratio) == ("met", pytest.approx(0.064 / 0.09))
    # Katz's interval on the logarithm, which is accurate at these counts.
    katz = 0.064 / 0.09 * np.exp(np.array([-1.96, 1.96]) * np.sqrt(1 / 128 + 1 / 180 - 2 / 2000))
    assert (low, high) == pytest.approx(katz, abs=0.03)
    assert f"is 0.711 ({low:.3f} to {high:.3f})" in repr(evidence)
    assert "under four fifths: 'a' gets the favourable decision at a rate of 0.064" in cautions_of(counts)
    assert judged(counts, adverse=True).impact_ratio == pytest.approx(0.91 / 0.936)
    assert cautions_of(counts, adverse=True) == ""


@pytest.mark.parametrize(
    ("counts", "options", "expected"),
    [
        ([[[100, 600], [200, 100]]] * 2, {}, "worse than a constant: its accuracy is 0.200, against 0.700"),
        ([[[600, 100], [200, 100]]] * 2, {}, "no better than a constant"),
        ([[[600, 100], [100, 200]], [[0, 7], [0, 3]]], {"adverse": True}, "Everybody in 'b' got the adverse decision"),
        ([[[600, 100], [100, 200]], [[90, 1], [5, 4]], [[0, 0], [0, 0]]], {}, "under four fifths: 'b'"),
        ([[[500, 500], [0, 0]], [[0, 0], [480, 520]]], {}, "Check that the groups are not the labels"),
        ([[[600, 100], [100, 200]]] * 2, {"in_sample": True}, "in-sample"),
        ([[[600, 100], [100, 200]]] * 2, {"repeated": True}, "copies"),
        ([[[500, 100], [100, 300]], [[400, 100], [102, 398]]], {}, "rows to settle the verdict, which is beyond any"),
        ([[[500, 100], [100, 300]], [[400, 100], [100, 400]]], {}, "endless rows"),
    ],
)
def test_a_caution_names_what_the_verdict_hides(counts, options, expected):
    assert expected in cautions_of(counts, **options)
    assert expected in repr(judged(np.array(counts), **options))


def ratio_of(rates):
    return np.min(rates) / np.max(rates)


@pytest.mark.parametrize("sizes", [(1, 4), (3, 9), (10, 10), (5, 60), (25, 30), (3, 4, 6)])
@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_the_ratios_interval_covers_at_its_rate_for_any_true_rates(sizes, confidence):
    outcomes = np.array(list(np.ndindex(*(size + 1 for size in sizes))))
    low, high = np.array([ratio_interval(np.c_[sizes - yes, yes], confidence) for yes in outcomes]).T
    grid = np.r_[0, 0.01, 0.03, np.linspace(0.05, 1, 20 if len(sizes) == 2 else 6)]
    chances = [binom.pmf(outcomes[:, group], size, grid[:, None]) for group, size in enumerate(sizes)]
    for places in list(np.ndindex(*[len(grid)] * len(sizes)))[1:]:
        ratio, weights = (
            ratio_of(grid[list(places)]),
            np.prod([part[at] for part, at in zip(chances, places, strict=True)], 0),
        )
        assert weights[(low <= ratio + 1e-12) & (ratio <= high + 1e-12)].sum() >= confidence


@pytest.mark.parametrize(
    "rates", [[0.064, 0.09], [0.5, 0.5], [0.2, 0.25, 0.25], [0.3] * 5, [0.9, 0.72, 0.8, 0.9]], ids=str
)
def test_the_ratios_interval_covers_on_many_rows_and_is_not_idly_wide(rates):
    selected = np.random.default_rng(0).binomial(3000, rates, size=(600, len(rates)))
    low, high = np.array([ratio_interval(np.c_[3000 - yes, yes], 0.95) for yes in selected]).T
    assert np.mean((low <= ratio_of(rates)) & (ratio_of(rates) <= high)) >= 0.95
    error = ratio_of(rates) * np.sqrt(sum((1 - rate) / rate / 3000 for rate in (min(rates), max(rates))))
    assert np.mean(high - low) < 5.5 * error
