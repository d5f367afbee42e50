"""learn2learn, without the subpackages that no longer import."""

import sys
from importlib import import_module
from types import ModuleType


def import_learn2learn():
    for name in ("gym", "vision", "text", "algorithms.lightning"):
        stand_in = sys.modules.setdefault(f"learn2learn.{name}", ModuleType(name))
    for name in ("EpisodicModule", "MAML", "ANIL", "PrototypicalNetworks", "MetaOptNet"):
        setattr(stand_in, f"Lightning{name}", None)
    return import_module("learn2learn")
