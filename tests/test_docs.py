"""The manual's Python examples run, each page from top to bottom, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.helpers import sites

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_a_pages_examples_run(page):
    sites().to_csv("sites.csv", index=False)
    new = sites((400,), seed=1)
    parts = {"labelled": new[:20], "unlabelled": new[20:200].drop(columns="outcome"), "held-out": new[200:]}
    for name, rows in (parts | {"new": new[["skill", "proxy", "colour"]]}).items():
        rows.to_csv(f"{name}.csv", index=False)
    names = {"__name__": __name__}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)
    assert any(getattr(value, "__module__", "").startswith("lightning_fairmeta") for value in names.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
