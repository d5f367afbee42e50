"""What is printed and saved tells nothing about a few people, who still count in the verdict."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import audit
from tests.audit.helpers import UNDECIDED, applicants, by_merit, people_of
from tests.rollout.helpers import Page

LARGE = [(site, sex, hired, 200) for site in "ab" for sex, hired in [("f", 90), ("m", 100)]]


def published(result):
    result.save("out")
    return {path.name: path.read_bytes() for path in Path("out").iterdir()} | {"printed": str(result)}


def saved(result, name):
    result.save("out")
    return pd.read_csv(f"out/{name}.csv")


@pytest.mark.parametrize(
    ("site", "sex", "visits"),
    [("a", "d", 1), ("a", "Unknown", 1), ("tiny", "f", 1), ("a", "d", 12)],
    ids=["a group", "an unknown group", "a task", "many visits"],
)
def test_nothing_that_is_shown_changes_with_one_persons_decision_or_label(site, sex, visits):
    others = people_of(*LARGE).rename_axis("id").reset_index().assign(good=lambda rows: rows["id"] % 3 > 0)

    def shown(hired, good):
        person = pd.DataFrame([{"id": -1, "site": site, "sex": sex, "hired": hired, "good": good}] * visits)
        return published(audit(pd.concat([others, person]), "hired", None, "sex", "site", "good", person="id"))

    assert shown(True, False) == shown(False, True)


@pytest.mark.parametrize(("target_type", "values"), [("continuous", (20_000, 90_000)), ("multiclass", ("x", "z"))])
def test_nor_with_their_salary_or_class(target_type, values):
    rng = np.random.default_rng(0)
    others = people_of(*LARGE)
    others["given"] = rng.normal(50_000, 9000, 800) if target_type == "continuous" else rng.choice(list("xyz"), 800)

    def shown(value):
        person = pd.DataFrame([{"site": "a", "sex": "d", "given": value}])
        return published(audit(pd.concat([others, person]), "given", None, "sex", "site", target_type=target_type))

    assert shown(values[0]) == shown(values[1])


def test_nor_with_which_of_a_few_positives_was_missed():
    rows = people_of(*LARGE).assign(good=lambda rows: (rows["sex"] == "m") & (rows.index % 2 > 0))

    def shown(positives):
        return published(
            audit(rows.assign(good=rows["good"] | rows.index.isin(positives)), "hired", None, "sex", "site", "good")
        )

    assert shown([0, 1, 2]) == shown([0, 198, 199])
    groups = pd.read_csv("out/groups.csv")
    assert list(groups["selected"]) == [90, 100, 90, 100]
    assert list(groups["true_positive_rate"].isna()) == [True, False, True, False]


def test_nor_does_the_printout_of_an_evaluation():
    def evaluated(hired):
        return by_merit().evaluate(applicants(("new", "f", 90, 200), ("new", "m", 100, 200), ("new", "d", hired, 1)))

    selected, rejected = map(evaluated, (1, 0))
    assert (selected.gap, rejected.gap) == pytest.approx((0.55, 0.5))
    assert str(selected) == str(rejected)
    assert "0.050" in str(selected)


def test_a_hidden_group_counts_in_the_verdict_and_no_saved_figure_flatters():
    rows = people_of(("a", "f", 1800, 2000), ("a", "m", 1800, 2000), ("a", "d", 0, 9), *LARGE[2:])
    result = audit(rows, "hired", sensitive="sex", task="site")
    tasks = saved(result, "tasks")
    assert list(tasks["verdict"]) == list(result.tasks["verdict"]) == ["not met", UNDECIDED]
    np.testing.assert_allclose(tasks["gap"], [np.nan, 0.05])
    np.testing.assert_allclose(tasks["shown_gap"], [0, 0.05])
    np.testing.assert_allclose(saved(result, "groups")["selection_rate"], [np.nan, 0.9, 0.9, 0.45, 0.5])
    assert saved(result, "overall")["gap"].isna().all()
    assert "nan" not in Page(Path("out/audit.html")).text.lower().split()

    for min_cell in (0, 9):
        whole = audit(rows, "hired", sensitive="sex", task="site", min_cell=min_cell)
        np.testing.assert_allclose(saved(whole, "tasks")["gap"], [0.9, 0.05])


@pytest.mark.slow
def test_sites_that_are_each_too_small_to_show_still_have_a_figure_together():
    rows = people_of(*((site, sex, hired, 5) for site in range(200) for sex, hired in [("f", 2), ("m", 3)]))
    result = audit(rows, "hired", sensitive="sex", task="site")
    assert saved(result, "overall")[["gap", "verdict"]].to_numpy().tolist() == [[0.2, "not met"]]
    assert saved(result, "groups")["selection_rate"].isna().all()
    assert sorted(saved(result, "tasks")["task"]) == list(range(200))


@pytest.mark.slow
def test_no_sum_or_difference_of_the_groups_that_are_shown_is_of_a_few_people():
    rng = np.random.default_rng(0)
    cells = pd.MultiIndex.from_product([range(30), list("fmdo"), ["x", "y", "z", "NA"]], names=["site", "sex", "race"])
    counts = cells.to_frame(index=False).assign(n=rng.choice([0, 0, 1, 2, 6, 15, 40, 90], len(cells)), hired=True)
    counts = counts[counts["n"] > 0]
    groups = saved(audit(counts, "hired", None, ["sex", "race"], "site", count="n"), "groups").dropna(subset="rows")
    assert len(groups.query("attribute == 'sex'")) > 0.9 * (counts.groupby(["site", "sex"])["n"].sum() >= 10).sum()

    for site, own in counts.groupby("site"):
        names = own[["sex", "race"]].assign(both=own["sex"] + " / " + own["race"])
        shown = np.array([names.eq(group).any(axis=1) for group in groups["group"][groups["task"] == site]], float)
        sizes = own["n"].to_numpy()
        small = np.flatnonzero(sizes < 10)
        for few in itertools.chain(*(itertools.combinations(small, size) for size in range(1, len(small) + 1))):
            # The rank drops without those cells exactly if some combination of the groups is of them alone.
            if sizes[list(few)].sum() < 10:
                assert np.linalg.matrix_rank(np.delete(shown, few, axis=1)) == np.linalg.matrix_rank(shown)


@pytest.mark.parametrize("roles", [{"sensitive": ["sex", "email"]}, {"sensitive": "sex", "task": "email"}])
def test_a_column_that_names_people_is_not_shown(roles):
    rows = people_of(("a", "f", 30, 60), ("a", "m", 30, 60))
    rows["email"] = [f"person{number // 3}@example.org" for number in rows.index]
    assert not any("example.org" in str(content) for content in published(audit(rows, "hired", **roles)).values())
    assert b"example.org" in published(audit(rows, "hired", **roles, min_cell=0))["groups.csv"]


def test_the_page_says_when_a_gap_leaves_out_a_group_whose_labels_are_hidden():
    cells = [
        (site, sex, hired, good, rows)
        for site in "ab"
        for sex, found, missed in [("f", 150, 150), ("m", 153, 147), ("d", 0, 4)]
        for hired, good, rows in [(1, 1, found), (0, 1, missed), (1, 0, 30), (0, 0, 170)]
    ]
    table = pd.DataFrame(cells, columns=["site", "sex", "hired", "good", "n"])
    result = audit(table, "hired", None, "sex", "site", "good", count="n", criterion="equal_opportunity")
    assert result.overall["gap"][0] == pytest.approx(0.51)
    result.save("out")
    page = Page(Path("out/audit.html")).text
    assert "Without the hidden groups, the gap is 0.010" in page
    assert "The gap is 0.010" not in page
