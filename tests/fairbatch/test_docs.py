import re
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
@pytest.mark.parametrize("page", ["fairbatch.md", "fairbatch-applications.md"])
def test_the_examples_run_in_order_and_steer(page):
    text, names = (Path(__file__).parents[2] / "docs" / page).read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    assert sum(names["fair"].shares.values()) == pytest.approx(1)
