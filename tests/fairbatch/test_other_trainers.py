import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from lightning_fairmeta import FairBatch
from tests.fairbatch.helpers import biased
from tests.helpers import free_port

pytestmark = pytest.mark.slow


def test_fabric_accelerate_and_transformers_take_every_step_on_two_processes_and_close_the_gap(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [f"--master-port={free_port()}", "-m", "tests.fairbatch.other_trainers"]
    subprocess.run([sys.executable, *launch, *script], check=True, timeout=300)
    for name in ("accelerate", "fabric", "transformers"):
        first, second = (torch.load(f"with_{name}-{rank}.pt", weights_only=False) for rank in (0, 1))
        assert np.shape(first["rows"]) == np.shape(second["rows"]) == (4 * 32, 32), name
        assert all(set(ours).isdisjoint(theirs) for ours, theirs in zip(first["rows"], second["rows"], strict=True))
        assert first["shares"] == second["shares"], name
        assert first["gaps"]["demographic_parity"] < 0.08 and first["gaps"]["accuracy"] > 0.72, name
    assert first["logged"]["eval_fairbatch/parity_gap"] == pytest.approx(first["demographic_parity"], abs=1e-6)


def test_a_transformers_checkpoint_resumes_with_its_shares():
    from tests.fairbatch.other_trainers import with_transformers

    whole = with_transformers()
    resumed = with_transformers("run/checkpoint-128")
    assert resumed["rows"] == whole["rows"][128:]
    assert resumed["shares"] == pytest.approx(whole["shares"])


def test_a_bert_with_a_padding_collator_label_smoothing_and_two_evaluation_sets():
    import datasets
    import transformers

    def rows(count, seed):
        _, labels, groups, _ = biased(count, seed).tensors
        tokens = [
            [1 + int(group), 3 + int(label), 5][: 2 + row % 2]
            for row, (label, group) in enumerate(zip(labels, groups, strict=True))
        ]
        return datasets.Dataset.from_dict({"input_ids": tokens, "label": labels, "sex": groups})

    def collate(items):
        tokens = pad_sequence([torch.tensor(item["input_ids"]) for item in items], batch_first=True)
        others = {
            key: torch.tensor([item[name] for item in items]) for key, name in (("labels", "label"), ("sex",) * 2)
        }
        return {"input_ids": tokens, "attention_mask": tokens > 0} | others

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=6, **sizes))
    arguments = transformers.TrainingArguments(
        "run", learning_rate=0.02, num_train_epochs=2, label_smoothing_factor=0.1, save_strategy="no", use_cpu=True
    )
    sets = {"north": rows(100, 1), "south": rows(100, 2)}
    callback = FairBatch("label", "sex").for_transformers()
    trainer = transformers.Trainer(model, arguments, collate, rows(256, 0), sets, callbacks=[callback])
    trainer.train()
    logged = trainer.evaluate()
    for name, own in sets.items():
        batch = collate(list(own))
        decided = model(batch["input_ids"], batch["attention_mask"]).logits.argmax(1).float()
        expected = abs(decided[batch["sex"] == 0].mean() - decided[batch["sex"] == 1].mean())
        assert logged[f"eval_{name}_fairbatch/parity_gap"] == pytest.approx(expected.item(), abs=1e-6)
