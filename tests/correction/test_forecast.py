"""The forecast, against true gaps that a simulation knows."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logit, ndtr

from lightning_fairmeta import PDFM, DecisionPDFM, load
from tests.correction.helpers import corrected, new_task, rates, shared, task, tasks
from tests.helpers import datamodule, trainer

ROWS = (0, 200, 2000)


@pytest.fixture(scope="module")
def fair():
    return corrected(tasks(30), max_gap=0.05)


def true_gap(site, population):
    return np.ptp(rates(site, population))


def simulate(fits, tasks_of_a_fit, **options):
    """Give (gap, low, high, chance, true gap) for each of ``ROWS`` and each new task. Tasks differ in every way."""
    rng, found = np.random.default_rng(0), {rows: [] for rows in ROWS}

    def population():
        return {"tilt": rng.normal() * 0.2, "share": rng.uniform(0.3, 0.7), "base": rng.normal() * 0.3}

    for _ in range(fits):
        table = [task(rng, 400, f"site-{number}", **population()) for number in range(30)]
        fair = corrected(pd.concat(table, ignore_index=True), max_gap=0.05, **options)
        for _ in range(tasks_of_a_fit):
            rows = task(rng, 42_020, **population())
            for count in ROWS:
                site = fair.adapt(rows[:20], rows[20 : 20 + count])
                forecast = site.forecast()
                # 40,000 rows give the true gap to within .005.
                found[count].append(
                    [forecast.gap, *forecast.interval, forecast.chance_met, true_gap(site, rows[2020:])]
                )
    return {rows: np.array(figures).T for rows, figures in found.items()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
def test_the_forecast_covers_true_gaps_at_its_rate_and_narrows_with_rows():
    widths = []
    for _, low, high, chance, true in simulate(15, 20).values():
        assert 0.86 <= np.mean((low <= true) & (true <= high)) <= 0.95
        assert chance.mean() == pytest.approx(np.mean(true <= 0.05), abs=0.07)
        widths.append(np.mean(high - low))
    assert widths[0] > 1.2 * widths[1] > 2 * widths[2]


def test_with_many_rows_the_forecast_is_the_sampling_error_of_their_gap():
    rows = new_task(8000, tilt=0.3)
    site = corrected(tasks(spread=0.5), max_gap=0.01, group_aware=True).adapt(unlabelled=rows)
    own, forecast = rates(site, rows), site.forecast(0.8)
    error, gap = np.sqrt((own * (1 - own) / rows.sex.value_counts()).sum()), own.diff().iloc[1]
    assert forecast.chance_met == pytest.approx(ndtr((0.01 - gap) / error) - ndtr((-0.01 - gap) / error), abs=0.03)
    assert forecast.interval[1] == pytest.approx(1.645 * error, rel=0.1)
    assert forecast.interval[0] < forecast.gap < forecast.interval[1] < site.forecast(0.99).interval[1]
    assert forecast.impact_ratio == pytest.approx(1 - forecast.gap / own.mean(), abs=0.002)


@pytest.mark.slow
def test_the_rows_that_it_asks_for_raise_the_chance_that_far(fair):
    rng, before, after = np.random.default_rng(2), [], []
    for _ in range(12):
        rows = task(rng, 8000, tilt=rng.normal() * 0.15)
        before.append(forecast := fair.adapt(rows[:20], rows[20:100]).forecast())
        after.append(fair.adapt(rows[:20], rows[20 : 100 + forecast.unlabelled_needed]).forecast().chance_met)
    assert max(forecast.chance_met for forecast in before) < 0.8
    assert np.mean(after) == pytest.approx(0.9, abs=0.025)
    assert f"{forecast.unlabelled_needed:,}" in str(forecast)
    assert fair.adapt(rows[:20], rows[20:]).forecast(0.8).unlabelled_needed == 0


@pytest.mark.parametrize("options", [{"max_gap": 0.0}, {"criterion": "equal_opportunity", "max_gap": 0.005}], ids=str)
def test_no_number_of_unlabelled_rows_meets_an_exact_bound_or_replaces_labels(options):
    rows = new_task(500)
    forecast = shared(group_aware=True, **options).adapt(rows[:20], rows[20:]).forecast()
    assert forecast.unlabelled_needed is None


@pytest.mark.parametrize(
    ("named", "rows"),
    [
        ("gap", lambda: new_task(2000, tilt=2.0)),
        ("mix of groups", lambda: new_task(2000, share=0.1)),
        ("share of high scores", lambda: new_task(2000).assign(risk=lambda rows: rows.risk * 0.6)),
        ("rate of positive labels", lambda: new_task(2000, base=-3.0)),
    ],
)
def test_it_warns_where_the_rows_contradict_its_assumption(fair, named, rows):
    labelled = 200 * ("labels" in named)
    site = fair.adapt(rows()[:labelled], rows()[labelled:])
    with pytest.warns(UserWarning, match=f"unlike the earlier ones in .*{named}"):
        forecast = site.forecast()
    assert forecast.cautions[0] in str(forecast)


def test_ordinary_tasks_seldom_get_a_caution(fair):
    rows = tasks(100, 500, seed=3)
    rows["site"] = "new-" + rows.site
    labelled = rows.index % 500 < 20
    sites = fair.adapt_all(rows[labelled], rows[~labelled], verbose=False)
    assert sites.summary.cautions.astype(bool).sum() <= 3


def test_a_small_gap_that_says_little_is_never_forecast_in_silence():
    unchecked = corrected(tasks(base=-5.5, rows=1000), group_aware=True, data={"check": False})
    rare = unchecked.adapt(unlabelled=new_task(1000, base=-5.5), check=False)
    with pytest.warns(UserWarning, match="nearly constant"):
        assert rare.forecast().chance_met > 0.5
    rows = new_task(3000, groups="abc")
    three = shared(groups="abc")
    with pytest.warns(UserWarning, match="No row is of 'c'"):
        lacking = three.adapt(unlabelled=rows[rows.sex != "c"]).forecast()
    assert lacking.interval[1] > three.adapt(unlabelled=rows).forecast().interval[1]


@pytest.mark.slow
def test_the_outlook_is_what_adapting_then_gives(fair):
    lines = fair.fitted[1].correction.forecaster().outlook().splitlines()[2:]
    rng, free = np.random.default_rng(4), corrected(tasks(30), max_gap=1).adapt()
    for line, count in zip(lines, (20, 200, 2000), strict=True):
        rows, gap, _, _, _, chance, cost = line.replace("%", "e-2").split()
        gaps, costs = [], []
        for _ in range(120):
            new = task(rng, 8000, tilt=rng.normal() * 0.15)
            site, new = fair.adapt(unlabelled=new[:count]), new[2000:]
            gaps.append(true_gap(site, new))
            costs.append((free.predict(new) == new.outcome).mean() - (site.predict(new) == new.outcome).mean())
        assert rows == f"{count:,}"
        assert float(gap) == pytest.approx(np.median(gaps), abs=0.015)
        assert float(chance) == pytest.approx(np.mean(np.array(gaps) <= 0.05), abs=0.2)
        assert float(cost) == pytest.approx(np.mean(costs), rel=0.15)


def test_the_accuracy_lost_is_measured_on_labels_where_the_score_is_biased():
    table = tasks(30)
    unbiased = np.where(np.random.default_rng(0).random(len(table)) < ndtr(table.skill), "yes", "no")
    table = table.assign(outcome=unbiased)
    fair, free = corrected(table, group_aware=True), corrected(table, max_gap=1, group_aware=True)
    lost = np.diff([(model.adapt().predict(table) == table.outcome).mean() for model in (fair, free)]).item()
    assert lost < -0.01
    assert fair.adapt().forecaster.cost == pytest.approx(lost, abs=0.005)


def test_a_saved_model_keeps_its_forecast_and_no_random_state_is_touched(fair):
    rows, state = new_task(300), torch.get_rng_state()
    site = fair.adapt(rows[:20], rows[20:])
    site.save("site")
    assert load("site").forecast() == site.forecast()
    assert torch.get_rng_state().equal(state)


def test_decision_pdfm_forecasts_and_a_method_without_a_correction_says_why_not(capsys):
    rows, ours, other = new_task(), DecisionPDFM(meta_lr=0.01), PDFM()
    trainer(max_steps=60, enable_progress_bar=True).fit(ours, datamodule(tasks(), drop="risk", steps_per_epoch=60))
    assert capsys.readouterr().out.count("At a new task like the earlier ones") == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        site = ours.adapt(rows[:20], rows[20:2000])
        assert true_gap(site, rows[2000:]) < site.forecast(0.99).interval[1] < 0.08
    trainer().fit(other, datamodule(tasks()))
    with pytest.raises(ValueError, match="needs a correction, which PDFM has not"):
        other.adapt(rows[:20]).forecast()
    for confidence in (0, 90, "high"):
        with pytest.raises(ValueError, match="confidence"):
            site.forecast(confidence)


def scored_too_low(rows):
    """The score holds women back by a logit of 1.5, which their labels do not."""
    return rows.assign(risk=expit(logit(rows.risk) - 1.5 * (rows.sex == "f")))


def opportunity_gap(site, rows):
    return true_gap(site, rows[rows.outcome == "yes"])


@pytest.mark.parametrize("group_aware", [False, True])
def test_scores_that_wrong_a_group_get_a_caution_without_labels_and_are_mended_with_them(group_aware):
    fair = corrected(tasks(20), criterion="equal_opportunity", max_gap=0.05, group_aware=group_aware)
    new = new_task(30_000)
    assert not fair.adapt(new[:20], new[20:1000]).forecast().cautions
    new = scored_too_low(new)
    blind, informed = fair.adapt(unlabelled=new[:1000]), fair.adapt(new[:1000], new[1000:2000])
    with pytest.warns(UserWarning, match="how its groups are scored.*may be far larger"):
        assert blind.forecast().interval[1] < 0.15 < opportunity_gap(blind, new[2000:])
    assert opportunity_gap(informed, new[2000:]) < informed.forecast().interval[1] < 0.1


def test_the_outlook_promises_nothing_that_tied_scores_cannot_keep():
    def banded(rows):
        return rows.assign(risk=np.digitize(rows.risk, [0.15, 0.5, 0.85]))

    fair = corrected(banded(tasks(20)), max_gap=0.02, group_aware=True, data={"check": False})
    likely = float(fair.fitted[1].correction.forecaster().outlook().splitlines()[-1].split()[1])
    site = fair.adapt(unlabelled=banded(new_task(2000)))
    assert likely > true_gap(site, banded(new_task(30_000, seed=2))) > 0.05
    assert site.forecast().unlabelled_needed is None


def test_copies_of_rows_add_nothing_to_a_forecast(fair):
    rows = new_task(50)
    copied, once = fair.adapt(pd.concat([rows] * 20)).forecast(), fair.adapt(rows).forecast()
    assert copied.rows == 50
    assert copied.interval == pytest.approx(once.interval, abs=1e-3)


def test_the_saved_forecast_says_when_many_rows_have_no_group(fair):
    rows = new_task(1000)
    fair.adapt(rows.assign(sex=rows.sex[:600])).save("site")
    assert any("40%" in text for text in load("site").forecast().cautions)


def test_features_that_say_nothing_of_the_group_cost_no_accuracy():
    def shuffled(rows):
        return rows.assign(sex=np.random.default_rng(0).permutation(rows.sex))

    fair, free = (corrected(shuffled(tasks()), max_gap=bound) for bound in (0.02, 1))
    for seed in range(3):
        new = shuffled(new_task(3000, seed))
        decisions = [model.adapt(new[:20], new[20:300]).predict(new[300:]) for model in (fair, free)]
        assert (decisions[0] != decisions[1]).mean() < 0.002
