"""Two real processes against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from pytorch_lightning import seed_everything
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint

from lightning_fairmeta import FMAML, PDFM
from lightning_fairmeta.processes import Processes
from tests.helpers import (
    LetsGlooFinish,
    assert_same_state,
    datamodule,
    free_port,
    random_episodes,
    sites,
    trainer,
    two_processes,
)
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
    spawned = fitted(trainer(lightning.Trainer, devices=2, strategy="ddp_spawn", callbacks=[LetsGlooFinish()]), 4)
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


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["Lightning", "torchrun", "without-a-backend"])
def test_a_step_makes_one_all_reduce_and_no_barrier_whether_it_is_logged_or_not(launcher):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    torchrun = [] if launcher == "Lightning" else ["-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting]
    root = Path(__file__).parents[1]
    command = [sys.executable, *torchrun, "-m", "tests.collectives", launcher]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(root)}, check=True, timeout=300)
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in "01")
    # The broadcast is Lightning's, by which the processes agree whether one of them was told to stop.
    assert first == second and [found["steps"] for found in first.values()] == [[["allreduce_", "broadcast_"]] * 4] * 3


@pytest.mark.parametrize(
    ("config", "device"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu"), ("cpu:gloo,cuda:gloo", "cpu")]
)
def test_a_sum_travels_on_a_device_that_the_group_serves(config, device, monkeypatch):
    sent, move = [], torch.Tensor.to
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: config)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda values: values.mul_(2))
    monkeypatch.setattr(torch.Tensor, "to", lambda values, target: sent.append(str(target)) or move(values, "cpu"))
    assert Processes(0, 2).mean(torch.ones(1)).item() == 1 and sent[0] == device


def test_fmaml_on_a_loader_of_ones_own_penalises_one_group_on_all_processes():
    class ByRank:
        """Group 0 is a little behind on the first process, and group 1 far behind on the second."""

        def __iter__(self):
            batch, rank = random_episodes(rows=50), torch.distributed.get_rank()
            batch.query.targets[:, : (20, 90)[rank]] *= batch.query.groups[:, : (20, 90)[rank]] != rank
            return iter([batch] * 2)

    def note(run, model):
        Path(f"rank-{run.global_rank}").write_text(str(model.adapter.backend.loop.constraint.group))

    run = two_processes(max_steps=2, callbacks=[LambdaCallback(on_train_end=note)])
    run.fit(FMAML(num_groups=2, backend="general"), ByRank())
    assert [Path(f"rank-{rank}").read_text() for rank in "01"] == ["1", "1"]
