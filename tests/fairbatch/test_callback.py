import copy
import pickle
import warnings
from pathlib import Path

import lightning.pytorch as unified
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

from lightning_fairmeta import FairBatch, FairBatchSampler
from lightning_fairmeta.errors import DivergedError, FairMetaWarning, InputError
from tests.fairbatch.helpers import Fixed, Logistic, Steps, biased, columns, held_out_gaps, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
DATA = biased()


def fit(fair, module=None, batches=None, **options):
    module, run = module or Logistic(), trainer(fair, **options)
    run.fit(module, loader(DATA) if batches is None else batches)
    return module, run


@pytest.fixture(scope="module")
def unsteered_gaps():
    module = Logistic(0.02)
    trainer(epochs=3).fit(module, loader(biased(4096), batch_size=128))
    return held_out_gaps(module)


@pytest.fixture(scope="module")
def rows_of_three_epochs():
    return fit(FairBatch(**columns(DATA), seed=0), epochs=3)[0].seen


@pytest.mark.parametrize("criterion", ["demographic_parity", "equal_opportunity", "equalized_odds"])
@pytest.mark.slow
def test_the_defaults_close_a_gap_on_held_out_rows_in_ten_epochs(criterion, unsteered_gaps):
    data, steered = biased(4096), Logistic(0.02)
    fit(FairBatch(**columns(data), criterion=criterion), steered, loader(data, batch_size=128), epochs=10)
    after = held_out_gaps(steered)
    assert unsteered_gaps[criterion] > 0.2
    assert after[criterion] < 0.06
    assert after["accuracy"] > 0.74


def test_loss_parity_halves_the_difference_of_losses_for_a_rare_harder_group():
    features, rare = torch.randn(4096, 2), torch.rand(4096) < 0.1
    targets = (torch.where(rare, features[:, 1], features[:, 0]) + 0.5 * torch.randn(4096) > 0).long()
    data, differences = TensorDataset(features, targets, rare, torch.arange(4096)), []
    for callbacks in ([], [FairBatch(targets, rare, "loss_parity")]):
        trainer(*callbacks, epochs=6).fit(module := Logistic(), loader(data, batch_size=128))
        losses = binary_cross_entropy_with_logits(module(features), targets.float(), reduction="none")
        differences.append(abs(losses[rare].mean() - losses[~rare].mean()))
    assert differences[1] < differences[0] / 2


@pytest.mark.parametrize("rule", ["adaptive", "published"])
def test_the_group_with_the_highest_loss_gains_rows_whatever_the_groups_are_called(rule):
    codes, positive = torch.arange(240) % 3, torch.arange(240) // 3 % 2 == 1
    logits = torch.where(positive, -torch.tensor([0.2, 0.2, 0.9]).expm1().log()[codes], -2)
    data = TensorDataset(logits[:, None], positive, codes, torch.arange(240))
    labels, seen = np.where(positive, "yes", "no"), []
    for names in (["ann", "bo", "cy"], ["z", "y", "x"]):
        fair = FairBatch(labels, np.array(names)[codes], positive="yes", rule=rule, seed=0)
        module, run = fit(fair, Fixed(), loader(data, batch_size=25), epochs=3)
        assert fair.shares["yes", names[2]] > 1 / 6 + 0.005
        assert fair.shares["no", names[2]] == pytest.approx(1 / 6)
        logged = [run.callback_metrics[f"fairbatch/loss/yes/{name}"] for name in names]
        assert logged == pytest.approx([0.2, 0.2, 0.9])
        seen.append(module.seen)
    assert seen[0] == seen[1]
    assert np.shape(seen[0]) == (30, 25)


def test_the_batches_hold_the_logged_shares_and_the_gaps_are_those_of_arithmetic():
    targets, groups = torch.tensor([0, 0, 0, 1, 0, 1, 1, 1] * 50), torch.tensor([0, 0, 0, 0, 1, 1, 1, 1] * 50)
    data = TensorDataset(torch.where(groups * targets == 1, 2.0, -2.0)[:, None], targets, groups, torch.arange(400))
    fair = FairBatch(targets, groups, rule="published", alpha=0.1)
    module, run = fit(fair, Fixed(), loader(data, batch_size=40), logger=CSVLogger("logs"))
    cells = (2 * targets + groups)[torch.tensor(module.seen)]
    assert [batch.bincount().tolist() for batch in cells] == [[15, 5, 5, 15]] * 10 + [[15, 5, 7, 13]] * 10
    low, high = np.log1p(np.exp(-2)), np.log1p(np.exp(2))
    expected = {"parity_gap": 0.75, "opportunity_gap": 1, "odds_gap": 1, "loss_gap": 0.5}
    expected |= {"accuracy": 0.875, "positive_rate": 0.375}
    # Recalls of 0 in 50 and of 150 in 150, each with half a row added to both outcomes.
    expected["gap_error"] = np.sqrt(sum(0.5 * (rows + 0.5) / (rows + 1) ** 2 / rows for rows in (50, 150)))
    for cell, share, loss in [("0/0", 0.375, low), ("0/1", 0.125, low), ("1/0", 0.225, high), ("1/1", 0.275, low)]:
        expected |= {f"share/{cell}": share, f"loss/{cell}": loss}
    logged = {key.removeprefix("fairbatch/"): value.item() for key, value in run.callback_metrics.items()}
    assert logged == pytest.approx(expected)
    assert "fairbatch/odds_gap" in next(Path("logs").rglob("metrics.csv")).read_text()


