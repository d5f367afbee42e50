"""The file that ``fairmeta predict`` writes, and that ``fairmeta update`` reads back."""

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch

from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.outputs import FileKind
from lightning_fairmeta.serving.version import versions_in
from lightning_fairmeta.tables.spreadsheet import as_csv, without_apostrophes

PREDICTION = "prediction"
_VERSION = "version"


def own_columns(label_type: LabelType) -> set[str]:
    """Return the normalised names of the prediction and the scores."""
    return set(map(normalise, label_type.table(torch.zeros(0, *label_type.shape))))


def with_version(table: pd.DataFrame, version: str) -> pd.DataFrame:
    """Add the last column, with a trailing underscore if the user has one of its name. An empty row stays empty."""
    name = _VERSION
    while name in map(normalise, table.columns):
        name += "_"
    return table.assign(**{name: pd.Series(version, table.index).where(table[PREDICTION].notna().to_numpy())})


def predictions_after(columns: Iterable[Any]) -> FileKind:
    """Describe a file of predictions that has kept any of some columns."""
    headers = "|".join(re.escape(as_csv(pd.DataFrame(columns=[name])).decode().strip()) for name in columns)
    scores = '([,;](score[^,;\\n]*|"score_[^\\n]*"))*'
    return FileKind("predictions for such rows", f"(?i)(({headers})[,;])*{PREDICTION}{scores}([,;]{_VERSION}_*)?\\n")


def as_predictions(cells: pd.DataFrame, label_type: LabelType) -> pd.DataFrame | None:
    """Recognise the output of ``fairmeta predict``, to which a user may have added rows and columns.

    Return it without the scores, which a model could take for its input of that name.
    """
    if PREDICTION not in cells.columns or versions_in(cells) is None:
        return None
    scores = own_columns(label_type) - {PREDICTION}
    return cells[[header for header in cells.columns if normalise(header) not in scores]].apply(without_apostrophes)
