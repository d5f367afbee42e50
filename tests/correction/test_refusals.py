"""A correction is useful, or refuses."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from torch import nn

from lightning_fairmeta import DecisionPDFM, TaskCorrection, load
from lightning_fairmeta.cli import main
from lightning_fairmeta.errors import InputError
from tests.correction.helpers import corrected, new_task, rates, shared, tasks
from tests.helpers import datamodule, trainer
from tests.label_types import helpers as typed

TABLE = tasks(6)
NEW = new_task(4000)


def without_proxy(rows=2400, shift=2.0, seed=0, cut=0.5):
    """Only the skill, which also gives the label, says anything of the group."""
    rng = np.random.default_rng(seed)
    man = rng.random(rows) < 0.5
    skill = rng.normal(size=rows) + shift * (man - 0.5)
    outcome = np.where(skill + 0.4 * rng.normal(size=rows) > cut, "yes", "no")
    sex = np.where(man, "m", "f")
    return pd.DataFrame({"site": np.arange(rows) % 6, "risk": skill, "sex": sex, "outcome": outcome})


def accuracy(model, rows, **options):
    return (model.adapt(unlabelled=rows, **options).predict(rows) == rows.outcome).mean()


# At fit


@pytest.mark.parametrize("options", [{}, {"miss_cost": 3}, {"capacity": 0.3}, {"min_ratio": 0.9}], ids=str)
def test_a_bound_that_only_a_useless_rule_could_keep_is_refused(options):
    with pytest.raises(InputError, match="group_aware=True.*(max_gap|min_ratio)=.*check=False"):
        corrected(without_proxy(), **options)


@pytest.mark.slow
def test_each_way_out_of_that_refusal_works():
    table = without_proxy()
    rows = without_proxy(seed=1).assign(site="new")
    constant = (rows.outcome == "no").mean()
    assert accuracy(corrected(table, group_aware=True), rows) > constant + 0.03
    assert accuracy(corrected(table, max_gap=0.7), rows) > constant + 0.25
    for unchecked in (
        corrected(table, data={"check": False}),
        TaskCorrection("risk").fit(datamodule(table), verbose=False, check=False),
    ):
        assert accuracy(unchecked, rows, check=False) < constant + 0.02


def test_so_it_is_for_classes():
    table = without_proxy()
    level = table.risk + np.random.default_rng(0).normal(size=len(table)) / 2
    table = table.assign(outcome=np.select([level < -1, level > 1], ["low", "high"], "mid"))
    table = table.assign(low=-table.risk - 1, high=table.risk - 1, mid=0.0)
    with pytest.raises(InputError, match="max_gap=0.02.*group_aware=True"):
        TaskCorrection(["low", "mid", "high"]).fit(typed.datamodule("multiclass", table), verbose=False)


def test_a_number_that_the_scores_hardly_predict_is_refused():
    table = without_proxy(12_000, shift=0)
    table = table.assign(outcome=0.06 * table.risk + np.random.default_rng(1).normal(size=len(table)))
    with pytest.raises(InputError, match="even without the bound.*nearly constant"):
        TaskCorrection("risk", group_aware=True).fit(typed.datamodule("continuous", table, test_tasks=0), verbose=False)


def test_an_amount_that_is_always_positive_is_predicted_so_and_keeps_its_bound():
    def amounts(rows):
        level = 1.5 * rows.skill + rows.proxy
        return rows.assign(risk=np.exp(level / 2), outcome=np.exp(level / 2 + rows.index % 3 / 4))

    fair = TaskCorrection("risk", group_aware=True).fit(typed.datamodule("continuous", amounts(TABLE)), verbose=False)
    predictions = fair.adapt(unlabelled=amounts(NEW)).predict(amounts(NEW))
    labels = amounts(TABLE).outcome
    assert labels.min() / 2 < predictions.min() < labels.quantile(0.01)
    assert predictions.min() not in labels.to_numpy()
    assert np.ptp(predictions.groupby(NEW.sex).mean()) < 0.03 * amounts(TABLE).outcome.std()


def rare_label(rows=1000, count=6, seed=0):
    """About 5% of the rows are positive, and hardly any is likelier to be than not."""
    table = tasks(count, rows, seed=seed)
    risk = expit(0.8 * table.skill + 0.3 * table.proxy - 3.4)
    positive = np.random.default_rng(seed).random(len(table)) < risk
    return table.assign(risk=risk, outcome=np.where(positive, "yes", "no"))


def test_a_rare_label_is_refused_until_it_has_a_cost_or_a_capacity():
    table = rare_label()
    with pytest.raises(InputError, match="miss_cost.*capacity"):
        corrected(table, group_aware=True)
    for options in ({"miss_cost": "balanced"}, {"capacity": 0.1}):
        assert rates(corrected(table, group_aware=True, **options).adapt(), table).min() > 0.05


def test_a_cost_that_asks_for_few_rows_is_not_refused():
    assert 0.01 < rates(corrected(TABLE, miss_cost=0.15, group_aware=True).adapt(), NEW).mean() < 0.2


def test_decision_pdfm_refuses_a_rare_label_before_training_unless_trees_predict_it():
    table = rare_label().drop(columns="risk")
    run = trainer()
    with pytest.raises(InputError, match="miss_cost.*capacity"):
        run.fit(DecisionPDFM(), datamodule(table))
    assert run.global_step == 0
    # No linear model finds both tails.
    table = table.assign(outcome=np.where(table.skill.abs() > 2, "yes", "no"))
    trainer().fit(DecisionPDFM(group_aware=True), datamodule(table))


def test_a_refused_training_keeps_its_checkpoint_which_resumes_with_a_looser_bound():
    table = without_proxy()
    rows = without_proxy(seed=1).assign(site="new")
    refused = DecisionPDFM(meta_lr=0.01)
    keep = ModelCheckpoint(".", filename="kept")
    run = trainer(max_steps=50, enable_checkpointing=True, callbacks=[keep])
    with pytest.raises(InputError, match="group_aware=True.*max_gap=0.02"):
        run.fit(refused, datamodule(table, steps_per_epoch=50))
    for model in (refused, DecisionPDFM.load_from_checkpoint("kept.ckpt")):
        with pytest.raises(InputError, match="group_aware=True.*max_gap=0.02"):
            model.adapt(rows)
        assert accuracy(model, rows, check=False) < 0.7

    looser = DecisionPDFM(max_gap=0.7, meta_lr=0.01)
    trainer(max_steps=50).fit(looser, datamodule(table, steps_per_epoch=50), ckpt_path="kept.ckpt")
    torch.testing.assert_close(looser.network.state_dict(), refused.network.state_dict())
    assert accuracy(looser, rows) > 0.85


@pytest.mark.slow
def test_in_the_shell_too_it_resumes_with_a_looser_bound():
    without_proxy().to_csv("sites.csv", index=False)
    fit = "fit --data.table sites.csv --data.task site --data.target outcome --data.sensitive sex --model.meta_lr 0.01"
    fit += " --trainer.accelerator cpu --trainer.limit_val_batches 0 --trainer.max_steps"
    with pytest.raises(SystemExit, match="2"):
        main(f"{fit} 50".split())
    (refused,) = Path().rglob("*.ckpt")
    main(f"{fit} 51 --model.max_gap 0.7 --ckpt_path {refused}".split())
    (resumed,) = Path().rglob("*step=51.ckpt")
    rows = without_proxy(seed=1).assign(site="new")
    assert accuracy(DecisionPDFM.load_from_checkpoint(resumed), rows) > 0.85


def test_a_network_that_has_learned_nothing_is_refused_only_after_some_training():
    table = rare_label(300).drop(columns="risk")
    trainer(fast_dev_run=True).fit(DecisionPDFM(network=nn.Linear(2, 1)), datamodule(table))
    with pytest.raises(InputError, match="even without the bound.*miss_cost"):
        trainer(max_steps=50).fit(DecisionPDFM(network=nn.Linear(2, 1)), datamodule(table, steps_per_epoch=50))


def test_a_gap_that_ties_keep_open_is_refused():
    with pytest.raises(InputError, match="leaves a mean gap.*finer score"):
        corrected(TABLE.assign(risk=TABLE.risk > 0.5), group_aware=True)


def forests_own_scores(table):
    features = table[["skill", "proxy"]]
    return RandomForestClassifier(30, random_state=0).fit(features, table.outcome).predict_proba(features)[:, 1]


def shuffled_within_sites(table):
    """Only the sites' levels, which differ, still go with the label."""
    table = pd.concat(tasks(1, base=base, seed=site).assign(site=site) for site, base in enumerate([-2, -1, 0, 1, 2]))
    return table.assign(risk=np.random.default_rng(0).normal(size=len(table)) + table.site)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda table: table.assign(risk=table.risk.to_numpy()[::-1]), "no better than chance"),
        (shuffled_within_sites, "no better than chance"),
        (lambda table: table.assign(risk=forests_own_scores(table)), "almost perfectly"),
        (lambda table: table.assign(risk=table.risk.mask(table.site == "site-3", 1 - table.risk)), "at 'site-3'"),
    ],
)
def test_a_score_that_is_no_honest_models_is_refused(spoil, said):
    with pytest.raises(InputError, match=f"'risk'.*{said}.*check=False"):
        corrected(spoil(TABLE), group_aware=True)


