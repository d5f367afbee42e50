"""DecisionPDFM. The parts of its correction are tested in `tests.correction`."""

import copy
import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn import metrics as fairlearn
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint

from lightning_fairmeta import DecisionPDFM
from tests.helpers import assert_same_state, datamodule, random_episodes, sites, trainer

GAPS = {
    "demographic_parity": fairlearn.demographic_parity_difference,
    "equal_opportunity": fairlearn.equal_opportunity_difference,
    "equalized_odds": fairlearn.equalized_odds_difference,
}


def fitted(table, steps=100, **options):
    torch.manual_seed(0)
    model = DecisionPDFM(meta_lr=0.01, **options)
    trainer(max_steps=steps).fit(model, datamodule(table, steps_per_epoch=100))
    return model


def gap_of(site, rows, criterion="demographic_parity"):
    return GAPS[criterion](rows.outcome == "yes", site.predict(rows) == "yes", sensitive_features=rows.sex)


@cache
def site_of(groups, **options):
    """Give a model of a new site, and that site's rows."""
    table, new = sites((1000,) * 8, groups=groups), sites((12_000,), seed=1, groups=groups)
    return fitted(table, **options).adapt(new[:20], new[20:2000]), new


@pytest.mark.parametrize("criterion", GAPS)
@pytest.mark.parametrize(("groups", "group_aware"), [("fm", False), ("fm", True), ("abc", False)])
def test_a_new_task_gets_under_half_of_the_gap_without_the_constraint(criterion, groups, group_aware):
    fair, new = site_of(groups, group_aware=group_aware, criterion=criterion)
    free, _ = site_of(groups, group_aware=group_aware, max_gap=1)
    assert gap_of(fair, new[2000:], criterion) < gap_of(free, new[2000:], criterion) / 2
    assert fair.evaluate(new[2000:]).balanced_accuracy > 0.7


@pytest.mark.slow
def test_a_looser_bound_is_used_and_kept():
    table, new = sites((1000,) * 8), sites((12_000,), seed=1)
    tight, loose = (fitted(table, max_gap=gap).adapt(new[:20], new[20:5000]) for gap in (0.02, 0.15))
    assert gap_of(tight, new[5000:]) < 0.035
    assert 0.09 < gap_of(loose, new[5000:]) < 0.165
    assert loose.evaluate(new[5000:]).accuracy > tight.evaluate(new[5000:]).accuracy


def tilted(table, tilts):
    tilt = table.site.str[5:].astype(int).map(dict(enumerate(tilts)))
    return table.assign(skill=table.skill + tilt * np.where(table.sex == "m", 0.5, -0.5))


@pytest.mark.parametrize("criterion", ["equal_opportunity", "equalized_odds"])
@pytest.mark.slow
def test_rows_without_labels_narrow_a_gap_that_depends_on_labels(criterion):
    model = fitted(tilted(sites((600,) * 10), np.linspace(-0.3, 0.3, 10)), criterion=criterion)
    new = tilted(sites((12_000,), seed=1), [0.6])
    few, many = model.adapt(new[:20]), model.adapt(new[:20], new[20:4000].drop(columns="outcome"))
    assert gap_of(many, new[4000:], criterion) < 0.8 * gap_of(few, new[4000:], criterion)


def test_a_tasks_own_rows_count_as_far_as_there_are_enough_of_them():
    model = fitted(tilted(sites((600,) * 10), np.linspace(-0.3, 0.3, 10)))
    new = tilted(sites((12_000,), seed=1), [0.6])
    few, many = model.adapt(new[:20]), model.adapt(new[:20], new[20:4000])
    moves = [(site.export().multipliers - model.multipliers).abs().item() for site in (few, many)]
    assert moves[0] < moves[1] / 2
    assert (
        gap_of(many, new[4000:]) < 0.06 < 0.12 < gap_of(few, new[4000:])
    )  # sampling alone gives the first a deviation of .02


