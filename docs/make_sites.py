"""Write the simulated tables that the manual's examples read, into the current folder.

python docs/make_sites.py
"""

import numpy as np
import pandas as pd


def simulate(site: str, rows: int, imbalance: float, rng: np.random.Generator) -> pd.DataFrame:
    """Give one site's rows. The outcome depends on ``hours``, in which men are ahead by ``imbalance`` deviations."""
    male = rng.random(rows) < 0.5
    skill, hours = rng.normal(size=rows), rng.normal(size=rows) + imbalance * (male - 0.5)
    favourable = 2 * skill + 0.6 * hours + rng.normal(size=rows) > 0
    return pd.DataFrame(
        {
            "site": site,
            "skill": (50 + 10 * skill).round(1),
            "hours": (35 + 4 * hours).round(1),
            "shift": rng.choice(["day", "evening", "night"], rows),
            "sex": np.where(male, "male", "female"),
            "outcome": np.where(favourable, "yes", "no"),
        }
    )


def staff(rng: np.random.Generator) -> pd.DataFrame:
    """Give sites whose labels are a grade and a salary."""
    sites = pd.concat(simulate(f"site-{number}", 2500, rng.uniform(0.5, 2), rng) for number in range(1, 10))
    level = (sites["skill"] - 50) / 10 + (sites["hours"] - 35) / 16 + rng.normal(size=len(sites)) / 2
    grade = pd.cut(level, [-np.inf, -0.5, 0.7, np.inf], labels=["junior", "senior", "lead"])
    return sites.drop(columns="outcome").assign(grade=grade, salary=(52_000 + 9000 * level).round(-1))


def roll_out(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    """Give the rows of three new sites, of which each site's first 20 have a label."""
    imbalances = {"site-42": 0.6, "site-43": 1.2, "site-44": 1.8}
    sites = pd.concat(simulate(site, rows, imbalance, rng) for site, imbalance in imbalances.items())
    return sites.assign(outcome=sites["outcome"].where(sites.index < 20))


def year(rng: np.random.Generator) -> dict[str, pd.DataFrame]:
    """Give three sites' applicants of each month. From April on, a new test of skill at north favours men."""
    months = {}
    for month in pd.period_range("2026-12", "2027-12", freq="M"):
        rows = pd.concat(simulate(site, 600, 0.8, rng) for site in ("north", "south", "west"))
        if month >= pd.Period("2027-04"):
            rows["skill"] += 2 * ((rows["site"] == "north") & (rows["sex"] == "male"))
        months[f"applicants-{month}.csv"] = scored(rows).drop(columns="outcome")
    return months


def scored(table: pd.DataFrame) -> pd.DataFrame:
    """Add a scorecard, which stands for a model that was made from other data."""
    return table.assign(risk=(4 * table["skill"] + 3 * table["hours"]).round(1))


def main() -> None:
    rng = np.random.default_rng(0)
    sites = [simulate(f"site-{number}", 300, rng.uniform(0.5, 2), rng) for number in range(1, 9)]
    new = simulate("site-41", 3025, 1.8, rng)
    tables = {
        "sites.csv": pd.concat(sites),
        "labelled.csv": new[:20],
        "unlabelled.csv": new[20:1020].drop(columns="outcome"),
        "held-out.csv": new[1020:3020],
        "new.csv": new[3020:].drop(columns=["sex", "outcome"]),
        "first.csv": roll_out(1000, np.random.default_rng(1)),
        "later.csv": roll_out(1000, np.random.default_rng(2)).drop(columns="outcome"),
    }
    for name, table in tables.items():
        table.to_csv(name, index=False)
        scored(table).to_csv(f"scored-{name}", index=False)
    staff(rng).to_csv("staff.csv", index=False)
    for name, table in year(np.random.default_rng(3)).items():
        table.to_csv(name, index=False)


if __name__ == "__main__":
    main()
