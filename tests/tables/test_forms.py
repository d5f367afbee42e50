"""An ordinary file gives the result of the clean table."""

import bz2
import csv
import gzip
import itertools
import lzma
import shlex
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from lightning_fairmeta import DecisionPDFM
from lightning_fairmeta.cli import main
from lightning_fairmeta.serving import routing
from lightning_fairmeta.tables import streams
from tests.helpers import datamodule, trainer
from tests.tables.writing import assert_reads_as, cells, clean, grouped, write

UNWARNED = pytest.mark.filterwarnings("error::lightning_fairmeta.errors.FairMetaWarning")
TABLE = clean()
ROWS = cells(TABLE)


def cycling(*spellings):
    turns = itertools.cycle(spellings)
    return lambda text: next(turns)(text)


def packed(ending, compress):
    Path(f"table.csv.{ending}").write_bytes(compress(Path(write(ROWS, encoding="utf-16")).read_bytes()))
    return f"table.csv.{ending}"


def zipped():
    with zipfile.ZipFile("table.zip", "w") as archive:
        archive.write(write(ROWS))
        archive.writestr("__MACOSX/._table.csv", "")
    return "table.zip"


def parquet_parts():
    """Twelve parts, of which the first has no colour, and so no type for it."""
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    for number, rows in enumerate([[2], [0, 1], *np.array_split(np.arange(3, 180), 10)]):
        TABLE.iloc[rows].astype({"colour": object}).to_parquet(f"parts/part-{[1, 0, number][min(number, 2)]}.parquet")
    return "parts"


def as_json(name, **options):
    TABLE.to_json(name, orient="records", date_format="iso", **options)
    return name


def as_stata(table):
    table.to_stata("table.dta", write_index=False, version=118)
    return "table.dta"


def workbook(rows, **others):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, own in (others | {"People": rows}).items():
        sheet = book.create_sheet(name)
        for row in own:
            sheet.append(row)
    book.save("table.xlsx")
    return "table.xlsx"


def typed_rows():
    return [list(TABLE.columns), *TABLE.astype(object).where(TABLE.notna(), None).to_numpy().tolist()]


def with_column(name, spell):
    return write(cells(TABLE.assign(**{name: TABLE[name].map(spell)})))


