import pickle

import numpy as np
import pytest
import torch
from fairlearn import metrics as fairlearn
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.neighbors import NearestNeighbors
from torch import tensor
from torch.nn.functional import one_hot
from torchmetrics import MetricCollection

from lightning_fairmeta import (
    Consistency,
    DecisionBoundaryCovariance,
    Discrimination,
    EqualizedOddsGap,
    EqualOpportunityGap,
    Rows,
)
from lightning_fairmeta.core.gaps import squared_gaps
from lightning_fairmeta.core.sums import GroupMeans
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.methods.figures import by_task, neighbours_of, record_episodes, summarise
from tests.helpers import free_port

GROUP_METRICS = [DecisionBoundaryCovariance, Discrimination, EqualOpportunityGap, EqualizedOddsGap]


def collection(groups=2, k=5, **options):
    return MetricCollection([*(cls(groups, **options) for cls in GROUP_METRICS), Consistency(k, **options)])


def sample(seed, groups, rows=150):
    torch.manual_seed(seed)
    codes = torch.randint(groups, (rows,))
    return {
        "preds": torch.randn(rows) + 0.3 * codes,
        "target": torch.randint(2, (rows,)),
        "groups": codes,
        "features": torch.randn(rows, 3),
    }


def take(rows, places):
    return {name: values[places] for name, values in rows.items()}


@pytest.mark.parametrize("seed", range(6))
def test_metrics_agree_with_fairlearn_and_scikit_learn_in_any_batches(seed):
    groups, k = 2 + seed % 3, 1 + seed % 5
    rows, metrics = sample(seed, groups), collection(groups, k)
    for places in torch.randperm(150).tensor_split(torch.randint(150, (seed,)).sort().values):
        metrics.update(**take(rows, places))
        metrics = pickle.loads(pickle.dumps(metrics))

    logits, y, s, x = (values.numpy() for values in rows.values())
    decided = (logits > 0).astype(int)
    nearest = NearestNeighbors(n_neighbors=k).fit(x).kneighbors(return_distance=False)
    expected = {
        "DecisionBoundaryCovariance": max(abs(np.cov(s == group, logits, bias=True)[0, 1]) for group in range(groups)),
        "Discrimination": fairlearn.demographic_parity_difference(y, decided, sensitive_features=s),
        "EqualOpportunityGap": fairlearn.equal_opportunity_difference(y, decided, sensitive_features=s),
        "EqualizedOddsGap": fairlearn.equalized_odds_difference(y, decided, sensitive_features=s),
        "Consistency": 1 - np.abs(decided - decided[nearest].mean(1)).mean(),
    }
    assert {name: value.item() for name, value in metrics.compute().items()} == pytest.approx(expected, abs=1e-6)

    episode = Rows(
        *(rows[name][None] for name in ("features", "target", "groups")), torch.ones(1, 150, dtype=torch.bool)
    )
    schema, everyone = Schema.of_codes(None, groups), torch.ones(1, groups, dtype=torch.bool)
    logged = record_episodes(rows["preds"][None], episode, schema, neighbours_of(episode), ["task"], everyone)
    assert logged["accuracy"].item() == pytest.approx(accuracy_score(y, decided))
    assert logged["balanced_accuracy"].item() == pytest.approx(balanced_accuracy_score(y, decided))
    for key, cls in zip(("dbc", "parity_gap", "opportunity_gap", "odds_gap"), GROUP_METRICS, strict=True):
        assert logged[key].item() == pytest.approx(expected[cls.__name__], abs=1e-6)


@pytest.mark.parametrize("size", [1, 3, 4, 8])
def test_disc_does_not_depend_on_batches_even_of_one_group(size):
    metric = Discrimination(preds_are="decisions")
    for preds, groups in zip(
        tensor([1, 1, 1, 0, 0, 0, 0, 1]).split(size), tensor([0] * 4 + [1] * 4).split(size), strict=True
    ):
        metric(preds=preds, groups=groups)
    assert metric.compute() == 0.5


def test_dbc_of_two_one_group_batches_is_that_of_all_rows():
    metric = DecisionBoundaryCovariance()
    metric.update(preds=tensor([-1.0, -1]), groups=tensor([0, 0]))
    metric.update(preds=tensor([[1.0], [1]]), groups=tensor([1, 1]))
    assert metric.compute() == 0.5


