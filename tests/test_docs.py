"""The manual's examples run, each page from top to bottom, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import lightning_fairmeta
from benchmarks import paper
from lightning_fairmeta.cli import main
from tests.helpers import sites

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORTER = {
    "fit": "--trainer.max_steps 2 --trainer.accelerator cpu",
    "compare": "--steps 2 --folds_run 1 --workers 1 --data.draws 1",
}


def examples(page):
    """Give the page's Python blocks and its fairmeta commands, in order."""
    blocks = re.findall(r"```(python|sh)\n(.*?)```", page.read_text(encoding="utf-8").replace("\\\n", ""), re.DOTALL)
    found = [[code] if kind == "python" else re.findall("^fairmeta .*", code, re.MULTILINE) for kind, code in blocks]
    return [example for block in found for example in block]


def run_command(command):
    if "configs/" in command:
        # These take several GPUs, or an hour. Their options are checked.
        with pytest.raises(SystemExit, match="0"):
            main([*shlex.split(command.replace("configs/", f"{ROOT}/configs/"), comments=True)[1:], "--print_config"])
    else:
        arguments = shlex.split(command, comments=True)[1:]
        main([*arguments, *SHORTER.get(arguments[0], "").split()])


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_a_pages_examples_run(page, capsys):
    sites().to_csv("sites.csv", index=False)
    new = sites((400,), seed=1).assign(site="new")
    parts = {"labelled": new[:20], "unlabelled": new[20:200].drop(columns="outcome"), "held-out": new[200:]}
    for name, rows in (parts | {"new": new[["skill", "proxy", "colour"]]}).items():
        rows.to_csv(f"{name}.csv", index=False)
    names = {"__name__": __name__}
    for example in examples(page):
        if example.startswith("fairmeta "):
            capsys.readouterr()
            run_command(example)
            assert capsys.readouterr().out
        else:
            exec(compile(example, page.name, "exec"), names)
    made = [getattr(value, "__module__", "") for name, value in names.items() if not name.startswith("__")]
    assert not made or any(module.startswith("lightning_fairmeta") for module in made)


def test_the_api_page_names_all_that_is_public():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in lightning_fairmeta.__all__ if not re.search(f"`{name}[`(]", page)] == []


def test_the_papers_tables_are_those_of_the_results_file():
    assert paper.PAGE.read_text(encoding="utf-8").partition(paper.MARK)[2] == paper.tables()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