def test_naming_the_smaller_label_positive_leaves_the_meaning_of_the_logits():
    targets, groups = torch.tensor([0, 0, 1, 1] * 32), torch.tensor([0, 1, 0, 1] * 32)
    data = TensorDataset(torch.tensor([[-2.0], [2], [2], [2]] * 32), targets, groups, torch.arange(128))
    fit(fair := FairBatch(targets, groups, positive=0), Fixed(), loader(data))
    assert fair.shares[0, 1] > 0.3
    assert fair.shares[1, 1] == pytest.approx(0.25)


@pytest.mark.parametrize(
    "options",
    [{"criterion": "equalized_odds"}, {"positive": "c"}, {"criterion": "demographic_parity", "positive": "c"}],
)
def test_with_three_classes_the_cell_that_is_misjudged_gains_rows(options):
    class ThreeClasses(Logistic):
        def forward(self, features):
            return features + 0 * self.network.bias

        def training_step(self, batch, batch_idx):
            return cross_entropy(self(batch[0]), batch[1])

    targets, groups = 2 - torch.arange(192) % 3, torch.arange(192) % 2
    logits = 3 * torch.eye(3)[torch.where((targets == 2) & (groups == 1), 0, targets)]
    fair = FairBatch(np.array(list("abc"))[targets], groups, **options)
    _, run = fit(fair, ThreeClasses(), loader(TensorDataset(logits, targets)), epochs=6)
    assert fair.shares["c", 1] > 0.25
    assert run.callback_metrics["fairbatch/odds_gap"] == 1


class Images(Dataset):
    """Made when asked for. A bright corner marks group 1, whose rows are mostly positive."""

    def __init__(self, rows):
        self.groups = torch.arange(rows) % 2
        self.labels = (torch.rand(rows) < 0.2 + 0.6 * self.groups).long()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        image = torch.randn(1, 6, 6, generator=torch.Generator().manual_seed(row)) + 0.25 * self.labels[row]
        image[0, :2, :2] = 4 * self.groups[row]
        return {"image": image, "label": self.labels[row]}


class ImageClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 2)
        self.network, self.passes = nn.Sequential(*layers), []

    def logits(self, batch):
        modes = tuple(layer.training for layer in self.network)
        self.passes.append((len(batch["image"]), torch.is_grad_enabled(), modes))
        return self.network(batch["image"])

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.logits(batch), batch["label"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.003)


@pytest.mark.parametrize("rule", ["adaptive", "published"])
def test_lazy_images_in_dict_batches_of_8_are_measured_by_8_and_each_mode_is_restored(rule):
    data, module = Images(100), ImageClassifier()
    module.network[3].eval()
    fit(FairBatch(data.labels, data.groups, forward="logits", rule=rule), module, loader(data, batch_size=8))
    assert max(size for size, _, _ in module.passes) == 8
    assert {(grad, modes) for _, grad, modes in module.passes} == {
        (True, (True, True, True, False, True)),
        (False, (False,) * 5),
    }
    assert module.network[1].num_batches_tracked == 26


