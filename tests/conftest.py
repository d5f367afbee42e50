import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.reference.oracle import import_learn2learn

# Looking for its doctests would register the emulated device in every process.
collect_ignore = ["devices/emulator.py"]
pytest.register_assert_rewrite("tests.tools.trials", "tests.tracking.helpers")
os.environ.update(MPLBACKEND="Agg", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
# Tests run side by side, and some fork, which OpenMP's threads do not survive.
torch.set_num_threads(1)
# A forked child that collected its parent's garbage, such as an ONNX session, would wait for threads that it lacks.
os.register_at_fork(after_in_child=gc.freeze)


def pytest_configure(config):
    """With several GPUs, or inside a job, a Trainer would start pytest again or wait for the job's other tasks."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TORCHELASTIC_")) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK"):
            del os.environ[name]
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    """Lightning's Tuner collects garbage often, and need not search all that was imported each time."""
    gc.collect()
    gc.freeze()
    # The many short-lived frames of pandas would otherwise start a collection all the time.
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and pytest -m gpu")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run in an empty folder with a fixed seed, and undo what Lightning writes into the environment."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    before = os.environ.copy()
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def learn2learn():
    if find_spec("learn2learn") is None and not os.environ.get("FAIRMETA_REQUIRE_ORACLE"):
        pytest.skip("learn2learn is not installed; make test builds it")
    return import_learn2learn()


@pytest.fixture
def data_folder():
    if not os.environ.get("FAIRMETA_DATA"):
        pytest.skip("FAIRMETA_DATA does not name a folder with the publishers' files")
    return Path(os.environ["FAIRMETA_DATA"])
