"""The whole product on a second device, against the CPU.

``pytest -m gpu`` runs these on a real GPU. ``test_emulated.py`` runs them on the emulator, in a process of its own.
"""

import copy
import io
import os
import pickle
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import seed_everything
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_fairmeta as fairmeta
from lightning_fairmeta import DecisionPDFM, Episodes, FairBatch, FairBatchSampler, FairnessReport, Rows, load
from lightning_fairmeta.functional.networks import build_mlp
from lightning_fairmeta.methods.catalogue import METHODS, load_method
from tests.devices.accelerators import Emulator, Gpu
from tests.fairbatch import helpers as plain
from tests.helpers import datamodule, random_episodes, sites, trainer
from tests.label_types import helpers as typed
from tests.rollout.helpers import adapt_all, new_sites

EMULATED = os.environ.get("FAIRMETA_EMULATED")
pytestmark = [] if EMULATED else [pytest.mark.gpu]
METRICS = [
    "DecisionBoundaryCovariance",
    "Discrimination",
    "EqualOpportunityGap",
    "EqualizedOddsGap",
    "ImpactRatio",
    "Consistency",
]


@pytest.fixture(scope="module", params=["float64", "without_float64"] if EMULATED else ["cuda"])
def accelerator(request):
    return Gpu() if request.param == "cuda" else Emulator(request.param == "float64")


@pytest.fixture(params=["resident", "on the host"])
def resident(request, accelerator, monkeypatch):
    if request.param != "resident":
        accelerator.leave_no_room(monkeypatch)
    return request.param == "resident"


def built(name, **options):
    seed_everything(0, verbose=False)
    short = {} if name == "LAFTR" else {"inner_steps": 2}
    return METHODS[name](**short | options)


def assert_close(first, second, tolerance):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance, check_device=False, equal_nan=True)


def learned(model):
    return {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("prior.")}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_fits_resumes_tests_adapts_and_saves_as_on_the_cpu(name, accelerator, resident):
    trainer(max_steps=6).fit(expected := built(name), datamodule())
    (run := accelerator.trainer(max_steps=3)).fit(built(name), datamodule())
    assert run.train_dataloader.store.targets.is_cpu != resident
    run.save_checkpoint("first.ckpt")
    model, run = built(name), accelerator.trainer(max_steps=6)
    run.fit(model, datamodule(), ckpt_path="first.ckpt")
    run.save_checkpoint("last.ckpt")
    assert_close(learned(model), learned(expected), accelerator.tolerance)

    (figures,) = accelerator.trainer().test(model, datamodule(draws=1), verbose=False)
    assert figures == pytest.approx(trainer().test(expected, datamodule(draws=1), verbose=False)[0], abs=1e-3)
    scores = (pd.concat(make().predict(model, datamodule()))["score"] for make in (accelerator.trainer, trainer))
    np.testing.assert_allclose(*scores, atol=1e-3)

    rows = new_sites((60, 40))
    wanted = adapt_all(expected, rows).predict_proba(rows)
    adapt_all(model.to(accelerator.device), rows).save("sites")
    np.testing.assert_allclose(load("sites").predict_proba(rows), wanted, atol=1e-3)
    one = rows[rows["site"] == "new-0"]
    for source in (model, load_method("last.ckpt")):
        source.adapt(one).save("site")
        np.testing.assert_allclose(load("site").predict_proba(one), wanted[one.index], atol=1e-3)


def fit_without_waiting(accelerator, model, data, steps=range(2, 12)):
    """Watch from the end of one step to the end of another, so that Lightning's loop and the loader count too."""
    with ExitStack() as watching:

        def watch(run, *_):
            if run.global_step == steps.start:
                watching.enter_context(accelerator.never_waiting())
            elif run.global_step == steps.stop:
                watching.close()

        callback = LambdaCallback(on_train_batch_end=watch)
        accelerator.trainer(max_steps=steps.stop + 1, log_every_n_steps=100, callbacks=[callback]).fit(model, data)


@pytest.mark.parametrize("name", ["PDFM", "DecisionPDFM", "FMAML", "LAFTR"])
def test_a_general_step_that_is_not_logged_never_waits_for_the_device(name, accelerator, resident):
    model = built(name, max_grad_norm=1.0, **{} if name == "LAFTR" else {"backend": "general"})
    # DecisionPDFM checks its validation loss at step 50.
    fit_without_waiting(
        accelerator, model, datamodule(steps_per_epoch=100), range(2, 52 if type(model) is DecisionPDFM else 6)
    )
    assert model.global_step > 6


def test_a_default_step_makes_one_transfer_each_way(accelerator):
    transfers = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            source = args[1] if function is torch.Tensor.copy_ else next(iter(args), None)
            if isinstance(source, torch.Tensor) and isinstance(result, torch.Tensor) and source.device != result.device:
                transfers.append("back" if source.is_cpu else "to the host")
            return result

    class Watched(fairmeta.PDFM):
        def training_step(self, batch, batch_idx):
            with Counting() if batch_idx == 2 else ExitStack():
                return super().training_step(batch, batch_idx)

    accelerator.trainer().fit(Watched(), datamodule())
    assert transfers == ["to the host", "back"]


