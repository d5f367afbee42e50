"""`tradeoff` tells what separate fits would do at unseen tasks."""

import copy
import math
import pickle
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier

from lightning_fairmeta import DecisionPDFM, TaskCorrection, load
from lightning_fairmeta.cli import main
from lightning_fairmeta.core import gaps
from lightning_fairmeta.core.sums import GroupMeans
from lightning_fairmeta.errors import FairMetaWarning, InputError
from tests.choosing.helpers import adapted, fitted, school_data, students
from tests.correction.helpers import corrected, tasks
from tests.helpers import ROLES, datamodule, sites, trainer
from tests.rollout.helpers import Page

BOUNDS = [0.02, 0.1, 0.2]


def at_unseen_tasks(fair, rows):
    """Adapt on 200 rows of each task, and measure on so many others that noise hardly counts."""
    first = rows.groupby("site").cumcount() < 200
    models = adapted(fair, rows[first].drop(columns="outcome"))
    later = rows[~first]
    selected = models.predict(later) == "yes"
    differences = selected.groupby([later["site"], later["sex"]]).mean().unstack().diff(axis=1).iloc[:, 1]
    return {
        "gap": math.sqrt((differences**2).mean()),
        "accuracy": (selected == (later["outcome"] == "yes")).mean(),
        "changed": models.explain(later)["changed"].mean(),
    }


@pytest.mark.slow
def test_the_curve_agrees_with_separate_fits_at_unseen_tasks():
    earlier = tasks(count=12, rows=1000).drop(columns="skill")
    unseen = tasks(count=20, rows=5200, seed=1).assign(site=lambda rows: "new " + rows["site"])
    curve = corrected(earlier).tradeoff(bounds=BOUNDS).set_index(["group_aware", "max_gap"])

    assert list(curve.index) == [(aware, bound) for aware in (False, True) for bound in [*BOUNDS, math.inf]]
    assert (curve["rows"] == 200).all() and (curve["tasks"] == 12).all()
    for aware, bound in [(False, 0.02), *((True, bound) for bound in BOUNDS)]:
        measured = at_unseen_tasks(corrected(earlier, max_gap=bound, group_aware=aware), unseen)
        row = curve.loc[aware, bound]
        assert row["gap"] == pytest.approx(measured["gap"], abs=0.02)
        assert row["gap_high"] > measured["gap"]
        assert row["accuracy"] == pytest.approx(measured["accuracy"], abs=0.012)
        assert row["changed"] == pytest.approx(measured["changed"], abs=0.012)


def true_gap(selected, task, group):
    """Return the root mean square of the tasks' widest gaps, each less its sampling variance."""
    cells = selected.groupby([task, group])
    rates = cells.mean().unstack()
    noise = (cells.var() / cells.size()).unstack()
    squares = [(rates[a] - rates[b]) ** 2 - noise[a] - noise[b] for a, b in combinations(rates, 2)]
    return math.sqrt(np.max(squares, axis=0).mean())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_gap_of_many_small_tasks_does_not_rest_on_the_luck_of_a_draw(seed):
    """Without a bound no decision depends on the adapting rows, so all of a task's rows give the mean of all draws."""
    table = tasks(count=48, rows=60, spread=0.0, seed=seed)[["site", "risk", "sex", "outcome"]]
    fair = corrected(table, group_aware=True)
    selected = fair.adapt().explain(table.drop(columns="site"))["score_before"] > 0.5
    unbounded = fair.tradeoff(bounds=[0.1]).iloc[-1]
    assert unbounded["gap"] == pytest.approx(true_gap(selected, table["site"], table["sex"]), abs=0.01)


