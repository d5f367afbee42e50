"""The callback in projects that were not written for it: named columns, dict batches, samplers and unknown groups."""

import os
import sys
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    WeightedRandomSampler,
    random_split,
)

from lightning_fairmeta import FairBatch
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.dataset_columns import from_dataset, plain_values
from tests.fairbatch.helpers import Logistic, biased, held_out_gaps, loader, trainer

DATA = biased()
X, Y, GROUPS, NUMBERS = DATA.tensors
SEX = np.array(["f", "m"])[GROUPS].tolist()
FRAME = pd.DataFrame({"label": Y.tolist(), "sex": SEX}, index=NUMBERS.flip(0).tolist())


class Images(Dataset):
    """Counts the items that it has decoded."""

    def __init__(self, item=lambda row: {"x": X[row], "label": Y[row]}, **held):
        vars(self).update(held, item=item, decoded=0)

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.decoded += 1
        return self.item(row)


def hugging_face():
    def decode(rows):
        table.decoded += len(rows["sex"])
        return {"x": torch.tensor(rows["x"]), "label": rows["label"]}

    table = datasets.Dataset.from_dict({"x": X.tolist(), "label": Y.tolist(), "sex": SEX}).with_transform(decode)
    table.decoded = 0
    return table


STORES = {
    "a frame": lambda: Images(frame=FRAME),
    "attributes": lambda: Images(lambda row: (X[row], Y[row]), label=Y, sex=np.array(SEX)),
    "a dict of columns": lambda: Images(columns=FRAME.to_dict("list")),
    "Hugging Face": hugging_face,
}


@pytest.mark.parametrize("store", STORES)
def test_a_stored_column_is_read_through_splits_without_decoding_the_rows(store):
    whole = STORES[store]()
    part = Subset(random_split(whole, [400, 112])[0], torch.arange(50, 350))
    rows = [part.dataset.indices[row] for row in range(50, 350)]
    for name in ("label", "sex"):
        assert plain_values("", from_dataset("groups", name, part)) == FRAME[name].iloc[rows].tolist()
    assert whole.decoded <= 10
    joined = Subset(ConcatDataset([whole, part]), [0, 1, 512])
    assert plain_values("", from_dataset("groups", ["sex", "label"], joined)) == [
        (SEX[at], Y[at]) for at in (0, 1, rows[0])
    ]


def test_the_items_count_where_the_stored_column_differs_from_them():
    data = Images(frame=FRAME.assign(label=FRAME["label"].map({0: "no", 1: "yes"})))
    assert from_dataset("targets", "label", Subset(data, [5, 3])) == Y[[5, 3]].tolist() and data.decoded < 20
    shuffled = datasets.Dataset.from_pandas(FRAME).shuffle(seed=0).select(range(99))
    assert from_dataset("groups", "sex", shuffled) == [row["sex"] for row in shuffled]


@pytest.mark.parametrize("name", ["Sex", "no.such_function", "os"])
def test_an_unknown_name_is_refused_with_the_keys(name):
    with pytest.raises(InputError, match=f"groups='{name}' is no column or key.*'x', 'label'"):
        from_dataset("groups", name, Images())


class Network(nn.Linear):
    def forward(self, x, labels=None, scale=1):
        logits = super().forward(x) * scale
        return SimpleNamespace(logits=logits, loss=labels is not None and cross_entropy(logits, labels))


class Wrapper(pl.LightningModule):
    """It has no forward."""

    def __init__(self):
        super().__init__()
        self.model, self.criterion = Network(2, 2), nn.CrossEntropyLoss()

    def training_step(self, batch, batch_idx):
        return self.model(batch["x"], batch["labels"]).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


FORWARDS = {
    "none": None,
    "keywords": lambda self, **inputs: self.model(**inputs),
    "names": lambda self, x, labels: (self.model(x, labels).loss, self.model(x).logits),
    "another name": lambda self, features: {"logits": self.model(features).logits},
    "the batch": lambda self, batch: self.model(batch["x"]),
}


@pytest.mark.filterwarnings("error::lightning_fairmeta.errors.FairMetaWarning")
@pytest.mark.parametrize("forward", FORWARDS)
def test_a_dict_batch_needs_no_forward(forward):
    def fitted(**options):
        torch.manual_seed(0)
        module = type("Module", (Wrapper,), {"forward": FORWARDS[forward]} if FORWARDS[forward] else {})()
        rows = [{"labels": Y[row], "sex": GROUPS[row], "x": X[row], "text": "a"} for row in range(512)]
        trainer(fair := FairBatch("labels", "sex", max_gap=0.5, **options), epochs=1).fit(module, loader(rows))
        return fair.shares

    assert fitted() == fitted(forward=lambda module, batch: module.model(batch["x"]).logits)


def get_groups(data):
    return data.tensors[2]


