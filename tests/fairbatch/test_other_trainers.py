import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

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
