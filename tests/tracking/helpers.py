"""Reading offline runs and workspaces."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
from packaging.version import Version

CONFIGS = Path(__file__).parents[2] / "configs"
FOLDERS = ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR")


def written_runs(folder="."):
    """The folders of the offline runs. W&B's service may still be writing them when ``finish`` has returned."""
    wandb.teardown()
    return sorted(Path(folder).glob("wandb/offline-run-*"))


def summary_of(folder):
    if Version(wandb.__version__) < Version("0.32"):
        pytest.skip("The run was written, but this wandb has no command that reads it back")
    # Without --keys it gives only the first hundred.
    command = [sys.executable, "-m", "wandb", "leet", "summary", "--keys", "*", str(folder)]
    return json.loads(subprocess.check_output(command))["summary"]


def finished():
    """Finish the open run, and give its ID, project, config and last value of each key."""
    run = wandb.run
    summary = {key: run.summary[key] for key in run.summary.keys()}  # noqa: SIM118
    record = {"id": run.id, "project": run.project, "config": dict(run.config), "summary": summary}
    run.finish()
    return record


def patterns_of(workspace):
    """Give a regular expression for each key that a panel needs."""
    patterns = []
    for panel in (panel for section in workspace.sections for panel in section.panels):
        if getattr(panel, "metric_regex", None):
            patterns.append(panel.metric_regex)
        for field in ("x", "y", "metrics", "media_keys", "table_name"):
            named = getattr(panel, field, None) or []
            keys = named if isinstance(named, list) else [named]
            patterns += [re.escape(getattr(key, "name", key)) for key in keys]
    return patterns


def assert_full(workspace, summary):
    """Every panel has data, and every gap has a panel."""
    patterns = patterns_of(workspace)
    keys = [key for key, value in summary.items() if str(value).lower() != "nan"]
    gaps = [key for key in keys if "gap" in key and not key.startswith("counts/")]
    assert gaps
    assert [pattern for pattern in patterns if not any(re.fullmatch(pattern, key) for key in keys)] == []
    assert [key for key in gaps if not any(re.fullmatch(pattern, key) for pattern in patterns)] == []
