"""From a fitted model to a new task's predictions and files."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from fairlearn.metrics import demographic_parity_difference, demographic_parity_ratio, equalized_odds_difference
from torch import nn

from lightning_fairmeta import PDFM, DecisionPDFM, EpisodicDataModule, Rows, load
from lightning_fairmeta.cli import main
from lightning_fairmeta.features.hashing import row_hashes
from lightning_fairmeta.serving.independence import are_copies
from tests.helpers import assert_same_state, datamodule, sites, trainer

NEW = sites((3000,), seed=5).assign(site="new").set_axis([f"person-{number}" for number in range(3000)])
SUPPORT, UNLABELLED, HELD_OUT = NEW[:20], NEW[20:1000].drop(columns="outcome"), NEW[1000:]


def fitted(table=None, steps=60, **options):
    torch.manual_seed(0)
    model = DecisionPDFM(**{"meta_lr": 0.01} | options)
    trainer(max_steps=steps).fit(model, datamodule(table, steps_per_epoch=60))
    return model


@pytest.fixture(scope="module")
def model():
    return fitted()


@pytest.fixture(scope="module")
def site(model):
    return model.adapt(SUPPORT, unlabelled=UNLABELLED)


def test_predictions_keep_the_index_and_depend_on_no_other_row_or_order(site):
    rows = HELD_OUT[:30].drop(columns=["site", "sex", "outcome"])
    expected = site.predict(rows)
    assert expected.index.equals(rows.index)
    assert set(expected) == {"yes", "no"}
    assert (expected == "yes").equals(site.predict_proba(rows) > 0.5)
    singly = pd.concat([site.predict(rows[number : number + 1]) for number in range(30)])
    for again in (site.predict(rows), site.predict(rows[::-1])[::-1], singly, site.predict(rows.iloc[:, ::-1])):
        pd.testing.assert_series_equal(again, expected)
    assert site.predict(rows[:0]).empty


def test_adapting_leaves_the_model_and_other_tasks_alone(model, site):
    before, scores = fitted(), site.predict_proba(HELD_OUT)
    model.adapt(HELD_OUT[:50])
    assert_same_state(model, before)
    assert site.predict_proba(HELD_OUT).equals(scores)
    assert model.adapt(SUPPORT, unlabelled=UNLABELLED).predict_proba(HELD_OUT).equals(scores)


@pytest.mark.parametrize("task", ["site", ["wing", "site"]], ids=str)
def test_adapting_refuses_the_rows_of_several_tasks(task):
    data, model = (
        datamodule(sites().assign(wing="east"), task=task, drop=[] if "wing" in task else "wing"),
        DecisionPDFM(),
    )
    trainer().fit(model, data)
    tasks = data.describe().groupby("split")["task"].agg(list)
    first, second = map(data.rows_of, tasks["test"])
    with pytest.raises(ValueError, match="of 2 tasks"):
        model.adapt(first, unlabelled=second.rename(columns=str.upper))
    assert model.adapt(first[:20], unlabelled=first[20:]).forecast().rows == len(first)


def test_evidence_judges_each_task_apart_and_says_when_it_is_another(model, site, tmp_path):
    site.save(tmp_path / "site")
    assert '"new"' not in (tmp_path / "site" / "model.json").read_text()
    # One task selects only women and the other only men, so each gap is 1 and the pooled one is near 0.
    opposed = HELD_OUT.assign(sex=np.resize(["F", "M"], len(HELD_OUT)))
    opposed["site"] = np.where((site.predict(opposed) == "yes") == (opposed["sex"] == "F"), "north", "south")
    opposed.to_csv(tmp_path / "opposed.csv", index=False)
    for judged in (site, load(tmp_path / "site")):
        for rows in (tmp_path / "opposed.csv", opposed.set_index("site"), opposed[opposed["site"] == "north"]):
            evidence = judged.evaluate(rows)
            assert (evidence.gap, evidence.verdict) == (1, "not met")
            assert "other_task" in evidence.caution_codes
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            judged.evaluate(HELD_OUT.assign(site=" NEW"))
            judged.evaluate(HELD_OUT.drop(columns="site"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.adapt(SUPPORT.drop(columns="site")).evaluate(HELD_OUT)


def test_an_export_is_a_plain_module_with_the_correction_inside(site):
    module, inputs = site.export(), site.encode(HELD_OUT)
    program = torch.export.export(module, (inputs,)).module()
    np.testing.assert_allclose(program(inputs).detach().sigmoid(), site.predict_proba(HELD_OUT), atol=1e-6)
    assert not hasattr(module, "training_step")


@pytest.mark.slow
def test_a_saved_model_gives_the_same_scores_in_a_new_process_without_lightning(site):
    site.save("site")
    HELD_OUT.to_csv("rows.csv", index=False)
    script = """