@pytest.mark.slow
def test_nothing_is_learned_from_the_test_tasks_or_from_unlabelled_rows_labels():
    table, split = sites(), {"test_tasks": ["site-0"], "unlabelled": 0.5}
    (draw,) = datamodule(table, **split).predict_dataloader().batches[0]
    changed = table.assign(skill=table.skill.where(table.site != "site-0", 9.0))
    models = [DecisionPDFM(), DecisionPDFM()]
    for model, rows in zip(models, (table, changed), strict=True):
        torch.manual_seed(0)
        trainer(max_steps=55).fit(model, datamodule(rows, **split))
    assert_same_state(*models)
    assert not {*draw.unlabelled} & {*draw.scored, *draw.support}
    unlabelled = datamodule(table, **split).predict_dataloader().unlabelled(0)
    assert unlabelled.targets.isnan().all()


def test_it_is_not_tested_on_the_tasks_that_tuned_it():
    model = DecisionPDFM()
    trainer().fit(model, datamodule(val_tasks=["site-1"]))
    with pytest.raises(ValueError, match="learned from the test tasks 'site-1'"):
        trainer().test(model, datamodule(test_tasks=["site-1"]))


def test_training_rows_are_not_tested_under_another_column_or_name_but_new_rows_are():
    model = DecisionPDFM()
    trainer().fit(model, datamodule())
    regions = sites().assign(region=np.arange(720) % 5)
    renamed = sites().assign(site=lambda rows: "new " + rows["site"])
    for data in (datamodule(regions, task="region"), datamodule(renamed, test_tasks=5, val_tasks=0)):
        with pytest.raises(ValueError, match="learned from the test tasks"):
            trainer().test(model, data)
    new_rows = sites(seed=9).rename(columns={"site": "region"}).assign(region=lambda rows: "new " + rows["region"])
    assert trainer().test(model, datamodule(new_rows, task="region"))[0]["test/accuracy"] > 0


def test_a_model_that_cannot_tell_its_rows_refuses_tasks_of_another_column():
    alike = sites().round(0)
    model = DecisionPDFM()
    trainer().fit(model, datamodule(alike))
    with pytest.raises(ValueError, match="cannot tell whether it learned from these rows"):
        trainer().test(model, datamodule(alike.assign(region=np.arange(720) % 5), task="region"))


@pytest.mark.parametrize("val_tasks", [0, 1])
def test_each_checkpoint_predicts_as_the_module_did_when_it_was_saved(val_tasks):
    table, expected = sites(), {}

    def record(run, model, *_):
        if run.global_step % 35 == 0:
            expected[run.global_step] = model.adapt(table[:20]).predict_proba(table[:90])

    keep = ModelCheckpoint(".", filename="{step}", every_n_train_steps=35, save_top_k=-1)
    run = trainer(max_steps=70, enable_checkpointing=True, callbacks=[LambdaCallback(on_train_batch_end=record), keep])
    run.fit(DecisionPDFM(meta_lr=0.01), datamodule(table, val_tasks=val_tasks, steps_per_epoch=200))
    assert not expected[35].equals(expected[70])
    for step, scores in expected.items():
        restored = DecisionPDFM.load_from_checkpoint(f"step={step}.ckpt")
        assert restored.multipliers.abs() > 0
        pd.testing.assert_series_equal(restored.adapt(table[:20]).predict_proba(table[:90]), scores)


@pytest.mark.parametrize("options", [{"precision": "64-true"}, {"precision": "bf16-mixed"}], ids=str)
def test_backends_and_precisions_agree(options):
    scores = []
    for backend, chosen in (("fused", {}), ("general", options)):
        torch.manual_seed(0)
        model, run = DecisionPDFM(backend=backend, inner_steps=5), trainer(**chosen)
        run.fit(model, datamodule())
        scores.append(pd.concat(run.predict(model, datamodule()))["score"])
    np.testing.assert_allclose(*scores, atol=0.03)


def test_a_state_dict_or_a_copy_that_is_taken_during_a_fit_is_that_steps_model_and_changes_nothing():
    table = sites()
    taken = {}

    def read(run, model, *_):
        if run.global_step == 20:
            taken["copy"] = copy.deepcopy(model)
            taken["tensors"] = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            taken["scores"] = model.adapt(table[:20]).predict_proba(table[:90])

    models = []
    for callbacks in ([], [LambdaCallback(on_train_batch_end=read)]):
        torch.manual_seed(0)
        models.append(DecisionPDFM(meta_lr=0.01))
        trainer(max_steps=25, callbacks=callbacks).fit(models[-1], datamodule(table, steps_per_epoch=100))
    assert_same_state(*models)
    models[0].load_state_dict(taken["tensors"])
    for model in (taken["copy"], models[0]):
        assert model.adapt(table[:20]).predict_proba(table[:90]).equals(taken["scores"])


