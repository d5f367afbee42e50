"""These need a CUDA device, and skip without one."""

import copy
from pathlib import Path

import pytest
import torch
from pytorch_lightning import seed_everything
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

from lightning_fairmeta import PDFM, DecisionPDFM, Discrimination, EpisodicDataModule, FairBatch
from lightning_fairmeta.functional.networks import build_mlp
from tests.fairbatch import helpers as plain
from tests.helpers import LetsGlooFinish, assert_same_state, datamodule, random_episodes, trainer, unpadded
from tests.reference import pdfm as reference
from tests.test_algorithms import close, flat
from tests.test_networks import Branching, Mixed, Recurrent

pytestmark = pytest.mark.gpu


def on_gpu(**options):
    return trainer(**{"accelerator": "cuda", "devices": 1} | options)


def two_processes(**options):
    """Over gloo, two processes can share one GPU."""
    devices = [torch.device("cuda", rank % torch.cuda.device_count()) for rank in range(2)]
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend="gloo", start_method="spawn")
    return on_gpu(strategy=strategy, devices="auto", callbacks=[LetsGlooFinish()], **options)


def over_nccl(**options):
    """One process is enough for NCCL to refuse a tensor of the CPU."""
    return on_gpu(strategy=DDPStrategy(process_group_backend="nccl", start_method="spawn"), **options)


@pytest.mark.filterwarnings("error:The step cannot be captured")
@pytest.mark.parametrize("backend", ["general", "fused", "cuda_graph"])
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


@pytest.mark.parametrize("backend", ["fused", "cuda_graph"])
def test_two_processes_give_the_weights_of_one(backend):
    one = PDFM(build_mlp(5, (6,)), backend=backend)
    two = copy.deepcopy(one)
    two_processes().fit(two, datamodule(tasks_per_batch=4))
    on_gpu().fit(one, datamodule(tasks_per_batch=8))
    assert_same_state(two, one, 1e-5)


def test_a_fit_over_nccl_gives_the_weights_of_the_cpu():
    model = DecisionPDFM(network=build_mlp(5, (6,)))
    expected = copy.deepcopy(model)
    over_nccl().fit(model, datamodule())
    trainer().fit(expected, datamodule())
    assert_same_state(model.network, expected.network, 1e-4)


class NotesDropout(nn.Linear):
    """Writes a mask that it draws in each step into a file of its process."""

    def forward(self, features):
        if self.training and torch.distributed.is_initialized():
            mask = nn.functional.dropout(torch.ones(64, device=features.device)).bool().int().tolist()
            with Path(f"masks-{torch.distributed.get_rank()}.txt").open("a") as file:
                print(mask, file=file)
        return super().forward(features)


def test_two_processes_draw_different_dropout_masks(tmp_path):
    seed_everything(0, verbose=False)
    two_processes(limit_val_batches=0).fit(PDFM(NotesDropout(5, 1), inner_steps=1, backend="general"), datamodule())
    first, second = (set((tmp_path / f"masks-{rank}.txt").read_text().splitlines()) for rank in range(2))
    assert len(first) >= 4
    assert first.isdisjoint(second)


@pytest.mark.parametrize("backend", ["general", "cuda_graph"])
def test_a_resumed_run_repeats_the_dropout_masks(backend):
    unbroken = PDFM(nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.5), nn.Linear(8, 1)), inner_steps=2, backend=backend)
    first, resumed, run = copy.deepcopy(unbroken), copy.deepcopy(unbroken), on_gpu(max_steps=3)
    run.fit(first, datamodule())
    run.save_checkpoint("first.ckpt")
    on_gpu(max_steps=7).fit(resumed, datamodule(), ckpt_path="first.ckpt")
    on_gpu(max_steps=7).fit(unbroken, datamodule())
    assert_same_state(resumed, unbroken, 1e-6)


def convolutional():
    return nn.Sequential(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1))


def attentive():
    network = Mixed()
    for layer in network.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    network.attention.self_attn.dropout = 0.0
    return network


@pytest.mark.filterwarnings("error:The step cannot be captured")
@pytest.mark.parametrize("backend", ["general", "cuda_graph"])
@pytest.mark.parametrize("build", [convolutional, attentive, Recurrent])
def test_a_users_network_gets_the_weights_and_figures_of_the_cpu(build, backend):
    network = build()
    model, expected = PDFM(network, inner_steps=2, backend=backend), PDFM(copy.deepcopy(network), inner_steps=2)
    on_gpu(precision="64-true").fit(model, datamodule())
    trainer(precision="64-true").fit(expected, datamodule())
    assert_same_state(model, expected, 1e-6)
    (figures,) = on_gpu(precision="64-true").test(model, datamodule(draws=1), verbose=False)
    (wanted,) = trainer(precision="64-true").test(expected, datamodule(draws=1), verbose=False)
    assert figures == pytest.approx(wanted, abs=1e-4, nan_ok=True)


