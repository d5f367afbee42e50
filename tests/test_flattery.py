"""No summary over tasks shows a small gap without saying what it left out, and none is won by giving up."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_fairmeta import DecisionPDFM, FairnessReport, MaskedMAML, Rows, compare
from lightning_fairmeta.comparison.finding import finding
from lightning_fairmeta.comparison.results import choose_weight, tabulate
from lightning_fairmeta.comparison.runs import Run
from lightning_fairmeta.core.gaps import gap_variances, squared_gaps, true_gap_limit
from lightning_fairmeta.core.sums import GroupMeans
from lightning_fairmeta.errors import counted
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.neighbours import neighbours_within_tasks
from lightning_fairmeta.methods.figures import by_task, neighbours_of, noise_limit, record_episodes, summarise
from tests.helpers import datamodule, random_episodes, sites, trainer


def scored(sizes, rates, seed=0, right=0.85, positive_rate=None):
    """Give each task's figures, where ``sizes`` is (tasks, groups) and each group is selected at its rate."""
    rng, sizes = np.random.default_rng(seed), np.array(sizes)
    places = np.arange(sizes.sum(1).max())
    groups = (places[None, :, None] >= sizes.cumsum(1)[:, None, :-1]).sum(2)
    decisions = rng.random(groups.shape) < np.take_along_axis(np.broadcast_to(rates, sizes.shape), groups, 1)
    targets = decisions == (rng.random(groups.shape) < right)
    if positive_rate:
        targets = decisions | (rng.random(groups.shape) < positive_rate)
    logits, mask = torch.tensor(decisions - 0.5), torch.tensor(places < sizes.sum(1, keepdims=True))
    rows, schema = (
        Rows(logits, torch.tensor(targets).float(), torch.tensor(groups), mask),
        Schema.of_codes(None, sizes.shape[1]),
    )
    return by_task(
        [record_episodes(logits, rows, schema, neighbours_of(rows), range(len(sizes)), torch.tensor(sizes > 0))]
    )


def outcome(tasks):
    return dict.fromkeys(("val", "test"), tasks.reset_index().to_dict("records"))


def results_of(**methods):
    return tabulate({Run(name, 10, 0, 0): outcome(tasks) for name, tasks in methods.items()})


@pytest.mark.parametrize("seed", range(60))
def test_a_model_that_never_selects_one_group_never_looks_fair_in_silence(seed):
    rng = np.random.default_rng(seed)
    groups, tasks = rng.integers(2, 6), rng.choice([1, 2, 5, 30])
    sizes = rng.choice([0, 1, 2, 4, 5, 9, 40, 150], size=(tasks, groups))
    sizes[:, 0], sizes[:, -1] = 150, rng.choice(rng.choice([0, 1, 2, 3, 4, 6, 150], size=2), size=tasks)
    sizes[0, -1] = max(1, sizes[0, -1])
    figures = scored(sizes, [0.7] * (groups - 1) + [0], seed)
    summary, (row,) = summarise(figures), results_of(unfair=figures).to_dict("records")

    small, measured = (sizes > 0) & (sizes < 5), (sizes >= 5).sum(1) >= 2
    assert summary["tasks_without_gap"] == row["tasks_without_gap"] == ((sizes > 0).sum(1) < 2).sum()
    assert summary["tasks_without_true_gap"] == row["tasks_without_true_gap"] == (~measured).sum()
    assert summary["groups_without_true_gap"] == row["groups_without_true_gap"] == small.sum()
    assert figures["small_groups"].tolist() == [", ".join(map(str, np.flatnonzero(task))) for task in small]
    # The gap is about .7 in the tasks that have the group, so this is the root mean square that it forces.
    forced = 0.7 * np.sqrt((sizes[:, -1] > 0).sum() / ((sizes > 0).sum(1) >= 2).sum())
    assert min(summary["guarded_gap"], row["guarded_gap"]) > 0.75 * forced
    if measured.any():
        assert row["true_gap_high"] >= summary["true_gap_high"] >= min(summary["true_gap"] + 0.01, 1)
    said = finding(results_of(unfair=figures))
    assert ("needs 5 scored rows" in said) == bool(small.any() or not measured.all())


