"""`names.txt` has a line for each module of the released main: its path, then its public names.

`calls.txt` has one for each function, class and method, with its parameters. Those after `*` take
only keywords, and `=` marks a default. Both leave out a replica's own whose mechanism is gone.
"""

import inspect
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import msgspec
import pytest
from starlette.requests import Request

from guiderail.deployments.ingress.http.response_store import ResponseStore
from guiderail.deployments.settings import FrontSettings
from tests.support.grammars import FAMILIES, family

RELEASED, CALLS = (
    [line.split() for line in Path(__file__).with_name(file).read_text().splitlines()]
    for file in ("names.txt", "calls.txt")
)


@pytest.mark.parametrize(("path", "names"), [(path, names) for path, *names in RELEASED])
def test_released_names_import_from_their_old_paths(path, names):
    module = import_module(path)
    assert [name for name in names if not hasattr(module, name)] == []
    assert not hasattr(module, "never_released")


def takes(function, released):
    """Each argument by keyword, each in its old place, and only those that it needed."""
    today = inspect.signature(function)
    today = today.replace(parameters=[p for p in today.parameters.values() if p.name != "self"])
    names = [word.rstrip("=") for word in released]
    in_order = names[: [*names, "*"].index("*")]
    try:
        today.bind(**{name: name for name in names if name != "*"})
        today.bind(**{word: word for word in released if word.isidentifier()})
        return list(today.bind_partial(*in_order).arguments) == in_order
    except TypeError:
        return False


def test_released_calls_take_their_old_arguments():
    found = [(name, pkgutil.resolve_name(f"guiderail.{name}"), words) for name, *words in CALLS]
    assert [name for name, function, words in found if not takes(function, words)] == []


def test_parts_take_their_fields_in_the_released_order():
    from guiderail.deployments.ingress.dialects.anthropic import decoder as anthropic
    from guiderail.deployments.ingress.dialects.chat import decoder as chat

    assert anthropic.ContentBlock("document", None, {}, "Tides").title == "Tides"
    sent = {"role": "user", "thinking_blocks": [{"type": "a", "text": "b", "image_url": "c"}]}
    (part,) = msgspec.convert(sent, chat.ChatMessage).thinking_blocks
    assert isinstance(part, chat.ChatPart)
    assert part == chat.ChatPart("a", "b", "c")


async def test_a_body_is_decoded_by_the_released_calls():
    from guiderail.deployments.ingress.api.bodies import decode_sized_body
    from guiderail.deployments.ingress.api.stored_responses import StoredResponses
    from guiderail.deployments.ingress.dialects.responses.decoder import read_responses_request

    async def receive():
        return {"type": "http.request", "body": b'{"model": "m", "input": "Ebb", "top_k": 3}'}

    sent = Request({"type": "http", "headers": []}, receive)
    request, size = await decode_sized_body(sent, read_responses_request)
    stored = StoredResponses(ResponseStore(lambda: FrontSettings(models={})), "me", seals=True)
    assert (await stored.decode(request, size)).generation.sampling.top_k == 3


def test_a_moved_program_runs_under_its_old_name():
    command = [sys.executable, "-m", "guiderail.cluster.node"]
    assert "NodePlan" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize("name", FAMILIES)
def test_a_vocabulary_still_takes_half_a_surrogate_pair(name):
    encode = family(name).vocabulary.encode_text
    assert encode("cut \ud83d") == encode("cut \ufffd")
