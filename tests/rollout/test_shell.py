"""The roll-out from the shell."""

import contextlib
import multiprocessing
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from lightning_fairmeta import TaskCorrection, audit, load
from lightning_fairmeta.cli import main
from tests.helpers import datamodule
from tests.rollout.helpers import HOSTILE, adapt_all, fit, fitted, new_sites

LATER = new_sites((400,) * 3, seed=2).reset_index(drop=True)


def fairmeta(command):
    main(shlex.split(command))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def rolled_out(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("rolled-out")):
        fitted("TaskCorrection").save("fair")
        fit(TaskCorrection("skill", max_gap=0.03), datamodule()).save("other")
        new_sites().to_csv("new.csv", index=False)
        LATER.to_csv("later.csv", index=False)
        LATER.query("site != 'new-0'").to_csv("others.csv", index=False)
        fairmeta("adapt fair new.csv --each_task --out sites")
        return Path.cwd()


@pytest.fixture(autouse=True)
def files(isolated, rolled_out):
    shutil.copytree(rolled_out, Path.cwd(), dirs_exist_ok=True)


def test_an_update_replaces_only_the_tasks_in_its_rows(capsys):
    before = load("sites").predict_proba(LATER)
    assert before.equals(adapt_all(fitted("TaskCorrection"), "new.csv").predict_proba(LATER))
    new_sites((500, 100), seed=5, names=["NEW-1", "other"]).drop(columns="outcome").to_csv("update.csv", index=False)
    fairmeta("adapt fair update.csv --each_task --out sites")
    assert "Saved 2 models. Replaced 'NEW-1'. Kept 2 others." in capsys.readouterr().out
    after, updated = load("sites"), LATER["site"] == "new-1"
    assert list(after) == ["new-0", "NEW-1", "new-2", "other"]
    assert after.predict_proba(LATER)[~updated].equals(before[~updated])
    expected = adapt_all(fitted("TaskCorrection"), "update.csv").predict_proba(LATER[updated])
    assert after.predict_proba(LATER)[updated].equals(expected) and not expected.equals(before[updated])


def test_an_update_whose_rows_can_show_no_gap_keeps_the_earlier_model(capsys):
    before = load("sites").predict_proba(LATER)
    LATER.query("site == 'new-1'").query("sex == 'f'").to_csv("update.csv", index=False)
    fairmeta("adapt fair update.csv --each_task --out sites")
    printed = capsys.readouterr()
    assert "the earlier model stays" in printed.err and "Saved 0 models. Kept 3 others." in printed.out
    assert load("sites").predict_proba(LATER).equals(before)


def test_updates_at_the_same_time_lose_no_task():
    context, names = multiprocessing.get_context("fork"), [f"other-{number}" for number in range(6)]
    for name in names:
        new_sites((50,), names=[name]).to_csv(f"{name}.csv", index=False)
    updates = [
        context.Process(target=fairmeta, args=[f"adapt fair {name}.csv --each_task --out sites"]) for name in names
    ]
    for update in updates:
        update.start()
    for update in updates:
        update.join()
    assert list(load("sites")) == ["new-0", "new-1", "new-2", *names]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("adapt other new.csv --each_task --out sites", "of another fit"),
        ("adapt fair new.csv --each_task --task colour --out sites", "tasks are of 'site', not of 'colour'"),
        ("adapt fair new.csv --out sites", "many tasks, which would be lost"),
        ("adapt fair new.csv --each_task --out fair", "is an input"),
        ("adapt fair new.csv --each_task --out new.csv", "new.csv"),
        ("correct --data.table later.csv --score_column skill --out sites", "would be lost"),
        ("predict sites later.csv --keep id --out p.csv", "no column 'id' for --keep"),
        ("predict sites later.csv --keep Score --out p.csv", "its own column of that name"),
        ("evaluate sites later.csv", "Name one of them with --task"),
        ("evaluate sites others.csv --task new-0", "No row is of 'new-0'"),
        ("export sites --task new-9 --out a.onnx", "'new-0', 'new-1', 'new-2'"),
        ("export sites --task new-0 --out sites/model.json", "is an input"),
        ("audit sites", "Give the rows"),
        ("audit sites later.csv --decision outcome", "is for a table of decisions"),
        ("audit fair later.csv", "fairmeta adapt first"),
        ("audit later.csv --decision outcome", "In the shell: --sensitive."),
    ],
)
def test_a_mistake_is_refused_and_loses_nothing(command, cause, capsys):
    before = contents("sites"), contents("fair")
    with pytest.raises(SystemExit, match="2"):
        fairmeta(command)
    assert cause in capsys.readouterr().err and (contents("sites"), contents("fair")) == before


