"""New rows are set against what the model saw: the plainly broken are refused, and ordinary ones never."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from lightning_fairmeta import PDFM, TaskCorrection, load
from tests.helpers import datamodule, sites
from tests.rollout.helpers import adapt_all, fit

SCALES = {"logit": lambda z: z, "probability": expit, "percent": lambda z: 100 * expit(z)}
SCALES["points"] = lambda z: 600 + 40 * z


def working(sizes, seed, scale="probability", prefix="new"):
    """Rows with many kinds of column. Three describe the site, and one only goes on."""
    rows, rng = sites(sizes, seed), np.random.default_rng(seed + 1)
    count, site = len(rows), np.repeat(np.arange(len(sizes)), sizes)
    return rows.assign(
        site=rows["site"].str.replace("site", prefix),
        risk=SCALES[scale](1.5 * rows["skill"] + rows["proxy"] - 0.5),
        hours=np.where(rng.random(count) < 0.5, 40, rng.normal(38, 10, count).clip(1).round()),
        pay=rng.lognormal(10.5, 0.6, count).round(),
        bonus=rng.lognormal(7, 2, count) * (rng.random(count) < 0.08),
        rooms=np.where(rng.random(count) < 0.3, np.nan, rng.integers(1, 6, count)),
        beds=(site * 37 % 11 + 1) * (50 if prefix == "old" else 130),
        region=[f"{prefix} region {number // 2}" for number in site],
        ward=[f"{prefix} {number} {ward}" for number, ward in zip(site, rng.integers(3, size=count), strict=True)],
        year=rng.integers(2019, 2021, count) + (0 if prefix == "old" else 9),
    )


@cache
def correction(scale="probability"):
    return fit(TaskCorrection("risk"), datamodule(working((250,) * 8, 0, scale, "old")))


@cache
def models(scale="probability"):
    return adapt_all(correction(scale), working((200,) * 6, 1, scale))


@pytest.mark.parametrize(
    ("fitted_on", "given"),
    [
        ("logit", "probability"),
        ("percent", "probability"),
        ("probability", "percent"),
        ("probability", "logit"),
        ("logit", "points"),
        ("points", "probability"),
    ],
)
def test_one_sites_scores_on_another_scale_are_refused(fitted_on, given):
    rows = working((40,) * 6, 2, fitted_on)
    rows["risk"] = rows["risk"].mask(rows["site"] == "new-3", working((40,) * 6, 2, given)["risk"])
    for call in (models(fitted_on).predict, correction(fitted_on).adapt_all):
        with pytest.raises(ValueError, match="'risk'.* of 'new-3'.*check=False"):
            call(rows)
    assert models(fitted_on).predict(rows, check=False).notna().all()


def test_the_other_classs_probability_is_refused_and_a_much_stronger_site_is_not():
    def scored(rows, shift=0.0):
        rng = np.random.default_rng(len(rows))
        risk = expit(rows["skill"] + rows["proxy"] / 2 - 3 + shift)
        return rows.assign(risk=risk, outcome=np.where(rng.random(len(rows)) < risk, "yes", "no"))

    learned = fit(TaskCorrection("risk", capacity=0.15), datamodule(scored(sites((600,) * 8))))
    rows = sites((400,), 1).drop(columns="site")
    site = learned.adapt(unlabelled=scored(rows[:200], shift=2))
    flipped = scored(rows).assign(risk=lambda rows: 1 - rows["risk"])
    for call in (site.predict, learned.adapt):
        with pytest.raises(ValueError, match="'risk' is far larger.*for the same label"):
            call(flipped)
    assert (site.predict(scored(rows[200:], shift=2)) == "yes").mean() == pytest.approx(0.15, abs=0.08)


def test_a_single_score_in_percent_is_refused():
    row = working((1,), 2).iloc[0].to_dict()
    with pytest.raises(ValueError, match="'risk'.* such as 45"):
        models().predict(row | {"risk": 45.0})


BROKEN = {
    "minutes": ("hours", lambda hours: hours * 60),
    "shares of a week": ("hours", lambda hours: hours / 168),
    "monthly": ("pay", lambda pay: pay / 12),
    "cents": ("pay", lambda pay: pay * 100),
    "a rare payment in cents": ("bonus", lambda bonus: bonus.where(bonus.index % 3 > 0, 2000) * 1000),
    "empty": ("hours", lambda hours: hours * np.nan),
    "empty where some were": ("rooms", lambda rooms: rooms * np.nan),
    "empty categories": ("colour", lambda colour: colour.where(colour == "")),
    "filled with zeros": ("pay", lambda pay: pay * 0),
    "a code for missing": ("hours", lambda hours: hours.mask(hours.index % 7 == 0, -999)),
    "respelled": ("colour", lambda colour: colour.str[0]),
    "filled with one value": ("proxy", lambda proxy: proxy * 0 + 1),
    "decisions for scores": ("risk", lambda risk: risk.round()),
    "a tenth of the scores": ("risk", lambda risk: risk / 10),
    "one score for all": ("risk", lambda risk: risk * 0 + 0.5),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_column_is_refused_at_its_task_and_is_never_met(fault):
    column, spoil = BROKEN[fault]
    rows = working((200,) * 6, 2)
    rows[column] = rows[column].mask(rows["site"] == "new-3", spoil(rows[column]))
    with pytest.raises(ValueError, match=f"^Column '{column}' [^']* of 'new-3'[,.].*check=False"):
        models().predict_proba(rows)
    codes = models().audit(rows).tasks.set_index("task")["caution_codes"]
    assert [task for task, own in codes.items() if "broken_rows" in own] == ["new-3"]


def test_tasks_of_one_row_each_show_a_wrong_unit_together():
    rows = working((1,) * 6, 2)
    with pytest.raises(ValueError, match="'hours'"):
        models().predict(rows.assign(hours=rows["hours"] * 60))


def test_a_few_odd_cells_are_scored_and_named():
    rows = working((100,), 2)
    clean = models().predict_proba(rows)
    rows.loc[0, "hours"] = 2400
    rows.loc[1, "colour"] = "mauve"
    rows.loc[2, "pay"] = np.nan
    with pytest.warns(UserWarning, match="'colour'.*'mauve' at index 1.*'hours'.*'pay' is empty"):
        scores = models().predict_proba(rows)
    assert scores.notna().all() and scores[3:].equals(clean[3:])


@pytest.mark.parametrize("batches", [10, pytest.param(400, marks=pytest.mark.slow)])
def test_unchanged_rows_are_not_refused_at_any_size(batches):
    rows, rng = working((4000,) * 6, 3), np.random.default_rng(0)
    of_sites = [own for _, own in rows.groupby("site")]
    few = adapt_all(correction(), working((12,) * 6, 4))
    refused = 0
    for size in (1, 2, 3, 5, 8, 20, 100, 1000):
        for number in range(batches):
            batch = (of_sites[number % 6] if number % 3 else rows).sample(size, random_state=rng)
            try:
                with warnings.catch_warnings(action="ignore"):
                    (few if number % 2 else models()).predict(batch)
            except ValueError:
                refused += 1
    assert refused < 8 * batches / 1000


@pytest.mark.filterwarnings("error")
def test_new_sites_sorted_rows_and_a_chosen_few_are_ordinary():
    rows = working((600,), 5)
    site = correction().adapt(unlabelled=rows[:300])
    later = rows[300:]
    for chosen in (later.nlargest(30, "risk"), later.nsmallest(30, "pay"), later.query("hours == 40 and bonus == 0")):
        assert site.predict(chosen).notna().all()


@pytest.mark.parametrize("arrives_as", [41, "41", "site 041"])
def test_rows_are_never_decided_by_another_sites_rule(arrives_as):
    rows = working((100,) * 2, 1).replace({"site": {"new-0": "041", "new-1": "007"}})
    together = adapt_all(correction(), rows)
    changed = rows.assign(site=rows["site"].astype(object).replace("041", arrives_as))
    for model, given in [(together, changed), (together["041"], changed[:100]), (together["041"], rows[100:])]:
        with pytest.raises(ValueError, match="check=False"):
            model.predict(given)
    with pytest.raises(ValueError, match="check=False"):
        together["041"].predict(changed.iloc[0].to_dict())
    respelled = adapt_all(correction(), changed[:100])
    with pytest.raises(ValueError, match="beside that of '041'"):
        together.updated_by(respelled)
    assert len(together.updated_by(respelled, check=False)) == 3
    with pytest.raises(ValueError, match="of 2 tasks"):
        correction().adapt(unlabelled=rows[:100].drop(columns="site")).predict(rows)


@pytest.mark.parametrize("labels", [("no", "yes"), (0, 1)])
def test_an_empty_row_keeps_its_place_and_gets_no_decision(labels):
    table = sites().replace({"outcome": dict(zip(("no", "yes"), labels, strict=True))})
    site = fit(TaskCorrection("skill"), datamodule(table, positive=labels[1])).adapt()
    rows = table[:5].set_axis([0, 1, 3, 4, 5])
    rows.reindex(range(6)).to_csv("rows.csv", index=False)
    for given in (rows.reindex(range(6)), "rows.csv"):
        decisions = site.predict(given)
        assert decisions.isna().tolist() == [False, False, True, False, False, False]
        assert decisions.dropna().tolist() == site.predict(rows).tolist()
        assert len(site.explain(given)) == len(site.encode(given)) == len(site.predict_proba(given)) == 6


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize("name", ["correction", "aware"])
def test_one_row_as_a_dict_or_a_series_gets_what_it_gets_in_a_table(name):
    def dated(rows):
        return rows.assign(since=(pd.Timestamp("2020-01-01") + pd.to_timedelta(rows.index * 7, "h")).astype(str))

    learned = correction()
    if name == "aware":
        learned = fit(PDFM(group_aware=True), datamodule(dated(working((100,) * 8, 0, prefix="old"))))
    adapt_all(learned, dated(working((100,) * 3, 1, prefix="old"))).save("sites")
    together, rows = load("sites"), dated(working((10,) * 3, 2, prefix="old"))
    rows.loc[0, "colour"] = " RED"
    rows.loc[1, "hours"] = 2400
    expected = together.predict_proba(rows)
    for place, row in enumerate(rows.to_dict("records")):
        assert together.predict_proba(row).tolist() == pytest.approx([expected[place]], abs=1e-6)
    assert together.predict(rows.iloc[7]).tolist() == together.predict(rows[7:8]).tolist()


def test_slips_in_a_call_get_a_plain_message():
    with pytest.raises(ValueError, match="takes no max_gap=.*constructor"):
        correction().adapt(max_gap=0.1)
    table = sites().rename(columns={"skill": "outcome_score"})
    site = fit(TaskCorrection("outcome_score"), datamodule(table)).adapt()
    with pytest.raises(ValueError, match="no column 'outcome_score' for the model's inputs. Its columns"):
        site.predict(table.drop(columns="outcome_score"))


@pytest.mark.parametrize(
    ("column", "change", "rows_that", "share"),
    [
        ("colour", lambda colour: colour.mask(colour.index % 10 < 3, "mauve"), "are new to the model", 0.3),
        ("hours", lambda hours: hours.mask(hours.index % 10 < 4), "are empty", 0.4),
    ],
)
@pytest.mark.filterwarnings("ignore:Column")
def test_a_new_category_and_empty_cells_are_drift_and_are_scored(column, change, rows_that, share):
    rows = working((400,), 2)
    rows[column] = change(rows[column])
    (found,) = models().audit(rows).drift.itertuples()
    assert (found.column, found.rows_that, found.share_before, found.share_now) == (column, rows_that, 0, share)
    assert models().predict(rows).notna().all()


def test_many_small_changes_among_categories_add_up_to_drift():
    def with_jobs(rows, weights):
        jobs = np.random.default_rng(len(rows)).choice(60, len(rows), p=weights / weights.sum())
        return rows.assign(job=[f"job {number}" for number in jobs])

    even = np.ones(60)
    learned = fit(TaskCorrection("skill"), datamodule(with_jobs(sites((400,) * 8), even)))
    site = learned.adapt(unlabelled=with_jobs(sites((600,), 1), even).drop(columns="site"))
    later = sites((700,), 2).drop(columns="site")
    assert site.audit(with_jobs(later, even)).drift.empty
    assert site.audit(with_jobs(later, np.tile([1.0, 5.0], 30))).drift["column"].tolist() == ["job"]


def test_a_date_that_moves_on_is_no_drift():
    def dated(rows, start):
        return rows.assign(seen=pd.Timestamp(start) + pd.to_timedelta(rows.index * 7 % 300, "D"))

    learned = fit(TaskCorrection("skill"), datamodule(dated(sites(), "2020-01-01")))
    site = learned.adapt(unlabelled=dated(sites((300,), 1), "2020-06-01").drop(columns="site"))
    later = dated(sites((300,), 2), "2030-01-01").drop(columns="site")
    assert site.audit(later).drift.empty and site.predict(later).notna().all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("periods", "adapted_in", "now"), [(range(1, 53), 52, 1), (range(12), 11, 0), (range(1, 366), 365, 2)]
)
def test_a_new_year_and_a_much_larger_site_are_ordinary(periods, adapted_in, now):
    table = sites((250,) * 8)
    table["period"] = np.resize(periods, len(table))
    table["beds"] = np.repeat([50, 80, 100, 120, 150, 200, 250, 300], 250)
    learned = fit(TaskCorrection("skill"), datamodule(table, kinds={"beds": "number", "period": "number"}))
    rows = sites((600,), 1).assign(site="new", beds=2500)
    site = learned.adapt(unlabelled=rows[:300].assign(period=adapted_in - rows.index[:300] % 2))
    assert site.predict(rows[300:].assign(period=now)).notna().all()
