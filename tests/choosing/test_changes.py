"""`changes` says who gains and who loses."""

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import EpisodicDataModule, TaskCorrection, load
from lightning_fairmeta.errors import InputError
from tests.choosing.helpers import OTHERS, adapted, fitted, school_data, students
from tests.helpers import sites
from tests.rollout import helpers as rollout

LATER = students(2, 1500, seed=1)


def of(changes, column):
    return changes[changes["column"] == column].set_index("value")


@pytest.fixture(scope="module")
def schools():
    return adapted(fitted(capacity=0.25), LATER)


def test_disabled_students_are_seen_to_lose_when_the_gap_by_sex_and_age_is_closed(schools, capsys):
    disabled = of(schools.changes(LATER), "disabled").loc["yes"]
    assert disabled["selected_before"] > 0.3
    assert disabled["selected_after"] < 0.2

    fitted(capacity=0.25).print_outlook()
    proxies, _, _, *largest = capsys.readouterr().out.splitlines()
    assert proxies.index("hours") < proxies.index("commute") < proxies.index("disabled")
    before, after = next(line for line in largest[:3] if "disabled" in line).split()[-2:]
    assert float(before) - float(after) > 0.1


@pytest.mark.slow
def test_keeping_disability_out_of_the_proxies_spares_those_students_much_of_that(schools):
    fair = fitted(capacity=0.25, proxies=tuple(OTHERS))
    spared = of(adapted(fair, LATER).changes(LATER, "disabled"), "disabled").loc["yes", "selected_after"]
    assert spared > of(schools.changes(LATER, "disabled"), "disabled").loc["yes", "selected_after"] + 0.04
    assert set(fair.review().proxies.index) == set(OTHERS)


def test_under_a_capacity_each_task_fills_as_many_places_before_as_after(schools):
    selected = schools.predict(LATER) == "yes"
    ranks = LATER.groupby("school")["risk"].rank(ascending=False)
    best = ranks <= selected.groupby(LATER["school"]).transform("sum")

    changes = schools.changes(LATER, by=["school", "age"])

    by_school = of(changes, "school")
    np.testing.assert_allclose(by_school["selected_before"], by_school["selected_after"])
    np.testing.assert_allclose(of(changes, "age")["selected_before"], best.groupby(LATER["age"]).mean())
    np.testing.assert_allclose(of(changes, "age")["selected_after"], selected.groupby(LATER["age"]).mean())


def test_tied_scores_share_the_last_places(schools):
    rows = LATER.assign(risk=LATER["risk"].round(1))
    by_school = of(schools.changes(rows, by="school", check=False), "school")
    np.testing.assert_allclose(by_school["selected_before"], by_school["selected_after"])


def test_without_a_capacity_before_is_the_decision_without_the_correction(tmp_path):
    rows = sites((600,), seed=3).drop(columns="site")
    rollout.fitted("DecisionPDFM").adapt(unlabelled=rows, check=False).save(tmp_path / "site")
    site = load(tmp_path / "site")
    explained = site.explain(rows)
    after = explained["prediction"] == "yes"
    rows.assign(town=["Ayr", "Ely", "Rye"] * 200).to_csv(tmp_path / "rows.csv", index=False)

    changes = site.changes(tmp_path / "rows.csv")

    assert list(changes) == ["column", "value", "rows", "selected_before", "selected_after"]
    assert list(changes["column"].unique()) == ["skill", "proxy", "colour", "sex", "town"]
    assert explained["changed"].any()
    before = (after ^ explained["changed"]).groupby(rows["sex"]).mean()
    np.testing.assert_allclose(of(changes, "sex")["selected_before"], before)
    np.testing.assert_allclose(of(changes, "sex")["selected_after"], after.groupby(rows["sex"]).mean())


