"""Splits and draws of the DataModule."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import chisquare

from lightning_fairmeta import EpisodicDataModule
from lightning_fairmeta.data.sampling import distinct_ranks
from tests.helpers import datamodule, sites


def numbered(sizes=(30,) * 6, **options):
    """A module whose one feature is the row's number."""
    table = sites(sizes)
    defaults = {"shots": 4, "val_tasks": 1, "test_tasks": 1, "steps_per_epoch": 10, "positive": "yes"}
    numbers = torch.arange(len(table)).unsqueeze(1)
    return table, EpisodicDataModule.from_dataset(numbers, table.site, table.outcome, table.sex, **defaults | options)


def drawn(loader):
    return [
        tuple(rows.features[task, rows.mask[task], 0].tolist() for rows in batch)
        for batch in loader
        for task in range(len(batch.support.mask))
    ]


@pytest.mark.parametrize("balance_classes", [False, True])
def test_an_episode_is_distinct_rows_of_one_task_and_splits_share_no_task(balance_classes):
    table, data = numbered(balance_classes=balance_classes)
    splits = data.describe().set_index("task")["split"]
    for split, loader in {
        "train": data.train_dataloader(),
        "val": data.val_dataloader(),
        "test": data.test_dataloader(),
    }.items():
        for support, query in drawn(loader):
            assert len(support) == 8
            assert len({*support, *query}) == len(support) + len(query)
            (task,) = set(table.site[support + query])
            assert splits[task] == split
            assert split == "train" or len(query) == 22
            assert not balance_classes or (table.outcome[support] == "yes").sum() == 4


def test_targets_and_groups_belong_to_their_rows():
    table, data = numbered((30, 9, 30, 30, 30))
    for rows in next(iter(data.train_dataloader())):
        source = table.iloc[rows.features[rows.mask][:, 0].numpy()]
        assert rows.targets[rows.mask].tolist() == (source.outcome == "yes").tolist()
        assert rows.groups[rows.mask].tolist() == (source.sex == "m").tolist()
        assert [part.dtype for part in rows[1:]] == [torch.float32, torch.int64, torch.bool]


def test_validation_is_fixed_and_training_is_new_each_epoch():
    _, data = numbered()
    assert drawn(data.val_dataloader()) == drawn(data.val_dataloader())
    loader = data.train_dataloader()
    episodes = drawn(loader) + drawn(loader)
    assert len({tuple(support) for support, _ in episodes}) == 160


def test_episodes_depend_on_the_seed_and_not_on_batching_or_the_global_generator():
    first = drawn(numbered(tasks_per_batch=8, steps_per_epoch=150)[1].train_dataloader())
    np.random.seed(1), torch.manual_seed(1)
    assert drawn(numbered(tasks_per_batch=3, steps_per_epoch=400)[1].train_dataloader()) == first
    assert drawn(numbered(steps_per_epoch=150, seed=1)[1].train_dataloader()) != first


def test_every_ordered_draw_is_equally_likely():
    ranks = distinct_ranks(np.random.default_rng(0).random((3, 30_000)), np.full(30_000, 5))
    draws, counts = np.unique(ranks, axis=1, return_counts=True)
    assert all(len(set(draw)) == 3 for draw in draws.T.tolist())
    assert len(counts) == 5 * 4 * 3
    assert chisquare(counts).pvalue > 0.01


def test_a_thin_task_is_used_as_far_as_it_goes():
    _, data = numbered((40, 40, 7), shots=10, val_tasks=0, test_tasks=0)
    assert {(len(support), len(query)) for support, query in drawn(data.train_dataloader())} == {(20, 20), (3, 4)}
    assert data.describe()["note"][2] == "thin: used with 3 support rows and 4 query rows"


def test_a_task_that_is_left_out_is_named_with_the_reason():
    data = datamodule(sites((60, 60, 60, 60, 2)))
    with pytest.warns(UserWarning, match="'site-4' has fewer than min_rows=4"):
        data.setup("fit")
    last = data.describe().iloc[-1]
    assert (last["split"], last["note"]) == ("left out", "left out: 2 rows, fewer than min_rows=4")


def test_describe_counts_by_label_and_group():
    table = sites()
    described = datamodule(table).describe().set_index("task")
    expected = pd.crosstab(table.site, [table.outcome, table.sex])
    assert described["positive, f"].tolist() == expected["yes", "f"].tolist()
    assert described["negative, m"].tolist() == expected["no", "m"].tolist()


@pytest.mark.parametrize(("wish", "count"), [(0.25, 2), (0.01, 1), (0, 0), (3, 3), (2.0, 2), (["site-1", "SITE-5"], 2)])
def test_held_out_tasks_are_a_share_a_count_or_names(wish, count):
    described = datamodule(test_tasks=wish).describe()
    tested = described["task"][described["split"] == "test"].tolist()
    assert len(tested) == count
    assert not isinstance(wish, list) or tested == ["site-1", "site-5"]


