"""The audit of a table of decisions: its figures, its errors of both kinds, its input and its files."""

import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics
from scipy.stats import binomtest

from lightning_fairmeta import audit
from lightning_fairmeta.auditing import decisions
from tests.audit.helpers import codes
from tests.rollout.helpers import HOSTILE, Page

BOTH = {"decision": "hired", "sensitive": ["sex", "race"], "task": "site"}
UNDECIDED = "not enough evidence"


def random_table(seed, rows=600, tasks=("a", "b", "c")):
    rng = np.random.default_rng(seed)
    site, sex, race = (rng.choice(count, rows, p=rng.dirichlet([2] * count)) for count in (len(tasks), 2, 3))
    hired = rng.random(rows) < rng.uniform(0.1, 0.9, (len(tasks), 2, 3))[site, sex, race]
    columns = {"site": np.array(tasks)[site], "sex": np.array(["f", "m"])[sex], "race": np.array(list("xyz"))[race]}
    return pd.DataFrame(columns | {"hired": hired, "good": hired ^ (rng.random(rows) < 0.3)})


def table_of(*cells):
    """Take (site, sex, race, selected, rows)."""
    rows = [(*keys, place < selected) for *keys, selected, size in cells for place in range(size)]
    return pd.DataFrame(rows, columns=["site", "sex", "race", "hired"])


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 8))])
def test_rates_gaps_and_ratios_equal_fairlearns(seed):
    table, adverse = random_table(seed), bool(seed % 2)
    result = audit(table, **BOTH, target="good", adverse=adverse)
    assert list(result.tasks["attribute"]) == ["sex", "race", "sex x race"] * 3
    for row in result.tasks.itertuples():
        own, ours = (
            table[table["site"] == row.task],
            result.groups.query("task == @row.task and attribute == @row.attribute"),
        )
        given = {
            "y_true": own["good"],
            "y_pred": own["hired"],
            "sensitive_features": own[row.attribute.split(" x ")].agg(" / ".join, axis=1),
        }
        rates = {
            name: getattr(metrics, name) for name in ("selection_rate", "true_positive_rate", "false_positive_rate")
        }
        theirs = metrics.MetricFrame(metrics=rates | {"rows": metrics.count}, **given).by_group
        # fairlearn gives 0 for a rate without rows.
        np.testing.assert_allclose(ours.set_index("group")[list(theirs)].fillna(0), theirs, atol=1e-12)
        assert list(ours["group"]) == list(theirs.index)
        favoured = 1 - theirs["selection_rate"] if adverse else theirs["selection_rate"]
        np.testing.assert_allclose(ours["impact_ratio"], favoured / favoured.max(), atol=1e-12)
        assert row.gap == pytest.approx(metrics.demographic_parity_difference(**given))
        assert row.impact_ratio == pytest.approx(
            metrics.demographic_parity_ratio(**given | {"y_pred": own["hired"] ^ adverse})
        )
        assert row.accuracy == pytest.approx((own["good"] == own["hired"]).mean())
        assert (
            row.gap_low <= row.gap <= row.gap_high and row.impact_ratio_low <= row.impact_ratio <= row.impact_ratio_high
        )
        if ours[list(rates)].notna().all(axis=None):
            assert row.odds_gap == pytest.approx(metrics.equalized_odds_difference(**given))
    for group in result.groups[::7].itertuples():
        exact = binomtest(group.selected, group.rows).proportion_ci()
        assert (group.selection_rate_low, group.selection_rate_high) == pytest.approx(exact)


def test_the_audit_allows_for_its_number_of_comparisons():
    cells = [("a", "f", "x", 300, 1000), ("a", "m", "x", 460, 1000)]
    others = [(f"b{site}", sex, "x", 5, 10) for site in range(99) for sex in "fm"]
    alone, among = (
        audit(table_of(*rows), "hired", True, "sex", "site", min_ratio=None).tasks.iloc[0]
        for rows in (cells, cells + others)
    )
    assert (alone["verdict"], among["verdict"]) == ("not met", UNDECIDED) and alone["gap_high"] == among["gap_high"]
    assert 0 < among["gap_low"] < 0.1 < alone["gap_low"]


def test_a_task_that_is_met_by_sex_is_not_met_by_sex_and_race():
    cells = [("f", "white", 580, 2000), ("f", "other", 290, 1000), ("m", "white", 825, 2500), ("m", "other", 60, 500)]
    result = audit(table_of(*(("a", *cell) for cell in cells), ("a", "f", "rare", 0, 2)), **BOTH)
    assert list(result.tasks["verdict"]) == ["met", UNDECIDED, "not met"]
    assert "by sex x race: 12.0% of 'm / other' were selected, and 33.0% of 'm / white'" in str(result)