def test_a_pickle_holds_no_tensor_of_the_device(accelerator):
    devices = set()

    class Noting(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, torch.Tensor):
                devices.add(value.device.type)
                return "a tensor"
            return None

    accelerator.trainer().fit(model := built("DecisionPDFM"), datamodule())
    Noting(io.BytesIO()).dump(model)
    assert devices == {"cpu"}


def test_an_encoder_runs_on_the_device_and_goes_back(accelerator):
    table, encoder, devices = sites(), nn.Linear(3, 4), set()
    encoder.register_forward_hook(lambda layer, inputs, output: devices.add(output.device.type))
    data = fairmeta.EpisodicDataModule.from_dataset(torch.randn(720, 3), table["site"], table["outcome"], table["sex"])
    accelerator.trainer().fit(built("PDFM", encoder=encoder), data)
    assert devices == {accelerator.device.type} and encoder.weight.is_cpu


@typed.each_type
@pytest.mark.parametrize("name", ["PDFM", "DecisionPDFM", "LAFTR"])
def test_classes_and_numbers_train_without_waiting_and_as_on_the_cpu(name, target_type, accelerator):
    options = {"backend": "general"} if name != "LAFTR" else {}
    data = typed.datamodule(target_type, steps_per_epoch=100, draws=1)
    trainer(max_steps=7).fit(expected := built(name, **options), data)
    fit_without_waiting(accelerator, model := built(name, **options), data, range(2, 6))
    assert_close(learned(model), learned(expected), 10 * accelerator.tolerance)
    (figures,) = accelerator.trainer().test(model, data, verbose=False)
    assert figures == pytest.approx(trainer().test(expected, data, verbose=False)[0], rel=1e-3, abs=1e-3)


def test_nor_does_one_on_a_loader_of_ones_own_and_the_watch_would_notice(accelerator):
    batches = [random_episodes().to(accelerator.device) for _ in range(14)]
    fit_without_waiting(accelerator, built("PDFM", num_groups=2, backend="general"), batches)

    def waiting(logits, rows):
        return logits[:, :1] * float(logits.max()), rows.mask[:, :1]

    with pytest.raises(RuntimeError, match="synchroniz"):
        fit_without_waiting(accelerator, built("PDFM", num_groups=2, constraint=waiting), batches)


def test_a_wrong_group_in_a_later_batch_is_still_named(accelerator):
    batches = [random_episodes() for _ in range(4)]
    batches[2].query.groups[0, 0] = 5
    with pytest.raises(ValueError, match="query.groups holds 5"):
        accelerator.trainer().fit(built("PDFM", num_groups=2), batches)


def test_features_on_the_device_beside_labels_on_the_cpu(accelerator):
    def apart(rows):
        return rows._replace(features=rows.features.to(accelerator.device))

    batches = [random_episodes() for _ in range(4)]
    expected, model = (built("PDFM", num_groups=2) for _ in "12")
    for own, run, given in [
        (expected, trainer(), batches),
        (model, accelerator.trainer(), [Episodes(*map(apart, batch)) for batch in batches]),
    ]:
        torch.manual_seed(0)
        run.fit(own, given)
    assert_close(model.state_dict(), expected.state_dict(), accelerator.tolerance)
    task = Rows(*(part[0] for part in batches[0].query))
    found = model.adapt(apart(task)).predict_proba(apart(task).features)
    np.testing.assert_allclose(found, expected.adapt(task).predict_proba(task.features), atol=1e-4)


def test_a_data_set_whose_items_are_on_the_device(accelerator):
    table, features = sites(), torch.randn(720, 3)
    expected, model = (built("PDFM", network=build_mlp(3, (4,)).requires_grad_()) for _ in "12")
    model.load_state_dict(expected.state_dict())
    for own, run, items in [
        (expected, trainer(), features),
        (model, accelerator.trainer(), features.to(accelerator.device)),
    ]:
        data = fairmeta.EpisodicDataModule.from_dataset(
            TensorDataset(items), table["site"], table["outcome"], table["sex"], shots=2, tasks_per_batch=2, draws=1
        )
        run.fit(own, data)
    assert_close(model.state_dict(), expected.state_dict(), accelerator.tolerance)


def test_a_constraint_that_holds_a_tensor_of_the_device(accelerator):
    def fitted(run, device):
        bounds = torch.tensor([-1.0, -2.0], device=device)
        model = built("PDFM", constraint=lambda logits, rows: (logits[:, :2] - bounds, rows.mask[:, :2]))
        run.fit(model, datamodule())
        return model

    model = fitted(accelerator.trainer(), accelerator.device)
    assert_close(model.state_dict(), fitted(trainer(), "cpu").state_dict(), accelerator.tolerance)
    assert (model.multipliers > 1).all(), "the constraint must bind"
    assert model.to(accelerator.device).adapt(sites()[:20]).predict(sites()[:90]).notna().all()


