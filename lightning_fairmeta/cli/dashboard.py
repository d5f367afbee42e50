"""``fairmeta dashboard``."""

import os

from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.reporting import tracking


def run(arguments: list[str]) -> None:
    dashboard(**Parser.of_command(dashboard).given(arguments[1:]))


def dashboard(*, entity: str | None = None, project: str | None = None) -> None:
    """Create or update a W&B workspace with the panels that a project's runs fill, and print its address.

    Args:
        entity: Your W&B user or team. By default the one that your runs go to.
        project: The project that WandbLogger logs to. By default WANDB_PROJECT, or else lightning_logs.
    """
    project = project or os.environ.get("WANDB_PROJECT") or "lightning_logs"
    print(tracking.save_workspace(entity, project))