@pytest.mark.parametrize(
    ("preds", "preds_are"),
    [
        (lambda logits: logits.sigmoid(), "probabilities"),
        (lambda logits: torch.stack([-logits, logits], 1).sigmoid(), "probabilities"),
        (lambda logits: (logits > 0).float(), "decisions"),
        (lambda logits: logits, "logits"),
        (lambda logits: torch.stack([0 * logits, logits], 1), "logits"),
    ],
)
def test_values_from_0_to_1_are_probabilities_if_those_of_all_updates_are(preds, preds_are):
    rows = sample(0, 2)
    decided = collection(preds_are="logits")(**rows)
    inside = (rows["preds"] >= 0) & (rows["preds"] <= 1)
    rows["preds"] = preds(rows["preds"])
    expected = collection(preds_are=preds_are)(**rows)
    for batches in ([inside, ~inside], [~inside, inside]):
        metrics = collection()
        for batch in batches:
            metrics(**take(rows, batch))
        torch.testing.assert_close(metrics.compute(), expected)
    del decided["DecisionBoundaryCovariance"], expected["DecisionBoundaryCovariance"]
    torch.testing.assert_close(expected, decided)


def test_preds_are_overrides_the_range_and_a_reset_forgets_it():
    rows = {"preds": tensor([0.9, 0.8, 0.2, 0.1]), "groups": tensor([0, 0, 1, 1])}
    assert Discrimination()(**rows) == 1
    assert Discrimination(preds_are="logits")(**rows) == 0
    metric = Discrimination()
    metric.update(tensor([-2.0, 2]), groups=tensor([0, 1]))
    metric.reset()
    metric.update(**rows)
    assert metric.compute() == 1


def test_opposite_errors_do_not_cancel_in_the_odds_gap():
    rows = {"target": tensor([1, 1, 0, 0] * 2), "groups": tensor([0] * 4 + [1] * 4)}
    assert EqualizedOddsGap(preds_are="decisions")(preds=tensor([1, 1, 0, 0, 1, 0, 1, 0]), **rows) == 0.5


def summary_of(decisions, groups):
    decisions, groups = tensor(decisions), tensor(groups)
    rows = Rows(decisions, decisions.float(), groups, torch.ones_like(groups, dtype=torch.bool))
    records = record_episodes(
        decisions - 0.5,
        rows,
        Schema.of_codes(None, 2),
        neighbours_of(rows),
        range(len(groups)),
        one_hot(groups, 2).any(1),
    )
    return summarise(by_task([records]))


def test_opposite_gaps_of_two_tasks_do_not_cancel():
    assert summary_of([[1, 1, 1, 0], [1, 0, 1, 1]], [[0, 0, 1, 1]] * 2)["parity_gap"] == 0.5


def test_a_task_of_one_group_is_counted_and_does_not_lower_the_mean_gap():
    summary = summary_of([[1, 1, 1, 0], [1, 0, 1, 1]], [[0, 0, 1, 1], [0, 0, 0, 0]])
    assert (summary["parity_gap"], summary["tasks_without_gap"]) == (0.5, 1)


@pytest.mark.parametrize("gap", [0.0, 0.2])
def test_the_true_gap_removes_sampling_noise(gap):
    rng = np.random.default_rng(0)
    rates = rng.binomial(10, [0.4, 0.4 + gap], size=(40_000, 2)) / 10
    assert squared_gaps(GroupMeans.of_rates(np.full(2, 10), rates)).mean() == pytest.approx(gap**2, abs=0.002)
    assert np.isnan(squared_gaps(GroupMeans.of_rates(np.array([4, 100]), np.array([0.5, 0.5]))))


def test_consistency_excludes_the_row_itself():
    metric = Consistency(k=1, preds_are="decisions")
    assert metric(preds=tensor([1, 0, 1, 1]), features=tensor([[0.0], [1], [10], [11]])) == 0.5


def test_equal_rows_share_their_place_among_the_neighbours():
    # Each of the three equal rows has half of each other one as its neighbour: errors .5, .5 and 1.
    # The far row has a third of each: error 2/3.
    preds, features = tensor([1, 1, 0, 0]), tensor([0.0, 0, 0, 5])
    for _ in range(5):
        order = torch.randperm(4)
        value = Consistency(k=1, preds_are="decisions")(preds=preds[order], features=features[order])
        assert value.item() == pytest.approx(1 - (2 + 2 / 3) / 4)


