"""Every backend against the reference transcription and learn2learn, for classes and for numbers."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss

from lightning_fairmeta import PDFM
from lightning_fairmeta.backends.adapter import choose_backend
from lightning_fairmeta.backends.graph import GraphBackend
from lightning_fairmeta.functional.networks import build_mlp
from lightning_fairmeta.labels import NUMBER, ClassLabel
from tests.helpers import trainer, unpadded
from tests.label_types.helpers import each_type, random_episodes
from tests.reference import pdfm as reference
from tests.test_algorithms import close, flat, loop_of


def label_type_of(target_type, classes=5):
    return NUMBER if target_type == "continuous" else ClassLabel.of_codes(classes)


def runner_of(backend, network, loop):
    if backend == "graph":
        # Without a GPU nothing is captured, but the step still runs on the graph's own inputs.
        return GraphBackend(network, loop, record=lambda step, device: step)
    return choose_backend(backend, network, loop)


@each_type
@pytest.mark.parametrize("seed", range(16))
def test_adapted_weights_multipliers_and_meta_gradient_match_the_reference(target_type, seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    settings = reference.Settings(
        groups=pick([2, 2, 3, 5]),
        c=pick([0.0, 0.02, 0.3]),
        k=pick([0, 1, 3, 5]),
        q=pick([1, 1, 3]),
        gamma=pick([0.01, 0.1]),
        alpha=pick([0.0, 0.1, 5.0]),
        first_order=pick([False, False, True]),
        probability=pick([False, target_type == "multiclass"]),
        target_type=target_type,
    )
    width, label_type = pick([1, 4, 19]), label_type_of(target_type, pick([2, 3, 5, 11]))
    network = build_mlp(width, pick([(), (1,), (7,), (17, 5), (6, 33, 4)]), label_type.num_outputs).double()
    sizes = {"tasks": pick([1, 3]), "rows": pick([1, 6, 13]), "kept": pick([0.4, 0.8, 1.0]), "shape": (width,)}
    episodes = random_episodes(
        target_type, label_type.num_classes, groups=settings.groups, dtype=torch.float64, **sizes
    )
    mu = torch.rand(label_type.num_outputs * (1 if settings.groups == 2 else settings.groups), dtype=torch.float64) * 2
    loop, theta, tasks = (
        replace(loop_of(settings), label_type=label_type),
        list(network.parameters()),
        unpadded(episodes),
    )

    expected = [reference.algorithm_1(theta, mu, support, settings) for support, _ in tasks]
    gradient, violation, loss = reference.meta_gradient(theta, mu, tasks, settings)
    for backend in ("general", "fused", "graph"):
        runner = runner_of(backend, network, loop)
        adapted = runner.adapt(episodes.support, mu)
        for task, (weights, multipliers) in enumerate(expected):
            close(flat(weight[task] for weight in adapted.weights.values()), flat(weights))
            close(adapted.multipliers[task], multipliers)
        close(flat(runner.meta_gradient(episodes, mu)[:3]), flat([*gradient, violation, loss]))


@each_type
@pytest.mark.parametrize(
    ("backend", "accelerator"),
    [("general", "cpu"), ("fused", "cpu")]
    + [pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in ("general", "cuda_graph")],
)
@pytest.mark.filterwarnings("error:The step cannot be captured")
def test_fit_with_default_settings_is_algorithm_2(target_type, backend, accelerator):
    outputs = label_type_of(target_type).num_outputs
    network = build_mlp(3, (6, 5), outputs).double()
    batches = [random_episodes(target_type, groups=3, kept=0.8, dtype=torch.float64) for _ in range(4)]
    mu, settings = torch.ones(3 * outputs, dtype=torch.float64), reference.Settings(3, target_type=target_type)
    theta, mu = reference.algorithm_2(network.parameters(), mu, map(unpadded, batches), settings)

    classes = outputs if target_type == "multiclass" else None
    model = PDFM(network, num_groups=3, backend=backend, target_type=target_type, num_classes=classes)
    trainer(precision="64-true", accelerator=accelerator, devices=1).fit(model, iter(batches))
    close(flat(model.network.parameters()), flat(theta))
    close(model.multipliers, mu)


@each_type
@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize(("backend", "head_only"), [("general", False), ("fused", False), ("general", True)])
def test_without_the_constraint_it_is_the_maml_or_anil_of_learn2learn(
    target_type, backend, head_only, first_order, learn2learn
):
    label_type, settings = (
        label_type_of(target_type),
        reference.Settings(k=5, gamma=0.1, alpha=0, first_order=first_order),
    )
    network = build_mlp(3, (9, 7), label_type.num_outputs).double()
    episodes = random_episodes(target_type, kept=0.8, dtype=torch.float64)
    loop = replace(loop_of(settings), label_type=label_type, adapted=("4.weight", "4.bias") if head_only else None)
    ours = runner_of(backend, network, loop).meta_gradient(episodes, torch.zeros(label_type.num_outputs).double())

    body, head = (network[:-1], network[-1]) if head_only else (torch.nn.Identity(), network)
    maml = learn2learn.algorithms.MAML(head, lr=0.1, first_order=first_order)

    def loss(learner, rows):
        outputs = learner(body(rows[0]))
        return (
            mse_loss(outputs[:, 0], rows[1]) if target_type == "continuous" else cross_entropy(outputs, rows[1].long())
        )

    for support, query in unpadded(episodes):
        learner = maml.clone()
        for _ in range(5):
            learner.adapt(loss(learner, support))
        (loss(learner, query) / 3).backward()
    close(ours.gradient, flat(parameter.grad for parameter in network.parameters()))
