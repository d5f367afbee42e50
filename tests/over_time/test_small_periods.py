"""What is shown of periods tells nothing of a few people, even by subtraction."""

import itertools

import numpy as np
import pandas as pd
import pytest

from tests.over_time.logs import MONTHS, audit_counts, audit_log, months_of, people_of, random_log


def shown(result):
    return str(result), result.page(), {name: table.to_csv() for name, table in result.tables.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("small", "hidden", "totals"), [(0, [0, 1], [1, 2, 3, 4]), (2, [2, 3], [0, 1, 3, 4]), (4, [3, 4], [0, 1, 2, 4])]
)
def test_a_small_period_is_hidden_with_a_neighbour_and_the_total_between_them(small, hidden, totals):
    cells = [*months_of("a", set(range(5)) - {small}, 40, 50), ("a", small, "f", 1, 3), ("a", small, "m", 50, 100)]
    result = audit_counts(*cells, window=2)
    periods = result.tables["periods"]
    assert np.flatnonzero(periods["rows"].isna()).tolist() == np.flatnonzero(periods["hidden"]).tolist() == hidden
    assert np.flatnonzero(periods["total_gap"].notna()).tolist() == totals
    assert result.tables["tasks"]["recent_gap"].isna().all() == (small == 2)
    assert (
        result.periods["gap"].notna().all() and not audit_counts(*cells, min_cell=0).tables["periods"]["hidden"].any()
    )


@pytest.mark.slow
@pytest.mark.parametrize("group", ["f", "x", "unknown"])
def test_nothing_that_is_shown_changes_with_the_decisions_of_a_few(group):
    """Whoever loses a decision in the small period gains one in the next, which keeps every total that may be shown."""

    def audited(selected):
        others = months_of("a", [0, 1, 4], 40, 50) + months_of("b", range(5), 40, 50)
        small = [("a", 2, "m", 50, 100), ("a", 2, group, selected, 4)]
        following = [("a", 3, "m", 50, 100), ("a", 3, "f", 40 - selected * (group == "f"), 100)]
        return audit_counts(*others, *small, *following, window=2, capacity=0.45)

    first, second = audited(1), audited(3)
    assert shown(first) == shown(second) and not first.periods.equals(second.periods)


def test_a_few_people_of_unknown_group_in_each_period_are_in_no_share_that_is_shown():
    result = audit_counts(*months_of("a", range(4), 40, 40), *(("a", month, "unknown", 5, 5) for month in range(4)))
    assert result.tables["periods"]["selected_share"].tolist() == [0.4] * 4
    assert result.periods["selected_share"].tolist() == pytest.approx([85 / 205] * 4)


@pytest.mark.slow
def test_people_are_counted_and_not_their_rows():
    log = people_of(*months_of("a", range(4), 20, 20, 40))
    for people, is_hidden in ((12, False), (6, True)):
        ids = log["sex"] + (log.groupby(["month", "sex"]).cumcount() % people).astype(str)
        # Those of the first month never return.
        result = audit_log(log.assign(id=ids + (log["month"] == MONTHS[0]).astype(str)), person="id")
        assert result.tables["periods"]["hidden"].tolist() == [is_hidden] * 4


@pytest.mark.slow
def test_the_labelled_rows_less_whole_periods_leave_no_few():
    log = random_log(1, 5, 200)
    result = audit_log(log.assign(good=log["good"].where(log.index < 2 * 200 + 6)), target="good")
    assert result.tables["periods"]["total_gap"].notna().tolist() == [True, False, True, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_linear_combination_of_what_is_shown_is_of_a_few_people(seed):
    """A set of people is exposed if leaving them out lowers the rank of the sums that are shown."""
    log = random_log(1, 8, 110, seed)
    log["race"] = np.random.default_rng(seed).choice(["a", "b"], len(log), p=[0.85, 0.15])
    log = log[(log["month"] != MONTHS[seed]) | (log["sex"] == "m") | (log.index % 10 == 0)]
    periods = audit_log(log, ["sex", "race"]).tables["periods"]
    atoms = log.groupby(["month", "sex", "race"]).size().reset_index(name="people")
    sums = []
    for row in periods.itertuples():
        spans = [atoms["month"] == row.period] * (not row.hidden)
        spans += [atoms["month"] <= row.period] * bool(pd.notna(row.total_rows))
        groups = atoms.groupby(row.attribute.split(" x ")).ngroup()
        sums += [span & (groups == group) for span in spans for group in groups.unique()]
    matrix = np.array(sums, dtype=float)
    rank = np.linalg.matrix_rank(matrix)
    small = np.flatnonzero(atoms["people"] < 10)
    assert len(small) and rank > 8
    for few in itertools.chain(*(itertools.combinations(small, size) for size in (1, 2, 3))):
        if atoms["people"][list(few)].sum() < 10:
            assert np.linalg.matrix_rank(np.delete(matrix, few, axis=1)) == rank
