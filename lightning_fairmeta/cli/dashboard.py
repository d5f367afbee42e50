"""``fairmeta dashboard``."""

from lightning_fairmeta.cli.parser import PlainParser
from lightning_fairmeta.reporting import tracking


def run(arguments: list[str]) -> None:
    """Create the workspace, and print its address."""
    parser = PlainParser(prog="fairmeta dashboard", description="Create a W&B workspace with this package's panels.")
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", default="lightning_logs", help="the project that WandbLogger logs to")
    options = parser.parse_args(arguments[1:])
    print(tracking.save_workspace(options.entity, options.project))
