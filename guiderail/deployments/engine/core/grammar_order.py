"""What a replica tells its engine's core about a request's grammar."""

import msgspec

from guiderail.grammar_cache.constraint import Constraint


class GrammarOrder(msgspec.Struct, frozen=True, array_like=True):
    """Travels to our backend where vLLM expects a grammar's text."""

    constraint: Constraint
    replay: tuple[int, ...]
    quick: bool = False
