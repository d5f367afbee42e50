"""For each of Lightning's tools, a short run that shows whether it does its job."""

import copy
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.utils import parametrizations, parametrize

from lightning_fairmeta import EpisodicDataModule, load
from lightning_fairmeta.functional.networks import flatten
from lightning_fairmeta.methods.catalogue import METHODS
from tests import helpers
from tests.helpers import assert_same_state, sites

TRIALS = []
ROWS = sites((40,), seed=1).assign(site="new")


@dataclass
class Setting:
    """A method under one of Lightning's packages. Where the tool is not said to work, its effect is not checked."""

    name: str
    package: ModuleType
    works: bool

    @property
    def callbacks(self):
        return self.package.callbacks

    def model(self, *mixins, **options):
        torch.manual_seed(0)
        cls = type(self.name, (*mixins, METHODS[self.name]), {}) if mixins else METHODS[self.name]
        return cls(
            **({} if self.name == "LAFTR" else {"inner_steps": 1, "group_aware": False}) | {"hidden": (6, 6)} | options
        )

    def trainer(self, *callbacks, **options):
        return helpers.trainer(self.package.Trainer, callbacks=list(callbacks), **{"limit_val_batches": 0} | options)

    def fit(self, *callbacks, model=None, data=None, ckpt_path=None, **options):
        model, run = model or self.model(), self.trainer(*callbacks, **options)
        run.fit(model, data or datamodule(), ckpt_path=ckpt_path)
        return run, model

    def watch(self, hook, read):
        """Give a callback that notes something in a hook, and the list of its notes."""
        notes = []
        return self.callbacks.LambdaCallback(**{hook: lambda *given: notes.append(read(*given))}), notes


def datamodule(**options):
    return helpers.datamodule(sites((50,) * 6), **{"draws": 1} | options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 1))


def weights(model):
    return flatten(model.network.parameters()).clone()


def scores(model):
    return model.adapt(ROWS).predict_proba(ROWS)


def trial(*tools):
    return lambda function: TRIALS.append((tools, function)) or function


def refused(*tools, **options):
    trial(*tools)(lambda use: use.fit(**options))


refused("gradient_clip_val", "gradient_clip_algorithm", gradient_clip_val=1.0, gradient_clip_algorithm="value")
refused("accumulate_grad_batches", accumulate_grad_batches=2)
for precision in ("16-true", "bf16-true"):
    refused(precision, precision=precision)
trial("16-mixed")(lambda use: use.fit(plugins=[use.package.plugins.MixedPrecision("16-mixed", "cpu")]))
trial("GradientAccumulationScheduler")(lambda use: use.fit(use.callbacks.GradientAccumulationScheduler({0: 2})))


@trial("FSDPStrategy")
def sharding(use):
    # Lightning builds this strategy only beside a GPU, so it takes the place of a finished Trainer's.
    run = use.trainer()
    vars(run)["_accelerator_connector"].strategy = use.package.strategies.FSDPStrategy()
    use.model().trainer = run


@trial("ModelCheckpoint", "enable_checkpointing", "default_root_dir")
def the_best_checkpoint_is_kept(use):
    keep = use.callbacks.ModelCheckpoint(monitor="val/loss", mode="max")
    run, model = use.fit(keep, enable_checkpointing=True, default_root_dir="run", max_steps=8, limit_val_batches=1.0)
    assert keep.best_model_path.startswith("run")
    (figures,) = run.validate(model, datamodule(), ckpt_path="best", verbose=False)
    assert figures["val/loss"] == pytest.approx(float(keep.best_model_score), abs=1e-6)


@trial("OnExceptionCheckpoint")
def a_crashed_run_resumes(use):
    crash, _ = use.watch("on_train_batch_start", lambda run, *_: 1 / (2 - run.global_step))
    with pytest.raises(ZeroDivisionError):
        use.fit(crash, use.callbacks.OnExceptionCheckpoint("."), enable_checkpointing=True)
    run, model = use.fit(ckpt_path="on_exception.ckpt")
    assert run.global_step == 4 and scores(model).notna().all()


@trial("EarlyStopping", "min_epochs", "min_steps")
def a_run_stops_early_but_not_too_early(use):
    for least, steps in [({}, 8), ({"min_epochs": 3, "min_steps": 11}, 12)]:
        stop = use.callbacks.EarlyStopping("val/loss", min_delta=10, patience=1)
        assert use.fit(stop, max_steps=40, limit_val_batches=1, **least)[0].global_step == steps


