"""The reader loses no row, agrees with slow references, and keeps to its limits."""

import csv
import gzip
import io
import json
import subprocess
import sys
import warnings
import zipfile
from datetime import time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from pyarrow import parquet

from lightning_fairmeta import PDFM, audit
from lightning_fairmeta.cli import main
from lightning_fairmeta.core.codebook import code_column
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.serving import routing
from lightning_fairmeta.tables import kinds, limits, streams
from lightning_fairmeta.tables.dialect import Dialect, ExpectedColumns, Notation
from lightning_fairmeta.tables.reading import read_table, stream_table
from lightning_fairmeta.tables.spreadsheet import as_csv
from tests.helpers import datamodule, sites, trainer
from tests.tables.test_forms import ROWS, SILENT, TABLE, UNWARNED, workbook
from tests.tables.writing import cells, grouped, outcome, write

EXPECTED = ExpectedColumns({"a", "b", "c"}, lambda name: False)


def read(name, **dialect):
    return read_table(name, Dialect(**dialect), EXPECTED).cells


def saved(content, name="table.csv"):
    Path(name).write_text(content, encoding="utf-8", newline="")
    return name


@pytest.fixture(scope="module")
def site():
    trainer(barebones=True).fit(model := PDFM(), datamodule(TABLE))
    return model.adapt()


@pytest.mark.parametrize("seed", range(12))
def test_rows_are_those_of_pythons_csv_module_wherever_blocks_and_parts_end(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    separator = str(rng.choice(list(",;\t|§")))
    pieces = ["1", "x y", "", " ", "é", '"q"', '"a,b"', '"say ""no"""', "5'11\"", ' "p,q" ', '"two\n\nlines"']
    shares = rng.dirichlet([0.3] * len(pieces))
    widths = rng.choice([4, 3, 0], 150, p=[0.94, 0.03, 0.03])
    lines = [",".join(rng.choice(pieces, width, p=shares)).replace(",", separator) for width in widths]
    line_break = str(rng.choice(["\n", "\r\n", "\r"]))
    name = saved(line_break.join([separator.join("abcd"), *lines, ""]))
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
    expected = [row + [""] * (4 - len(row)) for row in rows if any(row)]

    monkeypatch.setattr(streams, "BLOCK", int(rng.integers(2, 200)))
    parts = [part.cells for part in stream_table(name, Dialect(separator=separator), EXPECTED, rows=40)]
    assert {len(part) for part in parts[:-1]} <= {40}
    for table in (pd.concat(parts), read(name, separator=separator)):
        assert table.map(str.strip).to_numpy().tolist() == expected
        assert table.index.tolist() == list(range(len(expected)))


@UNWARNED
@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1250", ["Łódź", "Warszawa"]),
        ("cp1250", ["Plzeň", "České Budějovice"]),
        ("cp1251", ["Москва", "Казань"]),
        ("cp1252", ["Köln", "Besançon"]),
        ("cp1250", ["Łódź", "Łódź"]),
        ("cp1252", ["Málaga", "Orléans"]),
        ("cp1252", ["5 €", "7 €"]),
        ("cp932", ["東京", "大阪"]),
        ("utf-16-le", ["Zürich", "Bern"]),
    ],
)
def test_the_encoding_is_detected(encoding, names):
    rows = [[name, str(number), f"{number**0.5:.15f}"] for number, name in enumerate(names * 200)]
    assert read(write([list("abc"), *rows], encoding=encoding)).to_numpy().tolist() == rows


def test_a_named_encoding_overrides_the_detector():
    name = write([list("abc"), ["Århus", "1", "2"]], encoding="cp1252")
    assert [read(name, encoding=encoding)["a"][0] for encoding in ("cp1252", "cp1250")] == ["Århus", "Ĺrhus"]


def test_a_letter_beyond_what_the_detector_sees_is_right_or_refused(monkeypatch):
    monkeypatch.setattr(streams, "DETECTED_BYTES", 100)
    rows = [list("abc"), *[["Bern", "1", "2"]] * 50, ["Zürich", "1", "2"]]
    assert read(write(rows))["a"].iloc[-1] == "Zürich"
    with pytest.raises(InputError, match="encoding="):
        read(write(rows, encoding="cp1252"))
    assert read("table.csv", encoding="cp1252")["a"].iloc[-1] == "Zürich"


