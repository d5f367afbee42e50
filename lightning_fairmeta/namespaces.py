"""Base classes that a Trainer accepts whether it comes from ``pytorch_lightning`` or from ``lightning``.

Each Trainer refuses the other package's classes, so ours inherit from both where both are installed.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import pytorch_lightning as standalone

if TYPE_CHECKING or find_spec("lightning") is None:
    Callback = standalone.Callback
    LightningDataModule = standalone.LightningDataModule
    LightningModule = standalone.LightningModule
else:
    import lightning.pytorch as unified

    class Callback(standalone.Callback, unified.Callback):
        """A callback of both packages."""

    class LightningDataModule(standalone.LightningDataModule, unified.LightningDataModule):
        """A DataModule of both packages."""

    class LightningModule(standalone.LightningModule, unified.LightningModule):
        """A module of both packages."""

        # Each package would otherwise take the other's empty hook for an override of a deprecated one.
        configure_sharded_model = None