def test_the_split_does_not_depend_on_the_order_of_rows():
    shuffled = sites().sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(datamodule(shuffled).describe(), datamodule().describe())


@pytest.mark.parametrize("seed", range(5))
def test_tasks_that_can_show_a_gap_are_held_out_first(seed):
    table = sites((60, 60, 60, 60, 8, 8, 60))
    table.loc[table.site == "site-6", "sex"] = "f"
    assert set(datamodule(table, seed=seed).describe()["split"][4:]) == {"train"}


def test_evaluation_scores_at_most_1500_rows():
    _, data = numbered((2000,) * 3)
    assert {len(query) for _, query in drawn(data.test_dataloader())} == {1500}


def test_several_columns_form_tasks_and_groups():
    data = datamodule(
        sites((300, 300)).assign(age=[1, 2] * 300),
        task=["site", "colour"],
        sensitive=["sex", "age"],
        test_tasks=[("site-1", "red"), "site-0 / blue"],
    )
    described = data.describe()
    assert (len(described), data.num_groups, data.num_features) == (6, 4, 2)
    assert set(described["task"][described["split"] == "test"]) == {"site-1 / red", "site-0 / blue"}
    assert "positive, f / 2" in described


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (sites(), {"target": "outcom"}, "no column 'outcom' for target=. Did you mean 'outcome'"),
        (sites(), {"drop": ["id"]}, "no column 'id' for drop="),
        (sites(), {"sensitive": None}, "Give sensitive="),
        (sites(), {"sensitive": "site"}, "more than one role"),
        (sites(), {"target": "colour", "positive": None}, "'blue', 'green', 'red', so the label is not binary"),
        (sites(), {"positive": "si"}, "holds 'no', 'yes', but never positive='si'"),
        (sites().assign(outcome="yes"), {}, "every row is positive"),
        (sites().assign(outcome=["a", "b"] * 360), {"positive": None}, "favourable outcome with positive="),
        (sites().assign(sex="f"), {}, "only one group: 'f'"),
        (sites().assign(sex=lambda table: table.site < "site-4"), {}, "Every training task holds only one group"),
        (sites((60, 60, 60)), {}, "Too few tasks: 'site' gives 3.*none is left to train on"),
        (sites(), {"test_tasks": 20}, "Too few tasks"),
        (sites(), {"test_tasks": ["moon"]}, "names 'moon', but the tasks are"),
        (sites(), {"test_tasks": ["site-1"], "val_tasks": ["site-1"]}, "a test task too"),
        (sites(), {"val_tasks": 1.5}, "neither a share"),
        (sites(), {"shots": 0}, "shots must be a whole number of at least 1"),
        (sites(), {"drop": ["skill", "proxy", "colour"]}, "No feature is left"),
        (sites().iloc[:0], {}, "no rows"),
        ("nowhere.csv", {}, "no file 'nowhere.csv'"),
    ],
)
def test_a_mistake_is_named_before_training(table, options, message):
    with pytest.raises(ValueError, match=message):
        datamodule(table, **options).setup("fit")


def test_a_data_set_needs_one_value_for_each_item():
    with pytest.raises(ValueError, match="groups has 2 values, but the data set has 3"):
        EpisodicDataModule.from_dataset(torch.zeros(3, 1), tasks=[0] * 3, targets=[0] * 3, groups=[0, 1])


@pytest.mark.slow
def test_steering_changes_the_mix_of_groups_and_nothing_else():
    table, data = numbered((3000, 3000, 9), val_tasks=0, test_tasks=0, steps_per_epoch=60)
    plain, steered = data.train_dataloader(), data.train_dataloader()
    steered.steer(np.array([[1, 1], [1, 4]]))
    natural, rows = ([support + query for support, query in drawn(loader)] for loader in (plain, steered))
    for before, after in zip(natural, rows, strict=True):
        assert len(set(after)) == len(after)
        assert table[["site", "outcome"]].values[before].tolist() == table[["site", "outcome"]].values[after].tolist()

    seen = table.iloc[np.concatenate(natural)]
    np.testing.assert_allclose(plain.cell_shares, pd.crosstab(seen.outcome, seen.sex, normalize=True), atol=0.015)
    seen = table.iloc[np.concatenate(rows)].query("site != 'site-2'")
    weighted = pd.crosstab(table.outcome, table.sex) * np.array([[1, 1], [1, 4]])
    expected = weighted.div(weighted.sum(axis=1), axis=0)
    np.testing.assert_allclose(pd.crosstab(seen.outcome, seen.sex, normalize="index"), expected, atol=0.02)
