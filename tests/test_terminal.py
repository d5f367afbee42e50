"""Escape codes in a table stay text, wherever they are printed."""

import re

import pytest

from lightning_fairmeta import audit
from lightning_fairmeta.cli import main
from tests.helpers import sites

CODES = "\x1b[2J\x07\u202e"
STEERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def with_codes(table):
    table = table.assign(**{name: table[name] + CODES for name in ("site", "colour", "sex", "outcome")})
    return table.add_suffix(CODES)


@pytest.mark.slow
def test_in_every_command(capsys):
    with_codes(sites((200,) * 8)).to_parquet("old.parquet")
    with_codes(sites((300,) * 2, seed=1)).to_parquet("new.parquet")
    with_codes(sites((300,), seed=2)).to_parquet("one.parquet")
    roles = {"task": "site", "target": "outcome", "positive": "yes", "sensitive": "sex"}
    data = " ".join(["--data.table old.parquet", *(f"--data.{role} {name}{CODES}" for role, name in roles.items())])
    commands = [
        f"inspect {data}",
        f"correct {data} --score_column skill{CODES} --out fair",
        "adapt fair new.parquet --each_task --out sites",
        "adapt fair one.parquet --out site",
        "predict sites old.parquet --out p.csv",
        "evaluate site one.parquet",
        "audit sites old.parquet",
        f"audit old.parquet --decision outcome{CODES} --positive yes{CODES} --sensitive sex{CODES} --task site{CODES}",
    ]
    for command in commands:
        main(command.split(" "))
    with pytest.raises(SystemExit, match="2"):
        main(["audit", "old.parquet", "--decision", f"outcome{CODES}", "--sensitive", "sex"])
    printed = "".join(capsys.readouterr())
    assert r"\x1b[2J" in printed
    assert [line for line in printed.split("\n") if STEERS.search(line.replace("\r", ""))] == []


def test_in_an_audit_and_its_refusals():
    table = with_codes(sites((100,) * 2))
    result = audit(table, f"outcome{CODES}", f"yes{CODES}", f"sex{CODES}", f"site{CODES}")
    with pytest.raises(ValueError, match="Say which value") as refusal:
        audit(table, f"outcome{CODES}", sensitive=f"sex{CODES}")
    for text in (str(result), str(refusal.value)):
        assert r"\x1b[2J" in text
        assert not STEERS.search(text)
