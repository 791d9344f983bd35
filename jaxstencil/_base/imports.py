"""Runs code once a package that is not a dependency has been imported, if it ever is."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


def when_imported(name: str, hook: Hook) -> None:
    if (module := sys.modules.get(name)) is not None:
        hook(module)
    else:
        sys.meta_path.insert(0, _Finder(name, hook))


class _Finder:
    """Finds the module as Python would have, and gives it a loader that calls the hook."""

    def __init__(self, name: str, hook: Hook):
        self._name, self._hook, self._is_searching = name, hook, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            spec.loader = _Loader(spec.loader, self._hook)
        return spec


class _Loader:
    def __init__(self, loader: Any, hook: Hook):
        self._loader, self._hook = loader, hook

    def create_module(self, spec: Any) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)
