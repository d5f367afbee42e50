"""The manual's table of Lightning's tools is complete, and each row is true of every method."""

import inspect
import re
import warnings
from pathlib import Path

import lightning
import pytest
import pytorch_lightning

from lightning_fairmeta.methods.catalogue import METHODS
from tests.tools.trials import TRIALS, Setting

PAGE = (Path(__file__).parents[2] / "docs" / "lightning.md").read_text(encoding="utf-8")
CELLS = [line.split("|")[1:4] for line in PAGE.splitlines() if line.startswith("| `")]
STATES = {name: (others.strip(), own.strip()) for tools, others, own in CELLS for name in re.findall("`(.+?)`", tools)}
ABSTRACT = {"Callback", "Checkpoint", "ProgressBar"}
# Every tool is tried with PDFM. The other methods join it, outside the slow tests, where they have code of their own.
QUICK = {
    *(("DecisionPDFM", tool) for tool in ("setup", "ModelCheckpoint", "freeze", "BaseFinetuning", "Tuner.lr_find")),
    *(("DecisionPDFM", tool) for tool in ("WeightAveraging", "ModelPruning", "val_check_interval", "precision")),
    *(("LAFTR", tool) for tool in ("ModelPruning", "configure_optimizers", "register_parametrization")),
}


def cases():
    for place, name in enumerate(METHODS):
        for number, (tools, trial) in enumerate(TRIALS):
            package = (pytorch_lightning, lightning.pytorch)[(place + number) % 2]
            quick = name == "PDFM" or (name, tools[0]) in QUICK
            marks = [] if quick else [pytest.mark.slow]
            yield pytest.param(name, package, tools, trial, id=f"{tools[0]}-{name}-{package.__name__}", marks=marks)


def test_the_table_names_all_of_lightnings_tools_and_each_has_a_trial():
    listed = {*pytorch_lightning.callbacks.__all__, *inspect.signature(pytorch_lightning.Trainer).parameters}
    assert listed - ABSTRACT - set(STATES) == {"model_registry"}
    assert set(STATES) == {tool for tools, _ in TRIALS for tool in tools}


@pytest.mark.parametrize(("name", "package", "tools", "trial"), list(cases()))
def test_a_tool_is_in_the_state_that_the_table_gives(name, package, tools, trial):
    (state,) = {STATES[tool][name == "DecisionPDFM"] for tool in tools}
    setting = Setting(name, package, works=state == "Works")
    if state == "Refused":
        with pytest.raises((ValueError, RuntimeError), match=tools[0]):
            trial(setting)
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        trial(setting)
    said = " ".join(
        str(own.message) for own in caught if own.category.__module__.startswith(("builtins", "lightning_fairmeta"))
    )
    if state == "Warned":
        assert all(tool in said for tool in tools), said
    else:
        assert not re.search("does not do its job", said), said
