"""A command or a ``save`` replaces its own earlier output, and nothing else."""

import codecs
import contextlib
import json
import os
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pytorch_lightning.loggers import CSVLogger

from lightning_fairmeta import FairnessReport, TaskCorrection, audit, compare, load
from lightning_fairmeta.cli import main
from tests.helpers import datamodule, sites, trainer
from tests.release import files, runs
from tests.release.record import STORED
from tests.rollout.helpers import adapt_all, fit, fitted, new_sites

LATER = new_sites(seed=2, labelled=300)
CORRECT = "correct --data.task site --data.target outcome --data.sensitive sex --data.test_tasks 0 --score_column skill"
AUDIT = "audit later.csv --decision outcome --sensitive sex --task site"
# The start of each file of an audit, as release 0.3.0 wrote it.
RELEASED_AUDIT = {
    "audit.html": """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Fairness audit</title>
<style>
  body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;""",
    "tasks.csv": "task,attribute,rows,unknown_rows,gap\n",
    "groups.csv": "task,attribute,group,rows,selected\n",
    "drift.csv": "task,column,rows_that,share_before\n",
}


def fairmeta(command):
    main(shlex.split(command))


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("outputs")):
        sites((200,) * 8).to_csv("training.csv", index=False)
        LATER.to_csv("later.csv", index=False)
        LATER.assign(prediction="yes", score=0.5).to_csv("vendor.csv", index=False)
        for name in ("new-0", "new-1"):
            LATER[LATER["site"] == name].to_csv(f"{name}.csv", index=False)
        fitted("TaskCorrection").save("fair")
        fit(TaskCorrection("skill", max_gap=0.03), datamodule(sites((200,) * 8))).save("other")
        models = adapt_all(fitted("TaskCorrection"), new_sites())
        models.save("sites")
        models["new-0"].save("site")
        Path("theirs").mkdir()
        for name in ("audit.html", "model.json", "model.onnx", "report.html"):
            Path("theirs", name).write_text("<!doctype html><title>Fairness audit</title>")
        return Path.cwd()


@pytest.fixture(autouse=True)
def folder(isolated, prepared):
    shutil.copytree(prepared, Path.cwd(), dirs_exist_ok=True)


@pytest.mark.parametrize(
    "command",
    [
        "predict sites later.csv --out training.csv",
        "predict sites later.csv --out vendor.csv",
        "predict sites later.csv --out theirs/model.onnx",
        "export site --out theirs/model.onnx",
        "adapt other new-0.csv --out site",
        "adapt fair new-1.csv --out site",
        "adapt fair new-0.csv --out sites",
        "adapt fair new-0.csv --out other",
        "adapt fair new-0.csv --out theirs",
        "adapt other new-0.csv --each_task --out sites",
        "adapt fair new-0.csv --each_task --out site",
        f"{CORRECT} --data.table training.csv --out site",
        f"{AUDIT} --out theirs",
    ],
)
def test_a_command_replaces_something_else_only_when_told_to(command, capsys):
    before = contents()
    with pytest.raises(SystemExit, match="2"):
        fairmeta(command)
    assert "--overwrite" in capsys.readouterr().err
    assert contents() == before
    fairmeta(f"{command} --overwrite")
    assert contents() != before


@pytest.mark.parametrize(
    "command",
    [
        "predict sites later.csv --out later.csv",
        "predict sites later.csv --out link.csv",
        "predict sites later.csv --out {weights}",
        "export sites --task new-0 --out {weights}",
        "adapt fair new-0.csv --out fair",
        "audit theirs/groups.csv --decision outcome --sensitive sex --out theirs",
    ],
)
def test_and_never_its_own_input(command):
    Path("link.csv").symlink_to("later.csv")
    shutil.copy("later.csv", "theirs/groups.csv")
    before = contents()
    with pytest.raises(SystemExit, match="2"):
        fairmeta(command.format(weights=next(Path("sites").glob("weights*"))) + " --overwrite")
    assert contents() == before


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("predict site new-0.csv --out p.csv --keep outcome", "predict sites later.csv --out p.csv --keep outcome"),
        ("predict sites later.csv --out p.csv --keep '[site,sex]'", "predict site new-0.csv --out p.csv"),
        ("export site --out site.onnx", "export sites --task new-1 --out site.onnx"),
        ("adapt fair new-0.csv --out site", "adapt fair --unlabelled new-0.csv --out site"),
        ("audit sites later.csv", f"{AUDIT} --title 'Next <month>'"),
    ],
)
def test_a_job_that_runs_again_replaces_its_output(first, second):
    fairmeta(first)
    before = contents()
    fairmeta(second)
    assert contents() != before
    fairmeta(first)


