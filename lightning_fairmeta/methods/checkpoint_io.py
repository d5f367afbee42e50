"""Writing checkpoints so that a fault leaves the earlier one whole."""

import io
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lightning_fairmeta.atomic import atomic_write


class WholeCheckpointIO(TorchCheckpointIO):
    """Writes a local checkpoint beside its place.

    Lightning writes it to the temporary folder and moves it. Across file systems that is a copy over the earlier
    checkpoint, which a kill or a full disk cuts short.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | PathLike[str], storage_options: Any = None
    ) -> None:
        if storage_options is not None or "://" in str(path):
            super().save_checkpoint(checkpoint, str(path), storage_options)
            return
        # torch would report a full disk as a fault of its archive.
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with atomic_write(Path(path).expanduser()) as file:
            file.write(content.getbuffer())
