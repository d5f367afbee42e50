"""A task's labelled rows fit a head, as far as the earlier tasks differed."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit

from lightning_fairmeta import DecisionPDFM, EpisodicDataModule, TaskCorrection, load
from lightning_fairmeta.errors import InputError
from tests import helpers
from tests.helpers import ROLES, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
CLASSES = np.array(["high", "low", "mid"])
TYPES = ["binary", *(pytest.param(name, marks=pytest.mark.slow) for name in ("multiclass", "continuous"))]


def task(rows, seed, local=0.0, of_proxy=0.0, target_type="binary", name="new"):
    """The score knows ``skill`` alone. The effects of ``local`` and ``proxy`` are the task's own."""
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=rows)
    table = pd.DataFrame(rng.normal(size=(rows, 4)), columns=["skill", "local", "noise", "proxy"])
    table["proxy"] += 2 * group - 1
    table["shift"] = rng.choice(["day", "night"], rows, p=[0.9, 0.1])
    true = 1.5 * table["skill"] + local * (table["local"] + (table["shift"] == "night")) + of_proxy * table["proxy"]
    if target_type == "multiclass":
        outcome = CLASSES[(np.c_[true, -true, 0 * true] + rng.gumbel(size=(rows, 3))).argmax(1)]
        scores = {"high": table["skill"], "low": -table["skill"], "mid": table["noise"] / 100}
    else:
        level = true + rng.logistic(size=rows)
        outcome = level if target_type == "continuous" else np.where(level > 0, "yes", "no")
        scores = {"risk": table["skill"]}
    return table.drop(columns="skill").assign(site=name, sex=np.array(["f", "m"])[group], outcome=outcome, **scores)


def earlier(target_type="binary", **columns):
    effects = np.random.default_rng(0).normal(size=(12, 2)) * [1.0, 0.4]
    table = pd.concat([task(150, seed, *own, target_type, f"site-{seed}") for seed, own in enumerate(effects)])
    roles = ROLES | {"test_tasks": 0, "target_type": target_type, "check": False}
    if target_type != "binary":
        roles["positive"] = None
    return EpisodicDataModule(table.reset_index(drop=True).assign(**columns), **roles)


@cache
def fitted(target_type="binary"):
    scores = list(CLASSES) if target_type == "multiclass" else "risk"
    return TaskCorrection(scores).fit(earlier(target_type), verbose=False)


@cache
def adapted(target_type="binary"):
    """Return a task's model from 300 labelled rows, and later rows."""
    rows = task(3300, 100, local=1.5, target_type=target_type)
    return fitted(target_type).adapt(rows[:300]), rows[300:]


def error(site, rows):
    predictions = site.predict(rows)
    if rows["outcome"].dtype == float:
        return ((predictions - rows["outcome"]) ** 2).mean() / rows["outcome"].var()
    return (predictions != rows["outcome"]).mean()


def weights_of(site):
    return site.export().head.weight[0].double().numpy()


@pytest.mark.parametrize("target_type", TYPES)
def test_labels_teach_an_effect_that_differs_between_tasks(target_type):
    site, later = adapted(target_type)
    assert error(site, later) < error(fitted(target_type).adapt(), later) - 0.05


def test_the_weights_are_the_posterior_mode_and_only_effects_that_varied_get_a_wide_prior():
    site, _ = adapted()
    rows = task(3300, 100, local=1.5)[:300]
    variances = fitted().fitted[1].correction.heads.variances.numpy()
    _, of_local, of_noise, of_proxy, *_ = variances
    assert of_noise < of_proxy < of_local

    features = site.encode(rows).double().numpy()
    inputs = np.c_[features[:, -1], features]
    scaled = np.c_[(inputs - inputs.mean(0)) * variances**0.5, np.ones(len(rows))]
    signs = np.where(rows["outcome"] == "yes", 1, -1)
    mode = minimize(
        lambda w: np.logaddexp(0, -signs * (inputs[:, 0] + scaled @ w)).sum() + w @ w / 2, np.zeros(scaled.shape[1])
    )
    assert weights_of(site) == pytest.approx(mode.x[:-1] * variances**0.5, abs=0.01)


def test_explain_says_what_the_head_adds():
    site, later = adapted()
    found = site.explain(later)
    terms = found[["task_shift", "task_head", "correction"]].sum(axis=1)
    assert expit(logit(found["score_before"]) + terms).tolist() == pytest.approx(found["score"].tolist(), abs=1e-5)
    assert found["score_before"].tolist() == pytest.approx(fitted().adapt().explain(later)["score_before"], abs=1e-6)
    assert np.polyfit(later["local"], found["task_head"], 1)[0] == pytest.approx(1.5, abs=0.4)