def test_a_plain_loader_is_refused():
    with pytest.raises(ValueError, match="needs an EpisodicDataModule"):
        trainer().fit(DecisionPDFM(), iter([random_episodes()]))


@pytest.mark.slow
def test_a_task_whose_proxy_points_the_other_way_gets_no_wider_gap():
    table, new = sites((1000,) * 8), sites((12_000,), seed=1)
    new = new.assign(proxy=1 - new.proxy, skill=new.skill + (new.sex == "m"))
    fair, free = (fitted(table, max_gap=gap).adapt(new[:20], new[20:4000]) for gap in (0.02, 1))
    assert gap_of(fair, new[4000:]) < gap_of(free, new[4000:]) / 2


def test_a_gap_that_cannot_be_closed_is_reported_and_costs_no_accuracy_in_vain():
    new = sites((6000,), seed=1)
    new = new.assign(proxy=0.5, skill=new.skill + 1.5 * (new.sex == "m") - 0.75)
    new = new.assign(outcome=np.where(new.skill > 0, "yes", "no"))
    with pytest.warns(UserWarning, match="chance that the gap is at most 0.02 is under"):
        site = fitted(sites((1000,) * 8)).adapt(new[:20], new[20:3000], check=False)
    assert site.evaluate(new[3000:]).accuracy > 0.8


def figure_in(caught, before):
    (figure,) = re.findall(rf"{before} (0\.\d+)", " ".join(str(one.message) for one in caught))
    return float(figure)


def test_fit_is_refused_where_the_mean_gap_of_its_tasks_stays_open():
    # Only a linear model of the group is fitted among so many groups, and it cannot see this proxy.
    table = sites((1100,) * 8, groups="abcdefghijk")
    table = table.assign(proxy=(table.proxy + 2) * np.where(table.index % 2, 1, -1))
    with pytest.raises(ValueError, match="leaves a mean gap"):
        fitted(table)


@pytest.mark.slow
def test_fit_says_when_the_gap_costs_much_accuracy_and_its_advice_helps():
    table = tilted(sites((600,) * 8), [0.8] * 8)
    noise = np.random.default_rng(1).normal(size=(2, len(table)))
    table = table.assign(outcome=np.where(table.skill + noise[0] / 2 > 0, "yes", "no"), proxy=table.proxy + noise[1])
    with pytest.warns(UserWarning, match="in accuracy.*group_aware=True") as caught:
        blind = fitted(table)
    models = blind, fitted(table, max_gap=1), fitted(table, group_aware=True)
    tasks = datamodule(table).describe().query("split != 'test'")["task"]
    learned_from = [table[table.site == task] for task in tasks]
    blind, free, aware = (
        np.mean([model.adapt(rows[:10], rows[10:]).predict(rows) == rows.outcome for rows in learned_from])
        for model in models
    )
    # The figure is printed to two places, and 3,600 rows measure a difference in accuracy to about .01.
    assert figure_in(caught, "about") == pytest.approx(free - blind, abs=0.02)
    assert aware > blind + 0.05


@pytest.mark.parametrize("group_aware", [pytest.param(False, marks=pytest.mark.slow), True])
def test_many_rare_groups_get_a_smaller_gap(group_aware):
    table, new = sites((300,) * 12, groups="abcdefgh"), sites((20_000,), seed=1, groups="abcdefgh")
    fair, free = (fitted(table, max_gap=gap, group_aware=group_aware).adapt(new[:20], new[20:520]) for gap in (0.02, 1))
    assert gap_of(fair, new[520:]) < gap_of(free, new[520:]) / 2


def test_a_second_fit_without_validation_tasks_counts():
    model, flipped = fitted(sites()), sites().assign(skill=lambda table: -table.skill)
    trainer(max_steps=150).fit(model, datamodule(flipped, val_tasks=0, steps_per_epoch=150))
    assert model.adapt(flipped[:20]).evaluate(flipped[20:]).accuracy > 0.75
