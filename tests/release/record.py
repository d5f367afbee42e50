"""Record what the tests of this folder compare with.

    python -m tests.release.record release    # at a release: its interface and its files, in tests/stored/VERSION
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

import lightning_fairmeta as fairmeta
from tests.helpers import sites
from tests.release import interface, runs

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


def record_interface(folder):
    content = {
        "signatures": interface.signatures(),
        "flags": {command: interface.flags(command) for command in interface.COMMANDS},
        "model_flags": {method: interface.model_flags(method) for method in runs.METHOD_NAMES},
        "logged_keys": {name: interface.logged_keys(name) for name in [*runs.METHODS, "FairBatch"]},
        "columns": interface.columns(),
    }
    write(folder / "interface.json", content)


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
        interface.printed_by(f"fit {interface.DATA} {options} {quiet} --trainer.max_steps 3")
        (checkpoint,) = shutil.copytree(f"fit-{method}", folder / f"fit-{method}").rglob("*.ckpt")
        model = getattr(fairmeta, method).load_from_checkpoint(checkpoint)
        expected[f"fit-{method}"] = {"weights": runs.weights(model)}
    write(folder / "expected.json", expected)


def record_release():
    folder = STORED / fairmeta.__version__
    folder.mkdir()
    record_interface(folder)
    record_files(folder)


def record_results():
    if RESULTS.exists() and json.loads(RESULTS.read_text())["version"] == fairmeta.__version__:
        sys.exit("A comparison reuses its runs by the package's version. Raise __version__, then record again.")
    write(RESULTS, {"version": fairmeta.__version__} | {name: run() for name, run in runs.RESULTS.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        {"release": record_release, "results": record_results}[sys.argv[1]]()
