"""The monthly job in the shell, also when it is killed, repeated or run beside another."""

import itertools
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest

from lightning_fairmeta import TaskCorrection, load
from tests.helpers import datamodule
from tests.over_time.folders import NAMES, adapted, contents, fairmeta, month, recorded, rows_of, scores
from tests.rollout.helpers import fit, fitted

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def folder(isolated):
    adapted().save("sites")
    for number in (1, 2):
        month(number).to_csv(f"{number}.csv", index=False)


def test_the_shell_updates_as_python_does(capsys):
    rows = month(1).assign(hired=lambda rows: rows["skill"] > 0)
    rows.to_csv("hired.csv", index=False)
    fairmeta("update sites hired.csv --period 2027-01 --decision hired --window 3")
    expected = adapted().update("hired.csv", "2027-01", "hired", window=3)
    found = load("sites")
    assert found.version == expected.version and found.version in capsys.readouterr().out
    assert found.record.cells.query("decision == 1")["rows"].sum() == rows["hired"].sum()


@pytest.mark.filterwarnings("default::lightning_fairmeta.errors.FairMetaWarning")
def test_an_update_changes_capacities_and_gives_each_caution_once(capsys):
    fairmeta("update sites 1.csv --period 2027-01 --capacity 0.3")
    capsys.readouterr()
    fairmeta("update sites 1.csv --period 2027-02 --capacity '{new-1: 0.2}'")
    assert capacities("sites") == {"new-0": 0.3, "new-1": 0.2, "new-2": 0.3}
    printed = capsys.readouterr()
    assert printed.out.count("The rows repeat") == 1 and "repeat" not in printed.err


def test_predictions_are_recorded_with_the_version_that_made_them():
    names = ["=1+1", "-west", "007"]
    adapted(names=names).save("odd")
    rows = month(1, names).assign(version="mine")
    rows.reindex([*range(9), -1, *range(9, len(rows))]).to_csv("rows.csv", index=False)
    for _ in range(2):
        fairmeta("predict odd rows.csv --keep '[site,sex,version]' --out p.csv")
    written = pd.read_csv("p.csv")
    assert list(written) == ["site", "sex", "version", "prediction", "score", "version_"]
    assert written.loc[9].isna().all() and set(written["version"].dropna()) == {"mine"}
    assert set(written["version_"].dropna()) == {adapted(names=names).version}

    adapted(2, names).save("odd")
    fairmeta("update odd p.csv --period 2027-01")
    record = load("odd").record
    assert recorded("odd") == rows_of(1, names=names)
    assert record.cells.query("decision == 1")["rows"].sum() == (written["prediction"] == "yes").sum()
    assert set(record.entries["version"]) == {adapted(names=names).version}


@pytest.mark.slow
def test_a_period_is_not_read_as_a_number():
    for number, period in enumerate(["2027.10", "2027.1"], 1):
        fairmeta(f"update sites {number}.csv --period {period}")
    assert load("sites").record.entries["period"].nunique() == 2


@pytest.mark.slow
def test_a_mistake_is_refused_and_changes_nothing(capsys):
    fairmeta("update sites 1.csv --period 2027-01")
    fairmeta("predict sites 2.csv --keep site --out p.csv")
    adapted()["new-0"].save("one")
    before = contents("sites"), contents("one")
    for command, cause in {
        "update sites 1.csv --period 2027-01": "already recorded",
        "update sites 2.csv": "period",
        "update sites absent.csv --period 2027-02": "absent.csv",
        "update sites p.csv --period 2027-02": "--keep '[site,sex]'",
        "update sites 2.csv --period 2027-02 --capacity 15%": "neither one share",
        "update sites 2.csv --period 2027-02 --capacity '{new-0:0.1}'": "space after each colon",
        "update one 2.csv --period 2027-02": "--each_task",
        "rollback one": "--each_task",
        "update nowhere 2.csv --period 2027-02": "no saved model",
    }.items():
        with pytest.raises(SystemExit, match="2"):
            fairmeta(command)
        assert cause in capsys.readouterr().err
    assert (contents("sites"), contents("one")) == before and not Path("nowhere").exists()
    fairmeta("update sites 2.csv --period 2027-01 --overwrite --decision outcome")
    assert set(recorded("sites").items()) == {(("2027-01", name), 62) for name in NAMES}


def capacities(folder):
    return load(folder).summary.set_index("task")["capacity"].dropna().to_dict()