SILENT = {
    "commas": lambda: write(ROWS),
    "tabs": lambda: write(ROWS, "table.tsv", delimiter="\t"),
    "bars": lambda: write(ROWS, "table.txt", delimiter="|"),
    "declared separator": lambda: write(ROWS, before="sep=;\r\n", delimiter=";"),
    "all quoted": lambda: write(ROWS, quoting=csv.QUOTE_ALL),
    "gzip": lambda: packed("gz", gzip.compress),
    "bzip2": lambda: packed("bz2", bz2.compress),
    "xz": lambda: packed("xz", lzma.compress),
    "zip": zipped,
    "parquet": lambda: TABLE.to_parquet("table.parquet") or "table.parquet",
    "Parquet parts": parquet_parts,
    "Feather": lambda: TABLE.to_feather("table.feather") or "table.feather",
    "Arrow from polars": lambda: pl.from_pandas(TABLE).write_ipc("table.arrow") or "table.arrow",
    "JSON Lines": lambda: as_json("table.jsonl", lines=True),
    "compressed JSON Lines": lambda: as_json("table.ndjson.gz", lines=True),
    "JSON records": lambda: as_json("table.json", indent=1),
    "Stata": lambda: as_stata(TABLE),
    "Stata with labels": lambda: as_stata(TABLE.astype(dict.fromkeys(["sex", "outcome", "colour"], "category"))),
    "polars": lambda: pl.from_pandas(TABLE),
    "polars with its own types": lambda: pl.from_pandas(TABLE).cast(
        {"site": pl.Categorical, "sex": pl.Enum(["m", "f"]), "joined": pl.Date, "income": pl.Decimal(12, 1)}
    ),
    "pyarrow": lambda: pa.Table.from_pandas(TABLE),
    "xlsx": lambda: workbook(typed_rows()),
    "parquet with an index": lambda: TABLE.set_index(["site", "skill"]).to_parquet("table.pq") or "table.pq",
    "xlsx with merged cells": lambda: TABLE.set_index(["site", "skill"]).to_excel("table.xlsx") or "table.xlsx",
    "xlsx of text": lambda: workbook(cells(TABLE, grouped(".", ","))),
    "xlsx after a sheet of notes": lambda: workbook(typed_rows(), Notes=[["site", "where it is"]], Empty=[]),
    "xlsx off the corner": lambda: workbook([[], *([None, *row] for row in typed_rows())]),
    "DataFrame of text": lambda: pd.DataFrame(cells(TABLE, grouped(".", ","))[1:], columns=TABLE.columns),
    "decimal commas": lambda: write(cells(TABLE, grouped("", ",")), delimiter=";"),
    "thousands by commas": lambda: write(cells(TABLE, grouped(",", "."))),
    "thousands by points": lambda: write(cells(TABLE, grouped(".", ",")), delimiter=";"),
    "thousands by narrow spaces": lambda: write(cells(TABLE, grouped("\u202f", ",")), delimiter=";"),
    "thousands by apostrophes": lambda: write(cells(TABLE, grouped("\u2019", ".")), delimiter=";"),
    "exponents": lambda: write(cells(TABLE, "{:.9E}".format)),
    "minus signs": lambda: write(cells(TABLE, lambda number: str(number).replace("-", "\u2212"))),
    "accounting": lambda: with_column("proxy", lambda own: f"(${-own})" if own < 0 else f"${own}"),
    "percent": lambda: with_column("proxy", "{:.0%}".format),
    "byte-order mark": lambda: write(ROWS, encoding="utf-8-sig", quoting=csv.QUOTE_ALL),
    "utf-16": lambda: write(ROWS, encoding="utf-16", delimiter="\t", lineterminator="\r\n"),
    "utf-16 big-endian": lambda: write(ROWS, encoding="utf-16-be", before="\ufeff"),
    "Windows-1252": lambda: write(ROWS, encoding="cp1252"),
    "crlf": lambda: write(ROWS, lineterminator="\r\n"),
    "cr": lambda: write(ROWS, lineterminator="\r"),
    "empty rows": lambda: write([[], ROWS[0], [""] * 9, *ROWS[1:50], [], [" "], *ROWS[50:], [""] * 9, []]),
    "empty columns": lambda: write([[*row, "", ""] for row in ROWS]),
    "stray spaces": lambda: write([[f" {cell}\u00a0 " for cell in row] for row in ROWS]),
    "spaces round quotes": lambda: write([], before="\n".join(",".join(f' "{cell}" ' for cell in row) for row in ROWS)),
    "letter case": lambda: write(cells(TABLE, text=cycling(str.upper, str.title, " {}".format), header=str.upper)),
    "quoted decimal commas": lambda: write(cells(TABLE, grouped("", ","))),
    "title": lambda: write(ROWS, before="People; all sites\nExported,2024-01-31\n\n"),
    "padded title": lambda: write([["People", *[""] * 8], *ROWS], delimiter=";"),
    "xlsx title": lambda: workbook([["People"], [], *typed_rows()]),
    "joined files": lambda: write([*ROWS[:90], ROWS[0], *ROWS[90:]]),
    "a column twice": lambda: write([[*row, row[1], row[4]] for row in ROWS]),
    "day first": lambda: write(cells(TABLE, date="%d/%m/%Y")),
    "month first": lambda: write(cells(TABLE, date="%m/%d/%Y %H:%M")),
    "dotted dates": lambda: write(cells(TABLE, date="%d.%m.%Y")),
    "named months": lambda: write(cells(TABLE, date="%d %b %Y")),
    "spaced dates": lambda: write(cells(TABLE, date="%d. %m. %Y")),
    "dates in UTC": lambda: write(cells(TABLE, date="%Y-%m-%d %H:%M:%S UTC")),
    "compact dates": lambda: write(cells(TABLE, date="%Y%m%dT%H%M%S")),
    "year and named month first": lambda: write(cells(TABLE, date="%Y %b %d %I:%M:%S %p")),
    "dates from a browser": lambda: with_column(
        "joined", lambda day: f"{day - pd.Timedelta(hours=6):%a %b %d %Y %H:%M:%S} GMT-0600 (Central Standard Time)"
    ),
    "dates ahead of UTC": lambda: write(cells(TABLE, date="%Y-%m-%d 02:00:00 UTC+02:00")),
    "dates from a Unix log": lambda: write(cells(TABLE, date="%a %b %d %H:%M:%S %Y")),
    "year first": lambda: write(cells(TABLE, date="%Y/%m/%d")),
} | {
    f"missing as {spelling}": lambda spelling=spelling: write(cells(TABLE, missing=spelling))
    for spelling in ("N/A", "n/a", "NaN", "NULL", "?", "-", "\u2014", "#N/A", ".")
}
SAID = {
    "R's NA": (lambda: write(cells(TABLE, missing="NA")), "'NA' counts as a task of 'site'"),
    "R's row names": (lambda: write([ROWS[0], *([row, *ROWS[row]] for row in range(1, 181))]), "Column 1 .* no name"),
    "row numbers": (lambda: write([[place or "", *row] for place, row in enumerate(ROWS)]), "Column 1 .* no name"),
    "total": (lambda: write([*ROWS, ["", "Total", *[""] * 7]]), "1 row has no value in"),
}


