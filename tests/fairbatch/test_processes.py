import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from lightning_fairmeta import FairBatch, FairBatchSampler
from lightning_fairmeta.processes import Processes
from tests.fairbatch.helpers import Logistic, biased, columns, held_out_gaps, loader, stream, trainer
from tests.helpers import LetsGlooFinish, free_port, two_processes

DATA = biased(1024)
OWN_COLUMNS = {"targets": lambda data: data.tensors[1], "groups": lambda data: data.tensors[2]}


class Note(pl.Callback):
    def on_train_end(self, trainer, module):
        notes = {"rows": module.seen, "shares": trainer.callbacks[0].shares, "weights": module.state_dict()}
        torch.save(notes, f"rank-{trainer.global_rank}.pt")
        trainer.save_checkpoint("last.ckpt")


def notes():
    return [torch.load(f"rank-{rank}.pt") for rank in (0, 1)]


def assert_divided(epochs):
    first, second = notes()
    assert np.shape(first["rows"]) == np.shape(second["rows"]) == (16 * epochs, 32)
    assert all(set(ours).isdisjoint(theirs) for ours, theirs in zip(first["rows"], second["rows"], strict=True))
    assert first["shares"] == second["shares"]
    assert first["shares"][1, 0] > (DATA.tensors[1] * (1 - DATA.tensors[2])).float().mean() + 0.02
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


