"""The built-in data sets."""

from lightning_fairmeta.datasets.bank import BANK
from lightning_fairmeta.datasets.builtin import BuiltIn
from lightning_fairmeta.datasets.census import ADULT, ADULT_OCCUPATION
from lightning_fairmeta.datasets.communities import COMMUNITIES

BUILT_IN: dict[str, BuiltIn] = {
    "adult": ADULT,
    "adult-occupation": ADULT_OCCUPATION,
    "bank": BANK,
    "communities": COMMUNITIES,
}
