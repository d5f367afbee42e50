"""False verdicts of an audit that is repeated every month, and how soon it flags a jump.

    python -m benchmarks.looks [PART ...]

Counts are drawn for thousands of sites at once, and go to the judge as `audit` would pass them. The tests compare the
two. "One look" is the audit without ``period=``, repeated on all rows so far.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from benchmarks.tables import header, row
from lightning_fairmeta.auditing.timeline import WINDOW
from lightning_fairmeta.core import gaps
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.judge import Comparison
from lightning_fairmeta.core.looks import Looks, moving_window, one_look, running_total
from lightning_fairmeta.core.sums import GroupMeans, divide

MONTHS, SITES, RUNS, SITES_OF_A_RUN = 24, 4000, 300, 100
BOUNDS = Bounds(0.1, 0.8)


@dataclass(frozen=True)
class Case:
    """A site whose true rates lie exactly at a bound.

    Attributes:
        rows: Of each month, in turn.
        gain: Steering moves the last group's rate by this share of the excess so far, times the months.
        season: That group's rate is higher by this much in even months, and lower in odd ones.
        jump: From this month on, counted from 1, the rates are 0.375 and 0.625.
        parts: Someone looks so many times in each month, at the rows that have come in.
    """

    rates: tuple[float, ...] = (0.4, 0.5)
    shares: tuple[float, ...] = (0.5, 0.5)
    rows: tuple[int, ...] = (200,)
    gain: float = 0.0
    season: float = 0.0
    jump: int | None = None
    parts: int = 1


CASES = {
    "200 rows a month, rates of 0.4 and 0.5": Case(),
    "Months of 20 to 2,000 rows": Case(rows=(20, 200, 50, 2000, 100, 600)),
    "A group of 10 rows a month": Case(shares=(0.05, 0.95)),
    "The ratio alone: 0.24 and 0.3": Case(rates=(0.24, 0.3)),
    "Rare selection: 0.04 and 0.05": Case(rates=(0.04, 0.05)),
    "Four groups": Case(rates=(0.4, 0.4, 0.5, 0.5), shares=(0.4, 0.1, 0.3, 0.2)),
    "Steered to the bound": Case(gain=0.25),
    "Steered hard, with opposite gaps in turn": Case(gain=1.0, season=0.2),
    "Four looks in each month": Case(parts=4),
}


class Counts(NamedTuple):
    """Each is (steps, sites, groups), and ``expected`` is what the true rates would select."""

    rows: np.ndarray
    selected: np.ndarray
    expected: np.ndarray


class Look(NamedTuple):
    """The judge of some span of months, and the true gaps and ratios of that span."""

    comparison: Comparison
    true_gap: np.ndarray
    true_ratio: np.ndarray

    def falsely_not_met(self) -> np.ndarray:
        return self.comparison.is_beyond() & (BOUNDS.excess(self.true_gap, self.true_ratio) <= 0)

    def falsely_met(self) -> np.ndarray:
        return self.comparison.is_within() & (BOUNDS.excess(self.true_gap, self.true_ratio) >= 0)

    def misses_the_gap(self) -> np.ndarray:
        return (self.comparison.gap.low > self.true_gap) | (self.comparison.gap.high < self.true_gap)


def draw(case: Case, sites: int, seed: int = 0) -> Counts:
    generator = np.random.default_rng(seed)
    counts = Counts(*np.zeros((3, MONTHS * case.parts, sites, len(case.rates))))
    for step in range(MONTHS * case.parts):
        month = step // case.parts
        has_jumped = case.jump is not None and month + 1 >= case.jump
        rates = np.tile((0.375, 0.625) if has_jumped else case.rates, (sites, 1))
        so_far = divide(counts.selected.sum(0), counts.rows.sum(0))
        excess = np.nan_to_num(so_far[:, -1] - so_far[:, 0] - BOUNDS.max_gap)
        rates[:, -1] = (rates[:, -1] + case.season * (-1) ** month - case.gain * month * excess).clip(0.01, 0.99)
        rows = generator.multinomial(case.rows[month % len(case.rows)] // case.parts, case.shares, sites)
        counts.rows[step] = rows
        counts.selected[step] = generator.binomial(rows, rates)
        counts.expected[step] = rows * rates
    return counts


def _look(counts: Counts, steps: slice, tests: float, looks: Looks) -> Look:
    rows, selected, expected = (part[steps].sum(0)[:, None] for part in counts)
    means = GroupMeans.of_rates(rows, divide(selected, rows))[:, None]
    truth = divide(expected, rows)
    return Look(Comparison(means, means, BOUNDS, tests, looks=looks), gaps.gap(truth), gaps.impact_ratio(truth))


def looks_at(counts: Counts, audited: int, over_time: bool) -> Iterator[list[Look]]:
    """Yield for each step the look at the total and any at the window, in audits of so many sites."""
    parts = len(counts.rows) // MONTHS
    for step in range(len(counts.rows)):
        moves = step // parts + 1 - WINDOW
        if not over_time:
            yield [_look(counts, slice(step + 1), max(1, audited / 2), one_look)]
            continue
        total = _look(counts, slice(step + 1), audited, running_total)
        if moves > 0:
            yield [total, _look(counts, slice(moves * parts, step + 1), audited, moving_window(moves))]
        else:
            yield [total]


def ever_false(counts: Counts, over_time: bool) -> tuple[float, float]:
    """Return the shares of sites, each audited alone, that ever get a false verdict and an interval that misses."""
    looks = [look for of_step in looks_at(counts, 1, over_time) for look in of_step]
    is_false = np.any([look.falsely_met() | look.falsely_not_met() for look in looks], axis=0)
    return is_false.mean(), np.any([look.misses_the_gap() for look in looks], axis=0).mean()


def ever_flagged(counts: Counts, over_time: bool) -> float:
    """Return the share of runs that ever falsely call a site "not met", or all of their sites together."""

    def flagged(counts: Counts, audited: int) -> np.ndarray:
        return np.any(
            [look.falsely_not_met() for step in looks_at(counts, audited, over_time) for look in step], axis=0
        )

    steps, _, groups = counts.rows.shape
    # The sites are alike, so pooling them is as good as comparing within each.
    pooled = Counts(*(part.reshape(steps, -1, SITES_OF_A_RUN, groups).sum(2) for part in counts))
    return (flagged(counts, SITES_OF_A_RUN).reshape(-1, SITES_OF_A_RUN).any(1) | flagged(pooled, 1)).mean()


def months_to_flag(case: Case, sites: int, audited: int, over_time: bool) -> np.ndarray:
    """Return the months from the jump to each site's first "not met", which are infinite if there is none."""
    assert case.jump is not None
    steps = list(looks_at(draw(case, sites), audited, over_time))[case.jump - 1 :]
    flagged = np.array([np.any([look.comparison.is_beyond() for look in looks], axis=0) for looks in steps])
    return np.where(flagged.any(0), flagged.argmax(0) + 1, np.inf)


