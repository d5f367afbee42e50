"""The names and the order of periods."""

import datetime

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta.auditing.periods import in_order, period_name
from lightning_fairmeta.errors import InputError
from tests.over_time.logs import MONTHS, audit_log, random_log

LOG = random_log(sites=1, months=4, rows=60)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("2027-01", [" 2027-1 ", "2027/01", "1/2027", "JANUARY 2027", "2027 Jan", "2027M01", "2027-01-01T00:00:00Z"]),
        ("2027-01", [pd.Period("2027-01"), datetime.date(2027, 1, 1), pd.Timestamp("2027-01", tz="Asia/Tokyo")]),
        ("2027-Q1", [pd.Period("2027Q1"), "q1 2027", "2027 q1"]),
        ("2027-W01", [pd.Period("2027-01-05", "W"), "2027w1", "Week 1, 2027"]),
        ("2027-01-13", ["13/01/2027", "Jan 13, 2027", np.datetime64("2027-01-13")]),
        ("3", [3, 3.0, "03", np.int64(3)]),
        ("spring", ["Spring ", "SPRING"]),
    ],
)
def test_a_period_has_one_name_however_it_is_spelled(name, spellings):
    assert set(map(period_name, [name, *spellings])) == {name}


@pytest.mark.parametrize("period", [None, " ", np.nan, pd.NaT, True, ["2027-01"], "01/02/2027"])
def test_what_names_no_single_period_is_refused(period):
    with pytest.raises(InputError, match="period="):
        period_name(period)


@pytest.mark.parametrize(
    "periods",
    [
        ["Nov 2027", "2027-12", "Jan 2028", "2028-01-15"],
        ["Q4 2027", "Q1 2028", "Q2 2028"],
        ["2026-W53", "2027-W2", "2027-W10"],
        [-1, 2, 10],
        ["month 9", "Month 10", "month 11"],
        ["H2 2027", "H1 2028", "H2 2028"],
    ],
)
def test_periods_are_in_the_order_of_time(periods):
    names = list(map(period_name, periods))
    assert in_order(names[::-1]) == in_order(names[1:] + names[:1]) == names


@pytest.mark.parametrize("names", [["spring", "autumn"], ["12/27", "1/28", "2/28"], ["pilot", "2027-01"]])
def test_other_periods_stay_in_the_order_of_their_first_appearance(names):
    assert in_order(names) == names


@pytest.mark.slow
def test_a_log_may_mix_spellings_and_have_its_rows_in_any_order(tmp_path):
    starts = pd.to_datetime(LOG["month"])
    mixed = LOG.assign(month=starts.dt.strftime("%b %Y").where(LOG.index % 2 == 0, starts.dt.strftime("%d/%m/%Y")))
    mixed.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False)
    pd.testing.assert_frame_equal(audit_log(tmp_path / "log.csv", day_first=True).periods, audit_log(LOG).periods)
    with pytest.raises(InputError, match="day_first"):
        audit_log(tmp_path / "log.csv")


@pytest.mark.slow
def test_names_without_an_order_follow_the_rows_or_are_refused():
    named = LOG.assign(month=LOG["month"].map(dict(zip(MONTHS, ["Nov", "Dec", "Jan", "Feb"], strict=False))))
    assert audit_log(named).periods["period"].tolist() == ["nov", "dec", "jan", "feb"]
    for unordered in (named.sample(frac=1, random_state=0), named.sort_values("month")):
        with pytest.raises(InputError, match="which period came first"):
            audit_log(unordered)


@pytest.mark.parametrize(("rows", "cause"), [(240, "its own value"), (2400, "limit is 2,000")])
def test_a_timestamp_for_every_row_is_refused(rows, cause):
    log = random_log(1, 1, rows).assign(month=pd.date_range("2027", periods=rows, freq="67min"))
    with pytest.raises(InputError, match=cause):
        audit_log(log)


def test_rows_without_a_period_count_in_the_total_and_are_named():
    result = audit_log(LOG.assign(month=LOG["month"].mask(LOG.index % 4 == 0)))
    assert result.periods["rows"].tolist() == [60, 45, 45, 45, 45] and result.tasks["rows"].tolist() == [240]
    assert result.periods["period"][0] == "(no period)" and "60 rows" in result.notes[0]
    with pytest.raises(InputError, match="is empty"):
        audit_log(LOG.assign(month=None))
