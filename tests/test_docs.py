"""The manual's examples print what their page shows, its tables match the stored results, and its links work.

A page's examples run from top to bottom. The ``text`` block directly under an example is its expected output.
"""

import io
import re
import runpy
import shlex
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

import lightning_fairmeta
from lightning_fairmeta.cli import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
# A decimal, or an estimate such as "about 3,930" or "is 78%".
FIGURE = re.compile(r"(-?\d+\.\d+|(?<=about )\d[\d,]*|(?<=is )\d+(?=%))")
# Another CPU rounds differently, which can change the decisions of a few rows that lie at the threshold.
TOLERANCE, ESTIMATE_TOLERANCE = 0.01, 0.2
# For commands whose page shows no output.
SHORTER = {"fit": "--trainer.max_steps 2 --trainer.limit_val_batches 0 --trainer.accelerator cpu --data.draws 1"}
# These fit several models, or all the rivals. A trade-off fits many bounds.
SLOW_PAGES = {"comparing", "choosing", "label-types", "over-time", "training", "your-model"}
UNWARNED = pytest.mark.filterwarnings("error::lightning_fairmeta.errors.FairMetaWarning")


def read(page):
    return page.read_text(encoding="utf-8")


def commands(code):
    lines = re.findall("^fairmeta .*", code.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True)[1:] for line in lines]


def examples(page):
    """Give the page's Python blocks and its blocks of fairmeta commands, each with the output shown under it."""
    return [
        (kind, code, shown) for kind, code, shown in EXAMPLE.findall(read(page)) if kind == "python" or commands(code)
    ]


def run_python(code, names):
    """Give what the code's own calls of print write, without Lightning's progress bars."""
    printed = io.StringIO()
    names["print"] = partial(print, file=printed)
    exec(compile(code, "example", "exec"), names)
    return printed.getvalue()


def run_command(arguments, capsys, shorten):
    capsys.readouterr()
    if any(argument.startswith("configs/") for argument in arguments):
        # These take several GPUs, or an hour. Their options are checked.
        with pytest.raises(SystemExit, match="0"):
            main([*(argument.replace("configs/", f"{ROOT}/configs/") for argument in arguments), "--print_config"])
    else:
        main([*arguments, *(SHORTER.get(arguments[0], "").split() if shorten else [])])
    printed = capsys.readouterr().out
    assert printed
    return printed


def close(printed, shown):
    one, other = (float(figure.replace(",", "")) for figure in (printed, shown))
    return one == (
        pytest.approx(other, abs=TOLERANCE) if "." in shown else pytest.approx(other, rel=ESTIMATE_TOLERANCE)
    )


def agree(printed, shown):
    """Words and counts must be equal, and figures close. Spacing does not count."""
    ours, theirs = (FIGURE.split(" ".join(text.split())) for text in (printed, shown))
    return ours[::2] == theirs[::2] and all(map(close, ours[1::2], theirs[1::2]))


def pages_with_examples():
    for page in filter(examples, PAGES):
        marks = [pytest.mark.slow] if page.stem in SLOW_PAGES else []
        if page.stem == "README":
            marks.append(UNWARNED)
        yield pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_a_pages_examples_print_what_it_shows(page, capsys):
    runpy.run_path(str(DOCS / "make_sites.py"), run_name="__main__")
    # Not the pages' seed, so that a page which forgets to set it fails here as it would for a reader.
    torch.manual_seed(1234)
    names = {"__name__": __name__}
    for kind, code, shown in examples(page):
        if kind == "python":
            assert shown.strip(), f"This example needs a text block with its output:\n{code}"
            printed = run_python(code, names)
        else:
            printed = "".join(run_command(arguments, capsys, shorten=not shown) for arguments in commands(code))
        assert not shown or agree(printed, shown), f"{code}\nprints\n\n{printed}\nbut {page.name} shows\n\n{shown}"


@UNWARNED
@pytest.mark.slow
def test_the_demo_runs_to_a_verdict_without_a_warning(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    assert "On 3,504 rows the gap is 0.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        ("0.031", " 0.034", True),
        ("3,900", "4,100", True),
        ("met", "not met", False),
        ("2,000", "2,001", False),
        ("0.031", "0.051", False),
        ("0.031", "-0.031", False),
        ("0.031", "nan", False),
        ("0.031", "0.031 0.031", False),
        ("3,900", "7,800", False),
    ],
)
def test_only_a_small_numeric_difference_passes(old, new, passes):
    shown = "met: on 2,000 rows the gap is 0.031, and about 3,900 rows would settle it."
    assert agree(shown.replace(old, new), shown) is passes


def test_the_reference_names_all_that_is_public(capsys):
    reference = read(DOCS / "reference.md")
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    subcommands = re.findall(r"^    (\w+)", capsys.readouterr().out, re.MULTILINE)
    assert "predict" in subcommands
    assert [name for name in subcommands if f"`fairmeta {name}`" not in reference] == []
    assert sorted(re.findall(r"::: lightning_fairmeta\.(.*)", reference)) == sorted(lightning_fairmeta.__all__)


def test_each_row_of_fairbatchs_table_is_a_run_of_the_results_file():
    section = read(DOCS / "results.md").partition("\n## FairBatch\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\|.*\d\.\d.*", section, re.MULTILINE)
    shown = {tuple(FIGURE.findall(row)) for row in rows}
    runs = pd.read_csv(ROOT / "benchmarks" / "results" / "fairbatch.csv", skiprows=2, dtype=str)
    assert shown
    assert shown <= set(runs[["accuracy", "parity_gap", "opportunity_gap"]].itertuples(index=False))


def test_the_headline_figures_are_those_of_the_results_file():
    runs = pd.read_csv(ROOT / "benchmarks" / "results" / "decisions.csv", dtype=str)
    runs["cell"] = runs["accuracy"] + " / " + runs["true_gap"]
    for method, cells in runs.groupby("method")["cell"]:
        assert f"| `{method}` | {' | '.join(cells)} |" in read(DOCS / "results.md")
    means = runs[runs["table"] == "Mean"]
    headline = read(ROOT / "README.md").partition("- At unseen sites")[2].partition("\n- ")[0]
    shown = set(re.findall(r"(0\.\d+) at (?:an accuracy of )?(0\.\d+)", headline))
    assert shown
    assert shown <= set(means[["true_gap", "accuracy"]].itertuples(index=False))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
