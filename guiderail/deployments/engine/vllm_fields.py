"""The fields of vLLM's argument classes, read from its source.

Importing vLLM takes ten seconds and a gigabyte, which loading a config should not.
"""

import ast
import importlib.util
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from guiderail.deployments.engine.config_error import EngineConfigError, suggestion

Fields = Mapping[str, str]
"""Each field's annotation, as written. Empty where vLLM is not installed."""

_SCALARS = {
    "int": (int, "a whole number"),
    "float": (float, "a number"),
    "bool": (bool, "true or false"),
}


def engine_fields() -> Fields:
    return _fields("engine/arg_utils.py", ("EngineArgs", "AsyncEngineArgs"))


def speculative_fields() -> Fields:
    return _fields("config/speculative.py", ("SpeculativeConfig",))


def checked_values(given: Mapping[str, Any], fields: Fields, section: str) -> dict[str, Any]:
    """Refuses unknown keys, and gives numbers and flags their type: `${VAR}` makes them text."""
    if not fields:
        return dict(given)
    checked = {}
    for name, value in given.items():
        if name not in fields:
            message = f"vLLM has no such argument{suggestion(name, fields)}"
            raise EngineConfigError((section, name), message)
        checked[name] = _typed(value, fields[name], (section, name))
    return checked


def _typed(value: Any, annotation: str, key: tuple[str, ...]) -> Any:
    required = annotation.removesuffix(" | None")
    if required not in _SCALARS or (value is None and required != annotation):
        return value
    kind, wording = _SCALARS[required]
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise EngineConfigError(key, f"must be {wording}, not {value!r}") from None


@cache
def _fields(file: str, classes: tuple[str, ...]) -> Fields:
    package = importlib.util.find_spec("vllm")
    if package is None or package.origin is None:
        return {}
    module = ast.parse((Path(package.origin).parent / file).read_text(encoding="utf-8"))
    return {
        field.target.id: ast.unparse(field.annotation)
        for node in module.body
        if isinstance(node, ast.ClassDef) and node.name in classes
        for field in node.body
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
    }
