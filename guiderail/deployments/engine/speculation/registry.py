"""Algorithms by name: the built-ins, and those that installed packages add."""

import inspect
from collections.abc import Iterable, Mapping
from importlib.metadata import entry_points
from typing import Any, Protocol, cast

from guiderail.deployments.engine.config_error import EngineConfigError, suggestion
from guiderail.deployments.engine.speculation.algorithms import BUILT_INS, BuiltIn

ENTRY_POINT_GROUP = "guiderail.speculation"


class Registered(Protocol):
    """The part of an algorithm that the engine calls."""

    def speculative_config(self, options: Mapping[str, Any]) -> dict[str, Any]: ...
    def is_mtp(self) -> bool: ...
    def supports_cpu(self) -> bool: ...
    def supports_pipeline_parallel(self) -> bool: ...
    def supports_async_scheduling(self) -> bool: ...
    def supports_grammar_drafts(self) -> bool: ...


class Registry:
    """What a plugin must have, and may not be called, follows from the built-ins."""

    def __init__(self, built_ins: Iterable[type[BuiltIn]] = BUILT_INS) -> None:
        self._plugins: dict[str, type] = {}
        self._algorithms = {
            name: built_in for built_in in built_ins for name in (built_in.name, *built_in.aliases)
        }
        self.reserved_names = frozenset(
            name for name, one in self._algorithms.items() if one.is_reserved
        )
        self.required_methods = frozenset(
            name
            for built_in in self._algorithms.values()
            for name, _ in inspect.getmembers(built_in, inspect.isroutine)
            if not name.startswith("_")
        )

    def register(self, name: str, plugin: type) -> None:
        name = name.lower()
        if name in self.reserved_names:
            raise ValueError(f"the name {name} is reserved for a built-in algorithm")
        if self._plugins.get(name, plugin) is not plugin:
            raise ValueError(f"another plugin is already named {name}")
        if not isinstance(plugin, type):
            raise TypeError(f"the plugin {name} must be a class")
        lacking = [m for m in sorted(self.required_methods) if not callable(getattr(plugin, m, 0))]
        if lacking:
            raise TypeError(f"the plugin {name} lacks these methods: {', '.join(lacking)}")
        self._plugins[name] = plugin

    def find(self, name: str) -> Registered:
        """Imports only the plugin of that name, so a broken one harms no other model."""
        name, key = name.lower(), ("speculative", "method")
        installed = entry_points(group=ENTRY_POINT_GROUP)
        try:
            for entry in installed:
                if entry.name.lower() == name:
                    self.register(name, entry.load())
            if algorithm := self._plugins.get(name) or self._algorithms.get(name):
                return cast(Registered, algorithm())
        except Exception as error:
            raise EngineConfigError(key, f"cannot load the plugin: {error}") from error
        known = sorted({*self._algorithms, *self._plugins, *installed.names})
        message = f"{name} is not one of {', '.join(known)}{suggestion(name, known)}"
        raise EngineConfigError(key, message)
