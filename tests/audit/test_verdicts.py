"""Decisions that look fair by one figure and are not. None of them is ever "met"."""

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import EpisodicDataModule, TaskCorrection, audit, load
from tests.audit.helpers import (
    TRAINING,
    UNDECIDED,
    ByMerit,
    applicants,
    audit_counts,
    by_merit,
    codes,
    people_of,
    quiet,
)
from tests.helpers import datamodule, sites
from tests.rollout.helpers import adapt_all, fit, fitted, new_sites

pytestmark = quiet


def both(model, rows, **options):
    """Give a model's evidence, and the row of its audit, after checking that they agree."""
    evidence, row = model.evaluate(rows, **options), model.audit(rows, **options).tasks.iloc[0]
    assert (evidence.verdict, evidence.gap) == (row["verdict"], pytest.approx(row["gap"], nan_ok=True))
    return evidence, row


def one_task(table, decision="hired", **options):
    return audit(table, decision, sensitive="sex", **options).tasks.iloc[0]


def test_a_small_gap_with_a_low_impact_ratio_is_not_met():
    evidence, _ = both(by_merit(), applicants(("new", "f", 1160, 14_500), ("new", "m", 2030, 14_500)))
    assert (evidence.gap, evidence.impact_ratio) == pytest.approx((0.06, 0.08 / 0.14))
    assert evidence.verdict == "not met"


@pytest.mark.parametrize("criterion", ["equal_opportunity", "equalized_odds"])
@pytest.mark.slow
def test_a_model_is_judged_by_its_own_criterion(criterion):
    table = sites((1500,) * 6 + (21_000,))
    table = table.assign(score=1.5 * table["skill"] + table["proxy"])
    fair = fit(TaskCorrection("score", criterion), datamodule(table, test_tasks=["site-6"]))
    rows = table[table["site"] == "site-6"]
    site = fair.adapt(rows[:1000])
    evidence, row = both(site, rows[1000:])
    assert evidence.verdict == "met" and row["parity_gap"] > 0.1
    assert evidence.gap == evidence.gaps["gap"][criterion]
    assert both(site, rows[1000:], criterion="demographic_parity")[0].verdict == "not met"
    assert both(site, rows[1000:].drop(columns="outcome"))[0].verdict == UNDECIDED


def test_evaluate_judges_each_site_so_that_opposite_gaps_cannot_cancel():
    rows = applicants(("a", "f", 2220, 4000), ("a", "m", 1780, 4000), ("b", "f", 1660, 4000), ("b", "m", 2340, 4000))
    evidence = by_merit().evaluate(rows)
    assert (evidence.verdict, evidence.task, evidence.gap) == ("not met", "b", pytest.approx(0.17))
    assert evidence.tasks["gap"].tolist() == pytest.approx([0.11, 0.17])


@pytest.mark.parametrize(
    "rows",
    [
        TRAINING.query("site == 'old-0'"),
        TRAINING.query("site != 'old-3'").drop(columns=["site", "outcome"]).sample(frac=0.7, random_state=0),
        TRAINING.query("site == 'old-1'").assign(site="renamed"),
        pd.concat([TRAINING[::4][:1500], applicants(("a", "f", 1000, 2000), ("a", "m", 1000, 2000))]).assign(site="a"),
    ],
    ids=["named", "without their task", "renamed", "among others"],
)
def test_rows_of_the_training_table_are_never_met(rows):
    by_merit().save("site")
    rows.to_csv("rows.csv", index=False)
    evidence, row = both(load("site", network=ByMerit()), "rows.csv")
    assert evidence.interval[1] < 0.1 and evidence.verdict == UNDECIDED and "training_rows" in codes(row)


@pytest.mark.parametrize("site", ["old-0", "old-3"])
def test_later_rows_of_a_training_task_and_those_of_a_test_task_can_be_met(site):
    rows = applicants((site, "f", 500, 1000), (site, "m", 500, 1000)) if site == "old-0" else TRAINING[6000:]
    assert both(by_merit(), rows)[0].verdict == "met"


def test_a_model_that_is_within_the_bound_and_beyond_its_own_aim_says_so():
    site, rows = fitted("TaskCorrection").adapt(), new_sites((60_000,), seed=3)
    selected = site.predict(rows) == "yes"

    def with_gap(gap):
        rates = {"f": 0.5, "m": 0.5 + gap}
        parts = [
            rows[(rows["sex"] == sex) & (selected == chosen)][: round(10_000 * (rate if chosen else 1 - rate))]
            for sex, rate in rates.items()
            for chosen in (True, False)
        ]
        return both(site, pd.concat(parts))[0]

    assert with_gap(0.05).verdict == "met" and "misses_aim" in with_gap(0.05).caution_codes
    assert "misses_aim" not in with_gap(0.02).caution_codes