def test_predictions_keep_the_named_columns_as_text_and_name_a_stranger_once(monkeypatch, capsys):
    monkeypatch.setattr("lightning_fairmeta.serving.routing._CELLS_AT_ONCE", 1)
    rows = LATER.assign(
        id=[f"{number:05}" for number in LATER.index], note=np.resize(["-2.5", 'a,"b"', "", "x;=1"], 1200)
    )
    rows.loc[::2, "site"] = np.resize(HOSTILE, 600)
    rows.to_csv("rows.csv", index=False)
    capsys.readouterr()
    fairmeta("predict sites rows.csv --keep '[ID,site]' --keep note --out p.csv")
    assert capsys.readouterr().err.count("There is no model of") == 1
    written = pd.read_csv("p.csv", dtype=str, keep_default_na=False)
    assert list(written) == ["id", "site", "note", "prediction", "score", "version"]
    assert written[["id", "site", "note"]].equals(rows[["id", "site", "note"]].replace("=1+1", "'=1+1"))
    with pytest.warns(UserWarning, match="no model of"):
        np.testing.assert_allclose(written["score"].astype(float), load("sites").predict_proba(rows), atol=1e-6)


def test_the_audit_of_models_and_that_of_their_predictions_agree(capsys):
    LATER.assign(race=np.resize(["x", "y", "y"], 1200)).drop(columns="outcome").to_csv("rows.csv", index=False)
    bounds = "--sensitive '[sex,race]' --max_gap 0.3 --min_ratio none"
    fairmeta(f"audit sites rows.csv {bounds} --out of-models")
    fairmeta("predict sites rows.csv --keep '[site,sex,race]' --out p.csv")
    fairmeta(f"audit p.csv --decision prediction --task site {bounds} --out of-decisions")
    fairmeta(f"audit p.csv --score_column score --threshold 0.5 --task site {bounds} --out of-scores")
    expected = audit("p.csv", "prediction", "yes", ["sex", "race"], "site", max_gap=0.3, min_ratio=None)
    expected.save("expected")
    assert capsys.readouterr().out.count(expected.finding[0]) == 3
    for folder in ("of-models", "of-decisions", "of-scores"):
        for name in ("groups.csv", "tasks.csv"):
            table = pd.read_csv(f"{folder}/{name}", dtype={"version": str})
            if (folder, name) == ("of-models", "tasks.csv"):
                assert set(table.pop("version")) == {load("sites").version}
            assert table.equals(pd.read_csv(f"expected/{name}"))


def test_one_task_of_many_is_evaluated_without_labels_and_exported(capsys):
    own = LATER[LATER["site"] == "new-1"].drop(columns="outcome")
    own.to_csv("own.csv", index=False)
    own.drop(columns="site").to_csv("nameless.csv", index=False)
    LATER.drop(columns="outcome").to_csv("all.csv", index=False)
    for rows in ("own.csv", "nameless.csv", "all.csv"):
        fairmeta(f"evaluate sites {rows} --task new-1")
        assert str(load("sites")["new-1"].evaluate(own)) in capsys.readouterr().out
    fairmeta("export sites --task new-1 --out site.onnx")
    feeds = {name: own[name].to_numpy() for name in ("skill", "proxy", "colour")}
    (scores,) = onnxruntime.InferenceSession("site.onnx").run(["score"], feeds)
    np.testing.assert_allclose(scores, load("sites").predict_proba(own), atol=1e-5)


def test_one_task_adapts_with_no_labelled_rows():
    LATER[LATER["site"] == "new-1"].drop(columns="outcome").to_csv("own.csv", index=False)
    fairmeta("adapt fair --unlabelled own.csv --out one")
    assert load("one").forecast().rows == 400
