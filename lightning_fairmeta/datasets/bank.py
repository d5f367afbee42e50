"""Bank Marketing: did a client who was called subscribe to a deposit?

By S. Moro, P. Rita and P. Cortez, doi:10.24432/C5K306, UCI Machine Learning Repository, CC BY 4.0.
``duration`` is known only after the call. It stays, as in the PDFM paper; ``drop=["duration"]`` removes it.
"""

import pandas as pd

from lightning_fairmeta.datasets.builtin import BuiltIn
from lightning_fairmeta.datasets.download import RemoteFile

_FILE = RemoteFile(
    name="bank-additional-full.csv",
    sha256="74adfc578bf77a7ff4bb1ba4a9f8709d9e3c6907342959c2c8416847e0afb4d8",
    url="https://archive.ics.uci.edu/static/public/222/bank+marketing.zip",
)


def _load() -> pd.DataFrame:
    table = pd.read_csv(_FILE.fetch(), sep=";")
    return table.assign(married=table["marital"].eq("married").map({True: "married", False: "not married"}))


BANK = BuiltIn(
    _load,
    task=("month", "day_of_week"),
    target="y",
    positive="yes",
    sensitive="married",
    protected=("married", "marital"),
    remote=_FILE,
)
