"""Adapted sites and their months, for the tests of folders."""

import copy
import shlex
from functools import cache
from pathlib import Path

from lightning_fairmeta import load
from lightning_fairmeta.cli import main
from tests.rollout.helpers import adapt_all, fitted, new_sites

NAMES = ["new-0", "new-1", "new-2"]


@cache
def _adapted(seed, names):
    return adapt_all(fitted("TaskCorrection"), new_sites((200,) * len(names), seed, names=names))


def adapted(seed=1, names=NAMES):
    """Models that have not been saved anywhere."""
    return copy.copy(_adapted(seed, tuple(names)))


def month(number, names=NAMES):
    return new_sites((60 + number,) * len(names), 100 + number, names=names).reset_index(drop=True)


def recorded(models):
    """The rows of each period and site."""
    models = load(models) if isinstance(models, str) else models
    return models.record.cells.groupby(["period", "task"])["rows"].sum().to_dict()


def rows_of(*numbers, names=NAMES):
    """What `recorded` is to give after some months."""
    return {(f"2027-{number:02}", name): 60 + number for number in numbers for name in names}


def scores(models):
    return models.predict_proba(month(0)).tolist()


def fairmeta(command):
    main(shlex.split(command))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
