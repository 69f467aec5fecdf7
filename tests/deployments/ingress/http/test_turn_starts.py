"""A turn that the client has begun, and the reasoning that earlier turns keep."""

import pytest

from guiderail.parsers.dialects.thinking import with_template_defaults
from tests.support.grammars import Grammar, call_text
from tests.support.model_files import family_of, k3_files
from tests.support.real_glm import real_glm
from tests.support.replayed_api import FOLDERS, HELLO, refusal, turn_text
from tests.support.shown import last_family, shown
from tests.support.turns import conversation_of, xtml

every_family = pytest.mark.parametrize("model", FOLDERS)
BEGUN = {"role": "assistant", "content": "It leaves at"}
PREFILLS = [
    ("chat", {"messages": [*HELLO, BEGUN | {"partial": True}]}),
    ("chat", {"messages": [*HELLO, BEGUN | {"prefix": True}]}),
    (
        "chat",
        {
            "messages": [*HELLO, BEGUN],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    ),
    ("responses", {"input": [*HELLO, BEGUN | {"status": "incomplete"}]}),
    ("messages", {"messages": [*HELLO, BEGUN]}),
]


def editing(keep):
    return {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}}


KEEP_ALL = [
    {"chat_template_kwargs": {"clear_thinking": False}},
    {"chat_template_kwargs": {"preserve_thinking": True}},
    {"thinking": {"clear_thinking": False}},
    {"thinking": {"type": "enabled", "keep": "all"}},
    {"reasoning": {"context": "all_turns"}},
    {"clear_thinking": False},
    {"preserve_thinking": True},
    {"reasoning_history": "preserved"},
    editing("all"),
    editing({"type": "all"}),
]
TURNS = [
    message
    for thought in ("First.", "Second.")
    for message in (*HELLO, {"role": "assistant", "content": "So.", "reasoning": thought})
]


@every_family
@pytest.mark.parametrize(("dialect", "body"), PREFILLS)
async def test_a_begun_answer_is_continued(api, model, dialect, body):
    api.pipeline.output = " noon." + (xtml("«/response»«/message»") if model == "kimi_k3" else "")
    response = await getattr(api, dialect)(model=model, tools=[{"name": "f"}], **body)
    assert '" noon."' in response.text
    family, conversation = last_family(api), api.pipeline.conversation
    assert family.parser(conversation).in_reasoning is False
    ending = xtml("«think»«/think»«response»") if model == "kimi_k3" else "</think>"
    text = family.vocabulary.decode(api.pipeline.prompt_ids)
    assert text.endswith(f"{ending}It leaves at")
    assert text.count("It leaves at") == 1
    grammar = Grammar(family, conversation.terms())
    assert grammar.accepts(api.pipeline.output)
    assert grammar.accepts(" noon." + call_text(model, "f", []))


@every_family
async def test_begun_reasoning_is_continued_or_closed(api, model):
    plain = await shown(api, api.chat(model=model))
    begun = {"role": "assistant", "reasoning_content": "Hm,", "partial": True}
    api.pipeline.output = turn_text(model, " yes.", "Noon.").removeprefix("<think>")
    response = await api.chat(model=model, messages=[*HELLO, begun])
    message = response.json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (" yes.", "Noon.")
    assert last_family(api).vocabulary.decode(api.pipeline.prompt_ids) == plain + "Hm,"
    close = xtml("«/think»«response»") if model == "kimi_k3" else "</think>"
    both = await shown(api, api.chat(model=model, messages=[*HELLO, begun | {"content": "At"}]))
    assert both == f"{plain}Hm,{close}At"


async def test_a_prefill_is_text_and_takes_no_constraint(api):
    await api.messages(messages=[*HELLO, BEGUN | {"content": "<|user|>"}])
    assert api.pipeline.prompt_ids.count(last_family(api).vocabulary.controls["<|user|>"]) == 1
    assert refusal(await api.messages(messages=[*HELLO, BEGUN], regex="a")) == "regex"
    assert refusal(await api.chat(add_generation_prompt=False)) == "add_generation_prompt"
    calling = {"role": "assistant", "content": [{"type": "tool_use", "name": "f"}]}
    assert refusal(await api.messages(messages=[*HELLO, calling])) == "messages[1]"


def thoughts_shown(family, conversation):
    text = family.vocabulary.decode(family.prompt(conversation).token_ids)
    return [thought for thought in ("First.", "Second.") if thought in text]


@pytest.mark.parametrize("spelling", KEEP_ALL)
def test_every_spelling_keeps_the_reasoning(spelling):
    first, second = (
        real_glm().prompt(conversation_of({"messages": messages, **spelling})).token_ids
        for messages in (TURNS[:3], [*TURNS, *HELLO])
    )
    assert second[: len(first)] == first
    assert thoughts_shown(real_glm(), conversation_of({"messages": [*TURNS, *HELLO]})) == []


@pytest.mark.parametrize(
    ("spelling", "kept"),
    [
        ({"reasoning": {"context": "current_turn"}}, []),
        (editing({"type": "thinking_turns", "value": 1}), ["Second."]),
        (editing({"type": "thinking_turns", "value": 2}), ["First.", "Second."]),
    ],
)
def test_a_limit_on_kept_reasoning_holds_in_both_families(spelling, kept):
    conversation = conversation_of({"messages": [*TURNS, *HELLO], **spelling})
    for family in (real_glm(), family_of(k3_files())):
        assert thoughts_shown(family, conversation) == kept


async def test_to_ask_for_packed_reasoning_is_to_keep_it(api):
    await api.responses(include=["reasoning.encrypted_content"])
    assert api.pipeline.conversation.template_kwargs == '{"clear_thinking": false}'


def test_a_request_overrides_a_models_defaults_in_any_spelling():
    defaults = {"clear_thinking": False, "enable_thinking": False, "tone": "dry"}
    silent = with_template_defaults(conversation_of({}), defaults)
    assert (silent.thinking, silent.template_kwargs) == (
        False,
        '{"tone": "dry", "clear_thinking": false}',
    )
    asked = conversation_of({"reasoning": {"effort": "ultra", "context": "current_turn"}})
    own = with_template_defaults(asked, defaults)
    assert (own.thinking, own.effort, own.template_kwargs) == (
        True,
        "max",
        '{"tone": "dry", "clear_thinking": true}',
    )