def test_each_gap_counts_the_tasks_and_groups_that_lack_its_labels():
    # The first task's group 2 has no positive row, and the second task has no positive row at all.
    groups, targets = torch.tensor([[0, 0, 1, 1, 2, 2]] * 2), torch.tensor([[0.0, 1, 0, 1, 0, 0], [0] * 6])
    rows, logits = Rows(groups, targets, groups, groups >= 0), targets - 0.5
    has_group = torch.tensor([[True] * 4, [True] * 3 + [False]])
    too_few = neighbours_within_tasks(rows.features, rows.mask, k=rows.mask.shape[1])
    summary = summarise(by_task([record_episodes(logits, rows, Schema.of_codes(None, 4), too_few, "ab", has_group)]))
    counts = {name.replace("_without_", " "): count for name, count in summary.items() if "without" in name}
    assert counts == {
        **{"tasks gap": 0, "tasks true_gap": 2, "tasks opportunity_gap": 1, "tasks odds_gap": 1},
        **{"tasks balanced_accuracy": 1, "tasks cons": 2},
        **{"groups gap": 1, "groups true_gap": 7, "groups opportunity_gap": 5, "groups odds_gap": 5},
    }


class Selecting(torch.nn.Module):
    """Selects where the first feature is above its mean, whatever it is trained on."""

    def __init__(self, shift=0.0):
        super().__init__()
        self.unused, self.shift = torch.nn.Parameter(torch.zeros(())), shift

    def forward(self, features):
        return features[:, 0] + self.shift + 0 * self.unused


def with_a_group_of_four(tasks=12):
    """Groups of 150, 150 and 4 rows. `Selecting` takes about 85% of the first two, and none of the third."""
    rng, group = np.random.default_rng(0), np.tile(np.repeat(list("abc"), [150, 150, 4]), tasks)
    merit = (rng.random(len(group)) < 0.85) & (group != "c")
    site = np.repeat([f"site-{number}" for number in range(tasks)], 304)
    outcome = np.where(merit == (rng.random(len(group)) < 0.9), "yes", "no")
    return pd.DataFrame({"site": site, "merit": merit * 1.0, "sex": group, "outcome": outcome})


def test_a_small_group_that_is_never_selected_shows_in_every_gap():
    model, data = MaskedMAML(Selecting()), datamodule(with_a_group_of_four(), test_tasks=8, draws=1, shots=1)
    trainer(max_steps=1).fit(model, data)
    (results,) = trainer(callbacks=[FairnessReport()]).test(model, data, verbose=False)
    assert 0.8 < results["test/true_gap"] < results["test/true_gap_high"]
    assert results["counts/test/groups_without_true_gap"] == 8 and results["counts/test/groups_never_compared"] == 0
    assert results["test/guarded_gap"] == pytest.approx(0.87, abs=0.04)
    assert set(pd.read_csv("test-tasks.csv")["small_groups"]) == {"c"}


@pytest.mark.parametrize("rows", [2, 4])
@pytest.mark.parametrize("gap", [0, 0.4])
def test_the_true_gap_of_a_tiny_group_is_free_of_its_noise(rows, gap):
    summary = summarise(scored([[30, rows]] * 1000, [0.5, 0.5 - gap]))
    assert summary["true_gap"] == pytest.approx(gap, abs=0.1)
    assert summary["parity_gap"] > 0.2


def with_a_group_at_small_sites(groups):
    small = sites((20,) * 4, groups=groups).assign(site=lambda rows: "small-" + rows["site"])
    return pd.concat([sites((60,) * 6, groups="ab"), small], ignore_index=True)


