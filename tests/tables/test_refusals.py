"""An ambiguous, damaged or oversized table gets a message with the cause and what settles it."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import PDFM, DecisionPDFM
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.kinds import as_numbers, detect_kind
from tests.helpers import datamodule, sites, trainer
from tests.tables.test_forms import ROWS, TABLE, typed_rows, workbook
from tests.tables.writing import assert_reads_as, cells, grouped, outcome, write

UNREADABLE_DATES = [
    "05Sep2023:00:00:00",
    "05-Sep-2023 12.00.00 AM",
    "2023-09-05-00.00.00",
    "2023m01",
    "05-Sep",
    "20230905 00:00",
    "22.02.2023 00.00",
]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*map(str, range(719)), "12a"], "'x' holds numbers, but also '12a', first at index 719"),
        (["1.5", "2.5", "2,5"] * 240, "'x' holds numbers, but also '2,5'"),
        (["1,23,4", "2.5"] * 360, "also '1,23,4'"),
        (["(-1)", "2"] * 360, r"also '\(-1\)'"),
        (["$5", "€5"] * 360, "'x' mixes units"),
        (["45%", "45"] * 360, "'x' mixes units"),
        *(([spelled] * 720, "holds dates") for spelled in UNREADABLE_DATES),
        ([np.inf, 1] * 360, "'x' holds inf, for one at index 0"),
        (["inf", "1"] * 360, "also 'inf'"),
        (["01/02/2024", "03/04/2024"] * 360, "day_first=True or day_first=False"),
        (["13/02/2024", "02/13/2024"] * 360, "holds dates, but also '02/13/2024'"),
        (["31/01/45", "30/01/46"] * 360, "holds dates.*YYYY-MM-DD"),
        (["3. März 2024", "4. März 2024"] * 360, "holds dates.*YYYY-MM-DD"),
        (["2024-02-30", "2024-02-28"] * 360, "also '2024-02-30'"),
        ([[1], [2]] * 360, "'x' holds lists"),
    ],
)
def test_a_column_that_would_be_misread_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        outcome(sites().assign(x=values))


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(["1970-01-02", "1970-02-01"], dtype="category"),
        pd.Series(pd.to_datetime(["1970-01-02", "1970-02-01"]).date),
        pd.Series(pd.to_datetime(["1970-01-02", "1970-02-01"])).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        pd.Series(["1970-01-02T01:00:00+01:00", "1970-02-01T00:00:00Z"]),
        pd.Series(["Friday, January 2nd, 1970", "1-Feb-1970"]),
        pd.Series(["1970-Jan-02", "02.1970"]),
    ],
)
def test_dates_are_never_taken_for_categories(column):
    assert detect_kind(column) == "date"
    assert as_numbers(column, "date").tolist() == [1, 31]


def test_the_user_can_override_a_kind():
    table = sites().assign(zip=[10115, 80331] * 360, day=[19700102, 19700104] * 360, code=["01", "03"] * 360)
    encoder = datamodule(table, kinds={"ZIP": "category", "day": "date", "code": "number"}).task_set.schema.encoder
    assert encoder.transform(table[:2])[:, -4:].tolist() == [[1, 0, -1, -1], [0, 1, 1, 1]]


def test_a_mark_that_nothing_explains_needs_decimal():
    table = TABLE[["site", "sex", "outcome", "visits"]]
    write(cells(table, grouped(".", ",")), delimiter=";")
    with pytest.raises(InputError, match=r"'visits' holds '\d\.\d{3}'.*decimal=','"):
        outcome("table.csv")
    assert_reads_as("table.csv", table, decimal=",")
    with pytest.raises(InputError, match="'visits' holds .*decimal=','"):
        outcome(pd.read_csv("table.csv", sep=";", dtype=str))
    assert_reads_as(write(cells(table, grouped(",", "."))), table)


def test_a_column_that_is_not_used_as_a_number_does_not_explain_the_mark():
    table = TABLE[["site", "sex", "outcome", "visits"]]
    write(cells(table.assign(icd="250.01", month="01.2024"), grouped(".", ",")), delimiter=";")
    with pytest.raises(InputError, match="'visits' holds .*decimal=','"):
        outcome("table.csv", drop="icd")
    with pytest.raises(InputError, match="'visits' holds .*decimal=','"):
        outcome("table.csv")
    with pytest.raises(InputError, match="'visits' holds .*decimal=','"):
        outcome(workbook(cells(table, grouped(".", ","))))


def test_other_spellings_that_are_no_dates_or_have_one_meaning():
    assert detect_kind(pd.Series(["Market 10", "Market 11"])) == "category"
    assert as_numbers(pd.Series([" $-   ", "$1,000.50", "1,23,456"]), "number").tolist() == [0, 1000.5, 123456]
    waits = pd.Series(pd.to_timedelta(["1min", "1h"]))
    assert as_numbers(waits, detect_kind(waits)).tolist() == [60, 3600]


def test_the_options_settle_other_encodings_separators_and_sheets():
    table = TABLE.assign(site=TABLE.site.replace({"São Paulo": "Łódź"}), colour="red")
    assert_reads_as(write(cells(table), encoding="cp1250", delimiter="~"), table, encoding="cp1250", separator="~")
    name = workbook(typed_rows(), Older=typed_rows()[:40])
    with pytest.raises(InputError, match="sheets 'Older', 'People'. Name one with sheet="):
        outcome(name)
    assert_reads_as(name, TABLE, sheet="people")


def test_a_windows_letter_far_down_a_file_is_found():
    table = sites((600,) * 4).replace({"site": {"site-3": "Zürich"}})
    assert Path(write(cells(table), encoding="cp1252")).read_bytes().index(b"\xfc") > 2**16
    assert_reads_as("table.csv", table)


def test_a_line_that_is_cut_short_is_refused():
    with pytest.raises(InputError, match="Line 181 of table.csv has fewer cells"):
        outcome(write([*ROWS[:-1], ROWS[-1][:-1]]))


def saved(name, content):
    Path(name).write_bytes(content)
    return name


def text():
    return Path(write(ROWS)).read_bytes()


@pytest.mark.parametrize(
    ("save", "options", "message"),
    [
        (lambda: write([*ROWS[:5], [*ROWS[5], "more"], *ROWS[6:]]), {}, "Line 6 .* more cells.*'more'"),
        (lambda: saved("table.csv", text().replace(b"\n007,", b'\n"007,', 1)), {}, "Line 32 .* quote that is not"),
        (lambda: saved("table.csv.gz", gzip.compress(text())[:-99]), {}, "Could not read table.csv.gz"),
        (lambda: saved("table.csv.xz", text()), {}, "Could not read"),
        (lambda: saved("table.xlsx", text()), {}, "Could not read table.xlsx"),
        (lambda: saved("table.parquet", text()), {}, "Could not read table.parquet"),
        (lambda: saved("table.csv", Path(workbook(ROWS)).read_bytes()), {}, "no text file"),
        (lambda: saved("table.xls", b""), {}, "Save it as xlsx or CSV"),
        (lambda: saved("table.csv", b"\n\n"), {}, "table.csv is empty"),
        (lambda: write(ROWS[:1]), {}, "no rows"),
        (lambda: write(ROWS[1:]), {}, "no column 'site'|more than one column"),
        (lambda: write([[*ROWS[0], "SKILL"], *([*row, 1] for row in ROWS[1:])]), {}, "named 'SKILL'.*drop="),
        (lambda: workbook([[*ROWS[0], "twice"], [*ROWS[1], "=B2*2"]]), {}, "Cell J2 .* formula without"),
        (lambda: workbook(ROWS, Later=cells(TABLE.rename(columns={"sex": "gender"}))), {}, "sheets 'Later', 'People'"),
        (lambda: workbook(ROWS), {"sheet": "Other"}, "no sheet='Other'. Its sheets are 'People'"),
        (lambda: write(ROWS, encoding="cp1252"), {"encoding": "utf-8"}, "not in utf-8 throughout"),
        (lambda: write(ROWS), {"encoding": "klingon"}, "encoding='klingon' is not known"),
        (lambda: write(ROWS), {"separator": ";;"}, "one character"),
        (lambda: write(ROWS), {"header_row": 999}, "empty at header_row=999"),
        (lambda: write(ROWS), {"decimal": ","}, "'skill' holds numbers, but also.*decimal="),
    ],
)
def test_a_file_that_would_be_misread_is_refused(save, options, message):
    with pytest.raises(InputError, match=message):
        outcome(save(), **options)


def many(column, count, rows=None):
    table = sites(((rows or count) // 4 + 1,) * 4)
    return table.assign(**{column: (table.index % count).map("v{}".format)})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (lambda: many("sex", 101, 2000), "101 groups in 'sex', but the limit is 100"),
        (lambda: many("site", 200_001), "200,001 tasks in 'site', but the limit is 200,000"),
        (lambda: many("colour", 10_001), "10,001 categories in 'colour', but the limit is 10,000.*drop="),
        (lambda: many("a", 7000, 140_000).eval("b = a").eval("c = a"), "encoded columns, but the limit is 20,000"),
        (lambda: pd.DataFrame(np.zeros((1, 10_001))), "10,001 columns, but the limit is 10,000"),
    ],
)
def test_a_table_past_a_limit_is_refused(table, message):
    rows = table()
    kinds = {name: "category" for name in ("colour", "a", "b", "c") if name in rows}
    with pytest.raises(InputError, match=message):
        datamodule(rows, test_tasks=0, kinds=kinds, check=False).setup()


def test_the_limit_on_groups_counts_intersections_and_not_spellings():
    table = many("sex", 100, 2000)
    assert datamodule(pd.concat([table, table.assign(sex=table.sex.str.upper())])).num_groups == 100
    with pytest.raises(InputError, match="groups in 'sex', 'colour', but the limit is 100"):
        datamodule(table, sensitive=["sex", "colour"]).setup()


def test_equalized_odds_has_a_lower_limit_on_groups():
    with pytest.raises(InputError, match="21 groups for equalized odds, but the limit is 20"):
        trainer().fit(DecisionPDFM("equalized_odds"), datamodule(many("sex", 21, 2000)))


def test_too_many_rows_for_one_tensor_are_refused_and_are_still_predicted(monkeypatch):
    model = PDFM()
    trainer().fit(model, datamodule())
    monkeypatch.setattr(limits, "VALUES_IN_A_CALL", 500)
    with pytest.raises(InputError, match="Give 100 rows at a time"):
        model.adapt().encode(sites()[:101])
    assert len(model.adapt().predict(sites())) == 720
