"""YAML in which a name keeps its spelling. As it stands, YAML reads the sites ``[010, NO, 1.10]`` as 8, False, 1.1."""

import re
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

MODE = "fairmeta"
_TEXT = "tag:yaml.org,2002:str"
_SPELLED_AS_READ = re.compile(r"0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.[0-9]*[1-9]|null|")


def _names_in(root: yaml.Node | None) -> list[yaml.Node]:
    """Give the nodes that may be names: a flag's value or a config's data settings, and the items of either."""
    if not isinstance(root, yaml.MappingNode):
        return [*root.value] if isinstance(root, yaml.SequenceNode) else [root] if root else []
    sections = [node for key, node in root.value if key.value == "data" and isinstance(node, yaml.MappingNode)]
    nodes = [value for section in sections for _, value in section.value]
    items = [item for node in nodes if isinstance(node, yaml.SequenceNode) for item in node.value]
    keys = [key for node in nodes if isinstance(node, yaml.MappingNode) for key, _ in node.value]
    return nodes + items + keys


def _load(text: str) -> Any:
    """Quote what YAML would respell. An option that takes a number or a truth value still converts its text."""
    if text.startswith("#") and "\n" not in text:
        return text
    root = yaml.compose(text, yaml.SafeLoader)
    names = [
        node
        for node in _names_in(root)
        if isinstance(node, yaml.ScalarNode) and not node.style and not _SPELLED_AS_READ.fullmatch(node.value)
    ]
    for node in names:
        node.tag, node.style = _TEXT, '"'
    return get_loader("yaml")(yaml.serialize(root) if root and names else text)


set_loader(MODE, _load, exceptions=(yaml.YAMLError,))
