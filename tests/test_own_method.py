"""The arguments by which a researcher makes PDFM another method."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_fairmeta import PDFM, Episodes, MaskedMAML, Rows, compare, load
from lightning_fairmeta.functional.networks import build_mlp
from tests.helpers import assert_same_state, datamodule, random_episodes, sites, trainer, two_processes, unpadded
from tests.reference import pdfm as reference
from tests.test_algorithms import close, flat


def mean(values, rows):
    return (values * rows.mask).sum(1) / rows.mask.sum(1).clamp(min=1)


def brier(logits, rows):
    return mean((logits.sigmoid() - rows.targets) ** 2, rows)


def low_scores(logits, rows):
    return mean(logits, rows)[:, None] + 1, rows.mask.any(1, keepdim=True)


def stay_close(logits, rows, weights, shared):
    return sum((weights[name] - shared[name]).square().flatten(1).sum(1) for name in shared)


def meta_gradient(model, episodes):
    seen = []
    watch = LambdaCallback(
        on_before_optimizer_step=lambda *_: seen.append(flat(own.grad for own in model.parameters()))
    )
    trainer(max_steps=1, precision="64-true", callbacks=[watch]).fit(model, [episodes])
    return seen[0]


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("layers", ["head", ["4"]])
def test_adapting_only_the_head_gives_the_meta_gradient_of_anil_built_from_learn2learn(
    first_order, layers, learn2learn
):
    network, episodes = build_mlp(3, (9, 7)).double(), random_episodes(kept=0.8, dtype=torch.float64)
    model = MaskedMAML(
        copy.deepcopy(network), 2, inner_steps=5, inner_lr=0.1, first_order=first_order, adapt_only=layers
    )
    body, head = network[:-1], learn2learn.algorithms.MAML(network[-1], lr=0.1, first_order=first_order)
    for support, query in unpadded(episodes):
        learner = head.clone()
        for _ in range(5):
            learner.adapt(binary_cross_entropy_with_logits(learner(body(support[0]))[:, 0], support[1]))
        (binary_cross_entropy_with_logits(learner(body(query[0]))[:, 0], query[1]) / 3).backward()
    close(meta_gradient(model, episodes), flat(parameter.grad for parameter in network.parameters()))


def test_a_loss_a_further_term_and_two_constraints_match_the_reference(monkeypatch):
    def both(theta, rows, settings):
        return torch.cat([reference.g(theta, rows, settings), reference.distance(theta, rows[0]).mean()[None] + 1])

    monkeypatch.setattr(
        reference, "f", lambda theta, rows, _: ((reference.distance(theta, rows[0]).sigmoid() - rows[1]) ** 2).mean()
    )
    network, episodes = build_mlp(3, (6,)).double(), random_episodes(kept=0.8, dtype=torch.float64)
    theta, mu, settings = (
        list(network.parameters()),
        torch.ones(2).double(),
        reference.Settings(k=3, gamma=0.1, alpha=0.5),
    )
    slopes, violations, _ = reference.meta_gradient(theta, mu, unpadded(episodes), settings, both)
    adapted = [reference.algorithm_1(theta, mu, support, settings, both)[0] for support, _ in unpadded(episodes)]
    distance = sum(((own - shared) ** 2).sum() for task in adapted for own, shared in zip(task, theta, strict=True)) / 3

    options = {"loss": brier, "outer_term": stay_close, "constraint": ["covariance", low_scores]}
    model = PDFM(copy.deepcopy(network), 2, inner_steps=3, inner_lr=0.1, inner_dual_lr=0.5, **options)
    close(meta_gradient(model, episodes), flat(slopes) + flat(torch.autograd.grad(distance, theta)))
    close(model.multipliers, (mu + 0.08 * violations).clamp(min=0))


def own_method():
    torch.manual_seed(0)
    return PDFM(
        hidden=[6],
        inner_steps=2,
        adapt_only="head",
        loss=brier,
        outer_term=stay_close,
        constraint=["covariance", low_scores],
        optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.5),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )


def test_it_follows_its_schedule_resumes_and_trains_on_two_processes():
    (run := trainer(max_steps=6)).fit(unbroken := own_method(), datamodule())
    assert type(run.optimizers[0]) is torch.optim.SGD and run.optimizers[0].param_groups[0]["lr"] == 0.1 * 0.5**6
    (run := trainer(max_steps=3)).fit(own_method(), datamodule())
    run.save_checkpoint("model.ckpt")
    trainer(max_steps=6).fit(resumed := own_method(), datamodule(), ckpt_path="model.ckpt")
    assert_same_state(resumed, unbroken)
    two_processes(max_steps=6).fit(shared := own_method(), datamodule(tasks_per_batch=2))
    assert_same_state(shared, unbroken, 1e-5)


def test_a_new_task_changes_only_the_head_and_a_checkpoint_asks_for_the_code_that_adapting_needs():
    (run := trainer()).fit(model := own_method(), datamodule())
    run.save_checkpoint("model.ckpt")
    rows = sites((40,), seed=1).assign(site="new")
    network = model.adapt(rows).export()
    assert network[0].weight.equal(model.network[0].weight) and not network[2].weight.equal(model.network[2].weight)
    with pytest.raises(ValueError, match="Hand it back with loss="):
        PDFM.load_from_checkpoint("model.ckpt", constraint=["covariance", low_scores])
    for other in (low_scores, [low_scores, "covariance"]):
        with pytest.raises(ValueError, match=r"list of constraints is \['covariance', 'your own'\]"):
            PDFM.load_from_checkpoint("model.ckpt", constraint=other, loss=brier)
    PDFM.load_from_checkpoint("model.ckpt", constraint=["covariance", low_scores], loss=brier).adapt(rows).save("site")
    np.testing.assert_array_equal(load("site").predict_proba(rows), model.adapt(rows).predict_proba(rows))


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.body = nn.Linear(4, 1), nn.Linear(3, 4)

    def forward(self, features):
        return self.out(self.body(features).tanh())


def test_the_head_is_the_layer_of_the_outputs_wherever_it_is_declared():
    episodes = random_episodes()
    trainer(max_steps=1).fit(model := PDFM(HeadFirst(), 2, adapt_only="head"), [episodes])
    network = model.adapt(Rows(*(part[0] for part in episodes.query))).export()
    assert network.body.weight.equal(model.network.body.weight)
    assert not network.out.weight.equal(model.network.out.weight)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": lambda logits, rows: mean(((logits > 0) != rows.targets).float(), rows)},
        {"constraint": lambda logits, rows: low_scores((logits > 0).float(), rows)},
        {"outer_term": lambda logits, *rest: logits.detach().mean()},
    ],
)
def test_a_function_without_a_gradient_is_refused(options):
    with pytest.raises(ValueError, match=f"What {next(iter(options))}= gave has no gradient"):
        trainer(max_steps=1).fit(PDFM(**options), datamodule())


def test_a_term_that_rests_may_give_plain_zeros():
    models = []
    for term in (None, lambda logits, *rest: torch.zeros(len(logits))):
        torch.manual_seed(0)
        models.append(PDFM(outer_term=term, backend="general", inner_steps=1))
        trainer(max_steps=1).fit(models[-1], datamodule())
    assert_same_state(*models)


@pytest.mark.parametrize("steps", [2, 4000])
def test_a_parameter_on_which_no_loss_depends_is_refused_early(steps):
    model = PDFM(hidden=[4], inner_steps=1)
    model.spare = nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="'spare' do not learn"):
        trainer(max_steps=steps, limit_val_batches=0).fit(model, datamodule(steps_per_epoch=100))
    assert model.global_step <= 100


def frozen_head():
    network = build_mlp(5, (3,))
    network[2].requires_grad_(False)
    return network


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapt_only": "1"}, "no layer '1' with weights. It has 'head', '0', '2', '4'"),
        ({"adapt_only": "head", "network": frozen_head()}, "frozen, so nothing would adapt"),
        ({"adapt_only": "head", "backend": "fused"}, "only some layers adapt"),
        ({"loss": brier, "backend": "fused"}, "the loss is not the built-in one"),
        ({"loss": lambda logits, rows: logits.mean()}, r"loss= gave shape \(\), but must give one value for each task"),
        ({"outer_term": lambda *given: 1.0}, "outer_term= gave a float"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "optimizer must be a function"),
        ({"loss": nn.BCEWithLogitsLoss()}, "torch's own losses do not"),
        ({"loss": binary_cross_entropy_with_logits}, "torch's own losses do not"),
        ({"adapt_only": []}, "names no layer"),
        ({"constraint": ["parity"]}, "or a list of them in which 'covariance'"),
        ({"constraint": []}, "or a list of them"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        trainer().fit(PDFM(**options), datamodule())


def test_rows_need_no_mask():
    episodes, networks = random_episodes(), [build_mlp(3, (4,)) for _ in "12"]
    networks[1].load_state_dict(networks[0].state_dict())
    for network, batch in zip(networks, (episodes, Episodes(*(Rows(*rows[:3]) for rows in episodes))), strict=True):
        trainer(max_steps=2).fit(PDFM(network, 2), [batch])
    assert_same_state(*networks)


QUICK = {"folds": 2, "folds_run": 1, "steps": 4, "workers": 1, "out": "out"}


@pytest.mark.slow
def test_a_comparison_scores_a_method_of_ones_own_as_it_does_ours_and_never_reuses_its_runs():
    def compared(mine):
        methods = {"PDFM": PDFM, "mine": mine, "<b>aware": lambda: PDFM(group_aware=True)}
        return compare(datamodule(draws=1), methods, **QUICK).set_index("method")

    first, second = compared(lambda: PDFM()), compared(lambda: PDFM(meta_lr=0.5))
    assert (
        first["accuracy"]["mine"]
        == first["accuracy"]["PDFM"]
        == second["accuracy"]["PDFM"]
        != second["accuracy"]["mine"]
    )
    assert first.index[first["needs_group"]].tolist() == ["<b>aware", "trees_fairlearn", "trees_site_thresholds"]
    assert not first["failed"].any()
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "A method of your own." in page and "<b>aware" not in page


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"mine": PDFM()}, "a function that builds a new model"),
        ({"mine": lambda: nn.Linear(1, 1)}, "a function that builds a new model"),
        ({"mine": lambda network=build_mlp(5, ()): PDFM(network)}, "one network each time"),  # noqa: B008
        ({"constant": PDFM}, "the name of a rival"),
        ([PDFM], "give your own as"),
    ],
)
def test_a_comparison_refuses_what_it_cannot_build_anew(methods, message):
    with pytest.raises(ValueError, match=message):
        compare(datamodule(), methods, **QUICK)
