"""``fairmeta audit``."""

from inspect import signature
from pathlib import Path
from typing import get_args

from lightning_fairmeta.auditing.decisions import audit
from lightning_fairmeta.cli.parser import PlainParser, add_names, as_truth, parse_with_dialect
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.labels import TargetType
from lightning_fairmeta.serving.loading import load_adapted, saved_kind

_OF_A_TABLE = ("decision", "positive", "task", "target", "positive_target", "score_column", "threshold", "target_type")


def bound(text: str) -> float | str | None:
    if text == "auto":
        return text
    return None if text.lower() in ("none", "null") else float(text)


def run(arguments: list[str]) -> None:
    """Print the finding, and write the page and the tables."""
    parser = PlainParser(prog="fairmeta audit", description="Judge decisions at each task, for each protected column.")
    parser.add_argument("source", metavar="TABLE or DIR", help="a table of decisions, or a folder of fairmeta adapt")
    parser.add_argument("rows", metavar="ROWS", nargs="?", help="after a folder, the rows for its models to decide on")
    parser.add_argument(
        "--out", metavar="DIR", default="audit", help="the folder for the page and tables (%(default)s)"
    )
    add_names(parser, "--sensitive", "the protected column, or several as '[sex,race]' (the models' own)")
    usual = {name: parameter.default for name, parameter in signature(audit).parameters.items()}
    parser.add_argument(
        "--max_gap", type=bound, default=usual["max_gap"], help="the largest gap, or none (%(default)s)"
    )
    parser.add_argument(
        "--min_ratio", type=bound, default=usual["min_ratio"], help="the smallest impact ratio, or none (%(default)s)"
    )
    parser.add_argument("--confidence", type=float, default=usual["confidence"], help="of the limits (%(default)s)")
    parser.add_argument("--adverse", type=as_truth, nargs="?", const=True, help="being selected is the bad outcome")
    group = parser.add_argument_group("for a table of decisions")
    group.add_argument("--decision", help="the column of decisions")
    add_names(group, "--positive", "its value for a person who was selected (yes, true or 1)")
    add_names(group, "--task", "the column of the task (all rows are one)")
    group.add_argument("--target", help="the column of true labels, which adds error rates")
    add_names(group, "--positive_target", "the positive label, if it is spelled unlike --positive")
    group.add_argument("--score_column", help="a column of scores, in place of --decision")
    group.add_argument("--threshold", type=float, help="the least score that is selected")
    group.add_argument("--target_type", choices=get_args(TargetType), help="what the decisions are (binary)")
    options, dialect = parse_with_dialect(parser, arguments[1:])

    of_table = {name: value for name in _OF_A_TABLE if (value := getattr(options, name)) is not None}
    settings = {name: getattr(options, name) for name in ("sensitive", "max_gap", "min_ratio", "confidence")} | dialect
    if options.rows is None and saved_kind(options.source):
        raise InputError(
            f"Give the rows for the models to decide on: fairmeta audit {as_argument(options.source)} ROWS."
        )
    if options.rows is None:
        result = audit(options.source, adverse=options.adverse or False, **of_table, **settings)
    elif of_table:
        raise InputError(f"--{next(iter(of_table))} is for a table of decisions. Saved models know their own columns.")
    else:
        result = load_adapted(options.source).audit(options.rows, adverse=options.adverse, **settings)
    print(f"Bounds: {result.bounds}.", *result.finding, sep="\n")
    result.save(options.out)
    print(f"\nWrote {as_argument(Path(options.out) / 'audit.html')}, and its tables as CSV.")
