"""What a W&B run holds, where its files go, and how many processes the command line starts."""

import json
import shlex
from pathlib import Path

import lightning
import pandas as pd
import pytest
import pytorch_lightning
import wandb
import yaml
from pytorch_lightning.accelerators import CPUAccelerator

from lightning_fairmeta import PDFM, FairnessReport, audit, load
from lightning_fairmeta.cli import main
from lightning_fairmeta.reporting import tracking
from tests.helpers import datamodule, sites, two_processes
from tests.tracking.helpers import CONFIGS, assert_full, finished, summary_of, written_runs

DATA = "--data.task site --data.target outcome --data.sensitive sex --data.steps_per_epoch 2 --data.draws 1"
QUIET = "--trainer.enable_progress_bar false --trainer.num_sanity_val_steps 0 --trainer.log_every_n_steps 2"


def fit(options):
    table = Path("sites.csv").resolve()
    sites().to_csv(table, index=False)
    main(["fit", "--data.table", str(table), *shlex.split(f"{DATA} {QUIET} {options}")])


@pytest.mark.slow
def test_a_plain_fit_fills_the_dashboard_resumes_into_its_run_and_can_be_adapted(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_PROJECT", "fair")
    options = f"--config {CONFIGS}/wandb.yaml --trainer.default_root_dir run --seed_everything 3 --ckpt_path last"
    fit(f"{options} --trainer.max_steps 2")
    first = finished()
    summary = first["summary"]
    before_any_run = tracking.build_workspace("team", "fair")
    assert_full(before_any_run, summary)
    assert first["project"] == "fair"
    described = {"method": "DecisionPDFM", "table": "sites.csv", "shots": 10, "seed": 3, "data_seed": 0}
    assert described.items() <= first["config"].items() and str(tmp_path) not in str(first["config"])
    assert summary["val/tasks"]["nrows"] == summary["counts/val/tasks"] == 1
    assert all(key.startswith("counts/") for key in summary if "without" in key or "never" in key)

    fit(f"{options} --trainer.max_steps 4")
    resumed = finished()
    assert resumed["id"] == first["id"]
    assert resumed["summary"]["trainer/global_step"] > summary["trainer/global_step"]

    sites((200,), seed=1).assign(site="new").drop(columns="outcome").to_csv("new.csv", index=False)
    main(["adapt", "run", "--unlabelled", "new.csv", "--out", "site"])
    assert len(load("site").predict(pd.read_csv("new.csv"))) == 200

    # The saved config names neither this run nor its folder, and another bound is another run.
    earlier = "--config run/config.yaml --ckpt_path run --trainer.default_root_dir other"
    main(shlex.split(f"fit {earlier} --model.max_gap 0.2 --trainer.max_steps 5 --trainer.callbacks []"))
    assert finished()["id"] != first["id"] and list(Path("other").rglob("*.ckpt"))


def test_the_sweep_goes_to_the_loggers_project():
    sweep = yaml.safe_load((CONFIGS / "sweep.yaml").read_text())
    assert sweep["project"] == pytorch_lightning.loggers.WandbLogger().name


@pytest.mark.slow
def test_a_fit_and_a_test_in_forked_processes_are_one_whole_run():
    model, data = PDFM(), datamodule(draws=1)
    logger = lightning.pytorch.loggers.WandbLogger()
    run = two_processes(
        lightning.Trainer, strategy="ddp_notebook", logger=logger, callbacks=[FairnessReport()], log_every_n_steps=2
    )
    run.fit(model, data)
    (tested,) = run.test(model, data, verbose=False)
    wandb.finish()
    (folder,) = written_runs()
    summary = summary_of(folder)
    assert summary["test/loss"] == pytest.approx(tested["test/loss"])
    assert {"train/loss", "val/loss", "val/tasks", "test/trade_off"} <= set(summary)
    assert b"tasks_per_batch" in next(folder.glob("*.wandb")).read_bytes()
    assert len(list(folder.glob("files/media/images/*/*.png"))) == 4


def test_a_table_over_wandbs_limit_arrives_whole_in_parts(monkeypatch):
    monkeypatch.setattr(wandb.Table, "MAX_ARTIFACT_ROWS", 10)
    result = audit(sites(), "outcome", sensitive="sex", task="site")
    FairnessReport.log_audit(result, wandb.init())
    summary = finished()["summary"]
    (folder,) = written_runs()
    keys = ["audit/groups_part_1_of_2", "audit/groups_part_2_of_2"]
    parts = [json.loads((folder / "files" / summary[key]["path"]).read_text()) for key in keys]
    assert [len(part["data"]) for part in parts] == [10, 6]
    rows = pd.concat(pd.DataFrame(part["data"], columns=part["columns"]) for part in parts)
    assert rows["selection_rate"].tolist() == result.groups["selection_rate"].tolist()
    (section,) = tracking.build_workspace("team", "project", summary).sections
    assert {*keys, "audit/tasks"} <= {getattr(panel, "table_name", None) for panel in section.panels}


@pytest.mark.parametrize(
    ("options", "environment", "processes"),
    [
        ("", {}, 1),
        ("--trainer.devices 2", {}, 2),
        ("--trainer.strategy ddp", {}, 4),
        ("", {"WORLD_SIZE": "4"}, 4),
        ("--model.network torch.nn.Identity", {}, 4),
    ],
)
def test_the_command_line_takes_one_device_for_the_default_network(options, environment, processes, monkeypatch):
    monkeypatch.setattr(CPUAccelerator, "auto_device_count", staticmethod(lambda: 4))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    sizes = []

    def record(trainer, *_, **__):
        sizes.append(trainer.num_devices)

    # The command line reads the signature of fit, so the launch is replaced.
    monkeypatch.setattr(pytorch_lightning.trainer.call, "_call_and_handle_interrupt", record)
    fit(f"--trainer.accelerator cpu {options}")
    assert sizes == [processes]