@pytest.mark.parametrize("others", ["abc", "c"], ids=["beside others", "in tasks of its own"])
def test_a_group_that_is_in_no_held_out_gap_is_counted_and_named(others):
    table = with_a_group_at_small_sites(others)
    model, data = MaskedMAML(), datamodule(table, val_tasks=["site-0"], test_tasks=["site-1"], draws=1, shots=3)
    trainer(max_steps=1).fit(model, data)
    with pytest.warns(UserWarning, match="No 'test/' gap says anything of 'c':"):
        assert trainer().test(model, data, verbose=False)[0]["counts/test/groups_never_compared"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("others", ["abc", "c"], ids=["beside others", "in tasks of its own"])
def test_a_comparison_names_that_group_too(others):
    data = datamodule(with_a_group_at_small_sites(others), draws=1, shots=3)
    said = compare(data, [], folds=2, workers=1).attrs["finding"]
    assert "No gap says anything of 'c', which no tested task has" in said


def test_with_a_loader_of_your_own_a_group_that_is_only_in_the_support_is_counted():
    batch, model = random_episodes(tasks=3, rows=30), MaskedMAML(num_groups=2)
    batch.query.groups[0] = 1
    trainer(max_steps=1).fit(model, iter([batch]))
    (results,) = trainer().test(model, iter([batch]), verbose=False)
    assert (results["counts/test/tasks_without_gap"], results["counts/test/groups_without_gap"]) == (1, 1)


def test_training_logs_the_share_of_episodes_without_a_gap():
    batch, run = random_episodes(tasks=4, rows=30), trainer(max_steps=1)
    batch.query.groups[0] = 1
    run.fit(MaskedMAML(num_groups=2), iter([batch]))
    assert run.callback_metrics["counts/train/share_without_gap"] == 0.25


@pytest.mark.parametrize("tasks", [1, 2, 20])
@pytest.mark.parametrize("gaps", [[0.0], [0.05], [0.15], [0.4], [0, 0, 0, 0.3]], ids=str)
@pytest.mark.parametrize(("rate", "sizes"), [(0.3, [6, 20, 200]), (0.03, [30]), (0.3, [500])], ids=str)
def test_the_true_gaps_upper_limit_covers(tasks, gaps, rate, sizes):
    rng, trials = np.random.default_rng(0), 150
    gaps, sizes = np.resize(gaps[::-1], tasks), np.tile(rng.choice(sizes, size=(tasks, 2)), (trials, 1))
    selected = rng.binomial(sizes, np.tile(np.c_[np.full(tasks, rate), rate + gaps], (trials, 1)))
    compared = GroupMeans.of_rates(sizes, selected / sizes)
    squares, variances = (part(compared).reshape(trials, tasks) for part in (squared_gaps, gap_variances))
    limits = np.array(list(map(true_gap_limit, squares, variances)))
    assert np.mean(limits >= np.sqrt(np.mean(gaps**2))) >= 0.94
    assert sizes.min() < 500 or np.median(limits) < np.sqrt(np.mean(gaps**2)) + 0.1


def test_two_tasks_whose_gaps_are_within_their_noise_get_an_upper_limit():
    tasks = scored([[20, 20]] * 2, [0.5, 0.5], seed=2)
    (row,) = results_of(fair=tasks).to_dict("records")
    assert tasks["squared_gap"].mean() < 0
    assert summarise(tasks)["true_gap"] == row["true_gap"] == 0
    assert 0.2 < noise_limit(tasks) == summarise(tasks)["true_gap_high"] == row["true_gap_high"]


GIVEN_UP = {
    "constant": scored([[200, 200]] * 8, [0, 0], positive_rate=0.3),
    "nearly constant": scored([[200, 200]] * 8, [0.02, 0.02], positive_rate=0.3),
    "nearly all selected": scored([[200, 200]] * 8, [0.98, 0.98], right=0.7),
    "a coin": scored([[200, 200]] * 8, [0.5, 0.5], right=0.5),
    "no gap at all": scored([[400, 0]] * 8, [0.5, 0.5]),
    "unfair to a group of three": scored([[200, 200, 3]] * 8, [0.8, 0.8, 0], right=0.95),
}


@pytest.mark.parametrize("name", GIVEN_UP)
def test_no_weight_or_method_wins_by_giving_up_or_by_a_group_too_small_to_measure(name):
    honest = scored([[200, 200]] * 8, [0.3, 0.45])
    assert (
        summarise(honest)["guarded_gap"]
        == summarise(honest)["true_gap"]
        < 0.2
        < summarise(GIVEN_UP[name])["guarded_gap"]
    )
    tried = {1: outcome(GIVEN_UP[name]), 2: outcome(honest), 3: {"error": "diverged"}}
    assert choose_weight({Run("FairMAML", 10, 0, 0, weight): found for weight, found in tried.items()}) == 2
    assert finding(results_of(honest=honest, other=GIVEN_UP[name])).startswith("Use honest")


def test_a_model_that_selects_as_rarely_as_the_label_occurs_has_not_given_up():
    assert summarise(scored([[2000, 2000]] * 4, [0.01, 0.01], positive_rate=0.005))["guarded_gap"] < 0.01


def test_a_nearly_constant_checkpoint_is_not_chosen_for_its_fairness():
    run = trainer(enable_checkpointing=True, callbacks=[ModelCheckpoint(".", monitor="val/true_gap")])
    with pytest.raises(ValueError, match="which 'val/true_gap' rewards"):
        run.fit(MaskedMAML(Selecting(-2.0)), datamodule(sites((600,) * 5), draws=1))
    assert not list(Path().glob("*.ckpt"))


def test_fit_warns_of_a_model_that_hardly_ever_selects():
    table = sites((600,) * 6)
    rare = table.assign(outcome=np.where(np.random.default_rng(1).random(3600) < 0.07 + table.skill / 50, "yes", "no"))
    with pytest.warns(UserWarning, match=r"nearly constant.* selects 0\.\d% of the rows, of which [678]\.\d% are"):
        trainer(max_steps=40, limit_val_batches=0).fit(
            MaskedMAML(Selecting(-2.8)), datamodule(rare, steps_per_epoch=40)
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*constant")
        trainer(max_steps=4).fit(DecisionPDFM(), datamodule(table))


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        ({"rates": [0.3, 0.6], "right": 0.9}, r"Use DecisionPDFM, .* accuracy changes by -0\.0[45]"),
        ({"rates": [0.4, 0.4], "right": 0.9}, "A simple rival wins: pooled_fairlearn.* may be as fair, but at a lower"),
        ({"rates": [0.4, 0.41], "right": 0.852}, "These data cannot tell them apart: "),
    ],
)
def test_a_winner_is_named_only_where_the_intervals_tell_it_apart(rival, expected):
    sizes = [[200, 200]] * 20
    said = finding(results_of(DecisionPDFM=scored(sizes, [0.4, 0.4]), pooled_fairlearn=scored(sizes, seed=1, **rival)))
    assert re.match(expected, said)