def test_the_gap_that_a_head_opens_is_closed_and_forecast():
    """A hundred rows measure a gap too roughly to show by themselves how far the head has moved it."""
    rows = pd.concat([task(100, seed, of_proxy=0.8, name=f"new-{seed}") for seed in range(200, 212)], ignore_index=True)
    sites = fitted().adapt_all(rows, verbose=False)
    later = task(3000, 300, of_proxy=0.8).drop(columns="site")
    opened = []
    left = []
    for site in sites.values():
        found = site.explain(later)
        selected = pd.DataFrame({"after": found["prediction"] == "yes"})
        selected["before"] = selected["after"] ^ found["changed"]
        gaps = selected.groupby(later["sex"]).mean().diff().iloc[1].abs()
        opened.append(gaps["before"])
        left.append(gaps["after"])
    assert np.mean(left) < 0.07 < 0.3 < np.mean(opened)
    assert (left < sites.summary["gap_high"]).sum() >= 11


def test_a_task_gets_no_head_without_labels_or_without_a_gap_to_measure():
    rows = task(200, 100, local=1.5)
    fair = fitted()
    one_group = rows[rows["sex"] == "f"]
    one_class = rows[rows["outcome"] == "yes"]
    for site in (
        fair.adapt(unlabelled=rows),
        fair.adapt(rows[:4], rows[4:]),
        fair.adapt(one_group),
        fair.adapt(one_class),
    ):
        assert not site.explain(rows)["task_head"].any()


def test_each_stored_weight_rests_on_five_labelled_rows():
    rows = task(400, 100, local=1.5)
    counts = [np.count_nonzero(weights_of(fitted().adapt(rows[:count], rows[100:]))) for count in (6, 9, 10, 15)]
    assert counts == [1, 1, 2, 3]

    day, night = (rows[rows["shift"] == shift] for shift in ("day", "night"))
    for count, has_weight in ((4, False), (5, True)):
        site = fitted().adapt(pd.concat([day[:100], night[:count]]))
        assert weights_of(site)[4:6].any() == has_weight


def test_a_head_does_not_hide_reversed_scores():
    rows = task(400, 100, local=2.5)
    with pytest.raises(InputError, match="scores"):
        fitted().adapt(rows.assign(risk=-rows["risk"]))


def test_a_head_is_the_same_among_other_tasks_and_is_kept_by_files_and_by_steering():
    site, later = adapted()
    rows = pd.concat([task(3300, 100, local=1.5)[:300], task(30, 101, name="small")], ignore_index=True)
    fitted().adapt_all(rows, verbose=False).save("sites")
    sites = load("sites")
    assert sites.predict_proba(later).tolist() == pytest.approx(site.predict_proba(later).tolist(), abs=1e-5)
    steered = sites.update(later[:500].assign(local=later["local"] + (later["sex"] == "m")), "May")
    assert steered.version != sites.version
    assert steered.explain(later)["task_head"].equals(sites.explain(later)["task_head"])


@pytest.mark.parametrize("target_type", TYPES)
def test_onnx_applies_the_head(target_type):
    onnxruntime = pytest.importorskip("onnxruntime")
    site, later = adapted(target_type)
    site.export_onnx("site.onnx")
    session = onnxruntime.InferenceSession("site.onnx")
    (scores,) = session.run(["score"], {one.name: later[one.name].to_numpy() for one in session.get_inputs()})
    expected = site.predict(later) if target_type == "continuous" else site.predict_proba(later)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.slow
def test_among_many_columns_the_head_reads_those_that_matter():
    def wards(rows, seed):
        return np.char.add("ward-", np.random.default_rng(seed).integers(100, size=rows).astype(str))

    data = earlier(**{f"ward_{seed}": wards(1800, seed) for seed in range(3)})
    rows = task(2300, 100, local=1.5).assign(**{f"ward_{seed}": wards(2300, seed) for seed in range(3)})
    fair = TaskCorrection("risk").fit(data, verbose=False)
    site = fair.adapt(rows[:300])
    assert len(weights_of(site)) == 65 < site.encode(rows).shape[1] / 4
    assert error(site, rows[300:]) < error(fair.adapt(), rows[300:]) - 0.05


@pytest.mark.slow
def test_a_trained_model_has_heads_too_and_its_checkpoint_keeps_their_prior():
    torch.manual_seed(0)
    model = DecisionPDFM(hidden=[8], inner_steps=0, backend="general")
    run = trainer(max_steps=50)
    run.fit(model, earlier())
    run.save_checkpoint("model.ckpt")
    rows = task(3300, 100, local=-1.5)
    site = DecisionPDFM.load_from_checkpoint("model.ckpt").adapt(rows[:300])
    assert error(site, rows[300:]) < error(model.adapt(), rows[300:]) - 0.05


def test_what_the_score_misses_at_every_task_alike_gives_no_head():
    table = helpers.sites((1000,) * 7)
    is_new = table["site"] == "site-0"
    fair = TaskCorrection("skill").fit(helpers.datamodule(table[~is_new], test_tasks=0), verbose=False)
    rows = table[is_new]
    assert fair.adapt(rows[:20], rows[20:500]).explain(rows[500:])["task_head"].abs().mean() < 0.05
