"""Rules for the members of an object that fit a shape, in any wire format."""

from collections.abc import Callable
from dataclasses import dataclass

from guiderail.parsers.ebnf import Rules, literal, writable
from guiderail.parsers.schema.key_order import (
    LargeObjects,
    Listed,
    any_order,
    in_order,
    interleaved,
)
from guiderail.parsers.schema.keys import KeyKind, any_other_key, is_allowed_name, other_keys
from guiderail.parsers.schema.object_syntax import ObjectSyntax, OtherKeys
from guiderail.parsers.schema.patterns import Spelling
from guiderail.parsers.schema.resolution import Resolver
from guiderail.parsers.schema.shape import Schemas, Shape
from guiderail.parsers.schema.strings import StringRules

_MAX_NAMED_KEYS = 1000


@dataclass(frozen=True)
class ObjectFormat:
    syntax: ObjectSyntax
    other_keys: OtherKeys
    after_key: Callable[[Schemas], str | None]
    """The rest of a member whose value fits the schemas; None if no value does."""
    string_after_key: Callable[[Callable[[Spelling], str]], str] | None = None
    """The rest of a member whose value is a string, from its rules in a given spelling."""


@dataclass
class Members:
    """The objects of one schema."""

    _rules: Rules
    _resolver: Resolver
    _strings: StringRules | None
    """Only with these are keys held to patterns, and counted."""
    _is_mistake: Callable[[Schemas], bool]
    """A key whose schemas admit nothing by mistake takes any value."""
    _large: LargeObjects

    def whole(
        self, shape: Shape, written: ObjectFormat, *, closed: bool, ordered: bool
    ) -> str | None:
        """None if no object fits. A `closed` one has only the keys that the client named."""
        by_name = self._listed(shape, written, shape.as_written() if closed else shape)
        if by_name is None:
            return None
        members = list(by_name.values())
        others = [] if closed else self._unlisted(shape, written)
        required = [member for member, needed in members if needed]
        least, most = shape.count_range("minProperties", "maxProperties")
        if self._strings is None:
            least, most = 0, None
        room = None if others else len(members)
        if any(max(least, len(required)) > limit for limit in (most, room) if limit is not None):
            return None
        counts = least, None if room is not None and (most or 0) >= room else most
        if ordered:
            # No one order is the client's where an open object draws on several lists.
            lists = _lists(shape, by_name) if others and counts == (0, None) else []
            if len(lists) > 1 and (
                mixed := interleaved(self._rules, written.syntax, lists, others)
            ):
                return mixed
            return in_order(self._rules, written.syntax, members, others, counts)
        optional = [member for member, needed in members if not needed]
        is_exact = self._strings is not None and counts == (0, None)
        if is_exact and (rule := self._large.any_order(written.syntax, required, optional, others)):
            return rule
        return any_order(self._rules, written.syntax, required, optional, others, counts)

    def _listed(
        self, shape: Shape, written: ObjectFormat, naming: Shape
    ) -> dict[str, tuple[str, bool]] | None:
        """Each member that can be written, and whether it is required."""
        self._resolver.steps += len(shape.names) * len(shape.parts)
        members = {}
        for name in _spellable(shape, written.syntax):
            is_allowed = name in naming.names and (
                self._strings is None or is_allowed_name(self._resolver, shape, name)
            )
            schemas = self._resolver.schemas_of(shape, name) if is_allowed else (False,)
            rest = written.after_key(schemas)
            if rest is None and self._is_mistake(schemas):
                rest = written.after_key(())
            if rest is None and name in shape.required:
                return None
            if rest is not None:
                member = self._member(_key(name, written.syntax), rest, written.syntax)
                members[name] = member, name in shape.required
        return members

    def _unlisted(self, shape: Shape, written: ObjectFormat) -> list[str]:
        if self._strings is not None:
            kinds = other_keys(self._resolver, self._strings, shape)
            if (
                len(kinds) <= _MAX_NAMED_KEYS
                and (found := self._of(kinds, shape, written)) is not None
            ):
                return found
        return self._of([any_other_key(shape)], shape, written) or []

    def _of(self, kinds: list[KeyKind], shape: Shape, written: ObjectFormat) -> list[str] | None:
        """None if one kind of key cannot be written exactly."""
        syntax, members = written.syntax, []
        for keys, schemas in kinds:
            if (rest := written.after_key(schemas)) is None:
                continue
            key: str | None
            if keys is None:
                key = written.other_keys.besides(_spellable(shape, syntax))
            elif isinstance(keys, str):
                key = _key(keys, syntax) if writable(syntax.spell(keys)) else None
            else:
                assert self._strings is not None
                key = self._strings.written(keys, written.other_keys.quoting)
            if key is None:
                return None
            members.append(self._member(key, rest, syntax))
        return members

    def _member(self, key: str, rest: str, syntax: ObjectSyntax) -> str:
        add = self._rules.add
        return f"{add(key)} {rest}" if syntax.shares_keys else add(f"{key} {rest}")


def _lists(shape: Shape, members: dict[str, tuple[str, bool]]) -> list[Listed]:
    """Each member in the first `properties` that has it, or else by itself."""
    left, lists = dict(members), []
    for names in shape.as_written().each("properties", dict):
        lists.append([left.pop(name) for name in names if name in left])
    return [*filter(None, lists), *([member] for member in left.values())]


def _key(name: str, syntax: ObjectSyntax) -> str:
    return f"{literal(syntax.spell(name))} {syntax.key_end}"


def _spellable(shape: Shape, syntax: ObjectSyntax) -> list[str]:
    return [name for name in shape.names if writable(syntax.spell(name))]