@UNWARNED
@pytest.mark.parametrize("form", SILENT)
def test_a_form_reads_as_the_clean_table(form):
    assert_reads_as(SILENT[form]())


@pytest.mark.parametrize("form", SAID)
def test_what_is_guessed_or_left_out_is_said(form):
    save, remark = SAID[form]
    with pytest.warns(UserWarning) as caught:
        assert_reads_as(save())
    assert pd.Series([str(one.message) for one in caught]).str.contains(remark).any()


@UNWARNED
def test_two_columns_of_one_name_can_be_dropped():
    assert_reads_as(write([[*ROWS[0], "note", "note"], *([*row, "a", "b"] for row in ROWS[1:])]), drop="note")


def test_sites_keep_their_names():
    assert {"NA", "007", "7", "Zürich"} < set(datamodule(write(ROWS)).describe()["task"])


@pytest.mark.parametrize("seed", range(12))
def test_a_generated_table_comes_back_whatever_mix_of_forms_it_was_written_in(seed, monkeypatch):
    rng, table = np.random.default_rng(seed), clean(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    words = ["".join(rng.choice(list('aé ,;|\t"\n1.'), 6)) + f"x{number}" for number in range(5)]
    table = table.assign(remark=rng.choice(words, 180), size=rng.normal(size=180) * 10.0 ** rng.integers(-2, 9))
    table = table[list(rng.permutation(table.columns))]
    rows = cells(
        table,
        grouped(*one_of(("", "."), (",", "."), (" ", "."), ("", ","), (".", ","), ("\u00a0", ","))),
        date=one_of("%Y-%m-%d", "%d/%m/%Y", "%m-%d-%Y", "%B %d, %Y"),
        missing=one_of("", "N/A", "null"),
        text=one_of(str, str.upper, "{} ".format),
        header=one_of(str, str.title),
    )
    for place in rng.integers(len(rows), size=3):
        rows.insert(place, one_of([], [""] * table.shape[1]))
    monkeypatch.setattr(streams, "BLOCK", one_of(2, 300, 10**6))
    name = write(
        rows,
        encoding=one_of("utf-8", "utf-8-sig", "utf-16", "cp1252"),
        before=one_of("", "A title, with a comma\r\n"),
        delimiter=one_of(*",;\t|"),
        lineterminator=one_of("\n", "\r\n"),
        quoting=one_of(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
    )
    assert_reads_as(name, table)


@pytest.fixture(scope="module")
def run():
    fitting = trainer()
    fitting.fit(DecisionPDFM(), datamodule(TABLE.assign(code=[1, 2, 3] * 60), kinds={"code": "category"}))
    return fitting


@pytest.fixture
def model(run):
    return run.lightning_module


def test_adapt_predict_and_evaluate_read_as_training_does(run, model, monkeypatch):
    run.save_checkpoint("model.ckpt")
    new = clean(1).assign(code=[1, 2, 3] * 60, site="Zürich")
    new.loc[179, "joined"] = pd.Timestamp("2024-02-01")
    rows = cells(new.assign(code=new.code * 1.0), grouped(".", ","), "%d/%m/%Y", "n/a", str.upper, str.title)
    write(rows, encoding="cp1252", before="New site\n", delimiter=";")
    right = model.adapt(new)
    site = model.adapt("table.csv", encoding="cp1252")
    pd.testing.assert_series_equal(site.predict_proba("table.csv", encoding="cp1252"), right.predict_proba(new))
    groups = site.evaluate("table.csv", encoding="cp1252").groups
    pd.testing.assert_frame_equal(groups.rename(index=str.lower), right.evaluate(new).groups)

    monkeypatch.setattr(routing, "_CELLS_AT_ONCE", 1)
    monkeypatch.setattr(routing, "_LEAST_ROWS_AT_ONCE", 179)
    main(shlex.split("adapt model.ckpt table.csv --out site --encoding cp1252"))
    main(shlex.split("predict site table.csv --out out.csv --encoding cp1252"))
    np.testing.assert_allclose(pd.read_csv("out.csv")["score"], right.predict_proba(new), atol=1e-6)


def test_a_row_on_its_own_is_read_by_the_options_given(model):
    site, row = model.adapt(), TABLE[:1].assign(code=1, skill=1.25, proxy=1, income=1250)
    row = row.assign(joined=pd.Timestamp("2024-02-01"))
    write(cells(row.assign(skill="1,250"), grouped(".", ","), "%d/%m/%Y"), delimiter=";")
    with pytest.raises(ValueError, match="decimal='.' or decimal=','"):
        site.predict("table.csv")
    with pytest.raises(ValueError, match="day_first=True or"):
        site.predict("table.csv", decimal=",")
    assert site.predict_proba("table.csv", decimal=",", day_first=True).equals(site.predict_proba(row))
    with pytest.warns(UserWarning, match="'skill' is far outside its range"):
        site.predict("table.csv", decimal=".", day_first=True)


@UNWARNED
def test_a_flag_may_be_written_another_way_in_the_next_file():
    flags = pd.Series([True, False] * 90)
    for trained, later in ((flags, flags.astype(int)), (flags.astype(int), flags.astype(str))):
        encoder = datamodule(TABLE.assign(flag=trained)).task_set.schema.encoder
        assert np.array_equal(*(encoder.transform(TABLE.assign(flag=own)) for own in (trained, later)))


def test_groups_may_be_written_as_flags_in_the_next_file():
    table, model = TABLE.assign(sex=TABLE.sex == "m"), DecisionPDFM()
    trainer().fit(model, datamodule(table.astype({"sex": int})))
    table = table.assign(site="new")
    groups = model.adapt(table[:20]).evaluate(table[20:]).groups
    assert groups["rows"].tolist() == [(~table.sex[20:]).sum(), table.sex[20:].sum()]


def test_a_sheet_without_labels_is_not_passed_over_for_one_with_them(model):
    new = clean(1).assign(code=1, site="new")
    site, unlabelled = model.adapt(new[:20]), new[20:].drop(columns="outcome")
    workbook(cells(new[:20]), New=cells(unlabelled))
    with pytest.raises(ValueError, match="sheets 'New', 'People'. Name one with sheet="):
        site.predict("table.xlsx")
    np.testing.assert_allclose(site.predict_proba("table.xlsx", sheet="New"), site.predict_proba(unlabelled))
    with pytest.raises(ValueError, match="table.xlsx is given twice"):
        model.adapt("table.xlsx", unlabelled="./table.xlsx", sheet="People")
