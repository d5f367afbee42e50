"""What `update` records, and what it refuses."""

import pandas as pd
import pytest

from tests.over_time.streams import adapted, people
from tests.rollout.helpers import adapt_all, fitted, new_sites

pytestmark = pytest.mark.filterwarnings("error::lightning_fairmeta.errors.FairMetaWarning")
SITES = {"north": 0.4, "south": 0.4}


def month(seed=2, rows=100):
    rows = people(SITES, rows, seed)
    return rows.assign(hired=adapted().predict(rows))


def counts(sites):
    return sites.history(min_cell=0).groups.set_index(["task", "group"])[["rows", "selected"]].to_numpy().tolist()


def counts_of(rows):
    selected = (rows["hired"] == "yes").groupby([rows["site"], rows["sex"]])
    return selected.agg(["size", "sum"]).to_numpy().tolist()


def test_the_earlier_models_stay_as_they_were():
    first = adapted()
    before = first.predict_proba(month()).tolist(), first.summary.copy()
    later = first.update(month(), "2027-01", "hired")
    assert later.version != first.version
    assert first.predict_proba(month()).tolist() == before[0]
    assert first.summary.equals(before[1])
    assert counts(first.update(month(3), "2027-01")) == counts_of(month(3))


@pytest.mark.parametrize(
    "spell",
    [
        lambda hired: hired,
        lambda hired: hired == "yes",
        lambda hired: (hired == "yes").astype(float),
        lambda hired: " " + hired.str.upper(),
        lambda hired: (hired == "yes").astype(str),
    ],
    ids=["labels", "bool", "float", "upper", "text"],
)
def test_the_decisions_that_were_made_are_counted_however_they_are_spelled(spell):
    rows = month().assign(hired=lambda rows: rows["good"])
    sites = adapted().update(rows[["site", "sex"]].assign(made=spell(rows["hired"])), 1, "made")
    assert counts(sites) == counts_of(rows)


def test_a_file_gives_what_its_table_gives():
    month().to_csv("month.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    assert adapted().update("month.csv", 1, "hired").version == adapted().update(month(), 1).version


def test_rows_without_a_decision_or_a_group_count_toward_no_gap():
    rows = month()
    rows.loc[:9, "hired"] = None
    rows.loc[10:19, "sex"] = "Unknown"
    assert counts(adapted().update(rows[["site", "sex", "hired"]], 1, "hired")) == counts_of(rows[20:])


def test_a_period_is_recorded_once_at_each_site_unless_it_is_overwritten():
    rows = month()
    north, south = (rows[rows["site"] == site] for site in SITES)
    sites = adapted().update(north, "2027-01").update(south, "2027-1")
    assert counts(sites) == counts_of(rows)
    with pytest.raises(ValueError, match=r"'2027-01' is already recorded at 'north'.*overwrite=True"):
        sites.update(north, pd.Period("2027-01"))
    mended = sites.update(month(3), "2027-01", "hired", overwrite=True)
    assert counts(mended) == counts_of(month(3))


@pytest.mark.parametrize("again", [month(), pd.concat([month(), month(3)])], ids=["stale", "grown"])
def test_rows_that_were_recorded_under_another_period_are_never_met(again):
    sites = adapted().update(month(), 1)
    with pytest.warns(UserWarning, match="At 'north', 'south': The rows repeat"):
        sites = sites.update(again, 2)
    assert sites.history(max_gap=0.9, min_ratio=None).verdict == "not enough evidence"
    assert sites.update(month(3), 2, overwrite=True).history(max_gap=0.9, min_ratio=None).verdict == "met"


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda rows: rows[:0], {}, "no rows"),
        (lambda rows: rows.drop(columns="sex"), {}, "no column 'sex'"),
        (lambda rows: rows.drop(columns="site"), {}, "no column 'site'"),
        (lambda rows: rows.drop(columns="score"), {"decision": None}, "no column 'score'"),
        (lambda rows: rows.assign(site=rows["site"].mask(rows.index < 3)), {}, "task is empty in 3 rows"),
        (lambda rows: rows.replace({"site": {"north": "nórth"}}), {}, "no model of 'nórth'"),
        (lambda rows: rows.replace({"sex": {"f": "female"}}), {}, "'female' is not among"),
        (lambda rows: rows.replace({"sex": {"f": 0, "m": 1}}), {}, "No row is of 'f', 'm'"),
        (lambda rows: rows.assign(sex=None), {}, "'sex' is empty"),
        (lambda rows: rows.assign(score=100 * rows["score"]), {}, "'score'"),
        (lambda rows: rows.assign(hired=rows["score"]), {}, "the model's decisions are"),
        (lambda rows: rows.assign(hired=None), {}, "'hired' is empty"),
        (lambda rows: rows.assign(Month=["2027-01", "2027-02"] * 100), {}, "'Month' holds '2027-01', '2027-02'"),
        (lambda rows: rows, {"decision": "hire"}, "Did you mean 'hired'"),
        (lambda rows: rows, {"period": None}, "Name the period"),
        (lambda rows: rows, {"window": 0}, "window must be"),
        (lambda rows: rows, {"capacity": 15}, "For 15% give 0.15"),
        (lambda rows: rows, {"capacity": {"nroth": 0.2}}, "'nroth'"),
    ],
)
def test_bad_input_is_refused_by_its_cause(change, options, cause):
    with pytest.raises(ValueError, match=cause):
        adapted().update(change(month()), **{"period": "2027-02", "decision": "hired"} | options)


def test_a_site_without_a_model_is_recorded():
    rows = month().replace({"site": {"south": "west"}})
    with pytest.warns(UserWarning, match="no model of 'west'"):
        sites = adapted().update(rows, 1, "hired")
    assert list(sites) == list(SITES)
    assert counts(sites) == counts_of(rows)


def test_a_group_that_training_did_not_see_is_judged_but_has_no_forecast():
    rows = month()
    rows.loc[:29, ["sex", "hired"]] = ["x", "no"]
    with pytest.warns(UserWarning, match="At 'north': Some rows are of a group"):
        sites = adapted().update(rows[["site", "sex", "hired"]], 1, "hired")
    assert counts(sites) == counts_of(rows)
    assert sites.summary["likely_gap"].isna().tolist() == [True, False]


@pytest.mark.parametrize(("name", "reason"), [("odds", "equalized odds needs labels"), ("PDFM", "no correction")])
def test_what_cannot_be_steered_is_recorded_and_says_so(name, reason):
    first = adapt_all(fitted(name), new_sites())
    rows = new_sites(seed=2)
    with pytest.warns(UserWarning, match=f"recorded, but no rule is steered.*{reason}"):
        sites = first.update(rows, 1)
    assert sites.version == first.version
    assert counts(sites) == counts_of(rows.assign(hired=first.predict(rows)))
    with pytest.raises(ValueError, match=r"adapt again|needs a correction"):
        first.update(rows, 1, capacity=0.2)
