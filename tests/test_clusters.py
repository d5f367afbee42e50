"""Schedulers, several processes and configuration tools."""

import os
import signal
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from pytorch_lightning.plugins.environments import SLURMEnvironment
from torch import nn
from torch.utils.data import DataLoader

from lightning_fairmeta import PDFM, DecisionPDFM, FairBatch
from tests.fairbatch import helpers as plain
from tests.helpers import assert_same_state, datamodule, random_episodes, sites, trainer, two_processes


@pytest.mark.filterwarnings("error::lightning_fairmeta.errors.FairMetaWarning")
def test_a_signal_to_requeue_inside_a_step_saves_and_requeues_after_it(monkeypatch, tmp_path):
    script = tmp_path / "scontrol"
    script.write_text('#!/bin/sh\necho "$@" >> requeued.txt\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    run = trainer(plugins=[SLURMEnvironment()], limit_val_batches=0)
    sent = []

    class Signalling(nn.Linear):
        def forward(self, features):
            if run.global_step == 1 and not sent:
                sent.append(signal.raise_signal(signal.SIGUSR1))
            return super().forward(features)

    before = signal.getsignal(signal.SIGUSR1)
    run.fit(PDFM(Signalling(5, 1)), datamodule())
    assert Path("requeued.txt").read_text() == "requeue 17\n"
    assert torch.load("hpc_ckpt_1.ckpt", weights_only=True)["global_step"] == 2
    assert signal.getsignal(signal.SIGUSR1) == before


class Decaying(PDFM):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.network[0].weight.square().sum())
        return super().training_step(batch, batch_idx)


def test_a_backward_pass_that_leaves_weights_out_trains_on_two_processes_as_on_one():
    models = []
    for make, tasks in ((trainer, 8), (two_processes, 4)):
        torch.manual_seed(0)
        make().fit(model := Decaying(), datamodule(tasks_per_batch=tasks))
        models.append(model)
    assert_same_state(*models, 1e-5)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_three_episodes_of_ones_own_count_as_three_on_two_processes(batch_size):
    episodes = [random_episodes(tasks=1) for _ in range(3)]
    if batch_size:
        episodes = [type(one)(*(type(rows)(*(part[0] for part in rows)) for rows in one)) for one in episodes]
    trainer(max_steps=1).fit(model := PDFM(num_groups=2), [random_episodes()])
    figures = [
        make().test(model, DataLoader(episodes, batch_size), verbose=False)[0] for make in (trainer, two_processes)
    ]
    assert figures[1] == pytest.approx(figures[0], nan_ok=True)
    assert figures[1]["counts/test/tasks"] == 3


def test_hydras_lists_work_as_pythons_do():
    config = OmegaConf.create(
        """
        model: {hidden: [6, 5], proxies: [proxy, colour]}
        data:
          task: [site]
          sensitive: [sex]
          positive: ["yes"]
          drop: [note]
          val_tasks: [site-1]
          kinds: {skill: number}
        groups: [sex, race]
        """
    )
    data = datamodule(sites().assign(note="none"), **config.data)
    (run := trainer(max_steps=1)).fit(model := DecisionPDFM(**config.model), data)
    run.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt", weights_only=True)["hyper_parameters"]["hidden"] == [6, 5]
    assert_same_state(DecisionPDFM.load_from_checkpoint("last.ckpt").network, model.network)

    rows = [plain.named(row) | {"race": int(row[3]) % 2} for row in plain.biased()]
    fair = FairBatch("label", config.groups, forward=lambda module, batch: module(batch["features"]))
    plain.trainer(fair, max_steps=1).fit(plain.Logistic(), plain.loader(rows))
    assert {group for _, group in fair.shares} == {(0, 0), (0, 1), (1, 0), (1, 1)}
