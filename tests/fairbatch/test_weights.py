"""The lever that leaves the loader alone."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from lightning_fairmeta import FairBatch
from lightning_fairmeta.errors import InputError
from tests.fairbatch.helpers import (
    NEW_ROWS,
    Logistic,
    Stream,
    Table,
    biased,
    held_out_gaps,
    loader,
    named,
    stream,
    trainer,
)

DATA = biased(2048)
X, Y, GROUPS, NUMBERS = DATA.tensors


class Residual(nn.Module):
    """Gradients reach its first layer on a way that bypasses the last."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(2, 1), nn.Linear(1, 1)

    def forward(self, features):
        hidden = self.first(features)
        return hidden + self.last(hidden.tanh())


@pytest.mark.parametrize("network", [lambda: nn.Linear(2, 1), Residual], ids=["linear", "residual"])
def test_the_gradient_is_that_of_the_weighted_loss(network):
    fair, compared = FairBatch("label", "sex", "demographic_parity"), []

    class Comparing(Logistic):
        def on_after_backward(self):
            if self.current_epoch == 1 and self.trainer.fit_loop.batch_idx == 3:
                rows = self.seen[-1]
                natural = {cell: ((cell[0] == Y) & (cell[1] == GROUPS)).float().mean() for cell in fair.shares}
                cells = zip(Y[rows].tolist(), GROUPS[rows].tolist(), strict=True)
                weights = torch.tensor([fair.shares[cell] / natural[cell] for cell in cells])
                twin = network()
                twin.load_state_dict(self.network.state_dict())
                bce(twin(X[rows]).squeeze(1), Y[rows].float(), weights).backward()
                torch.testing.assert_close(*([own.grad for own in net.parameters()] for net in (self.network, twin)))
                compared.append(weights)

    module = Comparing()
    module.network = network()
    trainer(fair, max_steps=20).fit(module, stream(DATA, 128))
    assert compared[0].max() > 2 * compared[0].min()
    assert not any(vars(layer)["_forward_hooks"] for layer in module.modules())


class Buckets:
    """Batches of rows with like skill, as of texts with like length."""

    batches = X[:, 0].argsort().reshape(4, -1).T.reshape(-1, 64)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches[torch.randperm(len(self), generator=torch.Generator().manual_seed(0))].tolist())


class Resumable:
    """Restores its own position, as a stateful loader does."""

    def __init__(self):
        self.batches, self.position = Stream(DATA, 64).batches, 0

    def __iter__(self):
        for batch in self.batches[self.position :]:
            self.position = (self.position + 1) % len(self.batches)
            yield batch

    def __len__(self):
        return len(self.batches)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


