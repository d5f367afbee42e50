"""The runs that pin a release. They use public names only, so that they mean the same in every release."""

import contextlib
import io
import shlex
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression

import lightning_fairmeta as fairmeta
from lightning_fairmeta.cli import main
from tests.fairbatch import helpers as project
from tests.helpers import datamodule, sites, trainer

METHOD_NAMES = ("PDFM", "MAML", "MaskedMAML", "FairMAML", "FMAML", "Pretrain", "LAFTR", "DecisionPDFM")
CRITERIA = ("demographic_parity", "equal_opportunity", "equalized_odds")
METHODS = {name: partial(getattr(fairmeta, name), hidden=[4], meta_lr=0.02) for name in METHOD_NAMES[:-1]} | {
    f"DecisionPDFM-{criterion}": partial(fairmeta.DecisionPDFM, criterion, hidden=[4], meta_lr=0.02, inner_steps=5)
    for criterion in CRITERIA
}
# Past DecisionPDFM's first check on the validation tasks.
STEPS, RESUMED_STEPS = 55, 58
# An epoch has 16 batches.
FAIRBATCH_STEPS, FAIRBATCH_RESUMED_STEPS = 43, 80
NEW_TASK = sites((240,), seed=1).assign(site="new")
SCORED = NEW_TASK[200:]
ROWS = project.biased()
DATA = "--data.table sites.csv --data.task site --data.target outcome --data.positive yes --data.sensitive sex"


def printed_by(command):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(shlex.split(command))
    return output.getvalue()


def fit(name, steps=STEPS, ckpt_path=None, callbacks=(), build=None, **options):
    torch.manual_seed(0)
    model, run = (build or METHODS[name])(), trainer(max_steps=steps, callbacks=list(callbacks), **options)
    run.fit(model, datamodule(steps_per_epoch=40), ckpt_path=ckpt_path)
    return model, run


def adapt(model):
    return model.adapt(NEW_TASK[:20], unlabelled=NEW_TASK[20:200].drop(columns="outcome"))


def scores(site):
    return site.predict_proba(SCORED).tolist()


def weights(module):
    return torch.cat([weight.detach().flatten() for weight in module.network.parameters()]).tolist()


def fit_with_fairbatch(steps, ckpt_path=None, precision="32-true", **options):
    torch.manual_seed(0)
    module, fair = project.Logistic(), fairmeta.FairBatch(**project.columns(ROWS), **options)
    run = trainer(max_steps=steps, callbacks=[fair], precision=precision)
    run.fit(module, project.loader(ROWS), ckpt_path=ckpt_path)
    return {"weights": weights(module), "shares": list(fair.shares.values()), "last_rows": module.seen[-1]}, run


def fit_classifier():
    features, targets, groups, _ = (part.numpy() for part in ROWS.tensors)
    classifier = fairmeta.FairBatchClassifier(LogisticRegression(), max_rounds=4, tolerance=0.05)
    return classifier.fit(features.astype(float), targets, groups=groups)


def classifier_figures(classifier):
    chances = classifier.predict_proba(ROWS.tensors[0][:40].double().numpy())[:, 1]
    return {"scores": chances.tolist(), "shares": list(classifier.shares_.values()), "gap": classifier.gap_}


def _method_result(name, steered=False, build=None):
    callbacks = [fairmeta.FairBatch(criterion="demographic_parity")] * steered
    model, run = fit(name, callbacks=callbacks, build=build, precision="64-true")
    tested = pd.concat(run.predict(model, datamodule(unlabelled=0.5, max_scored_rows=10)))["score"]
    return {"weights": weights(model), "adapted": scores(adapt(model))[:10], "tested": tested.tolist()}


def _fairbatch_result(**options):
    return fit_with_fairbatch(FAIRBATCH_STEPS, precision="64-true", **options)[0]


RESULTS = (
    {name: partial(_method_result, name) for name in METHODS}
    | {"DecisionPDFM": partial(_method_result, "DecisionPDFM", build=partial(fairmeta.DecisionPDFM, hidden=[4]))}
    | {"PDFM+FairBatch": partial(_method_result, "PDFM", steered=True)}
    | {f"FairBatch-{name}": partial(_fairbatch_result, criterion=name) for name in (*CRITERIA, "loss_parity")}
    | {
        "FairBatch-published": partial(_fairbatch_result, rule="published", alpha=0.05),
        "FairBatch-selection": partial(_fairbatch_result, clean_share=0.9, warmup_epochs=1),
        "FairBatchClassifier": lambda: classifier_figures(fit_classifier()),
    }
)
"""Seeded runs, in float64 so that they agree between machines."""


def assert_figures(found, expected, tolerance):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance, err_msg=name)
