"""What an engine must enforce, and the key that it is cached under."""

import hashlib
from enum import StrEnum

import msgspec

KEY_PREFIX = "guiderail:grammar"

_CHEAP_S = 1.5


class ConstraintType(StrEnum):
    """Who asked for a constraint, and in which field."""

    JSON_SCHEMA = "json_schema"
    REGEX = "regex"
    EBNF = "ebnf"
    STRUCTURAL_TAG = "structural_tag"
    FULL_ASSISTANT_EBNF = "full_assistant_ebnf"


class Syntax(StrEnum):
    """Which of xgrammar's compilers reads a spec."""

    JSON_SCHEMA = "json_schema"
    REGEX = "regex"
    EBNF = "ebnf"
    STRUCTURAL_TAG = "structural_tag"


class Constraint(msgspec.Struct, frozen=True, array_like=True):
    """One grammar for a whole turn. A client's type stays when a tag composes its spec."""

    type: ConstraintType
    syntax: Syntax
    spec: str
    estimated_s: float | None = None
    """Roughly how long it takes to compile. Only a grammar that is all our own has one."""

    @property
    def is_our_ebnf(self) -> bool:
        """Whether the server wrote its rules, from tools or a schema."""
        return self.syntax is Syntax.EBNF and self.type is not ConstraintType.EBNF

    def is_cheap(self, timeout_s: float) -> bool:
        """Whether it is so far inside the limits that an engine may compile it with no verdict."""
        return self.estimated_s is not None and self.estimated_s <= min(_CHEAP_S, timeout_s / 10)

    def key(self, table_digest: str) -> str:
        """The spec is hashed as written, because the order of a schema's keys is enforced."""
        digest = hashlib.sha256(f"{table_digest}\n{self.syntax}\n{self.spec}".encode())
        return f"{KEY_PREFIX}:{self.type}:{digest.hexdigest()[:40]}"
