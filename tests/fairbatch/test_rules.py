from functools import partial

import fairlearn.metrics as fairlearn
import numpy as np
import pytest
from sklearn.metrics import log_loss

from lightning_fairmeta.errors import FairMetaWarning
from lightning_fairmeta.fairbatch.cells import CellLayout
from lightning_fairmeta.fairbatch.measurement import (
    FAVOURED,
    FIELDS,
    GAP_OF,
    LOSS,
    POSITIVE_LOSS,
    RIGHT,
    ROWS,
    Measurement,
    sum_cells,
)
from lightning_fairmeta.fairbatch.pools import Deck, quotas, select_clean
from lightning_fairmeta.fairbatch.rules import AdaptiveRule, PublishedRule, RefitRule


def layout_of(sizes, positive=1):
    sizes = np.array(sizes)
    return CellLayout(list(range(len(sizes))), list("abcde"[: sizes.shape[1]]), sizes, positive)


def sums_of(layout, means):
    sums = np.zeros((FIELDS, *layout.sizes.shape))
    sums[ROWS] = layout.sizes
    for field, values in means.items():
        sums[field] = layout.sizes * np.array(values)
    return Measurement(layout, sums)


def recalls(layout, values):
    values = np.array(values)
    return sums_of(layout, {RIGHT: values, FAVOURED: [1 - values[0], values[1]], LOSS: 1 - values})


TWO = layout_of([[40, 20], [10, 30]])
MANY = layout_of(TWO.sizes * 10**6)


@pytest.mark.parametrize(
    ("criterion", "means", "expected"),
    [
        ("equal_opportunity", {LOSS: [[0.1, 0.9], [0.5, 0.3]]}, [[0.4, 0.2], [0.14, 0.26]]),
        ("equalized_odds", {LOSS: [[0.1, 0.9], [0.5, 0.3]]}, [[0.34, 0.26], [0.1, 0.3]]),
        ("equalized_odds", {LOSS: [[0.1, 0.2], [0.3, 0.5]]}, [[0.4, 0.2], [0.06, 0.34]]),
        # d_0 = .4 * 1 - .8 * 2 outweighs d_1 = .6 * .5 - .2 * .5, so lambda_0 rises.
        ("demographic_parity", {POSITIVE_LOSS: [[2, 1], [0.5, 0.5]]}, [[0.34, 0.26], [0.1, 0.3]]),
        # d_0 = 0 and d_1 = .2, so lambda_1 rises.
        ("demographic_parity", {POSITIVE_LOSS: [[1, 2], [0.5, 0.5]]}, [[0.4, 0.2], [0.06, 0.34]]),
        # The groups' losses are .18 and .54, so their shares become .45 and .55.
        ("loss_parity", {LOSS: [[0.1, 0.9], [0.5, 0.3]]}, [[0.36, 0.22], [0.09, 0.33]]),
        ("equalized_odds", {LOSS: [[0.5, 0.5], [0.5, 0.5]]}, [[0.4, 0.2], [0.1, 0.3]]),
    ],
)
def test_a_published_step_matches_arithmetic(criterion, means, expected):
    rule = PublishedRule(TWO, criterion, alpha=0.1)
    start = rule.start()
    np.testing.assert_allclose(rule.update(start, sums_of(TWO, means))["shares"], expected)
    np.testing.assert_array_equal(start["shares"], [[0.4, 0.2], [0.1, 0.3]])


def test_the_published_rule_moves_the_worst_pair_of_the_worst_class_and_stops_at_zero():
    layout = layout_of([[10, 10, 10]] * 3, positive=None)
    rule, sums = (
        PublishedRule(layout, "equalized_odds", 0.2),
        sums_of(layout, {LOSS: [[1, 2, 1], [1, 1, 1], [3, 2, 1]]}),
    )
    state = rule.update(rule.start(), sums)
    np.testing.assert_allclose(state["shares"] * 90, [[10, 10, 10], [10, 10, 10], [16, 10, 4]])
    state = rule.update(state, sums)
    np.testing.assert_allclose(state["shares"][2] * 90, [20, 10, 0])
    assert np.argwhere(rule.at_bound(state)).tolist() == [[2, 2]]