@pytest.mark.parametrize("names", [["high", "mid", "low"], ["P(Mid)", "P(Low)", "P(High)"]])
def test_columns_that_are_named_for_the_classes_are_matched_by_name(names):
    def renamed(table):
        return table.rename(
            columns={f"p_{own}": name for name in names for own in typed.CLASSES if own in name.lower()}
        )

    data = typed.datamodule("multiclass", renamed(typed.sites("multiclass", (200,) * 8, scored=True)))
    site = TaskCorrection(names, max_gap=1, group_aware=True).fit(data, verbose=False).adapt()
    rows = typed.new_site("multiclass", 1000, scored=True)
    likeliest = rows[["p_high", "p_low", "p_mid"]].idxmax(axis=1).str[2:]
    assert (site.predict(renamed(rows)) == likeliest).mean() > 0.95


def test_other_columns_in_another_order_than_the_classes_are_refused():
    table = typed.sites("multiclass", (200,) * 8, scored=True).rename(columns={"p_high": "a", "p_low": "b"})
    with pytest.raises(InputError, match="fit them better as 'a', 'b', 'p_mid'"):
        TaskCorrection(["a", "p_mid", "b"]).fit(typed.datamodule("multiclass", table), verbose=False)


# At a new task


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (NEW.assign(risk=1 - NEW.risk)[:40], "reversed"),
        (NEW.assign(outcome=NEW.outcome.map({"yes": "no", "no": "yes"}))[:40], "reversed"),
        (NEW.assign(risk=NEW.risk.to_numpy()[::-1])[:1000], "no better than chance"),
    ],
)
def test_labels_that_contradict_the_scores_are_refused(rows, said):
    with pytest.raises(InputError, match=f"{said}.*check=False"):
        shared().adapt(rows)
    with pytest.raises(InputError, match=f"At 'new'.*{said}"):
        shared().adapt_all(pd.concat([NEW[2000:].assign(site="sound"), rows]), verbose=False)
    assert shared().adapt(rows, check=False).predict(NEW).nunique() == 2