@pytest.mark.slow
def test_an_image_classifier_that_knows_nothing_of_the_package_gets_fairer():
    data, gaps = Images(8192), []
    train, test = [data[row] for row in range(4096)], default_collate([data[row] for row in range(4096, 8192)])
    fair = FairBatch(data.labels[:4096], data.groups[:4096], forward=lambda module, batch: module.logits(batch))
    for callbacks in ([], [fair]):
        trainer(*callbacks, epochs=8 if callbacks else 4).fit(
            module := ImageClassifier(), loader(train, batch_size=128)
        )
        decided = module.eval().logits(test).argmax(1).float()
        recalls = [decided[(test["label"] == 1) & (data.groups[4096:] == group)].mean() for group in (0, 1)]
        gaps.append(abs(recalls[1] - recalls[0]))
        assert (decided == test["label"]).float().mean() > 0.7
    assert gaps[0] > 0.3
    assert gaps[1] < 0.15


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options", [{}, {"rule": "published", "alpha": 0.05, "clean_share": 0.9, "warmup_epochs": 1}], ids=str
)
def test_two_epochs_a_resume_and_two_more_are_four_epochs(options, workers):
    def run(epochs, workers=0, seed=0, **fitting):
        torch.manual_seed(seed)
        fair, module = FairBatch(**columns(DATA), criterion="equalized_odds", **options), Logistic()
        (own := trainer(fair, epochs=epochs)).fit(module, loader(DATA, batch_size=16, num_workers=workers), **fitting)
        own.save_checkpoint("last.ckpt")
        return module.seen, fair.shares

    rows, shares = run(4)
    first, halfway = run(2, workers)
    second, resumed = run(4, workers, seed=1, ckpt_path="last.ckpt", weights_only=True)
    assert first + second == rows
    assert resumed == shares != halfway
    assert rows[0] != run(1, seed=1)[0][0]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.parametrize("limit", [{"epochs": 3}, {"epochs": -1, "max_steps": 96}], ids=str)
def test_a_checkpoint_from_any_step_resumes_exactly(limit):
    def run(*callbacks, **fitting):
        fair, module = FairBatch(**columns(DATA)), Logistic()
        own = trainer(fair, *callbacks, enable_checkpointing=bool(callbacks), **limit)
        own.fit(module, loader(DATA, batch_size=16), **fitting)
        return module.seen, fair.shares

    steps = (27, 32, 45)
    rows, shares = run(*(ModelCheckpoint(".", "{step}", every_n_train_steps=step, save_top_k=-1) for step in steps))
    for step in steps:
        assert run(ckpt_path=f"step={step}.ckpt", weights_only=True) == (rows[step:], shares)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.parametrize("step", [20, 32])
def test_a_run_that_max_steps_stopped_resumes_exactly(step):
    def run(steps, **fitting):
        fair, module = FairBatch(**columns(DATA)), Logistic()
        (own := trainer(fair, epochs=-1, max_steps=steps)).fit(module, loader(DATA, batch_size=16), **fitting)
        own.save_checkpoint("last.ckpt")
        return module.seen

    assert run(step) + run(80, ckpt_path="last.ckpt") == run(80)


def test_a_checkpoint_of_other_arguments_or_a_later_format_is_refused():
    _, run = fit(FairBatch(**columns(DATA)), epochs=1)
    run.save_checkpoint("one.ckpt")
    other = FairBatch(**columns(DATA), criterion="loss_parity")
    with pytest.raises(InputError, match="criterion='equal_opportunity', but this run has 'loss_parity'"):
        trainer(other).fit(Logistic(), loader(DATA), ckpt_path="one.ckpt")
    saved = torch.load("one.ckpt", weights_only=True)
    saved["callbacks"]["FairBatch"]["format_version"] = 4
    torch.save(saved, "later.ckpt")
    with pytest.raises(InputError, match="format version 4"):
        trainer(FairBatch(**columns(DATA))).fit(Logistic(), loader(DATA), ckpt_path="later.ckpt")


class Unified(Steps, unified.LightningModule):
    pass


class Scheduled(Logistic):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 48
        return super().configure_optimizers()


class Manual(Logistic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Validated(Logistic):
    def validation_step(self, batch, batch_idx):
        assert batch[3].tolist() == list(range(32 * batch_idx, 32 * batch_idx + 32))

    def val_dataloader(self):
        return loader(DATA, shuffle=False)


class Transferring(Logistic):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] / 2, *batch[1:]]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0].flip(1), *batch[1:]]

    def forward(self, features):
        return super().forward(2 * features.flip(1))


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Unified, {"cls": unified.Trainer}),
        (Scheduled, {}),
        (Manual, {}),
        (Transferring, {}),
        (Validated, {"num_sanity_val_steps": 2, "val_check_interval": 0.5}),
        (Logistic, {"reload_dataloaders_every_n_epochs": 1}),
    ],
)
def test_the_way_of_training_changes_no_row(module, options, rows_of_three_epochs):
    assert fit(FairBatch(**columns(DATA)), module(), epochs=3, **options)[0].seen == rows_of_three_epochs


