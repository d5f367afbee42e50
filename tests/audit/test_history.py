"""The verdict of all tasks together, where a record cannot show what a log would."""

import pandas as pd

from tests.audit.helpers import UNDECIDED, quiet
from tests.over_time.streams import adapted, people


@quiet
def test_all_tasks_together_are_not_met_where_the_record_joins_rare_groups():
    sites = adapted()
    rare = pd.DataFrame({"site": "north", "sex": ["x", "y"] * 9, "hired": ["yes", "no"] * 9})
    for period in range(8):
        rows = people({"north": 0.4, "south": 0.4}, 100, period)
        decided = rows[["site", "sex"]].assign(hired=adapted().predict(rows))
        sites = sites.update(pd.concat([decided, rare]), period, "hired")
    # Every x is hired and no y, so the true gap is 1.
    history = sites.history(max_gap=0.9, min_ratio=None)
    assert history.tasks["verdict"].tolist() == [UNDECIDED, "met"]
    assert history.overall["verdict"].tolist() == [UNDECIDED]
