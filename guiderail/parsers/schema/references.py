"""Finds what each `$ref` in a schema points at. Nothing is ever fetched."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jsonschema.validators import Draft202012Validator, validator_for
from referencing import Registry, Resource, Specification
from referencing.jsonschema import DRAFT202012, specification_with

_SCHEMA_OR_LIST = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
)
_SCHEMAS_BY_NAME = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies"}
)


def _subschemas(schema: dict[str, Any]) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _SCHEMA_OR_LIST:
            yield from value if isinstance(value, list) else [value]
        elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            yield from value.values()


def _is_in_a_metaschema(reference: Any) -> bool:
    """Validation has those at hand. To a grammar they admit anything."""
    with suppress(Exception):
        address = reference.partition("#")[0]
        dialect: Any = validator_for({"$schema": address}, default=Draft202012Validator)
        if dialect.ID_OF(dialect.META_SCHEMA).rstrip("#") != address:
            return False
        resource = Resource.opaque(dialect.META_SCHEMA)
        Registry().with_resource(address, resource).resolver().lookup(reference)
        return True
    return False


class References:
    """The references that a root schema reaches. The schema may be invalid in any way."""

    def __init__(self, root: Any) -> None:
        self.broken: list[str] = []
        self.reached: list[dict[str, Any]] = []
        """Every subschema in use. A definition that nothing refers to is not."""
        self._targets: dict[int, Any] = {}
        if isinstance(root, dict) and not self._reach_without_references(root):
            draft = specification_with(str(root.get("$schema")), default=DRAFT202012)
            self._walk(root, draft)
            if self.broken and draft is not DRAFT202012:  # It may have an `$id` under `$defs`.
                self._walk(root, DRAFT202012)

    def target(self, schema: dict[str, Any]) -> Any:
        """What this subschema's `$ref` names; None if it is broken, or outside the schema."""
        return self._targets.get(id(schema))

    def _reach_without_references(self, root: dict[str, Any]) -> bool:
        """Most schemas have none, and a registry would cost a quarter of building their grammar."""
        reached = [root]
        for schema in reached:
            if "$ref" in schema:
                return False
            reached += [child for child in _subschemas(schema) if isinstance(child, dict)]
        self.reached = reached
        return True

    def _walk(self, root: dict[str, Any], draft: Specification[Any]) -> None:
        self.broken, self.reached = [], []
        # `referencing` expects valid schemas, and fails on others with errors of any class.
        registry: Registry[Any] = Registry().with_resource("", draft.create_resource(root))
        crawled = False
        with suppress(Exception):
            registry, crawled = registry.crawl(), True
        seen: set[int] = set()
        pending: list[tuple[Any, Any, bool]] = [(root, registry.resolver(), True)]
        while pending:
            schema, scope, entering = pending.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            self.reached.append(schema)
            if crawled and entering and ("$id" in schema or "id" in schema):
                with suppress(Exception):
                    scope = scope.in_subresource(draft.create_resource(schema))
            pending += [(child, scope, True) for child in _subschemas(schema)]
            if "$ref" not in schema:
                continue
            reference, resolved = schema["$ref"], None
            with suppress(Exception):
                # Any other look-up would try the failed crawl again.
                if crawled or reference == "#" or reference.startswith("#/"):
                    resolved = scope.lookup(reference)
            if resolved is not None and isinstance(resolved.contents, dict | bool):
                self._targets[id(schema)] = resolved.contents
                pending.append((resolved.contents, resolved.resolver, False))
            elif not _is_in_a_metaschema(reference):
                self.broken.append(reference if isinstance(reference, str) else "$ref")
