"""The held-out gaps, and the refusals and warnings that keep a run from passing for fair."""

import json
import warnings
from contextlib import nullcontext
from pathlib import Path

import fairlearn.metrics as fairlearn
import numpy as np
import pandas as pd
import pytest
import torch
import wandb
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import WandbLogger
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, default_collate

from lightning_fairmeta import FairBatch, FairBatchSampler
from lightning_fairmeta.errors import FairMetaWarning, InputError
from tests.fairbatch.helpers import Logistic, Validated, biased, held_out_gaps, loader, trainer

DATA, HELD_OUT = biased(1024), biased(700, seed=5)
X, Y, GROUPS, NUMBERS = DATA.tensors


def said_by(module, fair, *loaders, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer(fair, **options).fit(module, *loaders or [loader(DATA)])
    return " ".join(str(own.message) for own in caught if own.category is FairMetaWarning)


def by_fairlearn(module, rows=slice(None)):
    features, targets, groups, _ = HELD_OUT[rows]
    pair, by = (targets, module(features) > 0), {"sensitive_features": groups}
    return {
        "parity_gap": fairlearn.demographic_parity_difference(*pair, **by),
        "opportunity_gap": fairlearn.equal_opportunity_difference(*pair, **by),
        "odds_gap": fairlearn.equalized_odds_difference(*pair, **by),
        "impact_ratio": fairlearn.demographic_parity_ratio(*pair, **by),
        "accuracy": float((pair[0] == pair[1]).float().mean()),
    }


@pytest.fixture(scope="module")
def unvalidated():
    module = Logistic()
    trainer(FairBatch(Y, GROUPS, seed=0)).fit(module, loader(DATA))
    return module


def logged(run, like):
    return {name: float(run.callback_metrics[f"fairbatch/val/{name}"]) for name in like}


@pytest.mark.parametrize(
    ("given", "loading", "rows"),
    [
        ({"targets": 1, "groups": 2, "val_groups": 2}, {}, slice(None)),
        ({"val_groups": HELD_OUT.tensors[2]}, {"shuffle": True, "num_workers": 1}, slice(None)),
        (
            {"targets": np.array(["n", "y"])[Y], "positive": "y", "val_groups": lambda data: data.tensors[2]},
            {},
            slice(None),
        ),
        ({"val_groups": 2}, {"sampler": SubsetRandomSampler(range(300))}, slice(300)),
    ],
    ids=["places", "shuffled", "words", "a subset"],
)
def test_the_validation_gaps_are_fairlearns_and_change_no_training(given, loading, rows, unvalidated):
    module = Validated()
    run = trainer(FairBatch(**{"targets": Y, "groups": GROUPS} | given), num_sanity_val_steps=2)
    run.fit(module, loader(DATA), DataLoader(HELD_OUT, 64, **loading))
    expected = by_fairlearn(module, rows)
    assert logged(run, expected) == pytest.approx(expected, abs=1e-6)
    run.validate(module, DataLoader(HELD_OUT, 64, **loading), verbose=False)
    assert logged(run, expected) == pytest.approx(expected, abs=1e-6)
    assert unvalidated.seen == module.seen


@pytest.mark.parametrize(
    "targets", [{"targets": 1}, {"targets": Y}, {"targets": np.array(["n", "y"])[Y], "positive": "y"}]
)
def test_a_model_is_validated_without_a_fit_on_as_many_batches_as_the_trainer_takes(targets):
    module, run = Validated(), trainer(FairBatch(**targets, groups=2, val_groups=2), limit_val_batches=3)
    nn.init.ones_(module.network.weight)
    run.validate(module, DataLoader(HELD_OUT, 100), verbose=False)
    assert logged(run, expected := by_fairlearn(module, slice(300))) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_the_most_accurate_checkpoint_within_the_bound_is_kept_and_a_run_stops_on_the_gap():
    fair = FairBatch(1, 2, "demographic_parity", val_groups=2, max_gap=0.03)
    keep = ModelCheckpoint("best", monitor="fairbatch/val/fair_accuracy", mode="max")
    every = ModelCheckpoint("all", save_top_k=-1)
    trainer(fair, keep, every, epochs=10, enable_checkpointing=True).fit(Validated(), loader(DATA), loader(HELD_OUT))
    each = pd.DataFrame(held_out_gaps(Validated.load_from_checkpoint(path), HELD_OUT) for path in Path("all").iterdir())
    within = each.query("demographic_parity <= 0.03")
    assert 0 < len(within) < 10
    assert (
        held_out_gaps(Validated.load_from_checkpoint(keep.best_model_path), HELD_OUT)["accuracy"]
        == within["accuracy"].max()
    )
    stop = EarlyStopping("fairbatch/val/parity_gap", stopping_threshold=0.03, patience=99)
    (run := trainer(fair, stop, epochs=10)).fit(module := Validated(), loader(DATA), loader(HELD_OUT))
    assert run.current_epoch < 10 and by_fairlearn(module)["parity_gap"] < 0.03


def test_a_constant_model_has_no_gap_and_the_worst_fair_accuracy():
    run = trainer(FairBatch(1, 2, val_groups=2))
    (figures,) = run.validate(Validated(), loader(HELD_OUT), verbose=False)
    assert np.isnan(figures["fairbatch/val/parity_gap"])
    assert figures["fairbatch/val/fair_accuracy"] == -1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_groups": GROUPS}, "val_groups has 1024 values, but the validation data has 700"),
        ({"val_groups": [None] * 700}, "gives no validation row a group"),
        ({"val_groups": 2, "val_targets": [5] * 700}, "have the labels 5, but training has 0, 1"),
        ({"val_groups": 2, "val_targets": HELD_OUT.tensors[1].flip(0)}, "do not agree with those in the loader's"),
        ({"val_targets": 1}, "needs val_groups"),
        ({"max_gap": 5}, "would allow every gap"),
        ({"classes": [0, 0]}, "each label once"),
        ({"classes": [1, 2]}, "targets holds 0, but classes= names only"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        trainer(FairBatch(Y, GROUPS, **options)).fit(Validated(), loader(DATA), loader(HELD_OUT))


def sorting(items):
    return default_collate(sorted(items, key=lambda item: float(item[0][0])))


def mixing(items):
    features, targets, *others = default_collate(items)
    share, partners = float(torch.rand(())), torch.randperm(len(items))
    return [share * own + (1 - share) * own[partners] for own in (features, targets.float())] + others


def test_a_collate_function_that_sorts_is_refused_and_one_that_mixes_is_not():
    with pytest.raises(InputError, match="The loader's collate_fn changes the order"):
        trainer(FairBatch(1, 2)).fit(Logistic(), loader(DATA, collate_fn=sorting))
    with pytest.raises(InputError, match="validation loader's collate_fn changes the order"):
        fair = FairBatch(1, 2, val_groups=HELD_OUT.tensors[2])
        trainer(fair).fit(Validated(), loader(DATA), loader(HELD_OUT, collate_fn=sorting))
    module = Validated()
    trainer(FairBatch(Y, GROUPS, val_groups=2)).fit(module, loader(DATA, collate_fn=mixing), loader(HELD_OUT))
    assert logged(module.trainer, expected := by_fairlearn(module)) == pytest.approx(expected, abs=1e-6)


def test_sorted_batches_that_hold_their_groups_are_weighted_and_validated():
    module = Validated()
    run = trainer(FairBatch(1, 2, val_groups=2, lever="weights"), epochs=4)
    run.fit(module, loader(DATA, collate_fn=sorting), loader(HELD_OUT, collate_fn=sorting))
    assert logged(run, expected := by_fairlearn(module)) == pytest.approx(expected, abs=1e-6)
    assert held_out_gaps(module)["equal_opportunity"] < 0.1


def mixed_with_neighbours(labels):
    share = torch.rand(())
    return share * one_hot(labels, 2) + (1 - share) * one_hot(labels.flip(0), 2)


FIXED_LABELS = {
    "plain": lambda labels: labels,
    "smoothed": lambda labels: 0.9 * labels + 0.05,
    "one-hot and smoothed": lambda labels: 0.9 * one_hot(labels, 2) + 0.05,
}
OTHER_LABELS = {
    "mixed": mixed_with_neighbours,
    "flipped at random": lambda labels: torch.where(torch.rand(len(labels)) < 0.1, 1 - labels, labels),
    "one of several": lambda labels: torch.stack([labels, labels, labels], 1),
}


@pytest.mark.parametrize("keys", [(0, 1, 2), ("x", "outcome", "sex")])
@pytest.mark.parametrize("form", FIXED_LABELS | OTHER_LABELS)
def test_targets_in_another_order_are_refused_and_no_form_of_the_right_ones_is(form, keys):
    def collate(items):
        features, labels, groups, _ = default_collate(items)
        return dict(zip(keys, (features, (FIXED_LABELS | OTHER_LABELS)[form](labels), groups), strict=True))

    def first_step(rows, **options):
        sampler = FairBatchSampler(Y[rows], GROUPS[rows], 32, **options)
        batches = DataLoader(DATA, batch_sampler=sampler, collate_fn=collate)
        next(iter(batches))
        sampler.step(Logistic(), batches)
        return sampler.state_dict()["position"]

    assert first_step(NUMBERS) == 1
    if form in FIXED_LABELS:
        with pytest.raises(InputError, match="targets does not agree"):
            first_step(NUMBERS.flip(0))
        assert first_step(NUMBERS.flip(0), check=False) == 1


def test_validation_columns_whose_index_is_shuffled_are_refused():
    frame = pd.DataFrame({"y": HELD_OUT.tensors[1], "sex": HELD_OUT.tensors[2]})
    shuffled = frame["sex"].sample(frac=1, random_state=0)
    data = TensorDataset(*HELD_OUT.tensors)
    for groups in (shuffled, {"sex": shuffled}):
        with pytest.raises(InputError, match="index of val_groups"):
            trainer(FairBatch(Y, GROUPS, val_groups=groups, val_targets=frame["y"])).validate(Validated(), loader(data))
    data.frame = frame
    with pytest.raises(InputError, match="index of val_groups"):
        trainer(FairBatch(Y, GROUPS, val_groups=shuffled)).validate(Validated(), loader(data))


def test_a_validation_gap_that_would_leave_a_group_out_is_nan():
    three = torch.where(NUMBERS % 4 == 0, 2, GROUPS)
    said = said_by(
        module := Validated(), FairBatch(Y, three, val_groups=2, max_gap=0.9), loader(DATA), [loader(HELD_OUT)] * 2
    )
    assert module.trainer.callback_metrics["fairbatch/val/fair_accuracy"] <= 0
    assert np.isnan(list(logged(module.trainer, ["parity_gap", "opportunity_gap", "impact_ratio"]).values())).all()
    assert "2 lack the rows" in said


def test_only_the_gaps_that_need_a_missing_cell_are_nan():
    _, targets, groups, numbers = HELD_OUT.tensors
    three = torch.where((numbers < 100) & (targets == 1), 2, groups)
    module = Validated()
    nn.init.ones_(module.network.weight)
    (figures,) = trainer(FairBatch(1, 2, val_groups=three)).validate(module, loader(HELD_OUT), verbose=False)
    assert [name for name, value in figures.items() if np.isnan(value)] == ["fairbatch/val/odds_gap"]


def test_val_groups_in_a_fit_that_cannot_validate_is_refused():
    with pytest.raises(InputError, match="val_groups= would have no effect"):
        trainer(FairBatch(1, 2, val_groups=2)).fit(Logistic(), loader(DATA))
    run = trainer(FairBatch(1, 2, val_groups=2), limit_val_batches=0, max_steps=1)
    run.fit(Logistic(), loader(DATA))
    assert run.global_step == 1


def test_a_gap_that_is_open_only_on_validation_rows_is_named():
    features, targets, groups, numbers = HELD_OUT.tensors
    shifted = TensorDataset(features + groups[:, None] * torch.tensor([1.0, 0]), targets, groups, numbers)
    said = said_by(
        Validated(), FairBatch(1, 2, "demographic_parity", val_groups=2), loader(DATA), loader(shifted), epochs=6
    )
    assert "on validation rows, against max_gap=0.05. It looks closed on the rows that steered" in said


def test_a_short_run_that_leaves_five_groups_apart_says_what_to_change():
    groups, module = torch.randint(5, (4352,)), Logistic(lr=1e-4)
    nn.init.ones_(module.network.weight)
    features = torch.stack([torch.randn(4352), groups / 4 - 0.5], 1)
    data = TensorDataset(features, (features.sum(1) + torch.randn(4352) > 0).long(), groups, torch.arange(4352))
    said = said_by(module, FairBatch(1, 2, "demographic_parity"), loader(data), epochs=1)
    assert "The parity gap is still open: 0." in said and "136 steps are few: train for longer" in said


def test_a_model_that_has_memorised_its_rows_gets_a_warning():
    fair = FairBatch(Y, GROUPS, forward=lambda module, batch: 8.0 * batch[1] - 4)
    assert "right on 100.0% of its training rows" in said_by(Logistic(), fair)


def stepping(loss, network=None):
    class Module(Logistic):
        def training_step(self, batch, batch_idx):
            return loss(self, batch[0], batch[1].float())

    module = Module()
    module.network = network or module.network
    return module


def focal(logits, targets):
    losses = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (0.25 * (1 - torch.exp(-losses)) ** 2 * losses).mean()


bce = binary_cross_entropy_with_logits


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda module, x, y: bce(module((x - 3) / 2), y), "other inputs"),
        (lambda module, x, y: bce(module(x - 0.8), y), "other inputs"),
        (lambda module, x, y: bce(module(x - 3), y, reduction="sum"), "other inputs"),
        (lambda module, x, y: bce(module(1.05 * x - 0.05), y), "other inputs"),
        (lambda module, x, y: bce(module(x), y, 1 + 19 * y, reduction="sum") / (1 + 19 * y).sum(), None),
        (lambda module, x, y: bce(module(x), 1 - y), "Check targets"),
        (lambda module, x, y: bce(module(x + 0.3 * torch.randn_like(x)), y), None),
        (lambda module, x, y: bce(module(x), 0.8 * y + 0.1, pos_weight=torch.tensor(3.0)), None),
        (lambda module, x, y: focal(module(x), y), None),
        (lambda module, x, y: focal(module(x * (0.5 + torch.rand(())) + torch.rand(()) - 0.5), y), None),
        (lambda module, x, y: bce(module(0.7 * x + 0.3 * x.flip(0)), 0.7 * y + 0.3 * y.flip(0)), None),
        (lambda module, x, y: bce(module(x), y, reduction="sum"), None),
    ],
    ids=[
        "normalised",
        "centred",
        "summed and normalised",
        "slightly rescaled",
        "weighted",
        "flipped",
        "augmented",
        "smoothed",
        "focal",
        "focal and jittered",
        "mixup",
        "summed",
    ],
)
def test_a_training_step_that_sees_another_model_is_told_from_one_with_another_loss(loss, cause):
    network = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
    module = stepping(loss, network)
    with pytest.raises(InputError, match=cause) if cause else nullcontext():
        trainer(FairBatch(Y, GROUPS), epochs=3, accumulate_grad_batches=2).fit(module, loader(DATA))
    assert not any(vars(layer)["_forward_pre_hooks"] for layer in module.modules())


