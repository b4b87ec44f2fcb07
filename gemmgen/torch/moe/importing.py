"""This module runs a function once some other module has been imported, in whichever order that happens."""

import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callback) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return what the other finders find, with a loader that ends by calling back."""
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _CallingLoader(spec, self._callback)
        return spec


class _CallingLoader(importlib.abc.Loader):
    def __init__(self, spec: ModuleSpec, callback: Callback) -> None:
        self._spec, self._callback = spec, callback
        self._loader: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader  # `inspect` asks that one for the source
        self._loader.exec_module(module)
        self._callback(module)


def when_imported(name: str, callback: Callback) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))
