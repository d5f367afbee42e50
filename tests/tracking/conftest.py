import pytest
import wandb

from tests.tracking.helpers import FOLDERS


@pytest.fixture(autouse=True)
def own_wandb_folders(isolated, monkeypatch, tmp_path):
    for variable in FOLDERS:
        monkeypatch.setenv(variable, str(tmp_path))
    yield
    wandb.teardown()
