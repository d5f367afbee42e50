import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference

from lightning_fairmeta.cli import main
from tests.helpers import sites
from tests.tables.writing import cells, clean, grouped, write

DATA = "--data.table table.csv --data.task site --data.target outcome --data.sensitive sex"


@pytest.fixture
def inspect(capsys):
    def run(table, flags="--json", **dialect):
        write(cells(table, grouped("", ",")) if dialect else cells(table), **dialect)
        main(shlex.split(f"inspect {DATA} {flags}"))
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def label_gap(rows):
    return demographic_parity_difference(rows.outcome == "yes", rows.outcome == "yes", sensitive_features=rows.sex)


def test_it_shows_the_file_the_columns_and_the_tasks(inspect):
    table = clean()
    found = inspect(table, "--json --data.drop proxy --data.kinds.visits category", delimiter=";", encoding="utf-16")
    assert found["file"].items() >= {"encoding": "utf-16", "separator": ";", "decimal": ",", "header_row": 1}.items()
    columns = {column["name"]: column for column in found["columns"]}
    assert [(own["role"], own["kind"]) for own in columns.values()] == [
        *[("task", "category"), ("feature", "number"), ("dropped", None), ("feature", "category")],
        *[("sensitive", "category"), ("target", "category"), ("feature", "number"), ("feature", "category")],
        ("feature", "date"),
    ]
    assert [columns[name]["missing"] for name in ("skill", "colour")] == table[
        ["skill", "colour"]
    ].isna().sum().tolist()
    assert columns["income"]["values"] == f"{table.income.min():.10g} to {table.income.max():.10g}"
    assert found["label_gap"] == pytest.approx(label_gap(table))
    assert len(found["tasks"]) == 6
    for task in found["tasks"]:
        rows = table[table.site == task["task"]]
        assert task["label_gap"] == pytest.approx(label_gap(rows))
        assert task["positive, f"] == len(rows.query("outcome == 'yes' and sex == 'f'"))


def test_a_plain_table_has_no_warning(inspect):
    rng = np.random.default_rng(1)
    table = sites(groups=["f"] * 30 + ["m"]).drop(columns="proxy")
    table = table.assign(income=rng.integers(10**6, size=720), town=rng.integers(20, size=720)).astype({"town": str})
    assert inspect(table, "--json --data.kinds.town category")["warnings"] == []


@pytest.mark.parametrize(
    ("column", "warning"),
    [
        (lambda table: table.index + 1000, "'extra' looks like an identifier"),
        (lambda table: table.index.map("P-{}".format), "'extra' looks like an identifier"),
        (lambda table: table.outcome.map({"yes": "paid", "no": "unpaid"}), "'extra' alone gives away the label"),
        (lambda table: table.sex.mask(table.index % 10 == 0, "x"), "will refuse this table. Column 'extra' alone"),
        (lambda table: table.skill / 4 + (table.sex == "m"), "'extra' is a near proxy of 'sex'"),
    ],
)
def test_a_suspect_column_is_named(inspect, column, warning):
    assert warning in inspect(sites().assign(extra=column), "")


@pytest.mark.parametrize(("column", "twin"), [("site", "sité-0"), ("sex", "f."), ("colour", "red.")])
def test_values_that_may_be_one_are_named(inspect, column, twin):
    table = sites()
    table.loc[::40, column] = twin
    assert f"{twin!r} count as different values" in inspect(table, "")


def test_thin_tasks_are_named_and_have_no_gap_of_0(inspect):
    table = sites((90, 90, 90, 90, 3, 12))
    found = inspect(table.assign(sex=table.sex.mask(table.site == "site-5", "f")))
    assert found["rows"] == {"read": 375, "used": 372}
    assert found["tasks"][5]["label_gap"] is None
    assert "'site-4' has fewer than min_rows=4 rows" in found["warnings"][0]
    assert "Too thin to show a gap, with under 30 rows or one group: 'site-5'" in found["warnings"][-1]