def test_inputs_that_each_step_standardises_by_its_own_batch_are_refused_unless_check_is_off():
    def fit(**options):
        module = stepping(lambda module, x, y: bce(module((x - x.mean(0)) / x.std(0)), y))
        run = trainer(FairBatch(Y, GROUPS, **options), epochs=3)
        run.fit(module, loader(TensorDataset(X + 3, Y)))
        return run.global_step

    with pytest.raises(InputError, match="other inputs"):
        fit()
    assert fit(check=False) == 96


@pytest.mark.parametrize(
    "squash",
    [torch.sigmoid, lambda logits: torch.stack([0 * logits, logits], 1).softmax(1)],
    ids=["sigmoid", "softmax"],
)
def test_probabilities_steer_and_are_judged_as_their_logits_are(squash, unvalidated):
    fair = FairBatch(Y, GROUPS, seed=0, val_groups=2, forward=lambda module, batch: squash(module(batch[0])))
    module = Validated()
    trainer(fair).fit(module, loader(DATA), loader(HELD_OUT))
    assert module.seen == unvalidated.seen
    assert logged(module.trainer, expected := by_fairlearn(module)) == pytest.approx(expected, abs=1e-6)


def test_other_scores_that_all_lie_between_0_and_1_are_refused():
    fair = FairBatch(1, 2, forward=lambda module, batch: 1 / (1 + torch.exp(-module(batch[0]))))
    with pytest.raises(InputError, match="hand over the logits"):
        trainer(fair, epochs=1).fit(Logistic(), loader(biased(16384), batch_size=1024))