@pytest.mark.slow
def test_without_a_bound_the_figures_are_those_of_the_scores_at_the_capacity():
    curve = fitted(capacity=0.25).tradeoff(bounds=[0.05], rows=100)
    table = students()
    selected = table.groupby("school")["risk"].rank(pct=True) > 0.75
    rates = selected.groupby([table["sex"], table["age"]]).mean()

    bounded, unbounded = (curve[curve["max_gap"] == bound] for bound in (0.05, math.inf))
    assert list(unbounded["group_aware"]) == [False, True]
    np.testing.assert_allclose(curve["selected"], 0.25, atol=0.02)
    np.testing.assert_allclose(unbounded["accuracy"], (selected == (table["passed"] == "yes")).mean(), atol=0.015)
    of_schools = true_gap(selected, table["school"], table["sex"] + table["age"])
    np.testing.assert_allclose(unbounded["gap"], of_schools, atol=0.025)
    np.testing.assert_allclose(unbounded["impact_ratio"], rates.min() / rates.max(), atol=0.1)
    assert (unbounded["changed"] == 0).all() and (bounded["changed"] > 0.05).all()
    assert bounded["gap"].max() < 0.6 * unbounded["gap"].min()


@pytest.mark.slow
def test_more_rows_close_more_of_the_gap_and_small_tasks_say_how_many_they_spared():
    fair = corrected(tasks(count=9, rows=1200, spread=0.6)[["site", "risk", "proxy", "sex", "outcome"]])
    few, many = (fair.tradeoff(bounds=[0.02], rows=rows).iloc[2] for rows in (0, 5000))
    assert (few["rows"], many["rows"]) == (0, 600)
    assert few["gap"] > 0.1
    assert many["gap"] < 0.06


@pytest.mark.slow
def test_a_ratio_costs_and_a_criterion_are_respected():
    data = datamodule(tasks(count=6, rows=600, base=-1.5)[["site", "risk", "proxy", "sex", "outcome"]], test_tasks=0)
    by_ratio = TaskCorrection("risk", min_ratio=0.8, miss_cost=4).tradeoff(data, bounds=[0.9]).iloc[2:]
    by_opportunity = TaskCorrection("risk", "equal_opportunity").tradeoff(data, bounds=[0.02]).iloc[2:]

    table = data.task_table.frame
    positive = table[table["outcome"] == "yes"]
    is_selected = positive["risk"] > 1 / (1 + math.exp(-1.5))
    assert list(by_ratio["min_ratio"]) == [0.9, 0]
    assert by_ratio["impact_ratio"].iloc[0] > 0.85 > 0.7 > by_ratio["impact_ratio"].iloc[1]
    assert by_ratio["selected"].iloc[1] == pytest.approx(
        (table["risk"] > 1 / (1 + 4 * math.exp(-1.5))).mean(), abs=0.04
    )
    assert by_opportunity["gap"].iloc[1] == pytest.approx(np.ptp(is_selected.groupby(table["sex"]).mean()), abs=0.06)


@pytest.mark.slow
def test_an_estimator_that_memorises_its_rows_does_not_flatter_the_curve():
    table = tasks(count=4, rows=300).drop(columns="risk")
    fair = TaskCorrection(estimator=RandomForestClassifier(10, random_state=0)).fit(table, **ROLES, verbose=False)
    best = ((tasks(count=4, rows=300)["risk"] > 0.5) == (table["outcome"] == "yes")).mean()
    assert 0.6 < fair.tradeoff(bounds=[0.05])["accuracy"].max() < best


@pytest.mark.slow
def test_decision_pdfm_is_judged_on_tasks_that_it_did_not_train_on(tmp_path):
    torch.manual_seed(0)
    data = datamodule(sites((400,) * 6))
    model = DecisionPDFM()
    run = trainer(max_steps=8)
    run.fit(model, data)
    run.save_checkpoint(tmp_path / "model.ckpt")
    loaded = DecisionPDFM.load_from_checkpoint(tmp_path / "model.ckpt")

    curve = model.tradeoff(bounds=[0.05], labelled=20)

    assert list(curve["group_aware"]) == [False, False, True, True]
    assert (curve["tasks"] == 3).all()
    assert curve["gap"][0] < curve["gap"][1] / 2 and curve["accuracy"][0] < curve["accuracy"][1]
    pd.testing.assert_frame_equal(loaded.tradeoff(data, bounds=[0.05], labelled=20), curve)
    with pytest.raises(InputError, match="holds no rows"):
        loaded.tradeoff()
    with pytest.raises(InputError, match="trained on the held-out tasks"):
        model.tradeoff(datamodule(sites((400,) * 6), val_tasks=2, test_tasks=2))


