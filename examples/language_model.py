"""Close the parity gap of a language model that offers nothing but ``fit`` and ``predict``.

It fine-tunes a small pretrained model on the Adult census rows, written as sentences. That needs ``transformers`` and
a download of 90 MB, and takes about ten minutes on one CPU core.
"""

import argparse
from collections.abc import Sequence

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

from lightning_fairmeta import Discrimination, EpisodicDataModule, FairBatchClassifier


class Service:
    """Stands in for a provider's fine-tuning interface: examples in, answers out, and no weights or probabilities."""

    def __init__(self, model: str, seed: int) -> None:
        self.model, self.seed = model, seed

    def fit(self, texts: Sequence[str], answers: Sequence[str]) -> "Service":
        torch.manual_seed(self.seed)
        self._answers, self._tokenizer = sorted(set(answers)), AutoTokenizer.from_pretrained(self.model)
        self._network = AutoModelForSequenceClassification.from_pretrained(self.model, num_labels=len(self._answers))
        batches, optimizer = torch.randperm(len(texts)).split(16), torch.optim.AdamW(self._network.parameters(), 1e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, len(batches), anneal_strategy="linear")
        self._network.train()
        for rows in batches:
            labels = torch.tensor([self._answers.index(answers[row]) for row in rows])
            self._network(**self._tokens([texts[row] for row in rows]), labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        self._network.eval()
        return self

    @torch.no_grad()
    def predict(self, texts: Sequence[str]) -> list[str]:
        batches = (self._tokens(texts[start : start + 64]) for start in range(0, len(texts), 64))
        return [self._answers[place] for batch in batches for place in self._network(**batch).logits.argmax(1)]

    def _tokens(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        return self._tokenizer(list(texts), padding=True, return_tensors="pt")


def sentences(rows: pd.DataFrame) -> list[str]:
    return [
        f"{row['sex']}, {row['age']:.0f}, {row['marital-status']}, {row['education']}, "
        f"works {row['hours-per-week']:.0f} hours in {row['occupation']}"
        f"{', has capital gains' if row['capital-gain'] > 5000 else ''}".replace("-", " ")
        for row in rows.to_dict("records")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub's name, or a folder")
    parser.add_argument("--rows", type=int, default=4000, help="to train on, and as many again to test on")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    adult = EpisodicDataModule("adult-occupation")
    people = pd.concat(map(adult.rows_of, adult.describe()["task"])).sample(2 * options.rows, random_state=options.seed)
    train, test = people[: options.rows], people[options.rows :]

    def report(name: str, model: Service | FairBatchClassifier) -> None:
        answers = pd.Series(model.predict(sentences(test)), test.index)
        gap = Discrimination(preds_are="decisions", group_values=["Female", "Male"])(
            answers == ">50K", groups=test["sex"]
        )
        print(f"{name}: accuracy {(answers == test['income']).mean():.3f}, parity gap {gap:.3f}", flush=True)

    service = Service(options.model, options.seed)
    fair = FairBatchClassifier(service, "demographic_parity", positive=">50K", tolerance=0.03, folds=1, max_rounds=5)
    report("With FairBatch", fair.fit(sentences(train), train["income"], groups=train["sex"]))
    report("Without", service.fit(sentences(train), train["income"].tolist()))


if __name__ == "__main__":
    main()