def test_an_adaptive_step_matches_arithmetic():
    rule = AdaptiveRule(MANY, "equal_opportunity", 0.1, starts_ahead=False, step=0.5, gain=2, floor=0.1)
    shares = rule.update(rule.start(), recalls(MANY, [[0.9, 0.2], [0.5, 0.8]]))["shares"]
    odds = 10 / 30 * np.exp((0.5 + 2) * (0.3 - 0.1))
    first = 0.9 * 0.4 * odds / (1 + odds) + 0.1 * 0.1
    np.testing.assert_allclose(shares, [[0.4, 0.2], [first, 0.4 - first]], atol=1e-5)


@pytest.mark.parametrize(
    ("criterion", "power"), [("demographic_parity", 1.7), ("equal_opportunity", 0.5), ("equalized_odds", 0.5)]
)
def test_the_head_start_is_a_power_of_the_odds_ratio_that_makes_label_and_group_independent(criterion, power):
    def odds_ratio(shares):
        return shares[1, 1] * shares[0, 0] / (shares[1, 0] * shares[0, 1])

    shares = AdaptiveRule(MANY, criterion, tolerance=0, floor=0).start()["shares"]
    assert odds_ratio(shares) == pytest.approx(6 ** (1 - power), rel=1e-4)
    np.testing.assert_allclose(shares.sum(1), [0.6, 0.4])
    np.testing.assert_allclose(AdaptiveRule(MANY, criterion, tolerance=0.5).start()["shares"], MANY.natural)


def settled(rule, gap_at, updates=600):
    """Give the gap at which a rule comes to rest, where it is a function of the log odds of the positive rows."""
    state = rule.start()
    for _ in range(updates):
        moved = state["shares"][1] / rule.layout.natural[1]
        gap = gap_at(np.log(moved[0] / moved[1]))
        state = rule.update(state, recalls(rule.layout, [[1, 1], [0.7 - gap, 0.7]]))
    return gap


@pytest.mark.parametrize("tolerance", [0, 0.05, 0.3])
def test_the_adaptive_rule_closes_a_gap_only_as_far_as_the_tolerance_even_from_a_start_beyond_it(tolerance):
    gap = settled(AdaptiveRule(MANY, "equal_opportunity", tolerance), lambda moved: 0.1 - 0.15 * moved)
    # Within the tolerance, offsets stay up to 0.1 apart.
    assert gap == pytest.approx(min(tolerance, 0.1), abs=0.002 if tolerance < 0.1 else 0.1 * 0.15)


@pytest.mark.parametrize("rows", [5, 50, 5000])
def test_the_fewer_rows_a_group_has_the_less_of_its_gap_is_closed(rows):
    rule = AdaptiveRule(layout_of([[rows, 10**7], [rows, 10**7]]), "equal_opportunity", 0, floor=0)
    variance = 0.2 / rows
    expected = 0.1 * variance / (variance + 0.15 / rule.shrinkage)
    assert settled(rule, lambda moved: 0.1 - 0.15 * moved) == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize(
    ("sizes", "second", "options", "moved"),
    [
        ([[60e6, 20e6], [5e6, 15e6]], 0.7, {}, True),
        ([[60e6, 20e6], [5e6, 15e6]], 0.7, {"moves_labels": False}, False),
        ([[60e6, 20e6], [5e6, 15e6]], 0.9, {}, False),
        ([[60, 20], [5, 15]], 0.7, {}, False),
        (MANY.sizes, 0.7, {}, False),
    ],
    ids=["conflict", "the user's own mix", "a threshold would do", "too few rows to tell", "no label is rare"],
)
def test_under_equalized_odds_a_rare_label_loses_rows_only_where_the_two_gaps_surely_conflict(
    sizes, second, options, moved
):
    rule = AdaptiveRule(layout := layout_of(sizes), "equalized_odds", **options)
    state = rule.start()
    for _ in range(100):
        state = rule.update(state, recalls(layout, [[0.7, 0.8], [second, 0.8]]))
    (negative, positive), natural = state["shares"].sum(1), layout.natural.sum(1)
    assert positive / negative == pytest.approx(natural[1] / natural[0] * np.exp(-0.7 * moved))


