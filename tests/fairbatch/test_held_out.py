"""A network that learns its rows is steered and judged by others."""

import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_fairmeta import FairBatch, FairBatchSampler
from lightning_fairmeta.errors import InputError
from tests.fairbatch.helpers import Table, Validated, biased, loader, named, stream, trainer

DATA = biased(1024)


class Memoriser(Validated):
    """It has a weight for each row. On the rows that it has not learned, it favours group 1."""

    def __init__(self):
        super().__init__()
        self.network = nn.Embedding(2048, 1, _weight=torch.zeros(2048, 1))

    def forward(self, features):
        return self.network(features[:, 2].long()).squeeze(1) + features[:, 0] + features[:, 1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 2000)

    @property
    def learned(self):
        return self.network.weight[:, 0] != 0


def numbered(data, first=0):
    features, *others = data.tensors
    return Table(torch.cat([features, first + others[2][:, None]], 1), *others)


def opportunity_gap(module, data, inside):
    features, targets, groups, _ = data.tensors
    decided = (module(features) > 0).float()
    recalls = [decided[inside & (targets == 1) & (groups == group)].mean() for group in (0, 1)]
    return abs(recalls[1] - recalls[0]).item()


TRAINING, VALIDATION = numbered(DATA), numbered(biased(1024, seed=1), first=1024)
LOADERS = {
    "sampling": lambda: ({"targets": 1, "groups": 2}, loader(TRAINING)),
    "weights": lambda: ({"targets": 1, "groups": 2, "lever": "weights"}, loader(TRAINING)),
    "a stream": lambda: ({"targets": "label", "groups": "sex"}, stream(TRAINING)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_held_back_rows_are_never_learned_and_give_the_logged_gap(kind):
    options, batches = LOADERS[kind]()
    module, run = Memoriser(), trainer(FairBatch(**options), epochs=6)
    run.fit(module, batches)
    learned = module.learned[:1024]
    held_out = opportunity_gap(module, TRAINING, ~learned)
    assert 0.15 < 1 - learned.float().mean() < 0.25
    assert opportunity_gap(module, TRAINING, learned) < 0.05 and held_out > 0.4
    assert run.callback_metrics["fairbatch/memorising"] > 0.9
    assert run.callback_metrics["fairbatch/opportunity_gap"] == pytest.approx(held_out, abs=0.1)


@pytest.mark.parametrize("kind", LOADERS)
def test_the_validation_rows_that_steer_are_not_in_the_logged_gap(kind):
    options, batches = LOADERS[kind]()
    is_stream = kind == "a stream"
    module, run = Memoriser(), trainer(FairBatch(**options, val_groups=options["groups"]), epochs=4)
    run.fit(module, batches, stream(VALIDATION, 256) if is_stream else DataLoader(VALIDATION, 256))
    assert module.learned[:1024].float().mean() > 0.9
    logged = dict(run.callback_metrics)
    everywhere = opportunity_gap(module, VALIDATION, torch.tensor(True))
    assert logged["fairbatch/opportunity_gap"] == pytest.approx(everywhere, abs=0.15)
    assert logged["fairbatch/val/opportunity_gap"] == pytest.approx(everywhere, abs=0.15)
    assert logged["fairbatch/val/opportunity_gap"] != pytest.approx(everywhere, abs=1e-4)
    # Half of the rows have an error that is the root of 2 times as large.
    (whole,) = trainer(FairBatch(1, 2, val_groups=2)).validate(module, DataLoader(VALIDATION, 256), verbose=False)
    assert logged["fairbatch/val/gap_error"] / whole["fairbatch/val/gap_error"] == pytest.approx(2**0.5, abs=0.15)


def test_no_row_both_steers_and_is_judged():
    steering, judged = set(), set()

    def forward(module, batch):
        (judged if module.trainer.validating else steering).update(batch[0][:, 2].tolist())
        # The rows that steered are all wrong at the end, which no validation figure may show.
        is_spoiled = torch.tensor([module.trainer.validating and row in steering for row in batch[0][:, 2].tolist()])
        return (2.0 * batch[1] - 1) * torch.where(is_spoiled, -3, 3)

    run = trainer(FairBatch(1, 2, val_groups=2, forward=forward, check=False), epochs=3)
    run.fit(Memoriser(), loader(TRAINING), DataLoader(VALIDATION, 256))
    assert 100 < len(steering & judged) <= 512
    assert run.callback_metrics["fairbatch/val/accuracy"] == 1


class Reshuffled(Memoriser):
    def train_dataloader(self):
        return loader(Table(*TRAINING[torch.randperm(1024)]))


@pytest.mark.parametrize("lever", ["sampling", "weights"])
def test_rows_that_are_shuffled_anew_for_each_epoch_stay_held_back(lever):
    def sexes(data):
        return ["fm"[group] for group in data.tensors[2]]

    module = Reshuffled()
    trainer(FairBatch(1, sexes, lever=lever), epochs=6, reload_dataloaders_every_n_epochs=1).fit(module)
    assert 0.15 < 1 - module.learned[:1024].float().mean() < 0.25


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resumed_run_holds_the_same_rows_back(kind):
    for epochs, checkpoint in ((2, None), (5, "last.ckpt")):
        options, batches = LOADERS[kind]()
        module, run = Memoriser(), trainer(FairBatch(**options), epochs=epochs)
        run.fit(module, batches, ckpt_path=checkpoint)
        run.save_checkpoint("last.ckpt")
    assert 0.15 < 1 - module.learned[:1024].float().mean() < 0.25


def test_a_resumed_run_whose_rows_have_moved_is_refused():
    (run := trainer(FairBatch(1, 2), epochs=1)).fit(Memoriser(), loader(TRAINING))
    run.save_checkpoint("last.ckpt")
    with pytest.raises(InputError, match="another order than earlier in this run"):
        trainer(FairBatch(1, 2)).fit(Reshuffled(), ckpt_path="last.ckpt")


OVERSAMPLED = Table(*TRAINING[torch.arange(1024).repeat_interleave(1 + 2 * DATA.tensors[1])])


@pytest.mark.parametrize("lever", ["sampling", "weights"])
def test_the_copies_of_a_row_are_held_back_with_it(lever):
    module, run = Memoriser(), trainer(FairBatch(1, 2, lever=lever), epochs=3)
    run.fit(module, loader(OVERSAMPLED, batch_size=64))
    assert 0.15 < 1 - module.learned[:1024][DATA.tensors[1] == 1].float().mean() < 0.25
    assert run.callback_metrics["fairbatch/opportunity_gap"] > 0.35


def test_the_sampler_holds_copies_back_too():
    sampler = FairBatchSampler(*OVERSAMPLED.tensors[1:3], 64)
    batches, module, seen = DataLoader(OVERSAMPLED, batch_sampler=sampler), Memoriser(), set()
    for epoch in range(6):
        for batch in batches:
            seen.update(batch[3][batch[1] == 1].tolist() if epoch else ())
            sampler.step(module, batches)
    assert 0.75 < len(seen) / DATA.tensors[1].sum() < 0.85


def test_an_endless_stream_of_the_same_rows_keeps_its_held_back_ones():
    module, run = Memoriser(), trainer(FairBatch("label", "sex"), max_steps=100)
    run.fit(module, itertools.cycle(list(stream(TRAINING, 256))))
    assert 0.15 < 1 - module.learned[:1024].float().mean() < 0.25
    assert run.callback_metrics["fairbatch/opportunity_gap"] > 0.35
    assert run.callback_metrics["fairbatch/gap_error"] > 0.05


class Augmented(IterableDataset):
    def __iter__(self):
        for features, *others in DataLoader(TRAINING, 32):
            yield named([features + 0.1 * torch.rand_like(features), *others])


def test_a_stream_whose_rows_cannot_be_recognised_needs_validation_rows():
    with pytest.raises(InputError, match="as under augmentation.*Give val_groups="):
        trainer(FairBatch("label", "sex")).fit(Memoriser(), DataLoader(Augmented(), batch_size=None))
    run = trainer(FairBatch("label", "sex", val_groups="sex"), epochs=3)
    run.fit(module := Memoriser(), DataLoader(Augmented(), batch_size=None), stream(VALIDATION, 256))
    expected = opportunity_gap(module, VALIDATION, torch.tensor(True))
    assert run.callback_metrics["fairbatch/opportunity_gap"] == pytest.approx(expected, abs=0.15)


@pytest.mark.slow
def test_a_conv_net_on_coloured_digits_closes_its_held_out_gap(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path])
    from fairbatch_digits import conv_net

    plain, steered = conv_net(100, None), conv_net(100, {})
    assert steered["opportunity"] < plain["opportunity"] / 2
    assert steered["logged_off"] < 2 * steered["logged_error"]
