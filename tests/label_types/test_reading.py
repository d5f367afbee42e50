"""Label columns of classes and of numbers as people write them, and the shell's way from a table to an audit."""

import json

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import PDFM, load
from tests import helpers
from tests.label_types.helpers import SCORES, datamodule, each_type, fitted, new_site, quiet, sites
from tests.rollout.test_shell import fairmeta


@each_type
def test_a_label_with_many_values_gets_a_message_that_suggests_its_type(target_type):
    with pytest.raises(ValueError, match=f"target_type='{target_type}'"):
        helpers.datamodule(sites(target_type), positive=None).setup()


def test_classes_are_in_the_order_of_their_size_and_keep_their_type():
    table = sites("multiclass").replace({"low": "2", "mid": "10", "high": "33"})
    table.to_csv("table.csv", index=False)
    helpers.trainer().fit(model := PDFM(), datamodule("multiclass", "table.csv"))
    site = model.adapt(table[:20].assign(site="new"))
    assert site.predict_proba(table.drop(columns="site")).columns.tolist() == [2, 10, 33]


def test_other_spellings_of_a_class_are_that_class_and_an_unknown_one_is_named():
    model, rows = fitted("multiclass", "PDFM"), new_site("multiclass", 30)
    typed = rows.assign(outcome=" " + rows["outcome"].str.upper())
    assert model.adapt(typed).predict_proba(rows).equals(model.adapt(rows).predict_proba(rows))
    with pytest.raises(ValueError, match="holds 'top', but the model's labels are 'high', 'low', 'mid'"):
        model.adapt(rows.replace("high", "top"))


def test_a_number_may_have_a_decimal_comma_and_a_word_among_them_is_named():
    model, rows = fitted("continuous", "PDFM"), new_site("continuous", 30)
    rows.to_csv("rows.csv", index=False, sep=";", decimal=",")
    np.testing.assert_allclose(model.adapt("rows.csv").predict(rows), model.adapt(rows).predict(rows))
    table = sites("continuous").astype({"outcome": object})
    table.loc[7, "outcome"] = "a lot"
    with pytest.raises(ValueError, match="a lot"):
        datamodule("continuous", table).setup()


def test_a_model_refuses_data_with_another_type_of_label():
    with pytest.raises(ValueError, match="target_type"):
        helpers.trainer().test(fitted("continuous", "PDFM"), datamodule("multiclass"))


@each_type
@quiet
@pytest.mark.slow
def test_the_shell_goes_from_a_table_to_an_audit(target_type, capsys):
    def printed(command):
        fairmeta(command)
        return capsys.readouterr().out

    (table := sites(target_type, (300,) * 8, scored=True)).to_csv("table.csv", index=False)
    (rows := new_site(target_type, 900, scored=True))[:300].to_csv("new.csv", index=False)
    rows[300:].to_csv("later.csv", index=False)
    data = "--data.table table.csv --data.task site --data.target outcome --data.sensitive sex"
    data += f" --data.target_type {target_type}"
    groups = json.loads(printed(f"inspect {data} --json"))["groups"]
    if target_type == "continuous":
        assert [group["mean"] for group in groups] == pytest.approx(table.groupby("sex")["outcome"].mean().tolist())
    else:
        assert groups[0]["rate_low"] == pytest.approx((table.query("sex == 'f'")["outcome"] == "low").mean())
    assert "The gap in the labels is 0." in printed(f"inspect {data}")

    assert "with it" in printed(
        f"correct {data} --score_column '{json.dumps(SCORES[target_type])}' --out fair".replace("'\"guess\"'", "guess")
    )
    printed("adapt fair new.csv --out site")
    assert f"the gap is {load('site').evaluate('later.csv').gap:.3f}" in printed("evaluate site later.csv")
    printed("predict site later.csv --out predicted.csv --keep sex")
    written = pd.read_csv("predicted.csv")
    assert written["prediction"].tolist() == pytest.approx(load("site").predict("later.csv").tolist())
    assert "gap of at most 0.1" in printed(
        f"audit predicted.csv --decision prediction --sensitive sex --target_type {target_type}"
    )

    quick = "--trainer.max_steps 3 --trainer.accelerator cpu --trainer.default_root_dir run"
    printed(f"fit {data} --model DecisionPDFM {quick}")
    printed("adapt run new.csv --out other")
    assert len(load("other").predict("later.csv")) == 600