def test_a_name_cannot_steer_the_terminal(inspect):
    printed = inspect(sites().replace({"site-0": "\x1b[2Jsite"}), "")
    assert "\\x1b[2Jsite" in printed
    assert "\x1b" not in printed


def test_an_identifiers_values_are_not_shown(inspect):
    column = inspect(sites().assign(email=[f"p{row}@example.org" for row in range(720)]))["columns"][-1]
    assert (column["role"], column["values"]) == ("identifier", "")


def test_a_site_with_a_leading_zero_can_be_named_from_the_shell(inspect):
    tasks = inspect(clean(), """--json --data.test_tasks '["007"]' --data.val_tasks [7]""")["tasks"]
    assert {task["task"]: task["split"] for task in tasks}.items() >= {"007": "test", "7": "val"}.items()


@pytest.mark.parametrize(
    ("column", "spellings", "twins"),
    [
        ("sex", ["F", "M", "Female", "Male"], "'F' and 'Female'"),
        ("colour", ["yes", "no", "TRUE", "FALSE"], "'TRUE' and 'yes'"),
    ],
)
def test_two_ways_to_spell_the_same_values_are_named(inspect, column, spellings, twins):
    assert twins in inspect(sites().assign(**{column: np.resize(spellings, 720)}), "")
    for distinct in (["A", "B", "AB", "O"], ["0", "1", "2", "none"], ["yes", "no", "maybe", "n"]):
        assert "count as different" not in inspect(sites().assign(**{column: np.resize(distinct, 720)}), "")


@pytest.mark.parametrize(
    ("column", "code"), [("proxy", 999), ("income", -99), ("visits", 99999999), ("joined", pd.Timestamp("1900-01-01"))]
)
def test_a_code_for_missing_among_numbers_is_named_until_the_kind_is_confirmed(inspect, column, code):
    table = clean()
    table.loc[::20, column] = code
    found = inspect(table)
    assert [own["missing"] for own in found["columns"] if own["name"] == column] == [9]
    assert f"{str(code)[:10]} in {column!r} is read as missing" in str(found["warnings"])
    assert "read as missing" not in inspect(
        table, f"--data.kinds.{column} {'date' if column == 'joined' else 'number'}"
    )


def test_a_label_that_may_mean_missing_is_refused(inspect, capsys):
    table = sites()
    table.loc[::9, "outcome"] = "Unknown"
    with pytest.raises(SystemExit, match="2"):
        inspect(table, "--data.positive [yes]")
    assert "'Unknown'" in capsys.readouterr().err


def test_a_hash_sign_can_be_the_separator(inspect):
    assert inspect(clean(), "--json --data.separator '#'", delimiter="#")["file"]["separator"] == "#"


def test_a_column_past_the_limit_is_shown_and_warned_of(inspect):
    table = sites((3000,) * 4)
    found = inspect(table.assign(person=table.index.map("p{}".format)), "--json --data.kinds.person category")
    assert found["columns"][-1]["distinct"] == 12_000 and len(found["tasks"]) == 4
    assert any("will refuse" in remark and "12,000 categories in 'person'" in remark for remark in found["warnings"])


@pytest.mark.parametrize("kinds", ["visits", "[visits]", "{visits: text}"])
def test_kinds_in_another_form_are_answered_with_one_that_works(inspect, capsys, kinds):
    with pytest.raises(SystemExit):
        inspect(clean(), f"--data.kinds '{kinds}'")
    example = re.search("--data.kinds '.*'", capsys.readouterr().err)[0]
    found = inspect(clean().rename(columns={"skill": "age", "visits": "zip"}), f"--json {example}")
    assert {own["name"]: own["kind"] for own in found["columns"]}["zip"] == "category"


def test_the_kinds_that_a_warning_shows_work_in_the_shell(inspect):
    table = clean()
    table = table.assign(skill=table.skill.mask(table.index % 7 == 0, -999))
    shown = re.search('--data.kinds ".*?"', inspect(table, ""), re.DOTALL)[0]
    assert "is read as missing" not in str(inspect(table, f"--json {shown}")["warnings"])
