"""onnxruntime gives the scores of ``predict_proba`` from raw columns, and so does a reader of ``model.json``."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

from lightning_fairmeta import LAFTR, MAML, PDFM, DecisionPDFM, TaskCorrection, load
from tests.helpers import datamodule, sites
from tests.rollout.helpers import fit

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
STORED = Path(__file__).parents[1] / "stored"


def table(sizes, seed, groups=("F", "M")):
    """Every kind of column. The group depends on two features together, which only trees can learn."""
    rows, rng = sites(sizes, seed, groups), np.random.default_rng(seed + 1)
    return rows.assign(
        twin=np.sign(rows["skill"]) * np.where(rows["sex"] == groups[0], 1, -1) + rng.normal(size=len(rows)) / 2,
        risk=rows["skill"] + rows["proxy"],
        paid=np.where(rng.random(len(rows)) < 0.1, np.nan, rng.lognormal(0, 3, len(rows))),
        since=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=len(rows)), "s"),
        town=rng.choice(np.array(["McLean", "Köln", "van Nuys", None]), len(rows)),
        owner=rng.random(len(rows)) < 0.5,
        same=1.0,
    )


def awkward(rows):
    rows = rows.reset_index(drop=True)
    for place, (name, value) in enumerate(
        [
            ("skill", np.nan),
            ("skill", 1e9),
            ("paid", -1e12),
            ("since", pd.NaT),
            ("same", 5.0),
            ("risk", -99.0),
            ("risk", 99.0),
        ]
        + [(name, value) for name in ("colour", "town", "sex") for value in (None, "unseen", "N/A")]
        + [("colour", "RED"), ("town", "mclean")]
    ):
        rows.loc[place, name] = value
    return rows


def feeds(rows, names):
    def raw(column):
        if column.dtype.kind == "M":
            return (column - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        return column.to_numpy(float) if column.dtype.kind == "f" else column.fillna("").astype(str).to_numpy(object)

    return {name: raw(rows[name]) for name in names}


def served(site, rows):
    site.export_onnx("site.onnx")
    session = onnxruntime.InferenceSession("site.onnx")
    return session.run(["score", "prediction"], feeds(rows, [given.name for given in session.get_inputs()]))


def own_network():
    return nn.Sequential(nn.Linear(17, 8), nn.GELU(), nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 1))


CASES = {
    "PDFM": (PDFM, {}),
    "in float64": (lambda: PDFM().double(), {}),
    "LAFTR": (LAFTR, {}),
    "MAML, two protected columns": (MAML, {"sensitive": ["sex", "owner"]}),
    "DecisionPDFM": (DecisionPDFM, {}),
    "odds, three groups": (lambda: DecisionPDFM(criterion="equalized_odds"), {"groups": ("F", "M", "X")}),
    "aware, three groups": (lambda: DecisionPDFM(group_aware=True, capacity=0.3), {"groups": ("F", "M", "X")}),
    "own network": (lambda: DecisionPDFM(network=own_network(), inner_steps=5), {}),
    "TaskCorrection": (lambda: TaskCorrection("risk", "equal_opportunity"), {}),
    "TaskCorrection, aware": (lambda: TaskCorrection("risk", group_aware=True, miss_cost=3), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_gives_the_same_scores_with_missing_values_and_unseen_categories(case):
    build, options = CASES[case]
    groups, roles = options.get("groups", ("F", "M")), {"sensitive": options.get("sensitive", "sex")}
    model, new = fit(build(), datamodule(table((250,) * 8, 0, groups), **roles)), table((900,), 1, groups)
    site, rows = model.adapt(new[:20], new[20:400]), awkward(new[400:])
    scores, predictions = served(site, rows)
    np.testing.assert_allclose(scores, site.predict_proba(rows), atol=1e-5, rtol=0)
    assert list(predictions) == list(site.predict(rows)) and scores.dtype == float and scores.std() > 0.005
    if case == "DecisionPDFM":
        assert len(site.export().trees.leaves) and site.schema.encoder.columns[5].tails.unit


@pytest.mark.parametrize("labels", [(0, 1), (False, True), (1.5, 2)])
def test_predictions_keep_the_type_of_the_labels(labels):
    rows = sites()
    rows["outcome"] = np.array(labels)[(rows["outcome"] == "yes").astype(int)]
    site = fit(TaskCorrection("skill"), datamodule(rows, positive=labels[1])).adapt()
    assert served(site, rows)[1].tolist() == site.predict(rows).tolist() and set(site.predict(rows)) == set(labels)


@pytest.mark.parametrize("method", ["PDFM", "MAML", "DecisionPDFM-equalized_odds"])
def test_a_model_of_the_first_release_exports_too(method):
    site, rows = load(STORED / "0.1.0" / method), sites().drop(columns="site")
    np.testing.assert_allclose(served(site, rows)[0], site.predict_proba(rows), atol=1e-5, rtol=0)


@pytest.mark.parametrize("labels", [("no", "yes"), (0, 1), (False, True)])
def test_a_column_named_as_an_output_is_renamed_and_a_missing_score_gets_no_decision(labels):
    rows = sites().rename(columns={"skill": "score"})
    rows["outcome"] = np.array(labels)[(rows["outcome"] == "yes").astype(int)]
    site = fit(TaskCorrection("score"), datamodule(rows, positive=labels[1])).adapt()
    scores, decisions = served(site, rows.assign(score_=rows["score"].mask(rows.index == 0)))
    assert np.isnan(scores[0]) and decisions[0] not in labels
    assert decisions[1:].tolist() == site.predict(rows)[1:].tolist()


@pytest.mark.parametrize("source", ["frame", "file"])
def test_every_spelling_of_the_training_table_gives_pythons_decisions(source):
    rows, rng = sites((200,) * 6), np.random.default_rng(1)
    jobs = [" Clerk", "clerk  ", "CLERK", "Sales\u00a0rep", " sales  Rep", "\uff23ook", "cook", " ?", "N/A", "no idea"]
    rows = rows.assign(
        job=rng.choice(jobs, len(rows)),
        owner=rng.random(len(rows)) < 0.5,
        grade=rng.choice([1.0, 2.0, 3.0, np.nan], len(rows)),
        sex=rows["sex"].where(rows.index % 3 > 0, "  " + rows["sex"].str.upper()),
    )
    rows.to_csv("rows.csv", index=False)
    given = rows if source == "frame" else "rows.csv"
    site = fit(MAML(), datamodule(given, kinds={"grade": "category"}, missing=["no idea"])).adapt()
    site.export_onnx("site.onnx")
    session = onnxruntime.InferenceSession("site.onnx")
    cells = rows if source == "frame" else pd.read_csv("rows.csv")
    inputs = {
        one.name: cells[one.name].to_numpy(float)
        if one.type == "tensor(double)"
        else cells[one.name].astype("string").fillna("").to_numpy(object)
        for one in session.get_inputs()
    }
    np.testing.assert_allclose(session.run(["score"], inputs)[0], site.predict_proba(given), atol=1e-5, rtol=0)


def test_it_runs_in_a_process_without_torch():
    new = table((300,), 1)
    site, rows = fit(DecisionPDFM(), datamodule(table((250,) * 8, 0))).adapt(new[:20], new[20:]), awkward(new)
    site.export_onnx("site.onnx")
    given = feeds(rows, [column.name for column in site.schema.encoder.columns])
    script = """