@pytest.mark.parametrize(
    "options", [{"criterion": "equalized_odds", "group_aware": True}, {"capacity": 0.3, "min_ratio": 0.8}], ids=str
)
def test_the_correction_forecasts_explains_and_audits(options, accelerator):
    models, rows = [built("DecisionPDFM", **options) for _ in "12"], new_sites((200,))
    for model, run in zip(models, (accelerator.trainer(), trainer()), strict=True):
        torch.manual_seed(0)
        run.fit(model, datamodule())
    site, expected = models[0].to(accelerator.device).adapt(rows), models[1].adapt(rows)
    assert site.forecast().gap == pytest.approx(expected.forecast().gap, abs=1e-3)
    pd.testing.assert_frame_equal(site.explain(rows), expected.explain(rows), atol=1e-3, check_exact=False)
    later = new_sites((300,), seed=3)
    pd.testing.assert_frame_equal(site.audit(later).tasks, expected.audit(later).tasks)


def test_a_correction_of_scores_ignores_the_device_of_an_earlier_trainer(accelerator):
    data, rows = datamodule(), new_sites((100,))
    accelerator.trainer(max_steps=1).fit(built("MAML"), data)
    found, expected = (
        fairmeta.TaskCorrection("skill").fit(own, verbose=False).adapt(rows) for own in (data, datamodule())
    )
    assert found.predict_proba(rows).equals(expected.predict_proba(rows))


@pytest.mark.parametrize("name", ["MAML", "DecisionPDFM"])
def test_fairbatch_steers_episodes(name, accelerator, resident):
    def shares(run_with):
        fair = FairBatch(criterion="demographic_parity")
        run_with(max_steps=18, callbacks=[fair]).fit(built(name), datamodule(steps_per_epoch=20))
        return fair.shares

    assert shares(accelerator.trainer) == pytest.approx(shares(trainer), abs=1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"rule": "published"}, {"clean_share": 0.8, "warmup_epochs": 1}, {"federated": True}], ids=str
)
def test_fairbatch_steers_and_resumes_with_rows_and_columns_on_the_device(options, accelerator):
    def fitted(make, device, epochs, ckpt_path=None):
        data = TensorDataset(*(part.to(device) for part in plain.biased(256).tensors))
        fair, module = FairBatch(**plain.columns(data), val_groups=2, seed=0, **options), plain.Logistic()
        module.validation_step = lambda batch, batch_idx: None
        run = plain.trainer(fair, epochs=epochs, make=make)
        run.fit(module, plain.loader(data), plain.loader(data), ckpt_path=ckpt_path)
        run.save_checkpoint("last.ckpt")
        return module.state_dict(), fair.shares, run.callback_metrics["fairbatch/val/odds_gap"]

    fitted(accelerator.trainer, accelerator.device, 1)
    found, expected = fitted(accelerator.trainer, accelerator.device, 3, "last.ckpt"), fitted(trainer, "cpu", 3)
    assert_close(found, expected, accelerator.tolerance)


def test_fairbatch_weights_a_stream(accelerator):
    def fitted(make):
        plain.trainer(FairBatch("label", "sex"), make=make).fit(
            module := plain.Logistic(), plain.stream(plain.biased())
        )
        return module.state_dict()

    assert_close(fitted(accelerator.trainer), fitted(trainer), 10 * accelerator.tolerance)


def test_the_sampler_steers_a_loop_of_ones_own(accelerator):
    def shares(device):
        torch.manual_seed(0)
        data, network = plain.biased(), nn.Linear(2, 1)
        nn.init.ones_(network.weight)
        network.to(device)
        sampler = FairBatchSampler(**plain.columns(data), batch_size=32, criterion="demographic_parity")
        before, loader = sampler.shares, DataLoader(data, batch_sampler=sampler)
        for _ in loader:
            sampler.step(network, loader)
        assert sampler.shares != before
        return sampler.shares

    assert shares(accelerator.device) == pytest.approx(shares("cpu"))


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("moved", [True, False])
@pytest.mark.parametrize("classes", [1, 3])
def test_a_metric_gives_the_value_of_the_cpu(name, moved, classes, accelerator):
    given = {"preds": torch.randn(60, classes), "target": torch.randint(2, (60,))}
    given |= {"features": torch.randn(60, 3)} if name == "Consistency" else {"groups": torch.randint(2, (60,))}
    expected, metric = getattr(fairmeta, name)()(**given), getattr(fairmeta, name)()
    metric = metric.to(accelerator.device) if moved else metric
    for part in (slice(25), slice(25, None)):
        metric(**{key: values[part].to(accelerator.device) for key, values in given.items()})
    assert_close(metric.compute(), expected, 1e-6)
    assert metric.compute().device == metric.device
    assert_close(copy.deepcopy(metric).cpu().compute(), expected, 1e-6)


def test_the_report_is_written(accelerator, resident, tmp_path):
    run = accelerator.trainer(callbacks=[FairnessReport()], logger=CSVLogger("."))
    run.fit(model := built("PDFM"), datamodule(draws=1))
    run.test(model, datamodule(draws=1), verbose=False)
    assert list(tmp_path.rglob("*.png"))