def test_no_file_pickle_or_copy_holds_the_rows(tmp_path):
    fair = fitted(capacity=0.25)
    fair.save(tmp_path)
    assert students()["hours"].to_numpy()[:4].tobytes() not in pickle.dumps(fair)
    for other in (load(tmp_path), pickle.loads(pickle.dumps(fair)), copy.deepcopy(fair)):
        with pytest.raises(InputError, match="give tradeoff the data"):
            other.tradeoff()


def test_rows_that_a_fit_would_refuse_are_left_out_with_a_warning():
    table = students(3, 100).assign(young=lambda rows: rows["age"] == "young")
    with pytest.warns(FairMetaWarning, match="no rows for group_aware=False.*young"):
        curve = TaskCorrection("risk", group_aware=True).tradeoff(school_data(table, sensitive="age"), bounds=[0.1])
    assert curve["group_aware"].all()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"bounds": [5]}, "max_gap=5"),
        ({"bounds": ["wide"]}, "bounds"),
        ({"rows": -1}, "rows"),
        ({"labelled": 201}, "201"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(options, named):
    with pytest.raises(InputError, match=named):
        fitted(capacity=0.25).tradeoff(**options)


def test_the_bound_on_a_squared_gap_is_free_of_noise():
    rates = np.array([0.3, 0.3, 0.35, 0.4])
    drawn = np.random.default_rng(0).binomial(50, rates, (40_000, 1, 4)) / 50
    bounds = gaps.squared_gap_bounds(GroupMeans.of_rates(np.full(drawn.shape, 50), drawn))
    assert bounds.mean() == pytest.approx(2 * 4 * rates.var(), rel=0.03)


# The page

FLAGS = "--data.table sites.csv --data.task site --data.target outcome --data.sensitive sex"


@pytest.mark.slow
def test_correct_writes_the_curve_in_people_per_thousand_and_keeps_names_as_text():
    table = tasks(count=4, rows=300).rename(columns={"proxy": "<b>proxy"}).drop(columns="skill")
    table.to_csv("sites.csv", index=False)

    main(
        f"correct {FLAGS} --data.test_tasks 0 --score_column risk --proxies [<b>proxy] --out fair --page a.html".split()
    )

    page = Page(Path("a.html"))
    row = load("fair").tradeoff("sites.csv", **ROLES, bounds=[0.02]).iloc[0]
    assert f"bound of 20, that difference is {1000 * row['gap']:.0f}," in page.text
    assert f"people, {1000 * row['changed']:.0f} get another decision" in page.text
    assert "rests on <b>proxy (100%)." in page.text
    assert "<img" in Path("a.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_fit_writes_the_page_of_a_number_and_leaves_it_out_of_the_config():
    table = sites((200,) * 5)
    table.assign(outcome=1000 * (table["skill"] + table["proxy"])).to_csv("sites.csv", index=False)
    options = "--data.target_type continuous --model.max_gap 0.3 --model.proxies [proxy] --trainer.max_steps 2"

    main(f"fit {FLAGS} {options} --trainer.accelerator cpu --trainer.limit_val_batches 0 --page a.html".split())

    assert "mean predictions differ by" in Page(Path("a.html")).text
    assert "a.html" not in next(Path().rglob("config.yaml")).read_text()


@pytest.mark.parametrize("command", ["correct --score_column skill --out fair", "fit"])
def test_the_page_replaces_no_other_file(command, capsys):
    sites().to_csv("sites.csv", index=False)
    Path("notes.html").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main(f"{command} {FLAGS} --page notes.html".split())
    assert "would be lost" in capsys.readouterr().err
    assert Path("notes.html").read_text() == "mine"
