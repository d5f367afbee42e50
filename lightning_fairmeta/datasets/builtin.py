"""What describes a built-in data set."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from lightning_fairmeta.datasets.download import RemoteFile


@dataclass(frozen=True)
class BuiltIn:
    """A table with the roles of its columns.

    Attributes:
        protected: Columns that reveal each other. While one of them is protected, none is a feature.
        remote: The file that ``load`` needs, where the package does not hold it.
    """

    load: Callable[[], pd.DataFrame]
    task: tuple[str, ...]
    target: str
    positive: str
    sensitive: str
    protected: tuple[str, ...] = ()
    remote: RemoteFile | None = None
