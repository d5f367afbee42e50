"""Files of format version 2 keep opening, whole."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import lightning_fairmeta as fairmeta
from tests.helpers import sites
from tests.release import files, runs
from tests.release.record import FITTED_IN_THE_SHELL, STORED

RELEASE = STORED / "0.3.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
METHODS = [name for name in files.MODELS if not name.startswith("scores")]
CORRECTIONS = [name for name in files.MODELS if name.startswith("scores")]
pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")


@pytest.mark.parametrize("name", runs.METHODS)
def test_each_methods_model_and_checkpoint_predict_as_they_did(name):
    model = runs.METHODS[name].func.load_from_checkpoint(RELEASE / f"{name}.ckpt", weights_only=True)
    assert runs.scores(fairmeta.load(RELEASE / name)) == pytest.approx(EXPECTED[name]["scores"], abs=1e-6)
    assert runs.scores(runs.adapt(model)) == pytest.approx(EXPECTED[name]["scores"], abs=1e-4)


@pytest.mark.parametrize("name", runs.METHODS)
def test_each_methods_checkpoint_resumes_as_it_did(name):
    resumed, _ = runs.fit(name, runs.RESUMED_STEPS, RELEASE / f"{name}.ckpt")
    assert runs.weights(resumed) == pytest.approx(EXPECTED[name]["resumed"], abs=1e-4)


@pytest.mark.parametrize("name", files.MODELS)
def test_the_models_of_many_tasks_predict_and_forecast_as_they_did_also_when_saved_again(name):
    loaded = fairmeta.load(RELEASE / f"{name}-tasks", **files.network_of(name))
    loaded.save("again")
    for models in (loaded, fairmeta.load("again", **files.network_of(name))):
        assert list(models) == ["new-0", "new-1"]
        assert models.summary["labelled"].tolist() == [20, 20]
        runs.assert_figures(files.figures(name, models), EXPECTED[f"{name}-tasks"], 1e-5)


@pytest.mark.parametrize("name", CORRECTIONS)
def test_a_correction_and_one_tasks_model_predict_as_they_did(name):
    adapted = files.adapt_all(name, fairmeta.load(RELEASE / name))
    runs.assert_figures(files.figures(name, adapted), EXPECTED[f"{name}-tasks"], 1e-4)
    runs.assert_figures(files.figures(name, fairmeta.load(RELEASE / f"{name}-task")), EXPECTED[f"{name}-task"], 1e-5)


@pytest.mark.parametrize("name", METHODS)
def test_a_checkpoint_of_any_label_and_aim_adapts_and_resumes_as_it_did(name):
    path = RELEASE / f"{name}.ckpt"
    model = type(files.MODELS[name][2]()).load_from_checkpoint(path, weights_only=True, **files.network_of(name))
    adapted = files.adapt_all(name, model)
    if name == "ratio":
        # That release kept a task's threshold near that of the earlier ones, and so missed the capacity.
        rows = files.new_rows(name, 1)
        assert (adapted.predict(rows) == "yes").groupby(rows["site"]).mean().tolist() == [0.3, 0.3]
    else:
        runs.assert_figures(files.figures(name, adapted), EXPECTED[f"{name}-tasks"], 1e-4)
    resumed, _ = files.fit(name, files.RESUMED_STEPS, path)
    assert runs.weights(resumed) == pytest.approx(EXPECTED[f"{name}-resumed"]["weights"], abs=1e-4)


def test_a_model_still_knows_its_rows_its_profile_and_its_tasks():
    models, rows = fairmeta.load(RELEASE / "scores-tasks"), files.new_rows("scores", 1)
    assert models["new-0"].evaluate(rows[:100]).in_sample
    by_colour = models.audit(rows.drop(columns="sex"), "colour").tasks
    assert all("overlap_unchecked" in codes for codes in by_colour["caution_codes"])
    later = files.new_rows("scores", 2)
    assert not models["new-0"].evaluate(later[:100]).in_sample
    assert set(models.audit(later.assign(skill=later["skill"] + 2)).drift["column"]) == {"skill"}
    with pytest.raises(ValueError, match="new-1"):
        fairmeta.load(RELEASE / "scores-task").predict(later[100:])


def test_a_checkpoint_and_a_correction_still_take_new_models_into_a_saved_folder():
    for name, learned in [
        ("scores", fairmeta.load(RELEASE / "scores")),
        ("numbers", fairmeta.DecisionPDFM.load_from_checkpoint(RELEASE / "numbers.ckpt")),
    ]:
        newer = learned.adapt_all(files.new_rows(name, 3)[:100].assign(site="third"), verbose=False)
        assert list(fairmeta.load(RELEASE / f"{name}-tasks").updated_by(newer)) == ["new-0", "new-1", "third"]


def test_a_model_of_a_users_own_loader_predicts_as_it_did():
    rows, expected = files.tensor_rows(), EXPECTED["own-loader"]["scores"]
    adapted = fairmeta.PDFM.load_from_checkpoint(RELEASE / "own-loader.ckpt").adapt(rows)
    for site in (adapted, fairmeta.load(RELEASE / "own-loader")):
        assert site.predict_proba(rows.features).tolist() == pytest.approx(expected, abs=1e-5)
        assert set(site.predict(rows.features)) <= {0, 1}


@pytest.mark.parametrize(
    ("name", "options"), [("FairBatch", {}), *((f"FairBatch-{name}", own) for name, own in files.FAIRBATCH.items())]
)
def test_fairbatch_resumes_as_it_did(name, options):
    found, _ = runs.fit_with_fairbatch(runs.FAIRBATCH_RESUMED_STEPS, RELEASE / f"{name}.ckpt", **options)
    runs.assert_figures(found, EXPECTED[name], 1e-4)


def test_fairbatch_on_episodes_resumes_as_it_did():
    resumed, _ = runs.fit("PDFM", 50, RELEASE / "FairBatch-episodes.ckpt", callbacks=[fairmeta.FairBatch()])
    assert runs.weights(resumed) == pytest.approx(EXPECTED["FairBatch-episodes"]["weights"], abs=1e-4)


def test_the_sampler_goes_on_with_the_same_rows():
    sampler = files.new_sampler()
    sampler.load_state_dict(torch.load(RELEASE / "FairBatchSampler.pt", weights_only=True))
    assert files.steered_batches(sampler, 23)[-1] == EXPECTED["FairBatchSampler"]["last_rows"]


def test_a_pickle_of_the_classifier_predicts_as_it_did():
    classifier = pickle.loads((RELEASE / "FairBatchClassifier.pickle").read_bytes())
    runs.assert_figures(runs.classifier_figures(classifier), EXPECTED["FairBatchClassifier"], 1e-9)


@pytest.mark.parametrize("method", FITTED_IN_THE_SHELL)
def test_a_config_finds_its_checkpoint(method):
    sites().to_csv("sites.csv", index=False)
    folder = shutil.copytree(RELEASE / f"fit-{method}", Path(f"fit-{method}"))
    assert "step=4.ckpt" in runs.printed_by(f"fit --config {folder}/config.yaml --ckpt_path last --trainer.max_steps 4")
