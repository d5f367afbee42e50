"""``fairmeta dashboard``."""

from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.reporting import tracking


def run(arguments: list[str]) -> None:
    dashboard(**Parser.of_command(dashboard).given(arguments[1:]))


def dashboard(*, entity: str, project: str = "lightning_logs") -> None:
    """Create a W&B workspace with this package's panels, and print its address.

    Args:
        entity: Your W&B user or team.
        project: The project that WandbLogger logs to.
    """
    print(tracking.save_workspace(entity, project))