@pytest.mark.parametrize("form", ["{}%", "{} %", "%{}", "+{}%", "{}e0%", "{}\u00a0\uff05"])
@pytest.mark.parametrize("mark", [".", ","])
def test_a_percentage_is_exactly_the_float_of_its_decimal(form, mark):
    percentages = [Decimal(number) / 100 for number in range(0, 10_001, 3)]
    column = pd.Series([form.format(number).replace(".", mark) for number in percentages])
    assert kinds.as_numbers(column, "number").tolist() == [float(number / 100) for number in percentages]


def test_percentages_keep_their_sign_grouping_and_exponent():
    column = pd.Series(["(33.3%)", "-33.3%", "3.33E+1%", "1,033.3%", "333e-1%"])
    assert kinds.as_numbers(column, "number").tolist() == [-0.333, -0.333, 0.333, 10.333, 0.333]


def test_a_score_in_percent_at_the_threshold_is_selected():
    write([["sex", "score"], *[["f", "33.3%"], ["m", "33.2%"]] * 50])
    found = audit("table.csv", sensitive="sex", score_column="score", threshold=0.333)
    assert found.tasks["gap"].tolist() == [1]


def test_columns_may_be_aligned_with_spaces():
    name = saved('a   b       c\n1   "x y"   3\n')
    assert read(name, separator=" ").to_dict("records") == [{"a": "1", "b": "x y", "c": "3"}]


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("a,b,c\n1,2,3\n,,\n4,5,6\n", ["1", "", "4"]),
        ("a,b,c\n1,2,3\n\n4,5,6\n\n \n\n", ["1", "", "4"]),
        ("a,b,c\n\n1,2,3\n4,5,6\n,,\n", ["", "1", "4", ""]),
        ("a,b,c\r\r\n1,2,3\r\r\n,,\r\r\n4,5,6\r\r\n", ["1", "", "4"]),
    ],
)
def test_empty_rows_keep_their_places_on_request(content, column):
    parts = stream_table(saved(content), Dialect(), EXPECTED._replace(keeps_empty_rows=True), rows=2)
    assert pd.concat(part.cells for part in parts)["a"].to_dict() == dict(enumerate(column))
    assert read("table.csv")["a"].tolist() == ["1", "4"]


def test_a_sheets_empty_rows_keep_their_places_up_to_its_last_filled_one():
    pd.DataFrame({"a": [1, None, 4, None], "b": [2, None, 5, None]}).to_excel("table.xlsx", index=False)
    table = read_table("table.xlsx", Dialect(), EXPECTED._replace(keeps_empty_rows=True))
    assert table.cells["a"].tolist() == [1, "", 4]


def test_in_a_table_of_one_column_an_empty_line_is_a_missing_value():
    assert read(saved('a\n1\n\n""\n4\n\n\n'))["a"].tolist() == ["1", "", "", "4"]


def test_a_last_line_that_is_cut_off_is_refused():
    assert len(read(saved("a,b,c\n1,2,3\n4,5,6"))) == 2
    for last in ("4,5", '4,5,"Flat'):
        with pytest.raises(InputError, match="[Ll]ine,? 3"):
            read(saved(f"a,b,c\n1,2,3\n{last}"))


def test_a_file_with_too_many_columns_is_refused():
    with pytest.raises(InputError, match="200,003 columns, but the limit is 10,000"):
        read(saved("a,b,c" + ",x" * 200_000 + "\n"))


@pytest.mark.slow
def test_reading_needs_no_torch():
    program = "import sys, lightning_fairmeta.tables.reading, lightning_fairmeta.tables.kinds; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert {"torch", "openpyxl", "chardet"}.isdisjoint(loaded.split())


@pytest.mark.parametrize("mark", [".", ","])
def test_numbers_are_those_of_python_whether_or_not_all_are_plain(mark):
    rng = np.random.default_rng(0)
    numbers = (rng.normal(size=500) * 10.0 ** rng.integers(-20, 20, 500)).tolist()
    texts = [*map(repr, numbers), "+5", ".5", "5.", "1E3", "007", "", "NA", "null"]
    column, notation = pd.Series([text.replace(".", mark) for text in texts], dtype="string"), Notation(decimal=mark)
    expected = [*numbers, 5, 0.5, 5, 1000, 7, *[np.nan] * 3]
    np.testing.assert_array_equal(kinds.as_numbers(column, "number", notation), expected)
    column[len(column)] = "$5"
    np.testing.assert_array_equal(kinds.as_numbers(column, "number", notation), [*expected, 5])


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize(
    "rows",
    [['1|"tall|3', "4|5|6", "7|5'11\"|9"], ['1|2|"x', '4|5|6"'], ['1|"x|3', "", '4"|5|6'], ['1|"x|3', "4|5", '7|y"|']],
)
def test_rows_between_two_stray_quotes_are_never_lost_in_silence(rows, separator):
    with pytest.raises(InputError, match="Line 3 of table.csv opens a quote that makes one cell of"):
        read(saved("\n".join(["a|b|c", "1|2|3", *rows, "1|2|3"]).replace("|", separator)))


