"""Adult: does a person of the 1994 US census earn more than $50,000? Credit: ``adult/CREDIT.txt``."""

from importlib.resources import files

import pandas as pd

from lightning_fairmeta.datasets.builtin import BuiltIn

_COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation", "relationship"),
    *("race", "sex", "capital-gain", "capital-loss", "hours-per-week", "country", "income"),
]


def read_adult(part: str) -> pd.DataFrame:
    """Read the publisher's ``"data"`` or ``"test"`` file, without the survey weight."""
    with (files(__package__) / "adult" / f"adult.{part}.xz").open("rb") as file:
        table = pd.read_csv(file, compression="xz", names=_COLUMNS, skipinitialspace=True, na_values="?", comment="|")
    return table.assign(income=table["income"].str.rstrip(".")).drop(columns="fnlwgt")


def _by_country() -> pd.DataFrame:
    return pd.concat([read_adult("data"), read_adult("test")], ignore_index=True)


def _by_occupation() -> pd.DataFrame:
    return _by_country().drop(columns="country").dropna(subset="occupation")


ADULT = BuiltIn(_by_country, task=("country",), target="income", positive=">50K", sensitive="sex")
ADULT_OCCUPATION = BuiltIn(_by_occupation, task=("occupation",), target="income", positive=">50K", sensitive="sex")
