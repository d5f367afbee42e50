"""Lay the MkDocs site out like the repository, so that a relative link works in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"


def linked_files(page: Path) -> set[Path]:
    """Give the files of the repository that a page links to. MkDocs reports the links that lead to none."""
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    targets = {(page.parent / link).resolve() for link in links}
    return {target for target in targets if target.is_file() and target.is_relative_to(ROOT)}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Keep the theme's files, and add the pages, their style and what they link to, under the repository's paths."""
    pages = {ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *DOCS.glob("*.md")}
    paths = sorted(pages.union(DOCS.glob("*.css"), *map(linked_files, pages)))
    theme = [file for file in files if Path(file.src_dir or ROOT).resolve() != DOCS]
    content = [
        File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, use_directory_urls=False) for path in paths
    ]
    return Files([*theme, *content])