@pytest.mark.parametrize("target_type", typed.TYPES)
def test_so_they_are_for_classes_and_numbers(target_type):
    rows = typed.new_site(target_type, 60, scored=True)
    opposite = (
        rows.outcome.replace({"low": "high", "high": "low"}) if target_type == "multiclass" else 1e5 - rows.outcome
    )
    with pytest.raises(InputError, match="reversed"):
        typed.fitted(target_type, "TaskCorrection").adapt(rows.assign(outcome=opposite))


def test_sound_tasks_of_any_size_are_not_refused():
    sizes = np.resize([1, 2, 5, 8, 12, 20, 50], 700)
    rows = new_task(sizes.sum(), seed=4).assign(site=np.arange(700).repeat(sizes))
    assert len(shared(group_aware=True).adapt_all(rows, verbose=False)) == 700


def test_a_task_at_which_nobody_would_be_selected_is_refused():
    fair = shared(group_aware=True, max_gap=1)
    with pytest.raises(InputError, match="select none.*miss_cost.*capacity"):
        fair.adapt(unlabelled=NEW[NEW.risk < 0.45])


def test_a_task_at_which_the_bound_would_ruin_the_decisions_is_refused():
    fair = corrected(without_proxy(cut=0), capacity=0.5, data={"check": False})
    rows = without_proxy(shift=1.0, seed=1, cut=0).assign(site="new")
    with pytest.raises(InputError, match="worse than a constant.*group_aware=True"):
        fair.adapt(unlabelled=rows)


@pytest.mark.parametrize("spellings", [{"f": "female", "m": "male"}, {"m": "male"}], ids=str)
def test_groups_that_are_spelled_another_way_are_refused(spellings):
    respelled = NEW[:300].replace({"sex": spellings})
    with pytest.raises(InputError, match="'male'.*'f', 'm'"):
        shared().adapt(unlabelled=respelled)
    with pytest.raises(InputError, match="at 'new'.*'male'"):
        shared().adapt_all(pd.concat([NEW[300:].assign(site="sound"), respelled]), verbose=False)


