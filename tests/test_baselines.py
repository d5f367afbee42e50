"""What sets each baseline apart. `test_contract.py` takes them all through a model's life."""

import copy
import inspect
from functools import partial

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_fairmeta import FMAML, LAFTR, MAML, PDFM, FairMAML, MaskedMAML, Pretrain, Rows
from lightning_fairmeta.functional.networks import build_mlp
from tests.helpers import assert_same_state, datamodule, random_episodes, sites, trainer, unpadded
from tests.reference import pdfm as reference
from tests.test_algorithms import close, flat

FIXED = {"inner_dual_lr": 0, "meta_dual_lr": 0}


def fitted(method, table=None, steps=4, **options):
    torch.manual_seed(0)
    model = method(**options)
    trainer(max_steps=steps).fit(model, datamodule(table, steps_per_epoch=steps))
    return model


@pytest.mark.parametrize(
    ("method", "own", "as_pdfm"),
    [
        (FairMAML, {"initial_multiplier": 3}, FIXED | {"initial_multiplier": 3, "tolerance": 5}),
        (MaskedMAML, {}, FIXED | {"initial_multiplier": 0, "score": "probability"}),
        (MAML, {}, FIXED | {"initial_multiplier": 0, "group_aware": True}),
        (FMAML, {"initial_multiplier": 0}, FIXED | {"initial_multiplier": 0}),
        (Pretrain, {}, FIXED | {"inner_steps": 0}),
    ],
)
def test_a_preset_is_pdfm_with_some_of_it_held_fixed(method, own, as_pdfm):
    shared = {"hidden": [5], "primal_steps": 2, "inner_lr": 0.1, "meta_lr": 0.01, "max_grad_norm": 0.1}
    assert_same_state(fitted(method, **shared, **own), fitted(PDFM, **shared, **as_pdfm))


@pytest.mark.parametrize(
    ("method", "held_fixed", "changed"),
    [
        (FairMAML, set(), {}),
        (Pretrain, {"first_order"}, {}),
        (MaskedMAML, {"initial_multiplier", "score", "constraint"}, {}),
        (MAML, {"initial_multiplier", "score", "constraint"}, {"group_aware": True}),
        (
            FMAML,
            {"score", "constraint", "target_type", "num_classes"},
            {"initial_multiplier": 0.1, "criterion": "demographic_parity", "group": None},
        ),
    ],
)
def test_a_preset_takes_and_saves_the_arguments_of_pdfm_that_can_affect_it(method, held_fixed, changed):
    def defaults(function):
        return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}

    absent = held_fixed | set(FIXED) | {"tolerance", "loss", "outer_term", "optimizer", "scheduler"}
    expected = {name: value for name, value in defaults(PDFM).items() if name not in absent} | changed
    assert defaults(method) == expected
    assert set(method().hparams) == set(expected) - {"network", "encoder", "constraint"}


def test_pretrain_fine_tunes_at_a_new_task():
    model, rows = fitted(Pretrain), sites()[:90]
    plain = PDFM(**FIXED)
    plain.load_state_dict(model.state_dict())
    assert model.adapt(rows[:20]).predict_proba(rows).equals(plain.adapt(rows[:20]).predict_proba(rows))
    assert not model.adapt(rows[:20]).predict_proba(rows).equals(model.adapt(rows[20:40]).predict_proba(rows))


@pytest.mark.parametrize("backend", ["general", pytest.param("fused", marks=pytest.mark.slow)])
@pytest.mark.parametrize("criterion", ["demographic_parity", "equal_opportunity"])
def test_fmaml_matches_the_reference(criterion, backend):
    network, batches = build_mlp(3, (5,)).double(), [random_episodes(kept=0.8, dtype=torch.float64) for _ in range(4)]
    settings = reference.Settings(c=0, alpha=0, beta=0, probability=True)
    penalty = partial(reference.shortfall, 1, criterion == "equal_opportunity")
    mu = torch.full((1,), 2, dtype=torch.float64)
    theta, _ = reference.algorithm_2(network.parameters(), mu, map(unpadded, batches), settings, penalty)
    model = FMAML(network, num_groups=2, criterion=criterion, initial_multiplier=2, group=1, backend=backend)
    trainer(precision="64-true").fit(model, iter(batches))
    close(flat(network.parameters()), flat(theta))


@pytest.mark.parametrize("groups", ["fm", "mf"])
def test_fmaml_lifts_the_group_with_fewer_positive_labels_whatever_its_code(groups):
    table = sites(groups=groups)
    new = table.assign(site="new")
    scores = [
        fitted(FMAML, table, 60, initial_multiplier=weight, meta_lr=0.01).adapt(new[:20]).predict_proba(new)
        for weight in (0, 1)
    ]
    lift = (scores[1] - scores[0]).groupby(table.sex).mean()
    assert lift[groups[0]] > max(0.1, lift[groups[1]] + 0.05)


def test_laftrs_adversary_averages_its_absolute_error_within_each_group_first():
    model, rows = fitted(LAFTR, hidden=(4,)), random_episodes(tasks=1, rows=4).support
    model.adversary = torch.nn.Identity()
    guesses = torch.tensor([[[0.1], [0.2], [0.6], [0.5]]])
    error = model.adversary_error(guesses.logit(), rows._replace(groups=torch.tensor([[0, 0, 0, 1]])))
    assert error.item() == pytest.approx((0.3 + 0.5) / 2)


def test_laftrs_encoder_climbs_the_error_that_its_adversary_descends():
    batch, model = (
        random_episodes(),
        LAFTR(num_groups=2, hidden=(6, 4), adversary_weight=3, reconstruction_weight=0.5, meta_lr=0),
    )
    slopes = {}
    watch = LambdaCallback(
        on_before_optimizer_step=lambda *_: slopes.update({p: p.grad.clone() for p in model.parameters()})
    )
    trainer(max_steps=1, callbacks=[watch]).fit(model, iter([batch]))

    rows = Rows(*(torch.cat(parts, dim=1) for parts in zip(*batch, strict=True)))
    codes = model.network[:-1](rows.features)
    rebuilt = model.decoder(torch.cat([codes, rows.groups.unsqueeze(-1)], dim=-1))
    error = model.adversary_error(codes, rows)
    loss = binary_cross_entropy_with_logits(model.network[-1](codes)[..., 0], rows.targets)
    loss = loss + 0.5 * (rebuilt - rows.features).square().mean() - 3 * error
    for part, objective in ((model.network, loss), (model.decoder, loss), (model.adversary, error)):
        expected = torch.autograd.grad(objective, list(part.parameters()), retain_graph=True)
        torch.testing.assert_close([slopes[parameter] for parameter in part.parameters()], list(expected))


def test_laftr_freezes_its_encoder_and_fits_a_classifier_on_the_codes():
    model, table = fitted(LAFTR), sites()[:90]
    site = model.adapt(table[:20])
    assert_same_state(site.export()[:-1], model.network[:-1])
    codes = copy.deepcopy(model.network[:-1])(site.encode(table)).detach().double()
    expected = LogisticRegression().fit(codes[:20], table.outcome[:20]).predict_proba(codes)[:, 1]
    np.testing.assert_allclose(site.predict_proba(table), expected, atol=1e-3)
