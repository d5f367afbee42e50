"""Real offline W&B runs, and the other loggers."""

import base64
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
import wandb
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_fairmeta import PDFM, FairBatch, FairnessReport, audit, compare
from lightning_fairmeta.reporting import panels, plots, tracking
from tests.helpers import datamodule, sites, trainer
from tests.tracking.helpers import FOLDERS, assert_full, summary_of, written_runs

SCRIPT = """
import sys, wandb
from pytorch_lightning.loggers import WandbLogger
from tests.test_reporting import run_with
run_with(WandbLogger(), devices=2, strategy="ddp")
wandb.finish()
"""


@pytest.fixture(autouse=True)
def own_wandb_folders(monkeypatch, tmp_path):
    for variable in FOLDERS:
        monkeypatch.setenv(variable, str(tmp_path))
    yield
    wandb.teardown()


def run_with(logger, **options):
    callbacks, model, data = [FairBatch(), FairnessReport(checkpoint=True)], PDFM(), datamodule()
    run = trainer(
        logger=logger, callbacks=callbacks, max_steps=8, log_every_n_steps=2, enable_checkpointing=True, **options
    )
    run.fit(model, data)
    return run, run.test(model, data, verbose=False)[0]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_offline_run_fills_its_workspace_and_holds_no_row(processes, monkeypatch):
    if processes == 1:
        run_with(WandbLogger())
        wandb.finish()
    else:
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
        Path("script.py").write_text(SCRIPT)
        subprocess.run([sys.executable, "script.py"], check=True, timeout=240)
    (folder,) = written_runs()
    # After so few steps, FairBatch logs NaN for its gaps.
    logged = {key: value for key, value in summary_of(folder).items() if str(value).lower() != "nan"}
    assert_full(tracking.build_workspace("team", "project", logged), logged)

    (table,) = folder.glob("files/media/table/test/*.json")
    assert len(json.loads(table.read_text())["data"]) == 2
    content = b"".join(path.read_bytes() for path in [table, *folder.glob("*.wandb")])
    assert b"model.ckpt" in content
    assert not any(str(value)[:9].encode() in content for value in sites()["skill"])


@pytest.mark.slow
def test_an_audit_of_the_test_tasks_goes_to_wandb_or_to_the_loggers_folder():
    table = sites((200,) * 8).assign(band=[1, 2, 2, 1] * 400)
    model, data = PDFM(), datamodule(table, drop="band")
    trainer().fit(model, data)
    for logger in (WandbLogger(), CSVLogger("logs")):
        (run := trainer(logger=logger, callbacks=[FairnessReport(audit=["sex", "band"], min_cell=0)])).test(model, data)
    scored = pd.concat(run.predict(model, data)).join(table, on="index")
    expected = audit(
        scored, None, None, ["sex", "band"], "site", "outcome", score_column="score", threshold=0.5, min_cell=0
    )
    FairnessReport.log_audit(expected, wandb.run)
    wandb.finish()
    written = pd.read_csv(Path(run.log_dir) / "test-audit" / "groups.csv")
    pd.testing.assert_frame_equal(written, expected.groups.astype({"group": str}), check_dtype=False)
    (folder,) = written_runs()
    assert {f"test/audit/{name}" for name in ("groups", "tasks", "drift", "page")} <= set(summary_of(folder))
    for prefix in ("test/audit", "audit"):
        logged = json.loads(next(folder.glob(f"files/media/table/{prefix}/groups*.json")).read_text())
        pd.testing.assert_frame_equal(
            pd.DataFrame(logged["data"], columns=logged["columns"]), written, check_dtype=False
        )
    with pytest.raises(ValueError, match="no column 'race' for audit="):
        trainer(callbacks=[FairnessReport(audit="race")]).fit(PDFM(), data)


@pytest.mark.slow
def test_by_default_wandb_gets_no_checkpoint_and_no_figure_of_a_small_group():
    table = sites((200,) * 8)
    table.loc[table["site"] == "site-0", "sex"] = ["f"] + ["m"] * 199
    data = datamodule(table, val_tasks=["site-0", "site-1"], test_tasks=0)
    trainer(logger=WandbLogger(), callbacks=[FairnessReport()], enable_checkpointing=True).fit(PDFM(), data)
    FairnessReport.log_audit(audit(table, "outcome", sensitive="sex", task="site"), wandb.run)
    wandb.finish()
    (folder,) = written_runs()
    assert b"model.ckpt" not in next(folder.glob("*.wandb")).read_bytes()

    def logged(pattern):
        content = json.loads(next(folder.glob(f"files/media/table/{pattern}*.json")).read_text())
        return pd.DataFrame(content["data"], columns=content["columns"]).set_index("task")

    assert logged("val/tasks")[["accuracy", "parity_gap"]].isna().all(axis=1).to_dict() == {
        "site-0": True,
        "site-1": False,
    }
    assert logged("audit/groups")["selection_rate"].isna().tolist() == [True] + [False] * 15


@pytest.mark.slow
def test_compare_logs_its_runs_as_one_group_with_their_table():
    sites().to_csv("clinics.csv", index=False)
    results = compare(datamodule("clinics.csv", draws=1), [], folds=2, folds_run=1, workers=1, wandb_project="trial")
    folders = written_runs()
    for folder in folders:
        assert re.search(rb'(?s)table.{1,20}"clinics\.csv"', next(folder.glob("*.wandb")).read_bytes())
    groups = {re.search(rb"compare-[0-9a-f]{8}", next(own.glob("*.wandb")).read_bytes())[0] for own in folders}
    assert len(groups) == 1
    assert sorted(summary_of(own)["test/accuracy"] for own in folders) == pytest.approx(sorted(results["accuracy"]))


def test_other_loggers_get_the_same_scalars_and_the_report_goes_to_their_folder(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    loggers = [CSVLogger("csv"), TensorBoardLogger("board", default_hp_metric=False)]
    run, tested = run_with(loggers)
    columns = set(pd.read_csv(f"{loggers[0].log_dir}/metrics.csv")) - {"step"}
    assert columns == set(EventAccumulator(loggers[1].log_dir).Reload().Tags()["scalars"])
    assert panels.KEYS_OF_A_PLAIN_FIT - columns == {"val/tasks", "val/task_gaps", "val/trade_off"}
    assert pd.read_csv(f"{run.log_dir}/test-tasks.csv")["parity_gap"].mean() == pytest.approx(tested["test/parity_gap"])
    assert Path(run.log_dir, "test-trade_off.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_holds_names_of_any_script_as_text():
    names = ["北京", "とうきょう", "<b>$x$ & co", "bell\x07"]
    address = plots.as_address(plots.task_gaps(pd.DataFrame({"PDFM": [0.1, 0.2, 0.3, 0.4]}, names), ["PDFM"]))
    drawing = ElementTree.fromstring(base64.b64decode(address.partition(",")[2]))
    assert {*names[:3], "bell "} <= {part.text for part in drawing.iter()}


@pytest.mark.filterwarnings("error:Glyph")
def test_a_picture_takes_a_letter_from_another_font_where_the_usual_one_lacks_it():
    # One of the fonts that matplotlib brings has this Japanese letter.
    plots.trade_off(pd.DataFrame({"parity_gap": [0.1], "accuracy": [0.8]}, ["の"])).savefig(io.BytesIO())
