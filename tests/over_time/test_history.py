"""The audit of a record, against that of the log which it counts."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import TaskCorrection, audit
from lightning_fairmeta.errors import InputError
from tests import helpers
from tests.audit.helpers import UNDECIDED, codes, quiet
from tests.label_types import helpers as of_types
from tests.over_time.logs import MONTHS
from tests.rollout.helpers import adapt_all, fit, fitted, new_sites

pytestmark = quiet
slow = pytest.mark.slow


def recorded(sites, rows, months=(0, 1, 3, 2), **options):
    """Give the models after some months of their own decisions, the log, and each month's version."""
    log = []
    versions = {}
    for place, month in enumerate(months):
        decided = rows[place :: len(months)].assign(month=MONTHS[month])
        if month == 1:
            decided = decided[decided["site"] != decided["site"].min()]
        log.append(decided.assign(hired=sites.predict(decided), version=sites.version))
        versions[MONTHS[month]] = sites.version
        sites = sites.update(log[-1], MONTHS[month], "hired", **options)
    return sites, pd.concat(log), versions


def assert_equal_audits(history, of_log, without=()):
    for name in ("overall", "tasks", "groups", "periods"):
        tables = [(getattr(result, name), result.tables[name]) for result in (history, of_log)]
        for ours, expected in zip(*tables, strict=True):
            unlike = ["version", *without]
            ours, expected = (table.drop(columns=unlike, errors="ignore") for table in (ours, expected))
            pd.testing.assert_frame_equal(ours, expected, atol=1e-7)
    assert history.verdict == of_log.verdict and history.finding[1:] == of_log.finding[1:]


@cache
def binary():
    rows = new_sites((900, 900, 120), seed=2)
    rows["sex"] = rows["sex"].mask(rows.index % 20 == 0, "Unknown").mask(rows.index % 170 == 1)
    return recorded(adapt_all(fitted("TaskCorrection"), new_sites()), rows)


def test_the_history_is_the_audit_of_the_log_and_names_the_rules_of_each_period():
    sites, log, versions = binary()
    history = sites.history(window=2)
    assert_equal_audits(history, audit(log, "hired", "yes", "sex", "site", period="month", window=2))
    periods = history.periods[history.periods["rows"] > 0]
    assert periods["version"].tolist() == periods["period"].map(versions).tolist()
    assert all(version.encode() in history.page() for version in versions.values())


@slow
def test_so_is_that_of_several_protected_columns():
    data = helpers.datamodule(helpers.sites((600,) * 8), sensitive=["sex", "colour"])
    sites = adapt_all(fit(TaskCorrection("skill"), data), new_sites((600,) * 2))
    rows = new_sites((3000, 500), seed=2)
    sites, log, _ = recorded(sites, rows.assign(colour=rows["colour"].mask(rows.index % 25 == 0)))
    assert_equal_audits(sites.history(), audit(log, "hired", "yes", ["sex", "colour"], "site", period="month"))


@slow
@of_types.each_type
def test_so_is_that_of_classes_and_numbers(target_type):
    def rows(seed):
        table = of_types.sites(target_type, (1500, 900), seed, scored=True)
        return table.assign(site="new-" + table["site"])

    later = rows(2)
    later["sex"] = later["sex"].mask(later.index % 15 == 0)
    sites, log, _ = recorded(adapt_all(of_types.fitted(target_type, "TaskCorrection"), rows(1)), later)
    of_log = audit(log, "hired", sensitive="sex", task="site", period="month", target_type=target_type)
    # Sums do not show a distribution.
    assert_equal_audits(sites.history(), of_log, ["distribution_gap"] * (target_type == "continuous"))

    if target_type == "continuous":
        wild = sites.update(log[:500].assign(hired=np.r_[1e9, log["hired"][1:500]]), "2027-05", "hired").history()
        assert all("far_values" in codes(task) for _, task in wild.tasks.iterrows()) and wild.verdict != "met"


@slow
def test_a_history_holds_each_period_to_its_own_capacity():
    sites, log, _ = recorded(adapt_all(fitted("capacity"), new_sites()), new_sites((2000,) * 2, seed=2))
    assert_equal_audits(sites.history(), audit(log, "hired", "yes", "sex", "site", period="month", capacity=0.2))
    # One site is told to select fewer, and goes on as before.
    sites = sites.update(log[::3], MONTHS[4], "hired", capacity={"new-0": 0.05})
    history = sites.update(log[1::3], MONTHS[5], "hired").history(window=1)
    np.testing.assert_allclose(history.periods["capacity"][:6], [0.2, np.nan, 0.2, 0.2, 0.2, 0.05])
    assert history.tasks["off_capacity"].tolist() == [True, False]


@slow
def test_a_criterion_that_needs_labels_is_never_met_from_the_record():
    sites, _, _ = binary()
    assert "met" in set(sites.history(max_gap=0.9, min_ratio=None).tasks["verdict"])
    history = sites.history(max_gap=0.9, criterion="equal_opportunity")
    assert set(pd.concat([history.tasks, history.overall]).filter(like="verdict").stack()) == {UNDECIDED}
    assert "record_lacks_labels" in codes(history.tasks.iloc[0]) and "target=" in history.notes[0]
    assert history.periods["total_gap"].isna().all()


@slow
def test_rows_that_were_recorded_twice_are_never_met():
    sites, log, _ = binary()
    sites = sites.update(log[(log["month"] == MONTHS[0]) & (log["site"] == "new-1")], MONTHS[4], "hired")
    history = sites.history(max_gap=0.9, min_ratio=None)
    assert history.tasks["verdict"][:2].tolist() == ["met", UNDECIDED] and history.overall["verdict"][0] == UNDECIDED
    assert "recorded_twice" in codes(history.tasks.iloc[1])


def test_an_empty_record_is_refused():
    with pytest.raises(InputError, match="update"):
        adapt_all(fitted("TaskCorrection"), new_sites()).history()


@slow
def test_the_audit_of_a_model_carries_its_version():
    sites, log, _ = binary()
    result = sites.audit(log)
    assert result.version == sites.version and set(result.tables["tasks"]["version"]) == {sites.version}
    assert sites.version in str(result) and sites.version.encode() in result.page()
