"""Refusals do not hit ordinary work: real tables go from a fit to an audit at their unseen tasks."""

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import DecisionPDFM, EpisodicDataModule
from tests.helpers import trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")]
# The arguments that each table calls for: those of its data, and those of its model.
TABLES = {
    "acs-income": ({}, {}),
    "nypd-stops": ({}, {"adverse": True}),
    "stroke-hospitals": ({}, {"adverse": True}),
    "gusto": ({}, {"adverse": True, "miss_cost": "balanced"}),
    "stroke-countries": ({"target_type": "multiclass"}, {}),
    "crash-injuries": ({"target_type": "multiclass"}, {}),
    "salaries": ({"target_type": "continuous"}, {}),
    "adult": ({}, {}),
    "adult-occupation": ({}, {}),
    "communities": ({}, {}),
    "bank": ({}, {}),
}
SIZES = (1, 2, 3, 5, 10, 30, 100, 1000)


@pytest.mark.parametrize("name", TABLES)
def test_a_real_table_is_fitted_adapted_predicted_and_audited(name, data_folder):
    of_data, of_model = TABLES[name]
    path = data_folder / "tables" / f"{name}.csv.xz"
    roles = {"task": "task", "target": "label", "sensitive": "group"} if path.exists() else {}
    data = EpisodicDataModule(path if roles else name, **roles, **of_data)
    model = DecisionPDFM(**of_model)
    trainer(max_steps=100, limit_val_batches=0).fit(model, data)

    unseen = [data.rows_of(task) for task in data.describe().query("split == 'test'")["task"]]
    first = pd.concat([rows[: min(200, len(rows) // 2)] for rows in unseen])
    later = [rows[min(200, len(rows) // 2) :] for rows in unseen]
    sites = model.adapt_all(first, verbose=False)
    decisions = sites.predict(pd.concat(later))
    assert decisions.notna().all() and decisions.nunique() > 1
    tasks = sites.audit(pd.concat(later)).tasks
    assert len(tasks) == len(unseen)
    assert not {"broken_rows", "in_sample", "training_rows"} & set(tasks["caution_codes"].explode())

    rng = np.random.default_rng(0)
    for size in SIZES * 12:
        rows = later[rng.integers(len(later))]
        assert sites.predict(rows.sample(min(size, len(rows)), random_state=rng)).notna().all()
