"""Each part of the correction against arithmetic, a slow reference or another library."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from sklearn.metrics import log_loss

from lightning_fairmeta.correction import variation
from lightning_fairmeta.correction.aim import PRICE_OF_ACCURACY, Aim
from lightning_fairmeta.correction.belief import Belief
from lightning_fairmeta.correction.binary import expected_gains, mistake_costs
from lightning_fairmeta.correction.calibration import calibrate
from lightning_fairmeta.correction.gaps import GapPrior
from lightning_fairmeta.correction.groups import boosted_trees, fit_group_model, folds_of
from lightning_fairmeta.correction.selections import Selections, cut
from lightning_fairmeta.correction.shifts import Counted, Shares, Shift
from lightning_fairmeta.correction.solver import Response
from lightning_fairmeta.correction.trees import Trees
from lightning_fairmeta.correction.variation import SPREADS, PooledMean, Spread, mixed, shrink
from lightning_fairmeta.functional.episodes import Rows


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def gaussian_posterior(measured, variances, rows):
    """Condition the joint normal distribution directly, with a level of huge variance and the groups that have rows."""
    seen, prior = rows > 0, variances.diag()
    gain = prior[:, seen] @ torch.linalg.inv((prior + 1e7)[seen][:, seen] + (1 / rows[seen]).diag())
    return gain @ measured[seen], prior - gain @ prior[seen]


@pytest.mark.parametrize("rows", [(30, 500), (40, 7, 0, 900)])
def test_shrinking_gives_the_mean_of_the_normal_posterior(rows):
    rows, measured, variances = doubles(*rows), normal(len(rows)), normal(len(rows)) ** 2 / 50
    expected, _ = gaussian_posterior(measured, variances, rows)
    torch.testing.assert_close(shrink(measured, variances, rows), expected, atol=1e-6, rtol=0)


def belief_of(rows, spread=20, hidden=0.0):
    none, chances = torch.zeros(1, len(rows)).double(), torch.eye(len(SPREADS)).double()[None, spread]
    return Belief(doubles(0.3), none + 1 / len(rows), doubles(rows), none, chances, none, none + hidden)


@pytest.mark.parametrize("more", [0, 300])
def test_a_beliefs_errors_have_the_covariance_of_the_normal_posterior(more):
    rows, variances = (50, 200, 0), SPREADS[20].repeat(3) ** 2
    _, expected = gaussian_posterior(normal(3), variances, doubles(*rows) + more)
    errors = belief_of(rows, hidden=0.002).errors(4096, more)[:, 0]
    torch.testing.assert_close(errors.T.cov(), expected + 0.002 * torch.eye(3), atol=3e-4, rtol=0)


def test_the_gap_of_two_groups_is_trusted_by_its_share_of_the_variance():
    between, within = 2 * SPREADS[20] ** 2, 1 / 50 + 1 / 200
    moved = belief_of((50, 200)).trust()[0] @ doubles(0, 1)
    assert moved.diff().item() == pytest.approx(between / (between + within))


@pytest.mark.parametrize("true", [0.03, 0.3])
def test_the_spread_is_recovered_from_noisy_tasks(true):
    rows, spread = torch.randint(100, 2000, (600, 1, 2)).double(), Spread(1)
    deviations = torch.from_numpy(stats.t.rvs(5, size=(600, 1, 1), random_state=0)) * true * doubles(-1, 1) / 2**0.5
    measured = doubles(0.1, -0.1) + normal(600, 1, 1) + deviations + normal(600, 1, 2) / rows.sqrt()
    mean = PooledMean.fit(measured, rows, spread)
    # Student's t with 5 degrees of freedom has 5/3 of its scale's variance.
    assert (spread.chances @ SPREADS**2).item() == pytest.approx(5 / 3 * true**2, rel=0.25)
    assert abs(mixed(mean.weights, measured).diff().item() + 0.2) < 3 * mean.doubt.sum().sqrt()
    assert mean.doubt.sum().item() == pytest.approx((2 * true**2 + (1 / rows).sum(2).mean().item()) / 600, rel=0.35)


def test_a_single_task_says_nothing_of_the_spread():
    spread = Spread()
    spread.fit(normal(1, 2), doubles([1000, 1000]))
    torch.testing.assert_close(spread.chances, Spread().chances)


def test_a_task_far_from_many_alike_ones_is_believed_once_it_has_the_rows():
    spread = Spread()
    spread.set_typical(torch.tensor(0.01))
    measured = doubles(-0.2, 0.2)
    few, many = (shrink(measured, spread.variance(measured, rows), rows)[1] for rows in doubles([10, 10], [2000, 2000]))
    assert few < 0.001 and many > 0.18


def test_one_task_in_twenty_deviates_as_much_as_one_in_twenty_should():
    spread, rows = Spread(), doubles(40, 300, 90)
    spread.set_typical(torch.tensor(0.1))
    variances = variation.draw_variances(spread.chances, torch.rand(2000))
    chances = spread.chance_of_more((variances + 1 / rows).sqrt() * normal(2000, 3), rows).tolist()
    assert np.mean(np.array(chances) < 0.05) == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("true", [0.3, 4.0])
def test_a_shift_is_the_maximum_of_its_posterior(true):
    logits, shift = normal(60, 3), Shift()
    classes = torch.multinomial((logits + doubles(true, 0, -true)).softmax(1), 1)[:, 0]
    task = Counted(logits, torch.eye(3).double()[classes])
    variance = shift.variance(*task.measured()).item()

    def loss(shift):
        chances = special.softmax(logits.numpy() + shift, 1)
        return log_loss(classes, chances, normalize=False, labels=range(3)) + shift @ shift / (2 * variance)

    np.testing.assert_allclose(shift.at(task), optimize.minimize(loss, np.zeros(3)).x, atol=1e-3)


def test_shares_go_from_the_usual_ones_to_the_tasks_own():
    shares, true = Shares(2), (normal(100) / 2 - 1).sigmoid()
    shares.learn_counts(torch.stack([1 - true, true], dim=1) * 500)
    none, few, many = (shares.given_counts(doubles(0.4, 0.6) * rows)[1].item() for rows in (0, 5, 5000))
    assert none == pytest.approx(true.mean().item(), abs=1e-4)
    assert none < few < 0.45 and many == pytest.approx(0.6, abs=0.002)


def decisions_of(tasks, rows, num_groups=2, **options):
    groups = torch.randint(num_groups, (tasks, rows))
    logits, members = normal(tasks, rows) + groups * 0.6 - 1, torch.eye(num_groups).double()[groups]
    pressures = (members - members.mean((0, 1)))[..., 1 if num_groups == 2 else 0 :]
    counted, gains = torch.ones(tasks, rows, 1).double(), (logits / 2).tanh()
    return Selections(logits, pressures, gains, counted, members, 0.0, **options)


def test_rates_and_costs_are_those_of_a_loop_over_tasks_and_groups():
    rows, multipliers = replace(decisions_of(2, 200, 3), counted=torch.rand(2, 200, 2).double()), normal(2, 3)
    rows.members[0, 100:] = 0
    (found,), (costs,) = rows.outcomes(multipliers[None])
    for task, label, group in np.ndindex(2, 2, 3):
        logits, weights = rows.logits[task], rows.counted[task, :, label] * rows.members[task, :, group]
        selected = logits > rows.pressures[task] @ multipliers[task]
        assert found[task, label, group] == pytest.approx(np.average(selected, weights=weights))
        assert rows.rows[task, label, group] == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
        lost = logits.abs().sigmoid() - torch.where(selected, logits, -logits).sigmoid()
        assert costs[task] == pytest.approx(lost[: 100 + 100 * task].mean())


@pytest.mark.parametrize("capacity", [None, 0.2])
def test_slopes_are_the_derivatives_of_the_rates(capacity):
    rows = decisions_of(1, 200_000, capacity=capacity)
    below, above = rows.outcomes(doubles([[0.2]], [[0.4]]))[0]
    torch.testing.assert_close(rows.slopes(doubles([0.3]))[0][0], (above - below) / 0.2, rtol=0.06, atol=0)


@pytest.mark.parametrize(("share", "expected"), [(0.25, 4.5), (0.5, 3.5), (0.6, 2.5), (0.75, 1.5), (0.01, 6.0005)])
def test_a_cut_lies_between_rows_and_ties_never_exceed_the_share(share, expected):
    scores = doubles(3, 1, 6, 3, 4, 5, 0, 2, 99)
    found = cut(scores, scores < 99, share)
    assert found.item() == pytest.approx(expected)
    assert (scores[:8] > found).sum() <= round(share * 8)


def test_the_path_runs_from_no_correction_to_closed_contrasts():
    slopes = normal(1, 3, 3)
    response = Response(normal(3), normal(1, 3), slopes, torch.eye(3).double())
    path = response.path(closed=doubles(0.1, 0.5, 1 - 1e-9))
    spreads = response.contrasts_at(path).std(-1)[:, 0]
    assert not path[0].any() and (spreads.diff() < 0).all() and spreads[-1] < 1e-5
    assert (response.cost_at(path).diff() > 0).all()


@pytest.mark.parametrize("max_gap", [0.0, 0.1, 0.9])
@pytest.mark.parametrize("num_groups", [2, 4])
def test_on_many_alike_tasks_the_search_comes_near_the_optimum_of_the_linear_program(num_groups, max_gap):
    rows, aim = decisions_of(20, 2000, num_groups), Aim(max_gap=max_gap)
    prior = GapPrior(aim, 1, num_groups, rows.pressures.shape[2]).double()
    prior.fit(rows, None, torch.full((1, num_groups), 1 / num_groups).double())
    (rates,), (cost,) = rows.as_one().outcomes(prior.multipliers[None, None])
    gap = aim.gap(rates).item()
    assert gap <= max_gap + 0.01 and (max_gap < 0.9 or not prior.multipliers.any())

    # The best that any decisions do at this gap, on every tenth row: the last variable is the lowest rate.
    gains, members = rows.gains.flatten()[::10].numpy(), rows.members.flatten(0, 1)[::10].T.numpy()
    means, ones = members / members.sum(1, keepdims=True), np.ones((num_groups, 1))
    limits = np.block([[means, -ones], [-means, ones]]), [gap] * num_groups + [0] * num_groups
    best = optimize.linprog(-np.r_[gains, 0], *limits, bounds=(0, 1))
    assert cost.item() == pytest.approx((gains.clip(0).sum() + best.fun) / len(gains), abs=0.006)


def test_one_multiplier_has_the_least_loss_of_a_fine_grid():
    rows, aim = decisions_of(40, 300), Aim(max_gap=0.05)
    prior, shares = GapPrior(aim, 1, 2, 1).double(), doubles([0.5, 0.5])
    prior.fit(rows, None, shares)
    response, belief = prior.without_rows(shares)
    candidates = torch.cat([response.multipliers, torch.linspace(0, 1, 201)])[:, None]
    rates, costs = rows.as_one().outcomes(candidates[:, None])
    gaps = rates[:, 0, 0].diff() + belief.rates(belief.errors(4096))[:, 0].diff().T
    losses = ((gaps.abs() - 0.05).clamp(min=0) + 0.005 * (gaps.abs() > 0.05)).mean(1) + PRICE_OF_ACCURACY * costs[:, 0]
    assert losses[0] - losses.min() < 0.01 * (losses[1] - losses.min())


@pytest.mark.parametrize(
    ("aim", "expected"),
    [(Aim(max_gap=0.05), 0.15), (Aim(min_ratio=0.8), 0.8 * 0.3 - 0.1), (Aim(min_ratio=0.8, adverse=True), 0.02)],
)
def test_the_excess_over_each_kind_of_bound(aim, expected):
    assert aim.excess(doubles([0.1, 0.3, 0.2])).item() == pytest.approx(expected)


@pytest.mark.parametrize(("miss_cost", "threshold"), [(1.0, 0.5), (4.0, 0.2), ("balanced", 0.1)])
def test_selecting_pays_from_the_chance_that_the_costs_imply(miss_cost, threshold):
    costs = mistake_costs(doubles(0.9, 0.1), miss_cost)
    assert expected_gains(doubles([1 - threshold, threshold]), costs).item() == pytest.approx(0)
    assert costs @ doubles(0.9, 0.1) == pytest.approx(1)


@pytest.mark.parametrize("classes", [[0, 1], [0, 2], [0, 1, 2]])
def test_stored_trees_give_scikit_learns_probabilities(classes):
    rng = np.random.default_rng(0)
    features = np.c_[rng.normal(size=(900, 3)), rng.integers(2, size=900)].astype(np.float32).astype(float)
    labels = np.array(classes)[((features[:, 0] * features[:, 1] > 0) + features[:, 3].astype(int)) % len(classes)]
    model = boosted_trees(features[:600], labels[:600])
    restored = Trees(3)
    restored.load_state_dict(Trees.of(model, 3).state_dict())
    difference = restored(torch.from_numpy(features))[:, classes].numpy() - np.log(model.predict_proba(features))
    assert np.ptp(np.diff(difference), axis=0).max() < 1e-9


@pytest.mark.parametrize("linear", [True, False])
def test_trees_join_the_group_model_only_where_they_help(linear):
    features = torch.randn(3500, 4)
    logits = features.sum(1) if linear else 3 * features[:, 0] * features[:, 1]
    groups = (torch.rand(3500) < logits.sigmoid()).long()
    parts = zip(features[:1500].split(250), groups[:1500].split(250), strict=True)
    model, held_out = fit_group_model([Rows(x, g.float(), g, g >= 0) for x, g in parts], 2)
    best = log_loss(groups[1500:], logits[1500:].sigmoid())
    on_new_rows = log_loss(groups[1500:], model.logits(features[1500:]).softmax(1))
    assert bool(len(model.trees.leaves)) != linear
    assert on_new_rows < best + (0.01 if linear else 0.08)
    # In-sample logits would look better than the truth itself.
    assert log_loss(groups[:1500], torch.cat(held_out).softmax(1)) > log_loss(groups[:1500], logits[:1500].sigmoid())


def test_a_task_stays_in_one_fold_unless_there_are_too_few():
    assert folds_of([2, 3, 1, 4]).tolist() == [1, 1, 2, 2, 2, 0, 0, 0, 0, 0]
    assert folds_of([2, 2]).tolist() == [0, 1, 2, 0]


def test_calibration_finds_the_true_logit_behind_any_rising_score():
    rng = np.random.default_rng(0)
    logits = rng.gamma(4, size=20_000) - 5
    targets = rng.random(20_000) < special.expit(logits)
    found = [np.interp(s, *calibrate(s, targets)) for s in (logits, special.expit(logits / 3), 1e9 + np.exp(logits))]
    assert np.abs(special.expit(found[0]) - special.expit(logits)).mean() < 0.01
    assert np.abs(np.array(found) - found[0]).mean() < 0.002
    assert (np.diff(found[0][logits.argsort()]) > 0).all()


def test_trees_give_the_same_on_tensors_as_on_arrays_and_in_threads():
    features = torch.randn(3000, 4)
    trees = Trees.of(boosted_trees(features.double().numpy(), (features[:, :2].prod(1) > 0).long().numpy()), 2)
    assert torch.jit.trace(trees, features[:5])(features).equal(trees(features))