@pytest.mark.slow
def test_a_correction_replaces_only_one_of_its_own_table_and_settings():
    fit(TaskCorrection("skill"), datamodule(sites((200,) * 8))).save("fair")
    for other in (load("other"), fit(TaskCorrection("skill"), datamodule(sites((200,) * 8, seed=1)))):
        with pytest.raises(ValueError, match="overwrite=True"):
            other.save("fair")


def test_no_site_is_lost_to_a_save_of_fewer_or_to_a_stray_row():
    before = load("sites").predict_proba(LATER)
    one = adapt_all(fitted("TaskCorrection"), "new-0.csv")
    for fewer in (one, one["new-0"]):
        with pytest.raises(ValueError, match="overwrite=True"):
            fewer.save("sites")

    stray = LATER[LATER["site"] == "new-1"][:1]
    pd.concat([new_sites((500,), seed=3), stray]).to_csv("update.csv", index=False)
    fairmeta("adapt fair update.csv --each_task --out sites")
    unchanged = (load("sites").predict_proba(LATER) == before).groupby(LATER["site"]).all()
    assert unchanged.to_dict() == {"new-0": False, "new-1": True, "new-2": True}


def test_a_damaged_model_may_be_any_and_stays():
    Path("sites/model.json").write_text(Path("sites/model.json").read_text().replace("new-2", "renamed"))
    with pytest.raises(ValueError, match="damaged.*overwrite=True"):
        adapt_all(fitted("TaskCorrection"), new_sites()).save("sites")


