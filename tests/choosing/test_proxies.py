"""A column that ``proxies`` leaves out has no effect on the estimated group."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_fairmeta import DecisionPDFM, EpisodicDataModule, TaskCorrection, load
from lightning_fairmeta.errors import InputError
from tests.choosing.helpers import school_data, students
from tests.helpers import ROLES, datamodule, sites, trainer


def striped(seed=0, sizes=(250,) * 4):
    """Only trees can read the group from ``proxy``. ``colour``, an empty ``note`` and the score tell of it too."""
    table = sites(sizes, seed)
    rng = np.random.default_rng(seed)
    male = table["sex"] == "m"
    table["risk"] = 1.5 * table["skill"] + table["proxy"]
    table["proxy"] *= rng.choice([-1, 1], len(table))
    table["colour"] = table["colour"].mask(male & (rng.random(len(table)) < 0.5), "red")
    table["note"] = np.where(male & (rng.random(len(table)) < 0.5), np.nan, rng.normal(size=len(table)))
    return table


def shuffled(rows, columns):
    return rows.assign(**{name: rows[name].sample(frac=1, random_state=0).to_numpy() for name in columns})


def test_left_out_columns_and_the_score_do_not_move_the_correction_even_after_saving(tmp_path):
    TaskCorrection("risk", proxies="Proxy").fit(datamodule(striped(), test_tasks=0), verbose=False).save(tmp_path)
    fair = load(tmp_path)
    rows = striped(seed=1, sizes=(400,)).drop(columns="site")
    site = fair.adapt(unlabelled=rows, check=False)

    corrections = site.explain(rows)["correction"]
    assert fair.proxies == ["Proxy"]
    assert corrections[rows["sex"] == "m"].mean() < corrections[rows["sex"] == "f"].mean() - 0.2
    assert site.explain(shuffled(rows, ["skill", "colour", "note", "risk"]))["correction"].equals(corrections)
    assert not site.explain(shuffled(rows, ["proxy"]))["correction"].equals(corrections)


@pytest.mark.slow
def test_left_out_columns_do_not_move_the_onnx_file(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    fair = TaskCorrection("risk", proxies=["proxy"]).fit(datamodule(striped(), test_tasks=0), verbose=False)
    rows = striped(seed=1, sizes=(400,)).drop(columns="site")
    fair.adapt(unlabelled=rows, check=False).export_onnx(tmp_path / "site.onnx")
    session = runtime.InferenceSession(tmp_path / "site.onnx")

    def scores(table):
        return session.run(["score"], {one.name: table[one.name].to_numpy() for one in session.get_inputs()})[0]

    np.testing.assert_array_equal(scores(shuffled(rows, ["skill", "colour", "note"])), scores(rows))
    assert not np.allclose(scores(shuffled(rows, ["proxy"])), scores(rows))


@pytest.mark.slow
def test_decision_pdfm_keeps_its_proxies_in_a_checkpoint(tmp_path):
    torch.manual_seed(0)
    data = datamodule(striped().drop(columns="risk"), test_tasks=0, check=False)
    run = trainer(max_steps=8)
    run.fit(DecisionPDFM(proxies=pd.Index(["proxy"])), data)
    run.save_checkpoint(tmp_path / "model.ckpt")
    model = DecisionPDFM.load_from_checkpoint(tmp_path / "model.ckpt")
    rows = striped(seed=1, sizes=(400,)).drop(columns="site")
    site = model.adapt(unlabelled=rows, check=False)

    before = site.explain(rows)
    after = site.explain(shuffled(rows, ["skill", "colour", "note"]))
    assert model.proxies == ["proxy"]
    assert before["correction"].abs().max() > 0
    assert after["correction"].equals(before["correction"])
    assert not after["score_before"].equals(before["score_before"])
    with pytest.raises(InputError, match="proxies"):
        DecisionPDFM.load_from_checkpoint(tmp_path / "model.ckpt", proxies=["skill"])


@pytest.mark.parametrize("group_aware", [False, True])
def test_a_misspelled_proxy_is_refused(group_aware):
    with pytest.raises(InputError, match="'huors'.*Did you mean 'hours'"):
        TaskCorrection("risk", group_aware=group_aware, proxies=["grade", "huors"]).fit(school_data(students(3, 60)))


def test_the_protected_column_and_an_empty_list_are_no_proxies():
    with pytest.raises(InputError, match="'sex', which is no feature"):
        trainer().fit(DecisionPDFM(proxies=["sex"]), EpisodicDataModule(sites(), **ROLES))
    with pytest.raises(InputError, match="group_aware=True"):
        TaskCorrection("risk", proxies=[])
