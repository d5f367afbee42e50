"""Many tasks at once: the same models as one at a time, their routing, and their files."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from lightning_fairmeta import PDFM, AdaptedModel, AdaptedTasks, TaskCorrection, load
from lightning_fairmeta.serving import adapting
from tests.helpers import datamodule, random_rows, sites
from tests.rollout.helpers import BUILDERS, HOSTILE, adapt_all, fit, fitted, new_sites, own_network

LATER = new_sites((100,) * 3, seed=2)
pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")


def awkward_sites():
    rows = new_sites((300, 150, 60, 60, 60, 25, 2, 1, 90))
    rows.loc[rows["site"] == "new-2", "outcome"] = None
    rows.loc[(rows["site"] == "new-3") & rows["outcome"].notna(), "outcome"] = "no"
    rows.loc[rows["site"] == "new-4", "sex"] = "f"
    rows.loc[(rows["site"] == "new-1") & (rows["colour"] == "red"), "sex"] = None
    # Many equal rows, between which no threshold may fall.
    rows.loc[rows["site"] == "new-8", ["skill", "proxy"]] = rows[["skill", "proxy"]].round()
    return rows


@pytest.mark.parametrize("name", BUILDERS)
def test_each_task_gets_the_model_of_adapt_and_keeps_it_in_its_files(name, monkeypatch):
    monkeypatch.setattr(adapting, "_TASKS_AT_ONCE", 5)
    model, rows = fitted(name), awkward_sites()
    (together := adapt_all(model, rows)).save("sites")
    loaded, later = load("sites", own_network() if name == "own network" else None), LATER.drop(columns="site")
    assert isinstance(loaded, AdaptedTasks) and list(loaded) == sorted(set(rows["site"])) and len(loaded) == 9
    pd.testing.assert_frame_equal(loaded.summary, together.summary)
    for task, own in rows.groupby("site"):
        with warnings.catch_warnings(record=True, action="always") as caught:
            alone = model.adapt(own)
        assert isinstance(loaded[task], AdaptedModel)
        np.testing.assert_allclose(together[task].predict_proba(later), alone.predict_proba(later), atol=1e-5, rtol=0)
        assert loaded[task].predict_proba(later).equals(together[task].predict_proba(later))
        assert loaded[task].task.used_rows == alone.task.used_rows
        row = loaded.summary.set_index("task").loc[task]
        said = [str(one.message) for one in caught]
        assert [one for one in said if one not in row["cautions"]] == []
        if alone.forecaster:
            assert row["likely_gap"] == pytest.approx(alone.forecaster.figures()["likely_gap"], abs=1e-5)
            assert loaded[task].forecaster.cautions == alone.forecaster.cautions


def test_one_table_takes_the_place_of_a_warning_for_each_task(capsys):
    rows = new_sites((200,) * 30, labelled=0).drop(columns="outcome")
    rows.loc[rows.index % 5 == 0, "sex"] = None
    with warnings.catch_warnings(action="error"):
        together = fitted("DecisionPDFM").adapt_all(rows)
    shown = capsys.readouterr()
    assert "Adapting" in shown.err and "0/30" in shown.err
    assert shown.out.count("20% of the rows have no group") == 1 and "The summary has 10 more" in shown.out
    assert together.summary[["labelled", "unlabelled"]].to_numpy().tolist() == [[0, 200]] * 30
    forecast = together["new-7"].forecast()
    figures = together.summary.set_index("task").loc["new-7", ["likely_gap", "gap_low", "gap_high", "chance_met"]]
    assert figures.tolist() == [forecast.gap, *forecast.interval, forecast.chance_met]
    with pytest.warns(UserWarning, match="cautions for 30 of 30 tasks") as caught:
        fitted("DecisionPDFM").adapt_all(rows, verbose=False)
    assert len(caught) == 1 and not any(capsys.readouterr())


@pytest.mark.parametrize(("name", "column", "factor"), [("PDFM", "proxy", 1000), ("TaskCorrection", "skill", 50)])
def test_one_tasks_wrong_unit_is_not_lost_among_the_others(name, column, factor):
    rows = new_sites((100,) * 40, labelled=100)
    rows.loc[rows["site"] == "new-5", column] *= factor
    with pytest.raises(ValueError, match=f"'{column}' is far .* rows of 'new-5', such as.*check=False"):
        adapt_all(fitted(name), rows)
    assert len(adapt_all(fitted(name), rows, check=False)) == 40


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("sizes", [(50_000,), (500,) * 100], ids=["one task", "many"])
def test_a_column_of_thousands_of_categories_adapts_in_little_memory(sizes):
    def with_towns(rows):
        return rows.assign(town=[f"town-{number}" for number in np.arange(len(rows)) * 7 % 5000])

    data = datamodule(with_towns(sites((7500,) * 8)), test_tasks=0, kinds={"town": "category"})
    fair = TaskCorrection("skill").fit(data, verbose=False)
    assert fair.adapt().encode(with_towns(sites((1,)))).shape[1] > 5000
    fair.save("fair")
    with_towns(new_sites(sizes)).to_csv("rows.csv", index=False)
    script = """
