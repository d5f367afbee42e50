"""All sites together, the rows that a verdict needs, several rows of one person, and counts from a warehouse."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import audit
from lightning_fairmeta.auditing import decisions
from tests.audit.helpers import UNDECIDED, audit_counts, codes, people_of, quiet
from tests.label_types.helpers import sites

pytestmark = quiet


def drawn(seed, rates, sizes):
    """Give the cells of sites whose groups have some true rates, both as (sites, groups)."""
    sizes = np.broadcast_to(sizes, np.shape(rates))
    selected = np.random.default_rng(seed).binomial(sizes, rates)
    return [(site, "fmx"[group], selected[site, group], sizes[site, group]) for site, group in np.ndindex(sizes.shape)]


@pytest.mark.parametrize(("rates", "verdict"), [((0.5, 0.52), "met"), ((0.42, 0.58), "not met")])
def test_sites_too_small_to_judge_give_a_verdict_together(rates, verdict):
    result = audit_counts(*drawn(0, [rates] * 45, 40))
    assert (result.tasks["verdict"] == UNDECIDED).sum() >= 43 and result.overall["verdict"].tolist() == [verdict]
    assert list(result.overall) == list(result.tasks) and result.overall["rows"].item() == 3600
    assert result.finding[0].startswith(f"All 45 sites together, by sex: {verdict}.")


def test_groups_are_compared_within_sites_with_mantel_and_haenszels_weights():
    # Women apply where few are taken, and are taken as often as men, or more.
    result = audit_counts(("a", "f", 900, 9000), ("a", "m", 100, 1000), ("b", "f", 820, 1000), ("b", "m", 2400, 3000))
    weights = np.array([9000 * 1000 / 10_000, 1000 * 3000 / 4000])
    (row,) = result.overall.itertuples()
    assert (row.gap, row.verdict) == (pytest.approx(weights @ [0, 0.02] / weights.sum()), "met")
    assert row.impact_ratio == pytest.approx(weights @ [0.1, 0.8] / (weights @ [0.1, 0.82]))


@pytest.mark.slow
def test_the_overall_interval_covers_where_sites_differ_in_size_level_and_mix():
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.2, 0.7, (30, 1)) + np.array([0, 0.1, 0.04])
    sizes = rng.choice([0, 3, 20, 150], rates.shape)
    found = pd.concat(audit_counts(*drawn(seed, rates, sizes), min_ratio=None).overall for seed in range(40))
    assert ((found["gap_low"] <= 0.1) & (found["gap_high"] >= 0.1)).sum() >= 38
    assert (found["verdict"] != UNDECIDED).sum() <= 2


@pytest.mark.parametrize(
    ("rates", "size", "code"),
    [
        ([(0.4, 0.6), (0.6, 0.4)] * 30, 30, "gaps_cancel"),
        ([(0.04, 0.1), (0.1, 0.04)] * 60, 80, "gaps_cancel"),
        ([(0.5, 0.5)] * 30 + [(0.3, 0.7)], 500, "task_not_met"),
    ],
)
def test_all_together_are_not_met_where_gaps_cancel_or_one_site_fails(rates, size, code):
    row = audit_counts(*drawn(0, rates, size)).overall.iloc[0]
    assert row["gap_high"] < 0.1 and row["verdict"] == UNDECIDED and code in codes(row)


def test_groups_that_never_share_a_site_are_not_compared():
    cells = [("a", "f", 500, 1000), ("b", "m", 500, 1000)]
    row = audit_counts(*cells).overall.iloc[0]
    assert np.isnan(row["gap"]) and row["verdict"] == UNDECIDED
    row = audit_counts(*cells, ("a", "m", 500, 1000), ("c", "x", 0, 500)).overall.iloc[0]
    assert (row["gap"], row["verdict"]) == (0, UNDECIDED) and "lacks_group" in codes(row)


@pytest.mark.parametrize(("selected", "verdict"), [(4, "met"), (7, "not met")])
@pytest.mark.parametrize("table", ["tasks", "overall"])
def test_the_rows_needed_settle_the_verdict_and_fewer_do_not(selected, verdict, table):
    def judged(times):
        cells = [(site, sex, yes * times, 10 * times) for site in "ab" for sex, yes in (("f", 4), ("m", selected))]
        return getattr(audit_counts(*cells), table).iloc[0]

    times = judged(1)["rows_needed"] / judged(1)["rows"]
    enough = judged(int(np.ceil(times)))
    assert enough["verdict"] == verdict and np.isnan(enough["rows_needed"])
    assert judged(int(0.98 * times))["verdict"] == UNDECIDED


@pytest.mark.parametrize("selected", [(4, 5), (0, 0)], ids=["on the bound", "constant"])
def test_no_number_of_rows_settles_some_verdicts(selected):
    assert audit_counts(("a", "f", selected[0], 10), ("a", "m", selected[1], 10)).tasks["rows_needed"].isna().all()


def repeated(visits, dependence, tasks=200, amounts=False):
    """Tasks of 80 people whose true gap is 0.1. A share of each person's rows repeat that person's own outcome."""
    rng = np.random.default_rng(0)
    person = np.arange(80 * tasks).repeat(visits(rng, 80 * tasks))
    chance = np.where(rng.random(len(person)) < dependence, rng.random(80 * tasks)[person], rng.random(len(person)))
    outcome = chance + 0.1 * (person % 2) if amounts else chance < 0.3 + 0.1 * (person % 2)
    return pd.DataFrame({"site": person // 80, "sex": person % 2, "who": person, "hired": outcome})


@pytest.mark.parametrize("dependence", [0.5, 1])
@pytest.mark.parametrize(
    "visits", [lambda rng, n: np.full(n, 10), lambda rng, n: rng.zipf(1.8, n).clip(1, 100)], ids=["even", "skewed"]
)
def test_intervals_cover_with_several_rows_of_a_person(visits, dependence):
    rows = repeated(visits, dependence)
    plain, allowed = (
        audit(table, "hired", sensitive="sex", task="site", person=person).tasks
        for table, person in [(rows.drop(columns="who"), None), (rows, "who")]
    )
    assert (allowed["gap_high"] >= 0.1).mean() >= 0.97
    assert (plain["gap_high"] >= 0.1).mean() < (allowed["gap_high"] >= 0.1).mean()
    assert plain["gap"].equals(allowed["gap"])


def test_intervals_of_amounts_cover_with_several_rows_of_a_person():
    rows = repeated(lambda rng, n: np.full(n, 10), 1, amounts=True)
    groups = audit(rows, "hired", sensitive="sex", task="site", person="who", target_type="continuous").groups
    means = 0.5 + 0.1 * groups["group"].astype(int)
    assert 0.93 <= ((groups["mean_low"] <= means) & (means <= groups["mean_high"])).mean() <= 0.99


def test_independent_rows_of_a_person_and_rows_of_nobody_lose_little():
    rows = repeated(lambda rng, n: np.full(n, 10), 0, tasks=20)

    def width(table, **options):
        found = audit(table, "hired", sensitive="sex", task="site", **options).groups
        return (found["selection_rate_high"] - found["selection_rate_low"]).mean()

    plain = width(rows.drop(columns="who"))
    assert plain < width(rows, person="who") < 1.15 * plain
    assert width(rows.assign(who=rows["who"].where(rows.index % 800 == 0)), person="who") < 1.02 * plain


def test_somebody_who_applies_at_every_site_counts_once_overall():
    people = people_of(("a", "f", 20, 40), ("a", "m", 20, 40)).assign(who=range(80))
    rows = pd.concat(people.assign(site=site) for site in range(50))
    result = audit(rows, "hired", sensitive="sex", task="site", person="who")
    assert result.overall["gap_high"].item() == pytest.approx(result.tasks["gap_high"][0])


def test_people_who_return_only_in_a_later_part_of_a_file_are_found(monkeypatch):
    monkeypatch.setattr(decisions, "_ROWS_AT_ONCE", 50)
    people = people_of(("a", "f", 30, 60), ("a", "m", 30, 60)).sample(frac=1, random_state=0).assign(id=range(120))
    assert audit(pd.concat([people] * 20), "hired", sensitive="sex").tasks["verdict"].item() == UNDECIDED


@pytest.mark.parametrize(
    "column",
    [
        {"id": lambda rows: rows.groupby("site").cumcount()},
        {"manager_id": lambda rows: np.arange(len(rows)) % 100},
        {"gender_id": lambda rows: (rows["sex"] == "f") * 50 + np.arange(len(rows)) % 25},
        {"height": lambda rows: (rows["sex"] == "f") * 50 + np.random.default_rng(0).integers(30, size=len(rows))},
    ],
    ids=lambda column: next(iter(column)),
)
def test_other_columns_that_repeat_are_not_taken_for_people(column):
    rows = people_of(*((site, sex, 250, 500) for site in "abc" for sex in "fm")).sample(frac=1, random_state=0)
    assert audit(rows.assign(**column), "hired", sensitive="sex", task="site").notes == []


@pytest.mark.parametrize("target_type", ["binary", "multiclass", "continuous"])
def test_counts_give_what_their_people_do(target_type):
    rows = sites("multiclass", (400,) * 3)[["site", "sex", "colour", "outcome"]]
    rows["outcome"] = rows["outcome"].map({"low": 0, "mid": 1, "high": 1 if target_type == "binary" else 5})
    rows = rows.assign(label=rows["outcome"].where(rows.index % 7 > 0, 0), sex=rows["sex"].where(rows.index % 50 > 0))
    counts = rows.value_counts(dropna=False).reset_index()
    options = {"sensitive": ["sex", "colour"], "task": "site", "target": "label", "target_type": target_type}
    expected, found = audit(rows, "outcome", **options), audit(counts, "outcome", count="count", **options)
    for name, table in expected.tables.items():
        pd.testing.assert_frame_equal(found.tables[name], table)


def test_the_manuals_query_gives_the_audit_of_all_rows():
    duckdb = pytest.importorskip("duckdb")
    page = (Path(__file__).parents[2] / "docs" / "audit.md").read_text(encoding="utf-8")
    query = re.search(r"SELECT .*?GROUP BY [\w, ]+", page, re.DOTALL)[0]
    rows = people_of(*drawn(0, [(0.3, 0.5), (0.5, 0.5)], 700)).rename(columns={"hired": "outcome"})
    rows["site"] = rows["site"].map({0: "north", 1: "south"})
    rows.assign(sex=rows["sex"].where(rows.index % 40 > 0)).to_csv("sites.csv", index=False)
    counts = duckdb.sql(query).df()
    found = audit(counts, "outcome", sensitive="sex", task="site", count="n")
    expected = audit("sites.csv", "outcome", sensitive="sex", task="site")
    assert len(counts) == 12
    pd.testing.assert_frame_equal(found.tasks, expected.tasks)
    pd.testing.assert_frame_equal(found.overall, expected.overall)


@pytest.mark.parametrize("count", [-1, 2.5, None, "many"])
def test_a_count_that_is_no_number_of_people_is_refused(count):
    counts = pd.DataFrame({"hired": [True, False] * 2, "sex": list("ffmm"), "n": [5, count, 5, 5]})
    with pytest.raises(ValueError, match="index 1.*count="):
        audit(counts, "hired", sensitive="sex", count="n")


def test_a_task_whose_labels_follow_its_decisions_cannot_dilute_the_gap_of_the_others():
    positives = [("a", "f", 3000, 0), ("a", "m", 3000, 0), ("b", "f", 130, 70), ("b", "m", 160, 40)]
    cells = [
        (site, sex, hired, good, rows)
        for site, sex, found, missed in positives
        for hired, good, rows in [(1, 1, found), (0, 1, missed), (1, 0, 300), (0, 0, 1700)]
    ]
    table = pd.DataFrame(cells, columns=["site", "sex", "hired", "good", "n"])
    result = audit(table, "hired", None, "sex", "site", "good", count="n", criterion="equal_opportunity")
    assert result.tasks["gap"].tolist() == pytest.approx([0, 0.15])
    assert result.overall["verdict"].tolist() == [UNDECIDED]
    assert "task_unfit" in codes(result.overall.iloc[0])
