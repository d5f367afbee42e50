from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_notebook_runs_and_its_own_assertions_hold(path):
    notebook = NotebookClient(nbformat.read(path, as_version=4), timeout=300).execute()
    assert any("assert" in cell.source and cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
