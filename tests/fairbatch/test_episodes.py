import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from lightning_fairmeta import PDFM, FairBatch
from lightning_fairmeta.errors import InputError
from tests.helpers import assert_same_state, datamodule, sites, trainer, two_processes

pytestmark = pytest.mark.filterwarnings("ignore:The model gave every row")


class Watch(pl.Callback):
    def __init__(self):
        self.counts, self.features, self.held_out = [], [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        cells = [(2 * rows.targets.long() + rows.groups)[rows.mask] for rows in batch]
        self.counts.append(torch.cat(cells).bincount(minlength=4))
        self.features.append(batch.query.features)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        self.held_out.append([list(rows) for rows in batch])

    on_test_batch_start = on_validation_batch_start

    def on_train_end(self, trainer, module):
        shares = [callback.shares for callback in trainer.callbacks if isinstance(callback, FairBatch)]
        notes = {"counts": self.counts, "features": self.features, "held_out": self.held_out, "shares": shares}
        torch.save(notes, f"{len(shares)}-{trainer.global_rank}.pt")


UNCONSTRAINED = {"initial_multiplier": 0, "inner_dual_lr": 0, "meta_dual_lr": 0}


def fit(*callbacks, steps=48, make=trainer, settings=None, **fitting):
    torch.manual_seed(0)
    model = PDFM(hidden=[8], inner_steps=1, meta_lr=0.03, **settings or {})
    data = datamodule(sites((400,) * 8), steps_per_epoch=4)
    (run := make(callbacks=list(callbacks), max_steps=steps, check_val_every_n_epoch=4)).fit(model, data, **fitting)
    return model, data, run


def women_among_positives(counts):
    late = torch.stack(counts[-16:]).sum(0)
    return (late[2] / late[2:].sum()).item()


@pytest.mark.slow
def test_the_mix_of_training_episodes_moves_equally_on_two_processes_and_validation_stays():
    fit(Watch(), steps=40, make=two_processes)
    fit(Watch(), FairBatch(criterion="demographic_parity"), steps=40, make=two_processes)
    plain, steered = ([torch.load(f"{fair}-{rank}.pt") for rank in (0, 1)] for fair in (0, 1))
    assert steered[0]["shares"] == steered[1]["shares"] != []
    assert not torch.equal(steered[0]["features"][-1], steered[1]["features"][-1])
    mixes = [women_among_positives(own["counts"]) for own in steered]
    assert mixes[0] == pytest.approx(mixes[1], abs=0.06)
    for before, after, mix in zip(plain, steered, mixes, strict=True):
        assert mix > women_among_positives(before["counts"]) + 0.1
        positives = [torch.stack(own["counts"])[:, 2:].sum(1) for own in (before, after)]
        assert torch.equal(*positives)
        assert len(before["held_out"]) >= 2
        torch.testing.assert_close(after["held_out"], before["held_out"], rtol=0, atol=0)


@pytest.mark.slow
def test_without_a_constraint_the_parity_gap_on_test_tasks_falls_and_their_episodes_stay():
    results, watches = [], [Watch(), Watch()]
    for watch, fair in zip(watches, ([], [FairBatch(criterion="demographic_parity")]), strict=True):
        model, data, run = fit(watch, *fair, steps=160, settings=UNCONSTRAINED)
        results.append(run.test(model, data, verbose=False)[0]["test/parity_gap"])
    assert results[1] < 0.6 * results[0]
    torch.testing.assert_close(watches[0].held_out, watches[1].held_out, rtol=0, atol=0)


def test_where_the_models_own_constraint_widens_the_gap_the_rule_turns():
    model, data, run = fit(FairBatch(criterion="demographic_parity"), steps=200)
    # Pushing on in the first direction ends at a gap above .3.
    assert run.test(model, data, verbose=False)[0]["test/parity_gap"] < 0.12


@pytest.mark.parametrize("options", [{}, {"rule": "published", "alpha": 0.1, "check": False}], ids=str)
def test_a_run_on_episodes_resumes_exactly(options):
    whole, _, _ = fit(fair := FairBatch(**options), steps=20)
    fit(FairBatch(**options), steps=10)[2].save_checkpoint("half.ckpt")
    resumed, _, _ = fit(again := FairBatch(**options), steps=20, ckpt_path="half.ckpt", weights_only=True)
    assert again.shares == fair.shares
    assert_same_state(resumed, whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": np.zeros(3), "groups": np.zeros(3)}, "Leave targets= and groups= out"),
        ({"rule": "published"}, "own constraint.*Leave rule out"),
        ({"clean_share": 0.9}, "clean_share= is for a DataLoader"),
        ({"federated": True}, "federated= is for a DataLoader"),
    ],
)
def test_arguments_for_a_dataloader_are_refused_with_episodes(options, message):
    with pytest.raises(InputError, match=message):
        fit(FairBatch(**options))
