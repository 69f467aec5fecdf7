"""Keeps every released name importable from the path that it was released under."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any

from guiderail.alias_table import MOVED

_ROOT = "guiderail."


class AliasFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        old = name.removeprefix(_ROOT)
        if old == name or old not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _StayedModule(name, spec.origin)
            return spec
        is_package = any(other.startswith(f"{old}.") for other in MOVED)
        return ModuleSpec(name, _GoneModule(name, ""), is_package=is_package)


class _StayedModule(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward(module)


class _GoneModule(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        _forward(module)

    def get_code(self, fullname: str) -> CodeType | None:
        """For `python -m`."""
        spec: Any = find_spec(_ROOT + _homes(fullname)[0])
        code: CodeType = spec.loader.get_code(spec.name)
        return code


def _forward(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_find, module.__name__)


def _homes(module: str) -> list[str]:
    return MOVED[module.removeprefix(_ROOT)].split()


def _find(module: str, name: str) -> Any:
    homes = _homes(module)
    for entry in homes:
        if entry.startswith(f"{name}="):
            home, _, new_name = entry.partition("=")[2].rpartition(".")
            return getattr(import_module(_ROOT + home), new_name)
    # Python asks a package for a name before it imports the submodule of that name.
    is_submodule = "__path__" in vars(sys.modules[module]) and find_spec(f"{module}.{name}")
    if not name.startswith("__") and not is_submodule:
        for home in homes:
            if "=" not in home and name in (found := vars(import_module(_ROOT + home))):
                return found[name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
