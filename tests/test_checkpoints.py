import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_fairmeta import LAFTR, MAML, PDFM, DecisionPDFM
from lightning_fairmeta.serving.migrations import migrate_checkpoint, migrate_config
from tests.helpers import assert_same_state, datamodule, sites, trainer
from tests.release import runs
from tests.release.record import STORED


def saved(model, data=None, **options):
    run = trainer(**options)
    run.fit(model, data or datamodule())
    run.save_checkpoint("model.ckpt")
    return "model.ckpt"


def seeded(dropout=False, **options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 6), nn.Dropout(0.3), nn.Linear(6, 1)) if dropout else None
    return PDFM(network, hidden=[6], inner_steps=2, **options)


@pytest.mark.parametrize(
    ("stop", "options"),
    [(3, {"backend": "fused"}), (4, {"backend": "fused"}), (6, {"backend": "general"}), (3, {"dropout": True})],
    ids=str,
)
def test_a_resumed_run_ends_like_an_unbroken_one(stop, options):
    unbroken = seeded(**options)
    trainer(max_steps=9).fit(unbroken, datamodule())
    path = saved(seeded(**options), max_steps=stop)
    resumed = seeded(**options)
    torch.manual_seed(99)
    trainer(max_steps=9).fit(resumed, datamodule(), ckpt_path=path)
    assert_same_state(resumed, unbroken)


def test_checkpoints_written_during_a_run_resume_exactly():
    unbroken = seeded()
    keep = [ModelCheckpoint("steps", every_n_train_steps=3, save_top_k=-1), ModelCheckpoint("epochs", save_top_k=-1)]
    trainer(max_steps=10, enable_checkpointing=True, callbacks=keep).fit(unbroken, datamodule())
    for path in ("steps/epoch=1-step=6.ckpt", "epochs/epoch=1-step=8.ckpt"):
        resumed = seeded()
        trainer(max_steps=10).fit(resumed, datamodule(), ckpt_path=path)
        assert_same_state(resumed, unbroken)


def test_a_run_with_a_parameter_of_the_subclass_resumes_exactly():
    def scaled():
        model = PDFM(seeded(dropout=True).network, inner_steps=1)
        model.scale = nn.Parameter(torch.ones(()))
        model.network[0].register_forward_hook(lambda _, __, output: output * model.scale)
        return model

    unbroken = scaled()
    trainer(max_steps=4).fit(unbroken, datamodule())
    path = saved(scaled(), max_steps=2)
    resumed = scaled()
    trainer(max_steps=4).fit(resumed, datamodule(), ckpt_path=path)
    assert_same_state(resumed, unbroken)


def test_a_checkpoint_alone_gives_the_models_results():
    model = PDFM(hidden=np.array([7, 3]), inner_lr=np.float32(0.25), inner_steps=np.int64(2), group_aware=True)
    path, expected = saved(model, max_steps=2), trainer().test(model, datamodule())
    assert torch.load(path, weights_only=True)["fairmeta"]["format_version"] == 3
    assert trainer().test(PDFM.load_from_checkpoint(path), datamodule()) == expected
    with pytest.raises(ValueError, match="learned from"):
        trainer().test(PDFM.load_from_checkpoint(path), datamodule(test_tasks=7, val_tasks=0))


@pytest.mark.parametrize("method", [PDFM, DecisionPDFM, LAFTR])
def test_a_new_model_takes_a_checkpoint_to_a_table_without_training_tasks(method):
    method = partial(method, hidden=[6])
    model, table = method(), sites((90, 90), seed=1).replace({"site-0": "north", "site-1": "south"})
    path, expected = saved(model), trainer().test(model, datamodule(table, val_tasks=0))
    assert trainer().test(method(), datamodule(table, val_tasks=0), ckpt_path=path) == expected
    with pytest.raises(ValueError, match="none is left to train on"):
        trainer().test(method(), datamodule(table, val_tasks=0))


def test_a_checkpoint_holds_no_row_and_no_task_name():
    table = sites().assign(person=[f"person-{number}" for number in range(720)])
    with pytest.warns(UserWarning, match="'person'"):
        checkpoint = torch.load(saved(PDFM(), datamodule(table)), weights_only=True)
    numbers = []
    text = json.dumps(checkpoint, default=lambda tensor: numbers.append(tensor.numel()))
    assert "site-" not in text
    assert "person-" not in text
    assert not any(str(value)[:10] in text for value in table["skill"])
    weights = sum(tensor.numel() for tensor in checkpoint["state_dict"].values())
    assert sum(numbers) < 3 * weights + 10, "only the weights and Adam's two moments"