LOADERS = {
    "a stream": (("label", "sex"), lambda: stream(DATA, 64)),
    "buckets, by values": ((Y, GROUPS), lambda: DataLoader(DATA, batch_sampler=Buckets())),
    "buckets, by places": ((1, 2), lambda: DataLoader(DATA, batch_sampler=Buckets(), num_workers=1)),
    "a part of the rows": ((Y, GROUPS), lambda: DataLoader(DATA, 64, sampler=SubsetRandomSampler(range(1500)))),
    "no DataLoader": (("label", "sex"), Resumable),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_keeps_its_rows_and_the_gap_closes(kind):
    columns, batches = LOADERS[kind]
    module, run = Logistic(), trainer(FairBatch(*columns, "demographic_parity"), epochs=5)
    run.fit(module, batches())
    own = [list(batch.values())[3] if isinstance(batch, dict) else batch[3] for batch in batches()]
    assert sorted(np.concatenate(module.seen[: len(own)])) == sorted(torch.cat(own).tolist())
    assert kind == "a part of the rows" or module.seen == 5 * [rows.tolist() for rows in own]
    gaps = held_out_gaps(module)
    assert gaps["demographic_parity"] < 0.08 and gaps["accuracy"] > 0.72
    assert run.callback_metrics["fairbatch/parity_gap"] == pytest.approx(gaps["demographic_parity"], abs=0.08)


class Noting(Logistic):
    def training_step(self, batch, batch_idx):
        self.shares = [*getattr(self, "shares", []), self.trainer.callbacks[0].shares]
        return super().training_step(batch, batch_idx)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.parametrize("step", [32, 45])
def test_a_stateful_loader_resumes_with_its_shares(step):
    def run(steps, *callbacks, **fitting):
        fair, module = FairBatch("label", "sex", "demographic_parity"), Noting()
        own = trainer(fair, *callbacks, epochs=-1, max_steps=steps, enable_checkpointing=bool(callbacks))
        own.fit(module, Resumable(), **fitting)
        return module

    whole = run(80, ModelCheckpoint(".", "{step}", every_n_train_steps=step, save_top_k=-1))
    resumed = run(80, ckpt_path=f"step={step}.ckpt", weights_only=True)
    assert resumed.seen == whole.seen[step:]
    assert resumed.shares[0] == whole.shares[step - 1] != whole.shares[8]
    assert resumed.shares[-1] == pytest.approx(whole.shares[-1], abs=0.02)


class Two(Logistic):
    def __init__(self, order=("a", "b"), joined=False):
        super().__init__()
        self.order, self.joined = order, joined

    def training_step(self, batch, batch_idx):
        parts = [batch[name] for name in self.order]
        if self.joined:
            parts = [{key: torch.cat([part[key] for part in parts]) for key in parts[0]}]
        return sum(bce(self(part["features"]), part["label"].float()) for part in parts)


HALVES = {"a": stream(Table(*DATA[:1024])), "b": stream(Table(*DATA[1024:]))}


@pytest.mark.parametrize("joined", [False, True])
def test_several_loaders_are_weighted_together(joined):
    module = Two(joined=joined)
    trainer(FairBatch("label", "sex", "demographic_parity"), epochs=4).fit(module, HALVES)
    assert held_out_gaps(module)["demographic_parity"] < 0.08


class SemiSupervised(Logistic):
    def __init__(self, first_with_gradient):
        super().__init__()
        self.first_with_gradient = first_with_gradient

    def training_step(self, batch, batch_idx):
        with torch.set_grad_enabled(self.first_with_gradient):
            unlabelled = self(batch["b"])
        return super().training_step(batch["a"], batch_idx) + 0.001 * unlabelled.square().mean()


SOME_LABELLED = {"a": stream(DATA), "b": DataLoader(X.flip(0), 32)}


def test_a_loader_without_groups_may_be_scored_first_if_nothing_is_learned_from_that():
    module = SemiSupervised(first_with_gradient=False)
    trainer(FairBatch("label", "sex", "demographic_parity")).fit(module, SOME_LABELLED)
    assert held_out_gaps(module)["demographic_parity"] < 0.1


class Halved(Logistic):
    def training_step(self, batch, batch_idx):
        return bce(self(batch["features"][:16]), batch["label"][:16].float())


class Bypassing(Logistic):
    def training_step(self, batch, batch_idx):
        return bce(batch["features"] @ self.network.weight[0], batch["label"].float())


class Shuffling(Logistic):
    def training_step(self, batch, batch_idx):
        order = batch["features"][:, 0].argsort()
        return bce(self(batch["features"][order]), batch["label"][order].float())


@pytest.mark.parametrize(
    ("module", "batches", "columns", "message"),
    [
        (Two(order=("b", "a")), HALVES, ("label", "sex"), "in another order than the Trainer has"),
        (SemiSupervised(True), SOME_LABELLED, ("label", "sex"), "in another order than the Trainer has"),
        (SemiSupervised(False), dict(reversed(SOME_LABELLED.items())), ("label", "sex"), "those with groups first"),
        (Halved(), stream(DATA), ("label", "sex"), "passed 16 of the batch's 32 rows"),
        (Bypassing(), stream(DATA), ("label", "sex"), "passed 0 of the batch's 32 rows"),
        (Shuffling(), stream(DATA), ("label", "sex"), "rows in another order"),
        (Logistic(), stream(DATA), (Y, GROUPS), "reads groups from each batch.*'features', 'label'"),
        (Logistic(), stream(DATA), ("label", "race"), "reads groups from each batch"),
        (Logistic(), stream(DATA), ("row", "sex"), "but training has 0, 1"),
        (Logistic(), stream(DATA), ("label", "row"), "different numbers"),
        (Logistic(), stream(Table(*DATA[GROUPS == 1])), ("label", "sex"), "at least two groups"),
    ],
)
def test_weights_that_would_be_wrong_stop_the_run(module, batches, columns, message):
    with pytest.raises(InputError, match=message):
        trainer(FairBatch(*columns)).fit(module, batches)
    assert not any(vars(layer)["_forward_hooks"] for layer in module.modules())


def test_a_group_that_comes_late_in_a_stream_is_steered_too():
    batches = Stream(DATA, 64).batches
    late = [batch | {"sex": torch.where(batch["row"] > 1024, 2, batch["sex"])} for batch in batches]
    trainer(fair := FairBatch("label", "sex")).fit(Logistic(), DataLoader(late, batch_size=None))
    assert set(fair.shares) == {(label, group) for label in (0, 1) for group in (0, 1, 2)}
    assert sum(fair.shares.values()) == pytest.approx(1)


def two_labels(data):
    """The second label favours the other group."""
    features, first, groups, _ = data.tensors
    second = features[:, 0] - features[:, 1] + torch.randn(len(first)) > 0
    return TensorDataset(features, torch.stack([first, second], 1).float(), groups)


class TwoLabels(Logistic):
    def __init__(self):
        super().__init__()
        self.network = nn.Linear(2, 2)

    def training_step(self, batch, batch_idx):
        return bce(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        pass


def test_two_independent_labels_each_get_their_gap_closed_and_logged():
    module, new = TwoLabels(), two_labels(Table(*NEW_ROWS[:4000]))
    run = trainer(FairBatch(1, 2, "demographic_parity", val_groups=2), epochs=8, check_val_every_n_epoch=8)
    run.fit(module, loader(two_labels(DATA), batch_size=64), DataLoader(new, 1000))
    features, _, groups = new.tensors
    decided = (module(features) > 0).float()
    gaps = (decided[groups == 0].mean(0) - decided[groups == 1].mean(0)).abs().tolist()
    assert max(gaps) < 0.1
    logged = [run.callback_metrics[f"fairbatch/val/{key}parity_gap"] for key in ("0/", "1/", "")]
    assert logged == pytest.approx([*gaps, max(gaps)], abs=1e-6)


def test_one_of_two_independent_labels_is_refused():
    data = two_labels(DATA)
    with pytest.raises(InputError, match="2 independent labels a row"):
        trainer(FairBatch(data.tensors[1][:, 0], GROUPS)).fit(TwoLabels(), loader(data))


class TwoClasses(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Linear(2, 2)

    def forward(self, features):
        return self.network(features)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch["features"]), batch["label"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


@pytest.mark.parametrize("lever", ["sampling", "weights"])
def test_labels_of_minus_100_are_left_out(lever):
    labels = torch.where(NUMBERS % 4 == 0, -100, Y)
    rows = [named(row) for row in zip(X, labels, GROUPS, NUMBERS, strict=True)]
    fair, module = FairBatch("label", "sex", "demographic_parity", lever=lever), TwoClasses()
    trainer(fair, epochs=5).fit(module, loader(rows, batch_size=64))
    assert {label for label, _ in fair.shares} == {0, 1}
    assert fair.shares[1, 0] + fair.shares[1, 1] == pytest.approx(np.mean(Y[labels >= 0].numpy()))
    assert held_out_gaps(lambda features: module(features).diff().squeeze(1))["demographic_parity"] < 0.1
