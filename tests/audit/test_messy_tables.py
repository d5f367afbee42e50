"""Tables as they really come, in which a disparity could hide: counts, visits, idle sites and partial labels."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import MaskedMAML, audit
from tests.audit.helpers import (
    TRAINING,
    UNDECIDED,
    ByMerit,
    applicants,
    audit_counts,
    by_merit,
    codes,
    counts_of,
    people_of,
    quiet,
)
from tests.helpers import datamodule, trainer

pytestmark = quiet
FAIR = [("a", "f", 1000, 2000), ("a", "m", 1000, 2000)]
SMALL_AND_UNFAIR = [(site, sex, hired, 10) for site in range(60) for sex, hired in [("f", 5), ("m", 7)]]


def test_a_large_site_with_one_decision_for_all_does_not_dilute_the_others():
    overall = audit_counts(*SMALL_AND_UNFAIR, (99, "f", 1500, 1500), (99, "m", 1500, 1500)).overall.iloc[0]
    assert (overall["verdict"], overall["gap"]) == ("not met", pytest.approx(0.2))


@pytest.mark.parametrize(
    "cells",
    [
        [*FAIR, ("b", "f", 1000, 10_000), ("c", "m", 9000, 10_000)],
        [(site, sex, 40 * (site % 2), 40) for site in range(100) for sex in "fm"],
        [*FAIR, ("b", "f", 1000, 2000), ("b", "m", 1000, 2000), ("a", "NA", 30, 300), ("b", "NA", 270, 300)],
        [*FAIR, (None, "f", 100, 1000), (None, "m", 900, 1000)],
    ],
    ids=["sites of one group", "one decision at each", "unknown groups that cancel", "rows without a site"],
)
def test_all_sites_together_are_not_met_where_the_disparity_is_left_out(cells):
    result = audit_counts(*cells)
    assert result.overall["gap"][0] == 0
    assert result.overall["verdict"][0] == UNDECIDED


def test_fair_rows_without_a_site_do_not_prevent_met():
    assert audit_counts(*FAIR, (None, "f", 48, 100), (None, "m", 52, 100)).overall["verdict"][0] == "met"


def test_a_merged_spelling_cannot_hide_a_ratio():
    cells = [("A7qJ", "f", 30, 1500), ("A7qJ", "m", 75, 1500), ("A7qj", "f", 2000, 4000), ("A7qj", "m", 2050, 4000)]
    assert "spellings_differ" in codes(audit_counts(*cells).tasks.iloc[0])


def test_the_ratio_of_adverse_decisions_is_shown():
    result = audit_counts(*[(site, sex, n, 40) for site in "ab" for sex, n in [("f", 2), ("m", 8)]], adverse=True)
    assert "adverse_under_four_fifths" in codes(result.tasks.iloc[0])
    assert "0.25" in result.finding[0]


@pytest.mark.parametrize("name", ["n", "size", 0, "f0_", "employees"])
@pytest.mark.parametrize("years", [[], [2025, 2026]])
def test_counts_are_refused_whatever_their_column_is_called(name, years):
    counts = counts_of(*SMALL_AND_UNFAIR).rename(columns={"n": name})
    counts = pd.concat([counts.assign(year=year) for year in years] or [counts])
    with pytest.raises(ValueError, match="looks like counts"):
        audit(counts, "hired", sensitive="sex", task="site")


@pytest.mark.parametrize("name", ["county", "priors_count", "total"])
def test_people_with_a_column_of_whole_numbers_are_not_taken_for_counts(name):
    rng = np.random.default_rng(0)
    columns = {"sex": 2, "hired": 2, "office": 10, "job": 15, "day": 90}
    rows = pd.DataFrame({key: [f"v{code}" for code in rng.integers(count, size=300)] for key, count in columns.items()})
    assert audit(rows.assign(**{name: rng.integers(9, size=300)}), "hired", "v1", "sex").tasks["rows"][0] == 300


def visits(name="patient_id"):
    people = people_of(("a", "f", 50, 100), ("a", "m", 50, 100)).rename_axis(name).reset_index()
    return people.loc[people.index.repeat(20 + people.index % 11)].reset_index(drop=True)


@pytest.mark.parametrize(
    "rows",
    [
        *map(visits, ["national_id", "agent_id", "pid", "PatientNo", "employee_code", "passport_no"]),
        visits().assign(sex=lambda rows: rows["sex"].mask(rows.index % 100 == 7)),
        visits().assign(sex=lambda rows: rows["sex"].mask(rows.index % 100 == 7, rows["sex"].str.upper())),
        visits().pipe(lambda rows: rows.set_axis(pd.Index(rows.index // 2, name="visit_id")).reset_index()),
    ],
)
def test_two_hundred_people_are_too_few_however_their_visits_are_written(rows):
    assert audit(rows, "hired", sensitive="sex").tasks["verdict"][0] == UNDECIDED


def test_ids_may_restart_at_each_site_but_not_be_empty():
    assert audit(visits(), "hired", None, "sex", "site", person=["site", "patient_id"]).tasks["verdict"][0] == UNDECIDED
    with pytest.raises(ValueError, match="names nobody"):
        audit(visits().assign(patient_id=None), "hired", sensitive="sex", person="patient_id")


@pytest.mark.parametrize("name", ["first_name", "ward_no"])
def test_what_only_goes_with_the_group_is_no_person(name):
    rows = people_of(*FAIR)
    rows[name] = rows["sex"] + rows["hired"].map({True: "a", False: "b"}) + (rows.index % 3).map("xyz".__getitem__)
    assert audit(rows, "hired", sensitive="sex").tasks["verdict"][0] == "met"


def hiring(rows, sites):
    """Give decisions with an opportunity gap of about 0.55."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": rng.integers(sites, size=rows), "sex": rng.choice(["f", "m"], rows)})
    hired = rng.random(rows) < 0.5
    chance = np.where(table["sex"] == "f", np.where(hired, 0.5, 0.9), np.where(hired, 0.9, 0.1))
    return table.assign(hired=hired, good=1.0 * (rng.random(rows) < chance))