import json, sys
sys.modules.update(torch=None, lightning_fairmeta=None, onnx=None)
import numpy, onnxruntime
feeds = {name: numpy.array(cells) for name, cells in json.load(sys.stdin).items()}
print(json.dumps(onnxruntime.InferenceSession("site.onnx").run(["score"], feeds)[0].tolist()))
"""
    content = json.dumps({name: cells.tolist() for name, cells in given.items()})
    scores = json.loads(subprocess.check_output([sys.executable, "-c", script], input=content, text=True))
    np.testing.assert_allclose(scores, site.predict_proba(rows), atol=1e-5, rtol=0)


def test_the_manuals_formulas_encode_rows_from_model_json():
    site, rows = fit(PDFM(), datamodule(table((250,) * 8, 0))).adapt(), table((200,), 1)
    site.save("site")
    parts = []
    for column in json.loads(Path("site/model.json").read_text())["schema"]["encoder"]:
        (values,) = feeds(rows, [column["name"]]).values()
        if column["kind"] == "category":
            parts += [[value.lower() == key for value in values] for key in column["keys"]]
            continue
        values = values / 86400 if column["kind"] == "date" else values
        if tails := column["tails"]:
            distance = (values - tails["centre"]).clip(-tails["reach"], tails["reach"])
            values = tails["centre"] + (
                tails["unit"] * np.arcsinh(distance / tails["unit"]) if tails["unit"] else distance
            )
        parts += [
            np.nan_to_num((values - column["mean"]) * column["scale"]),
            *[np.isnan(values)] * column["flags_missing"],
        ]
    torch.testing.assert_close(torch.tensor(np.array(parts)).T.float(), site.encode(rows))
