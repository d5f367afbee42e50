"""Meta-train DecisionPDFM on the Adult census rows, written as sentences, with a frozen pretrained encoder.

Each occupation is a task, and "Sales" is the new one. This needs ``transformers`` and a download of 90 MB.
"""

import argparse
import time

import pandas as pd
from language_model import sentences
from pytorch_lightning import Trainer, seed_everything
from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding

from lightning_fairmeta import DecisionPDFM, EpisodicDataModule

NEW_TASK = "Sales"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub's name, or a folder")
    parser.add_argument("--rows", type=int, default=12000)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()

    adult = EpisodicDataModule("adult-occupation")
    people = pd.concat(map(adult.rows_of, adult.describe()["task"])).sample(options.rows, random_state=0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    items = [
        {**tokenizer(text), "label": int(person["income"] == ">50K"), "sex": person["sex"], "job": person["occupation"]}
        for text, person in zip(sentences(people), people.to_dict("records"), strict=True)
    ]
    earlier = [item for item in items if item["job"] != NEW_TASK]
    new = [item for item in items if item["job"] == NEW_TASK]

    began = time.perf_counter()
    seed_everything(0)
    data = EpisodicDataModule.from_dataset(
        earlier,
        tasks="job",
        targets="label",
        groups="sex",
        features=["input_ids", "attention_mask"],
        collate_fn=DataCollatorWithPadding(tokenizer),
        test_tasks=0,
    )
    model = DecisionPDFM(encoder=AutoModel.from_pretrained(options.model))
    Trainer(max_steps=options.steps, devices=options.devices, logger=False, enable_checkpointing=False).fit(model, data)
    print(f"The fit took {time.perf_counter() - began:.0f} s.")

    half = len(new) // 2
    site = model.adapt(new[:20], unlabelled=new[20:half])
    print(site.evaluate(new[half:]))


if __name__ == "__main__":
    main()