@pytest.mark.parametrize(
    "options", [{"precision": "bf16-mixed", "accumulate_grad_batches": 3}, {"precision": "bf16-true"}], ids=str
)
def test_the_gap_closes_under_low_precision_and_accumulation(options):
    dtypes, module = set(), Logistic()
    module.network.register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
    data = biased(2048)
    fit(
        FairBatch(**columns(data), criterion="demographic_parity"),
        module,
        loader(data, batch_size=64),
        epochs=8,
        **options,
    )
    assert dtypes == {torch.bfloat16}
    assert held_out_gaps(module.float())["demographic_parity"] < 0.1


class Impatient(Logistic):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 10 else None


@pytest.mark.parametrize(("module", "options"), [(Logistic, {"limit_train_batches": 10}), (Impatient, {})])
def test_shortened_epochs_still_update_and_draw_new_rows(module, options):
    fair = FairBatch(**columns(DATA), rule="published")
    seen = fit(fair, module(), epochs=3, **options)[0].seen
    natural = (DATA.tensors[1] * (1 - DATA.tensors[2])).float().mean().item()
    assert len({tuple(rows) for rows in seen}) == len(seen) == 30
    assert fair.shares[1, 0] == pytest.approx(natural + 3 * 0.005 * DATA.tensors[1].float().mean().item())


@pytest.mark.parametrize("persistent", [False, True])
def test_the_users_loader_class_collate_function_and_workers_are_kept_and_its_loader_is_unchanged(persistent):
    class Own(DataLoader):
        def __init__(self, rows):
            super().__init__(rows, 32, collate_fn=collate, num_workers=1, drop_last=True, persistent_workers=persistent)

    def collate(items):
        assert get_worker_info() is not None
        return default_collate([item["all"] for item in items])

    data = biased(500)
    batches = Own([{"all": data[row]} for row in range(500)])
    module, run = fit(FairBatch(**columns(data)), batches=batches)
    assert module.seen == fit(FairBatch(**columns(data)), batches=loader(data, drop_last=True))[0].seen
    assert type(run.train_dataloader) is Own
    assert next(iter(batches))[3].tolist() == list(range(32))
    assert "process_dataloader" not in vars(run.strategy)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class OwnBatches(BatchSampler):
    pass


