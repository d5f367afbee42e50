"""Arguments and YAML in which a name keeps its spelling. Plain YAML reads ``[010, NO, 1.10]`` as 8, False and 1.1."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import yaml
from jsonargparse import get_loader

from lightning_fairmeta.errors import InputError, quoted

_TEXT = "tag:yaml.org,2002:str"
_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.[0-9]*[1-9]")
_SWITCHES = ("--each_task", "--json")
SWITCHES_WITH_VALUE = ("--adverse", "--overwrite")
"""These stand alone, or before true or false."""
_MAPPINGS = ("--data.kinds", "--data.missing", "--capacity")
_BOUNDS = ("--max_gap", "--min_ratio")
# These take one value or a list, and one value may be a share, a count or null.
_ONE_OR_SEVERAL = (
    *(f"--data.{name}" for name in ("task", "positive", "sensitive", "drop", "missing", "val_tasks", "test_tasks")),
    *("--methods", "--shots", "--seeds", "--grid", "--score_column"),
)


def load_yaml(text: str) -> Any:
    """Read a flag's value or a config. An option that takes a number or a truth value still converts its text."""
    if text.startswith("#") and "\n" not in text:
        return text
    root = yaml.compose(text, yaml.SafeLoader)
    respelled = [node for node in _possible_names(root) if _is_respelled(node)]
    for node in respelled:
        node.tag = _TEXT
        node.style = '"'
    return get_loader("yaml")(yaml.serialize(root) if root and respelled else text)


def _possible_names(root: yaml.Node | None) -> list[yaml.Node]:
    """Return the nodes of a flag's value, or of a config's data settings, that may be names."""
    if isinstance(root, yaml.MappingNode):
        sections = [node for key, node in root.value if key.value == "data" and isinstance(node, yaml.MappingNode)]
        values = [value for section in sections for _, value in section.value]
    else:
        values = [root] if root else []
    nodes = []
    for value in values:
        if isinstance(value, yaml.SequenceNode):
            nodes += value.value
        elif isinstance(value, yaml.MappingNode):
            nodes += [key for key, _ in value.value]
        elif value.value not in ("null", ""):
            nodes.append(value)
    return nodes


def _is_respelled(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and not _PLAIN_NUMBER.fullmatch(node.value)


def normalised(arguments: Sequence[str], names: Collection[str] = ()) -> list[str]:
    """Rewrite arguments as jsonargparse takes them: the positional ones first, and a repeated flag as one list.

    Args:
        names: The flags that always give a list of names.

    Examples:
        >>> normalised(["--keep", "007", "rows.csv", "--keep=[yes,NO]", "--min_ratio", "none"], ["--keep"])
        ['rows.csv', '--keep=["007", "yes", "NO"]', '--min_ratio=null']
    """
    positional, flags = _split(arguments)
    rewritten = []
    for place, (flag, value) in enumerate(flags):
        places = [other for other, pair in enumerate(flags) if pair[0] == flag]
        values = [flags[other][1] or "" for other in places]
        if value is None:
            rewritten.append(flag)
        elif flag in _MAPPINGS and len(places) > 1 and any(text.startswith("{") for text in values):
            if place == places[-1]:
                rewritten.append(f"{flag}={_merged(flag, values)}")
        elif flag in names or (len(places) > 1 and _takes_several(flag)):
            if place == places[-1]:
                listed = [name for text in values for name in _names_in(flag, text)]
                rewritten.append(f"{flag}={json.dumps(listed, ensure_ascii=False)}")
        elif flag in _BOUNDS and value.lower() == "none":
            rewritten.append(f"{flag}=null")
        else:
            rewritten.append(f"{flag}={value}")
    return positional + rewritten


def _takes_several(flag: str) -> bool:
    return flag in _ONE_OR_SEVERAL or flag.startswith("--data.missing.")


def _merged(flag: str, values: Sequence[str]) -> str:
    """Join mappings such as ``{zip: category}`` into one."""
    if not all(value.startswith("{") and value.endswith("}") for value in values):
        raise InputError(f"{flag} is given both as a mapping and as one value: {quoted(values)}. Keep to one form.")
    return "{" + ", ".join(value[1:-1] for value in values) + "}"


def _split(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, str | None]]]:
    """Return the positional arguments, and each flag with its value."""
    positional = []
    flags: list[tuple[str, str | None]] = []
    awaits_value = False
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, value = argument.partition("=")
            flags.append((flag, value if equals else None))
            awaits_value = not equals and flag not in _SWITCHES
        elif awaits_value and (flags[-1][0] not in SWITCHES_WITH_VALUE or argument.lower() in ("true", "false")):
            flags[-1] = (flags[-1][0], argument)
            awaits_value = False
        else:
            positional.append(argument)
            awaits_value = False
    return positional, flags


def _names_in(flag: str, value: str) -> list[str]:
    """Read one name, or a list of them such as ``[id,site]``."""
    if not (value.startswith("[") and value.endswith("]")):
        return [value]
    refusal = InputError(f"{flag} {value} is no list of names. Put double quotes round a name that has punctuation.")
    try:
        listed = yaml.load(value, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise refusal from error
    if not all(isinstance(name, str) for name in listed):
        raise refusal
    return listed


def capacities_in(text: str | None) -> Any:
    """Read one share, or a mapping from the names of tasks to shares.

    >>> capacities_in(".15"), capacities_in("{007: 0.1, NO: 1e-1, north: null}"), capacities_in("none")
    (0.15, {'007': 0.1, 'NO': 0.1, 'north': None}, None)
    """

    def share(value: Any) -> float | None:
        return None if value in ("null", "none", "None") else float(value)

    if text is None:
        return None
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        if not isinstance(root, yaml.MappingNode):
            return share(text)
        shares = {name.value: share(value.value) for name, value in root.value}
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(
            f"--capacity {text} is neither one share, such as 0.15, nor shares by task, such as "
            "'{north: 0.15, south: 0.25}'. Put a space after each colon."
        ) from error
    if len(shares) < len(root.value):
        raise InputError(f"--capacity {text} names a task twice. Give each task one share.")
    return shares
