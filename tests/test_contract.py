"""Every method goes through the same life: fit, test, resume, adapt, save, and two processes."""

import logging
import warnings
from functools import partial

import lightning
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning
import torch
from pytorch_lightning import seed_everything
from torch.utils.data import DataLoader

from lightning_fairmeta import load
from lightning_fairmeta.methods.catalogue import METHODS, load_method
from tests import helpers
from tests.helpers import assert_same_state, datamodule, package_of, random_episodes, sites, two_processes

TABLE = sites((90, 40, 9, 120, 60, 70, 33, 50))
# The other methods are presets, and test_baselines.py shows that each trains as a PDFM does.
DISTINCT = ("PDFM", "DecisionPDFM", "LAFTR")
pytestmark = pytest.mark.filterwarnings("ignore:This method makes no use")


@pytest.fixture(params=[name if name in DISTINCT else pytest.param(name, marks=pytest.mark.slow) for name in METHODS])
def name(request):
    return request.param


@pytest.fixture(
    params=[pytest.param(pytorch_lightning.Trainer, marks=pytest.mark.slow), lightning.Trainer],
    ids=["pytorch_lightning", "lightning"],
)
def trainer(request):
    return partial(helpers.trainer, request.param)


def fitted(name, run, ckpt_path=None, tasks_per_batch=4, meta_lr=0.001, **options):
    seed_everything(0)
    model = METHODS[name](hidden=[16], meta_lr=meta_lr, **options)
    run.fit(model, datamodule(TABLE, tasks_per_batch=tasks_per_batch, steps_per_epoch=40), ckpt_path=ckpt_path)
    return model


def test_it_learns(name, trainer):
    run = trainer(max_steps=55)
    (results,) = run.test(fitted(name, run, meta_lr=0.01), datamodule(TABLE), verbose=False)
    assert results["test/accuracy"] > 0.7
    assert all(np.isfinite(results[f"test/{key}"]) for key in ("loss", "dbc", "parity_gap", "true_gap", "cons"))


def test_a_checkpoint_adapts_saves_and_predicts_as_the_module_evaluates(name, trainer):
    keep = package_of(trainer()).callbacks.ModelCheckpoint(".", filename="model")
    model = fitted(name, trainer(max_steps=7, enable_checkpointing=True, callbacks=[keep]))
    data = datamodule(TABLE, unlabelled=0.5)
    expected = pd.concat(trainer().predict(model, data)).set_index("index")["score"]
    restored = load_method("model.ckpt")
    assert type(restored) is type(model)
    for draw in (draw for draws in data.predict_dataloader().batches for draw in draws):
        unlabelled = TABLE.iloc[draw.unlabelled].drop(columns="outcome")
        restored.adapt(TABLE.iloc[draw.support], unlabelled).save("site", overwrite=True)
        scores = load("site").predict_proba(TABLE.iloc[draw.scored])
        np.testing.assert_allclose(scores, expected[scores.index], atol=1e-5)


@pytest.mark.slow
def test_a_resumed_run_ends_like_an_unbroken_one(name, trainer):
    # DecisionPDFM checks its average at steps 50 and 100.
    unbroken = fitted(name, trainer(max_steps=101))
    run = trainer(max_steps=57)
    fitted(name, run)
    run.save_checkpoint("stopped.ckpt")
    assert torch.load("stopped.ckpt", weights_only=True)["fairmeta"]["method"] == name
    assert_same_state(fitted(name, trainer(max_steps=101), "stopped.ckpt"), unbroken)


def test_two_processes_give_the_model_of_one(name, trainer):
    one = trainer(max_steps=6)
    two = two_processes(cls=type(one), max_steps=6)
    assert_same_state(fitted(name, two, tasks_per_batch=2), fitted(name, one), 1e-4)


@pytest.mark.parametrize("wrap", [list, tuple, iter, lambda batches: DataLoader(batches, batch_size=None)])
def test_it_trains_on_a_loader_of_ones_own_without_validation(name, trainer, wrap):
    if name == "DecisionPDFM":
        with pytest.raises(ValueError, match="needs an EpisodicDataModule"):
            trainer().fit(METHODS[name](), wrap([random_episodes()]))
        return
    batches, model, run = [random_episodes() for _ in range(3)], METHODS[name](num_groups=2), trainer(max_steps=3)
    run.fit(model, wrap(batches))
    assert run.global_step == 3
    assert np.isfinite(run.test(model, wrap(batches), verbose=False)[0]["test/loss"])


def test_without_two_classes_it_keeps_the_meta_learned_weights(name, trainer):
    options = {"inner_steps": 5} if name == "DecisionPDFM" else {}
    model, rows = fitted(name, trainer(max_steps=2), **options), sites((60,), seed=1).assign(site="new")
    learned = model.average.chosen(model.network) if name == "DecisionPDFM" else model.network

    def network_of(site):
        return getattr(site.export(), "network", site.export())

    for few in (None, rows[rows.outcome == "no"], rows[rows.outcome == "yes"]):
        assert_same_state(network_of(model.adapt(few)), learned)
    with pytest.raises(AssertionError, match="not equal"):
        assert_same_state(network_of(model.adapt(rows)), learned)


def test_attaching_and_fitting_leave_the_process_as_it_was(name, trainer):
    def settings():
        loggers = {name: logging.getLogger(name).level for name in ("", "pytorch_lightning", "lightning.pytorch")}
        flags = torch.backends.mha.get_fastpath_enabled(), torch.backends.cudnn.enabled, torch.get_num_threads()
        return list(warnings.filters), warnings.showwarning, loggers, flags, torch.get_default_dtype()

    # Libraries that are imported at first use may add filters of their own.
    fitted(name, trainer(max_steps=1))
    warnings.resetwarnings()
    before = settings()
    fitted(name, trainer(max_steps=1))
    assert settings() == before
