"""Record what the tests of this folder compare with.

    python -m tests.release.record release    # at a release: its files, in tests/stored/VERSION
    python -m tests.release.record results    # after a change that alters results on purpose

Neither replaces the record of a version, so raise ``__version__`` first.
"""

import contextlib
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import lightning_fairmeta as fairmeta
from tests.helpers import sites
from tests.release import files, runs

STORED = Path(__file__).parents[1] / "stored"
RESULTS = Path(__file__).with_name("results.json")
FITTED_IN_THE_SHELL = {
    "DecisionPDFM": "--model.hidden [4]",
    "FMAML": "--model FMAML --model.hidden [4] --model.criterion equal_opportunity "
    "--trainer.callbacks+=lightning_fairmeta.FairBatch",
}


def write(path, content):
    """Write JSON with one line for each entry of each section."""

    def section(entries):
        if not isinstance(entries, dict):
            return json.dumps(entries)
        return (
            "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()) + "\n }"
        )

    path.write_text("{\n" + ",\n".join(f' "{name}": {section(part)}' for name, part in content.items()) + "\n}\n")


def record_files(folder):
    expected = {}
    for name in runs.METHODS:
        model, run = runs.fit(name)
        run.save_checkpoint(folder / f"{name}.ckpt")
        runs.adapt(model).save(folder / name)
        resumed, _ = runs.fit(name, runs.RESUMED_STEPS, folder / f"{name}.ckpt")
        expected[name] = {"scores": runs.scores(runs.adapt(model)), "resumed": runs.weights(resumed)}

    runs.fit_with_fairbatch(runs.FAIRBATCH_STEPS)[1].save_checkpoint(folder / "FairBatch.ckpt")
    expected["FairBatch"], _ = runs.fit_with_fairbatch(runs.FAIRBATCH_RESUMED_STEPS)
    classifier = runs.fit_classifier()
    (folder / "FairBatchClassifier.pickle").write_bytes(pickle.dumps(classifier))
    expected["FairBatchClassifier"] = runs.classifier_figures(classifier)

    sites().to_csv("sites.csv", index=False)
    for method, options in FITTED_IN_THE_SHELL.items():
        quiet = f"--trainer.logger false --trainer.accelerator cpu --trainer.default_root_dir fit-{method}"
        runs.printed_by(f"fit {runs.DATA} {options} {quiet} --trainer.max_steps 3")
        (checkpoint,) = shutil.copytree(f"fit-{method}", folder / f"fit-{method}").rglob("*.ckpt")
        model = getattr(fairmeta, method).load_from_checkpoint(checkpoint)
        expected[f"fit-{method}"] = {"weights": runs.weights(model)}
    return expected


def record_models(folder):
    """Store each kind of model as a checkpoint or a correction, and adapted to two tasks and to one."""
    expected = {}
    for name in files.MODELS:
        model, run = files.fit(name)
        if run is None:
            model.save(folder / name)
        else:
            run.save_checkpoint(folder / f"{name}.ckpt")
            resumed, _ = files.fit(name, files.RESUMED_STEPS, folder / f"{name}.ckpt")
            expected[f"{name}-resumed"] = {"weights": runs.weights(resumed)}
        sites = files.adapt_all(name, model)
        sites.save(folder / f"{name}-tasks")
        expected[f"{name}-tasks"] = files.figures(name, sites)
        if name.startswith("scores"):
            sites["new-0"].save(folder / f"{name}-task")
            expected[f"{name}-task"] = files.figures(name, sites["new-0"])

    model, run = files.fit_on_own_loader()
    run.save_checkpoint(folder / "own-loader.ckpt")
    site = model.adapt(files.tensor_rows())
    site.save(folder / "own-loader")
    expected["own-loader"] = {"scores": site.predict_proba(files.tensor_rows().features).tolist()}
    return expected


def record_fairbatch(folder):
    expected = {}
    for name, options in files.FAIRBATCH.items():
        runs.fit_with_fairbatch(runs.FAIRBATCH_STEPS, **options)[1].save_checkpoint(folder / f"FairBatch-{name}.ckpt")
        expected[f"FairBatch-{name}"], _ = runs.fit_with_fairbatch(runs.FAIRBATCH_RESUMED_STEPS, **options)

    path = folder / "FairBatch-episodes.ckpt"
    runs.fit("PDFM", 45, callbacks=[fairmeta.FairBatch()])[1].save_checkpoint(path)
    resumed, _ = runs.fit("PDFM", 50, path, callbacks=[fairmeta.FairBatch()])
    expected["FairBatch-episodes"] = {"weights": runs.weights(resumed)}

    sampler = files.new_sampler()
    files.steered_batches(sampler, 27)
    torch.save(sampler.state_dict(), folder / "FairBatchSampler.pt")
    expected["FairBatchSampler"] = {"last_rows": files.steered_batches(files.new_sampler(), 50)[-1]}
    return expected


def record_release():
    folder = STORED / fairmeta.__version__
    folder.mkdir()
    write(folder / "expected.json", record_files(folder) | record_models(folder) | record_fairbatch(folder))


def record_results():
    if RESULTS.exists() and json.loads(RESULTS.read_text())["version"] == fairmeta.__version__:
        sys.exit("A comparison reuses its runs by the package's version. Raise __version__, then record again.")
    write(RESULTS, {"version": fairmeta.__version__} | {name: run() for name, run in runs.RESULTS.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        {"release": record_release, "results": record_results}[sys.argv[1]]()