def visits(seed, rates=(0.4425, 0.5575), people=100):
    """People of two groups with about 25 rows each, whose labels differ from visit to visit."""
    rng = np.random.default_rng(seed)
    cells = [("new", sex, rng.binomial(people, rate), people) for sex, rate in zip("fm", rates, strict=True)]
    once = applicants(*cells, seed=seed).rename_axis("patient_id").reset_index()
    rows = once.loc[once.index.repeat(1 + rng.poisson(24, len(once)))].reset_index(drop=True)
    return rows.assign(outcome=rows["outcome"].where(rng.random(len(rows)) < 0.9, "no"))


@pytest.mark.parametrize("given", ["named", "unnamed", "no identifier", "no label"])
def test_visits_of_the_same_people_are_not_met_beyond_the_stated_rate(given):
    dropped = {"no identifier": ["patient_id"], "no label": ["patient_id", "outcome"]}.get(given, [])
    person = "patient_id" if given == "named" else None
    rows = pd.concat(visits(seed).assign(site=seed) for seed in range(40)).drop(columns=dropped)
    tasks = by_merit().audit(rows, person=person, min_ratio=None).tasks
    assert (tasks["verdict"] == "met").sum() <= 2
    if not dropped:
        assert ((tasks["gap_low"] <= 0.115) & (tasks["gap_high"] >= 0.115)).sum() >= 37


@pytest.mark.parametrize("identified", [True, False])
def test_a_forecast_counts_people_and_not_their_visits(identified):
    rng, people = np.random.default_rng(0), new_sites((200,), labelled=0).rename_axis("patient_id").reset_index()
    rows = people.loc[people.index.repeat(1 + rng.poisson(24, 200))].reset_index(drop=True)
    if identified:
        rows["skill"] += rng.normal(size=len(rows)) / 1000
    else:
        rows = rows.drop(columns="patient_id")
    once, often = (fitted("TaskCorrection").adapt(unlabelled=table).forecast() for table in (people, rows))
    assert 180 < often.rows <= 200 and often.interval == pytest.approx(once.interval, abs=0.01)


@pytest.mark.parametrize("name", ["id", "ApplicantID", "email", "whatever"])
def test_a_table_of_few_people_copied_many_times_is_not_met(name):
    people = people_of(("a", "f", 10, 20), ("a", "m", 10, 20)).assign(**{name: range(40)})
    row = one_task(pd.concat([people] * 50, ignore_index=True))
    assert row["verdict"] == UNDECIDED and row["gap_high"] == pytest.approx(one_task(people)["gap_high"])


@pytest.mark.parametrize(("selected", "others"), [(1, 0), (0, 1), (0.9, 0.2)])
def test_labels_that_depend_on_the_decision_give_no_error_rates(selected, others):
    rng, rows = np.random.default_rng(0), people_of(("a", "f", 1500, 3000), ("a", "m", 1500, 3000))
    good = pd.Series(rng.random(6000) < np.where(rows["hired"], 0.8, np.where(rows["sex"] == "f", 0.8, 0.1)))
    rows["good"] = good.where(rng.random(6000) < np.where(rows["hired"], selected, others))
    result = audit(rows, "hired", sensitive="sex", target="good", criterion="equal_opportunity")
    row = result.tasks.iloc[0]
    assert row["verdict"] == UNDECIDED and "selective_labels" in codes(row)
    assert row[["gap", "opportunity_gap", "odds_gap", "accuracy"]].isna().all()
    assert result.groups["true_positive_rate"].isna().all()
    assert one_task(rows.assign(good=good.where(rng.random(6000) < 0.1)), target="good")["opportunity_gap"] > 0.2


def test_labels_of_no_for_all_who_were_turned_down_meet_no_criterion_that_needs_labels():
    rows = people_of(("a", "f", 1500, 3000), ("a", "m", 1500, 3000))
    row = one_task(rows.assign(good=rows["hired"] & (rows.index % 5 > 0)), target="good", criterion="equal_opportunity")
    assert (row["gap"], row["verdict"]) == (0, UNDECIDED) and "labels_follow_decisions" in codes(row)