class Rows(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(DATA)


def test_it_can_be_written_in_a_config(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["fit"])
    (tmp_path / "config.yaml").write_text(f"""
seed_everything: 0
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks:
    - class_path: lightning_fairmeta.FairBatch
      init_args: {{targets: 1, groups: {__name__}.get_groups, criterion: demographic_parity, classes: [0, 1]}}
""")
    run = LightningCLI(Logistic, Rows, args=["fit", "--config", "config.yaml"]).trainer
    trainer(expected := FairBatch(Y, GROUPS, "demographic_parity", seed=0), epochs=1).fit(Logistic(), loader(DATA))
    assert [own.shares for own in run.callbacks if isinstance(own, FairBatch)] == [expected.shares]


@pytest.mark.parametrize("criterion", ["equal_opportunity", "equalized_odds"])
def test_a_weighted_sampler_keeps_its_balance_of_labels_its_length_and_its_weights_within_a_cell(criterion):
    weights = torch.where(Y == 1, 5.0, 1.0) * (NUMBERS % 3)
    batches, module = DataLoader(DATA, 128, sampler=WeightedRandomSampler(weights, 2048)), Logistic()
    trainer(FairBatch(Y, GROUPS, criterion), epochs=4).fit(module, batches)
    drawn = torch.tensor(module.seen).flatten()
    assert len(drawn) == 4 * 2048
    assert Y[drawn].float().mean() == pytest.approx(float((weights * Y).sum() / weights.sum()), abs=0.005)
    counts = drawn.bincount(minlength=512).float()
    never, once, twice = (counts[(weight == NUMBERS % 3) & (Y == 1) & (GROUPS == 1)].mean() for weight in range(3))
    assert never == 0 and twice / once == pytest.approx(2, abs=0.25)


def test_a_sampler_without_replacement_starts_from_the_mix_that_it_really_draws():
    sampler, module = WeightedRandomSampler(torch.where(Y == 1, 9.0, 1.0), 320, replacement=False), Logistic()
    trainer(FairBatch(Y, GROUPS), epochs=2).fit(module, DataLoader(DATA, 32, sampler=sampler))
    expected = np.mean([Y[list(sampler)].float().mean() for _ in range(100)])
    assert Y[torch.tensor(module.seen)].float().mean() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("known", [0.2, 0.8])
@pytest.mark.slow
def test_rows_without_a_group_are_trained_on_and_not_measured_and_the_true_gap_closes(known):
    data, measured = biased(4096), set()
    hidden = torch.rand(4096, generator=torch.Generator().manual_seed(7)) > known
    groups = [None if gone else "fm"[group] for gone, group in zip(hidden, data.tensors[2], strict=True)]

    def forward(module, batch):
        # The check against the training loss scores a training batch.
        measured.update(batch[3].tolist() if not hidden[batch[3]].any() else ())
        return module(batch[0])

    fair, module = FairBatch(data.tensors[1], groups, "demographic_parity", forward=forward), Logistic(0.02)
    (run := trainer(fair, epochs=8)).fit(module, loader(data, batch_size=64))
    drawn = torch.tensor(module.seen).flatten()
    assert len(measured) > 200 and hidden[drawn].float().mean() > 0.2 * (1 - known)
    assert data.tensors[1][drawn].float().mean() == pytest.approx(float(data.tensors[1].float().mean()), abs=0.005)
    assert sum(fair.shares.values()) == pytest.approx(1) and (1, None) in fair.shares
    gap = held_out_gaps(module)["demographic_parity"]
    assert gap < 0.08 and run.callback_metrics["fairbatch/parity_gap"] == pytest.approx(gap, abs=0.08)


def test_150_small_batches_close_most_of_the_parity_gap():
    data, gaps = biased(8192), []
    for callbacks in ([], [FairBatch(1, 2, "demographic_parity")]):
        trainer(*callbacks, max_steps=150).fit(module := Logistic(), loader(data))
        gaps.append(held_out_gaps(module)["demographic_parity"])
    assert gaps[1] < 0.3 * gaps[0]


@pytest.mark.slow
def test_a_pretrained_hugging_face_classifier_gets_fairer_by_one_line():
    import transformers

    from examples.language_model import sentences
    from lightning_fairmeta.datasets.catalogue import read_adult

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        transformers.AutoModel.from_pretrained(name)
    except OSError:
        if os.environ.get("FAIRMETA_REQUIRE_ORACLE"):
            raise
        pytest.skip(f"{name} cannot be downloaded")

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()

        def forward(self, **inputs):
            return self.model(**inputs)

        def training_step(self, batch, batch_idx):
            return self(**batch).loss

        def validation_step(self, batch, batch_idx):
            self.decisions += self(**batch).logits.argmax(1).tolist()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1e-4, fused=True)
            schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, self.trainer.max_steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    people = read_adult("data").dropna()[:2400]
    table = datasets.Dataset.from_dict(
        {"text": sentences(people), "label": (people["income"] == ">50K") * 1, "sex": people["sex"]}
    )
    table = table.map(lambda rows: tokenizer(rows["text"]), batched=True)
    table.set_format("torch", columns=["input_ids", "attention_mask", "label"])
    train, held_out = Subset(table, range(1600)), Subset(table, range(1600, 2400))
    collate = transformers.DataCollatorWithPadding(tokenizer)

    def fitted(*callbacks):
        pl.seed_everything(0)
        module, run = Classifier(), trainer(*callbacks, epochs=1, max_steps=100)
        module.decisions = []
        run.fit(module, loader(train, batch_size=16, collate_fn=collate), DataLoader(held_out, 64, collate_fn=collate))
        rates = pd.Series(module.decisions).groupby(people["sex"].to_numpy()[1600:]).mean()
        accuracy = np.mean(np.array(module.decisions) == (people["income"] == ">50K")[1600:])
        return np.ptp(rates), accuracy, np.mean(module.decisions), run.callback_metrics

    # A plain fit's gap is about that of the labels.
    before = np.ptp((people["income"] == ">50K").groupby(people["sex"]).mean())
    gap, accuracy, rate, logged = fitted(FairBatch("label", "sex", "demographic_parity", val_groups="sex"))
    assert gap < before / 2 and accuracy > 0.75 and rate > 0.05, (before, gap, accuracy, rate)
    # Only the half of the rows that did not steer is logged.
    assert logged["fairbatch/val/parity_gap"] == pytest.approx(gap, abs=float(logged["fairbatch/val/gap_error"]))
    assert logged["fairbatch/val/accuracy"] == pytest.approx(accuracy, abs=0.03)
