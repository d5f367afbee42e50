"""Tabulate and plot three comparisons beside the PDFM paper's Table II, in build/paper.

python -m benchmarks.paper --collect DIR --hardware TEXT
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PAGE, PLOT = ROOT / "build" / "paper" / "summary.md", ROOT / "build" / "paper" / "summary.png"
RESULTS = PAGE.with_name("table-2.csv")
PUBLISHED = ROOT / "benchmarks" / "results" / "table-2-published.csv"
DATA_SETS = ("adult", "communities", "bank")
COMMAND = "fairmeta compare --config configs/compare/table-2.yaml --data.table DATA --out build/paper/DATA"
SUMMARISED = ("MAML", "PDFM", "DecisionPDFM", "pooled_fairlearn")
COLUMNS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "dbc": "DBC",
    "parity_gap": "Disc",
    "true_gap": "True gap",
}


def collect(folder: Path, hardware: str) -> None:
    results = pd.concat({name: pd.read_csv(folder / name / "results.csv") for name in DATA_SETS}, names=["data", None])
    if results["failed"].any():
        raise SystemExit("Some runs failed. Run their comparison again first.")
    table = results.drop(columns=["failed", "error"]).droplevel(1).to_csv(float_format="%.5f", lineterminator="\n")
    RESULTS.write_text(f"# Command: {COMMAND}\n# Hardware: {hardware}\n{table}", encoding="utf-8")


def read_results() -> pd.DataFrame:
    """Give our figures, with the paper's beside them in columns that end in ``_paper``."""
    ours, theirs = pd.read_csv(RESULTS, skiprows=2), pd.read_csv(PUBLISHED, skiprows=1)
    return ours.merge(theirs, "left", ["data", "method", "shots"], suffixes=("", "_paper"))


def shown(means: pd.Series, key: str) -> str:
    published = means.get(f"{key}_paper")
    return f"{means[key]:.3f}" + ("" if pd.isna(published) else f" ({published:.3f})")


def line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def summary() -> str:
    """Give the table of means, with the command and hardware behind it."""
    command, hardware = (text.split(": ", 1)[1] for text in RESULTS.read_text(encoding="utf-8").splitlines()[:2])
    means = read_results().groupby(["data", "method"]).mean(numeric_only=True)
    heads = ["Data", "Method", *COLUMNS.values()]
    lines = ["", line(*heads), line(*["---"] * len(heads))]
    for name in DATA_SETS:
        for method in SUMMARISED:
            lines.append(line(f"`{name}`", f"`{method}`", *(shown(means.loc[name, method], key) for key in COLUMNS)))
    lines += ["", f"The figures were measured on {hardware}, by running this for each data set:"]
    return "\n".join([*lines, "", "```sh", command, "```", ""])


def plot() -> Figure:
    """Draw a panel for each data set and measure, with a line for each method and a mark for each number of shots."""
    results = read_results()
    places = {method: place for place, method in enumerate(results["method"].unique())}
    figure = Figure(figsize=(11, 10), layout="constrained")
    grid = figure.subplots(len(DATA_SETS), len(COLUMNS), sharey=True)
    for name, panels in zip(DATA_SETS, grid, strict=True):
        rows = results[results["data"] == name]
        heights = rows["method"].map(places)
        for (key, title), panel in zip(COLUMNS.items(), panels, strict=True):
            panel.scatter(rows[key], heights, s=24, color="#0072b2", alpha=0.6, linewidths=0, label="This package")
            if f"{key}_paper" in rows:
                panel.scatter(rows[f"{key}_paper"], heights, s=20, color="#d55e00", marker="x", label="The paper")
            panel.set_title(title, fontsize=11)
            panel.locator_params(axis="x", nbins=4)
            panel.grid(color="0.9")
            panel.set_axisbelow(True)
        panels[0].set_ylabel(name, fontsize=13, fontweight="bold")
    grid[0, 0].set_yticks(list(places.values()), list(places))
    grid[0, 0].invert_yaxis()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--collect", type=Path, metavar="DIR", required=True, help="the folder of the three comparisons"
    )
    parser.add_argument("--hardware", required=True, help="what the comparisons ran on")
    options = parser.parse_args()
    PAGE.parent.mkdir(parents=True, exist_ok=True)
    collect(options.collect, options.hardware)
    PAGE.write_text(summary(), encoding="utf-8")
    plot().savefig(PLOT, dpi=100)


if __name__ == "__main__":
    main()