class OwnOrder(DataLoader):
    def __iter__(self):
        return iter(loader(self.dataset, batch_size=8))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (DataLoader(Stream(), 8), "iterable data set"),
        ([loader(DATA), loader(DATA)], "there are several loaders"),
        ({"a": loader(DATA), "b": loader(biased(64))}, "there are several loaders"),
        (iter(loader(DATA)), "cannot choose the rows of a"),
        (DataLoader(DATA, 8, sampler=WeightedRandomSampler([1, 3], 512)), "has 2 weights.*each of the 512 rows"),
        (DataLoader(DATA, 8, sampler=SubsetRandomSampler(range(9))), "discard your SubsetRandomSampler"),
        (DataLoader(DATA, 8, sampler=RandomSampler(DATA, num_samples=9)), "discard your RandomSampler"),
        (DataLoader(DATA, batch_sampler=OwnBatches(RandomSampler(DATA), 8, False)), "discard your OwnBatches"),
        (DataLoader(DATA, batch_size=None), "the data set makes the batches"),
        (OwnOrder(DATA, 8), "OwnOrder does not take its rows from its batch_sampler"),
        (loader(biased(100)), "targets has 512 values, but the training data has 100 rows"),
        (loader([{"x": row[0][:1]} for row in DATA]), "could not get logits for a dict.*Give forward="),
    ],
)
def test_what_cannot_be_sampled_is_refused_before_the_first_step(batches, message):
    module, run = Logistic(), trainer(FairBatch(**columns(DATA), lever="sampling"))
    with pytest.raises(InputError, match=message):
        run.fit(module, batches)
    assert module.seen == []
    assert "process_dataloader" not in vars(run.strategy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1] * 50}, "groups has 100 values, but the training data has 512 rows"),
        ({"groups": None}, "both targets= and groups="),
        ({"targets": None, "groups": None}, "With a DataLoader, give FairBatch targets="),
        ({"targets": DATA.tensors[1].flip(0)}, "does not agree with the labels"),
        ({"criterion": "parity"}, "criterion='parity' is not known"),
        ({"rule": "paper"}, "rule='paper' is not known"),
        ({"alpha": 0.1}, "step of rule='published'"),
        ({"rule": "published", "tolerance": 0.1}, "never rests"),
        ({"tolerance": 5}, "would allow every gap"),
        ({"clean_share": 90}, "at most 1"),
        ({"clean_share": 0.9, "federated": True}, "keeps private"),
        ({"forward": "score"}, "no method 'score'"),
        ({"forward": lambda module, batch: batch[0].repeat(1, 2)}, r"shape \(32, 4\), but the 2 labels"),
        ({"forward": lambda module, batch: (batch[0], 1)}, "gave a tuple"),
        ({"forward": lambda module, batch: batch[1]}, "gave a tensor of torch.int64"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_step(options, message):
    module = Logistic()
    with pytest.raises(InputError, match=message):
        fit(FairBatch(**columns(DATA) | options), module)
    assert module.seen == []


def test_two_callbacks_and_overfitting_are_refused():
    with pytest.raises(RuntimeError, match="more than one stateful callback"):
        trainer(FairBatch(**columns(DATA)), FairBatch(**columns(DATA))).fit(Logistic(), loader(DATA))
    with pytest.raises(InputError, match="overfit_batches"):
        fit(FairBatch(**columns(DATA)), overfit_batches=2)


def test_where_the_takeover_fails_the_run_is_refused_and_the_sampler_is_a_way_out(rows_of_three_epochs):
    class Undoing(Logistic):
        def on_fit_start(self):
            del self.trainer.strategy.process_dataloader

    with pytest.raises(InputError, match="could not take over.*FairBatchSampler"):
        fit(FairBatch(**columns(DATA)), Undoing())
    for module in (Undoing(), Logistic()):
        batches = DataLoader(DATA, batch_sampler=FairBatchSampler(**columns(DATA), batch_size=32))
        assert fit(FairBatch(), module, batches, epochs=3)[0].seen == rows_of_three_epochs
    with pytest.raises(InputError, match="criterion='loss_parity', but the loader's FairBatchSampler"):
        fit(FairBatch(criterion="loss_parity"), batches=batches)


@pytest.mark.parametrize(
    ("forward", "epochs", "message"),
    [
        (lambda module, batch: module(batch[0]) - 100, 2, "the same decision"),
        (lambda module, batch: 0.1 * batch[2] - 0.05, 10, "still open: 1.000.*can move no further"),
    ],
)
def test_a_run_that_ends_constant_or_with_an_open_gap_warns(forward, epochs, message):
    with pytest.warns(FairMetaWarning, match=message):
        fit(FairBatch(**columns(DATA), forward=forward), epochs=epochs)


def test_an_ordinary_run_warns_of_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FairMetaWarning)
        assert len(fit(FairBatch(**columns(DATA)), epochs=4)[0].seen) == 64


def test_logits_that_are_not_finite_stop_the_run_instead_of_passing_for_fair():
    with pytest.raises(DivergedError, match="not finite"):
        fit(FairBatch(**columns(DATA), forward=lambda module, batch: module(batch[0]) * torch.nan))


def test_a_used_callback_can_be_copied_and_starts_afresh_but_continues_with_its_own_trainer():
    fair = FairBatch(targets=lambda data: data.tensors[1], groups=lambda data: data.tensors[2])
    module, run = fit(fair, epochs=2)
    run.fit_loop.max_epochs = 3
    run.fit(module, loader(DATA))
    again = fit(copy.deepcopy(fair), epochs=3)[0].seen
    assert len(module.seen) == 48
    assert module.seen[:32] == again[:32]
    assert module.seen[32] not in again[:32]
    fit(plain := FairBatch(**columns(DATA)))
    assert pickle.loads(pickle.dumps(plain)).shares == plain.shares


def test_a_search_for_the_learning_rate_leaves_the_run_as_it_was():
    module, run = Logistic(), trainer(FairBatch(**columns(DATA)))
    Tuner(run).lr_find(module, loader(DATA), num_training=20, update_attr=False)
    module.seen = []
    run.fit(module, loader(DATA))
    assert module.seen == fit(FairBatch(**columns(DATA)))[0].seen


def test_selection_leaves_flipped_labels_out_after_the_warm_up():
    features, targets, groups, numbers = DATA.tensors
    flipped = (features[:, 0] > 1) & (groups == 1) & (numbers % 2 == 0)
    data = TensorDataset(features, torch.where(flipped, 0, targets), groups, numbers)
    fair = FairBatch(**columns(data), criterion="equalized_odds", clean_share=0.9, warmup_epochs=3)
    module, run = fit(fair, batches=loader(data), epochs=5)
    drawn = flipped[torch.tensor(module.seen)].reshape(5, -1).sum(1)
    assert drawn[2] > 15
    assert drawn[3:].sum() <= 4
    assert 0.5 < run.callback_metrics["fairbatch/selected"] <= 0.9