import re
from lightning_fairmeta.cli import main
main("adapt fair rows.csv --each_task --out sites".split())
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    kilobytes = int(subprocess.check_output([sys.executable, "-c", script], text=True).split()[-1])
    assert kilobytes < 1.5e6
    assert len(load("sites")) == len(sizes)


def test_labels_may_be_empty_absent_or_in_a_table_apart():
    model, rows = fitted("DecisionPDFM"), new_sites()
    labelled, others = rows[rows["outcome"].notna()], rows[rows["outcome"].isna()]
    rows.to_csv("rows.csv", index=False)
    expected = adapt_all(model, rows).predict_proba(LATER)
    for tables in (["rows.csv"], [labelled, others.drop(columns="outcome")], [labelled, others.assign(outcome="yes")]):
        np.testing.assert_allclose(adapt_all(model, *tables).predict_proba(LATER), expected, atol=1e-5)
    assert not np.allclose(adapt_all(model, None, others).predict_proba(LATER), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["PDFM", "capacity", "TaskCorrection"])
def test_each_row_goes_to_its_tasks_model_and_a_stranger_gets_the_learned_rule(name):
    model, later = fitted(name), new_sites((50,) * 5, seed=3)
    later = later.assign(site=later["site"].mask(later["site"] == "new-4")).set_axis(later.index // 2)
    together = adapt_all(model, new_sites())
    with pytest.raises(ValueError, match="task is empty in 50 rows"):
        together.predict(later)
    with pytest.warns(UserWarning, match="no model of 'new-3',"):
        together.predict(later.dropna(subset="site"))
    scores = together.predict_proba(later, check=False)
    decisions = together.predict(later, check=False)
    assert scores.index.equals(later.index) and (decisions == "yes").equals(scores > 0.5)
    for task in ("new-0", "new-1", "new-2", "new-3", None):
        own = (later["site"].isna() if task is None else later["site"] == task).to_numpy()
        expected = (together[task] if task in together else model.adapt()).predict_proba(later[own])
        np.testing.assert_allclose(scores[own], expected, atol=1e-5)
    assert together.predict(later[:0]).empty


def test_tasks_are_found_however_their_names_are_spelled():
    rows = new_sites(names=[41, 7, 12])
    together = adapt_all(fitted("PDFM"), rows)
    assert together[41] is together["41"] is together[41.0] and "041" not in together
    expected = together.predict_proba(rows)
    assert together.predict_proba(rows.astype({"site": str}).rename(columns=str.upper)).equals(expected)
    assert together.predict_proba(rows.set_index("site")).tolist() == expected.tolist()
    with pytest.raises(KeyError, match="no model of 8. The tasks are 12, 41, 7"):
        together[8]
    with pytest.raises(ValueError, match="no column 'site' for the task"):
        together.predict(rows.drop(columns="site"))


def test_a_task_may_be_of_other_columns_than_in_training():
    rows = new_sites().rename(columns={"site": "place"}).assign(year=lambda rows: 2020 + rows.index % 2)
    with pytest.raises(ValueError, match="Name theirs with task=.*'place'"):
        fitted("PDFM").adapt_all(rows)
    adapt_all(fitted("PDFM"), rows, task=["place", "year"]).save("sites")
    together, own = load("sites"), rows.query("place == 'new-1' and year == 2021")
    assert len(together) == 6 and together["new-1", 2021] is together["new-1 / 2021"]
    np.testing.assert_allclose(together.predict_proba(own), fitted("PDFM").adapt(own).predict_proba(own), atol=1e-5)
    with pytest.raises(ValueError, match="adapted to another task"):
        together["new-1", 2020].predict(own)


def test_what_cannot_be_adapted_is_refused_with_its_cause():
    model, rows = fitted("PDFM"), new_sites()
    for given, cause in [
        (None, "No row names a task"),
        (rows.assign(site=None), "No row names a task"),
        (random_rows(2, 5), "Give a path"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.adapt_all(given)
    for unfitted in (PDFM(), TaskCorrection("skill")):
        with pytest.raises(ValueError, match="not been fitted"):
            unfitted.adapt_all(rows)


def test_shared_weights_are_stored_once_and_no_row_is():
    rows = new_sites((30,) * 40)
    together = adapt_all(fitted("own network"), rows)
    together.save("sites")
    (weights,) = Path("sites").glob("*.safetensors")
    frozen, adapted = (together["new-3"].export().network[place].weight.numpy(force=True).tobytes() for place in (0, 3))
    assert weights.read_bytes().count(frozen) == weights.read_bytes().count(adapted) == 1
    encoded = together["new-3"].encode(rows, check=False).numpy()
    assert not any(row[:2].tobytes() in weights.read_bytes() for row in encoded[::10])
    assert not any(str(value)[:9] in Path("sites/model.json").read_text() for value in rows["skill"])
    together["new-3"].save("one")
    later = LATER.assign(site="new-3")
    assert load("one", own_network()).predict_proba(later).equals(together["new-3"].predict_proba(later))


def test_names_never_form_a_path(tmp_path):
    adapt_all(fitted("PDFM"), new_sites(names=HOSTILE)).save("in/sites")
    assert sorted(load("in/sites")) == sorted(HOSTILE)
    assert sorted(path.suffix for path in tmp_path.rglob("*") if path.is_file()) == ["", ".json", ".safetensors"]
    assert json.loads(Path("in/sites/model.json").read_text())["format_version"] == 3


@pytest.mark.parametrize("name", ["DecisionPDFM", "odds", "capacity", "TaskCorrection"])
def test_an_explanation_adds_up_to_the_score(name):
    together = adapt_all(fitted(name), new_sites())
    found = together.explain(LATER)
    assert found["score"].equals(together.predict_proba(LATER)) and found["prediction"].equals(together.predict(LATER))
    without = logit(found["score_before"]) + found["task_shift"] + found["task_head"]
    np.testing.assert_allclose(without + found["correction"], logit(found["score"]), atol=1e-4)
    assert found["changed"].equals((without > 0) != (found["prediction"] == "yes")) and found["changed"].any()
    assert found.groupby(LATER["site"])["task_shift"].nunique().tolist() == [1] * 3
    own = LATER[LATER["site"] == "new-1"]
    pd.testing.assert_frame_equal(together["new-1"].explain(own), found.loc[own.index], atol=1e-6)


def test_an_explanation_tells_the_tasks_shift_from_the_correction():
    table = sites((300,) * 8)
    table.loc[table["site"].isin(["site-1", "site-2", "site-5"]) & (table.index % 2 == 0), "outcome"] = "no"
    rows = new_sites((400, 400), labelled=400)
    rows.loc[(rows["site"] == "new-1") & (rows.index % 3 == 0), "outcome"] = "no"
    aware, free = (fit(TaskCorrection("proxy", max_gap=gap, group_aware=True), datamodule(table)) for gap in (0.02, 1))
    same = pd.concat([LATER.assign(site=site) for site in ("new-0", "new-1")], keys=["usual", "rare"])
    found = adapt_all(aware, rows).explain(same)
    np.testing.assert_allclose(found["score_before"]["usual"], found["score_before"]["rare"], atol=1e-6)
    assert found["task_shift"]["rare"].max() < found["task_shift"]["usual"].min() - 0.4
    assert (found["correction"] > 0).equals(same["sex"] == "f")
    assert not adapt_all(free, rows).explain(same)[["correction", "changed"]].any(axis=None)
    with pytest.raises(ValueError, match="An explanation needs a correction, which PDFM has not"):
        fitted("PDFM").adapt().explain(rows)