@pytest.mark.parametrize("present", [[0], [1], [0, 2]])
def test_a_missing_group_gives_nan(present):
    rows = sample(0, 3)
    results = collection(max(2, max(present) + 1))(**take(rows, torch.isin(rows["groups"], tensor(present))))
    assert all(results[cls.__name__].isnan() for cls in GROUP_METRICS)


def test_a_group_without_positive_rows_has_no_opportunity_gap():
    assert EqualOpportunityGap()(preds=tensor([1.0, 1]), target=tensor([1, 0]), groups=tensor([0, 1])).isnan()


def test_intersections_show_a_gap_that_each_column_hides():
    sex, age, preds = tensor([0, 0, 1, 1]), tensor([0, 1, 0, 1]), tensor([1, 0, 0, 1])
    gaps = [Discrimination(n, "decisions")(preds=preds, groups=g) for n, g in ((2, sex), (2, age), (4, 2 * sex + age))]
    assert gaps == [0, 0, 1]


def test_a_collection_keeps_apart_metrics_whose_first_batch_agrees():
    metrics = MetricCollection(
        {
            "logits": Discrimination(preds_are="logits"),
            "chances": Discrimination(preds_are="probabilities"),
            "odds": EqualizedOddsGap(preds_are="logits"),
        }
    )
    metrics.update(preds=tensor([0.9, 0.9]), target=tensor([0, 0]), groups=tensor([0, 1]))
    metrics.update(preds=tensor([0.2, 0.0]), target=tensor([1, 1]), groups=tensor([0, 1]))
    assert metrics.compute() == {"logits": 0.5, "chances": 0, "odds": 1}


def split_between_processes():
    """Return some rows, and pairs of shares. In the last, only one process sees that they are no probabilities."""
    rows = sample(0, 2)
    inside = (rows["preds"] >= 0) & (rows["preds"] <= 1)
    return rows, [(first, ~first) for first in (torch.arange(150) < 40, torch.arange(150) < 0, inside)]


def measure_share(rank, port):
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    rows, splits = split_between_processes()
    results = []
    for shares in splits:
        metrics = collection()
        if shares[rank].any():
            metrics.update(**take(rows, shares[rank]))
        results.append({name: metric.compute() for name, metric in metrics.items()})
    torch.save(results, f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_two_processes_give_the_result_of_one_even_if_one_has_no_rows():
    torch.multiprocessing.start_processes(measure_share, (free_port(),), 2, start_method="fork")
    for rank in range(2):
        torch.testing.assert_close(torch.load(f"{rank}.pt"), [collection()(**sample(0, 2))] * 3)


@pytest.mark.parametrize("name", list(collection()))
def test_plot_shows_the_result(name):
    metrics = collection()
    value = metrics(**sample(0, 2))[name].item()
    _, axes = metrics[name].plot()
    assert axes.lines[0].get_ydata()[0] == pytest.approx(value)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"groups": tensor([0, 2])}, {}, "groups holds 2.*num_groups"),
        ({"groups": tensor([0.5, 1])}, {}, "groups holds 0.5"),
        ({"groups": tensor([0])}, {}, "groups has 1 rows, but preds has 2"),
        ({"target": tensor([-1, 1])}, {}, "target holds -1"),
        ({"preds": tensor([torch.nan, 1])}, {}, "preds holds nan"),
        ({"preds": torch.zeros(2, 2, 2)}, {}, r"shape \(2, 2, 2\)"),
        ({"preds": tensor([-2.0, 1])}, {"preds_are": "probabilities"}, "cannot be probabilities"),
        ({"preds": tensor([0.25, 1])}, {"preds_are": "decisions"}, "cannot be decisions"),
        ({"features": tensor([torch.nan, 1])}, {}, "features holds NaN"),
        ({}, {"preds_are": "scores"}, "Choose one of"),
    ],
)
def test_input_that_would_be_misread_is_refused(change, options, message):
    with pytest.raises(ValueError, match=message):
        collection(**options).update(**sample(0, 2, rows=2) | change)


def test_columns_that_never_vary_do_not_change_the_consistency():
    features, preds = torch.randn(60, 3), torch.randn(60)
    wide = torch.cat([torch.ones(60, 1200), features], dim=1)
    assert Consistency()(preds=preds, features=wide) == Consistency()(preds=preds, features=features)
