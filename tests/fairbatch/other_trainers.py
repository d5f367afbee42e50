"""The manual's lines for Fabric, Accelerate and Hugging Face's Trainer. Each process stores what it did."""

import os

import torch
from accelerate import Accelerator
from lightning_fabric import Fabric
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader

from lightning_fairmeta import FairBatch, FairBatchSampler
from tests.fairbatch.helpers import biased, columns, held_out_gaps

DATA, EPOCHS = biased(2048), 4


def train(model, optimizer, loader, sampler, backward):
    seen = []
    for _ in range(EPOCHS):
        for features, targets, _, rows in loader:
            optimizer.zero_grad()
            backward(binary_cross_entropy_with_logits(model(features).squeeze(1), targets.float()))
            optimizer.step()
            sampler.step(model, loader)
            seen.append(rows.tolist())
    return {"rows": seen, "shares": sampler.shares, "gaps": held_out_gaps(lambda rows: model(rows).squeeze(1))}


def project():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    sampler = FairBatchSampler(**columns(DATA), batch_size=32, criterion="demographic_parity")
    return model, torch.optim.Adam(model.parameters(), 0.03), DataLoader(DATA, batch_sampler=sampler), sampler


def with_accelerate():
    accelerator = Accelerator(cpu=True)
    *parts, sampler = project()
    return train(*accelerator.prepare(*parts), sampler, accelerator.backward)


def with_fabric():
    fabric = Fabric(accelerator="cpu", devices=int(os.environ.get("WORLD_SIZE", 1)))
    fabric.launch()
    model, optimizer, loader, sampler = project()
    loader = fabric.setup_dataloaders(loader, use_distributed_sampler=False)
    return train(*fabric.setup(model, optimizer), loader, sampler, fabric.backward)


class Scorer(nn.Linear):
    def forward(self, features, row=None, labels=None):
        logits = super().forward(features).squeeze(1)
        if labels is None:
            return {"logits": logits}
        self.seen += [row.tolist()] * self.training
        return {"loss": binary_cross_entropy_with_logits(logits, labels.float()), "logits": logits}


def as_table(data):
    import datasets

    names = ("features", "label", "sex", "row")
    return datasets.Dataset.from_dict({name: part.tolist() for name, part in zip(names, data.tensors, strict=True)})


def with_transformers(checkpoint=None):
    import transformers

    torch.manual_seed(0)
    model = Scorer(2, 1)
    model.seen = []
    fair = FairBatch("label", "sex", "demographic_parity")
    arguments = transformers.TrainingArguments(
        "run",
        per_device_train_batch_size=32,
        per_device_eval_batch_size=256,
        num_train_epochs=EPOCHS,
        learning_rate=0.06,
        save_strategy="epoch",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=as_table(DATA),
        eval_dataset=as_table(biased(500, seed=5)),
        callbacks=[fair.for_transformers()],
    )
    trainer.train(checkpoint)

    def scores(features):
        return model(features)["logits"]

    logged = trainer.evaluate()
    validated = held_out_gaps(scores, biased(500, seed=5))
    return {"rows": model.seen, "shares": fair.shares, "gaps": held_out_gaps(scores), "logged": logged} | validated


if __name__ == "__main__":
    for run in (with_accelerate, with_fabric, with_transformers):
        torch.save(run(), f"{run.__name__}-{os.environ['RANK']}.pt")