@pytest.mark.parametrize("options", [{}, {"separator": ","}])
@pytest.mark.parametrize("rows", ['"p,q",2,"big\n' + "4,5,6\n" * 50 + '7,8,9"', "1,2", "1,3\n4,5,6"])
def test_rows_that_would_be_lost_or_shifted_are_refused(rows, options):
    with pytest.raises(InputError, match="Line 2 "):
        read(saved(f"a,b,c\n{rows}\n"), **options)


@pytest.mark.parametrize("cell", ["Flat 1\nHigh St, Soho, London", "big\n4,5\n7,12"])
def test_a_cell_that_looks_like_rows_can_be_confirmed(cell):
    name = saved(f'a,b,c\n1,2,"{cell}"\n')
    with pytest.raises(InputError, match="Line 2 .*separator=','"):
        read(name)
    assert read(name, separator=",").to_numpy().tolist() == [["1", "2", cell]]


def test_lines_without_their_last_empty_cells_can_be_confirmed():
    name = saved("a,b,c\n1,2\n3,4,5\n6\n")
    with pytest.raises(InputError, match="Line 2, 4 .*separator=','"):
        read(name)
    assert read(name, separator=",").to_numpy().tolist() == [["1", "2", ""], ["3", "4", "5"], ["6", "", ""]]


def test_a_header_that_was_sorted_in_among_the_rows_is_refused():
    name = saved("1,2,3\na,b,c\nx,5,6\n")
    with pytest.raises(InputError, match="Line 1 .*header_row=2"):
        read(name)
    assert len(read(name, header_row=2)) == 1


@UNWARNED
def test_joined_exports_may_each_begin_with_a_byte_order_mark():
    assert read(saved(("\ufeffa,b,c\n" + "1,2,3\n" * 200) * 2)).shape == (400, 3)


def test_a_name_may_stand_twice_unless_its_cells_matter_and_differ():
    table = read(saved("a,note,b,note,A\n1,x,2,y,1\n"))
    assert table.to_dict("records") == [{"a": "1", "note": "x", "b": "2"}]
    with pytest.raises(InputError, match="more than one column named 'a'"):
        list(stream_table(saved("a,b,a\n1,2,1\n3,4,5\n"), Dialect(), EXPECTED, rows=1))


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.dictionary(pa.int32(), pa.binary())])
def test_text_that_is_stored_as_bytes_is_text(kind):
    names = pa.array([b"North", "Łódź".encode(), None]).cast(kind)
    parquet.write_table(pa.table({"a": names, "photo": [b"\xff\xd8"] * 3}), "table.parquet")
    for table in ("table.parquet", pd.read_parquet("table.parquet")):
        assert read(table)["a"].dropna().tolist() == ["North", "Łódź"]


def test_bytes_in_a_code_page_need_its_name():
    table = pd.DataFrame({"a": ["Łódź".encode("cp1250")]})
    with pytest.raises(InputError, match="'a' holds bytes.*encoding="):
        read(table)
    assert read(table, encoding="cp1250")["a"].tolist() == ["Łódź"]
    assert isinstance(table["a"][0], bytes)


def test_an_empty_cell_of_one_column_is_written_so_that_readers_keep_its_row():
    written = as_csv(pd.DataFrame({"a": [1.5, None, None]}))
    assert pd.read_csv(io.BytesIO(written))["a"].isna().tolist() == [False, True, True]


def test_a_model_takes_a_series_and_dicts(site):
    rows = TABLE[:4]
    scores = site.predict_proba(rows).to_numpy()
    for table in (rows.to_dict("records"), rows.to_dict("list"), rows.to_dict()):
        np.testing.assert_allclose(site.predict_proba(table), scores, atol=1e-6)
    for row in (rows.iloc[1], rows.iloc[1].to_dict()):
        np.testing.assert_allclose(site.predict_proba(row), scores[1:2], atol=1e-6)
    for table in ({"skill": [1, 2], "proxy": [1]}, [1, 2], pl.Series([1.0])):
        with pytest.raises(InputError, match="dict|Series"):
            site.predict(table)


