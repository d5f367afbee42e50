"""The ``fairmeta`` command. A subcommand's module is imported only when it runs, so that ``--help`` is quick."""

import io
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from lightning_fairmeta import __version__
from lightning_fairmeta.cli.parser import Parser, fail
from lightning_fairmeta.cli.printing import with_flags
from lightning_fairmeta.errors import DivergedError, InputError, OutOfMemoryError

_COMMANDS = {
    "inspect": "show how a table is read: columns, tasks, label gaps and warnings",
    "fit": "meta-train a model on a table's training tasks",
    "validate": "score a checkpoint on the validation tasks",
    "test": "score a checkpoint on the test tasks",
    "correct": "learn to make the scores of your own model fair at each new task",
    "compare": "compare methods on held-out tasks: results.csv and report.html",
    "adapt": "give a new task its own model, or each of many, from a checkpoint or a correction",
    "evaluate": "judge an adapted model's gap on held-out rows, with an interval and a verdict",
    "predict": "score a file of rows with adapted models",
    "update": "record a period's decisions, and steer each task's rule by all so far",
    "rollback": "list the versions of a folder's rules, or return to an earlier one",
    "audit": "judge any table of decisions, or adapted models, at each task: audit.html",
    "export": "write an adapted model as one ONNX file",
    "dashboard": "create a W&B workspace for these runs",
}


def main(args: Sequence[str] | None = None) -> None:
    """Run a subcommand. A user's mistake ends with one message and status 2."""
    arguments = list(sys.argv[1:] if args is None else args)
    parser = Parser(
        prog="fairmeta",
        description="Fair learning from little data.",
        epilog="fairmeta COMMAND --help lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subcommands(dest="command", title="commands", description=None)
    for name, summary in _COMMANDS.items():
        commands.add_subcommand(name, Parser(), help=summary)
    command = parser.parse_args(arguments[:1]).command

    module = import_module(f"{__name__}.{'fit' if command in ('validate', 'test') else command}")
    worded = partial(with_flags, command=command)
    try:
        with warnings.catch_warnings():
            _keep_output_useful(worded)
            module.run(arguments)
    except (InputError, DivergedError, OSError) as error:
        fail(worded(error), 1 if isinstance(error, DivergedError) else 2)
    except (MemoryError, RuntimeError) as error:
        # torch has no class of its own for this on the CPU.
        if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):
            raise
        fail(OutOfMemoryError(f"running fairmeta {command}"))


def _keep_output_useful(worded: Callable[[object], str]) -> None:
    def show(message: Any, *_: Any, **__: Any) -> None:
        print(f"fairmeta: warning: {worded(message)}", file=sys.stderr)

    warnings.showwarning = show
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name from the table may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Lightning's notices list absent hardware and other products.
    warnings.filterwarnings("ignore", message=".*`tensorboardX` has been removed")
    warnings.filterwarnings("ignore", message="The dirpath has changed")
    # Lightning trips a deprecation inside torch at every loader, which no user can mend.
    warnings.filterwarnings("ignore", message=".*LeafSpec")
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
