"""The fields of vLLM's argument classes, read from its source.

Importing vLLM takes ten seconds and a gigabyte, which loading a config should not.
"""

import ast
import importlib.util
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from guiderail.deployments.engine.config_error import EngineConfigError, suggestion

Fields = Mapping[str, str]
"""Each field's annotation, as written. Empty where vLLM is not installed."""

_CONFIGS = "config/*.py"
_TERM = re.compile(r"'[^']*'|\w+")
_SCALARS = {
    "int": (int, "a whole number"),
    "float": (float, "a number"),
    "bool": (bool, "true or false"),
}


def engine_fields() -> Fields:
    file = "engine/arg_utils.py"
    return {**_fields(file, "EngineArgs"), **_fields(file, "AsyncEngineArgs")}


def speculative_fields() -> Fields:
    return _fields("config/speculative.py", "SpeculativeConfig")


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


def deeper_faults(
    given: Mapping[str, Any], fields: Fields, parent: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], str, bool]]:
    """Wrong choices, and unknown keys in nested settings. Says whether vLLM is sure to refuse."""
    for name in filter(fields.__contains__, given):
        key, value, terms = (*parent, name), given[name], _terms(fields[name])
        choices = [term.strip("'") for term in terms if term.startswith("'")]
        kinds = {term for term in terms if not term.startswith("'")} - {"None"}
        if isinstance(value, str) and kinds - {"str"} == {"Literal"}:
            if not {value, value.lower().replace("-", "_")} & set(choices):
                message = f"vLLM does not know {value!r}; choose from {', '.join(choices)}"
                # A plugin may add to an open choice, and vLLM reads many only when it needs them.
                is_read = name.endswith("dtype") or parent[-1] != "engine"
                yield key, message, is_read and "str" not in kinds
        elif isinstance(value, dict) and len(kinds) == 1 and (inner := _fields(_CONFIGS, *kinds)):
            for unknown in sorted(value.keys() - inner.keys()):
                yield (*key, unknown), f"vLLM has no such key{suggestion(unknown, inner)}", True
            yield from deeper_faults(value, inner, key)


def variables() -> Fields:
    """The environment variables that vLLM reads."""
    declared = (node for top in _statements("envs.py") for node in getattr(top, "body", ()))
    return _annotations(declared)


def _terms(annotation: str) -> list[str]:
    """Its names and quoted words, with each alias of a `Literal` spelt out."""
    aliases = _literal_aliases()
    found = (_terms(aliases[t]) if t in aliases else [t] for t in _TERM.findall(annotation))
    return [term for terms in found for term in terms]


@cache
def _literal_aliases() -> dict[str, str]:
    assigned = (node for node in _statements(_CONFIGS) if isinstance(node, ast.Assign))
    written = {ast.unparse(node.targets[0]): ast.unparse(node.value) for node in assigned}
    return {name: text for name, text in written.items() if text.startswith("Literal[")}


def _fields(files: str, name: str) -> Fields:
    classes = (node for node in _statements(files) if isinstance(node, ast.ClassDef))
    return _annotations(field for node in classes if node.name == name for field in node.body)


def _annotations(nodes: Iterator[ast.stmt]) -> Fields:
    fields = (node for node in nodes if isinstance(node, ast.AnnAssign))
    return {ast.unparse(field.target): ast.unparse(field.annotation) for field in fields}


@cache
def _statements(files: str) -> list[ast.stmt]:
    package = importlib.util.find_spec("vllm")
    paths = Path(package.origin).parent.glob(files) if package and package.origin else ()
    return [node for path in paths for node in ast.parse(path.read_bytes()).body]