@pytest.mark.parametrize("form", ["parquet", "ipc", "ndjson"])
def test_long_codes_stay_apart_beside_a_missing_one(form):
    getattr(pl.DataFrame({"a": [2**60, 2**60 + 1, None]}), f"write_{form}")(f"table.{form}")
    assert code_column(read(f"table.{form}")["a"]).keys == [str(2**60), str(2**60 + 1)]


def test_json_keeps_text_as_it_is_written():
    record = {"a": "007", "date": "01/02/2024", "start_time": "13:45"}
    assert read(saved(f"{json.dumps(record)}\n\n" * 2, "table.jsonl")).to_dict("records") == [record] * 2


@UNWARNED
def test_a_cell_may_hold_lines_and_be_long():
    rows = [["1", "Dear all,\nthanks and bye\n", "3"], ["4", "x" * 150_000, "6"], ["7", 'a "b"\n' * 30_000, "9"]]
    assert read(write([list("abc"), *rows])).to_numpy().tolist() == rows


def test_a_faulty_line_has_its_number_after_several_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 50)
    with pytest.raises(InputError, match="Line 205 .* more cells"):
        read(saved("a,b,c\n" + "1,2,3\n" * 100 + '1,"x\ny",3\n\n' + "1,2,3\n" * 100 + "1,2,3,4\n"))


def test_times_of_day_are_numbers_unless_they_are_few():
    minutes = np.arange(0, 1440, 7)
    times = [time(*divmod(minute, 60)) for minute in minutes.tolist()]
    for column in (times, [f"{own:%H:%M}" for own in times], [f"{own:%I:%M:%S %p}" for own in times]):
        assert kinds.detect_kind(pd.Series([*column, None])) == "date"
        np.testing.assert_allclose(kinds.as_numbers(pd.Series(column), "date"), minutes / 1440)
    assert kinds.detect_kind(pd.Series(["08:00", "16:00"] * 100)) == "category"
    with pytest.raises(InputError, match="holds dates, but also '13:45'"):
        kinds.as_numbers(pd.Series(["2024-01-31", "13:45"]), "date")


@pytest.mark.parametrize("form", ["%Hh%M", "%H:%M CET", "week %W of %Y", "%Y-%j"])
def test_other_dates_and_times_never_become_categories_in_silence(form):
    moments = pd.date_range("2020-01-01", periods=720, freq="1447min").strftime(form)
    with warnings.catch_warnings(), pytest.raises((UserWarning, InputError), match="'x' (holds numbers|.* left out)"):
        warnings.simplefilter("error", UserWarning)
        outcome(sites().assign(x=moments))


@pytest.mark.parametrize("zone", ["GMT-0600", "GMT-06:00", "UTC-6", "-0600", "GMT-0600 (CST)"])
def test_a_zone_behind_utc_is_not_taken_for_one_ahead(zone):
    days = kinds.as_numbers(pd.Series([f"Mon Nov 06 2017 18:00:00 {zone}"]), "date")
    assert pd.to_datetime(days[0], unit="D") == pd.Timestamp("2017-11-07")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_folders_named_for_a_value_keep_it_as_written(library):
    table = TABLE.assign(
        site=TABLE.site.map(dict(zip(TABLE.site.unique(), ["007", "7", "07", "1", "2", "3"], strict=True)))
    )
    if library == "pandas":
        table.to_parquet("parts", partition_cols=["site"])
    else:
        pl.from_pandas(table).write_parquet("parts", partition_by="site")
    data = datamodule("parts")
    assert data.describe().equals(datamodule(table).describe())
    assert data.rows_of("007")["income"].tolist() == table.income[:30].tolist()


@pytest.mark.parametrize("form", ["Parquet parts", "Feather", "JSON Lines", "Stata", "xlsx", "gzip"])
def test_the_shell_predicts_any_format_in_parts_and_in_order(form, site, monkeypatch):
    monkeypatch.setattr(routing, "_CELLS_AT_ONCE", 1)
    monkeypatch.setattr(routing, "_LEAST_ROWS_AT_ONCE", 50)
    site.save("site")
    main(["predict", "site", SILENT[form](), "--out", "out.csv"])
    written = pd.read_csv("out.csv")
    np.testing.assert_allclose(written["score"], site.predict_proba(TABLE), atol=1e-6)
    assert written["prediction"].tolist() == site.predict(TABLE).tolist()