def test_a_users_network_and_constraint_must_be_handed_back():
    def constraint(logits, rows):
        return logits[:, :3], rows.mask[:, :3]

    model = PDFM(nn.Linear(5, 1), constraint=constraint)
    path = saved(model)
    with pytest.raises(ValueError, match="Hand it back with network="):
        PDFM.load_from_checkpoint(path)
    with pytest.raises(ValueError, match="Hand it back with constraint="):
        PDFM.load_from_checkpoint(path, network=nn.Linear(5, 1))
    assert_same_state(PDFM.load_from_checkpoint(path, network=nn.Linear(5, 1), constraint=constraint), model)


@pytest.mark.parametrize("release", ["0.1.0", "0.3.0"])
def test_migrating_a_checkpoint_drops_the_arguments_that_a_preset_lost_and_leaves_the_original(release):
    stored = torch.load(STORED / release / "MAML.ckpt")
    migrated = migrate_checkpoint(stored)
    assert MAML(**migrated["hyper_parameters"]).hparams["hidden"] == [4]
    assert migrated["fairmeta"]["format_version"] == 3
    assert "tolerance" in stored["hyper_parameters"]
    assert stored["fairmeta"]["format_version"] < 3


def test_a_stored_maml_with_a_constraint_of_the_users_needs_it_no_longer():
    stored = torch.load(STORED / "0.3.0" / "MAML.ckpt")
    stored["fairmeta"]["structure"]["constraint"] = "your own"
    stored["state_dict"]["multipliers"] = torch.zeros(3)
    torch.save(stored, "constrained.ckpt")
    expected = runs.adapt(MAML.load_from_checkpoint(STORED / "0.3.0" / "MAML.ckpt"))
    assert runs.scores(runs.adapt(MAML.load_from_checkpoint("constrained.ckpt"))) == runs.scores(expected)


@pytest.mark.parametrize(
    ("class_path", "kept"),
    [
        ("lightning_fairmeta.MAML", {"inner_lr"}),
        ("Pretrain", {"inner_lr", "score"}),
        ("lightning_fairmeta.PDFM", {"inner_lr", "score", "tolerance"}),
        ("project.MAML", {"inner_lr", "score", "tolerance"}),
    ],
)
def test_migrating_a_config_drops_only_the_arguments_that_its_preset_lost(class_path, kept):
    arguments = {"inner_lr": 0.1, "score": "logit", "tolerance": 0.05}
    migrated = migrate_config({"model": {"class_path": class_path, "init_args": arguments}, "seed_everything": 0})
    assert set(migrated["model"]["init_args"]) == kept
    assert migrated["seed_everything"] == 0
    assert len(arguments) == 3


def test_a_newer_format_is_refused():
    checkpoint = torch.load(saved(PDFM()))
    checkpoint["fairmeta"]["format_version"] += 1
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(ValueError, match="Upgrade lightning-fairmeta"):
        PDFM.load_from_checkpoint("newer.ckpt")


@pytest.mark.parametrize("log_every_n_steps", [1, 1000], ids=["when logging", "before saving"])
def test_a_loss_that_is_not_finite_stops_the_run_and_the_last_good_checkpoint_stays(log_every_n_steps):
    def poison(run, model, batch, _):
        if run.global_step == 4:
            batch.query.features[0, 0] = torch.nan

    callbacks = [LambdaCallback(on_train_batch_start=poison), ModelCheckpoint("kept", every_n_train_steps=3)]
    run = trainer(max_steps=20, enable_checkpointing=True, callbacks=callbacks, log_every_n_steps=log_every_n_steps)
    with pytest.raises(RuntimeError, match=f"not finite by step {5 if log_every_n_steps == 1 else 6}"):
        run.fit(PDFM(), datamodule(steps_per_epoch=50))
    (path,) = Path("kept").iterdir()
    assert path.name == "epoch=0-step=3.ckpt"
    assert all(weight.isfinite().all() for weight in PDFM.load_from_checkpoint(path).parameters())
