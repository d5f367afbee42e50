"""Evidence on adapted models: without labels, at many tasks, and after their rows have changed."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

from lightning_fairmeta import PDFM, audit, load
from lightning_fairmeta.core.intervals import p_value_of_change
from lightning_fairmeta.serving import routing
from tests.helpers import datamodule, sites
from tests.rollout.helpers import Page, adapt_all, fit, fitted, new_sites

LOOSE = {"max_gap": 0.3, "min_ratio": 0.4}


def with_race(rows):
    return rows.assign(race=np.random.default_rng(0).choice(["x", "y"], len(rows)))


@pytest.fixture(scope="module")
def together():
    return adapt_all(fitted("DecisionPDFM"), new_sites((500,) * 3))


def test_parity_needs_no_labels_and_the_other_figures_wait(together):
    site, rows = together["new-0"], new_sites((1500,), seed=4, labelled=1500)
    whole, some = site.evaluate(rows, 0.2), rows.assign(outcome=rows["outcome"].where(rows.index % 2 == 0))
    for given in (rows.drop(columns="outcome"), rows.assign(outcome=None), some):
        found = site.evaluate(given, 0.2)
        for name in ("rows", "gap", "interval", "impact_ratio", "impact_ratio_interval", "verdict"):
            assert getattr(found, name) == getattr(whole, name)
        if given is some:
            assert found.accuracy == site.evaluate(some.dropna()).accuracy != whole.accuracy
            assert found.labelled_rows == 750 and "some_unlabelled" in found.caution_codes
        else:
            assert np.isnan([found.accuracy, found.balanced_accuracy, *found.gaps["gap"][1:]]).all()
            assert "no_labels" in found.caution_codes and "nan" not in str(found)
    assert whole.verdict == "met"
    waiting = site.evaluate(rows.drop(columns="outcome"), 0.9, criterion="equal_opportunity")
    assert (waiting.verdict, waiting.rows_needed) == ("not enough evidence", None)


def test_without_labels_reused_rows_copies_and_a_rare_decision_are_still_named(together):
    site, rows = together["new-0"], new_sites((1000,), seed=4).drop(columns="outcome")
    assert site.evaluate(new_sites((500,) * 3).query("site == 'new-0'").drop(columns="outcome")).in_sample
    assert site.evaluate(pd.concat([rows] * 2)).repeated and not site.evaluate(rows).repeated
    scores = site.predict_proba(rows)
    assert "nearly constant" in str(site.evaluate(rows[(scores < 0.5) | (scores == scores.max())]))


def test_the_audit_of_models_is_that_of_their_predictions_whatever_they_were_trained_on(together, monkeypatch):
    rows = with_race(new_sites((700,) * 3, seed=4, labelled=300))
    table = rows.assign(decision=together.predict(rows))
    expected = audit(table, "decision", "yes", ["sex", "race"], "site", "outcome", **LOOSE)
    rows.to_csv("rows.csv", index=False)
    monkeypatch.setattr(routing, "_CELLS_AT_ONCE", 1)
    found = together.audit("rows.csv", ["sex", "race"], **LOOSE)
    pd.testing.assert_frame_equal(found.groups, expected.groups)
    figures = found.tasks.columns.drop(["cautions", "caution_codes"])
    pd.testing.assert_frame_equal(found.tasks[figures], expected.tasks[figures])
    assert "met" in set(found.tasks["verdict"]) and found.drift.empty and found.adapt_again == found.notes == []
    own = rows[rows["site"] == "new-1"].drop(columns=["sex", "outcome", "site"])
    alone = together["new-1"].audit(own, "race").tasks.iloc[0]
    assert alone["gap"] == expected.tasks.set_index(["task", "attribute"])["gap"]["new-1", "race"]


def test_a_task_is_never_met_on_reused_rows_or_copies(together):
    used, fresh = new_sites((500,) * 3), new_sites((500,) * 3, seed=4)
    rows = pd.concat(
        [used.query("site == 'new-0'"), *[fresh.query("site == 'new-1'")] * 2, fresh.query("site == 'new-2'")]
    )
    tasks = together.audit(rows, **LOOSE).tasks
    assert list(tasks["verdict"]) == ["not enough evidence", "not enough evidence", "met"]
    assert "in-sample" in tasks["cautions"][0] and "copies" in tasks["cautions"][1]


def test_a_task_without_a_model_is_named_and_is_to_be_adapted(together):
    rows = new_sites((200,) * 4, seed=4)
    result = together.audit(rows)
    assert result.drift_checked == 3 and not result.notes
    assert result.adapt_again == ["new-3"] and "other_task" in result.tasks["caution_codes"][3]
    other = together["new-0"].audit(rows)
    assert other.adapt_again == ["new-1", "new-2", "new-3"] and "other_task" in other.tasks["caution_codes"][1]


def test_the_label_is_no_protected_column():
    rows = new_sites(seed=4)
    with pytest.raises(ValueError, match="sensitive= names the label"):
        adapt_all(fitted("PDFM"), new_sites()).audit(rows, "outcome")


def working(sizes, seed, prefix="new"):
    """Rows with hours that pile up at 40, and a payment that is mostly 0 and has a long tail."""
    rows, rng = sites(sizes, seed), np.random.default_rng(seed)
    hours = np.where(rng.random(len(rows)) < 0.5, 40, rng.normal(38, 12, len(rows)).clip(1).round())
    paid = rng.lognormal(7, 2, len(rows)) * (rng.random(len(rows)) < 0.08)
    return rows.assign(hours=hours, paid=paid, site=rows["site"].str.replace("site", prefix))


@pytest.fixture(scope="module")
def at_work():
    return fit(PDFM(hidden=[4]), datamodule(working((300,) * 8, 0, "old")))


CHANGES = {
    "hours": lambda rows: rows["hours"] * 0.6,
    "paid": lambda rows: rows["paid"] + 500,
    "skill": lambda rows: rows["skill"] * 3,
    "proxy": lambda rows: rows["proxy"].where(rows.index % 2 == 0),
    "colour": lambda rows: rows["colour"].replace("red", "crimson"),
    "sex": lambda rows: rows["sex"].where(rows.index % 3 == 0, "m"),
}


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize("column", CHANGES)
def test_a_change_names_its_task_and_column_and_no_other(at_work, column):
    adapt_all(at_work, working((400,) * 8, 1)).save("sites")
    rows = working((400,) * 8, 2)
    rows[column] = rows[column].mask(rows["site"] == "new-5", CHANGES[column](rows))
    result = load("sites").audit(rows)
    assert result.drift[["task", "column"]].to_numpy().tolist() == [["new-5", column]]
    assert result.adapt_again == ["new-5"] and f"'new-5' in {column!r}" in str(result)
    if column == "hours":
        (found,), before = result.drift.itertuples(), working((400,) * 8, 1).query("site == 'new-5'")
        mark = float(found.rows_that.removeprefix("are above "))
        shares = [(own["hours"] > mark).mean() for own in (before, rows.query("site == 'new-5'"))]
        assert [found.share_before, found.share_now] == shares
        result.save("out")
        assert "adapt it again" in Page(Path("out/audit.html")).text and len(pd.read_csv("out/drift.csv")) == 1
        audit(rows, "outcome", sensitive="sex").save("out")
        assert not Path("out/drift.csv").exists()


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.slow
@pytest.mark.parametrize(("before", "now"), [(20, 500), (300, 300), (500, 15)])
def test_without_a_change_few_audits_name_any(at_work, before, now):
    def drifts(seed):
        return len(adapt_all(at_work, working((before,) * 8, seed)).audit(working((now,) * 8, seed + 100)).drift) > 0

    assert np.mean([drifts(seed) for seed in range(1, 31)]) <= 0.07


@pytest.mark.parametrize("rows", [(10, 10), (20, 500), (75, 767), (300, 300)])
def test_a_small_chance_of_a_change_is_as_rare_as_it_says(rows):
    before, now = np.ogrid[: rows[0] + 1, : rows[1] + 1]
    chances, levels = p_value_of_change(before, rows[0], now, rows[1]), np.logspace(-7, -2, 11)
    errors = [
        (binom.pmf(before, rows[0], share) * binom.pmf(now, rows[1], share))[chances < level].sum() / level
        for share in (0.003, 0.02, 0.08, 0.2, 0.5)
        for level in levels
    ]
    assert 0.05 < max(errors) <= 1


def test_a_model_of_few_rows_or_of_the_first_release_has_no_profile_and_says_so(at_work):
    stored = Path(__file__).parents[1] / "stored" / "format-1"
    few = adapt_all(at_work, working((9,), 1))["new-0"]
    for site, rows in [(few, working((50,), 2)), (load(stored / "site"), stored / "rows.csv")]:
        result = site.audit(rows)
        assert result.drift_checked == len(site.task.profile) == 0
        assert any("Drift could not be checked" in note for note in result.notes)


def test_reused_rows_are_found_without_their_protected_column(together):
    found = together.audit(with_race(new_sites((500,) * 3)).drop(columns="sex"), "race", **LOOSE)
    assert all("in_sample" in codes for codes in found.tasks["caution_codes"])


def test_a_model_is_not_met_where_a_group_of_training_has_no_row():
    rows = sites((400,) * 8)
    rows.loc[::3, "sex"] = "other"
    site, later = fit(PDFM(), datamodule(rows)).adapt(rows[:30]), new_sites((3000,), seed=4).drop(columns="site")
    (row,) = site.audit(later, max_gap=0.9, min_ratio=None).tasks.itertuples()
    assert (
        row.verdict == site.evaluate(later, 0.9, min_ratio=None).verdict == "not enough evidence"
        and "'other'" in row.cautions
    )