def reverse_keys(folder):
    path = Path(folder, "model.json")
    reordered = json.loads(path.read_bytes(), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    path.write_text(json.dumps(reordered, indent="\t"), encoding="utf-8-sig")


def test_a_description_that_was_formatted_anew_is_the_same_model():
    before = load("sites").predict_proba(LATER)
    reverse_keys("sites")
    assert load("sites").predict_proba(LATER).equals(before)
    fairmeta("adapt fair new-0.csv --each_task --out sites")
    others = LATER["site"] != "new-0"
    assert load("sites").predict_proba(LATER)[others].equals(before[others])


@pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
@pytest.mark.parametrize("name", ["scores", "scores-classes", "PDFM-classes"])
@pytest.mark.slow
def test_so_is_one_of_format_2(name):
    shutil.copytree(STORED / "0.3.0" / f"{name}-tasks", "old")
    before = files.figures(name, load("old"))
    reverse_keys("old")
    runs.assert_figures(files.figures(name, load("old")), before, 0)


@pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
@pytest.mark.slow
def test_the_models_of_an_earlier_release_are_replaced_by_the_same_steps():
    for name in ("scores", "scores-task", "scores-tasks", "PDFM", "DecisionPDFM-demographic_parity"):
        shutil.copytree(STORED / "0.3.0" / name, name)
    models = files.adapt_all("scores", load("scores"))
    models.save("scores-tasks")
    with pytest.raises(ValueError, match="another task"):
        models["new-1"].save("scores-task")
    models["new-0"].save("scores-task")
    files.fit("scores")[0].save("scores")
    for name in ("PDFM", "DecisionPDFM-demographic_parity"):
        model = runs.METHODS[name].func.load_from_checkpoint(STORED / "0.3.0" / f"{name}.ckpt", weights_only=True)
        runs.adapt(model).save(name)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_an_audit_replaces_that_of_an_earlier_release_and_leaves_the_users_files(mark):
    Path("audit").mkdir()
    for name, start in (RELEASED_AUDIT | {"notes.txt": "mine"}).items():
        Path("audit", name).write_bytes(mark + start.encode())
    fairmeta(AUDIT)
    assert names_in("audit") == ["audit.html", "groups.csv", "notes.txt", "overall.csv", "tasks.csv"]
    assert len(pd.read_csv("audit/tasks.csv")) == 3
    Path("audit/drift.csv").write_text("mine")
    fairmeta(AUDIT)
    assert Path("audit/drift.csv").read_text() == "mine"


@pytest.mark.parametrize(("call", "failing"), [("fsync", 1), ("fsync", 4), ("replace", 2), ("replace", 7)])
def test_an_audit_that_cannot_be_saved_leaves_all_of_the_old_one(call, failing, monkeypatch):
    audit(LATER, "outcome", sensitive="sex").save("audit")
    before = contents()
    calls = iter(range(1, 99))
    real = getattr(os, call)

    def full_disk(*arguments):
        if next(calls) == failing:
            raise OSError("No space left on device")
        real(*arguments)

    monkeypatch.setattr(os, call, full_disk)
    with pytest.raises(OSError, match="No space"):
        audit(LATER, "outcome", sensitive="sex", task="site").save("audit")
    assert contents() == before
    assert len(names_in("audit")) == 4


def test_the_target_of_a_link_is_written():
    Path("shared").mkdir()
    Path("audit").mkdir()
    links = {"p.csv": "predictions.csv", "audit/audit.html": "index.html", "one": "model"}
    for link, target in links.items():
        Path(link).symlink_to(Path("shared", target).absolute())
    for _ in range(2):
        fairmeta("predict sites later.csv --out p.csv")
        fairmeta(AUDIT)
        load("site").save("one")
    assert all(Path(link).is_symlink() for link in links)
    assert names_in("shared") == sorted(links.values())
    assert len(pd.read_csv("shared/predictions.csv")) == len(LATER)


@pytest.mark.slow
def test_a_report_and_a_comparison_refuse_somebody_elses_file_before_their_work():
    def test(**options):
        run = trainer(logger=CSVLogger(".", "logs", "mine"), callbacks=[FairnessReport(**options)])
        return run.test(fitted("PDFM"), datamodule(sites((200,) * 8), draws=1), verbose=False)

    assert test() == test()
    Path("logs/mine/test-trade_off.png").write_text("mine")
    with pytest.raises(ValueError, match="test-trade_off.png.*overwrite=True"):
        test()
    with pytest.raises(ValueError, match="report.html.*overwrite=True"):
        compare(datamodule(), out="theirs")
    assert not Path("theirs/runs").exists()


@pytest.mark.parametrize("command", ["predict sites {} --out p.csv", "adapt fair {} --each_task --out again"])
def test_the_way_past_a_check_is_named_as_a_flag(command, capsys):
    LATER.assign(skill=100 * LATER["skill"]).to_csv("percent.csv", index=False)
    before = contents()
    with pytest.raises(SystemExit, match="2"):
        fairmeta(command.format("percent.csv"))
    assert "--check false" in capsys.readouterr().err
    assert contents() == before
    fairmeta(command.format("percent.csv --check false"))
    assert contents() != before


@pytest.mark.slow
def test_a_correction_takes_its_aim_from_the_config_of_a_fit_unless_a_flag_sets_it():
    Path("fit.yaml").write_text("model: {init_args: {criterion: equal_opportunity, max_gap: 0.05, hidden: [4]}}")
    fairmeta(f"{CORRECT} --data.table training.csv --config fit.yaml --max_gap 0.02 --out configured")
    assert (load("configured").aim.criterion, load("configured").aim.max_gap) == ("equal_opportunity", 0.02)
