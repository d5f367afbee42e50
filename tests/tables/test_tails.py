"""Wild cells and heavy tails."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from lightning_fairmeta import PDFM, DecisionPDFM, EpisodicDataModule
from lightning_fairmeta.data.inspection import inspect_table
from lightning_fairmeta.features.encoding import Encoder
from tests.helpers import datamodule, trainer
from tests.tables.test_encoding import fitted

RNG = np.random.default_rng(0)
COLUMNS = {
    "normal": RNG.normal(50, 10, 2000),
    "log-normal": RNG.lognormal(10, 0.8, 2000),
    "flag": RNG.integers(2, size=2000) * 1.0,
    "mostly zero": RNG.exponential(900, 2000) * (RNG.random(2000) < 0.05),
    "two clusters": RNG.normal(0, 0.01, 2000) + 5 * (RNG.random(2000) < 0.3),
    "counts": RNG.poisson(1.5, 2000) * 1.0,
}
HEAVY = {"log-normal, wide": RNG.lognormal(10, 2.5, 2000), "Pareto": RNG.pareto(0.9, 2000)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", COLUMNS)
def test_an_ordinary_column_is_only_standardised(name):
    table = pd.DataFrame({"n": (values := COLUMNS[name])})
    np.testing.assert_allclose(fitted(table).transform(table)[:, 0], (values - values.mean()) / values.std(), atol=1e-5)


@pytest.mark.parametrize("name", COLUMNS | HEAVY)
@pytest.mark.parametrize("wild", [[1e12], [-1e12], [1e12, 1e12, 1e30]], ids=str)
def test_wild_cells_are_capped_and_the_others_keep_their_encoding(name, wild):
    clean = pd.DataFrame({"n": (COLUMNS | HEAVY)[name]})
    table = pd.concat([clean, pd.DataFrame({"n": wild})], ignore_index=True)
    for encoder in (fitted(table), fitted(clean)):
        encoded = encoder.transform(table)[:, 0]
        np.testing.assert_allclose(encoded[:2000], fitted(clean).transform(clean)[:, 0], atol=0.02)
        assert np.abs(encoded[2000]) / np.abs(encoded[:2000]).max() >= 1 and np.abs(encoded).max() < 50
        assert np.sign(encoded[2000]) == np.sign(wild[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HEAVY)
def test_a_heavy_tail_does_not_squeeze_the_other_rows_together(name):
    table = pd.DataFrame({"n": (values := HEAVY[name])})
    encoded, targets = fitted(table).transform(table), values > np.median(values)
    assert (np.diff(encoded[values.argsort(), 0]) >= 0).all()

    def accuracy(features):
        return LogisticRegression(C=0.1).fit(features, targets).score(features, targets)

    assert accuracy(encoded) > 0.85 > 0.7 > accuracy(((values - values.mean()) / values.std())[:, None])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spread", [0.02, 0.5])
def test_a_second_scale_of_many_different_values_is_compressed_and_both_scales_keep_their_order(spread):
    rng = np.random.default_rng(0)
    values = np.r_[np.linspace(0, 20, 1840), np.sort(5000 * rng.lognormal(0, spread, 160))]
    encoded = fitted(table := pd.DataFrame({"n": values})).transform(table)[:, 0]
    assert (np.diff(encoded) > 0).all() and encoded[:1840].std() > 0.3


def test_an_encoder_of_the_first_format_computes_what_it_did():
    stored = [{"name": "n", "kind": "number", "mean": 5.0, "scale": 0.5, "flags_missing": False}]
    encoded = Encoder.from_plain(stored).transform(pd.DataFrame({"n": [3.0, 7.0] * 250 + [2e6 + 5]}))
    assert encoded[-3:, 0].tolist() == [-1, 1, 1e6]


def test_the_built_in_adult_table_has_no_column_to_tame():
    data = EpisodicDataModule("adult-occupation")
    for column in data.task_set.schema.encoder.columns:
        if column.kind == "number":
            values = data.task_table.frame[column.name].to_numpy(float)
            assert (column.tails.tame(values) == values).all()


def incomes(seed, tasks, rows):
    rng, size = np.random.default_rng(seed), tasks * rows
    level = rng.normal(size=size)
    columns = {"site": np.repeat(np.arange(tasks), rows) + 100 * seed, "sex": rng.choice(["f", "m"], size)}
    outcome = np.where(level + rng.normal(size=size) > 0, "yes", "no")
    table = pd.DataFrame(columns | {"income": np.exp(10 + level), "age": rng.normal(size=size), "outcome": outcome})
    return table.set_axis([f"p{number}" for number in range(size)])


@pytest.mark.parametrize("method", [DecisionPDFM, PDFM])
def test_one_wild_cell_costs_no_accuracy_in_training_or_in_adapt_and_is_named(method):
    table, new = incomes(0, 20, 600), incomes(1, 1, 5000)

    def spoiled(rows):
        return rows.assign(income=rows["income"].mask(rows.index == "p7", 999999999))

    def data(rows):
        return datamodule(rows, val_tasks=["18"], test_tasks=["19"], shots=10, steps_per_epoch=100)

    def fit(rows):
        torch.manual_seed(0)
        trainer(max_steps=100, limit_val_batches=0).fit(model := method(meta_lr=0.005), data(rows))
        return model

    def accuracy(model, rows):
        return (
            model.adapt(rows[:20], rows[20:500] if model.architecture.corrected else None).evaluate(new[500:]).accuracy
        )

    named = r"'income' is far out.* 999999999\.0 at index 'p7'"
    assert any(re.search(named, remark) for remark in inspect_table(data(spoiled(table)))["warnings"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*income")
        expected = accuracy(clean := fit(table), new)
    assert expected > 0.72
    with pytest.warns(UserWarning, match=named):
        assert accuracy(fit(spoiled(table)), new) == pytest.approx(expected, abs=0.01)
    for label in ("yes", "no"):
        rows = new.assign(outcome=new["outcome"].mask(new.index == "p7", label))
        with pytest.warns(UserWarning, match=named):
            assert accuracy(clean, spoiled(rows)) == pytest.approx(expected, abs=0.01)
