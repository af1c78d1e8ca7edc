"""Imports one module as soon as another has been imported."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def follow(leader: str, follower: str) -> None:
    if leader in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Finder(leader, follower))


class _Finder:
    def __init__(self, leader: str, follower: str) -> None:
        self._leader, self._follower = leader, follower

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == self._leader else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(self._follower)

            spec.loader.exec_module = execute_and_follow
        return spec
