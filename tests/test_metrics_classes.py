"""The metrics on several classes, two columns and groups of any values."""

import fairlearn.metrics as fairlearn
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from torchmetrics import MetricCollection

from lightning_fairmeta import (
    Consistency,
    DecisionBoundaryCovariance,
    Discrimination,
    EqualizedOddsGap,
    EqualOpportunityGap,
    ImpactRatio,
)

GAPS = [Discrimination, EqualOpportunityGap, EqualizedOddsGap, ImpactRatio]
NAMES = ["x", "y", "z"]


def rows(classes):
    target, groups = torch.randint(classes, (600,)), torch.randint(3, (600,))
    return torch.randn(600, classes) + torch.eye(classes)[target] * (1 + groups[:, None] / 2), target, groups


def in_batches(metric, *given):
    for part in (slice(7), slice(7, 300), slice(300, None)):
        metric(*(column[part] for column in given))
    return metric.compute()


@pytest.mark.parametrize(("classes", "positive"), [(2, None), (2, 0), (5, None), (5, 3)])
@pytest.mark.parametrize("preds_are", ["logits", "probabilities", "decisions"])
def test_the_gaps_are_fairlearns_for_each_class_against_the_rest(classes, positive, preds_are):
    logits, target, groups = rows(classes)
    preds = {"logits": logits, "probabilities": logits.softmax(1), "decisions": logits.argmax(1)}[preds_are]
    options = {"preds_are": preds_are, "positive": positive, "num_classes": classes if preds.ndim == 1 else None}
    collection = MetricCollection([metric(group_values=NAMES, **options) for metric in GAPS])
    found = in_batches(collection, preds, target, np.array(NAMES)[groups])

    def each(judge, judged):
        return [judge(target == own, logits.argmax(1) == own, sensitive_features=groups) for own in judged]

    judged = [positive] if positive is not None else range(classes)[classes == 2 :]
    assert {name: float(value) for name, value in found.items()} == pytest.approx(
        {
            "Discrimination": max(each(fairlearn.demographic_parity_difference, judged)),
            "EqualOpportunityGap": max(each(fairlearn.equal_opportunity_difference, judged)),
            "EqualizedOddsGap": max(each(fairlearn.equal_opportunity_difference, range(classes))),
            "ImpactRatio": min(each(fairlearn.demographic_parity_ratio, judged)),
        },
        abs=1e-6,
    )


@pytest.mark.parametrize("metric", [*GAPS, DecisionBoundaryCovariance])
def test_two_columns_are_their_difference_and_a_row_without_a_group_is_left_out(metric):
    logits, target, groups = rows(2)
    names = pd.Series(np.array(NAMES)[groups]).where(np.arange(600) < 400)
    found = in_batches(metric(group_values=NAMES), logits, target, names)
    torch.testing.assert_close(found, metric(3)(logits[:400, 1] - logits[:400, 0], target[:400], groups[:400]))


def test_the_covariance_and_the_consistency_of_several_classes_match_arithmetic():
    logits, target, groups = rows(4)
    centred, inside = logits.double() - logits.double().mean(1, keepdim=True), torch.eye(3).double()[groups]
    expected = ((inside - inside.mean(0)).T @ centred / 600).abs().max()
    assert in_batches(DecisionBoundaryCovariance(3), logits, target, groups) == pytest.approx(float(expected), abs=1e-6)
    features, decided = torch.randn(600, 2), logits.argmax(1)
    alike = decided[NearestNeighbors().fit(features).kneighbors(return_distance=False)] == decided[:, None]
    assert in_batches(Consistency(), logits, target, features) == pytest.approx(float(alike.float().mean()), abs=1e-6)


def test_the_impact_ratio_of_an_adverse_decision_is_of_those_who_escape_it_and_never_flatters():
    preds, groups = torch.tensor([1, 1, 1, 0, 1, 0]), [("f", 1)] * 4 + [("m", 2)] * 2
    options = {"preds_are": "decisions", "group_values": groups[3:5]}
    assert ImpactRatio(**options)(preds, groups=groups) == pytest.approx(0.5 / 0.75)
    assert ImpactRatio(adverse=True, **options)(preds, groups=pd.DataFrame(groups)) == pytest.approx(0.25 / 0.5)
    assert ImpactRatio(**options)(0 * preds, groups=groups).isnan()
    assert ImpactRatio(**options)(preds[:4], groups=groups[:4]).isnan()


@pytest.mark.parametrize(
    ("options", "preds", "groups", "message"),
    [
        ({}, torch.zeros(2), ["f", "m"], "'f', 'm', which are no codes.*group_values="),
        ({"group_values": ["f", "m"]}, torch.zeros(2), ["f", "x"], "holds 'x', but group_values= names only"),
        ({"group_values": ["f", "F"]}, torch.zeros(2), ["f", "f"], "two groups or more"),
        ({"num_classes": 3}, torch.zeros(2, 4), [0, 1], "but num_classes=3"),
        ({}, torch.zeros(2, 101), [0, 1], "101 columns.*num_classes="),
        ({"positive": 3}, torch.zeros(2, 3), [0, 1], "none of the 3 classes"),
        ({"preds_are": "decisions"}, torch.tensor([0, 2]), [0, 1], "need num_classes="),
    ],
)
def test_what_has_no_meaning_is_refused(options, preds, groups, message):
    with pytest.raises(ValueError, match=message):
        Discrimination(**options)(preds, groups=groups)


@pytest.mark.parametrize(
    "preds", [torch.arange(6) % 3, torch.arange(6) % 2 + 1, torch.arange(30.0) % 3, torch.linspace(0.5, 99.5, 30)]
)
def test_classes_and_percentages_are_not_taken_for_logits(preds):
    groups = torch.arange(len(preds)) % 2
    with pytest.raises(ValueError, match="num_classes="):
        Discrimination()(preds, groups=groups)
    with pytest.raises(ValueError, match="num_classes="):
        Consistency()(preds, features=groups)
    rates = [(preds[groups == group] > 0).float().mean() for group in (0, 1)]
    assert Discrimination(preds_are="logits")(preds, groups=groups) == pytest.approx(abs(rates[0] - rates[1]))


def test_num_classes_says_that_one_column_holds_classes():
    assert Discrimination(num_classes=3)(torch.tensor([1, 1, 2, 2]), groups=torch.tensor([0, 0, 1, 1])) == 1


@pytest.mark.parametrize("holder", [list, tuple, np.array, pd.Series, pd.Categorical, pd.DataFrame])
def test_groups_are_read_as_an_audit_reads_them(holder):
    preds = torch.tensor([1, 1, 1, 0, 0, 0])
    groups = holder(["F", "f", "M", "m ", "NA", "Unknown"])
    assert Discrimination(group_values=["f", "m"])(preds, groups=groups) == 0.5
    assert Discrimination(group_values=["F", "f", "M", None])(preds, groups=groups) == 0.5
    assert Discrimination(group_values=["f", "m", "NA"])(preds, groups=groups) == 1


def test_each_part_of_a_combination_is_read_so_too():
    groups = [("F", 1), ("f", 1.0), ("m ", 2), ("m", None), ("Unknown", 2)]
    metric = Discrimination(group_values=[("f", 1), ("m", 2)])
    assert metric(torch.tensor([1, 0, 0, 1, 1]), groups=groups) == 0.5