@trial("max_steps", "max_epochs", "max_time", "Timer")
def limits_end_a_run(use):
    assert use.fit(max_steps=-1, max_epochs=2)[0].global_step == 8
    assert use.fit(max_steps=-1, max_time={"seconds": 0})[0].global_step <= 1
    assert use.fit(use.callbacks.Timer({"seconds": 0}), max_steps=50)[0].global_step <= 1


@trial(
    "LearningRateMonitor",
    "DeviceStatsMonitor",
    "logger",
    "log_every_n_steps",
    "enable_autolog_hparams",
    "ThroughputMonitor",
)
def monitors_log(use):
    throughput = use.callbacks.ThroughputMonitor(lambda batch: len(batch.query.mask), window_size=2)
    monitors = use.callbacks.LearningRateMonitor("step"), use.callbacks.DeviceStatsMonitor(), throughput
    logger = use.package.loggers.CSVLogger(".")
    use.fit(*monitors, logger=logger, log_every_n_steps=2, enable_autolog_hparams=True)
    logged = pd.read_csv(Path(logger.log_dir, "metrics.csv"))
    assert set(logged["lr-AdamW"].dropna()) == {0.001} and logged["train/samples"].max() == 16
    assert logged.columns.str.contains("cpu_percent").any() and logged["train/loss"].count() == 2
    assert "meta_lr: 0.001" in Path(logger.log_dir, "hparams.yaml").read_text()


@trial("TQDMProgressBar", "RichProgressBar", "enable_progress_bar")
def bars_show_the_loss(use):
    for bar in (use.callbacks.TQDMProgressBar(), use.callbacks.RichProgressBar()):
        assert "train/loss" in bar.get_metrics(*use.fit(bar, enable_progress_bar=True))


@trial("ModelSummary", "RichModelSummary", "enable_model_summary")
def summaries_count_the_default_network(use):
    for cls in (use.callbacks.ModelSummary, use.callbacks.RichModelSummary):
        counted, summary = [], cls()
        summary.summarize = lambda rows, total, *_, counted=counted, **__: counted.append(total)
        _, model = use.fit(summary, enable_model_summary=True, max_steps=1)
        assert counted == [sum(weight.numel() for weight in model.parameters())] != [0]


@trial("BasePredictionWriter")
def predictions_are_written(use):
    class Writer(use.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, run, model, predictions, indices):
            pd.concat(predictions).to_csv("scores.csv")

    expected = pd.concat(use.trainer(Writer("epoch")).predict(use.fit()[1], datamodule()))
    np.testing.assert_allclose(pd.read_csv("scores.csv")["score"], expected["score"])


@trial("SpikeDetection")
def a_spike_stops_the_run(use):
    @torch.no_grad()
    def spoil(run, model, *_):
        model.network[-1].bias += 50 * (run.global_step == 5)

    watch = use.callbacks.SpikeDetection(window=2, warmup=2, atol=1.0, rtol=None)
    with pytest.raises(RuntimeError, match="spike"):
        use.fit(
            use.callbacks.LambdaCallback(on_train_batch_start=spoil),
            watch,
            max_steps=8,
            data=datamodule(steps_per_epoch=8),
        )
    assert 5 in json.loads(Path("skip_batches.json").read_text())


@trial("LambdaCallback", "callbacks")
def a_callback_can_change_the_gradient(use):
    zero, norms = use.watch("on_before_optimizer_step", lambda _, model, __: model.network[0].weight.grad.zero_())
    before = network()
    _, model = use.fit(
        zero, model=use.model(network=network(), **({"weight_decay": 0} if use.name == "DecisionPDFM" else {}))
    )
    assert len(norms) == 4 and model.network[0].weight.equal(before[0].weight)
    assert not model.network[2].weight.equal(before[2].weight)


@trial("on_before_backward", "on_after_backward", "on_before_zero_grad", "optimizer_step", "forward")
def hooks_that_are_never_called(use):
    class Hooked:
        def forward(self, rows): ...
        def on_after_backward(self): ...
        def on_before_zero_grad(self, optimizer): ...
        def optimizer_step(self, *given): ...

    use.fit(use.watch("on_before_backward", print)[0], model=use.model(Hooked))