@pytest.mark.parametrize("criterion", GAP_OF)
def test_a_gap_that_never_closes_starves_no_cell(criterion):
    rule = AdaptiveRule(MANY, criterion, moves_labels=False)
    state = rule.start()
    for _ in range(500):
        state = rule.update(state, recalls(MANY, [[0.7, 0.9], [0, 1]]))
    assert (state["shares"] >= 0.1 * TWO.natural).all()
    assert rule.at_bound(state).any()
    assert state["shares"].sum() == pytest.approx(1)
    if criterion != "loss_parity":
        np.testing.assert_allclose(state["shares"].sum(1), [0.6, 0.4])


def test_the_adaptive_step_shrinks_when_the_sign_flips():
    rule = AdaptiveRule(MANY, "equal_opportunity", memory=0, tolerance=0)
    state, moves = rule.start(), []
    for turn in range(6):
        after = rule.update(state, recalls(MANY, [[1, 1], [0.4, 0.6][:: (-1) ** turn]]))
        moves.append(abs(after["integral"] - state["integral"]).max())
        state = after
    assert (np.diff(moves) < 0).all()


@pytest.mark.parametrize(
    ("rule_class", "updates"), [(AdaptiveRule, 600), (RefitRule, 30), (partial(RefitRule, secant=True), 8)]
)
def test_a_rule_finds_the_known_shares_at_which_three_groups_are_level(rule_class, updates):
    layout, level = layout_of(10**4 * np.array([[50, 50, 50], [80, 15, 5]])), np.array([0.2, 0.3, 0.5])
    rule = rule_class(layout, "equal_opportunity")
    state = rule.start()
    for _ in range(updates):
        within = state["shares"][1] / 0.4
        state = rule.update(state, recalls(layout, [[1, 1, 1], 0.5 + 0.1 * np.log(within / level)]))
    np.testing.assert_allclose(within, level, atol=0.03)


@pytest.mark.parametrize(
    ("gap", "direction", "share"),
    [(lambda s: 0.3 - s, 1, 0.3), (lambda s: s - 0.02, -1, 0.02), (lambda s: 0.05 + 2 * abs(s - 0.1), 0, 0.1)],
    ids=["rows help", "rows harm", "every move harms"],
)
def test_a_rule_that_may_reverse_goes_the_way_that_closes_the_gap_or_rests(gap, direction, share):
    rule = AdaptiveRule(MANY, "equal_opportunity", may_reverse=True, starts_ahead=False)
    state = rule.start()
    for _ in range(800):
        state = rule.update(state, recalls(MANY, [[1, 1], [0.9 - gap(state["shares"][1, 0]), 0.9]]))
    assert state["direction"] == direction
    assert state["shares"][1, 0] == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("positive", [0, 1])
