import io

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_fairmeta import FairBatch, FairBatchSampler
from lightning_fairmeta.errors import InputError
from tests.fairbatch.helpers import Logistic, biased, columns, loader, trainer

DATA = biased()


def loop(module, optimizer, sampler, epochs, data=DATA, stop=None):
    batches = DataLoader(data, batch_sampler=sampler)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            module.training_step(batch, 0).backward()
            optimizer.step()
            sampler.step(module, batches)
            if len(module.seen) == stop:
                return


def test_a_plain_loop_trains_as_the_callback_does_and_resumes_inside_an_epoch():
    run = trainer(fair := FairBatch(**columns(DATA)), epochs=4)
    run.fit(expected := Logistic(), loader(DATA))
    module, sampler, file = Logistic(), FairBatchSampler(**columns(DATA), batch_size=32), io.BytesIO()
    loop(module, optimizer := module.configure_optimizers(), sampler, 4, stop=27)
    torch.save(sampler.state_dict(), file)
    sampler = FairBatchSampler(**columns(DATA), batch_size=32, seed=5)
    sampler.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    loop(module, optimizer, sampler, 3)
    assert module.seen == expected.seen
    assert sampler.shares == fair.shares
    assert sampler.figures["odds_gap"] == pytest.approx(run.callback_metrics["fairbatch/odds_gap"].item())


def test_a_sampler_that_is_never_stepped_is_refused_or_deals_new_epochs():
    sampler = FairBatchSampler(**columns(DATA), batch_size=100)
    list(sampler)
    with pytest.raises(InputError, match="without being steered"):
        list(sampler)
    sampler = FairBatchSampler(**columns(DATA), batch_size=100, check=False)
    first = list(sampler)
    second = list(sampler)
    assert [len(rows) for rows in first] == [100] * len(sampler) == [100] * 6
    assert first != second


def test_a_pass_without_steps_between_two_epochs_is_allowed():
    module = Logistic()
    sampler = FairBatchSampler(**columns(DATA), batch_size=128)
    for _ in range(2):
        loop(module, module.configure_optimizers(), sampler, 1)
        assert len(list(sampler)) == 4
    assert len(module.seen) == 8


def test_a_step_with_the_wrong_loader_or_without_a_batch_is_refused():
    sampler = FairBatchSampler(**columns(DATA), batch_size=32)
    with pytest.raises(InputError, match="batch_sampler=sampler"):
        sampler.step(Logistic(), loader(DATA))
    with pytest.raises(InputError, match="512 values, but the training data has 600 rows"):
        sampler.step(Logistic(), DataLoader(biased(600), batch_sampler=sampler))
    with pytest.raises(InputError, match="once after every batch"):
        sampler.step(Logistic(), DataLoader(DATA, batch_sampler=sampler))


@pytest.mark.slow
def test_the_published_rule_reaches_the_authors_opportunity_result_with_a_larger_step(data_folder):
    class Doubled(Logistic):
        def forward(self, features):
            return 2 * super().forward(features)

    table = pd.read_csv(data_folder / "fairbatch-synthetic.csv")
    train, test = (table[table["split"] == name] for name in ("train", "test"))
    features = [torch.tensor(rows[["x1", "x2", "z"]].to_numpy("float32")) for rows in (train, test)]
    targets, groups = torch.tensor((train["y"] == 1).to_numpy()), torch.tensor(train["z"].to_numpy())
    module = Doubled(0.005)
    module.network = torch.nn.Linear(3, 1)
    sampler = FairBatchSampler(targets, groups, 100, rule="published", alpha=0.03)
    data = TensorDataset(features[0], targets, groups, torch.arange(2000))
    loop(module, module.configure_optimizers(), sampler, 40, data)
    test = test.assign(decided=(module(features[1]) > 0).numpy())
    positives = test[test["y"] == 1]
    assert (test["decided"] == (test["y"] == 1)).mean() == pytest.approx(0.855, abs=0.015)
    assert (positives.groupby("z")["decided"].mean() - positives["decided"].mean()).abs().max() < 0.03
