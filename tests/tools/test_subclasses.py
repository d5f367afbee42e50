"""A subclass gets a whole method, however it overrides Lightning's hooks."""

import pytest
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.tuner import Tuner
from torch import nn

from lightning_fairmeta import PDFM
from tests.fairbatch import helpers as plain
from tests.helpers import datamodule, random_episodes, trainer


def test_a_hook_that_calls_super_or_names_itself_sees_the_methods_work_done_once():
    class Own(PDFM):
        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            self.tasks = len(self.evaluator.task_figures["val"])

        def on_train_start(self):
            self.on_train_start.__name__.upper()

        def on_train_end(self):
            super().on_train_end()

    network = nn.Linear(5, 1)
    network.bias.data.fill_(-50)
    model = Own(network, inner_steps=1)
    with pytest.warns(UserWarning, match="nearly constant") as caught:
        trainer().fit(model, datamodule())
    assert model.tasks == 1
    assert sum("nearly constant" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_subclass_may_bring_callbacks_of_its_own(calls_super):
    class Own(PDFM):
        def configure_callbacks(self):
            keep = ModelCheckpoint(".", filename="best", monitor="val/loss")
            return [*super().configure_callbacks(), keep] if calls_super else keep

    run = trainer(enable_checkpointing=True)
    run.fit(Own(inner_steps=1), datamodule())
    count = len(run.callbacks)
    (figures,) = run.validate(Own.load_from_checkpoint("best.ckpt"), datamodule(), verbose=False)
    assert figures["counts/val/tasks"] == 1
    assert len(run.callbacks) == count


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_module_may_prepare_its_own_loader_in_setup(calls_super):
    class Own(PDFM):
        def setup(self, stage):
            self.batches = [random_episodes(shape=(7,))]
            if calls_super:
                super().setup(stage)

        def train_dataloader(self):
            return self.batches

    model = Own(num_groups=2)
    trainer(max_steps=1).fit(model)
    assert model.network[0].in_features == 7


def test_the_default_network_exists_in_any_other_setup():
    class Own(PDFM):
        def setup(self, stage):
            widths.append(self.network[0].in_features)

    widths = []
    callback = LambdaCallback(setup=lambda run, model, stage: widths.append(model.network[0].in_features))
    trainer(max_steps=1, callbacks=[callback]).fit(Own(), datamodule())
    assert widths == [5, 5]


def test_the_tuner_trains_a_subclass_that_adds_a_term():
    class Own(PDFM):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.network[0].bias.square().sum())
            return super().training_step(batch, batch_idx)

    model = Own(inner_steps=1)
    found = Tuner(trainer()).lr_find(model, datamodule=datamodule(), num_training=4, update_attr=False)
    assert len(found.results["loss"]) == 4


def test_a_checkpoint_is_checked_where_its_hook_is_overridden():
    class Own(PDFM):
        def on_load_checkpoint(self, checkpoint):
            pass

    run = trainer(max_steps=1)
    run.fit(Own(adapt_only="head"), datamodule())
    run.save_checkpoint("model.ckpt")
    with pytest.raises(ValueError, match="adapt_only"):
        Own.load_from_checkpoint("model.ckpt", adapt_only=None)


def test_a_trainer_can_go_on_to_another_kind_of_module():
    run = trainer(max_steps=1)
    run.fit(PDFM(), datamodule())
    run.fit_loop.epoch_loop.max_steps = 2
    run.fit(plain.Logistic(), plain.loader(plain.biased(128)))
    assert run.global_step == 2
