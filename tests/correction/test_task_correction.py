"""TaskCorrection, and the operating points that it shares with DecisionPDFM."""

import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit

from lightning_fairmeta import AdaptedModel, DecisionPDFM, EpisodicDataModule, TaskCorrection, load
from lightning_fairmeta.cli import main
from tests.correction.helpers import corrected, new_task, rates, shared, tasks
from tests.helpers import ROLES, datamodule, trainer

TABLE, NEW = tasks(), new_task(tilt=0.2)
HELD_OUT = NEW[2000:]
FLAGS = "--data.table sites.csv --data.task site --data.target outcome --data.positive yes --data.sensitive sex"


@pytest.fixture(scope="module")
def fair():
    return shared()


def adapted(model, rows=NEW):
    return model.adapt(rows[:20], rows[20:2000].drop(columns="outcome"))


def meta_trained(table=TABLE, **options):
    torch.manual_seed(0)
    model = DecisionPDFM(meta_lr=0.01, **options)
    trainer(max_steps=60).fit(model, datamodule(table, drop="risk", steps_per_epoch=60))
    return model


def gap_of(decisions, rows, criterion):
    by_label = decisions.groupby([rows.outcome, rows.sex]).mean().unstack()
    compared = {
        "demographic_parity": [decisions.groupby(rows.sex).mean()],
        "equal_opportunity": [by_label.loc["yes"]],
        "equalized_odds": [by_label.loc["yes"], by_label.loc["no"]],
    }
    return max(np.ptp(group_rates) for group_rates in compared[criterion])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": "abc"},
        {"groups": "abcd", "group_aware": True},
        {"criterion": "equal_opportunity", "group_aware": True},
        {"criterion": "equal_opportunity", "groups": "abc"},
        {"criterion": "equalized_odds"},
        {"criterion": "equalized_odds", "groups": "abcd", "group_aware": True},
    ],
    ids=str,
)
def test_a_new_task_gets_under_half_of_the_scores_own_gap(options):
    rows = new_task(30_000, groups=options.get("groups", "fm"))
    site = adapted(shared(**options), rows)
    rows = rows[2000:]
    needed = ["risk", "sex"] if options.get("group_aware") else ["skill", "proxy", "risk"]
    before = rows.risk > 0.5
    after = site.predict(rows[needed]) == "yes"
    criterion = options.get("criterion", "demographic_parity")
    assert isinstance(site, AdaptedModel)
    assert gap_of(after, rows, criterion) < gap_of(before, rows, criterion) / 2
    assert (after == (rows.outcome == "yes")).mean() > (before == (rows.outcome == "yes")).mean() - 0.06


def test_without_a_bound_it_keeps_the_scores_order_and_finds_its_calibration():
    scores = corrected(TABLE.assign(risk=TABLE.risk**3), max_gap=1).adapt().predict_proba(NEW.assign(risk=NEW.risk**3))
    assert (np.diff(scores.to_numpy()[NEW.risk.argsort()]) >= 0).all()
    assert (scores - NEW.risk).abs().mean() < 0.02


@pytest.mark.parametrize("scale", [lambda risk: 1e12 + 800 * logit(risk), lambda risk: 1 - 1e-9 * (1 - risk)])
def test_only_the_order_of_the_scores_matters(fair, scale):
    rows = NEW.assign(risk=scale(NEW.risk))
    site = adapted(corrected(TABLE.assign(risk=scale(TABLE.risk))), rows)
    assert (site.predict(rows) == adapted(fair).predict(NEW)).mean() > 0.99


def test_the_score_may_be_among_the_dropped_columns_and_named_as_typed(fair):
    other = corrected(TABLE, " Risk", data={"drop": "risk"})
    assert adapted(other).predict_proba(HELD_OUT).equals(adapted(fair).predict_proba(HELD_OUT))


