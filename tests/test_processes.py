"""Two real processes against one."""

import os
import subprocess
import sys

import lightning
import pytest
import torch
from pytorch_lightning import seed_everything
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_fairmeta import PDFM
from tests.helpers import assert_same_state, datamodule, free_port, sites, trainer, two_processes
from tests.test_networks import Mixed

UNEVEN = sites((90, 40, 9, 120, 60, 70, 33, 50))


def fitted(run, tasks_per_batch, ckpt_path=None, **options):
    seed_everything(0)
    model = PDFM(**{"inner_steps": 3, "meta_dual_lr": 1.0} | options)
    run.fit(model, datamodule(UNEVEN, tasks_per_batch=tasks_per_batch), ckpt_path=ckpt_path)
    return model


@pytest.mark.parametrize("backend", ["general", "fused"])
def test_two_processes_give_the_weights_multipliers_and_figures_of_one(backend):
    one, two = trainer(max_steps=8), two_processes(max_steps=8)
    assert_same_state(fitted(two, 4, backend=backend), fitted(one, 8, backend=backend), 1e-5)
    torch.testing.assert_close(two.callback_metrics, one.callback_metrics, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_spawned_run_hands_a_whole_model_back():
    spawned = fitted(trainer(lightning.Trainer, devices=2, strategy="ddp_spawn"), 4)
    alone = fitted(trainer(), 8)
    assert_same_state(spawned, alone, 1e-5)
    data = datamodule(UNEVEN)
    assert trainer().test(spawned, data)[0] == pytest.approx(trainer().test(alone, data)[0], abs=1e-5)


@pytest.mark.parametrize(
    "options", [{"test_tasks": 1, "draws": 1}, {"tasks_per_batch": 2, "draws": 3}], ids=["idle", "odd"]
)
def test_a_test_on_two_processes_counts_each_episode_once(options):
    model = fitted(trainer(), 8)
    (expected,) = trainer().test(model, datamodule(UNEVEN, **options))
    assert two_processes().test(model, datamodule(UNEVEN, **options))[0] == pytest.approx(expected, abs=1e-6)


def test_a_run_on_two_processes_resumes_on_two_or_on_one():
    keep = ModelCheckpoint(".", filename="{step}", every_n_train_steps=3, save_top_k=-1)
    unbroken = fitted(two_processes(max_steps=7, enable_checkpointing=True, callbacks=[keep]), 4)
    assert_same_state(fitted(two_processes(max_steps=7), 4, "step=3.ckpt"), unbroken)
    assert_same_state(fitted(trainer(max_steps=7), 8, "step=3.ckpt"), unbroken, 1e-5)


def test_an_unused_head_does_not_stop_ddp():
    network = Mixed()
    before = network.head[2].weight.clone()
    assert not fitted(two_processes(), 2, network=network).network.head[2].weight.equal(before)


@pytest.mark.slow
def test_two_nodes_from_the_command_line_give_the_model_of_one_process():
    UNEVEN.to_csv("sites.csv", index=False)
    command = (
        "fit --model PDFM --model.inner_steps 3 --model.meta_dual_lr 1 --data.table sites.csv --data.task site "
        "--data.target outcome --data.sensitive sex --data.shots 5 --data.tasks_per_batch 4 --data.val_tasks 1 "
        "--data.test_tasks 2 --trainer.max_steps 4 --trainer.accelerator cpu --trainer.strategy ddp "
        "--trainer.devices 1 --trainer.num_nodes 2 --trainer.logger false"
    )
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [
        subprocess.Popen(
            [sys.executable, "-m", "lightning_fairmeta", *command.split()],
            env=os.environ | meeting | {"NODE_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert_same_state(PDFM.load_from_checkpoint("checkpoints/epoch=0-step=4.ckpt"), fitted(trainer(), 8), 1e-5)