@trial("register_hook")
def a_hook_changes_the_meta_gradient_once(use):
    watch, seen = use.watch("on_before_optimizer_step", lambda _, model, __: model.network[0].bias.grad.clone())
    general = {} if use.name == "LAFTR" else {"backend": "general"}
    for factor in (1, 3):
        model = use.model(network=network(), max_grad_norm=None, **general)
        model.network[0].bias.register_hook(lambda gradient, factor=factor: factor * gradient)
        use.fit(watch, model=model, max_steps=1)
    assert seen[0].any()
    torch.testing.assert_close(seen[1], 3 * seen[0])


@trial("register_post_accumulate_grad_hook", "register_full_backward_hook")
def hooks_of_gradients(use):
    model = use.model(network=network())
    model.network[0].weight.register_post_accumulate_grad_hook(lambda weight: None)
    model.network[2].register_full_backward_hook(lambda *given: None)
    use.fit(model=model)


trial("automatic_optimization")(lambda use: use.fit(model=use.model(Automatic)))


class Automatic:
    automatic_optimization = property(lambda self: True, lambda self, value: None)


@trial("setup", "on_train_start", "on_validation_epoch_end", "on_save_checkpoint")
def a_hook_that_is_overridden_without_super_loses_nothing(use):
    called = set()
    hooks = [
        name for name in dir(METHODS[use.name]) if re.fullmatch("setup|teardown|on_.*(start|end|checkpoint)", name)
    ]
    overrides = {name: lambda self, *_, name=name, **__: called.add(name) for name in [*hooks, "configure_callbacks"]}
    mixin = type("Hooks", (), overrides)
    (run, model), (plain, expected) = (use.fit(model=use.model(*own), limit_val_batches=1) for own in ([mixin], []))
    assert run.callback_metrics == plain.callback_metrics and {"setup", "on_validation_epoch_end"} < called
    assert run.test(model, datamodule(), verbose=False) == plain.test(expected, datamodule(), verbose=False)
    run.save_checkpoint("model.ckpt", weights_only=True)
    assert scores(type(model).load_from_checkpoint("model.ckpt")).equals(scores(expected))


@trial("manual_backward")
def a_further_term_is_added_to_the_meta_gradient(use):
    class Penalised:
        def training_step(self, batch, batch_idx):
            self.manual_backward(3 * self.network[0].bias.sum())
            return super().training_step(batch, batch_idx)

    watch, seen = use.watch("on_before_optimizer_step", lambda _, model, __: model.network[0].bias.grad.clone())
    for mixins in ([Penalised], []):
        use.fit(watch, model=use.model(*mixins, meta_lr=0), max_steps=3)
    torch.testing.assert_close(torch.stack(seen[:3]), torch.stack(seen[3:]) + 3)


@trial("training_step")
def a_returned_loss_is_not_trained_on(use):
    class Adding:
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.network[0].bias.sum()

    use.fit(model=use.model(Adding))


def thawing(use, tool, *mixins):
    first, seen = use.watch("on_train_epoch_end", lambda _, model: model.network[0].weight.detach().clone())
    keep = use.callbacks.ModelCheckpoint(".", filename="{step}", save_top_k=-1)
    _, model = use.fit(
        tool(), first, keep, model=use.model(*mixins), max_steps=-1, max_epochs=4, enable_checkpointing=True
    )
    assert seen[0].equal(seen[1]) and not seen[1].equal(seen[2])
    for step in (4, 12):
        _, resumed = use.fit(
            tool(), model=use.model(*mixins), max_steps=-1, max_epochs=4, ckpt_path=f"step={step}.ckpt"
        )
        torch.testing.assert_close(weights(resumed), weights(model))
    np.testing.assert_allclose(scores(resumed), scores(model), atol=1e-5)


@trial("BaseFinetuning")
def a_layer_learns_once_it_is_unfrozen(use):
    class Thaw(use.callbacks.BaseFinetuning):
        def freeze_before_training(self, model):
            self.freeze(model.network[0])

        def finetune_function(self, model, epoch, optimizer):
            if epoch == 2:
                self.unfreeze_and_add_param_group(model.network[0], optimizer)

    thawing(use, Thaw)


