"""PDFM under a real Trainer."""

import copy
import gc
import subprocess
import sys

import lightning
import pandas as pd
import pytest
import pytorch_lightning
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from sklearn.metrics import accuracy_score

from lightning_fairmeta import PDFM, Episodes, EpisodicDataModule
from lightning_fairmeta.functional.networks import build_mlp
from tests.helpers import assert_same_state, datamodule, random_episodes, sites, trainer, unpadded
from tests.reference import pdfm as reference

OFF = {"initial_multiplier": 0, "inner_dual_lr": 0, "meta_dual_lr": 0}


@pytest.mark.parametrize("namespace", [pytorch_lightning, lightning])
def test_both_trainers_fit_validate_test_and_predict(namespace):
    model, data, run = PDFM(), datamodule(), trainer(namespace.Trainer, num_sanity_val_steps=2)
    run.fit(model, data)
    shared = {"loss", "accuracy", "balanced_accuracy", "dbc", "parity_gap"}
    assert {f"train/{key}" for key in shared | {"multiplier", "violation"}} <= set(run.callback_metrics)
    for prefix, (results,) in {"val": run.validate(model, data), "test": run.test(model, data)}.items():
        assert all(0 <= results[f"{prefix}/{key}"] <= 1 for key in shared | {"true_gap", "cons"})
    assert list(run.predict(model, data)[0]) == ["index", "task", "prediction", "score"]


