import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from lightning_fairmeta.data import table as task_table
from lightning_fairmeta.features.encoding import Encoder
from lightning_fairmeta.labels import BinaryLabel
from lightning_fairmeta.tables.kinds import detect_kind
from tests.helpers import datamodule, sites


def fitted(table):
    encoder = Encoder.fit(table, {name: detect_kind(table[name]) for name in table}, np.arange(len(table)))
    return Encoder.from_plain(json.loads(json.dumps(encoder.to_plain())))


def test_encoding_agrees_with_scikit_learn():
    table = sites()[["skill", "proxy", "colour"]]
    numbers = StandardScaler().fit_transform(table[["skill", "proxy"]])
    indicators = OneHotEncoder(sparse_output=False).fit_transform(table[["colour"]])
    np.testing.assert_allclose(fitted(table).transform(table), np.c_[numbers, indicators], atol=1e-6)


def test_held_out_tasks_do_not_shape_the_encoder():
    options = {"val_tasks": ["site-0"], "test_tasks": ["site-1"]}
    changed = sites()
    changed.loc[changed.site <= "site-1", ["skill", "colour"]] = [1000.0, "pink"]
    batch = next(iter(datamodule(changed, **options).train_dataloader()))
    torch.testing.assert_close(batch, next(iter(datamodule(**options).train_dataloader())))


def test_missing_values_get_a_flag_or_a_category():
    table = pd.DataFrame({"n": [1.0, 3, None] * 10, "c": ["a", None, "a"] * 10})
    assert fitted(table).transform(table)[:3].tolist() == [[-1, 0, 0, 1], [1, 0, 1, 0], [0, 1, 0, 1]]


def test_a_value_missing_for_the_first_time_gets_the_mean():
    assert fitted(pd.DataFrame({"n": [1, 3]})).transform(pd.DataFrame({"N ": [None]})).tolist() == [[0]]


def test_a_constant_column_stays_silent_when_it_changes():
    assert fitted(pd.DataFrame({"n": [0.1] * 3})).transform(pd.DataFrame({"n": [99.0]})).tolist() == [[0]]


@pytest.mark.parametrize(
    ("values", "positive", "expected", "shown"),
    [
        (["No", " yes", "YES"], "Yes", [0, 1, 1], ["No", "yes"]),
        (["no", "yes"], True, [0, 1], ["no", "yes"]),
        ([0, 1], "1", [0, 1], [0, 1]),
        (["1.0", "0.0", ""], None, [1, 0, np.nan], ["0.0", "1.0"]),
        ([True, False], "yes", [1, 0], [False, True]),
        ([1, 2], 1, [1, 0], [2, 1]),
        (["low", "mid", "high"], ["mid", "high"], [0, 1, 1], [0, 1]),
    ],
)
def test_positive_is_matched_after_normalising(values, positive, expected, shown):
    column = pd.Series(values, name="y")
    labels = BinaryLabel.fit(column, positive)
    np.testing.assert_array_equal(labels.transform(column), expected)
    assert labels.values == shown


@pytest.mark.parametrize("column", ["site", "outcome", "sex"])
def test_rows_without_task_label_or_group_are_counted_and_named(column):
    table = sites()
    table.loc[[5, 17], column] = None
    with pytest.warns(UserWarning, match=f"2 rows have no value in '{column}'.*index 5, 17"):
        assert datamodule(table).describe()["rows"].sum() == 718


def test_a_table_too_large_to_spread_out_gives_the_same_batches(monkeypatch):
    table = sites((7, 90, 90, 90, 30)).assign(skill=lambda own: own.skill.mask(own.index % 9 == 0))
    spread = list(datamodule(table).train_dataloader())
    monkeypatch.setattr(task_table, "_MOST_SPREAD_VALUES", 0)
    loader = datamodule(table).train_dataloader()
    assert loader.store.features.categories.shape == (307, 1)
    torch.testing.assert_close(list(loader), spread)


def test_a_dash_is_missing_except_beside_a_plus():
    assert fitted(pd.DataFrame({"c": ["-", "a", ""] * 10})).columns[0].keys == ["", "a"]
    signs = fitted(pd.DataFrame({"c": ["-", "+", ""] * 10}))
    assert signs.transform(pd.DataFrame({"c": ["-"]})).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("spelling", ["Unknown", "NA"])
def test_a_group_that_means_missing_is_named(spelling):
    with pytest.warns(UserWarning, match=f"'{spelling}' counts as missing"):
        assert datamodule(sites(groups=["f", "m", spelling])).num_groups == 2