def test_numbers_and_dates_come_in_ranges(schools):
    count = len(LATER)
    rows = LATER.assign(
        income=np.arange(count) % 1000 * 100,
        children=np.arange(count) % 3,
        benefit=np.where(np.arange(count) % 10, 0, np.arange(count)),
        joined=pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(count) % 400, "D"),
    )
    changes = schools.changes(rows, by=["income", "children", "benefit", "joined", "commute"])

    assert of(changes, "income")["rows"].to_dict() == {
        "up to 25,000": 753,
        "over 25,000, up to 50,000": 750,
        "over 50,000, up to 75,000": 750,
        "over 75,000": 747,
    }
    assert of(changes, "children")["rows"].to_dict() == {"0": 1000, "1": 1000, "2": 1000}
    assert of(changes, "benefit")["rows"].to_dict() == {"up to 0": 2701, "over 0": 299}
    first = of(changes, "joined").iloc[0]
    assert first["rows"] == (rows["joined"] <= first.name.removeprefix("up to ")).sum()
    assert of(changes, "commute").loc["(empty)", "rows"] == LATER["commute"].isna().sum()


def test_neither_identifiers_nor_a_few_people_are_shown_or_can_be_worked_out(schools):
    count = len(LATER)
    rows = LATER.assign(
        student_id=np.arange(count),
        email=[f"p{number % 100}@example.org" for number in range(count)],
        faith=["rare"] * 4 + ["few"] * 30 + ["many"] * (count - 34),
        town=["a"] * 6 + ["b"] * 6 + ["c"] * (count - 12),
    )
    changes = schools.changes(rows)

    assert not {"student_id", "email", "school", "risk", "passed"} & set(changes["column"])
    assert of(changes, "faith")["rows"].to_dict() == {"many": count - 34, "(other values)": 34}
    assert of(changes, "town")["rows"].to_dict() == {"c": count - 12, "(other values)": 12}
    assert schools.changes(rows[:9], by="sex").empty
    assert schools.changes(rows[:0]).empty
    with pytest.raises(InputError, match="identifier"):
        schools.changes(rows, by="student_id")
    with pytest.raises(InputError, match="Did you mean 'faith'"):
        schools.changes(rows, by="fiath")


@pytest.mark.parametrize("target_type", ["continuous", "multiclass"])
def test_numbers_and_classes_have_their_own_figures(target_type):
    table = students(4, 200).drop(columns=["passed", "risk"])
    level = table["grade"] + table["hours"]
    noisy = level + np.random.default_rng(0).normal(size=len(table))
    table = table.assign(a=-level, b=0.5 - abs(level) / 9, c=level)
    is_number = target_type == "continuous"
    table["label"] = 500 + 100 * noisy if is_number else pd.qcut(noisy, 3, labels=list("abc"))
    data = EpisodicDataModule(table, "school", "label", sensitive="age", target_type=target_type, test_tasks=0)
    fair = TaskCorrection("c" if is_number else list("abc"), max_gap=0.2, group_aware=True).fit(data, verbose=False)
    rows = students(1, 400, seed=2).assign(c=lambda new: new["grade"] + new["hours"])
    rows = rows.assign(a=-rows["c"], b=0.5 - abs(rows["c"]) / 9)
    site = fair.adapt(unlabelled=rows)

    young = of(site.changes(rows, "age"), "age").loc["young"]

    explained = site.explain(rows)[rows["age"] == "young"]
    if is_number:
        assert young["mean_after"] == pytest.approx(explained["prediction"].mean())
        assert young["mean_after"] - young["mean_before"] == pytest.approx(explained["correction"].mean(), abs=0.1)
    else:
        by_class = young.set_index("class")
        assert by_class["selected_after"].to_dict() == pytest.approx(dict(explained["prediction"].value_counts(True)))
        assert by_class.loc["c", "selected_before"] > by_class.loc["c", "selected_after"] + 0.03


def test_a_dropped_column_of_lists_does_not_stop_the_report_of_a_fit(capsys):
    table = students(3, 100).assign(visits=[[1, 2]] * 300)
    TaskCorrection("risk", group_aware=True).fit(school_data(table, drop=["visits", "disabled"]))
    printed = capsys.readouterr().out
    assert "disabled" in printed and "visits" not in printed


def test_a_method_without_a_correction_is_refused():
    rows = sites((60,), seed=3).drop(columns="site")
    with pytest.raises(InputError, match="needs a correction"):
        rollout.fitted("MAML").adapt(rows).changes(rows)