@pytest.mark.parametrize(
    ("selected", "bounds", "verdict"),
    [
        ((100, 200), {}, "not met"),
        ((100, 200), {"min_ratio": None}, "met"),
        ((3400, 4000), {}, "not met"),
        ((3400, 4000), {"max_gap": None, "min_ratio": 0.7}, "met"),
        ((4800, 4900), {}, "met"),
        ((4800, 4900), {"adverse": True}, "not met"),
        ((0, 0), {"min_ratio": None}, UNDECIDED),
        ((5000, 5000), {}, UNDECIDED),
        ((0, 1), {}, UNDECIDED),
    ],
)
def test_every_bound_must_be_met_and_a_constant_meets_none(selected, bounds, verdict):
    table = table_of(("a", "f", "x", selected[0], 5000), ("a", "m", "x", selected[1], 5000))
    (row,) = audit(
        table, "hired", sensitive="sex", **bounds | {"max_gap": bounds.get("max_gap", 0.09)}
    ).tasks.itertuples()
    assert (row.task, row.verdict) == ("all", verdict)
    assert ("constant" in row.caution_codes.split()) == (selected[0] == selected[1])


def test_nothing_is_left_out_in_silence():
    table = table_of(
        *(("a", "f", "x", 500, 1000), ("a", "m", "x", 500, 1000), ("a", "d", "x", 0, 4), ("a", None, "x", 3, 40)),
        *(("b", "f", "x", 20, 40), ("c", "N/A", "x", 2, 4), (None, "f", "x", 3, 7), ("d", "f", "x", 0, 2)),
    ).astype({"hired": object})
    table.loc[table["site"] == "d", "hired"] = None
    result = audit(table, "hired", sensitive="sex", task="site", min_cell=0)
    tasks = result.tasks.set_index("task")
    assert tasks[["rows", "unknown_rows"]].to_numpy().tolist() == [[2004, 40], [40, 0], [0, 4], [0, 0]]
    assert set(tasks["verdict"]) == {UNDECIDED} and tasks["gap"]["a"] == 0.5 and tasks["gap"][1:].isna().all()
    assert {"unknown_group_differs", "small_groups", "nobody_favoured"} <= codes(tasks.loc["a"])
    assert "nothing_to_compare" in codes(tasks.loc["b"]) and "missing_decisions" in codes(tasks.loc["d"])
    assert "7.5%" in tasks["cautions"]["a"]
    assert list(result.groups["too_small"]) == [True, False, False, False, True] and "accuracy" not in result.groups
    assert "7 rows without a task" in str(result) and "a measured figure is beyond a bound" in str(result)
    result.save("out")
    assert "nan" not in Page(Path("out/audit.html")).text.lower().split()


def test_a_file_in_parts_gives_what_a_frame_does(monkeypatch):
    table = random_table(1).sort_values(["race", "site"], ascending=False)
    expected = audit(table, **BOTH, target="good")
    messy = table.assign(hired=np.where(table["hired"], "Offer ", "NONE"), good=table["good"].astype(int))
    messy.loc[messy.index[11::2], "sex"] = messy["sex"].str.upper()
    messy.rename(columns={"good": "Good"}).to_csv("rows.csv", sep=";", index=False, encoding="utf-16")
    monkeypatch.setattr(decisions, "_ROWS_AT_ONCE", 70)
    found = audit("rows.csv", **BOTH, positive="offer", target="good", positive_target=1)
    pd.testing.assert_frame_equal(found.tasks, expected.tasks)
    pd.testing.assert_frame_equal(found.groups, expected.groups)


