"""The correction's mathematics against direct computation, a linear program or another library."""

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from sklearn.metrics import log_loss

from lightning_fairmeta.correction.aim import PRICE_OF_ACCURACY, Aim
from lightning_fairmeta.correction.binary import Selections
from lightning_fairmeta.correction.calibration import calibrate
from lightning_fairmeta.correction.gaps import GapPrior
from lightning_fairmeta.correction.groups import boosted_trees, fit_group_model
from lightning_fairmeta.correction.posterior import Posterior
from lightning_fairmeta.correction.rule import apply_rule
from lightning_fairmeta.correction.shifts import Counted, Shift
from lightning_fairmeta.correction.trees import Trees
from lightning_fairmeta.correction.variation import SPREADS, PooledMean, Spread, draw_variances, shrink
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


def posterior_of(rows, spread=20, imputation_variance=0.0):
    none, chances = torch.zeros(1, len(rows)).double(), torch.eye(len(SPREADS)).double()[None, spread]
    return Posterior(doubles(0.3), none + 1 / len(rows), doubles(rows), none, chances, none, none + imputation_variance)


@pytest.mark.parametrize("more", [0, 300])
def test_the_drawn_errors_have_the_covariance_of_the_normal_posterior(more):
    rows, variances = (50, 200, 0), SPREADS[20].repeat(3) ** 2
    _, expected = gaussian_posterior(normal(3), variances, doubles(*rows) + more)
    errors = posterior_of(rows, imputation_variance=0.002).errors(4096, more)[:, 0]
    torch.testing.assert_close(errors.T.cov(), expected + 0.002 * torch.eye(3), atol=3e-4, rtol=0)


def test_the_gap_of_two_groups_is_shrunk_to_its_share_of_the_variance():
    between, within = 2 * SPREADS[20] ** 2, 1 / 50 + 1 / 200
    moved = posterior_of((50, 200)).shrinkage()[0] @ doubles(0, 1)
    assert moved.diff().item() == pytest.approx(between / (between + within))


@pytest.mark.parametrize("true", [0.03, 0.3])
def test_the_spread_is_recovered_from_noisy_tasks(true):
    rows, spread = torch.randint(100, 2000, (600, 1, 2)).double(), Spread(1)
    deviations = torch.from_numpy(stats.t.rvs(5, size=(600, 1, 1), random_state=0)) * true * doubles(-1, 1) / 2**0.5
    measured = doubles(0.1, -0.1) + normal(600, 1, 1) + deviations + normal(600, 1, 2) / rows.sqrt()
    mean = PooledMean.fit(measured, rows, spread)
    # Student's t with 5 degrees of freedom has 5/3 of its scale's variance.
    assert (spread.chances @ SPREADS**2).item() == pytest.approx(5 / 3 * true**2, rel=0.25)
    assert abs(mean.of(measured).diff().item() + 0.2) < 3 * mean.variance.sum().sqrt()
    assert mean.variance.sum().item() == pytest.approx((2 * true**2 + (1 / rows).sum(2).mean().item()) / 600, rel=0.35)


def test_one_task_in_twenty_deviates_as_much_as_one_in_twenty_should():
    spread, rows = Spread(), doubles(40, 300, 90)
    spread.set_typical(torch.tensor(0.1))
    variances = draw_variances(spread.chances, torch.rand(2000))
    p_values = spread.p_value((variances + 1 / rows).sqrt() * normal(2000, 3), rows).tolist()
    assert np.mean(np.array(p_values) < 0.05) == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("true", [0.3, 4.0])
def test_a_shift_is_the_maximum_of_its_posterior(true):
    logits, shift = normal(60, 3), Shift()
    classes = torch.multinomial((logits + doubles(true, 0, -true)).softmax(1), 1)[:, 0]
    task = Counted(logits, torch.eye(3).double()[classes])
    variance = shift.variance(*task.measured()).item()

    def loss(shift):
        chances = special.softmax(logits.numpy() + shift, 1)
        return log_loss(classes, chances, normalize=False, labels=range(3)) + shift @ shift / (2 * variance)

    np.testing.assert_allclose(shift.estimate(task), optimize.minimize(loss, np.zeros(3)).x, atol=1e-3)


@pytest.mark.parametrize("classes", [(), (3,)])
def test_a_rule_takes_each_candidates_terms_from_each_tasks_logits(classes):
    logits = normal(2, 5, *classes)
    influences = normal(2, 5, 6)
    candidates = normal(4, 2, 6)
    thresholds = normal(4, 2)
    found = apply_rule(logits, influences, candidates, thresholds)
    for candidate, task, row in np.ndindex(4, 2, 5):
        terms = (candidates[candidate, task] * influences[task, row]).view(*classes, -1).sum(-1)
        torch.testing.assert_close(found[candidate, task, row], logits[task, row] - terms - thresholds[candidate, task])


def decisions_of(tasks, rows, num_groups=2, **options):
    groups = torch.randint(num_groups, (tasks, rows))
    logits, members = normal(tasks, rows) + groups * 0.6 - 1, torch.eye(num_groups).double()[groups]
    influences = (members - members.mean((0, 1)))[..., 1 if num_groups == 2 else 0 :]
    counted, gains = torch.ones(tasks, rows, 1).double(), (logits / 2).tanh()
    return Selections(logits, influences, gains, counted, members, groups >= 0, 0.0, **options)


@pytest.mark.parametrize("capacity", [None, 0.2])
def test_slopes_are_the_derivatives_of_the_rates(capacity):
    rows = decisions_of(1, 200_000, capacity=capacity)
    below, above = rows.outcomes(doubles([[0.2]], [[0.4]]))[0]
    torch.testing.assert_close(rows.slopes(doubles([0.3]))[0][0], (above - below) / 0.2, rtol=0.06, atol=0)


@pytest.mark.parametrize(("num_groups", "max_gap"), [(2, 0.1), (4, 0.0), (4, 0.9)])
def test_on_many_alike_tasks_the_search_comes_near_the_optimum_of_the_linear_program(num_groups, max_gap):
    rows, aim = decisions_of(20, 2000, num_groups), Aim(max_gap=max_gap)
    prior = GapPrior(aim, 1, num_groups, rows.influences.shape[2]).double()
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
    response, posterior = prior.without_rows(shares)
    candidates = torch.cat([response.multipliers, torch.linspace(0, 1, 201)])[:, None]
    rates, costs = rows.as_one().outcomes(candidates[:, None])
    gaps = rates[:, 0, 0].diff() + posterior.rates(posterior.errors(4096))[:, 0].diff().T
    losses = ((gaps.abs() - 0.05).clamp(min=0) + 0.005 * (gaps.abs() > 0.05)).mean(1) + PRICE_OF_ACCURACY * costs[:, 0]
    assert losses[0] - losses.min() < 0.01 * (losses[1] - losses.min())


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


def test_calibration_finds_the_true_logit_behind_any_rising_score():
    rng = np.random.default_rng(0)
    logits = rng.gamma(4, size=20_000) - 5
    targets = rng.random(20_000) < special.expit(logits)
    found = [np.interp(s, *calibrate(s, targets)) for s in (logits, special.expit(logits / 3), 1e9 + np.exp(logits))]
    assert np.abs(special.expit(found[0]) - special.expit(logits)).mean() < 0.01
    assert np.abs(np.array(found) - found[0]).mean() < 0.002
    assert (np.diff(found[0][logits.argsort()]) > 0).all()
