"""GLM does not write a value's type, so its parser must find the reading that fits."""

import json

import pytest

from guiderail.deployments.ingress.streams.choice import Choice
from guiderail.deployments.messages import Delta
from guiderail.parsers.events import CallArguments
from tests.support.grammars import Grammar, call_text, chat, taking, tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ACTIONS = {
    "oneOf": [
        {"properties": {"op": {"const": op}, "v": schema}, "required": ["op", "v"]}
        for op, schema in (("type", STRING), ("scroll", INTEGER), (7, STRING))
    ]
}


@pytest.mark.parametrize(
    ("parameters", "calls"),
    [
        (ACTIONS, [{"op": "type", "v": "90210"}, {"op": "scroll", "v": 9}, {"op": 7, "v": "1"}]),
        (
            taking({"enum": ["1", "true", 3, False]}),
            [{"value": v} for v in ("1", "true", 3, False)],
        ),
        (taking({"anyOf": [STRING, INTEGER | {"minimum": 100}]}), [{"value": "5"}, {"value": 100}]),
        (taking({"type": "STRING"}), [{"value": "90210"}]),
        (taking({"type": "str"}), [{"value": "null"}]),
        (taking(STRING | {"nullable": True}), [{"value": None}, {"value": "1"}]),
    ],
)
def test_a_call_that_the_grammar_accepts_is_read_back_as_it_fits(parameters, calls):
    conversation = chat(tool(parameters))
    grammar = Grammar("glm", conversation)
    text = "".join(call_text("glm47", "f", call.items()) for call in calls)
    ids = grammar.vocabulary.encode_markup(text)
    assert grammar.accepts(ids)
    events = Choice(grammar.model, conversation).feed(Delta(ids, "stop"))
    pieces = [event for event in events if isinstance(event, CallArguments)]
    for index, call in enumerate(calls):
        assert "".join(piece.text for piece in pieces if piece.index == index) == json.dumps(call)
    assert not events[-1].misfits