def test_a_task_without_any_group_is_refused():
    with pytest.raises(InputError, match="'sex' is empty.*check=False"):
        shared().adapt(unlabelled=NEW[:300].assign(sex=None))


def test_rows_of_several_tasks_do_not_share_one_model():
    rows = NEW.assign(site=NEW.index % 2)
    with pytest.raises(InputError, match="2 tasks.*adapt_all"):
        shared().adapt(unlabelled=rows)
    assert shared().adapt(unlabelled=rows.drop(columns="site")).forecast().rows == len(rows)


def test_no_forecast_leaves_out_a_third_group():
    rows = NEW.assign(sex=NEW.sex.mask((NEW.risk < 0.2) & (NEW.index % 2 == 0), "nonbinary"))
    with pytest.warns(UserWarning, match="training did not see"):
        shared().adapt(unlabelled=rows).save("site")
    with pytest.raises(InputError, match="would leave out"):
        load("site").forecast()
    summary = shared().adapt_all(pd.concat([rows, NEW.assign(site="sound")]), verbose=False).summary
    assert summary.chance_met.isna().tolist() == summary.likely_gap.isna().tolist() == [True, False]
    assert "nonbinary" not in Path("site/model.json").read_text()


def test_the_summary_says_where_the_bound_is_unlikely_to_be_met():
    rows = tasks(3, 300, seed=5).replace("site-", "new-", regex=True)
    strict, usual = (shared(group_aware=True, max_gap=gap).adapt_all(rows, verbose=False) for gap in (0.0, 1))
    assert strict.summary.chance_met.max() < 0.02
    assert "3 with cautions" in repr(strict)
    assert "0 with cautions" in repr(usual)


@pytest.mark.filterwarnings("error")
def test_ordinary_rows_adapt_without_a_warning():
    blanks = NEW[:500].assign(outcome=NEW.outcome[:20], sex=NEW.sex[3:])
    for given in [(None, NEW), (blanks,), (NEW[NEW.outcome == "no"][:20], NEW[100:]), (TABLE[:400],)]:
        shared().adapt(*given)


@pytest.mark.parametrize("labelled", [0, 2000])
def test_a_bound_that_ruins_useful_scores_at_a_new_task_is_refused(labelled):
    rng = np.random.default_rng(0)
    man = NEW.sex == "m"
    risk = expit(NEW.skill + 2.5 * (man - 0.5))
    outcome = np.where(rng.random(len(NEW)) < risk, "yes", "no")
    rows = NEW.assign(proxy=rng.permutation(NEW.proxy), risk=risk, outcome=outcome)
    with pytest.raises(InputError, match="max_gap=0.02 .* than a constant.*group_aware=True"):
        shared().adapt(rows[:labelled], unlabelled=rows[labelled:])


@pytest.mark.parametrize("method", ["adapt", "adapt_all"])
@pytest.mark.parametrize(
    ("risk", "fault"), [(1 - NEW.risk, "reversed"), (NEW.risk.to_numpy()[::-1], "no better than chance")]
)
def test_labels_among_unlabelled_rows_expose_a_broken_score(method, risk, fault):
    rows = NEW.assign(risk=risk)
    with pytest.raises(InputError, match=f"unlabelled rows .* {fault}"):
        getattr(shared(), method)(rows[:3], unlabelled=rows[3:])


@pytest.mark.parametrize(
    "outcome", [NEW.outcome, "no", "pending", None, NEW.outcome.where(NEW.index < 100, "no")], ids=range(5)
)
def test_labels_or_placeholders_among_unlabelled_rows_change_nothing(outcome):
    def scores(unlabelled):
        return shared().adapt(NEW[:20], unlabelled=unlabelled[20:]).predict_proba(NEW)

    assert np.array_equal(scores(NEW.assign(outcome=outcome)), scores(NEW.drop(columns="outcome")))


def test_a_rule_that_is_constant_within_each_task_is_described_so():
    rng = np.random.default_rng(0)
    logits = np.where(TABLE.site < "site-2", 2.5, -2.5) + 0.3 * TABLE.skill
    table = TABLE.assign(risk=expit(logits), outcome=np.where(rng.random(len(TABLE)) < expit(logits), "yes", "no"))
    with pytest.raises(InputError, match="nearly constant within each task"):
        corrected(table)