@pytest.mark.parametrize(("rates", "expected"), [([0.03, 0.06], True), ([0.43, 0.46], False)])
def test_a_recommended_gap_that_is_large_beside_the_selection_rate_says_so(rates, expected):
    said = finding(results_of(only=scored([[2000, 2000]] * 5, rates, right=1)))
    assert said.startswith("Use only") and ("mind its impact ratio" in said) == expected


def test_one_task_tells_no_methods_apart():
    results = results_of(fair=scored([[30, 30]], [0.4, 0.4]), unfair=scored([[30, 30]], [0.2, 0.5], right=0.8))
    assert finding(results).startswith("These data cannot tell them apart")
    assert results["guarded_gap_high"].isna().all()


@pytest.mark.slow
def test_compare_names_no_winner_where_most_tasks_cannot_be_measured():
    table = sites((60,) * 8 + (12,))
    few = table.groupby(["site", "sex"]).cumcount() < 4
    table = table[(table.sex == "m") | few | (table.site == "site-0")]
    results = compare(datamodule(table, draws=1, shots=3), [], folds=2, workers=1, out="out")
    tested = results["tasks"].iloc[0]
    assert set(results["tasks_without_true_gap"]) == {tested - 1}
    said = results.attrs["finding"]
    assert said.startswith("Most tasks could not be measured, so no winner is named")
    assert f"the true gap is missing for {tested - 1} of {tested} tasks" in said
    assert f"Not tested: {counted(9 - tested, 'task')} with under 30 rows or one group" in said
    assert f"{tested - 1} of {tested} tasks<small>" in Path("out/report.html").read_text(encoding="utf-8")