@pytest.mark.slow
def test_it_trains_without_the_lightning_package_and_metrics_import_no_trainer():
    script = """
import sys
sys.modules["lightning"] = None
from lightning_fairmeta import Discrimination
import lightning_fairmeta.correction.prior
assert not {"pytorch_lightning", "lightning_fairmeta.data"} & set(sys.modules)
from pytorch_lightning import Trainer
from lightning_fairmeta import PDFM, EpisodicDataModule
trainer = Trainer(max_steps=2, barebones=True, accelerator="cpu")
trainer.fit(PDFM(backend="general"), EpisodicDataModule("adult-occupation"))
print(trainer.global_step)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2"


@pytest.mark.parametrize(
    ("limits", "steps"), [({}, 4000), ({"max_epochs": 1000}, -1), ({"max_time": {"hours": 1}}, -1)]
)
def test_without_a_limit_training_stops_at_4000_steps(limits, steps):
    stop = LambdaCallback(on_train_start=lambda run, _: setattr(run, "should_stop", True))
    run = trainer(max_steps=-1, callbacks=[stop], **limits)
    run.fit(PDFM(inner_steps=1), datamodule())
    assert run.max_steps == steps


def test_evaluation_is_adapting_directly_and_leaves_the_model_alone():
    table = sites().set_axis([f"row-{number}" for number in range(720)])
    model, data, run = PDFM(inner_lr=0.2), datamodule(table, draws=1), trainer()
    run.fit(model, data)
    before = copy.deepcopy(model)
    (results,), predicted = run.test(model, data), pd.concat(run.predict(model, data))
    run.validate(model, data)
    assert_same_state(model, before)

    theta, expected, unadapted = list(before.double().network.parameters()), [], []
    for batch in data.predict_dataloader():
        for (x, y, s), query in unpadded(batch):
            adapted, _ = reference.algorithm_1(
                theta, before.multipliers, (x.double(), y, s), reference.Settings(gamma=0.2)
            )
            expected += reference.distance(adapted, query[0].double()).sigmoid().tolist()
            unadapted += reference.distance(theta, query[0].double()).sigmoid().tolist()
    assert predicted["score"].tolist() == pytest.approx(expected, abs=1e-5)
    assert predicted["score"].tolist() != pytest.approx(unadapted, abs=1e-2)
    rows = table.loc[predicted["index"]]
    assert predicted["index"].is_unique
    assert rows["site"].tolist() == predicted["task"].tolist()
    assert results["test/accuracy"] == pytest.approx(accuracy_score(rows["outcome"] == "yes", predicted["score"] > 0.5))


def test_tasks_weigh_equally_whatever_their_size():
    table = sites((300, 40, 90, 90))
    table.loc[table.site == "site-1", "outcome"] = "yes"
    model, data, run = PDFM(), datamodule(table, test_tasks=["site-0", "site-1"], draws=1), trainer()
    run.fit(model, data)
    predicted = pd.concat(run.predict(model, data), ignore_index=True)
    right = (predicted["score"] > 0.5) == (table["outcome"][predicted["index"]] == "yes").to_numpy()
    assert run.test(model, data)[0]["test/accuracy"] == pytest.approx(right.groupby(predicted["task"]).mean().mean())


def test_the_model_keeps_its_encoder_on_another_table():
    table, names = sites(), ["site-6", "site-7"]
    model, data = PDFM(), datamodule(table, test_tasks=names)
    trainer().fit(model, data)
    other = table.iloc[:, ::-1].copy()
    other.loc[~other.site.isin(names), ["skill", "colour"]] = [50.0, "red"]
    assert trainer().test(model, datamodule(other, test_tasks=names)) == trainer().test(model, data)
    only_new = datamodule(table[table.site.isin(names)], test_tasks=2, val_tasks=0)
    assert len(pd.concat(trainer().predict(model, only_new))) == 160


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_tasks": ["site-0"]}, "learned from the test tasks 'site-0'"),
        (
            {"table": sites().assign(twin=sites().sex), "sensitive": "twin"},
            "fair by 'sex', but this data protects 'twin'",
        ),
        ({"positive": "no"}, "favourable label is 'yes', but this data's is 'no'"),
        ({"table": sites(groups=("f", "x"))}, "groups 'x', but the model was fitted on 'f', 'm'"),
    ],
)
def test_a_test_that_would_mislead_is_refused(options, message):
    model, split = PDFM(inner_steps=1), {"test_tasks": ["site-7"], "val_tasks": ["site-6"]}
    trainer().fit(model, datamodule(**split))
    with pytest.raises(ValueError, match=message):
        trainer().test(model, datamodule(**split | options))


def test_a_support_of_one_group_leaves_the_constraint_inactive():
    batch = Episodes(*(rows._replace(groups=torch.ones_like(rows.groups)) for rows in random_episodes(rows=10)))
    constrained = PDFM(build_mlp(3, (5,)), num_groups=2)
    free = PDFM(copy.deepcopy(constrained.network), num_groups=2, **OFF)
    for model in (constrained, free):
        trainer().fit(model, iter([batch] * 4))
    assert_same_state(constrained.network, free.network)
    assert constrained.multipliers.tolist() == [1]


def test_constant_columns_and_a_covariance_of_zero_give_finite_weights():
    model = PDFM(meta_dual_lr=10)
    trainer().fit(model, datamodule(sites().assign(skill=0.0, proxy=3.0, colour="red"), val_tasks=0))
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert model.multipliers.tolist() == [0]


def test_three_groups_get_three_multipliers_and_a_group_aware_network_three_inputs():
    model, data = PDFM(group_aware=True), datamodule(sites(groups="abc"))
    trainer().fit(model, data)
    assert model.multipliers.shape == (3,)
    assert model.network[0].in_features == data.num_features + 3
    assert 0 <= trainer().test(model, data)[0]["test/parity_gap"] <= 1


def test_a_users_constraint_is_met():
    def mean_score_at_most_a_fifth(logits, rows):
        mean = (logits.sigmoid() * rows.mask).sum(1, keepdim=True) / rows.mask.sum(1, keepdim=True)
        return torch.cat([mean - 0.2, -1 - mean], dim=1), torch.ones(len(logits), 2, dtype=torch.bool)

    model = PDFM(constraint=mean_score_at_most_a_fifth, inner_steps=1, meta_lr=0.02, meta_dual_lr=1, hidden=(8,))
    data = datamodule(steps_per_epoch=80)
    trainer(max_steps=80).fit(model, data)
    assert pd.concat(trainer().predict(model, data))["score"].mean() == pytest.approx(0.2, abs=0.06)
    assert model.multipliers[0] > model.multipliers[1] == 0


def test_the_default_network_is_sized_from_a_loader_without_losing_its_first_batch():
    batches = [random_episodes(rows=rows, shape=(7,)) for rows in (4, 9, 5)]
    model, run = PDFM(num_groups=2), trainer(max_steps=-1, max_epochs=1)
    run.fit(model, iter(batches))
    assert (model.network[0].in_features, run.global_step) == (7, 3)
    assert 0 <= run.test(model, torch.utils.data.DataLoader(batches, batch_size=None))[0]["test/accuracy"] <= 1


def test_adapting_on_no_rows_asks_for_their_shape_where_the_model_never_learned_it():
    batch, model = random_episodes(shape=(7,)), PDFM(torch.nn.Linear(7, 1), num_groups=2)
    trainer(max_steps=1).fit(model, iter([batch]))
    with pytest.raises(ValueError, match="does not know the shape of a row"):
        model.adapt()
    rows = batch.support._make(part[0] for part in batch.support)
    site = model.adapt(rows._replace(mask=torch.zeros_like(rows.mask)))
    expected = model.network(rows.features).sigmoid().flatten().tolist()
    assert site.predict_proba(rows.features).tolist() == pytest.approx(expected, abs=1e-6)


def test_clipping_bounds_the_norm_of_the_gradient():
    norms = []
    watch = LambdaCallback(
        on_before_optimizer_step=lambda _, model, __: norms.append(
            torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
        )
    )
    trainer(callbacks=[watch]).fit(PDFM(max_grad_norm=0.01), datamodule())
    assert norms == pytest.approx([0.01] * 4, rel=1e-3)


def test_the_default_optimiser_is_adamw_whatever_the_layout_of_a_weight_in_memory():
    plain = build_mlp(5, (4,))
    transposed = copy.deepcopy(plain)
    transposed[0].weight.data = transposed[0].weight.data.T.contiguous().T
    trainer().fit(PDFM(transposed, backend="general"), datamodule())
    adam = PDFM(plain, backend="general", optimizer=lambda weights: torch.optim.Adam(weights, lr=0.001))
    trainer().fit(adam, datamodule())
    assert_same_state(transposed, plain, 1e-6)


def test_the_logger_gets_every_nth_step_and_the_last():
    run = trainer(logger=CSVLogger("."), max_steps=7, log_every_n_steps=3)
    model = PDFM(inner_steps=1)
    run.fit(model, datamodule(steps_per_epoch=50))
    logged = pd.read_csv(f"{run.log_dir}/metrics.csv").dropna(subset="train/loss")
    assert logged["step"].tolist()[:2] == [2, 5]
    assert run.callback_metrics["train/multiplier"] == model.multipliers


def test_mixed_precision_keeps_the_multipliers_in_full_precision():
    model = PDFM(backend="general", inner_steps=2)
    trainer(precision="bf16-mixed").fit(model, datamodule())
    assert model.multipliers.dtype == torch.float32
    assert 0.9 < model.multipliers < 1


@pytest.mark.slow
def test_no_tensor_piles_up_or_holds_a_graph():
    def alive():
        gc.collect()
        return [item for item in gc.get_objects() if type(item) is torch.Tensor]

    counts, graphs = {}, sum(tensor.grad_fn is not None for tensor in alive())

    def count(run, _):
        if run.global_step in (200, 2000):
            tensors = alive()
            counts[run.global_step] = len(tensors)
            assert sum(tensor.grad_fn is not None for tensor in tensors) <= graphs

    run = trainer(max_steps=2000, callbacks=[LambdaCallback(on_train_epoch_end=count)])
    run.fit(PDFM(inner_steps=1, hidden=()), datamodule(steps_per_epoch=200))
    assert counts[2000] <= counts[200]


@pytest.mark.parametrize(
    ("model", "options", "batch", "message"),
    [
        ({"num_groups": 2}, {"precision": "bf16-true"}, random_episodes(), "corrupt the multipliers"),
        ({}, {}, random_episodes(), "give the model num_groups="),
        ({"num_groups": 2}, {}, random_episodes(groups=3), "groups holds 2, but num_groups=2"),
        ({"num_groups": 2}, {}, (1, 2), "Yield Episodes"),
        ({"num_groups": 2}, {}, random_episodes(shape=(2, 2)), "default network takes flat rows"),
        ({"num_groups": 2, "network": torch.nn.Linear(3, 2)}, {}, random_episodes(), "one logit a row"),
        ({"num_groups": 2, "constraint": lambda logits, rows: logits.mean()}, {}, random_episodes(), "two tensors"),
        ({"inner_lr": -1}, {}, None, "inner_lr must be a finite number of at least 0"),
        ({"score": "odds"}, {}, None, "'logit', 'probability'"),
    ],
)
def test_a_mistake_is_named(model, options, batch, message):
    with pytest.raises(ValueError, match=message):
        trainer(**options).fit(PDFM(**model), iter([batch]))


@pytest.mark.slow
def test_on_unseen_occupations_the_constraint_halves_the_covariance_and_lowers_disc():
    results = []
    for options in ({}, OFF):
        torch.manual_seed(0)
        model, data, run = PDFM(**options), EpisodicDataModule("adult-occupation"), trainer(max_steps=1000)
        run.fit(model, data)
        results += run.test(model, data, verbose=False)
    fair, free = results
    assert fair["test/dbc"] < free["test/dbc"] / 2
    assert fair["test/parity_gap"] < free["test/parity_gap"]
    assert fair["test/balanced_accuracy"] > free["test/balanced_accuracy"] - 0.07


def test_a_loader_taken_out_of_its_datamodule_is_checked_too():
    model, split = PDFM(inner_steps=1), {"test_tasks": ["site-7"], "val_tasks": ["site-6"]}
    trainer().fit(model, datamodule(**split))
    with pytest.raises(ValueError, match="encodes rows unlike the model"):
        trainer().test(model, datamodule(sites().iloc[:, ::-1], **split).test_dataloader())
    model = PDFM(inner_steps=1, num_groups=2)
    trainer().fit(model, datamodule(**split).train_dataloader())
    with pytest.raises(ValueError, match="learned from the test tasks 'site-0'"):
        trainer().test(model, datamodule(test_tasks=["site-0"]).test_dataloader())


def test_a_constant_model_is_not_chosen_for_its_fairness():
    network = torch.nn.Linear(5, 1)
    network.bias.data.fill_(-50)
    run = trainer(callbacks=[pytorch_lightning.callbacks.EarlyStopping("val/parity_gap")])
    with pytest.raises(ValueError, match="'val/parity_gap' rewards.*Monitor 'val/guarded_gap'"):
        run.fit(PDFM(network), datamodule())


def test_a_fit_does_not_validate_on_its_training_tasks():
    data = datamodule(val_tasks=["site-0"])
    other = datamodule(val_tasks=["site-1"], test_tasks=["site-2"])
    with pytest.raises(ValueError, match="learned from the val tasks 'site-0'"):
        trainer().fit(PDFM(num_groups=2), other.train_dataloader(), data.val_dataloader())
    model = PDFM(inner_steps=1)
    trainer(max_steps=1).fit(model, other)
    with pytest.raises(ValueError, match="trained on the validation tasks 'site-0'"):
        trainer(max_steps=1).fit(model, data)
    run = trainer()
    run.fit(model, datamodule(val_tasks=["site-0"], check=False))
    assert run.callback_metrics["counts/val/tasks"] == 1
