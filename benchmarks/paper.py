"""The tables of docs/paper-results.md, from benchmarks/results/table-2.csv.

    python -m benchmarks.paper [--collect DIR --hardware TEXT]

--collect first makes that file from the three comparisons in DIR.
"""

import argparse
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "paper-results.md"
RESULTS, PUBLISHED = (ROOT / "benchmarks" / "results" / name for name in ("table-2.csv", "table-2-published.csv"))
DATA_SETS = ("adult", "communities", "bank")
COMMAND = "fairmeta compare --config configs/compare/table-2.yaml --data.table DATA --out build/paper/DATA"
MARK = "<!-- python -m benchmarks.paper writes all below this line. -->\n"
COLUMNS = {"Accuracy": "accuracy", "DBC": "dbc", "Disc": "disc", "Cons": "cons"}


def collect(folder: Path, hardware: str) -> None:
    results = pd.concat({name: pd.read_csv(folder / name / "results.csv") for name in DATA_SETS}, names=["data", None])
    if results["failed"].any():
        raise SystemExit("Some runs failed. Run their comparison again first.")
    table = results.drop(columns=["failed", "error"]).droplevel(1).to_csv(float_format="%.5f", lineterminator="\n")
    RESULTS.write_text(f"# Command: {COMMAND}\n# Hardware: {hardware}\n{table}", encoding="utf-8")


def shown(figure: float) -> str:
    return f"{figure:.3f}".removeprefix("0")


def line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def tables() -> str:
    """Give the generated part of the page."""
    command, hardware = (own.split(": ", 1)[1] for own in RESULTS.read_text(encoding="utf-8").splitlines()[:2])
    ours, theirs = pd.read_csv(RESULTS, skiprows=2), pd.read_csv(PUBLISHED, skiprows=1)
    both = ours.merge(theirs, "left", ["data", "method", "shots"], suffixes=("", "_paper"))
    lines = ["", f"Measured on {hardware}, for each data set with:", "", "```sh", command, "```"]
    for name, rows in both.groupby("data", sort=False):
        heads = ["Shots", "Method", *COLUMNS, "Balanced", "True gap", "Constant"]
        lines += ["", f"## `{name}`", "", line(*heads), line(*["---"] * len(heads))]
        for row in rows.sort_values("shots", kind="stable").to_dict("records"):
            paper = {key: "" if pd.isna(own := row[f"{key}_paper"]) else f" [{shown(own)}]" for key in COLUMNS.values()}
            gap = f"{shown(row['true_gap'])} ({shown(row['true_gap_low'])} to {shown(row['true_gap_high'])})"
            beside = (shown(row[key]) + paper[key] for key in COLUMNS.values())
            balanced, constant = shown(row["balanced_accuracy"]), shown(row["constant"])
            lines.append(line(row["shots"], f"`{row['method']}`", *beside, balanced, gap, constant))
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collect", type=Path, metavar="DIR")
    parser.add_argument("--hardware", help="what the comparisons ran on")
    options = parser.parse_args()
    if options.collect:
        collect(options.collect, options.hardware or parser.error("--collect needs --hardware"))
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables(), encoding="utf-8")


if __name__ == "__main__":
    main()
