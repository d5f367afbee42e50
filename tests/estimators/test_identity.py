"""Models know the estimator that they were made for, and travel with it."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from lightning_fairmeta import TaskCorrection, load
from lightning_fairmeta.cli import main
from tests.estimators.helpers import FEATURES, Spy, earlier, fit, forest, later, pipeline, shared
from tests.helpers import ROLES

pytestmark = pytest.mark.filterwarnings("ignore:The summary has cautions", "ignore:Closing the gap costs")
ANOTHER = "not the estimator that the rules were made for"


def trained(estimator, table):
    return estimator.fit(table[FEATURES], table["outcome"] == "yes")


class InSinglePrecision:
    """Rounds as another version of a library might."""

    def __init__(self, estimator):
        self.estimator = estimator

    def predict_proba(self, features):
        return self.estimator.predict_proba(features).astype("float32") * np.float32(1 + 1e-7)


def test_saved_models_take_back_their_own_estimator_and_no_other():
    fair, models = shared()
    rows = later(20, seed=2)
    models.save("sites")
    assert {path.suffix for path in Path("sites").iterdir()} <= {".json", ".safetensors", ".parquet", ""}

    own = pickle.loads(pickle.dumps(fair.estimator_)).set_params(randomforestclassifier__n_jobs=2)
    loaded = load("sites", estimator=own)
    assert loaded.version == models.version
    assert loaded["north"].predict(rows[:20]).tolist() == models.predict(rows[:20]).tolist()
    assert load("sites", estimator=InSinglePrecision(fair.estimator_)).version == models.version

    with pytest.raises(ValueError, match=r"load\(folder, estimator="):
        load("sites")
    table = earlier()
    for other in (trained(forest(), table[1:]), trained(forest(min_samples_leaf=2), table), forest(), "forest.joblib"):
        with pytest.raises(ValueError, match=ANOTHER):
            load("sites", estimator=other)


def test_an_estimator_that_is_refitted_in_place_is_refused_from_then_on():
    fair, _ = shared()
    fair.save("fair")
    estimator = pickle.loads(pickle.dumps(fair.estimator_))
    site = load("fair", estimator=estimator).adapt()
    row = later().iloc[0].to_dict()
    assert len(site.predict(row)) == 1
    trained(estimator, earlier()[1:])
    with pytest.raises(ValueError, match=ANOTHER):
        site.predict(row, check=False)


class Doubled(Spy):
    def decision_function(self, features):
        return super().decision_function(features) * np.where(features["skill"].isin(earlier()["skill"]), 1, 2)


@pytest.mark.slow
def test_the_version_tells_estimators_apart_that_agree_on_every_training_row():
    first, again, other = (fit(estimator).adapt().version for estimator in (Spy(), Spy(), Doubled()))
    assert first == again != other


@pytest.mark.slow
def test_a_regression_on_one_row_less_is_another_estimator():
    fair = fit(pipeline(LogisticRegression()))
    fair.adapt().save("site")
    assert load("site", estimator=trained(clone(fair.estimator), earlier())).version == fair.adapt().version
    with pytest.raises(ValueError, match=ANOTHER):
        load("site", estimator=trained(clone(fair.estimator), earlier()[1:]))
    TaskCorrection("skill", group_aware=True).fit(earlier(), **ROLES, verbose=False).save("scored")
    with pytest.raises(ValueError, match="Leave out estimator="):
        load("scored", estimator=fair.estimator_)


def test_onnx_and_the_shell_name_the_way_out(capsys):
    _, models = shared()
    with pytest.raises(ValueError, match="joblib or MLflow"):
        models["north"].export_onnx("north.onnx")
    models.save("sites")
    later().to_csv("rows.csv", index=False)
    for command in ("predict sites rows.csv --out decided.csv", "update sites rows.csv --period 2027-01"):
        with pytest.raises(SystemExit, match="2"):
            main(command.split())
        assert "score column" in capsys.readouterr().err


def test_the_shell_audits_a_history_without_the_estimator():
    rows = later(seed=3)
    models = shared()[1].update(rows, "2027-01")
    models.save("sites")
    main(["audit", "sites"])
    rates = (shared()[1].predict(rows) == "yes").groupby([rows["site"], rows["sex"]]).mean().unstack()
    audited = pd.read_csv("audit/tasks.csv")
    assert audited["gap"].tolist() == pytest.approx(np.ptp(rates, axis=1).tolist(), abs=1e-3)


@pytest.mark.slow
def test_no_file_and_no_pickle_holds_a_row():
    fair, models = shared()
    fair.save("fair")
    description = Path("fair/model.json").read_text()
    stored = {float(number) for number in re.findall(r"-?\d+\.\d+(?:e-?\d+)?", description)}
    assert json.loads(description)["schema"]["estimator"]["answers"]
    values = np.concatenate([table[name] for table in (earlier(), later()) for name in ("skill", "proxy")])
    assert stored.isdisjoint(values)
    for content in map(pickle.dumps, (fair, models)):
        assert not [value for value in values if value.tobytes() in content or value.tobytes()[::-1] in content]


@pytest.mark.slow
def test_the_manuals_artifacts_predict_in_a_fresh_process():
    pytest.importorskip("mlflow")
    _, models = shared()
    rows = later(seed=2)
    models = models.update(rows, period="2027-01")
    rows.to_parquet("rows.parquet")
    joblib.dump(models, "sites.joblib")
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
    (saving,) = re.findall(r"^```py\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    exec(saving, {"__name__": "__main__"})
    Path("sites.joblib").rename("moved.joblib")

    program = """
import json, sys, joblib, pandas, mlflow.pyfunc
rows = pandas.read_parquet("rows.parquet")
sites = joblib.load("moved.joblib")
served = mlflow.pyfunc.load_model("served")
decided = [model.predict(rows).tolist() for model in (sites, served)]
print(json.dumps([sites.version, *decided, len(sites.history().periods), "pytorch_lightning" in sys.modules]))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    decided = models.predict(rows).tolist()
    assert json.loads(printed.splitlines()[-1]) == [models.version, decided, decided, 2, False]