def errors() -> None:
    """Each cell has the figure with ``period=``, and in brackets that of one look."""
    header(
        "Truth at the bound", "Sites with a false verdict", "Sites whose interval misses", "Runs of 100 that flag any"
    )
    for name, case in CASES.items():
        alone = draw(case, SITES)
        together = draw(case, RUNS * SITES_OF_A_RUN, seed=1)
        figures = [(*ever_false(alone, over_time), ever_flagged(together, over_time)) for over_time in (True, False)]
        row(name, *(f"{over_time:.1%} ({once:.1%})" for over_time, once in zip(*figures, strict=True)))


def jumps() -> None:
    header("Jump to 0.25", "Sites in the audit", "Median months", "Flagged within 4", "One look: median", "Within 4")
    for before, case in (("0.1", Case()), ("0", Case(rates=(0.5, 0.5)))):
        for month in (1, 4, 13) if before == "0.1" else (13,):
            for audited in (1, SITES_OF_A_RUN):
                cells = []
                for over_time in (True, False):
                    months = months_to_flag(replace(case, jump=month), SITES // 2, audited, over_time)
                    median = np.median(months)
                    cells += [f"{median:g}" if np.isfinite(median) else "never", f"{np.mean(months <= 4):.0%}"]
                row(f"In month {month}, from {before}", audited, *cells)


def main() -> None:
    parts = {part.__name__: part for part in (errors, jumps)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