def test_whole_points_with_many_ties_are_corrected_and_forecast_by_their_real_decisions():
    table, rows = (frame.assign(risk=(frame.risk * 12).round()) for frame in (TABLE, NEW))
    site = adapted(corrected(table, group_aware=True), rows)
    gap = np.ptp(rates(site, rows[2000:]))
    assert gap < 0.06 and gap < site.forecast(0.99).interval[1]


def test_labels_shift_the_score_unless_the_supports_were_balanced():
    table = pd.concat(tasks(1, base=base, seed=n).assign(site=n) for n, base in enumerate(np.linspace(-1.5, 1.5, 12)))
    rows = new_task(base=1.5)
    selected = [
        rates(
            corrected(table, max_gap=1, group_aware=True, data={"balance_classes": balanced}).adapt(rows[:60]), rows
        ).mean()
        for balanced in (False, True)
    ]
    assert selected[0] > 0.68 and selected[1] < 0.56


def test_nothing_is_learned_from_the_test_tasks():
    changed = TABLE.assign(risk=TABLE.risk.where(TABLE.site != "site-0", 1 - TABLE.risk))
    first, second = (adapted(corrected(table, data={"test_tasks": ["site-0"]})) for table in (TABLE, changed))
    assert first.predict_proba(HELD_OUT).equals(second.predict_proba(HELD_OUT))


@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_earlier_tasks_are_enough(count):
    site = adapted(corrected(tasks(count, 1500), data={"val_tasks": 0}))
    assert np.ptp(rates(site, HELD_OUT)) < site.forecast(0.99).interval[1] < 0.08


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("options", [{}, {"capacity": 0.2}, {"criterion": "equalized_odds"}], ids=str)
def test_a_handful_of_rows_leaves_the_usual_rule_nearly_as_it_is(rows, options):
    fair = shared(**options)
    site = fair.adapt(NEW[:rows])
    assert (site.predict(HELD_OUT) == fair.adapt().predict(HELD_OUT)).mean() > 0.96
    assert site.forecast().interval[1] > 0.05


# Operating points


@pytest.mark.parametrize(("make", "capacity"), [(shared, 0.2), (meta_trained, 0.7)])
def test_a_capacity_is_filled_at_a_task_whose_scores_are_higher_by_a_fixed_rule(make, capacity):
    rows = NEW[(NEW.risk > 0.3) | (NEW.index % 2 == 0)].reset_index(drop=True)
    site, rows = adapted(make(capacity=capacity), rows), rows[2000:]
    selected = site.predict(rows) == "yes"
    assert selected.mean() == pytest.approx(capacity, abs=0.02) and np.ptp(rates(site, rows)) < 0.04
    assert (rows.outcome[selected] == "yes").mean() > (rows.outcome[~selected] == "yes").mean() + 0.3
    assert (site.predict(rows[selected]) == "yes").all()


@pytest.mark.parametrize(
    ("make", "miss_cost", "chance"), [(meta_trained, 4, 0.2), (corrected, 0.5, 2 / 3), (corrected, "balanced", None)]
)
def test_a_miss_cost_moves_the_threshold_to_the_chance_that_it_implies(make, miss_cost, chance):
    table, rows = tasks(base=-1.5), new_task(base=-1.5)
    true = 1 / (1 + np.exp(1.5 - logit(rows.risk)))
    selected = make(table, miss_cost=miss_cost, max_gap=1).adapt().predict(rows) == "yes"
    assert (selected == (true > (chance or (table.outcome == "yes").mean()))).mean() > 0.97


def ratio(group_rates):
    return group_rates.min() / group_rates.max()


def test_a_ratio_is_kept_and_a_saved_model_is_judged_by_it():
    site = adapted(shared(min_ratio=0.8, capacity=0.2))
    kept = ratio(rates(site, HELD_OUT))
    assert 0.8 < kept < 0.99
    assert site.forecast().impact_ratio == pytest.approx(kept, abs=0.09)
    site.save("site")
    men_and_weak_women = HELD_OUT[(HELD_OUT.sex == "m") | (HELD_OUT.risk < 0.7)]
    assert load("site").evaluate(men_and_weak_women, max_gap=0.9).verdict == "not met"


