"""Over random schemas: what is valid can be written, and what is written is valid or reported."""

import json
import random
from collections import Counter
from itertools import islice, permutations, product

import pytest
from jsonschema import Draft202012Validator

from guiderail.errors import RequestError
from guiderail.parsers.events import CallArguments
from guiderail.parsers.schema.validation import answer_misfit, call_misfit
from tests.support.grammars import Grammar, answer, chat, family, tool
from tests.support.random_schemas import Schemas, value_near


def orders(value):
    """The value with its keys in each order, of which an answer's grammar takes one."""
    if isinstance(value, list):
        yield from map(list, product(*map(orders, value)))
    elif isinstance(value, dict):
        for keys in permutations(value):
            for items in product(*(orders(value[key]) for key in keys)):
                yield dict(zip(keys, items, strict=True))
    else:
        yield value


class AsAnswer:
    def __init__(self, schema):
        self.format = answer("json_schema", schema)
        self.grammar = Grammar("glm", chat(answer=self.format))

    def accepts(self, value):
        texts = (json.dumps(one, ensure_ascii=False) for one in islice(orders(value), 2000))
        return any(map(self.grammar.accepts, texts))

    def read(self, ids):
        text = self.grammar.vocabulary.decode(ids[:-1])
        return text, answer_misfit(self.format, text)


class AsTool:
    def __init__(self, name, schema):
        self.tool = tool(schema, strict=True)
        self.chat = chat(self.tool, tool_choice="required", parallel_tool_calls=False)
        self.name, self.grammar = name, Grammar(name, self.chat)
        self.accepts = self.grammar.accepts_call

    def read(self, ids):
        parser = family(self.name).parser(self.chat)
        events = parser.feed(ids) + parser.finish(cut=False)
        text = "".join(event.text for event in events if isinstance(event, CallArguments))
        return text, call_misfit(self.tool, 0, text)


def repeats_a_key(text):
    counts = []
    json.loads(text, object_pairs_hook=lambda pairs: counts.append(len(pairs) - len(dict(pairs))))
    return any(counts)


@pytest.mark.lengthy
@pytest.mark.parametrize("conditions", [False, True])
@pytest.mark.parametrize("place", ["answer", "k3", "glm"])
@pytest.mark.parametrize("count", [12, pytest.param(60, marks=pytest.mark.slow)])
def test_a_grammar_and_its_schema_agree(place, conditions, count):
    seen = Counter()
    for seed in range(count):
        rng = random.Random(f"{place} {conditions} {seed}")
        schema = Schemas(rng, conditions=conditions).root()
        is_valid = Draft202012Validator(schema).is_valid
        values = [value_near(rng, schema, 4) for _ in range(40)]
        values = [value for value in values if isinstance(value, dict)]
        try:
            under = AsAnswer(schema) if place == "answer" else AsTool(place, schema)
        except RequestError:
            assert not any(map(is_valid, values)), schema
            continue
        # A tool that no call fits is opened, and GLM writes 7 and "7" alike.
        is_exact = not conditions and place != "glm" and any(map(is_valid, values))
        for value in values:
            fits, accepted = is_valid(value), under.accepts(value)
            assert accepted == fits or (accepted and not is_exact), (schema, value)
            seen[fits, accepted] += any(map(is_valid, values))
        for ids in filter(None, (under.grammar.sample(rng, 300) for _ in range(4))):
            text, misfit = under.read(ids)
            seen["sampled"] += 1
            if not is_valid(json.loads(text)):
                assert misfit is not None, (schema, text)
                assert not is_exact or repeats_a_key(text), (schema, text)
    assert min(seen[True, True], seen[False, False], seen["sampled"]) > count
    assert seen[False, True] < seen[False, False] / (4 if place == "glm" else 20), seen
