"""Every way to ask for a gap gives that of plain arithmetic, and every way to ask for a verdict gives the same."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_fairmeta import (
    PDFM,
    DecisionPDFM,
    Discrimination,
    EqualizedOddsGap,
    EqualOpportunityGap,
    audit,
)
from tests.audit.helpers import quiet
from tests.helpers import datamodule, sites, trainer

pytestmark = quiet
WAYS = {
    "demographic_parity": ("parity_gap", Discrimination),
    "equal_opportunity": ("opportunity_gap", EqualOpportunityGap),
    "equalized_odds": ("odds_gap", EqualizedOddsGap),
}
CRITERIA = {"binary": list(WAYS), "multiclass": ["demographic_parity"], "continuous": ["demographic_parity"]}


def random_table(rng, target_type):
    groups = ("f", "m", "x", "y")[: rng.integers(2, 5)]
    table = sites([200] * 4 + list(rng.integers(300, 2500, 3)), seed=rng.integers(2**31), groups=groups)
    merit = table["skill"] + rng.uniform(0, 0.6) * table["proxy"] + rng.normal(0, 0.5, len(table))
    if target_type == "continuous":
        return table.assign(outcome=50 + 5 * merit)
    return table.assign(outcome=pd.qcut(merit, 2 if target_type == "binary" else rng.integers(3, 6), labels=False))


def gap_by_hand(rows, target_type, criterion):
    """For a number it is in the label's unit."""
    outcomes = pd.get_dummies(rows["decision"]) if target_type == "multiclass" else rows[["decision"]]
    labels = {"demographic_parity": [rows["outcome"]], "equal_opportunity": [[1]], "equalized_odds": [[0], [1]]}
    rates = [outcomes[rows["outcome"].isin(among)].groupby(rows["sex"]).mean() for among in labels[criterion]]
    return max((of_groups.max() - of_groups.min()).max() for of_groups in rates)


def gap_of_metric(rows, target_type, criterion, num_classes):
    options = {"preds_are": "numbers" if target_type == "continuous" else "decisions"}
    if target_type == "multiclass":
        options["num_classes"] = num_classes
    metric = WAYS[criterion][1](group_values=sorted(rows["sex"].unique()), **options)
    for part in (rows[:100], rows[100:]):
        metric.update(torch.tensor(part["decision"].to_numpy()), torch.tensor(part["outcome"].to_numpy()), part["sex"])
    return metric.compute().item()


@pytest.mark.parametrize(
    ("seed", "method"), [(0, PDFM), (1, DecisionPDFM), pytest.param(2, PDFM, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("target_type", CRITERIA)
def test_evaluate_audit_metrics_and_logs_agree(target_type, seed, method):
    rng = np.random.default_rng(seed)
    table = random_table(rng, target_type)
    held_out = ["site-4", "site-5", "site-6"]
    options = {"target_type": target_type, "positive": 1 if target_type == "binary" else None}
    data = datamodule(table, test_tasks=held_out, draws=1, unlabelled=0, max_scored_rows=5000, **options)
    model = method(meta_lr=0.02)
    trainer(max_steps=12, limit_val_batches=0).fit(model, data)
    (logged,) = trainer().test(model, data, verbose=False)
    predicted = pd.concat(trainer().predict(model, data)).set_index("index")
    training_unit = table["outcome"][table["site"].isin(data.describe().query("split == 'train'")["task"])].std(ddof=0)
    unit = training_unit if target_type == "continuous" else 1

    verdicts = set()
    for criterion in CRITERIA[target_type]:
        gaps = []
        for name in held_out:
            own = table[table["site"] == name]
            scored = own.index.isin(predicted.index)
            site = model.adapt(own[~scored])
            rows = own[scored].assign(decision=site.predict(own[scored]))
            # Validation has scored the very model that users get.
            np.testing.assert_allclose(rows["decision"], predicted["prediction"][rows.index].astype(float), atol=1e-3)
            gap = gap_by_hand(rows, target_type, criterion)
            gaps.append(gap / unit)
            assert gap_of_metric(rows, target_type, criterion, table["outcome"].nunique()) == pytest.approx(gap, 1e-4)

            for max_gap in np.minimum([gap / unit / 3, gap / unit + 0.01, gap / unit + 0.3], 0.99):
                bounds = {"max_gap": max_gap, "min_ratio": None, "criterion": criterion}
                if criterion == "demographic_parity" and target_type == "binary":
                    bounds |= {"min_ratio": rng.uniform(0.1, 0.9), "adverse": bool(rng.integers(2))}
                evidence = site.evaluate(rows, **bounds)
                of_model = site.audit(rows, **bounds).tasks.iloc[0]
                assert evidence.gap == of_model["gap"] == pytest.approx(gap / unit, 1e-3)
                assert evidence.verdict == of_model["verdict"]
                verdicts.add(evidence.verdict)

                # A table of numbers has no training labels, so its unit is the spread of its decisions.
                own_unit = rows["decision"].std(ddof=0) if target_type == "continuous" else 1
                columns = rows[["decision", "sex", "outcome"]]
                of_table = audit(columns, "decision", sensitive="sex", target="outcome", **options, **bounds).tasks
                assert of_table["gap"][0] == pytest.approx(gap / own_unit, 2e-3)
                assert target_type == "continuous" or of_table["verdict"][0] == evidence.verdict
        assert logged[f"test/{WAYS[criterion][0]}"] == pytest.approx(np.mean(gaps), 1e-3)
    assert len(verdicts) > 1