@pytest.mark.parametrize(("make", "capacity"), [(corrected, 0.05), (meta_trained, 0.2), (corrected, 0.9)])
def test_with_an_adverse_label_the_ratios_of_both_decisions_are_kept(make, capacity):
    rows = new_task(60_000, tilt=0.2)
    site = make(min_ratio=0.8, capacity=capacity, adverse=True).adapt(rows[:20], rows[20:20_000])
    adverse_rates = rates(site, rows[20_000:])
    for group_rates in (adverse_rates, 1 - adverse_rates):
        # The bound is on the true ratio, and each group has 20,000 held-out rows to measure it.
        standard_error = ratio(group_rates) * np.sqrt(((1 - group_rates) / group_rates).sum() / 20_000)
        assert ratio(group_rates) > 0.8 - 2 * standard_error
    assert site.forecast().impact_ratio == pytest.approx(ratio(1 - adverse_rates), abs=0.06)


def test_one_and_eight_percent_searched_are_not_forecast_to_meet_a_ratio():
    def searches(rows):
        """With only two scores, no rule can search the same share of each group."""
        flagged = rows.groupby("sex").risk.rank(pct=True) > np.where(rows.sex == "f", 0.99, 0.92)
        outcome = np.where(flagged, "yes", rows.outcome.where(rows.index % 10 == 0, "no"))
        return rows.assign(risk=flagged.astype(float), outcome=outcome, skill=rows.index % 2, proxy=rows.index % 3)

    fair = corrected(searches(TABLE), min_ratio=0.8, adverse=True, data={"check": False})
    site = adapted(fair, searches(NEW))
    assert rates(site, searches(NEW)[2000:]).tolist() == pytest.approx([0.01, 0.08], abs=0.005)
    assert site.forecast().impact_ratio == pytest.approx(0.93, abs=0.02)
    assert site.forecast().chance_met < 0.01


def test_evidence_is_met_only_where_both_bounds_are():
    site = shared(min_ratio=0.9, capacity=0.1).adapt()
    tilted = new_task(40_000, tilt=0.3)
    evidence = site.evaluate(tilted, max_gap=0.2)
    assert evidence.interval[1] < 0.2 and evidence.impact_ratio_interval[1] < 0.9
    assert evidence.verdict == "not met"
    few = site.evaluate(tilted[:400], max_gap=0.2)
    assert few.interval[1] < 0.2 and few.verdict == "not enough evidence" and few.rows_needed > 400


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"capacity": 15}, "capacity=15 must be a share"),
        ({"capacity": 0}, "capacity=0 must be a share"),
        ({"capacity": "0.1"}, "capacity='0.1' must be a share"),
        ({"min_ratio": 80}, "For four fifths give 0.8"),
        ({"min_ratio": 0.8, "criterion": "equalized_odds"}, "equalized_odds does not compare"),
        ({"miss_cost": 0}, "would select nobody"),
        ({"miss_cost": -1}, "miss_cost must be a finite number"),
        ({"miss_cost": "balance"}, "Choose one of 'balanced'"),
        ({"max_gap": 5}, "For 5 points give 0.05"),
    ],
)
def test_a_wrong_operating_point_is_refused(options, said):
    with pytest.raises(ValueError, match=said):
        TaskCorrection("risk", **options)
    with pytest.raises(ValueError, match=said):
        DecisionPDFM(**options)


def test_a_checkpoint_keeps_its_operating_point():
    model, run = DecisionPDFM(capacity=np.float64(0.2), min_ratio=0.8, group_aware=True), trainer()
    run.fit(model, datamodule(TABLE))
    run.save_checkpoint("model.ckpt")
    restored = DecisionPDFM.load_from_checkpoint("model.ckpt", weights_only=True)
    assert adapted(restored).forecast() == adapted(model).forecast()
    with pytest.raises(ValueError, match="whose capacity is 0.2, but this model's is 0.3"):
        DecisionPDFM.load_from_checkpoint("model.ckpt", capacity=0.3)
    with pytest.warns(UserWarning, match="miss_cost=3.0 has no effect"):
        DecisionPDFM(capacity=0.2, miss_cost=3)


