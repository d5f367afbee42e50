"""Refusing rows that would be decided by a rule made for another task or group."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from lightning_fairmeta.errors import InputError, counted, quoted, warn

_WAY_OUT = "To use the rule for an unknown task there, pass check=False."


def _skeleton(key: str) -> str:
    """Return what is left of a name without its accents, punctuation, spaces and leading zeros."""
    letters = "".join(part for part in unicodedata.normalize("NFKD", key) if not unicodedata.combining(part))
    return " ".join(word.lstrip("0") or "0" for word in re.findall(r"[^\W\d_]|\d+", letters))


def _numbers_in(skeleton: str) -> str:
    return " ".join(re.findall(r"\d+", skeleton)) or skeleton


def _respelled(strangers: Mapping[str, Any], known: Mapping[str, Any]) -> dict[Any, Any]:
    """Map the names of some tasks without a model to those with one that they probably mean."""
    by_skeleton = {_skeleton(key): name for key, name in known.items()}
    by_number = {_numbers_in(skeleton): name for skeleton, name in by_skeleton.items()}
    respelled = {}
    for key, name in strangers.items():
        skeleton = _skeleton(key)
        # A bare number may be a name that has lost its letters, or the other way round.
        meant = by_skeleton.get(skeleton, by_number.get(skeleton, by_skeleton.get(_numbers_in(skeleton))))
        if skeleton and meant is not None:
            respelled[name] = meant
    return respelled


def check_many_tasks(named: Mapping[str, Any], nameless: int, known: Mapping[str, Any]) -> None:
    """Check the tasks of some rows against those that have a model. Both are names by key."""
    if nameless:
        raise InputError(f"The task is empty in {counted(nameless, 'row')}, so no model is theirs. Name it. {_WAY_OUT}")
    strangers = {key: name for key, name in named.items() if key not in known}
    if not strangers:
        return
    respelled = _respelled(strangers, known)
    if respelled:
        raise InputError(
            f"There is no model of {quoted(respelled, 3)}, but there is of {quoted(respelled.values(), 3)}. Spell each "
            f"task as it was when it adapted, and read a code such as 041 as text. {_WAY_OUT}"
        )
    if len(strangers) == len(named) > 1:
        raise InputError(
            f"None of the tasks {quoted(strangers.values(), 3)} has a model. The models are of "
            f"{quoted(known.values(), 3)}. Spell the tasks like those, or adapt to them. {_WAY_OUT}"
        )
    warn(
        f"There is no model of {quoted(strangers.values())}, so the rule for an unknown task decides there. Adapt to "
        "them, to close their own gaps."
    )


def check_new_tasks(added: Mapping[str, Any], kept: Mapping[str, Any]) -> None:
    """Refuse to add a task's model beside that of a task which it probably is."""
    respelled = _respelled(added, kept)
    if respelled:
        raise InputError(
            f"{quoted(respelled, 3)} would get a model beside that of {quoted(respelled.values(), 3)}. Spell each task "
            "as before, and read a code such as 041 as text. If they are other tasks, pass check=False."
        )


def check_one_task(named: Mapping[str, Any], strangers: Collection[Any], knows_its_task: bool) -> None:
    """Check the tasks of some rows against a model that has adapted to one."""
    way_out = "Give each task its own model with adapt_all, or pass check=False to use this one."
    if strangers:
        zeros = " A leading zero counts." if any(re.fullmatch(r"[1-9]\d*", str(name)) for name in strangers) else ""
        raise InputError(
            f"The rows are of {quoted(strangers, 3)}, but the model adapted to another task, and need not be fair "
            f"there.{zeros} {way_out}"
        )
    if len(named) > 1 and not knows_its_task:
        raise InputError(
            f"The rows are of {len(named):,} tasks, {quoted(named.values(), 3)}, but the model adapted to one. "
            f"{way_out}"
        )


def check_groups(unseen: Collection[Any], known: Collection[Any]) -> None:
    """Refuse a group that is probably a known one, written in short or in full."""
    for name in unseen:
        for other in known:
            short, full = sorted((_skeleton(str(one).casefold()) for one in (name, other)), key=len)
            if short and full.startswith(short):
                raise InputError(
                    f"The group {name!r} is not among those of training, {quoted(known)}. If it is {other!r}, spell it "
                    "so. To score it as midway between the known groups, pass check=False."
                )
