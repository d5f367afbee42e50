"""What `update` records, and what it refuses."""

import warnings

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import audit
from tests.label_types import helpers as label_types
from tests.over_time.streams import adapted, gaps, people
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
        lambda hired: hired.replace({"yes": "Y"}),
    ],
    ids=["labels", "bool", "float", "upper", "text", "letter"],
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


def test_overwriting_never_decides_the_rows_anew_or_steers_by_them_again():
    rows = people({"north": 1.0, "south": 1.0}, 1000, 2)
    rows["hired"] = adapted().predict(rows)
    sites = adapted().update(rows[["site", "sex", "hired"]], 1, "hired")
    with pytest.raises(ValueError, match="decision="):
        sites.update(rows, 1, overwrite=True)
    again = sites.update(rows[["site", "sex", "hired"]], 1, "hired", overwrite=True)
    assert (again.predict(rows) != sites.predict(rows)).mean() < 0.005
    assert set(again.history().periods["version"]) == {adapted().version}


def test_empty_decisions_withdraw_a_period():
    sites = adapted().update(month(), "2072-01", "hired")
    sites = sites.update(month().assign(hired=None), "2072-01", "hired", overwrite=True)
    sites = sites.update(month(), "2027-01", "hired")
    assert counts(sites) == counts_of(month())
    assert sites.history(max_gap=0.9, min_ratio=None).verdict == "met"


def test_a_date_is_not_recorded_again_in_another_spelling():
    with pytest.raises(ValueError, match="looks like the recorded '2027-01'"):
        adapted().update(month(), "2027-01").update(month(3), 202701)


@pytest.mark.parametrize("reports_in_march", [True, False])
def test_a_late_period_has_the_capacity_and_the_rules_of_its_time(reports_in_march):
    first = adapted(capacity=0.15, min_ratio=0.8)
    march = month(3) if reports_in_march else month(3).query("site == 'south'")
    sites = first.update(march, "2027-03", capacity=0.3)
    late = month().assign(hired=first.predict(month()), **{} if reports_in_march else {"version": first.version})
    history = sites.update(late, "2027-02", "hired").history()
    february = history.periods.query("period == '2027-02'")
    assert february[["capacity", "version"]].to_numpy().tolist() == [[0.15, first.version]] * 2


def test_a_backlog_of_one_version_is_not_taken_for_the_work_of_later_ones():
    leads = {"north": 0.8, "south": 0.8}
    sites = first = adapted()
    for number in range(5):
        rows = people(leads, 1000, number)
        log = rows[["site", "sex"]].assign(hired=first.predict(rows), version=first.version)
        with warnings.catch_warnings(action="ignore"):
            sites = sites.update(log, number, "hired")
    probe = people(leads, 20_000, 9)
    true = gaps(probe.assign(hired=sites.predict(probe) == "yes"))
    assert (true.to_numpy() < sites.summary["gap_high"]).all()


def test_a_month_that_nobody_recorded_is_named():
    sites = adapted()
    for number in (1, 2, 4):
        sites = sites.update(month(number), f"2027-{number}")
    assert "no decisions of '2027-03'" in repr(sites.history())


def test_a_window_counts_a_sites_own_periods():
    north, south = (
        month(rows=300).query(f"site == '{site}'").assign(hired=lambda rows: rows["good"]) for site in SITES
    )
    later = month(3).query("site == 'north'")
    first = adapted().update(north, 1, "hired")
    alone, beside = (sites.update(later, 3, window=3) for sites in (first, first.update(south, 2)))
    assert alone.predict_proba(later).equals(beside.predict_proba(later))


def test_rare_groups_that_the_record_joins_are_never_met():
    sites = adapted()
    for number in range(8):
        rows = month(number)[["site", "sex", "hired"]].query("site == 'north'")
        rare = pd.DataFrame({"site": "north", "sex": ["x", "y"] * 9, "hired": ["yes", "no"] * 9})
        with warnings.catch_warnings(action="ignore"):
            sites = sites.update(pd.concat([rows, rare]), number, "hired")
    (task,) = sites.history(max_gap=0.9, min_ratio=None).tasks.itertuples()
    assert task.verdict == "not enough evidence" and "rare_groups_joined" in task.caution_codes


@pytest.mark.slow
def test_a_long_tail_of_numbers_narrows_the_unit_as_it_does_in_the_log():
    fair = label_types.fitted("continuous", "TaskCorrection", group_aware=True)
    sites = adapt_all(fair, label_types.new_site("continuous", 200, scored=True))
    places = np.arange(20_000)
    pay = 50_000 + np.random.default_rng(0).normal(size=20_000) * 900 + 1000 * (places % 2) + 40_000 * (places < 1000)
    log = pd.DataFrame({"site": "new", "sex": np.array(["f", "m"])[places % 2], "pay": pay, "month": 1})
    with warnings.catch_warnings(action="ignore"):
        history = sites.update(log, 1, "pay").history()
    of_log = audit(log, "pay", sensitive="sex", task="site", period="month", target_type="continuous")
    assert history.verdict == of_log.verdict == "not met"
    assert history.tasks["gap"].item() == pytest.approx(of_log.tasks["gap"].item(), rel=0.02)


@pytest.mark.parametrize(
    ("again", "columns"),
    [
        (lambda: month()[::-1], ["site", "sex", "score", "hired"]),
        (lambda: month()[::-1], ["site", "sex", "proxy", "hired"]),
        (lambda: pd.concat([month(), month(3)]), ["site", "sex", "score", "hired"]),
        (lambda: pd.concat([month(3), month(3)]), ["site", "sex", "score", "hired"]),
    ],
    ids=["stale", "stale log", "grown", "doubled"],
)
def test_rows_that_count_twice_are_never_met(again, columns):
    sites = adapted().update(month()[columns], 1, "hired")
    with pytest.warns(UserWarning, match="At 'north', 'south': The rows repeat"):
        sites = sites.update(again()[columns], 2, "hired")
    assert sites.history(max_gap=0.9, min_ratio=None).verdict == "not enough evidence"
    assert sites.update(month(3), 2, "hired", overwrite=True).history(max_gap=0.9, min_ratio=None).verdict == "met"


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
        (lambda rows: rows.assign(hired=None), {}, "decisions is empty"),
        (lambda rows: rows.replace({"hired": {"no": None}}), {}, "either positive or empty"),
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