@trial("BackboneFinetuning")
def a_backbone_learns_once_it_is_unfrozen(use):
    class WithBackbone:
        backbone = property(lambda self: self.network[0])

    thawing(use, lambda: use.callbacks.BackboneFinetuning(2), WithBackbone)


@trial("freeze")
def a_frozen_model_adapts_and_tests_as_before(use):
    run, model = use.fit()
    expected, figures = scores(model), run.test(model, datamodule(), verbose=False)
    model.freeze()
    assert scores(model).equals(expected) and run.test(model, datamodule(), verbose=False) == figures


def averaging(use, tool, expected, hook="on_train_batch_end", **options):
    watch, seen = use.watch(hook, lambda _, model, *__: weights(model))
    _, model = use.fit(watch, tool, **options)
    assert scores(model).notna().all()
    if use.works:
        torch.testing.assert_close(weights(model), expected(torch.stack(seen)))


@trial("WeightAveraging")
def weights_are_averaged(use):
    averaging(use, use.callbacks.WeightAveraging(), lambda seen: seen.mean(0), limit_val_batches=1)


@trial("EMAWeightAveraging")
def weights_are_averaged_with_decay(use):
    averaging(use, use.callbacks.EMAWeightAveraging(decay=0.5), lambda seen: torch.tensor([1, 1, 2, 4]) / 8 @ seen)


@trial("StochasticWeightAveraging")
def the_weights_of_epochs_are_averaged(use):
    tool = use.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1, device=None)
    averaging(use, tool, lambda seen: seen[1:].mean(0), "on_train_epoch_start", max_steps=-1, max_epochs=4)


@trial("ModelPruning")
def weights_are_pruned(use):
    prune = use.callbacks.ModelPruning(
        "l1_unstructured", parameter_names=["weight"], amount=0.3, use_lottery_ticket_hypothesis=False
    )
    _, model = use.fit(prune, max_steps=8, limit_val_batches=1)
    assert scores(model).notna().all()
    zeros = flatten(own.weight for own in model.modules() if isinstance(own, nn.Linear)) == 0
    assert not use.works or zeros.float().mean() == pytest.approx(1 - 0.7**2, abs=0.02)
    if use.name != "LAFTR":
        _, model = use.fit(use.callbacks.ModelPruning("l1_unstructured", make_pruning_permanent=False))
        model.adapt(ROWS).save("site")
        assert load("site").predict_proba(ROWS).equals(scores(model))


@trial("Tuner.lr_find", "LearningRateFinder")
def a_rate_is_found_and_used(use):
    model, run = use.model(), use.trainer(limit_val_batches=1)
    found = use.package.tuner.Tuner(run).lr_find(
        model, datamodule=datamodule(), num_training=20, early_stop_threshold=None
    )
    assert np.allclose(np.diff(np.log(found.results["lr"][1:])), math.log(1e8) / 20, rtol=0.1)
    run.fit(model, datamodule())
    assert run.optimizers[0].param_groups[0]["lr"] == found.suggestion() == model.meta_lr
    torch.testing.assert_close(weights(model), weights(use.fit(model=use.model(meta_lr=model.meta_lr))[1]))
    finder = use.callbacks.LearningRateFinder(num_training_steps=20, early_stop_threshold=None)
    run, model = use.fit(finder)
    assert run.global_step == 4 and run.optimizers[0].param_groups[0]["lr"] == finder.optimal_lr.suggestion()


@trial("Tuner.scale_batch_size", "BatchSizeFinder")
def a_batch_size_is_found_and_used(use):
    watch, sizes = use.watch("on_train_batch_start", lambda _, __, batch, ___: len(batch.query.mask))
    model, data, run = use.model(), datamodule(), use.trainer(watch, limit_val_batches=1)
    found = use.package.tuner.Tuner(run).scale_batch_size(model, datamodule=data, init_val=3, max_trials=2)
    run.fit(model, data)
    assert sizes[-4:] == [found] * 4 and found > 4
    finder = use.callbacks.BatchSizeFinder(init_val=5, max_trials=2)
    use.fit(watch, finder)
    assert sizes[-4:] == [finder.optimal_batch_size] * 4 and sizes[-1] > 5
    data, tuner = datamodule(draws=4), use.package.tuner.Tuner(use.trainer())
    assert tuner.scale_batch_size(model, datamodule=data, method="test", init_val=1, max_trials=2) > 1