import pickle, sys, torch, lightning_fairmeta
load = lightning_fairmeta.load
pickle.load = pickle.loads = torch.load = None
print(load("site").predict_proba("rows.csv").tolist())
assert "pytorch_lightning" not in sys.modules
"""
    scores = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    np.testing.assert_allclose(scores, site.predict_proba(HELD_OUT), atol=1e-6)


def test_saved_files_hold_no_row(site):
    site.save("site")
    (weights,) = Path("site").glob("*.safetensors")
    assert {path.name for path in Path("site").iterdir()} == {"model.json", weights.name}
    stored = torch.cat([tensor.flatten().float() for tensor in safetensors.torch.load_file(weights).values()])
    assert not torch.isin(site.encode(SUPPORT)[:, :2], stored).any()
    text = Path("site/model.json").read_text()
    assert not any(str(value)[:9] in text for value in [*SUPPORT["skill"], *sites()["skill"], "person-", "site-"])


def rewrite(path, change):
    Path(path).write_bytes(change(Path(path).read_bytes()))


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.json", lambda text: text[:200], "no valid JSON"),
        ("*.json", lambda text: b"[]", "no format version"),
        ("*.json", lambda text: text.replace(b'"red"', b'"rad"'), "changed after it was saved"),
        ("*.json", lambda text: text.replace(b'"format_version": 3', b'"format_version": 4'), "version 4.*Upgrade"),
        ("*.safetensors", lambda content: content[:-1], "does not match its checksum"),
        ("*.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "does not match its checksum"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(site, pattern, change, message):
    site.save("site")
    rewrite(next(Path("site").glob(pattern)), change)
    with pytest.raises(ValueError, match=message):
        load("site")


@pytest.mark.parametrize("failing_write", [1, 2])
def test_a_save_that_fails_leaves_the_earlier_model_whole(model, site, failing_write, monkeypatch):
    site.save("site")
    other, writes = model.adapt(HELD_OUT[:20]), []

    def full_disk(_):
        writes.append(None)
        if len(writes) == failing_write:
            raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        other.save("site")
    assert load("site").predict_proba(HELD_OUT).equals(site.predict_proba(HELD_OUT))
    other.save("site")
    assert load("site").predict_proba(HELD_OUT).equals(other.predict_proba(HELD_OUT))
    assert len(list(Path("site").iterdir())) == 2


def test_saving_never_replaces_somebody_elses_file(site):
    Path("model.json").write_text("{}")
    with pytest.raises(ValueError, match="is no saved model"):
        site.save(".")
    with pytest.raises(ValueError, match="no saved model in nowhere"):
        load("nowhere")


def test_files_of_the_first_format_still_open():
    stored = Path(__file__).parent / "stored" / "format-1"
    rows = pd.read_csv(stored / "rows.csv").drop(columns="site")
    assert json.loads((stored / "site" / "model.json").read_text())["format_version"] == 1
    np.testing.assert_allclose(load(stored / "site").predict_proba(rows), rows["DecisionPDFM"], atol=1e-5)
    with_task = load(stored / "site-with-task")
    np.testing.assert_allclose(with_task.predict_proba(rows), rows["DecisionPDFM"], atol=1e-5)
    assert "other_task" in with_task.evaluate(rows.assign(site="elsewhere")).caution_codes
    for method in (DecisionPDFM, PDFM):
        model = method.load_from_checkpoint(stored / f"{method.__name__}.ckpt")
        # The converted correction weighs a task's rows in its own way.
        tolerance = 0.05 if method is DecisionPDFM else 1e-5
        np.testing.assert_allclose(model.adapt(rows[:20]).predict_proba(rows), rows[method.__name__], atol=tolerance)
        run = trainer(max_steps=62)
        run.fit(model, datamodule(), ckpt_path=stored / f"{method.__name__}.ckpt")
        assert run.global_step == 62


@pytest.mark.parametrize(
    "rows", [None, SUPPORT[:0], SUPPORT[SUPPORT.outcome == "no"]], ids=["none", "empty", "one class"]
)
def test_without_two_classes_it_falls_back_on_the_meta_learned_weights(model, rows):
    adapted = model.adapt(rows)
    assert_same_state(adapted.export().network, model.average.chosen(model.network))
    assert adapted.evaluate(HELD_OUT).accuracy > 0.75


def test_with_one_group_it_falls_back_on_the_meta_learned_multipliers(model):
    with pytest.warns(UserWarning, match="No row is of 'm'"):
        adapted = model.adapt(NEW[NEW.sex == "f"][:200])
    assert adapted.export().multipliers.equal(model.multipliers)


def test_rows_without_a_label_or_a_known_group_count_as_unlabelled(model):
    rows = SUPPORT.copy()
    rows.loc["person-1", "outcome"] = None
    rows.loc["person-2", "sex"] = None
    rows.loc["person-3", "sex"] = "x"
    with pytest.warns(UserWarning, match="a group that training did not see"):
        task = model.adapt(rows).task
    assert (task.labelled, task.unlabelled) == (17, 3)


def test_a_group_aware_model_needs_the_group_and_takes_no_unseen_one_for_the_first():
    aware, rows = fitted(group_aware=True).adapt(SUPPORT), HELD_OUT[:30]
    with pytest.raises(ValueError, match="no column 'sex'"):
        aware.predict(rows.drop(columns="sex"))
    for spelled in (rows.assign(sex="x"), rows[:1].assign(sex="Female"), rows.assign(sex=None)):
        with pytest.raises(ValueError, match="check=False"):
            aware.predict(spelled)
    unseen = aware.predict_proba(rows.assign(sex="x"), check=False)
    assert all((unseen != aware.predict_proba(rows.assign(sex=known))).all() for known in "fm")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.adapt(SUPPORT.drop(columns="skill")), "no column 'skill'"),
        (lambda model: model.adapt(SUPPORT.assign(outcome="maybe")), "holds 'maybe', but the model's labels are"),
        (lambda model: model.adapt(SUPPORT, UNLABELLED.drop(columns="sex")), "no column 'sex'"),
        (lambda model: model.adapt(SUPPORT).evaluate(HELD_OUT, confidence=95), "must be shares below 1"),
        (lambda model: DecisionPDFM().adapt(SUPPORT), "has not been fitted"),
    ],
)
def test_a_mistake_is_named(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


def test_a_saved_model_remembers_that_its_positive_label_is_adverse(capsys):
    fitted(steps=4, adverse=True).adapt(SUPPORT).save("site")
    HELD_OUT.to_csv("rows.csv", index=False)
    site = load("site")
    for adverse, favourable in ((None, "no"), (False, "yes")):
        favoured = site.predict(HELD_OUT) == favourable
        expected = demographic_parity_ratio(favoured, favoured, sensitive_features=HELD_OUT.sex)
        assert site.evaluate(HELD_OUT, adverse=adverse).impact_ratio == pytest.approx(expected)
    main(["evaluate", "site", "rows.csv", "--adverse", "false"])
    assert f"impact ratio is {expected:.3f}" in capsys.readouterr().out
    with pytest.raises(ValueError, match="adverse must be True or False, but is 'no'"):
        site.evaluate(HELD_OUT, adverse="no")


def test_rows_that_evaluate_leaves_out_are_among_its_cautions(site):
    evidence = site.evaluate(HELD_OUT.assign(sex=HELD_OUT.sex.mask(np.arange(2000) < 30)))
    assert evidence.rows == 1970 and any(code.startswith("unknown_group") for code in evidence.caution_codes)


def test_evidence_agrees_with_fairlearn(site):
    y, decided = HELD_OUT.outcome == "yes", site.predict(HELD_OUT) == "yes"
    evidence = site.evaluate(HELD_OUT, max_gap=0.15)
    assert evidence.accuracy == pytest.approx((y == decided).mean())
    assert evidence.gap == pytest.approx(demographic_parity_difference(y, decided, sensitive_features=HELD_OUT.sex))
    assert evidence.groups["rows"].to_dict() == HELD_OUT.sex.value_counts().to_dict()
    assert (evidence.verdict, evidence.in_sample) == ("met", False)
    odds = site.evaluate(HELD_OUT, criterion="equalized_odds")
    assert odds.gap == pytest.approx(equalized_odds_difference(y, decided, sensitive_features=HELD_OUT.sex))


@pytest.mark.parametrize(
    "rows", [NEW[:20], NEW[20:1000], NEW[::-1], NEW[900:]], ids=["support", "unlabelled", "all", "some"]
)
def test_evidence_on_rows_used_to_adapt_is_in_sample_and_never_met(site, rows):
    site.save("site")
    rows.to_csv("rows.csv", index=False)
    evidence = load("site").evaluate("rows.csv", max_gap=0.9)
    assert (evidence.in_sample, evidence.verdict) == (True, "not enough evidence")


@pytest.mark.parametrize("copies", [4, np.random.default_rng(0).geometric(0.25, 200)], ids=["appended", "joined"])
def test_copies_of_rows_do_not_make_a_verdict_met(site, copies):
    rows = HELD_OUT[:200]
    once, often = site.evaluate(rows), site.evaluate(rows.iloc[np.arange(200).repeat(copies)], max_gap=0.9)
    assert not once.repeated
    assert often.interval[1] < 0.9
    assert (often.repeated, often.verdict) == (True, "not enough evidence")
    assert "Give each person once" in str(often)


@pytest.mark.parametrize("digits", [0, 1, 2])
def test_different_people_with_equal_features_are_not_taken_for_copies(digits):
    for seed, size in enumerate([100, 300, 1000, 5000] * 10):
        rows = sites((size,), seed)
        hashes = row_hashes(torch.tensor(rows[["skill", "proxy"]].round(digits).to_numpy()))
        people = hashes, (rows.sex == "m").to_numpy(int), (rows.outcome == "yes").to_numpy()
        assert not are_copies(*people)
        assert are_copies(*(np.tile(part, 2) for part in people))


def test_different_people_with_equal_features_are_not_in_sample():
    coarse = {"skill": lambda table: table.skill.round(), "proxy": lambda table: table.proxy.round()}
    rows = NEW.assign(**coarse).reset_index(drop=True)
    site = fitted(sites().assign(**coarse), steps=4).adapt(rows[:20], rows[20:1000])
    assert not site.evaluate(rows[1000:].reset_index(drop=True)).in_sample
    assert site.evaluate(rows[:1000]).in_sample


def test_several_values_in_a_class_predict_0_and_1():
    table = sites().assign(outcome=lambda table: np.where(table.skill > 0, "high", table.colour))
    model = PDFM(meta_lr=0.03)
    trainer(max_steps=10).fit(model, datamodule(table, positive=["high"], check=False))
    assert set(model.adapt(table[:20]).predict(table[:90])) == {0, 1}


@pytest.mark.parametrize("method", [PDFM, DecisionPDFM])
def test_images_adapt_from_rows_and_load_with_the_users_network(method):
    def network():
        return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, 1))

    images, (targets, groups) = torch.randn(240, 1, 4, 4), torch.randint(2, (2, 240))
    tasks = torch.arange(240) % 4
    data = EpisodicDataModule.from_dataset(images, tasks, targets, groups, shots=4, tasks_per_batch=2, unlabelled=0)
    model = method(network=network(), inner_steps=1)
    trainer().fit(model, data)
    (batch,) = data.predict_dataloader()
    model.adapt(batch.support).save("site")
    with pytest.raises(ValueError, match="Hand it back with network="):
        load("site")
    with pytest.raises(ValueError, match="not the one that was saved"):
        load("site", network=nn.Linear(1, 1))
    site = load("site", network=network())
    expected = trainer().predict(model, data)[0]["score"]
    np.testing.assert_allclose(site.predict_proba(batch.query.features[0]), expected, atol=1e-5)
    assert site.evaluate(Rows(*(part[0] for part in batch.query))).rows == 52


def test_labels_keep_their_type_and_a_files_get_the_type_that_pandas_gives_them():
    table = sites().assign(outcome=lambda table: table.outcome.map({"yes": "1", "no": "0"}))
    table.to_csv("sites.csv", index=False)
    for source, expected in ((table, {"0", "1"}), ("sites.csv", {0, 1})):
        assert set(fitted(source, steps=2).adapt(table[:20]).predict(table[:90])) == expected
