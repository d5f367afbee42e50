"""The correction at simulated tasks that differ in their mix of groups, where the true gap is known.

    python -m benchmarks.decisions_simulated [--seeds 21 22 23]

Each fit learns from eight sites of 1,000 rows, and adapts to three new ones on 20 labelled and 3,000 unlabelled rows.
"""

import argparse
import logging
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from benchmarks.tables import header, row
from lightning_fairmeta import DecisionPDFM, EpisodicDataModule, TaskCorrection
from lightning_fairmeta.comparison import protocol
from lightning_fairmeta.errors import InputError

STEPS = 200
# They measure a gap to about 0.005.
SCORED_ROWS = 60_000


class Population(NamedTuple):
    """Sites whose share of women runs from ``least_share`` to 1 minus that.

    Attributes:
        proxy_shift: How much higher a woman's proxy is, in its standard deviations.
        skill_shift: How much higher her skill is, which no other feature shows.
    """

    least_share: float
    proxy_shift: float
    skill_shift: float = 0.0

    def site(self, generator: np.random.Generator, name: Any, share: float, rows: int) -> pd.DataFrame:
        woman = generator.random(rows) < share
        proxy = generator.normal(size=rows) + self.proxy_shift * woman
        skill = generator.normal(size=rows) + self.skill_shift * woman
        risk = 1.5 * skill + 0.8 * proxy - (1.5 * self.skill_shift + 0.8 * self.proxy_shift) / 2
        outcome = generator.random(rows) < expit(risk)
        features = {"skill": skill, "proxy": proxy, "size": generator.normal(), "risk": risk}
        return pd.DataFrame({"site": name, "sex": np.where(woman, "f", "m"), "outcome": outcome} | features)


POPULATIONS = {
    "20 to 80% women, a weak proxy": Population(0.2, 0.55),
    "5 to 95% women, a weak proxy": Population(0.05, 0.55),
    "20 to 80% women, a strong proxy": Population(0.2, 1.5),
    "20 to 80% women, a gap in skill": Population(0.2, 0.0, skill_shift=1.0),
}


def _fit(method: str, earlier: pd.DataFrame, seed: int) -> Any:
    roles: dict[str, Any] = {"task": "site", "target": "outcome", "sensitive": "sex", "test_tasks": 0, "seed": seed}
    data = EpisodicDataModule(earlier, drop="risk", **roles)
    if method == "TaskCorrection":
        return TaskCorrection("risk").fit(data, verbose=False)
    torch.manual_seed(seed)
    model = DecisionPDFM()
    protocol.fit(model, data, STEPS)
    return model


def _gaps(method: str, population: Population, seed: int) -> Iterator[tuple[float, float]]:
    """Yield the gap at each new site without the correction and with it. A refused fit yields nothing."""
    generator = np.random.default_rng(seed)
    shares = np.linspace(population.least_share, 1 - population.least_share, 8)
    earlier = pd.concat([population.site(generator, name, share, 1000) for name, share in enumerate(shares)])
    try:
        model = _fit(method, earlier, seed)
    except InputError:
        return
    for share in (0.25, 0.5, 0.75):
        rows = population.site(generator, "new", share, 3020 + SCORED_ROWS)
        scored = rows[3020:]
        terms = model.adapt(rows[:20], rows[20:3020]).explain(scored)
        decisions = pd.DataFrame({"before": terms["prediction"] ^ terms["changed"], "after": terms["prediction"]})
        yield tuple(decisions.groupby(scored["sex"]).mean().diff().iloc[1].abs())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    header("Sites", "Method", "Gap, mean", "Worst site", "Fits refused")
    for (name, population), method in product(POPULATIONS.items(), ("DecisionPDFM", "TaskCorrection")):
        fits = [list(_gaps(method, population, seed)) for seed in seeds]
        gaps = np.array([pair for fit in fits for pair in fit])
        figures = ["", ""]
        if len(gaps):
            worst = gaps[(gaps[:, 1] / gaps[:, 0]).argmax()]
            figures = [f"{before:.3f} to {after:.3f}" for before, after in (gaps.mean(0), worst)]
        row(name, f"`{method}`", *figures, f"{fits.count([])} of {len(seeds)}")


if __name__ == "__main__":
    main()