def optimizing(configure):
    return type("Optimizing", (), {"configure_optimizers": configure})


@trial("configure_optimizers")
def the_rate_follows_a_schedule_and_an_added_parameter_learns(use):
    for interval, halvings in [("step", range(8)), ("epoch", [0] * 4 + [1] * 4)]:

        def configure(self, interval=interval):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            schedule = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": interval}
            return {"optimizer": optimizer, "lr_scheduler": schedule}

        watch, rates = use.watch("on_before_optimizer_step", lambda _, __, optimizer: optimizer.param_groups[0]["lr"])
        keep = use.callbacks.ModelCheckpoint(interval, filename="{step}", every_n_train_steps=3, save_top_k=-1)
        use.fit(watch, keep, model=use.model(optimizing(configure)), max_steps=8, enable_checkpointing=True)
        use.fit(watch, model=use.model(optimizing(configure)), max_steps=8, ckpt_path=f"{interval}/step=3.ckpt")
        assert rates == pytest.approx([0.1 * 0.5**count for count in [*halvings, *halvings[3:]]])

    model = use.model(network=network())
    model.scale = nn.Parameter(torch.ones(()))
    model.network[0].register_forward_hook(lambda _, __, output: output * model.scale)
    use.fit(model=model)
    assert model.scale != 1


@trial("ReduceLROnPlateau")
def a_plateau(use):
    def configure(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        schedule = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    class Stepping:
        def on_train_epoch_end(self):
            self.lr_schedulers().step(1.0)

    run, _ = use.fit(model=use.model(Stepping, optimizing(configure)), max_steps=12)
    assert run.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.001)
    use.fit(model=use.model(optimizing(configure)), max_steps=12)


trial("LBFGS")(lambda use: use.fit(model=use.model(optimizing(lambda self: torch.optim.LBFGS(self.parameters())))))


@trial("precision")
def other_precisions_give_nearly_the_same_model(use):
    general = {} if use.name == "LAFTR" else {"backend": "general"}
    expected = weights(use.fit(model=use.model(network=network()))[1])
    for precision, dtype in [("64-true", torch.float64), ("bf16-mixed", torch.float32)]:
        _, model = use.fit(model=use.model(network=network(), **general), precision=precision, limit_val_batches=1)
        assert weights(model).dtype == dtype and scores(model).notna().all()
        torch.testing.assert_close(weights(model).float(), expected, atol=0.008, rtol=0)
        assert not weights(model).float().equal(expected)


@trial("accelerator", "devices", "num_nodes", "strategy", "plugins", "use_distributed_sampler")
def two_processes_share_the_episodes(use):
    run = helpers.two_processes(use.package.Trainer, num_nodes=1, use_distributed_sampler=False, limit_val_batches=0)
    run.fit(model := use.model(), datamodule(tasks_per_batch=2))
    torch.testing.assert_close(weights(model), weights(use.fit()[1]), atol=1e-4, rtol=0)


def fit_with_ddp(use, comm_hook=None, **options):
    class Ddp(use.package.strategies.DDPStrategy):
        """DDP refuses SyncBatchNorm on the CPU, and plays no part in a method's step."""

        def configure_ddp(self): ...

    alone = helpers.alone(use.package)
    model = use.model(network=nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Linear(6, 1)))
    try:
        return use.fit(model=model, strategy=Ddp(ddp_comm_hook=comm_hook), plugins=[alone], devices=1, **options)[1]
    finally:
        torch.distributed.destroy_process_group()


trial("ddp_comm_hook")(lambda use: fit_with_ddp(use, allreduce_hook))


@trial("sync_batchnorm")
def batch_norm_keeps_its_statistics(use):
    assert not fit_with_ddp(use, sync_batchnorm=True).network[1].running_mean.any()


@trial("overfit_batches")
def the_same_batches_come_again(use):
    watch, seen = use.watch("on_train_batch_start", lambda _, __, batch, ___: float(batch.query.features.sum()))
    use.fit(watch, overfit_batches=2, max_steps=6, limit_val_batches=None)
    assert seen == seen[:2] * 3 and seen[0] != seen[1]