def test_a_model_takes_a_polars_table(site):
    assert site.predict_proba(pl.from_pandas(TABLE)).equals(site.predict_proba(TABLE))
    with pytest.raises(InputError, match=r"This is a LazyFrame. Call its collect\(\) first"):
        site.predict(pl.from_pandas(TABLE).lazy())


@UNWARNED
def test_a_tasks_rows_need_nothing_that_only_the_whole_file_showed(site):
    table = TABLE.assign(joined=TABLE.joined.mask(TABLE.site == "NA", pd.Timestamp("2020-02-01")))
    name = write(cells(table, grouped(".", ","), "%d/%m/%Y"), delimiter=";")
    rows = datamodule(name).rows_of("NA")
    assert not rows.attrs and datamodule(write(ROWS)).rows_of("NA").to_numpy().tolist() == ROWS[1:31]
    np.testing.assert_allclose(site.predict_proba(rows), site.predict_proba(table[:30]), atol=1e-6)


def test_one_label_of_many_counts_against_the_rest():
    table = sites().assign(outcome=["Full-Time", "Part-Time", "Casual", "Retired", "Student"] * 144)
    targets = datamodule(table, positive="Full-Time").task_table.targets
    assert targets.tolist() == (table.outcome == "Full-Time").tolist()


def folder(**files):
    for name, content in files.items():
        Path("parts", name).parent.mkdir(exist_ok=True)
        Path("parts", name).write_text(content)
    Path("parts").mkdir(exist_ok=True)
    return "parts"


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (folder, "parts holds no Parquet file"),
        (lambda: folder(rows="a,b,c\n1,2,3"), "Could not read parts as a folder of Parquet parts"),
        (lambda: folder(_delta_log=""), "Delta table"),
        *(
            (lambda name=name: saved("a,b,c\n1,2,3", name), "Could not read")
            for name in ("t.dta", "t.feather", "t.jsonl")
        ),
        (lambda: saved("", "t.jsonl"), "t.jsonl is empty"),
        (lambda: saved("", "t.sav"), "Save it as xlsx or CSV"),
    ],
)
def test_what_is_not_of_its_format_is_refused(save, message):
    with pytest.raises(InputError, match=message):
        read(save())


@pytest.mark.parametrize("name", ["table.csv", "table.jsonl"])
@pytest.mark.parametrize("before", [0, 200])
def test_a_line_past_the_limit_is_refused(name, before, monkeypatch):
    monkeypatch.setattr(limits, "LINE", 1000)
    monkeypatch.setattr(streams, "BLOCK", 100)
    with pytest.raises(InputError, match="longer than the limit of 1,000 characters"):
        read(saved("a,b,c\n" + "1,2,3\n" * before + "1" * 1001 + "\n", name))


@pytest.mark.slow
def test_a_small_file_that_holds_two_gigabytes_is_refused_before_they_are_read():
    Path("table.csv.gz").write_bytes(gzip.compress(b"1" * 2**24) * 128)
    with pytest.raises(InputError, match="expands to over 1 GB and over 200 times its size, which is the limit"):
        read("table.csv.gz")


def test_workbooks_and_parquet_have_that_limit_too_but_not_ordinary_files(monkeypatch):
    monkeypatch.setattr(limits, "EXPANDED_BYTES", 1000)
    for form in ("gzip", "xz", "zip", "xlsx", "parquet"):
        assert len(read(SILENT[form]())) == len(TABLE)
    with zipfile.ZipFile(workbook(ROWS), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/large.xml", b" " * 10**7)
    pd.DataFrame({"a": ["x" * 10**7]}).to_parquet("table.parquet", compression="zstd")
    for name in ("table.xlsx", "table.parquet"):
        with pytest.raises(InputError, match="expands to over"):
            read(name)


def test_running_out_of_memory_gives_a_message(monkeypatch):
    monkeypatch.setattr(pyarrow.csv, "read_csv", lambda *_: bytes(2**60))
    with pytest.raises(InputError, match="Memory ran out while reading table.csv"):
        read(write(ROWS))


@pytest.mark.parametrize("library", [np, torch])
def test_running_out_of_memory_in_the_shell_gives_a_message(library, monkeypatch, capsys):
    monkeypatch.setattr(pd, "factorize", lambda *_: library.empty(2**50))
    roles = ["--data.task=site", "--data.target=outcome", "--data.sensitive=sex"]
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", f"--data.table={write(ROWS)}", *roles])
    assert "Memory ran out" in capsys.readouterr().err