@pytest.mark.parametrize("spelling", ["NA", "", None, "Unknown", "prefer not to say"])
def test_rows_of_unknown_group_block_met_where_they_break_a_bound(spelling):
    known = [("a", "f", 1000, 2000), ("a", "m", 1000, 2000), ("a", "?", 1500, 3000)]
    row = audit_counts(*known, ("a", spelling, 30, 300)).tasks.iloc[0]
    assert (row["verdict"], row["unknown_rows"]) == (UNDECIDED, 3300)
    assert "unknown_group_differs" in codes(row) and repr(spelling or "") in row["cautions"]
    assert both(by_merit(), applicants(*known, ("a", spelling, 30, 300)))[0].verdict == UNDECIDED
    for harmless in [("a", spelling, 145, 300), ("a", spelling, 0, 2)]:
        assert audit_counts(*known, harmless).tasks["verdict"].item() == "met"


def test_missing_replaces_the_usual_spellings():
    cells = [("a", "W", 1000, 2000), ("a", "B", 1000, 2000), ("a", "NA", 30, 300), ("a", "-9", 50, 100)]
    result = audit_counts(*cells, missing=[-9])
    assert result.tasks[["verdict", "unknown_rows"]].iloc[0].tolist() == ["not met", 100]
    assert result.groups["group"].tolist() == ["B", "NA", "W"]


def test_unknown_is_no_group_in_an_audit_or_in_training():
    result = audit_counts(("a", "f", 1000, 2700), ("a", "m", 1000, 2700), ("a", "Unknown", 1800, 4600))
    assert result.groups["group"].tolist() == ["f", "m"] and result.groups["impact_ratio"].tolist() == [1, 1]
    assert result.tasks["unknown_rows"].item() == 4600
    assert datamodule(sites(groups=["f", "m", "Unknown"])).num_groups == 2


def test_a_rare_adverse_decision_that_falls_on_one_group_is_not_met():
    cells = ("a", "f", 100, 10_000), ("a", "m", 800, 10_000)
    row = audit_counts(*cells, adverse=True).tasks.iloc[0]
    assert (row["verdict"], row["adverse_ratio"], row["impact_ratio"]) == ("not met", 0.125, pytest.approx(92 / 99))
    assert both(by_merit(), applicants(*cells), adverse=True)[0].verdict == "not met"
    assert audit_counts(("a", "f", 790, 10_000), cells[1], adverse=True).tasks["verdict"].item() == "met"


@pytest.mark.parametrize("wild", [[0, 1], [0, 2], [1, 3]])
def test_two_wild_cells_hide_no_gap_in_pay(wild):
    sex = np.arange(8000) % 2
    pay = np.random.default_rng(0).normal(50_000 + 10_000 * sex, 10_000)
    pay[wild] = 99_999_999
    assert one_task(pd.DataFrame({"sex": sex, "pay": pay}), "pay", target_type="continuous")["verdict"] != "met"


@pytest.mark.parametrize(("sigma", "ratio"), [(1.5, 0.78), (2, 0.78), (2, 1 / 1.22), (0.3, 0.78)])
def test_skewed_amounts_whose_means_differ_by_a_fifth_are_not_met(sigma, ratio):
    amounts = np.random.default_rng(0).lognormal(7, sigma, 100_000)
    rows = pd.DataFrame({"sex": np.repeat(["f", "m"], len(amounts)), "paid": np.r_[ratio * amounts, amounts]})
    row = one_task(rows, "paid", target_type="continuous")
    assert row["verdict"] == "not met" and row["impact_ratio"] == pytest.approx(ratio)


def test_amounts_on_both_sides_of_zero_have_no_ratio():
    rows = pd.DataFrame({"sex": np.arange(20_000) % 2, "change": np.random.default_rng(0).normal(size=20_000)})
    row = one_task(rows, "change", target_type="continuous")
    assert row["verdict"] == "met" and "impact_ratio" not in row
    with pytest.raises(ValueError, match="negative amounts"):
        one_task(rows, "change", target_type="continuous", min_ratio=0.8)


