"""The option ``--page`` of ``fairmeta correct`` and ``fairmeta fit``."""

from argparse import SUPPRESS
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.outputs import FileKind

if TYPE_CHECKING:
    from lightning_fairmeta.methods.decision import DecisionPDFM
    from lightning_fairmeta.serving.task_correction import TaskCorrection

_PAGE = FileKind("a page of bounds and their costs", r"<!doctype html>.*<title>What each bound costs</title>")


def add_page_argument(parser: Any) -> None:
    parser.add_argument(
        "--page",
        type=str,
        default=SUPPRESS,
        help="Also write this HTML file, of what each bound costs and who gains and loses. It takes a few times as "
        "long as fitting a correction.",
    )


def check_page(page: str | None, overwrite: bool) -> None:
    """Refuse, before any work, a path at which the page would destroy something else."""
    if page is None:
        return
    if Path(page).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--page is the name of an HTML file, such as tradeoff.html, but is {page!r}.")
    _PAGE.check(Path(page), overwrite)


def write_page(page: str | None, fitted: "TaskCorrection | DecisionPDFM", *data: Any) -> None:
    """Write the page of a fit that has been saved, or else say how to get it.

    Args:
        data: A DecisionPDFM's DataModule, which the model lacks where other processes trained.
    """
    if page is None:
        print("To see what other bounds would cost, add --page tradeoff.html")
        return
    # It brings matplotlib, which is slow to import.
    from lightning_fairmeta.reporting.tradeoff import write_tradeoff

    write_tradeoff(page, fitted.tradeoff(*data), fitted.review(*data), fitted.aim)
    print(f"What each bound costs, and who gains and loses, is in {as_argument(page)}")