@pytest.mark.filterwarnings("error:The step cannot be captured")
@pytest.mark.parametrize("backend", ["auto", "general", "cuda_graph"])
def test_mixed_precision_learns_what_full_precision_does(backend):
    model = PDFM(build_mlp(5, (6,)), inner_steps=2, meta_lr=0.03, backend=backend)
    expected = copy.deepcopy(model)
    on_gpu(max_steps=40, precision="bf16-mixed").fit(model, datamodule())
    on_gpu(max_steps=40).fit(expected, datamodule())
    found, wanted = (on_gpu().test(own, datamodule(), verbose=False)[0]["test/loss"] for own in (model, expected))
    assert found == pytest.approx(wanted, abs=0.02)


def test_a_transformer_as_encoder_gives_the_model_of_the_cpu():
    transformers = pytest.importorskip("transformers")
    from tests.test_encoders import ITEMS, NEW, OPTIONS

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    encoder, scores = transformers.BertModel(transformers.BertConfig(vocab_size=30, **sizes)), []
    for run in (on_gpu(), trainer()):
        seed_everything(0, verbose=False)
        data = EpisodicDataModule.from_dataset(ITEMS, "site", "label", "sex", **OPTIONS)
        run.fit(model := DecisionPDFM(encoder=encoder), data)
        scores.append(model.adapt(NEW[:20], NEW[20:]).predict_proba(NEW))
    torch.testing.assert_close(*(torch.tensor(own.to_numpy()) for own in scores), rtol=0, atol=0.01)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("lever", ["sampling", "weights"])
def test_fairbatch_closes_the_gap_in_any_precision(lever, precision):
    data, module = plain.biased(2048), plain.Logistic()
    if lever == "sampling":
        fair, loader = FairBatch(**plain.columns(data), criterion="demographic_parity"), plain.loader(data)
    else:
        fair, loader = FairBatch("label", "sex", "demographic_parity"), plain.stream(data)
    plain.trainer(fair, epochs=6, make=on_gpu, precision=precision).fit(module, loader)
    plain.trainer(epochs=6).fit(unfair := plain.Logistic(), loader if lever == "weights" else plain.loader(data))
    assert plain.held_out_gaps(module)["demographic_parity"] < plain.held_out_gaps(unfair)["demographic_parity"] / 3


class Measured(plain.Logistic):
    def __init__(self):
        super().__init__()
        self.gap = Discrimination()

    def validation_step(self, batch, batch_idx):
        self.gap.update(self(batch[0]).sigmoid(), groups=batch[2])
        self.log("gap", self.gap)


def test_fairbatch_and_a_metric_run_over_nccl():
    data, module = plain.biased(2048), Measured()
    fair = FairBatch(**plain.columns(data), criterion="demographic_parity", val_groups=2)
    run = plain.trainer(fair, epochs=6, make=over_nccl)
    run.fit(module, plain.loader(data), plain.loader(data))
    gap = plain.held_out_gaps(module, data)["demographic_parity"]
    assert gap < 0.1
    assert float(run.callback_metrics["gap"]) == pytest.approx(gap, abs=1e-3)
    assert float(run.callback_metrics["fairbatch/val/parity_gap"]) == pytest.approx(gap, abs=1e-3)


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}], ids=str)
def test_fairbatch_steers_hugging_faces_trainer(precision):
    transformers = pytest.importorskip("transformers")
    from tests.fairbatch.other_trainers import Scorer

    names = ("features", "label", "sex", "row")
    columns = (part.tolist() for part in plain.biased(2048).tensors)
    rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    model = Scorer(2, 1)
    model.seen = []
    arguments = transformers.TrainingArguments(
        "run", per_device_train_batch_size=32, num_train_epochs=4, learning_rate=0.06, save_strategy="no", **precision
    )
    fair = FairBatch("label", "sex", "demographic_parity")
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[fair.for_transformers()]).train()
    assert model.weight.is_cuda
    assert plain.held_out_gaps(lambda rows: model(rows.cuda())["logits"].cpu())["demographic_parity"] < 0.1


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