def test_the_gaps_are_those_of_fairlearn_even_on_a_sample_that_favours_a_cell(columns, positive):
    rng = np.random.default_rng(0)
    targets, groups = rng.integers(2, size=300), rng.integers(3, size=300)
    scores = rng.normal(size=300) + targets - groups / 2
    layout = layout_of(np.bincount(3 * targets + groups).reshape(2, 3), positive)
    logits = scores[:, None] if columns == 1 else np.stack([groups, groups + scores], 1)
    sample = np.concatenate([np.arange(300), np.flatnonzero((targets == 1) & (groups == 1))])
    found = Measurement(layout, sum_cells(layout, logits[sample], targets[sample], groups[sample])).gaps()
    pair, by = (targets == positive, (scores > 0) == positive), {"sensitive_features": groups}
    losses = [log_loss(targets[groups == z], 1 / (1 + np.exp(-scores[groups == z]))) for z in range(3)]
    assert found == pytest.approx(
        {
            "parity_gap": fairlearn.demographic_parity_difference(*pair, **by),
            "opportunity_gap": fairlearn.equal_opportunity_difference(*pair, **by),
            "odds_gap": fairlearn.equalized_odds_difference(*pair, **by),
            "loss_gap": np.ptp(losses),
        }
    )


def test_a_gap_is_undefined_while_one_of_three_groups_is_unmeasured():
    layout = layout_of([[10, 10, 10]] * 2)
    measured = recalls(layout, np.ones((2, 3)))
    measured.sums[:, 1, 2] = 0
    assert np.isnan(list(measured.gaps().values())).all()


def test_an_empty_cell_is_named_and_never_gets_a_share():
    layout = layout_of([[5, 5, 5], [5, 5, 0]])
    with pytest.warns(FairMetaWarning, match=r"\(1, 'c'\) are empty"):
        layout.check("equalized_odds")
    sums = recalls(layout, [[1, 0.5, 0.2], [0.3, 0.9, 0]])
    for rule in (kind(layout, name) for kind in (AdaptiveRule, PublishedRule, RefitRule) for name in GAP_OF):
        shares = rule.update(rule.start(), sums)["shares"]
        assert shares[1, 2] == 0
        assert shares.sum() == pytest.approx(1)


def test_quotas_are_exact_in_total_and_unbiased_for_a_share_below_one_row():
    shares = np.array([0.01, 0, 0.59, 0.4, 0])
    drawn = np.array([quotas(shares, 8, offset) for offset in np.linspace(0, 1, 1000, endpoint=False)])
    assert (drawn.sum(1) == 8).all()
    np.testing.assert_allclose(drawn.mean(0), 8 * shares, atol=2e-3)


def test_a_quota_larger_than_its_cell_gives_full_batches_with_even_reuse():
    deck = Deck([np.arange(3), np.array([3]), np.array([], dtype=int), np.arange(4, 54)], 20, key=[0])
    batches = np.array([np.bincount(deck.deal(np.array([0.35, 0.1, 0, 0.55])), minlength=54) for _ in range(40)])
    assert (batches.sum(1) == 20).all()
    assert (np.sort(batches[:, :3]) == [2, 2, 3]).all()
    assert (batches[:, 3] == 2).all()
    assert batches[:, 4:].max() == 1
    assert np.ptp(batches.cumsum(0)[:, 4:], axis=1).max() == 1


def test_selection_matches_a_row_by_row_transcription():
    rng = np.random.default_rng(0)
    losses, cells, shares = rng.random(400), rng.integers(4, size=400), np.array([[0.1, 0.4], [0.3, 0.2]])
    within, chosen = shares / shares.sum(1, keepdims=True), []
    for row in losses.argsort():
        counts = np.bincount(cells[[*chosen, row]], minlength=4).reshape(2, 2)
        if max(counts.sum(), (counts.sum() + counts - within * counts.sum(1, keepdims=True)).max()) > 360:
            break
        chosen.append(row)
    assert 250 < len(chosen) < 360
    assert np.flatnonzero(select_clean(losses, cells, 0.9, shares)).tolist() == sorted(chosen)


def test_selection_keeps_the_easiest_rows_of_a_cell_that_is_hardest_throughout():
    cells = np.repeat([0, 1, 2, 3], [60, 60, 60, 20])
    kept = select_clean(np.arange(200.0), cells, 0.8, np.array([[0.3, 0.3], [0.3, 0.1]]))
    assert np.flatnonzero(kept & (cells == 3)).tolist() == [180, 181]