@pytest.mark.parametrize(("shift", "verdict"), [(15, "not met"), (4, "not met"), (0, "met")])
def test_small_gaps_in_many_classes_add_up(shift, verdict):
    sex = np.arange(30_000) % 2
    rows = pd.DataFrame({"sex": sex, "post": np.random.default_rng(0).integers(15, size=len(sex)) + shift * sex})
    row = one_task(rows, "post", target_type="multiclass")
    rates = pd.crosstab(rows["post"], sex, normalize="columns")
    assert row["gap"] < 0.08 and row["verdict"] == verdict
    assert row["distribution_gap"] == pytest.approx((rates[0] - rates[1]).clip(lower=0).sum())


def test_a_model_that_is_worse_than_chance_is_never_met():
    rows = applicants(("new", "f", 1000, 2000), ("new", "m", 1000, 2000))
    assert both(by_merit(), rows)[0].verdict == "met"
    evidence, row = both(by_merit(), rows.replace({"outcome": {"yes": "no", "no": "yes"}}))
    assert evidence.verdict == UNDECIDED and "worse_than_chance" in codes(row)


@pytest.mark.parametrize("stray", ["Y", "unknown", "TRUE", "yess", "pending"])
def test_a_value_that_would_wrongly_count_as_no_is_refused(stray):
    rows = sites()
    rows.loc[::7, "outcome"] = stray
    with pytest.raises(ValueError, match=f"{stray!r} would count as negative"):
        audit(rows, "outcome", "yes", "sex")
    with pytest.raises(ValueError, match=f"{stray!r} would count as negative"):
        audit(rows.assign(hired="yes"), "hired", "yes", "sex", target="outcome")
    with pytest.raises(ValueError, match=f"{stray!r} would count as negative"):
        EpisodicDataModule(rows, "site", "outcome", ["yes"], "sex").describe()


def test_other_outcomes_count_as_negative_and_a_second_spelling_can_be_listed():
    rows = pd.DataFrame({"sex": ["f", "m"] * 6, "hired": ["hired", "Y", "fired", "not hired"] * 3})
    assert audit(rows, "hired", ["hired", "Y"], "sex").groups["selected"].tolist() == [3, 3]


@pytest.mark.parametrize(("written", "threshold"), [("33.3%", 0.333), ("57%", 0.57), ("1.1%", 0.011), ("8,2 %", 0.082)])
def test_a_percentage_at_the_threshold_is_selected(written, threshold):
    pd.DataFrame({"sex": ["f", "m"] * 2, "score": [written, written, "0%", "100%"]}).to_csv("rows.csv", index=False)
    assert audit("rows.csv", sensitive="sex", score_column="score", threshold=threshold).groups[
        "selected"
    ].tolist() == [1, 2]


def test_a_table_of_counts_has_its_peoples_gap_and_is_refused_without_count():
    counts = pd.DataFrame({"admitted": ["yes", "no"] * 2, "sex": list("mmff"), "n": [1198, 1493, 557, 1278]})
    assert one_task(counts, "admitted", count="n")["gap"] == pytest.approx(1198 / 2691 - 557 / 1835)
    with pytest.raises(ValueError, match="count='n'"):
        one_task(counts, "admitted")
    assert one_task(pd.concat([counts] * 9), "admitted")["rows"] == 36


@pytest.mark.parametrize(("selected", "verdict"), [(1300, UNDECIDED), (1010, "met")])
def test_sites_that_differ_only_in_capitals_are_named_and_not_met_where_they_differ(selected, verdict):
    cells = [
        ("A7qJ", "f", selected),
        ("A7qJ", "m", 2000 - selected),
        ("A7qj", "f", 2000 - selected),
        ("A7qj", "m", selected),
    ]
    result = audit_counts(*((*cell, 2000) for cell in cells))
    assert result.tasks["verdict"].tolist() == [verdict]
    assert any("'A7qJ' and 'A7qj'" in note for note in result.notes)


@pytest.mark.parametrize(("selected", "verdict"), [(1500, UNDECIDED), (1010, "met")])
def test_spellings_of_a_group_are_one_group_and_not_met_where_they_differ(selected, verdict):
    cells = [("F", selected), ("f", 2000 - selected), ("M", 1000), ("m ", 1000)]
    result = audit_counts(*(("a", *cell, 2000) for cell in cells))
    assert result.groups["group"].tolist() == ["F", "M"] and result.tasks["verdict"].item() == verdict


def test_the_models_of_many_tasks_evaluate_as_they_audit():
    models, rows = adapt_all(fitted("TaskCorrection"), new_sites()), new_sites((900,) * 3, seed=4)
    pd.testing.assert_frame_equal(models.evaluate(rows).tasks, models.audit(rows).tasks)
