"""Reads what a schema took from an older draft than its own, or than 2020-12 if it names none.

Generators such as pydantic 1 and OpenAPI 3.0 write these keywords without a `$schema`.
"""

import re
from collections.abc import Iterator
from typing import Any

_SIGN_OF_AGE = re.compile(
    r'"\$id"|"dependencies"|"items"\s*:\s*\[|"exclusiveM..imum"\s*:\s*[tf]|"https:[^"]*draft-0'
)
_DATA = frozenset({"const", "enum", "default", "examples"})
_BY_NAME = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "dependentRequired"}
    | {"$defs", "definitions", "schemas"}
)


def update_keywords(root: Any, text: str) -> None:
    """In place. `text` holds the schema's JSON, which shows most schemas to need nothing."""
    if not isinstance(root, dict) or not _SIGN_OF_AGE.search(text):
        return
    draft = str(root.get("$schema"))
    if "draft-0" in draft:
        root["$schema"] = draft.replace("https:", "http:")
        return
    schemas = list(_subschemas(root))
    for schema in schemas:
        _update_id(schema)
        _update_bounds(schema)
        _update_dependencies(schema)
    tuples = [schema for schema in schemas if isinstance(schema.get("items"), list)]
    if tuples and "2019-09" not in draft:
        for schema in tuples:
            schema.setdefault("prefixItems", schema.pop("items"))
            if "additionalItems" in schema:
                schema["items"] = schema.pop("additionalItems")
        for schema in schemas:
            if isinstance(schema.get("$ref"), str):
                schema["$ref"] = re.sub(r"/items(?=/\d+(/|$))", "/prefixItems", schema["$ref"])


def _subschemas(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Under unknown keywords too, since a reference may lead there."""
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            for keyword in node.keys() - _DATA:
                value = node[keyword]
                is_map = keyword in _BY_NAME and isinstance(value, dict)
                pending += value.values() if is_map else [value]


def _update_id(schema: dict[str, Any]) -> None:
    if isinstance(schema.get("$id"), str) and "#" in schema["$id"][:-1]:
        base, _, fragment = schema.pop("$id").partition("#")
        schema |= {"$id": base} if base else {}
        schema |= {"$anchor": fragment} if re.fullmatch(r"[A-Za-z_][-\w.]*", fragment, re.A) else {}


def _update_bounds(schema: dict[str, Any]) -> None:
    for bound in ("minimum", "maximum"):
        flag = f"exclusive{bound.title()}"
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def _update_dependencies(schema: dict[str, Any]) -> None:
    """The keyword stays, for a reference into it."""
    listed = schema.get("dependencies")
    for name, needs in listed.items() if isinstance(listed, dict) else ():
        newer = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        if isinstance(schema.setdefault(newer, {}), dict):
            schema[newer].setdefault(name, needs)