@pytest.mark.slow
def test_a_site_that_is_adapted_again_keeps_its_own_capacity():
    fitted("TaskCorrection").save("fair")
    month(200).to_csv("all.csv", index=False)
    month(300, ["new-1", "007"]).to_csv("some.csv", index=False)
    fairmeta("adapt fair all.csv --each_task --out sites --capacity '{new-0: 0.2}' --capacity '{NEW-1: .3}'")
    fairmeta("update sites 1.csv --period 2027-01")
    fairmeta("adapt fair some.csv --each_task --out sites --capacity '{007: 0.4}'")
    assert capacities("sites") == {"new-0": 0.2, "new-1": 0.3, "007": 0.4}
    assert load("sites")["new-1"].predict(month(300, ["new-1"])).eq("yes").mean() == pytest.approx(0.3, abs=0.08)
    fairmeta("adapt fair some.csv --each_task --out sites --capacity none")
    assert capacities("sites") == {"new-0": 0.2}

    fit(TaskCorrection("skill", group_aware=True, capacity=0.5), datamodule()).save("other")
    fairmeta("adapt other all.csv --each_task --out sites --overwrite")
    assert (capacities("sites"), recorded("sites")) == ({"new-0": 0.2, "new-1": 0.5, "new-2": 0.5}, rows_of(1))

    month(200, ["new-0"]).to_csv("one.csv", index=False)
    for flags, expected in {"--capacity 0.2": 0.2, "": 0.2, "--capacity none": None}.items():
        fairmeta(f"adapt fair one.csv --out one {flags}")
        assert load("one").forecast().aim.capacity == expected


def killed_at(step, command):
    """Run a command that is killed before it flushes, renames or removes a file for the n-th time."""
    steps = itertools.count(1)

    def deadly(real):
        return lambda *args, **options: (
            os.kill(os.getpid(), signal.SIGKILL) if next(steps) == step else real(*args, **options)
        )

    for name in ("fsync", "replace", "unlink"):
        setattr(os, name, deadly(getattr(os, name)))
    fairmeta(command)


@pytest.mark.parametrize("command", ["update {} 2.csv --period 2027-02", "adapt fair 2.csv --each_task --out {}"])
@pytest.mark.slow
def test_a_job_that_is_killed_at_any_step_and_run_again_ends_as_one_that_is_not(command):
    def state(folder):
        models = load(folder)
        return recorded(models), models.versions["version"].tolist()

    fitted("TaskCorrection").save("fair")
    fairmeta("update sites 1.csv --period 2027-01")
    shutil.copytree("sites", "undisturbed")
    fairmeta(command.format("undisturbed"))
    before, after = state("sites"), state("undisturbed")
    outcomes = []
    for step in itertools.count(1):
        folder = str(shutil.copytree("sites", f"killed-{step}"))
        job = FORK.Process(target=killed_at, args=(step, command.format(folder)))
        job.start()
        job.join()
        if job.exitcode == 0:
            break
        assert job.exitcode == -signal.SIGKILL
        outcomes.append([before, after].index(state(folder)))
        if outcomes[-1] and command.startswith("update"):
            with pytest.raises(SystemExit, match="2"):
                fairmeta(command.format(folder))
        else:
            fairmeta(command.format(folder))
            assert len(contents(folder)) == len(contents("undisturbed"))
        assert state(folder) == after
        assert load(folder, version=adapted().version).version == adapted().version
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@pytest.mark.slow
def test_jobs_beside_each_other_record_each_period_once_while_a_reader_sees_whole_ones():
    numbers = [1, 2, 3, 1, 2, 3]
    month(3).to_csv("3.csv", index=False)
    commands = [f"update sites {number}.csv --period 2027-0{number}" for number in numbers]
    jobs = [FORK.Process(target=fairmeta, args=[command]) for command in commands]
    for job in jobs:
        job.start()
    while any(job.is_alive() for job in jobs):
        found = recorded("sites")
        assert found == rows_of(*{int(period[-1]) for period, _ in found})
    assert sorted(job.exitcode for job in jobs) == [0, 0, 0, 2, 2, 2] and recorded("sites") == rows_of(1, 2, 3)

    one_by_one = adapted()
    for period in load("sites").record.entries["period"].unique():
        one_by_one = one_by_one.update(f"{period[-1]}.csv", period)
    assert scores(load("sites")) == pytest.approx(scores(one_by_one))
