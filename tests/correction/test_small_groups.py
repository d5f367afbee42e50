"""A small group neither spoils the correction for the others, nor goes missing in silence."""

import warnings

import numpy as np
import pytest

from lightning_fairmeta.errors import FairMetaWarning, InputError
from tests.correction.helpers import corrected, new_task, rates, shared, tasks

NEW = new_task(2000)
LATER = new_task(seed=2)


def with_groups(table, seed=0, **sizes):
    """Give some random rows another group."""
    groups = np.repeat(list(sizes), list(sizes.values()))
    table = table.copy()
    table.loc[np.random.default_rng(seed).choice(len(table), len(groups), replace=False), "sex"] = groups
    return table


def gap_and_accuracy(fair):
    site = fair.adapt(unlabelled=NEW, check=False)
    return np.ptp(rates(site, LATER)), (site.predict(LATER) == LATER.outcome).mean()


def assert_does_as_well_as_without(fair):
    gap, accuracy = gap_and_accuracy(fair)
    assert gap < 0.05
    assert accuracy > gap_and_accuracy(shared())[1] - 0.015


def test_stray_rows_are_left_out_by_name_and_no_file_holds_it(tmp_path):
    with pytest.warns(FairMetaWarning, match="4 rows of 'femle', 'intersex' in 'sex'"):
        fair = corrected(with_groups(tasks(), intersex=1, femle=3))
    assert_does_as_well_as_without(fair)
    fair.save(tmp_path / "fair")
    assert not any(b"intersex" in file.read_bytes() for file in (tmp_path / "fair").iterdir())


def test_a_rare_intersection_is_left_out_too():
    table = tasks(6).assign(age=lambda rows: np.where(rows.index % 1000 == 0, "old", "young"))
    with pytest.warns(FairMetaWarning, match="3 rows of .* / old"):
        fair = corrected(table, data={"sensitive": ["sex", "age"]})
    assert len(fair.multipliers) == 1


def test_many_rows_in_rare_groups_are_refused():
    table = with_groups(tasks(6), **{f"group {letter}": 8 for letter in "abcdefghijklmnopqrst"})
    with pytest.warns(FairMetaWarning), pytest.raises(InputError, match="160 rows are in groups of 'sex'.*Join"):
        corrected(table)


@pytest.mark.parametrize("sizes", [{"x": 12}, {"x": 50}, {"x": 100}, {"x": 20, "y": 60}], ids=str)
def test_a_small_group_does_not_spoil_the_others_decisions(sizes):
    fair = corrected(with_groups(tasks(), **sizes))
    assert len(fair.multipliers) == 2 + len(sizes)
    with warnings.catch_warnings(action="ignore", category=FairMetaWarning):
        assert_does_as_well_as_without(fair)


def test_a_small_group_that_the_features_reveal_is_corrected():
    def marked(table, rows):
        table = with_groups(table, x=rows)
        is_x = table.sex == "x"
        is_kept = ~is_x | (table.skill < 0.5)
        return table.assign(mark=np.random.default_rng(0).normal(size=len(table)) + 3 * is_x)[is_kept]

    later = marked(LATER, 2000)
    assert np.ptp((later.risk > 0.5).groupby(later.sex).mean()) > 0.3
    with warnings.catch_warnings(action="ignore", category=FairMetaWarning):
        site = corrected(marked(tasks(), 150)).adapt(unlabelled=marked(new_task(6000), 200))
    assert np.ptp(rates(site, later)) < 0.1


@pytest.mark.parametrize(("rows", "unseen", "is_forecast"), [(2000, 9, True), (2000, 10, False), (40, 4, False)])
def test_only_a_stray_few_of_an_unseen_group_leave_a_forecast(rows, unseen, is_forecast):
    with pytest.warns(FairMetaWarning, match="did not see"):
        site = shared().adapt(unlabelled=with_groups(NEW[:rows], x=unseen))
    if is_forecast:
        assert any("did not see" in caution for caution in site.forecast().cautions)
    else:
        with pytest.raises(InputError, match="did not see"):
            site.forecast()