@pytest.mark.parametrize("dtype", ["float64", "float32", "comma"])
def test_a_score_at_or_above_the_threshold_is_selected(dtype):
    table = random_table(2).assign(score=np.arange(600) % 10 / 10)
    expected = audit(table.assign(hired=table["score"] >= 0.7), **BOTH)
    table.to_csv("rows.csv", sep=";", decimal=",", index=False)
    given = "rows.csv" if dtype == "comma" else table.astype({"score": dtype})
    found = audit(given, **BOTH | {"decision": None}, score_column="score", threshold=0.7)
    assert "60 rows" in found.notes[0]
    pd.testing.assert_frame_equal(found.groups, expected.groups)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"decision": None}, "Give either decision="),
        ({"threshold": 0.5}, "Give either decision="),
        ({"decision": None, "score_column": "score"}, "give threshold="),
        ({"decision": "score"}, "score_column= with a threshold="),
        ({"decision": "word"}, "holds 'offer', 'refusal'. Say which value"),
        ({"decision": "word", "positive": "ofer"}, "but never positive='ofer'"),
        ({"decision": "word", "positive": "offer", "target": "good"}, "positive_target="),
        ({"decision": "hird"}, "Did you mean 'hired'"),
        ({"sensitive": None}, "Give sensitive="),
        ({"sensitive": ["sex", "Sex"]}, "twice"),
        ({"sensitive": "hired"}, "more than one role"),
        ({"sensitive": "score"}, "600 groups in 'score', but the limit is 100"),
        ({"sensitive": list("abcdef")}, "6 protected columns, but the limit is 5"),
        ({"max_gap": 10}, "must be shares below 1"),
        ({"min_ratio": 80}, "For four fifths give 0.8"),
        ({"max_gap": None, "min_ratio": None}, "nothing to judge"),
        ({"adverse": "no"}, "must be True or False"),
        ({"criterion": "equalized_odds"}, "Name its column with target="),
        ({"person": "nobody"}, "no column 'nobody' for person="),
        ({"task": "empty"}, "No row has both a task and a decision"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(options, cause):
    table = random_table(0).assign(score=np.linspace(0, 1, 600), word=["offer", "refusal"] * 300, empty=None)
    with pytest.raises(ValueError, match=cause):
        audit(table, **BOTH | options)


@pytest.mark.filterwarnings("error")
def test_a_third_value_or_a_second_spelling_is_named_in_a_note_alone():
    table = random_table(0).assign(hired=["yes", "no", "withdrawn"] * 200, sex=["F", "M", "female", "male"] * 150)
    notes = " ".join(audit(table, **BOTH, positive="yes").notes)
    assert "'no', 'withdrawn' count as negative" in notes and "'F' and 'female'" in notes


@pytest.mark.parametrize(("no", "code"), [(0, -9), (0, -1), (2, 9), (0, 99), (2, 998), ("no", "-999")])
@pytest.mark.parametrize("role", ["hired", "good"])
def test_a_code_for_a_missing_answer_does_not_count_as_no(no, code, role):
    table = pd.DataFrame({"sex": list("ffffmmmm"), "hired": [1, no] * 4, "good": [1, no] * 4})
    table.loc[1, role] = code
    with pytest.raises(ValueError, match=f"holds {code}, .*missing=.*positive="):
        audit(table, "hired", 1, "sex", target="good")
    groups = audit(table, "hired", 1, "sex", target="good", missing=[code, 0]).groups
    assert list(groups["rows" if role == "hired" else "labelled_rows"]) == [3, 4]


@pytest.mark.parametrize(
    "roles", [{"score_column": "x", "threshold": 50}, {"decision": "x", "target_type": "continuous"}]
)
def test_nor_as_a_score_or_an_amount(roles):
    table = pd.DataFrame({"sex": ["f", "m"] * 100, "x": [*np.linspace(20, 80, 190), *[-999] * 10]})
    with pytest.raises(ValueError, match="-999.*missing=.*check=False"):
        audit(table, sensitive="sex", **roles)
    assert audit(table, sensitive="sex", **roles, missing=-999).tasks["rows"][0] == 190
    assert audit(table, sensitive="sex", **roles, check=False).tasks["rows"][0] == 200


@pytest.mark.parametrize("scale", [range(1, 10), range(-2, 3), [-1, 1], [1, 10, 20]])
def test_the_other_steps_of_a_scale_count_as_no(scale):
    table = pd.DataFrame({"hired": scale, "sex": "f"})
    assert audit(table, "hired", 1, "sex").groups["selection_rate"][0] == 1 / len(scale)


def test_the_page_is_offline_names_stay_text_and_the_worst_comes_first(tmp_path):
    rates = dict(zip(HOSTILE, (500, 200, 440), strict=True))
    cells = [(site, sex, "x", own, 1000) for site, rate in rates.items() for sex, own in (("<i>", rate), ("-f", 500))]
    table = table_of(*cells).rename(columns={"site": "<u>"})
    audit(table, "hired", sensitive="sex", task="<u>").save("in/out")
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {f"in/out/{name}" for name in ("audit.html", "groups.csv", "tasks.csv", "overall.csv")}
    page = Page(Path("in/out/audit.html"))
    assert {tag for tag, _ in page.tags}.isdisjoint({"script", "link", "iframe", "img", "i", "u"})
    assert all(own.get("href", "#")[0] == "#" and "src" not in own for _, own in page.tags)
    headings = ["<u> =1+1: not met", f"<u> <b>: {UNDECIDED}", "<u> ../x: met"]
    assert sorted(headings, key=page.text.index) == headings
    assert (
        page.text.count("does not show compliance with any law")
        == 1 + sum(tag == "section" for tag, _ in page.tags)
        == 4
    )
    assert set(pd.read_csv("in/out/tasks.csv")["task"]) == {"../x", "'=1+1", "<b>"}
    assert set(pd.read_csv("in/out/groups.csv")["group"]) == {"<i>", "'-f"}


def test_the_saved_tables_are_those_of_the_result():
    result = audit(random_table(0, rows=6000), "hired", None, "sex", "site", "good")
    result.save("out")
    pd.testing.assert_frame_equal(pd.read_csv("out/groups.csv"), result.groups)


def with_blanks(**groups):
    """Each group has so many rows with yes, with no, and without a decision."""
    rows = [(name, value) for name, counts in groups.items() for value in np.repeat(["yes", "no", None], counts)]
    return pd.DataFrame(rows, columns=["sex", "hired"])


@pytest.mark.parametrize(
    ("women", "verdict", "said"),
    [
        ((0, 0, 500), "not enough evidence", "100.0% of 'f' have none"),
        ((1000, 1000, 2000), "not enough evidence", "50.0% of 'f' have none"),
        ((1000, 1000, 20), "met", "20 rows without a decision"),
        ((100, 1900, 2000), "not met", "2,000 rows without a decision"),
    ],
)
def test_missing_decisions_cannot_hide_a_gap(women, verdict, said):
    found = audit(with_blanks(f=women, m=(1000, 1000, 0), x=(1000, 1000, 0)), "hired", sensitive="sex")
    (row,) = found.tasks.itertuples()
    assert row.verdict == verdict and said in row.cautions and list(found.groups["group"]) == ["f", "m", "x"]
    found.save("audit")
    assert "nan" not in Page(Path("audit/audit.html")).text.split()


def test_a_confidence_that_looks_like_a_level_of_error_is_refused():
    with pytest.raises(ValueError, match="Did you mean 0.95"):
        audit(with_blanks(f=(50, 50, 0), m=(50, 50, 0)), "hired", sensitive="sex", confidence=0.05)


def test_the_page_leads_with_all_sites_names_them_by_their_column_and_plots_the_widest_gap():
    cells = [("f", "x", 300, 1000), ("m", "x", 500, 1000), ("f", "y", 0, 3), ("m", "y", 3, 3)]
    table = table_of(*((branch, *cell) for branch in "ab" for cell in cells)).rename(columns={"site": "branch_id"})
    audit(table, "hired", sensitive=["sex", "race"], task="branch_id", min_cell=0).save("out", title="Hiring <2026>")
    text = Page(Path("out/audit.html")).text
    order = ["Hiring <2026>", date.today().isoformat(), "All 2 branches together, by sex: not met", "Each branch,"]
    assert sorted(order, key=text.index) == order
    assert "widest gap by sex x race" in text and "four-fifths rule" in text


def test_an_audit_imports_no_torch():
    table_of(("a", "f", "x", 3, 9), ("a", "m", "x", 4, 9)).to_csv("rows.csv", index=False)
    program = (
        "import sys; from lightning_fairmeta.cli import main; "
        "main('audit rows.csv --decision hired --sensitive sex'.split()); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
    assert Path("audit/audit.html").exists()


@pytest.mark.parametrize(
    ("counts", "options", "expected"),
    [
        ([[[600, 100], [100, 200]]] * 2, {}, set()),
        ([[[100, 600], [200, 100]]] * 2, {}, {"worse_than_chance"}),
        ([[[600, 100], [200, 100]]] * 2, {}, {"no_better_than_constant"}),
        ([[[700, 230], [15, 55]]] * 2, {}, set()),
        ([[[800, 0], [200, 0]]] * 2, {}, {"constant"}),
        ([[[112, 0], [14, 0]], [[354, 0], [20, 1]]], {}, {"nearly_constant", "nobody_favoured"}),
        (
            [[[600, 100], [100, 200]], [[0, 7], [0, 3]]],
            {"adverse": True},
            {"nobody_favoured", "adverse_under_four_fifths", "small_groups"},
        ),
        ([[[520, 480], [0, 0]], [[0, 0], [480, 520]]], {}, {"labels_are_groups"}),
    ],
)
def test_a_caution_names_what_the_figures_hide(counts, options, expected):
    cells = pd.MultiIndex.from_product([["f", "m"], [0, 1], [0, 1]], names=["sex", "good", "hired"])
    table = cells.to_frame(index=False).assign(n=np.ravel(counts))
    assert codes(audit(table, "hired", sensitive="sex", target="good", count="n", **options).tasks.iloc[0]) == expected