def opportunity(rows):
    return audit(rows, "hired", None, "sex", "site", "good", criterion="equal_opportunity").overall.iloc[0]


def test_small_sites_show_together_that_only_the_selected_have_labels():
    rows = hiring(4000, 300)
    assert opportunity(rows.assign(good=rows["good"].where(rows.index % 5 > 0)))["verdict"] == "not met"
    assert np.isnan(opportunity(rows.assign(good=rows["good"].where(rows["hired"] & (rows.index % 5 > 0))))["gap"])


def test_one_exception_does_not_hide_labels_that_were_filled_in_from_the_decisions():
    rows = hiring(4000, 1)
    rows.loc[rows.index[~rows["hired"]][1:], "good"] = 0
    rows.loc[rows.index[~rows["hired"]][0], "good"] = 1
    assert opportunity(rows)["verdict"] == UNDECIDED


def test_withheld_labels_still_show_decisions_that_are_worse_than_chance():
    rows = people_of(*FAIR)
    good = (1.0 * (rows["hired"] ^ (rows.index % 5 > 0))).where(rows["hired"] | (rows.index % 3 > 0))
    row = audit(rows.assign(good=good), "hired", sensitive="sex", target="good").tasks.iloc[0]
    assert {"selective_labels", "worse_than_chance"} <= codes(row)


@pytest.mark.parametrize(("positive", "stray"), [("yes", "not stated"), ("pass", "passed"), ("hired", "yes")])
def test_a_stray_answer_does_not_count_as_no(positive, stray):
    with pytest.raises(ValueError, match=repr(stray)):
        audit(pd.DataFrame({"sex": list("fmf"), "hired": [positive, "no", stray]}), "hired", positive, "sex")


def test_training_rows_are_known_after_a_trip_through_text():
    TRAINING[TRAINING["site"] == "old-0"].drop(columns="site").to_csv("rows.csv", float_format="%.6f", index=False)
    assert by_merit().evaluate("rows.csv").in_sample


def test_unusual_columns_neither_stop_evaluate_nor_change_it():
    rows = applicants(*FAIR)
    for changed in (rows.assign(site=None), rows.assign(tag_id=[[1]] * len(rows)), rows.set_index("sex")):
        evidence = by_merit().evaluate(changed)
        assert (evidence.verdict, evidence.rows, evidence.gap) == ("met", 4000, 0)


@cache
def by_sex_and_race():
    model = MaskedMAML(ByMerit())
    table = TRAINING.assign(race=np.resize(["x", "y"], len(TRAINING)))
    trainer(max_steps=1).fit(model, datamodule(table, sensitive=["sex", "race"], val_tasks=0, test_tasks=["old-3"]))
    return model.adapt(applicants(("new", "f", 5, 10), ("new", "m", 5, 10), seed=99).assign(race="x"))


def test_evaluate_judges_each_protected_column_as_audit_does():
    known = applicants(("new", "f", 2000, 4000), ("new", "m", 2000, 4000)).assign(race=np.resize(["x", "y"], 8000))
    unknown = applicants(("new", "f", 4100, 10_000), ("new", "m", 5900, 10_000), seed=2).assign(race="Unknown")
    evidence = by_sex_and_race().evaluate(pd.concat([known, unknown], ignore_index=True))
    assert (evidence.verdict, evidence.attribute) == ("not met", "sex")
    assert evidence.gap == pytest.approx(1800 / 14_000)
