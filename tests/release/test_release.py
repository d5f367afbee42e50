"""Files of format version 1 keep opening, and results change only with the version."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_fairmeta as fairmeta
from tests.helpers import sites
from tests.release import runs
from tests.release.record import FITTED_IN_THE_SHELL, RESULTS, STORED

RELEASE = STORED / "0.1.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")


@pytest.mark.parametrize("name", runs.METHODS)
def test_a_released_saved_model_predicts_as_it_did(name):
    assert runs.scores(fairmeta.load(RELEASE / name)) == pytest.approx(EXPECTED[name]["scores"], abs=1e-6)


@pytest.mark.parametrize("name", runs.METHODS)
def test_a_released_checkpoint_adapts_and_resumes_as_it_did(name):
    path = RELEASE / f"{name}.ckpt"
    model = runs.METHODS[name].func.load_from_checkpoint(path, weights_only=True)
    resumed, _ = runs.fit(name, runs.RESUMED_STEPS, path)
    # The converted correction weighs a task's rows in its own way.
    tolerance = 0.05 if name.startswith("DecisionPDFM") else 1e-4
    assert runs.scores(runs.adapt(model)) == pytest.approx(EXPECTED[name]["scores"], abs=tolerance)
    assert runs.weights(resumed) == pytest.approx(EXPECTED[name]["resumed"], abs=1e-4)


@pytest.mark.parametrize("criterion", runs.CRITERIA)
def test_a_released_correction_is_converted_whole_and_forecasts_only_after_a_refit(criterion):
    name = f"DecisionPDFM-{criterion}"
    stored = torch.load(RELEASE / f"{name}.ckpt", weights_only=True)["state_dict"]
    model = fairmeta.DecisionPDFM.load_from_checkpoint(RELEASE / f"{name}.ckpt")
    again = runs.METHODS[name]()
    again.load_state_dict(model.state_dict())
    rule = again.adapt().export().state_dict()
    for key in ("groups.weight", "groups.bias", "linear.weight", "linear.bias", "blend", "shares", "multipliers"):
        torch.testing.assert_close(rule[key], stored[f"prior.rule.{key}"], msg=key)
    for site in (runs.adapt(model), runs.adapt(again), fairmeta.load(RELEASE / name)):
        with pytest.raises(ValueError, match="release 0.1.0.*Refit"):
            site.forecast()
    resumed, _ = runs.fit(name, runs.STEPS + 1, RELEASE / f"{name}.ckpt")
    assert 0 < runs.adapt(resumed).forecast().gap < 0.1


def test_a_converted_correction_closes_the_gap_of_a_task_unlike_its_own():
    model = fairmeta.DecisionPDFM.load_from_checkpoint(RELEASE / "DecisionPDFM-demographic_parity.ckpt")
    rows = sites((9000,), seed=2).assign(site="new")
    rows = rows.assign(skill=rows.skill + np.where(rows.sex == "m", 0.3, -0.3))
    few, many = (model.adapt(rows[:20], rows[20:count]).evaluate(rows[3000:]).gap for count in (21, 3000))
    assert many < 0.04 < 0.12 < few


def test_a_released_fairbatch_checkpoint_goes_on_with_its_own_rows_and_shares_and_ends_near_the_released_run():
    stored = torch.load(RELEASE / "FairBatch.ckpt", weights_only=True)["callbacks"]["FairBatch"]
    found, run = runs.fit_with_fairbatch(runs.FAIRBATCH_STEPS + 1, RELEASE / "FairBatch.ckpt")
    assert found["shares"] == stored["state"]["shares"].flatten().tolist()
    state = run.callbacks[0].state_dict()
    assert (state["format_version"], state["seed"], state["position"]) == (3, stored["seed"], stored["position"] + 1)
    assert all(state["state"][name].equal(values) for name, values in stored["state"].items())
    # The rule that goes on from there is another.
    found, _ = runs.fit_with_fairbatch(runs.FAIRBATCH_RESUMED_STEPS, RELEASE / "FairBatch.ckpt")
    runs.assert_figures(found, {name: EXPECTED["FairBatch"][name] for name in ("weights", "shares")}, 0.03)


def test_a_released_pickle_of_the_classifier_predicts_as_it_did():
    classifier = pickle.loads((RELEASE / "FairBatchClassifier.pickle").read_bytes())
    runs.assert_figures(runs.classifier_figures(classifier), EXPECTED["FairBatchClassifier"], 1e-9)


@pytest.mark.parametrize("method", FITTED_IN_THE_SHELL)
def test_a_released_config_finds_its_checkpoint_and_repeats_its_run(method):
    sites().to_csv("sites.csv", index=False)
    folder = shutil.copytree(RELEASE / f"fit-{method}", Path(f"fit-{method}"))
    resumed = runs.printed_by(f"fit --config {folder}/config.yaml --ckpt_path last --trainer.max_steps 4")
    assert "The last checkpoint is" in resumed
    assert "step=4.ckpt" in resumed

    runs.printed_by(f"fit --config {folder}/config.yaml --trainer.default_root_dir again")
    model = getattr(fairmeta, method).load_from_checkpoint(*Path("again").rglob("*.ckpt"))
    runs.assert_figures({"weights": runs.weights(model)}, EXPECTED[f"fit-{method}"], 1e-5)


@pytest.mark.parametrize("name", runs.RESULTS)
def test_results_change_only_with_the_version(name):
    """A comparison reuses its runs by the version. To change a result, raise that and run `record` again."""
    recorded = json.loads(RESULTS.read_text())
    assert recorded["version"] == fairmeta.__version__
    runs.assert_figures(runs.RESULTS[name](), recorded[name], 1e-6)