@pytest.mark.slow
def test_a_ddp_script_with_a_seed_per_process_gets_different_rows_equal_shares_and_few_imports(monkeypatch):
    Path("script.py").write_text(
        "import os, sys, torch\n"
        "from lightning_fairmeta import FairBatch\n"
        "print(*sys.modules, file=open('imported.txt', 'a'), flush=True)\n"
        "from tests.fairbatch.test_processes import *\n"
        "torch.manual_seed(int(os.environ.get('LOCAL_RANK', 0)))\n"
        "trainer(FairBatch(**columns(DATA)), Note(), devices=2, strategy='ddp').fit(Logistic(), loader(DATA))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    subprocess.run([sys.executable, "script.py"], check=True, timeout=300)
    assert_divided(epochs=2)
    ours = [name for name in Path("imported.txt").read_text().split() if name.startswith("lightning_fairmeta.")]
    assert not {name.split(".")[1] for name in ours} & {"backends", "correction", "data", "methods", "serving"}
    assert "lightning_fairmeta.fairbatch.classifier" not in ours


@pytest.mark.slow
def test_ddp_spawn_does_so_too_and_the_logged_shares_reach_the_parent(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    run = trainer(FairBatch(**columns(DATA)), Note(), LetsGlooFinish(), devices=2, strategy="ddp_spawn")
    run.fit(Logistic(), loader(DATA))
    assert_divided(epochs=2)
    assert run.callback_metrics["fairbatch/share/1/0"] == pytest.approx(notes()[1]["shares"][1, 0])


def test_a_loader_with_the_sampler_is_divided_too():
    batches = DataLoader(DATA, batch_sampler=FairBatchSampler(**columns(DATA), batch_size=32))
    trainer(FairBatch(), Note(), make=two_processes, use_distributed_sampler=False).fit(Logistic(), batches)
    assert_divided(epochs=2)


def test_two_processes_draw_select_and_measure_as_one_does_with_twice_the_batch():
    data, options = biased(1021), {"rule": "published", "alpha": 0.05, "clean_share": 0.9, "warmup_epochs": 1}
    (alone := trainer(fair := FairBatch(**columns(data), **options), epochs=3)).fit(
        module := Logistic(), loader(data, batch_size=64)
    )
    run = trainer(FairBatch(**columns(data), **options), Note(), epochs=3, make=two_processes)
    run.fit(Logistic(), loader(data))
    first, second = notes()
    joined = np.concatenate([first["rows"], second["rows"]], axis=1)
    np.testing.assert_array_equal(np.sort(joined), np.sort(module.seen))
    assert first["shares"] == pytest.approx(fair.shares)
    torch.testing.assert_close(run.callback_metrics, alone.callback_metrics)


class Client(Logistic):
    """The first process holds a small shard with nearly all of group 0, and none of group 1."""

    data = biased(4096)

    def train_dataloader(self):
        first = (self.data.tensors[2] == 0) & (self.data.tensors[3] % 5 > 1)
        return loader(TensorDataset(*self.data[first if self.global_rank == 0 else ~first]), batch_size=64)


def federated(*callbacks, epochs=10, **options):
    fair = FairBatch(**OWN_COLUMNS, criterion="demographic_parity", federated=True, **options)
    return trainer(fair, Note(), *callbacks, epochs=epochs, make=two_processes)


class Settling(Client):
    """Its learning rate falls to 0, so that the last steps' noise does not decide a comparison."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=10)]


@pytest.mark.slow
def test_skewed_private_shards_reach_the_gap_of_the_pooled_run():
    fair, pooled, module = FairBatch(**columns(Client.data), criterion="demographic_parity"), Settling(), Settling()
    trainer(fair, epochs=10).fit(pooled, loader(Client.data, batch_size=128))
    federated().fit(module)
    first, second = notes()
    assert len(first["rows"]) == len(second["rows"]) == 320
    assert set(np.ravel(first["rows"])).isdisjoint(np.ravel(second["rows"]))
    assert first["shares"] == second["shares"]
    assert held_out_gaps(module)["demographic_parity"] < 0.05
    for figure in ("accuracy", "demographic_parity"):
        assert held_out_gaps(module)[figure] == pytest.approx(held_out_gaps(pooled)[figure], abs=0.02)


def test_the_federated_gradient_is_that_of_the_pooled_rows():
    """Each client's rows are all alike, so its batch has no noise, and one step of SGD shows the gradient."""
    features, targets = torch.tensor([[1.0, 0]] * 8 + [[0, 1.0]] * 24), torch.tensor([0] * 8 + [1] * 24)
    data = TensorDataset(features, targets, targets, torch.arange(32))

    class Alike(Logistic):
        def train_dataloader(self):
            return loader(TensorDataset(*data[targets == self.global_rank]), batch_size=4)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    fair, module, pooled = FairBatch(**OWN_COLUMNS, criterion="loss_parity", federated=True), Alike(), Logistic()
    trainer(fair, max_steps=1, make=two_processes).fit(module)
    binary_cross_entropy_with_logits(pooled(features), targets.float()).backward()
    torch.testing.assert_close(module.network.weight, -pooled.network.weight.grad)


def test_clients_that_spell_a_group_differently_share_its_cells():
    def spelled(data):
        names = [["F", "M"], ["f", "m "]][torch.distributed.get_rank()]
        return [names[group] for group in data.tensors[2]]

    class Halves(Logistic):
        def train_dataloader(self):
            return loader(TensorDataset(*DATA[self.global_rank :: 2]))

    trainer(FairBatch(1, spelled, federated=True), Note(), max_steps=1, make=two_processes).fit(Halves())
    pooled = FairBatchSampler(DATA.tensors[1], np.array(["F", "M"])[DATA.tensors[2]], 64)
    first, second = notes()
    assert first["shares"] == second["shares"] == pytest.approx(pooled.shares)


@pytest.mark.slow
def test_federated_clients_resume_exactly_and_send_only_names_and_cell_sums(monkeypatch):
    def noting(method):
        def send(self, item):
            with Path("sent.txt").open("a") as file:
                print(item.size if isinstance(item, np.ndarray) else len(repr(item)), file=file)
            return method(self, item)

        return send

    for name in ("add", "gather"):
        monkeypatch.setattr(Processes, name, noting(getattr(Processes, name)))
    federated(epochs=2).fit(Client())
    whole = notes()
    assert max(map(int, Path("sent.txt").read_text().split())) <= 24
    federated(epochs=1).fit(Client())
    federated(epochs=2).fit(Client(), ckpt_path="last.ckpt")
    for resumed, own in zip(notes(), whole, strict=True):
        assert resumed["rows"] == own["rows"][32:]
        assert resumed["shares"] == own["shares"]


def test_private_shards_without_the_argument_and_a_wrapped_sampler_are_refused():
    with pytest.raises(Exception, match="different targets.*federated=True"):
        trainer(FairBatch(**OWN_COLUMNS), make=two_processes).fit(Client())
    batches = DataLoader(DATA, 8, sampler=SubsetRandomSampler(range(99)))
    with pytest.raises(Exception, match="discard your SubsetRandomSampler"):
        trainer(FairBatch(**columns(DATA), lever="sampling"), make=two_processes).fit(Logistic(), batches)


def test_two_processes_keep_a_samplers_weights_and_count_each_validation_row_once():
    held_out, weights = biased(101, seed=3), torch.where(DATA.tensors[1] == 1, 4.0, 1.0)
    fair, module = FairBatch(1, 2, val_groups=2), Logistic()
    module.validation_step = lambda batch, batch_idx: None
    run = trainer(fair, make=two_processes)
    run.fit(module, DataLoader(DATA, 16, sampler=WeightedRandomSampler(weights, 512)), loader(held_out, batch_size=8))
    logged = {key.removeprefix("fairbatch/"): float(value) for key, value in run.callback_metrics.items()}
    assert logged["share/1/0"] + logged["share/1/1"] == pytest.approx(weights[weights > 1].sum() / weights.sum())
    features, targets, groups, _ = held_out.tensors
    decided = (module(features) > 0).float()
    assert logged["val/accuracy"] == pytest.approx(float((decided == targets).float().mean()))
    assert logged["val/parity_gap"] == pytest.approx(
        abs(float(decided[groups == 0].mean() - decided[groups == 1].mean()))
    )


@pytest.mark.parametrize("batches", [stream(DATA, 16), loader(DATA, batch_size=16)], ids=["a stream", "a table"])
def test_two_processes_weight_their_own_rows_by_equal_shares(batches):
    module = Logistic()
    fair = FairBatch("label", "sex") if batches.batch_size is None else FairBatch(**columns(DATA), lever="weights")
    trainer(fair, Note(), epochs=4, make=two_processes).fit(module, batches)
    first, second = notes()
    assert sorted(np.ravel(first["rows"][:32] + second["rows"][:32])) == list(range(1024))
    assert first["shares"] == second["shares"]
    assert held_out_gaps(module)["equal_opportunity"] < 0.08
