"""The types of a tool's arguments, for a wire format that does not write them."""

from collections.abc import Callable
from threading import Lock

from guiderail.parsers.conversation import Tool
from guiderail.parsers.schema.memo import by_text
from guiderail.parsers.schema.resolution import Resolver
from guiderail.parsers.schema.shape import JSON_TYPES


def argument_types(tool: Tool) -> Callable[[str], frozenset[str] | None]:
    """Gives the JSON types that an argument may have, or None where the schema does not say.

    Where any number fits, both `number` and `integer` are listed.
    """
    return _argument_types(tool.declaration)


@by_text
def _argument_types(declaration: str) -> Callable[[str], frozenset[str] | None]:
    resolver = Resolver.of_tool(declaration)
    shapes = resolver.argument_shapes()
    known: dict[str | None, frozenset[str] | None] = {}
    lock = Lock()

    def types_of(name: str) -> frozenset[str] | None:
        # An alternative that does not mention the name says nothing of what the model meant.
        naming = [shape for shape in shapes if name in shape.names]
        key = name if naming else None
        with lock:
            if key not in known:
                values = (v for s in naming or shapes for v in resolver.shapes(s.property(key)))
                types = frozenset(kind for value in values for kind in value.types)
                known[key] = types if 0 < len(types) < len(JSON_TYPES) else None
            return known[key]

    return types_of
