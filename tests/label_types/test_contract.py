"""Every method lives the same life with classes and with numbers as with yes and no."""

import numpy as np
import pandas as pd
import pytest
from pytorch_lightning import seed_everything

from lightning_fairmeta import load
from lightning_fairmeta.methods.catalogue import METHODS, load_method
from tests.helpers import assert_same_state, trainer, two_processes
from tests.label_types.helpers import datamodule, each_type, quiet, sites

SIZES = (90, 40, 9, 120, 60, 70, 33, 50)
CASES = {name: (name, {}) for name in METHODS if name != "FMAML"} | {"general": ("PDFM", {"backend": "general"})}
pytestmark = [
    each_type,
    quiet,
    pytest.mark.parametrize(
        "case", [pytest.param(case, marks=[] if case.endswith("PDFM") else [pytest.mark.slow]) for case in CASES]
    ),
]


def fitted(case, target_type, run, ckpt_path=None, tasks_per_batch=4):
    seed_everything(0)
    name, options = CASES[case]
    data = datamodule(target_type, sites(target_type, SIZES), tasks_per_batch=tasks_per_batch, steps_per_epoch=40)
    run.fit(model := METHODS[name](**options), data, ckpt_path=ckpt_path)
    return model


def test_it_learns(case, target_type):
    run, table = trainer(max_steps=160), sites(target_type, SIZES)
    (results,) = run.test(fitted(case, target_type, run), datamodule(target_type, table), verbose=False)
    if target_type == "continuous":
        assert 3000 < results["test/rmse"] < 0.6 * table["outcome"].std()
    else:
        assert results["test/accuracy"] > 0.55
    assert all(np.isfinite(results[f"test/{key}"]) for key in ("loss", "dbc", "parity_gap", "true_gap", "cons"))


def test_a_checkpoint_adapts_saves_and_predicts_as_the_module_evaluates(case, target_type):
    model, table = fitted(case, target_type, run := trainer(max_steps=7)), sites(target_type, SIZES)
    run.save_checkpoint("model.ckpt")
    data, restored = datamodule(target_type, table, unlabelled=0.5), load_method("model.ckpt")
    expected = pd.concat(trainer().predict(model, data)).set_index("index")
    for draw in (draw for draws in data.predict_dataloader().batches for draw in draws):
        restored.adapt(table.iloc[draw.support], table.iloc[draw.unlabelled].drop(columns="outcome")).save(
            "site", overwrite=True
        )
        site, rows = load("site"), table.iloc[draw.scored]
        if target_type == "continuous":
            np.testing.assert_allclose(site.predict(rows), expected["prediction"][rows.index], atol=0.5)
        else:
            np.testing.assert_allclose(
                site.predict_proba(rows), expected.filter(like="score_").loc[rows.index], atol=1e-4
            )


def test_a_resumed_run_ends_like_an_unbroken_one(case, target_type):
    unbroken = fitted(case, target_type, trainer(max_steps=65))
    fitted(case, target_type, run := trainer(max_steps=57))
    run.save_checkpoint("stopped.ckpt")
    assert_same_state(fitted(case, target_type, trainer(max_steps=65), "stopped.ckpt"), unbroken)


def test_two_processes_give_the_model_of_one(case, target_type):
    two = fitted(case, target_type, two_processes(max_steps=6), tasks_per_batch=2)
    assert_same_state(two, fitted(case, target_type, trainer(max_steps=6)), 1e-4)