@trial("fast_dev_run", "barebones")
def quick_runs(use):
    assert use.fit(fast_dev_run=True)[0].global_step == 1
    assert_same_state(use.fit(barebones=True, num_sanity_val_steps=None)[1], use.fit()[1])


@trial("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches")
def batches_are_limited(use):
    watches, counts = zip(
        *(use.watch(f"on_{loop}_batch_start", print) for loop in ("train", "validation", "test", "predict")),
        strict=True,
    )
    limits = {f"limit_{loop}_batches": count for loop, count in [("train", 3), ("val", 2), ("test", 2), ("predict", 1)]}
    run, model = use.fit(
        *watches, data=(data := datamodule(tasks_per_batch=1, draws=4)), max_steps=-1, max_epochs=1, **limits
    )
    run.test(model, data, verbose=False)
    run.predict(model, data)
    assert list(map(len, counts)) == [3, 2, 2, 1]


@trial("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps")
def validation_comes_when_asked_and_changes_nothing(use):
    watch, steps = use.watch("on_validation_start", lambda run, _: run.global_step)
    when = {"val_check_interval": 3, "check_val_every_n_epoch": None, "num_sanity_val_steps": 1}
    _, model = use.fit(watch, max_steps=7, limit_val_batches=1, **when)
    assert steps == [0, 3, 6]
    assert_same_state(model, use.fit(max_steps=7)[1])


@trial("val_dataloader")
def several_validation_loaders_get_keys_of_their_own(use):
    class Twice(EpisodicDataModule):
        def val_dataloader(self):
            return [super().val_dataloader(), self.test_dataloader()]

    (data := datamodule()).__class__ = Twice
    run, model = use.fit(data=data, limit_val_batches=1.0)
    logged = {key: float(value) for key, value in run.callback_metrics.items()}
    first, second = logged["val/loss/dataloader_idx_0"], logged["val/loss/dataloader_idx_1"]
    assert first == pytest.approx(run.validate(model, datamodule(), verbose=False)[0]["val/loss"], abs=1e-6)
    assert second == pytest.approx(run.test(model, datamodule(), verbose=False)[0]["test/loss"], abs=1e-6)
    assert logged["val/loss"] == pytest.approx((first + 2 * second) / 3, abs=1e-6)


@trial("reload_dataloaders_every_n_epochs")
def reloading_changes_nothing(use):
    assert_same_state(use.fit(max_steps=10, reload_dataloaders_every_n_epochs=1)[1], use.fit(max_steps=10)[1])


@trial("deterministic", "benchmark", "inference_mode", "profiler")
def switches_change_no_result(use):
    plain, expected = use.fit()
    try:
        run, model = use.fit(deterministic=True, benchmark=False, inference_mode=False, profiler="simple")
        assert run.test(model, datamodule(), verbose=False) == plain.test(expected, datamodule(), verbose=False)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "training_step" in run.profiler.summary()


@trial("detect_anomaly")
def the_operation_behind_a_nan_is_named(use):
    model = use.model(network=network())
    nn.init.constant_(model.network[0].weight, torch.nan)
    with pytest.raises(RuntimeError, match="Backward.* returned nan"):
        use.fit(model=model, detect_anomaly=True)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def changing_a_layer(tool, change):
    @trial(tool)
    def run(use):
        def changed():
            own = network()
            change(own[0])
            return own

        before = copy.deepcopy(dict((own := changed())[0].named_parameters()))
        run, model = use.fit(model=use.model(network=own), limit_val_batches=1)
        assert not any(weight.equal(before[name]) for name, weight in model.network[0].named_parameters())
        assert not model.network[2].weight.equal(use.fit(model=use.model(network=network()))[1].network[2].weight)
        run.save_checkpoint("model.ckpt")
        type(model).load_from_checkpoint("model.ckpt", network=changed()).adapt(ROWS).save("site")
        np.testing.assert_allclose(load("site", changed()).predict_proba(ROWS), scores(model), atol=1e-6)


changing_a_layer("register_forward_hook", lambda layer: layer.register_forward_hook(lambda _, __, output: 2 * output))
changing_a_layer(
    "register_parametrization", lambda layer: parametrize.register_parametrization(layer, "weight", Doubled())
)
for norms in (parametrizations, nn.utils):
    changing_a_layer("spectral_norm", norms.spectral_norm)
    changing_a_layer("weight_norm", norms.weight_norm)