def test_nothing_that_is_logged_or_stored_names_a_group_of_one():
    groups = ["Manx", *np.array(["f", "m"])[GROUPS[1:]]]
    run = trainer(FairBatch(Y, groups), epochs=1)
    run.fit(Logistic(), loader(DATA))
    run.save_checkpoint("one.ckpt")
    assert "fairbatch/loss/1/f" in run.callback_metrics
    assert "Manx" not in str(run.callback_metrics)
    assert b"Manx" not in Path("one.ckpt").read_bytes()
    resumed = trainer(FairBatch(Y, groups), epochs=2)
    resumed.fit(Logistic(), loader(DATA), ckpt_path="one.ckpt")
    assert resumed.global_step == 64


ORDER = ["none", "mild", "serious", "critical", "fatal"]


class FiveClasses(Logistic):
    def forward(self, features):
        return features + 0 * self.network.bias

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]), batch[1])


@pytest.mark.parametrize("told", ["categorical", "classes", "not"])
def test_the_order_of_the_classes_is_respected_or_refused(told):
    targets, groups = torch.arange(1000) % 5, torch.arange(1000) % 2
    logits = 3 * torch.eye(5)[torch.where((targets == 2) & (groups == 1), 0, targets)]
    names = np.array(ORDER)[targets]
    fair = FairBatch(
        pd.Categorical(names, [*ORDER, "unused"]) if told == "categorical" else names,
        groups,
        positive="serious",
        classes=ORDER if told == "classes" else None,
    )
    run = trainer(fair)
    batches = loader(TensorDataset(logits, targets))
    if told == "not":
        with pytest.raises(InputError, match="'none', 'mild', 'serious', 'critical', 'fatal', but FairBatch takes"):
            run.fit(FiveClasses(), batches)
    else:
        run.fit(FiveClasses(), batches)
        assert run.callback_metrics["fairbatch/opportunity_gap"] == 1


def test_wandb_gets_the_settings_a_table_of_groups_and_a_plot(monkeypatch, tmp_path):
    for variable in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    module, logger = Validated(), WandbLogger()
    with_three_others = torch.where(NUMBERS < 3, 2, GROUPS)
    try:
        trainer(FairBatch(1, with_three_others, "equalized_odds", val_groups=2), logger=logger).fit(
            module, loader(DATA), loader(HELD_OUT)
        )
        assert "equalized_odds" in str(logger.experiment.config) and "max_gap" in str(logger.experiment.config)
    finally:
        wandb.finish()
        wandb.teardown()
    (table,), (picture,) = (
        tmp_path.glob("wandb/offline*/**/groups*.json"),
        tmp_path.glob("wandb/offline*/**/trade_off*.png"),
    )
    content = json.loads(table.read_text())
    groups = pd.DataFrame(content["data"], columns=content["columns"]).query("split == 'validation'")
    assert {row[content["columns"].index("group")] for row in content["data"]} == {"0", "1"}
    assert groups["rows"].sum() == 700 and picture.stat().st_size > 5000
    assert np.ptp(groups["selection_rate"]) == pytest.approx(by_fairlearn(module)["parity_gap"])