# Scores that cannot be used


def with_cell(rows, value):
    return rows.assign(risk=rows.risk.astype(object).mask(rows.index == 7, value))


BROKEN = {
    "'risk' is missing in 1 row, at index 7": lambda rows: with_cell(rows, None),
    "holds numbers, but also 'high', first at index 7. A score must be a number": lambda rows: with_cell(rows, "high"),
    "'risk' holds inf": lambda rows: rows.assign(risk=rows.risk.mask(rows.index == 7, np.inf)),
    "no column 'risk'": lambda rows: rows.drop(columns="risk"),
}


@pytest.mark.parametrize("said", BROKEN)
def test_a_score_that_is_missing_or_no_number_is_refused_wherever_it_comes(fair, said):
    for call in (corrected, fair.adapt, lambda rows: fair.adapt(unlabelled=rows), fair.adapt().predict):
        with pytest.raises(ValueError, match=said):
            call(BROKEN[said](TABLE))


@pytest.mark.parametrize(
    ("column", "scores", "said"),
    [
        ("risk", 0.5, "'risk' is constant: it is 0.5 in every row"),
        ("risk", -TABLE.risk, r"'risk' is reversed.*AUC 0\.1"),
        ("risk", np.where(TABLE.risk > 0.5, "high", "low"), "A score must be a number"),
        ("outcome", TABLE.risk, "is also the task, the label or the protected column"),
        (TABLE.risk, TABLE.risk, "must be the name of a column, but is a Series"),
    ],
)
def test_a_score_that_cannot_rank_is_refused(column, scores, said):
    with pytest.raises(ValueError, match=said):
        corrected(TABLE.assign(risk=scores), column)


@pytest.mark.parametrize("scores", [NEW.risk * 100, 0.5])
def test_a_new_tasks_score_that_is_unlike_the_earlier_ones_is_refused(fair, scores):
    with pytest.raises(ValueError, match="'risk'.*check=False"):
        fair.adapt(NEW.assign(risk=scores)[:60])


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="has not been fitted"):
        TaskCorrection("risk").adapt(NEW)
    with pytest.raises(ValueError, match="Give task= and target= and sensitive="):
        TaskCorrection("risk").fit(TABLE)
    items = EpisodicDataModule.from_dataset(torch.randn(4800, 2), TABLE.site, TABLE.outcome, TABLE.sex)
    with pytest.raises(ValueError, match="a data set has none"):
        TaskCorrection("risk").fit(items)


# Files and the shell


def with_trees(rows):
    """Hide the proxy in the size of a number of either sign, which no linear model finds."""
    return rows.drop(columns="skill").assign(proxy=(rows.proxy + 2) * np.where(rows.index % 2, 1, -1))


def test_a_correction_with_trees_and_its_models_are_saved_whole_without_a_pickle():
    rows = with_trees(NEW)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fair = corrected(with_trees(TABLE), min_ratio=0.9, miss_cost="balanced", adverse=True)
        fair.save("fair")
        site = adapted(load("fair"), rows)
        site.save("site")
    assert len(site.export().trees.leaves) and np.ptp(rates(site, rows[2000:])) < 0.05
    assert {path.suffix for path in Path().glob("*/*")} == {".json", ".safetensors"}
    for other in (adapted(fair, rows), load("site"), adapted(pickle.loads(pickle.dumps(fair)), rows)):
        assert other.predict_proba(rows).equals(site.predict_proba(rows)) and other.forecast() == site.forecast()
    traced = torch.jit.trace(site.export(), site.encode(rows[:3]))
    np.testing.assert_allclose(traced(site.encode(rows)).sigmoid(), site.predict_proba(rows), atol=1e-5)


