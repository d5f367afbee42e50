"""Meta-train DecisionPDFM on texts or images, with a frozen pretrained encoder.

The texts are the Adult census rows, written as sentences, and each occupation is a task. The images are scikit-learn's
handwritten digits, with made-up tasks and groups. This needs ``transformers`` and a download of about 100 MB.
"""

import argparse
import time
from typing import Any, NamedTuple

import pandas as pd
import torch
from language_model import sentences
from pytorch_lightning import Trainer, seed_everything
from sklearn.datasets import load_digits
from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding

from lightning_fairmeta import DecisionPDFM, EpisodicDataModule


class Problem(NamedTuple):
    """Items with the keys ``task``, ``label`` and ``group``, beside those that the encoder takes."""

    encoder: torch.nn.Module
    items: list[dict[str, Any]]
    new_task: str
    collate_fn: Any = None


def texts(rows: int = 12_000, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> Problem:
    adult = EpisodicDataModule("adult-occupation")
    people = pd.concat(map(adult.rows_of, adult.describe()["task"])).sample(rows, random_state=0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    items = [
        {**tokenizer(text), "task": row["occupation"], "label": int(row["income"] == ">50K"), "group": row["sex"]}
        for text, row in zip(sentences(people), people.to_dict("records"), strict=True)
    ]
    return Problem(AutoModel.from_pretrained(model), items, "Sales", DataCollatorWithPadding(tokenizer))


def images(rows: int = 1797, model: str = "microsoft/resnet-50") -> Problem:
    """The label says whether a digit is 5 or more. The group is the ink, which is more often red for those."""
    digits = load_digits()
    grey = torch.tensor(digits.images[:rows, None], dtype=torch.float32) / 16
    enlarged = torch.nn.functional.interpolate(grey, size=64, mode="bilinear")
    lots = torch.rand(rows, generator=torch.Generator().manual_seed(0))
    items = []
    for row, (image, digit) in enumerate(zip(enlarged, digits.target, strict=False)):
        is_red = lots[row] < (0.6 if digit >= 5 else 0.4)
        ink = torch.tensor([1.0, 0.2, 0.2] if is_red else [0.2, 0.2, 1.0])
        roles = {"task": f"site-{row % 6}", "label": int(digit >= 5), "group": "red" if is_red else "blue"}
        items.append({"pixel_values": 4 * image * ink[:, None, None] - 2} | roles)
    return Problem(AutoModel.from_pretrained(model), items, "site-0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=["texts", "images"], default="texts")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()

    problem = texts() if options.kind == "texts" else images()
    earlier = [item for item in problem.items if item["task"] != problem.new_task]
    new = [item for item in problem.items if item["task"] == problem.new_task]

    began = time.perf_counter()
    seed_everything(0)
    data = EpisodicDataModule.from_dataset(
        earlier, tasks="task", targets="label", groups="group", collate_fn=problem.collate_fn, test_tasks=0
    )
    model = DecisionPDFM(encoder=problem.encoder)
    trainer = Trainer(max_steps=options.steps, devices=options.devices, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    if trainer.is_global_zero:
        print(f"The fit took {time.perf_counter() - began:.0f} s.")
        half = len(new) // 2
        site = model.adapt(new[:20], unlabelled=new[20:half])
        print(site.evaluate(new[half:]))


if __name__ == "__main__":
    main()
