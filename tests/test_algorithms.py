"""The package against the reference transcription, learn2learn and an outside solver."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_fairmeta import PDFM, Rows
from lightning_fairmeta.backends.adapter import choose_backend
from lightning_fairmeta.functional.constraints import BoundedCovariance, LowGroupScore
from lightning_fairmeta.functional.networks import build_mlp
from lightning_fairmeta.functional.primal_dual import InnerLoop
from tests.helpers import random_episodes, trainer, unpadded
from tests.reference import pdfm as reference

pytestmark = pytest.mark.parametrize("backend", ["general", "fused"])


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def loop_of(settings):
    constraint = BoundedCovariance(settings.c, "probability" if settings.probability else "logit", settings.groups)
    return InnerLoop(settings.k, settings.q, settings.gamma, settings.alpha, settings.first_order, constraint)


@pytest.mark.parametrize("seed", range(36))
def test_adapted_weights_multipliers_and_meta_gradient_match_the_reference(backend, seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    settings = reference.Settings(
        groups=pick([2, 2, 3, 5]),
        c=pick([0.0, 0.02, 0.3]),
        k=pick([0, 1, 3, 5, 5]),
        q=pick([1, 1, 3]),
        gamma=pick([0.01, 0.2]),
        alpha=pick([0.0, 0.1, 5.0]),
        first_order=pick([False, False, True]),
        probability=pick([False, True]),
    )
    width = pick([1, 4, 19])
    network = build_mlp(width, pick([(), (1,), (7,), (17, 5), (6, 33, 4)])).double()
    episodes = random_episodes(
        pick([1, 3, 5]),
        pick([1, 6, 13]),
        shape=(width,),
        groups=settings.groups,
        kept=pick([0.4, 0.8, 1.0]),
        dtype=torch.float64,
    )
    mu = torch.rand(1 if settings.groups == 2 else settings.groups, dtype=torch.float64) * 2
    loop, g = loop_of(settings), reference.g
    if seed % 3 == 2:
        group, positives_only, mu = pick(range(settings.groups)), pick([False, True]), mu[:1]
        shortfall = LowGroupScore(settings.c, loop.constraint.score, settings.groups, group, positives_only)
        loop, g = replace(loop, constraint=shortfall), partial(reference.shortfall, group, positives_only)
    runner, theta = choose_backend(backend, network, loop), list(network.parameters())

    adapted = runner.adapt(episodes.support, mu)
    for task, (support, _) in enumerate(unpadded(episodes)):
        weights, multipliers = reference.algorithm_1(theta, mu, support, settings, g)
        close(flat(weight[task] for weight in adapted.weights.values()), flat(weights))
        close(adapted.multipliers[task], multipliers)
    gradient, violation, loss = reference.meta_gradient(theta, mu, unpadded(episodes), settings, g)
    close(flat(runner.meta_gradient(episodes, mu)[:3]), flat([*gradient, violation, loss]))


@pytest.mark.parametrize("groups", [2, 3])
def test_fit_with_default_settings_is_algorithm_2(backend, groups):
    network = build_mlp(3, (6, 5)).double()
    batches = [random_episodes(groups=groups, kept=0.8, dtype=torch.float64) for _ in range(4)]
    mu = torch.ones(1 if groups == 2 else groups, dtype=torch.float64)
    theta, mu = reference.algorithm_2(network.parameters(), mu, map(unpadded, batches), reference.Settings(groups))

    model = PDFM(network, num_groups=groups, backend=backend)
    trainer(precision="64-true").fit(model, iter(batches))
    close(flat(model.network.parameters()), flat(theta))
    close(model.multipliers, mu)


@pytest.mark.parametrize("first_order", [False, True])
def test_without_the_constraint_the_meta_gradient_is_that_of_learn2learn(backend, first_order, learn2learn):
    network, episodes = build_mlp(3, (9, 7)).double(), random_episodes(kept=0.8, dtype=torch.float64)
    loop = loop_of(reference.Settings(k=5, gamma=0.1, alpha=0, first_order=first_order))
    ours = choose_backend(backend, network, loop).meta_gradient(episodes, torch.zeros(1, dtype=torch.float64))

    maml = learn2learn.algorithms.MAML(network, lr=0.1, first_order=first_order)
    for support, query in unpadded(episodes):
        learner = maml.clone()
        for _ in range(5):
            learner.adapt(binary_cross_entropy_with_logits(learner(support[0])[:, 0], support[1]))
        (binary_cross_entropy_with_logits(learner(query[0])[:, 0], query[1]) / 3).backward()
    close(ours.gradient, flat(parameter.grad for parameter in network.parameters()))


def test_with_a_solvers_multiplier_the_primal_steps_reach_its_optimum(backend):
    rng = np.random.default_rng(0)
    s = rng.integers(2, size=60)
    x = rng.normal(size=(60, 2)) + s[:, None] * [1.5, 0]
    y = (x.sum(1) + rng.normal(size=60) * 1.5 > 0.7).astype(float)
    design = np.c_[x, np.ones(60)]
    covariance = (s - s.mean()) @ design / 60
    solved = minimize(
        lambda w: np.mean(np.logaddexp(0, design @ w) - y * (design @ w)),
        np.zeros(3),
        jac=lambda w: (1 / (1 + np.exp(-design @ w)) - y) @ design / 60,
        constraints=[
            {
                "type": "ineq",
                "fun": lambda w, sign=sign: 0.05 - sign * covariance @ w,
                "jac": lambda w, sign=sign: -sign * covariance,
            }
            for sign in (1, -1)
        ],
        method="SLSQP",
        options={"ftol": 1e-15},
    )
    assert solved.multipliers[0] > 0.05, "the constraint must bind"

    support = Rows(*(torch.tensor(part)[None] for part in (x, y, s, np.ones(60, dtype=bool))))
    runner = choose_backend(backend, build_mlp(2, ()).double(), loop_of(reference.Settings(k=400, gamma=0.5, alpha=0)))
    weights, _ = runner.adapt(support, torch.tensor(solved.multipliers[:1]))
    np.testing.assert_allclose(flat(weights.values()), solved.x, atol=1e-5)