def test_threads_adapt_as_one_would(fair):
    parts = [NEW[start : start + 300] for start in range(0, 2400, 300)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda rows: fair.adapt(rows).predict_proba(HELD_OUT), parts))
    assert all(fair.adapt(rows).predict_proba(HELD_OUT).equals(got) for rows, got in zip(parts, together, strict=True))


@pytest.mark.slow
def test_a_saved_correction_adapts_without_lightning(fair):
    fair.save("fair")
    NEW[:300].to_csv("rows.csv", index=False)
    code = "import sys, lightning_fairmeta as f; f.load('fair').adapt('rows.csv').forecast(); print(list(sys.modules))"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "'torch'" in modules and "pytorch_lightning" not in modules


def test_the_shell_gives_the_model_of_python(capsys):
    for name, rows in {"sites": TABLE, "labelled": NEW[:20], "unlabelled": NEW[20:2000], "new": HELD_OUT}.items():
        rows.to_csv(f"{name}.csv", index=False)
    main(f"correct {FLAGS} --score_column risk --capacity 0.3 --group_aware true --out fair".split())
    printed = capsys.readouterr().out
    fair = TaskCorrection("risk", capacity=0.3, group_aware=True).fit(EpisodicDataModule("sites.csv", **ROLES))
    assert "At a new task" in (outlook := capsys.readouterr().out) and outlook in printed
    without, with_it = (line.split()[-4:] for line in printed.splitlines()[3:5])
    assert float(without[0]) == pytest.approx(0.3, abs=0.04) and float(without[-1]) > 2 * float(with_it[-1])

    main(["adapt", "fair", "labelled.csv", "--unlabelled", "unlabelled.csv", "--out", "site"])
    site = fair.adapt("labelled.csv", "unlabelled.csv")
    assert str(site.forecast()) in capsys.readouterr().out
    main(["predict", "site", "new.csv", "--out", "predictions.csv"])
    np.testing.assert_allclose(pd.read_csv("predictions.csv")["score"], site.predict_proba("new.csv"))

    for command, said in [
        ("predict fair new.csv --out p.csv", "adapt first"),
        ("adapt fair new.csv --out fair", "is an input"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(command.split())
        assert said in capsys.readouterr().err
    assert isinstance(load("fair"), TaskCorrection)


def test_fit_in_the_shell_ends_with_the_outlook_once(capsys):
    TABLE.to_csv("sites.csv", index=False)
    options = "--model.miss_cost balanced --trainer.max_steps 2"
    main(f"fit {FLAGS} {options} --trainer.accelerator cpu --trainer.limit_val_batches 0".split())
    assert capsys.readouterr().out.count("\n2,000  ") == 1


@pytest.mark.parametrize("seed", range(4))
def test_the_gap_closes_where_sites_differ_in_their_mix_of_groups(seed):
    rng = np.random.default_rng(seed)

    def site(name, share_of_women, rows):
        woman = rng.random(rows) < share_of_women
        proxy = rng.normal(size=rows) + 0.55 * woman
        risk = 1.5 * rng.normal(size=rows) + 0.8 * proxy
        outcome = rng.random(rows) < 1 / (1 + np.exp(-risk))
        columns = {"proxy": proxy, "risk": risk, "size": rng.normal(), "outcome": outcome}
        return pd.DataFrame({"site": name, "sex": np.where(woman, "f", "m")} | columns)

    earlier = pd.concat([site(name, share, 1000) for name, share in enumerate(np.linspace(0.2, 0.8, 8))])
    data = EpisodicDataModule(earlier, task="site", target="outcome", sensitive="sex", seed=seed)
    fair = TaskCorrection("risk").fit(data, verbose=False)
    rows = site("new", 0.3, 43_000)
    assert (rows["risk"] > 0).groupby(rows["sex"]).mean().diff().abs().max() > 0.08
    assert fair.adapt(rows[:20], rows[20:3000]).evaluate(rows[3000:]).gap < 0.03
