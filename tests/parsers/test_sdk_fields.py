"""A newer SDK fails here until each field that it adds has been classed in `sdk_fields.toml`."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from guiderail.errors import RequestError
from guiderail.parsers.dialects.anthropic.decoder import MessagesRequest, decode_messages
from guiderail.parsers.dialects.chat.decoder import ChatRequest, decode_chat
from guiderail.parsers.dialects.completions import CompletionRequest, decode_completion
from guiderail.parsers.dialects.responses.decoder import (
    ResponsesRequest,
    decode_responses,
    read_responses_request,
)

CLASSED = tomllib.loads(Path(__file__).with_name("sdk_fields.toml").read_text())
CLASSES = ("honoured", "whole", "harmless", "noted", "refused")
EVERYWHERE = {"type", "role", "cache_control", "prompt_cache_breakpoint"}
HELLO = [{"role": "user", "content": "Hello"}]
ROOTS = {
    "chat": [chat.CompletionCreateParamsStreaming],
    "completions": [completions.CompletionCreateParamsStreaming],
    "responses": [responses.ResponseCreateParamsStreaming],
    "messages": [messages.MessageCreateParamsStreaming, beta_messages.MessageCreateParamsStreaming],
}
DECODERS = {
    "chat": (ChatRequest, decode_chat, {"messages": HELLO}),
    "completions": (CompletionRequest, decode_completion, {"prompt": "Hello"}),
    "responses": (
        ResponsesRequest,
        lambda body: decode_responses(read_responses_request(body)),
        {"input": HELLO},
    ),
    "messages": (MessagesRequest, decode_messages, {"messages": HELLO}),
}
every_dialect = pytest.mark.parametrize("dialect", ROOTS)


def words(table, *classes):
    listed = (table.get(name) for name in classes)
    return {word for text in listed if isinstance(text, str) for word in text.split()}


def inner(hint, wanted):
    if wanted(hint):
        yield hint
    else:
        for argument in get_args(hint):
            yield from inner(argument, wanted)


def tag(fields):
    """The first `type` or `role` that an object may have, without the date of its version."""
    for name in ("type", "role"):
        for literal in inner(fields.get(name), lambda hint: get_origin(hint) is Literal):
            return re.sub(r"_\d{8}$", "", get_args(literal)[0])
    return None


def walk(dialect):
    """The table, name and type of each field that is reached through honoured ones."""
    classed, seen = CLASSED[dialect], set()
    pending = [(root, "request") for root in ROOTS[dialect]]
    for shape, path in pending:
        fields = get_type_hints(shape)
        owner = tag(fields) or path
        if (shape, owner) in seen or owner in words(classed, *CLASSES):
            continue
        seen.add((shape, owner))
        for name in fields.keys() - EVERYWHERE:
            yield owner, name, fields[name]
            if name in words(classed.get(owner, {}), "honoured"):
                pending += [(one, f"{owner}.{name}") for one in inner(fields[name], is_typeddict)]


def sample(hint):
    """A value of this type that asks for something."""
    if is_typeddict(hint):
        return {name: sample(field) for name, field in get_type_hints(hint).items()}
    options = [option for option in get_args(hint) if option is not type(None)]
    if get_origin(hint) is Literal:
        return options[-1]
    if get_origin(hint) in (list, Iterable):
        return [sample(options[0])]
    if options and get_origin(hint) is not dict:
        return sample(options[0])
    return {bool: True, int: 2, float: 0.5, str: "x"}.get(hint, {"a": "x"})


def generation(dialect, **fields):
    _, decode, body = DECODERS[dialect]
    return decode({"model": "m", **body, **fields}).generation


@every_dialect
def test_every_field_is_classed(dialect):
    classed = CLASSED[dialect]
    fields = {(owner, name) for owner, name, _ in walk(dialect)}
    unclassed = [
        f"{owner}: {name}"
        for owner, name in sorted(fields)
        if name not in words(classed.get(owner, {}), *CLASSES)
    ]
    assert not unclassed, "\n".join(unclassed)


@every_dialect
def test_a_requests_own_fields_do_as_they_are_classed(dialect):
    plain, known = generation(dialect), DECODERS[dialect][0].__struct_fields__
    for owner, name, hint in walk(dialect):
        table, outer = CLASSED[dialect].get(owner, {}), owner.split(".")
        if outer[0] != "request":
            continue
        body = {name: sample(hint)} if owner == "request" else {outer[1]: {name: sample(hint)}}
        if name in words(table, "refused"):
            with pytest.raises(RequestError) as refused:
                generation(dialect, **body)
            assert refused.value.param.startswith(".".join([*outer[1:], name]))
        elif name in words(table, "harmless"):
            assert generation(dialect, **body) == plain, name
        elif name in words(table, "noted"):
            assert generation(dialect, **body).prompts[0].left_out, name
        elif owner == "request" and name != "prompt_cache_options":
            assert name in known


@pytest.mark.parametrize("kind", ["clear_tool_uses_20250919", "compact_20260112"])
def test_an_edit_that_we_do_not_make_is_refused(kind):
    with pytest.raises(RequestError, match=kind):
        generation("messages", context_management={"edits": [{"type": kind}]})


def test_other_vendors_fields_are_honoured_or_refused():
    assert generation("chat", do_sample=False, temperature=1).sampling.temperature == 0
    assert generation("chat", priority=0) == generation("chat")
    for dialect in ("chat", "responses", "messages"):
        given = [generation(dialect, priority=n).sampling.priority for n in (-5, 3, 2**70)]
        assert given == [0, 3, 2**31 - 1]


def test_verbosity_is_asked_for_in_words():
    brief = generation("chat", verbosity="low").prompts
    assert generation("responses", text={"verbosity": "low"}).prompts == brief
    assert "brief" in brief[0].messages[0].content[0]


def test_a_cache_key_of_any_length_names_a_conversation():
    assert generation("chat", prompt_cache_key="k").cache_key == "k"
    keys = {generation("responses", prompt_cache_key="k" * 5000 + end).cache_key for end in "ab"}
    assert list(map(len, keys)) == [64, 64]
