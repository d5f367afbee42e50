"""These need a CUDA device, and skip without one."""

import copy

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from lightning_fairmeta import PDFM
from lightning_fairmeta.functional.networks import build_mlp
from tests.helpers import assert_same_state, datamodule, random_episodes, trainer, unpadded
from tests.reference import pdfm as reference
from tests.test_algorithms import close, flat
from tests.test_networks import Branching

pytestmark = pytest.mark.gpu


def on_gpu(**options):
    return trainer(**{"accelerator": "cuda", "devices": 1} | options)


@pytest.mark.filterwarnings("error:The step cannot be captured")
@pytest.mark.parametrize("backend", ["general", "cuda_graph"])
@pytest.mark.parametrize("groups", [2, 3, 5])
def test_a_gpu_matches_the_reference(backend, groups):
    network = build_mlp(3, (6, 5)).double()
    batches = [random_episodes(rows=rows, groups=groups, kept=0.7, dtype=torch.float64) for rows in (8, 8, 3, 8)]
    mu = torch.ones(1 if groups == 2 else groups, dtype=torch.float64)
    theta, mu = reference.algorithm_2(network.parameters(), mu, map(unpadded, batches), reference.Settings(groups))
    model = PDFM(network, num_groups=groups, backend=backend)
    on_gpu(precision="64-true").fit(model, iter(batches))
    close(flat(model.network.parameters()), flat(theta))
    close(model.multipliers, mu)


def test_a_step_between_two_logged_ones_does_not_wait_for_the_host():
    def watch(run, *_):
        torch.cuda.set_sync_debug_mode("error" if 5 <= run.global_step < 40 else "default")

    run = on_gpu(max_steps=45, callbacks=[LambdaCallback(on_train_batch_end=watch)])
    try:
        run.fit(PDFM(backend="cuda_graph"), datamodule(steps_per_epoch=100))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.train_dataloader.store.features.is_cuda


def test_a_captured_run_resumes_and_tests():
    unbroken = PDFM(build_mlp(5, (6,)), backend="cuda_graph")
    first, resumed, run = copy.deepcopy(unbroken), copy.deepcopy(unbroken), on_gpu(max_steps=3)
    run.fit(first, datamodule())
    run.save_checkpoint("first.ckpt")
    on_gpu(max_steps=7).fit(resumed, datamodule(), ckpt_path="first.ckpt")
    on_gpu(max_steps=7).fit(unbroken, datamodule())
    assert_same_state(resumed, unbroken, 1e-6)
    assert on_gpu().test(resumed, datamodule())[0] == pytest.approx(trainer().test(resumed, datamodule())[0], abs=0.01)


def test_two_processes_with_graphs_give_the_weights_of_one():
    from pytorch_lightning.strategies import DDPStrategy

    one = PDFM(build_mlp(5, (6,)), backend="cuda_graph")
    two = copy.deepcopy(one)
    # Over gloo, two processes can share one GPU.
    devices = [torch.device("cuda", rank % torch.cuda.device_count()) for rank in range(2)]
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend="gloo", start_method="spawn")
    on_gpu(strategy=strategy, devices="auto").fit(two, datamodule(tasks_per_batch=4))
    on_gpu().fit(one, datamodule(tasks_per_batch=8))
    assert_same_state(two, one, 1e-5)


def test_a_network_that_waits_for_the_host_trains_without_a_graph():
    model = PDFM(Branching(5, 1), backend="cuda_graph")
    general = PDFM(copy.deepcopy(model.network), backend="general")
    with pytest.warns(UserWarning, match="cannot be captured"):
        on_gpu().fit(model, datamodule())
    on_gpu().fit(general, datamodule())
    assert_same_state(model, general, 1e-6)


def test_a_users_constraint_on_a_resident_table_gives_the_model_of_the_cpu():
    def first_two_logits_are_below_minus_one(logits, rows):
        return (logits * rows.mask)[:, :2] + 1, rows.mask[:, :2]

    model = PDFM(build_mlp(5, (6,)), constraint=first_two_logits_are_below_minus_one)
    expected, run = copy.deepcopy(model), on_gpu(precision="64-true")
    run.fit(model, datamodule())
    trainer(precision="64-true").fit(expected, datamodule())
    assert run.train_dataloader.store.targets.device.type == run.strategy.root_device.type
    assert (model.multipliers > 1.1).all(), "the constraint must bind"
    assert_same_state(model, expected, 1e-9)
