"""What a saved correction and its models store gives away no single person."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from lightning_fairmeta import TaskCorrection
from tests.correction.helpers import new_task, shared, tasks
from tests.label_types import helpers as typed

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")


def numbers_in(plain):
    if isinstance(plain, dict):
        plain = list(plain.values())
    if isinstance(plain, list):
        return [number for item in plain for number in numbers_in(item)]
    return [plain] if isinstance(plain, float) else []


def stored_numbers(model, folder):
    model.save(folder)
    (weights,) = Path(folder).glob("*.safetensors")
    tensors = [tensor.flatten().numpy() for tensor in safetensors.torch.load_file(weights).values()]
    return np.concatenate([numbers_in(json.loads(Path(folder, "model.json").read_text())), *tensors])


def test_no_stored_number_is_a_rows_score():
    assert not np.isin(tasks().risk, stored_numbers(shared(), "fair")).any()


@pytest.mark.parametrize("target_type", ["binary", "continuous"])
def test_the_calibration_does_not_follow_the_most_extreme_score(target_type):
    table = typed.sites("continuous", (200,) * 8, scored=True)
    if target_type == "binary":
        table = table.assign(outcome=table.outcome > 50_000)
    ends = []
    for extreme in (130_000, 140_000):
        changed = table.assign(guess=table.guess.mask(table.index == 0, extreme))
        data = typed.datamodule(target_type, changed, test_tasks=0)
        fair = TaskCorrection("guess", group_aware=True).fit(data, verbose=False)
        ends.append(stored_numbers(fair, str(extreme)))
    assert np.abs(ends[1] - ends[0])[np.abs(ends[0]) > 1e4].max() < 1500


def test_a_task_of_a_handful_of_rows_gets_the_rule_of_one_without_any():
    fair = typed.fitted("continuous", "TaskCorrection")
    rows = typed.new_site("continuous", 200, scored=True)
    assert fair.adapt(rows[:4]).predict(rows).equals(fair.adapt().predict(rows))
    assert fair.adapt(rows[:4]).forecast() == fair.adapt().forecast()
    assert fair.adapt(rows[:1], rows[1:]).predict(rows).equals(fair.adapt(unlabelled=rows).predict(rows))


def test_the_forecast_holds_neither_the_size_nor_the_rate_of_a_tiny_group():
    rows = new_task(600, groups="abc")
    rows = rows.drop(rows.index[rows.sex == "c"][2:])
    shared(groups="abc").adapt(unlabelled=rows).save("site")
    (task,) = json.loads(Path("site/model.json").read_text())["tasks"].values()
    assert task["forecast"]["belief"]["rows"] == [[(rows.sex == "a").sum(), (rows.sex == "b").sum(), 0]]


def test_a_caution_about_an_extreme_label_holds_neither_its_row_nor_its_value():
    rows = typed.new_site("continuous", 60, scored=True).set_axis([f"person-{number}" for number in range(60)])
    rows.loc["person-7", "outcome"] = 7_654_321
    sites = typed.fitted("continuous", "TaskCorrection").adapt_all(rows, verbose=False)
    sites.save("sites")
    assert "1 label" in sites.summary.cautions[0]
    for path in Path("sites").glob("*.[jc]s*"):
        assert "person-" not in path.read_text()
        assert "7654321" not in path.read_text().replace(",", "")
