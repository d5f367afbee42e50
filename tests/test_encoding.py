import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from lightning_fairmeta.data.encoding import Encoder
from lightning_fairmeta.data.kinds import detect_kind
from lightning_fairmeta.data.labels import Labels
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
    with pytest.warns(UserWarning, match="'colour' holds 'pink' in 180 rows"):
        batch = next(iter(datamodule(changed, **options).train_dataloader()))
    torch.testing.assert_close(batch, next(iter(datamodule(**options).train_dataloader())))


def test_missing_values_get_a_flag_or_a_category():
    table = pd.DataFrame({"n": [1.0, 3, None] * 3, "c": ["a", None, "a"] * 3})
    assert fitted(table).transform(table)[:3].tolist() == [[-1, 0, 0, 1], [1, 0, 1, 0], [0, 1, 0, 1]]


def test_a_value_missing_for_the_first_time_is_filled_with_a_warning():
    with pytest.warns(UserWarning, match="'n' is empty in 1 rows"):
        assert fitted(pd.DataFrame({"n": [1, 3]})).transform(pd.DataFrame({"N ": [None]})).tolist() == [[0]]


def test_a_constant_column_stays_silent_when_it_changes():
    assert fitted(pd.DataFrame({"n": [0.1] * 3})).transform(pd.DataFrame({"n": [99.0]})).tolist() == [[0]]


@pytest.mark.parametrize(
    ("values", "positive", "expected", "shown"),
    [
        (["No", " yes", "YES"], "Yes", [0, 1, 1], ["No", "yes"]),
        (["no", "yes"], True, [0, 1], ["no", "yes"]),
        ([0, 1], "1", [0, 1], [0, 1]),
        (["1.0", "0.0", ""], None, [1, 0, -1], ["0.0", "1.0"]),
        ([True, False], "yes", [1, 0], [False, True]),
        ([1, 2], 1, [1, 0], [2, 1]),
        (["low", "mid", "high"], ["mid", "high"], [0, 1, 1], [0, 1]),
    ],
)
def test_positive_is_matched_after_normalising(values, positive, expected, shown):
    column = pd.Series(values, name="y")
    labels = Labels.fit(column, positive)
    assert (labels.transform(column).tolist(), labels.values) == (expected, shown)


@pytest.mark.parametrize("column", ["site", "outcome", "sex"])
def test_rows_without_task_label_or_group_are_counted_and_named(column):
    table = sites()
    table.loc[[5, 17], column] = None
    with pytest.warns(UserWarning, match=f"2 rows have no value in '{column}'.*index 5, 17"):
        assert datamodule(table).describe()["rows"].sum() == 718


@pytest.mark.parametrize("name", ["sites.csv", "sites.csv.gz", "sites.tsv", "sites.parquet", "sites.xlsx"])
def test_a_file_gives_the_batches_of_its_dataframe(name):
    table = sites()
    if name.endswith("parquet"):
        table.to_parquet(name)
    elif name.endswith("xlsx"):
        table.to_excel(name, index=False)
    else:
        table.to_csv(name, index=False, sep="\t" if name.endswith("tsv") else ",")
    torch.testing.assert_close(list(datamodule(name).train_dataloader()), list(datamodule().train_dataloader()))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*map(str, range(719)), "12a"], "'x' holds numbers, but also '12a'"),
        (["\u22121.5", "2.5"] * 360, "'x' holds numbers, but also"),
        (["1.5-", "2.5"] * 360, "'x' holds numbers, but also '1.5-'"),
        ([np.inf, 1] * 360, "'x' holds inf, for one at index 0"),
        (["01/02/2024", "03/04/2024"] * 360, "'x' holds dates"),
    ],
)
def test_a_column_that_would_be_misread_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        datamodule(sites().assign(x=values)).train_dataloader()
