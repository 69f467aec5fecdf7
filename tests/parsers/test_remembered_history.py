"""A preprocessor remembers the ids of a history's pieces, and reads a template by a short cut."""

import json
import random
import sys

import pytest
from cachetools import LRUCache
from jinja2.sandbox import ImmutableSandboxedEnvironment

from guiderail.parsers.checkpoint import chat_template
from guiderail.parsers.registry import load_family
from tests.support.model_files import glm_files, k3_files, smollm2_files
from tests.support.turns import conversation_of

# Pieces that merge with their neighbours, or spell a marker alone or together.
PIECES = ["tide", " ", "\n", "\n\n", "  ", "s", "'s", "12", "3", "é", "潮", "🌊"]
PIECES += ["<|user|>", "<", "think>", "</think>"]


def edited(messages, dice):
    """Mostly one more turn; sometimes an edit, a cut or a compaction."""

    def text():
        return "".join(dice.choices(PIECES, k=dice.randint(1, 12)))

    at = 2 * dice.randrange(len(messages) // 2 + 1)
    match dice.choice(["grow", "call"] * 2 + ["edit", "cut", "compact"]) if messages else "start":
        case "grow":
            answer = {"role": "assistant", "content": text(), "reasoning_content": text()}
            return [*messages, answer, {"role": "user", "content": text()}]
        case "call":
            function = {"name": "f", "arguments": json.dumps({"text": text(), "n": [1]})}
            answer = {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}
            return [*messages, answer, {"role": "tool", "tool_call_id": "c", "content": text()}]
        case "edit":
            longer = messages[at] | {"content": messages[at]["content"] + text()}
            return [*messages[:at], longer, *messages[at + 1 :]]
        case "cut":
            return messages[: at + 1]
    return [{"role": "user", "content": text()}]


@pytest.mark.parametrize("files", [glm_files, k3_files, smollm2_files])
def test_each_turns_ids_are_those_of_a_fresh_tokenization(files, monkeypatch):
    warm = load_family(str(files()))
    warm.vocabulary._segments = LRUCache(12_000, getsizeof=lambda entry: entry[1])
    stock = chat_template._ENVIRONMENT.overlay()
    stock.__class__ = ImmutableSandboxedEnvironment
    monkeypatch.setattr(chat_template, "_ENVIRONMENT", stock)
    fresh, dice, messages = load_family(str(files())), random.Random(0), []
    assert fresh.vocabulary is not warm.vocabulary
    for _ in range(300):
        messages = edited(messages, dice)
        conversation = conversation_of({"messages": messages})
        fresh.vocabulary._segments.clear()
        monkeypatch.setattr(chat_template, "_PAGE_CHARACTERS", sys.maxsize // 2)
        whole = fresh.prompt(conversation)
        monkeypatch.setattr(chat_template, "_PAGE_CHARACTERS", dice.choice([1, 60, 200]))
        assert warm.prompt(conversation) == whole
    assert warm.vocabulary._segments.currsize > 10_000
