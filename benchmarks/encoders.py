"""Compare a fit through a frozen encoder with a fit on embeddings that were computed beforehand.

    python -m benchmarks.encoders [texts] [images]

The data and the encoders are those of ``examples/encoder.py``. Run nothing else meanwhile.
"""

import argparse
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer, seed_everything
from torch import Tensor, nn

from benchmarks.scale import quieten
from benchmarks.tables import header, row
from lightning_fairmeta import DecisionPDFM, EpisodicDataModule

ROLES = ("task", "label", "group")
STEPS = 2000
BATCH_SIZE = 64


def problem_of(kind: str, **options: Any) -> Any:
    """Return the example's problem, without its new task."""
    folder = Path(__file__).parents[1] / "examples"
    sys.path.insert(0, str(folder))
    problem = runpy.run_path(str(folder / "encoder.py"))[kind](**options)
    sys.path.pop(0)
    return problem._replace(items=[item for item in problem.items if item["task"] != problem.new_task])


@torch.no_grad()
def embed(problem: Any) -> Tensor:
    """Run the encoder as a user would by hand: in batches, with the mean over the tokens or ResNet's own pooling."""
    inputs = [{key: value for key, value in item.items() if key not in ROLES} for item in problem.items]
    parts = []
    for batch in torch.utils.data.DataLoader(inputs, BATCH_SIZE, collate_fn=problem.collate_fn):
        output = problem.encoder.eval()(**batch)
        if "attention_mask" in batch:
            mask = batch["attention_mask"].unsqueeze(-1)
            parts.append((output.last_hidden_state * mask).sum(1) / mask.sum(1))
        else:
            parts.append(output.pooler_output.flatten(1))
    return torch.cat(parts)


def fit(problem: Any, embeddings: Tensor | None, trainer: Trainer) -> DecisionPDFM:
    """Fit on some embeddings or, without them, through the encoder. All processes together take 8 tasks a step."""
    seed_everything(0, verbose=False)
    options: dict[str, Any] = {"test_tasks": 0, "tasks_per_batch": 8 // trainer.num_devices}
    if embeddings is None:
        data = EpisodicDataModule.from_dataset(problem.items, *ROLES, collate_fn=problem.collate_fn, **options)
        model = DecisionPDFM(encoder=problem.encoder)
    else:
        columns = ([item[key] for item in problem.items] for key in ROLES)
        data = EpisodicDataModule.from_dataset(embeddings, *columns, **options)
        model = DecisionPDFM()
    trainer.fit(model, data)
    return model


def largest_difference(first: nn.Module, second: nn.Module) -> float:
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return max(float((one - other).detach().abs().max()) for one, other in pairs)


def _trainer(steps: int = STEPS, **options: Any) -> Trainer:
    return Trainer(
        max_steps=steps,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["texts", "images"], help="texts, images")
    kinds = parser.parse_args().kinds
    quieten()
    header("Items", "One pass", "Fit on embeddings", "Fit with `encoder=`", "Ratio", "Largest difference of a weight")
    for kind in kinds:
        problem = problem_of(kind)
        start = time.perf_counter()
        embeddings = embed(problem)
        one_pass = time.perf_counter() - start
        # The first fit loads the kernel.
        fit(problem, embeddings, _trainer(2))

        models = []
        seconds = []
        for given in (embeddings, None):
            start = time.perf_counter()
            models.append(fit(problem, given, _trainer()).network)
            seconds.append(time.perf_counter() - start)
        times = (f"{value:.0f} s" for value in (one_pass, *seconds))
        ratio = seconds[1] / (one_pass + seconds[0])
        row(f"{len(embeddings):,} {kind}", *times, f"{ratio:.2f}", f"{largest_difference(*models):.0e}")


if __name__ == "__main__":
    main()
