"""Whether the forecast holds over a random forest, which memorises its training rows.

    python -m benchmarks.estimators

Simulated sites of 400 rows differ in their gap. The true gap of each site's rule is measured on 8,000 later rows.
"""

import pickle
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier

from lightning_fairmeta import AdaptedTasks, TaskCorrection

ROLES = {"task": "site", "target": "outcome", "sensitive": "sex", "verbose": False}
SITES = 20
SEEDS = range(10)


def simulate(tilts: pd.Series, rows: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw the rows of sites at which men are ahead in skill by ``tilts``. ``risk`` is the true chance."""
    site = tilts.index.repeat(rows)
    male = rng.random(len(site)) < 0.5
    skill = rng.normal(size=len(site)) + tilts[site].to_numpy() * (male - 0.5)
    proxy = male + rng.normal(size=len(site)) / 2
    risk = expit(1.5 * skill + 1.2 * (proxy - 0.5))
    columns = {"site": site, "skill": skill, "proxy": proxy, "sex": np.where(male, "m", "f"), "risk": risk}
    return pd.DataFrame(columns | {"outcome": rng.random(len(site)) < risk})


def judged(models: AdaptedTasks, later: pd.DataFrame) -> Iterator[dict[str, Any]]:
    rates = models.predict(later).groupby([later["site"], later["sex"]]).mean().unstack()
    for site, gap in (rates["m"] - rates["f"]).abs().items():
        lowest, highest = models[site].forecast().interval
        yield {"true_gap": gap, "upper_end": highest, "covered": lowest <= gap <= highest, "above": gap > highest}


def trials(seed: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(seed)
    tilts = pd.Series(rng.normal(size=2 * SITES) * 0.15)
    earlier, new = (simulate(part, 400, rng) for part in (tilts[:SITES], tilts[SITES:]))
    later, newer = (simulate(part, 8000, rng) for part in (tilts[:SITES], tilts[SITES:]))
    known = TaskCorrection("risk", group_aware=True).fit(earlier, **ROLES)
    forest = RandomForestClassifier(30, random_state=seed)
    fair = TaskCorrection(estimator=forest, group_aware=True).fit(earlier, **ROLES, drop="risk")
    # A pickle holds no held-out scores.
    restored = pickle.loads(pickle.dumps(fair))
    cases = {
        "true chances, new sites": (known, new, newer, True),
        "true chances, training sites": (known, earlier, later, True),
        "forest, new sites": (fair, new, newer, True),
        "forest, training sites": (fair, earlier, later, True),
        "forest, training sites, memorised scores": (restored, earlier, later, False),
    }
    for case, (correction, first, rows, check) in cases.items():
        models = correction.adapt_all(unlabelled=first, verbose=False, check=check)
        for figures in judged(models, rows):
            yield {"case": case} | figures


def main() -> None:
    with warnings.catch_warnings(action="ignore"):
        results = pd.DataFrame([trial for seed in SEEDS for trial in trials(seed)])
    print(results.groupby("case", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
