"""A small vocabulary, grammars of known cost on it, and a way to compare compiled grammars."""

import asyncio
import itertools
import json
import random
import string
import time
from functools import cache

from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from guiderail.grammar_cache.records import Limits
from guiderail.grammar_cache.token_table import TokenTable

LIMITS = Limits(timeout_s=30, memory_mb=4096)
MARKER, STOP = 256, 257

_serial = itertools.count()


@cache
def made_up_table(seed=0, words=20_000):
    rng = random.Random(seed)
    letters = string.ascii_lowercase + " "
    spelled = {"".join(rng.choices(letters, k=rng.randint(2, 9))) for _ in range(2 * words)}
    chosen = rng.sample(sorted(spelled), words)
    tokens = [bytes([byte]) for byte in range(256)] + [b"<call>", b"<end>"]
    tokens += [word.encode() for word in chosen]
    return TokenTable(tuple(tokens), frozenset({MARKER, STOP}), (STOP,))


def regex(pattern):
    return Constraint(ConstraintType.REGEX, Syntax.REGEX, pattern)


def ebnf(text):
    return Constraint(ConstraintType.EBNF, Syntax.EBNF, text)


def schema(document):
    return Constraint(ConstraintType.JSON_SCHEMA, Syntax.JSON_SCHEMA, json.dumps(document))


def cheap():
    """Never the same twice, as are the next two."""
    return regex(f"(yes|no) {next(_serial)}")


def costly():
    """Some tenths of a second to compile, and many times quicker to load."""
    return regex(f"[a-z ]{{0,35}}!{next(_serial)}")


def endless():
    """Takes minutes, in little memory."""
    strings = [f'[^"{letter}{next(_serial)}]{{0,120}}' for letter in string.ascii_letters * 4]
    return regex('"'.join(strings))


def many_rules(count):
    """Quick to compile, while xgrammar's serialized form grows with the square of `count`."""
    rules = "".join(f'r{n} ::= "a{n}" r{n + 1} | "b"\n' for n in range(count))
    return ebnf(f'root ::= "{next(_serial)}" r0\n{rules}r{count} ::= "c"')


def masks_along_a_walk(grammar, seed, steps=40):
    """Equal for two grammars that allow the same tokens, since the walk follows the masks."""
    import numpy
    import xgrammar

    rng = random.Random(seed)
    matcher = xgrammar.GrammarMatcher(grammar)
    size = grammar.tokenizer_info.vocab_size
    mask = xgrammar.allocate_token_bitmask(1, size)
    masks = []
    while len(masks) < steps and not matcher.is_terminated():
        matcher.fill_next_token_bitmask(mask)
        bits = numpy.unpackbits(mask.numpy().view(numpy.uint8), bitorder="little")[:size]
        masks.append(bits.tobytes())
        allowed = numpy.flatnonzero(bits)
        # Left to chance, a walk would never close a string.
        closers = [token for token in (*b'"]},', MARKER) if bits[token]]
        token = rng.choice(closers if closers and rng.random() < 0.3 else allowed)
        assert matcher.accept_token(int(token))
    return masks


async def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)
    return value
