"""Reading the public interface: signatures, flags, logged keys and the columns of results."""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import shlex

import pandas as pd
import yaml

import lightning_fairmeta as fairmeta
from lightning_fairmeta.cli import main
from tests.helpers import datamodule, sites, trainer
from tests.release import runs

DATA = "--data.table sites.csv --data.task site --data.target outcome --data.positive yes --data.sensitive sex"
COMMANDS = ("inspect", "fit", "validate", "test", "compare", "adapt", "evaluate", "predict", "dashboard")
METRICS = ("Discrimination", "EqualOpportunityGap", "EqualizedOddsGap", "DecisionBoundaryCovariance", "Consistency")
MEMBERS = {
    "EpisodicDataModule": ("from_dataset", "describe", "rows_of"),
    "Episodes": ("to",),
    "AdaptedModel": ("predict", "predict_proba", "evaluate", "save", "export", "encode"),
    "FairBatchSampler": ("step", "state_dict", "load_state_dict"),
    "FairBatchClassifier": ("fit", "predict", "predict_proba", "decision_function"),
    **dict.fromkeys(runs.METHOD_NAMES, ("adapt",)),
    **dict.fromkeys(METRICS, ("update", "compute", "plot")),
}


def find(name):
    owner, _, member = name.partition(".")
    return getattr(getattr(fairmeta, owner), member) if member else getattr(fairmeta, owner)


def parameters(function):
    """Give each parameter's kind and default, in order."""
    return {
        name: [parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for name, parameter in inspect.signature(function).parameters.items()
    }


def signatures():
    names = [name for name in fairmeta.__all__ if name != "AdaptedModel"]
    names += [f"{owner}.{member}" for owner, members in MEMBERS.items() for member in members]
    return {name: parameters(find(name)) for name in names}


def printed_by(command):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(shlex.split(command))
    return output.getvalue()


def flags(command):
    """Give a command's flags, less those of the Trainer, which are Lightning's."""
    listed = re.findall(r"^ +(?:-\w(?: \w+)?, )?(--[\w.]+)", printed_by(f"{command} --help"), re.MULTILINE)
    return sorted({flag for flag in listed if not flag.startswith("--trainer.")})


def model_flags(method):
    """Give the settings under ``--model.``, with their defaults."""
    return yaml.safe_load(printed_by(f"fit {DATA} --model {method} --print_config"))["model"]["init_args"]


def logged_keys(name):
    if name == "FairBatch":
        return sorted(runs.fit_with_fairbatch(32, clean_share=0.9)[1].callback_metrics)
    model, run = runs.fit(name, steps=40)
    return sorted({*run.callback_metrics, *run.test(model, datamodule(draws=1), verbose=False)[0]})


def columns():
    """Give the columns, keys and attributes of everything that is returned or written."""
    sites().to_csv("sites.csv", index=False)
    model, run = runs.fit("PDFM", steps=2)
    site, data = runs.adapt(model), datamodule(draws=1)
    evidence = site.evaluate(runs.SCORED)
    site.save("site")
    printed_by("predict site sites.csv --out predictions.csv")
    trainer(callbacks=[fairmeta.FairnessReport()]).test(model, data, verbose=False)
    few = datamodule(sites((30,) * 4), draws=1, shots=1, val_tasks=0)
    results = fairmeta.compare(few, "MaskedMAML", folds=4, folds_run=1, steps=2, workers=1, out=".")
    inspected = json.loads(printed_by(f"inspect {DATA} --json"))
    found = {
        "EpisodicDataModule": [name for name in vars(data) if name in parameters(type(data))],
        "describe": data.describe(),
        "Trainer.predict": run.predict(model, data)[0],
        "predict, predict_proba": [site.predict(runs.SCORED).name, site.predict_proba(runs.SCORED).name],
        "evaluate": [field.name for field in dataclasses.fields(evidence)],
        "evaluate.groups": evidence.groups,
        "evaluate.gaps": [*evidence.gaps, *evidence.gaps.index],
        "compare": results,
        "compare.attrs": results.attrs,
        "compare.method": results["method"],
        "inspect": inspected,
        **{f"inspect.{key}": inspected[key] for key in ("file", "rows", "labels")},
        **{f"inspect.{key}": inspected[key][0] for key in ("columns", "groups", "tasks")},
        **{name: pd.read_csv(name) for name in ("predictions.csv", "results.csv", "tasks.csv", "test-tasks.csv")},
    }
    return {name: list(names) for name, names in found.items()}
