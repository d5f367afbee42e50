"""Fits on two processes, and writes down the collectives of each training step, as torch's dispatcher sees them."""

import json
import os
import sys
from pathlib import Path

import torch
from pytorch_lightning import seed_everything
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_fairmeta.methods.catalogue import METHODS
from tests.helpers import datamodule, trainer


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d" and self.steps:
            self.steps[-1].append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


def count(name):
    seed_everything(0)
    seen = Collectives()
    watch = LambdaCallback(on_train_batch_start=lambda *_: seen.steps.append([]))
    run = trainer(devices=2, strategy="ddp", max_steps=6, log_every_n_steps=3, callbacks=[watch])
    with seen:
        run.fit(model := METHODS[name](), datamodule(steps_per_epoch=20))
    # DDP sends its buffers before the first step, and what follows the last is the end of the run.
    return {"steps": seen.steps[1:-1], "sum": sum(weight.sum().item() for weight in model.parameters())}


if __name__ == "__main__":
    if "without-a-backend" in sys.argv:
        torch.distributed.init_process_group()
    found = {name: count(name) for name in ("PDFM", "DecisionPDFM", "LAFTR")}
    Path(f"rank-{os.environ['LOCAL_RANK']}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
