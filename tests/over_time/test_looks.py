"""Verdicts that are asked for every month, in simulations whose truth is known."""

import numpy as np
import pytest
from scipy import integrate, stats

from benchmarks import looks
from lightning_fairmeta.core.looks import moving_window, running_total
from tests.over_time.logs import audit_counts


def test_the_boundary_is_where_the_mixture_of_likelihood_ratios_reaches_one_over_the_error():
    for rows in (10, 300, 20_000):
        total = -stats.norm.ppf(running_total(0.025, np.array(rows))) * np.sqrt(rows)
        slopes = np.linspace(-3, 3, 60_001)
        ratios = np.exp(slopes * total - slopes**2 * rows / 2)
        assert integrate.trapezoid(ratios * stats.norm.pdf(slopes, scale=30**-0.5), slopes) == pytest.approx(20)


def test_all_windows_together_spend_the_error_once():
    assert 0.0499 < sum(moving_window(moves)(0.05, None) for moves in range(1, 10_000)) < 0.05


@pytest.mark.parametrize("month", [1, 5])
def test_the_simulation_judges_as_an_audit_does(month):
    counts = looks.draw(looks.Case(jump=2, rows=(300, 100)), sites=6)
    cells = [
        (site, step, group, int(counts.selected[step, site, group]), int(counts.rows[step, site, group]))
        for step, site, group in np.ndindex(month, 6, 2)
    ]
    tasks = audit_counts(*cells).tasks
    simulated = list(looks.looks_at(counts, 6, over_time=True))[month - 1]
    for prefix, look in (("", simulated[0]), ("recent_", simulated[-1])):
        np.testing.assert_allclose(tasks.filter(regex=f"^{prefix}gap").T, look.comparison.gap, atol=1e-12)
        assert ((tasks[f"{prefix}verdict"] == "not met") == look.comparison.is_beyond()).all()


@pytest.mark.parametrize(
    "case", [looks.Case(rows=(20, 200, 2000)), pytest.param(looks.Case(gain=1, season=0.2), marks=pytest.mark.slow)]
)
def test_few_sites_ever_get_a_false_verdict_where_repeating_one_look_gives_many(case):
    counts = looks.draw(case, sites=300)
    assert max(looks.ever_false(counts, over_time=True)) <= 0.05 < looks.ever_false(counts, over_time=False)[1]


@pytest.mark.slow
def test_few_runs_with_a_hundred_sites_ever_flag_any():
    assert looks.ever_flagged(looks.draw(looks.Case(), sites=100 * 60), over_time=True) <= 0.07


@pytest.mark.parametrize("month", [1, 13])
def test_a_jump_is_flagged_within_four_months(month):
    assert np.median(looks.months_to_flag(looks.Case(jump=month), 100, audited=1, over_time=True)) <= 4
