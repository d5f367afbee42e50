"""Both of Lightning's packages treat our classes as their own."""

import inspect
from importlib import import_module

import lightning
import pytest
import pytorch_lightning
import torch

import lightning_fairmeta
from lightning_fairmeta import PDFM, FairBatch, _lightning
from lightning_fairmeta.functional.networks import build_mlp
from tests.fairbatch import helpers as plain
from tests.helpers import datamodule, sites, trainer

PACKAGES = pytest.mark.parametrize("package", [pytorch_lightning, lightning.pytorch], ids=lambda own: own.__name__)
METRICS = ["DecisionBoundaryCovariance", "Discrimination", "EqualOpportunityGap", "EqualizedOddsGap", "Consistency"]


@PACKAGES
@pytest.mark.parametrize("kind", ["LightningModule", "LightningDataModule", "Callback"])
def test_only_a_real_override_counts_as_one(package, kind):
    is_overridden = import_module(f"{package.__name__}.utilities.model_helpers").is_overridden
    theirs, ours = getattr(package, kind), getattr(_lightning, kind)
    names = [name for name, _ in inspect.getmembers(theirs, inspect.isfunction) if not name.startswith("_")]
    hooks = set(names) - {"log", "log_dict", "save_hyperparameters", "load_from_checkpoint", "to_torchscript"}
    assert len(hooks) > 10 and [name for name in hooks if is_overridden(name, ours())] == []
    assert is_overridden("setup", type("Own", (ours,), {"setup": lambda self, stage: None})())


@PACKAGES
@pytest.mark.parametrize("name", METRICS)
def test_a_metric_that_was_validated_first_can_be_trained_with(package, name):
    class Module(plain.Steps, package.LightningModule):
        def __init__(self):
            super().__init__()
            self.fairness = getattr(lightning_fairmeta, name)()

        def validation_step(self, batch, batch_idx):
            others = {"features": batch[0]} if name == "Consistency" else {"groups": batch[2]}
            self.fairness(preds=self(batch[0]), target=batch[1], **others)
            self.log("fairness", self.fairness, on_step=False, on_epoch=True)

        def training_step(self, batch, batch_idx):
            self.validation_step(batch, batch_idx)
            return super().training_step(batch, batch_idx)

    module, loader, run = Module(), plain.loader(plain.biased(128)), trainer(package.Trainer)
    run.validate(module, loader, verbose=False)
    run.fit(module, loader)
    assert run.callback_metrics["fairness"].isfinite() and run.global_step == 4


@PACKAGES
def test_fairbatch_refuses_fsdp(package):
    # Lightning builds this strategy only beside a GPU, so it takes the place of a finished Trainer's.
    run = trainer(package.Trainer)
    vars(run)["_accelerator_connector"].strategy = package.strategies.FSDPStrategy()
    with pytest.raises(ValueError, match="FSDP has sharded"):
        FairBatch().setup(run, plain.Logistic(), "fit")


def test_an_episode_seed_varies_the_episodes_and_keeps_the_split_and_the_held_out_draws():
    modules = [datamodule(episode_seed=seed) for seed in (None, 1, 2, 2)]
    sums = [float(next(iter(data.train_dataloader())).query.features.sum()) for data in modules]
    assert len(set(sums)) == 3 and sums[2] == sums[3]
    for data in modules[1:]:
        assert data.describe().equals(modules[0].describe())
        torch.testing.assert_close(list(data.test_dataloader()), list(modules[0].test_dataloader()))


def test_a_network_that_is_handed_back_unfrozen_adapts_as_it_was_trained():
    network, run = build_mlp(5, (4,)), trainer()
    network[0].requires_grad_(False)
    run.fit(PDFM(network), datamodule())
    run.save_checkpoint("model.ckpt")
    loaded = PDFM.load_from_checkpoint("model.ckpt", network=build_mlp(5, (4,)))
    rows = sites((40,), seed=1).assign(site="new")
    assert loaded.adapt(rows).predict_proba(rows).equals(run.model.adapt(rows).predict_proba(rows))


def test_what_a_method_cannot_do_is_refused_by_name():
    with pytest.raises(ValueError, match="no classifier yet"):
        PDFM()(torch.zeros(1, 5))
    with pytest.raises(ValueError, match="sparse=True"):
        trainer().fit(PDFM(torch.nn.Sequential(torch.nn.Embedding(3, 1, sparse=True))), datamodule())
