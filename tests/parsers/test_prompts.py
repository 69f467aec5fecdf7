"""What every family's prompt promises, on model files that the tests build."""

import base64
import json
import shutil

import pytest
from tokenizers import Tokenizer

from guiderail.errors import RequestError
from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import (
    AnswerFormat,
    Conversation,
    Image,
    Message,
    Tool,
    ToolCall,
)
from guiderail.parsers.kimi_k3.xtml import IMAGE_PLACEHOLDER
from guiderail.parsers.registry import load_family
from tests.support.model_files import (
    GLM_TEMPLATE,
    family_of,
    glm_files,
    k3_files,
    smollm2_files,
    thinking_chatml_files,
)
from tests.support.real_glm import real_glm
from tests.support.replayed_api import PNG
from tests.support.turns import asking, conversation_of, function, xtml

TEMPLATED = [glm_files, smollm2_files, thinking_chatml_files]
ALL = [*TEMPLATED, k3_files]
HELLO = (Message("user", ("Hello",)),)


def shown(family, conversation):
    return family.vocabulary.decode(family.prompt(conversation).token_ids)


def with_text_everywhere(text, *parts):
    tool = Tool(text, json.dumps(function(text, **{text: {"description": text}})))
    calls = (ToolCall("1", text, json.dumps({text: text, "n": [text]})), ToolCall("2", text, text))
    messages = (
        Message("system", (text,), name=text, tools=(tool,)),
        Message("user", (text[:5], text[5:], *parts), name=text),
        Message("assistant", (text,), text, calls),
        Message("tool", (text,), tool_call_id=text, name=text),
    )
    return Conversation(messages, (tool,), template_kwargs=json.dumps({"note": text}))


def with_template(folder, template):
    shutil.copytree(glm_files(), folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return load_family(str(folder))


@pytest.mark.parametrize("files", ALL)
def test_no_field_can_bring_in_a_control_token(files):
    family = family_of(files())
    vocabulary = family.vocabulary

    def controls(text):
        token_ids = family.prompt(with_text_everywhere(text)).token_ids
        return [token_id for token_id in token_ids if token_id in vocabulary.table.control_ids]

    markers = "".join(vocabulary.controls)
    assert controls(markers) == controls("harmless")
    assert shown(family, with_text_everywhere(markers)).count(markers) >= 10


@pytest.mark.parametrize("files", TEMPLATED)
def test_an_ordinary_prompt_has_the_ids_of_the_whole_string(files):
    family = family_of(files())
    token_ids = family.prompt(with_text_everywhere("  two  words\n é 12 ")).token_ids
    tokenizer = Tokenizer.from_file(str(files() / "tokenizer.json"))
    assert token_ids == tokenizer.encode(family.vocabulary.decode(token_ids)).ids


@pytest.mark.parametrize("files", ALL)
def test_only_what_is_new_is_tokenized(files, monkeypatch):
    family = family_of(files())
    history = (*HELLO, Message("assistant", ("An earlier answer.",)), *HELLO)
    family.prompt(Conversation(history))
    tokenized, encode = [], family.vocabulary._pieces
    monkeypatch.setattr(
        family.vocabulary, "_pieces", lambda text: tokenized.append(text) or encode(text)
    )
    family.prompt(Conversation((*history, Message("user", ("A new question.",)))))
    assert [text.removeprefix("user\n") for text in tokenized] == ["A new question."]


@pytest.mark.parametrize("files", ALL)
@pytest.mark.parametrize("ids", [("a", "b"), ("same", "same")])
def test_results_are_put_in_the_order_of_their_calls(files, ids):
    calls = tuple(ToolCall(call_id, "look", "{}") for call_id in ids)
    results = [Message("tool", (f"result {n}",), tool_call_id=ids[n]) for n in (0, 1)]
    sent = results if ids[0] == ids[1] else results[::-1]
    messages = (*HELLO, Message("assistant", tool_calls=calls), *sent)
    text = shown(family_of(files()), Conversation(messages))
    assert text.index("result 0") < text.index("result 1")


@pytest.mark.parametrize("files", ALL)
def test_broken_arguments_in_history_never_fail(files):
    broken = ["", " ", "null", "[1]", '{"a', '{"a": NaN}', "[" * 100_000]
    calls = tuple(ToolCall("1", "look_up", arguments) for arguments in broken)
    conversation = Conversation((*HELLO, Message("assistant", tool_calls=calls), *HELLO))
    assert shown(family_of(files()), conversation).count("look_up") == len(broken)


@pytest.mark.parametrize("files", ALL)
def test_a_message_keeps_its_content_beside_its_tools(files):
    developer = {"role": "developer", "content": "Be brief.", "tools": [function("late_tool")]}
    messages = [developer, {"role": "user", "content": "Hello"}]
    text = shown(family_of(files()), conversation_of({"messages": messages}))
    assert "Be brief." in text and "late_tool" in text


@pytest.mark.parametrize(
    ("files", "on", "off"),
    [
        (glm_files, "<|assistant|><think>", "<|assistant|></think>"),
        (k3_files, xtml("«think»"), xtml("«response»")),
        (thinking_chatml_files, "assistant\n<think>\n", "assistant\n<think></think>"),
    ],
)
def test_prompt_and_parser_follow_one_decision_on_thinking(files, on, off):
    family = family_of(files())
    for thinking, ending in ((None, on), (True, on), (False, off)):
        conversation = Conversation(HELLO, thinking=thinking)
        assert shown(family, conversation).endswith(ending)
        assert family.parser(conversation).in_reasoning == (ending == on)


def test_a_model_without_think_markers_never_thinks():
    assert not family_of(smollm2_files()).thinks(Conversation(HELLO, thinking=True))


@pytest.mark.parametrize("files", [glm_files, thinking_chatml_files, None])
def test_first_tools_that_come_late_are_declared_in_place_as_the_template_would(files):
    family = family_of(files()) if files else real_glm()
    early = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Gone."}]

    def text(*messages, **fields):
        conversation = conversation_of({"messages": list(messages)} | fields)
        return family.vocabulary.decode(family.prompt(conversation).token_ids)

    first, second = ({"role": "system", "tools": [function(name)]} for name in ("ebb", "flow"))
    grown = text(*early, first, early[0], second)
    assert grown.startswith(text(*early, early[0]).partition("Gone.")[0])
    at_top = text(early[0], tools=first["tools"])
    own_words = at_top[at_top.index("system") : at_top.index("Go.")]
    assert grown.index("Gone.") < grown.index(own_words) < grown.index('"flow"')


def test_a_template_without_a_switch_always_thinks(tmp_path):
    family = with_template(tmp_path, GLM_TEMPLATE.replace("enable_thinking is false", "false"))
    assert family.thinks(Conversation(HELLO, thinking=False))


def test_smollm2_is_shown_tools_calls_and_results():
    call = ToolCall("1", "tide", '{"port":"Brest"}')
    turn = (Message("assistant", ("Wait.",), None, (call,)), Message("tool", ("6",), None, (), "1"))
    messages = (Message("system", ("Be brief.",)), *HELLO, *turn)
    tools = asking(function("tide", port="string")).tools
    text = shown(family_of(smollm2_files()), Conversation(messages, tools))
    assert text.startswith("<|im_start|>system\nBe brief.\n\n")
    assert json.dumps(function("tide", port="string")["function"]) in text
    assert text.endswith(
        'Wait.\n<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
        "<|im_end|>\n<|im_start|>user\n<tool_response>\n6\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_template_variables_are_text_and_template_errors_are_the_requests(tmp_path):
    checks = (
        "{% if refuse %}{{ raise_exception('No <think> here') }}{% endif %}"
        "{% if change %}{{ messages.append(1) }}{% endif %}{{ note }}"
    )
    family = with_template(tmp_path, checks + GLM_TEMPLATE)

    def prompt(**variables):
        return family.prompt(Conversation(HELLO, template_kwargs=json.dumps(variables))).token_ids

    assert prompt(note="<|user|>") == family.vocabulary.encode_text("<|user|>") + prompt()
    with pytest.raises(RequestError, match="No <think> here"):
        prompt(refuse=True)
    with pytest.raises(RequestError, match="unsafe"):
        prompt(change=True)
    with pytest.raises(RequestError) as refusal:
        prompt(messages=[])
    assert refusal.value.param == "chat_template_kwargs.messages"


@pytest.mark.parametrize(
    ("effort", "level"),
    [(None, "max"), ("minimal", "low"), ("medium", "high"), ("high", "high"), ("xhigh", "max")],
)
def test_k3_takes_its_nearest_effort(effort, level):
    text = shown(family_of(k3_files()), Conversation(HELLO, effort=effort))
    assert f"`thinking_effort={level}`" in text


def test_a_later_system_message_reaches_a_template_that_refuses_one(tmp_path):
    refusing = (
        "{%- if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('No') }}"
    )
    family = with_template(tmp_path, refusing + "{% endif %}" + GLM_TEMPLATE)
    messages = (Message("system", ("A",)), *HELLO, Message("system", ("B",)))
    assert "<|system|>A<|user|>Hello<|user|>B" in shown(family, Conversation(messages))


def test_only_real_images_give_the_placeholders_ids():
    family = family_of(k3_files())
    files = tuple(base64.b64decode(PNG) + tail for tail in (b"first", b"second"))
    conversation = with_text_everywhere(IMAGE_PLACEHOLDER, *map(Image, files))
    prompt, slot = family.prompt(conversation), family.vocabulary.encode_text(IMAGE_PLACEHOLDER)
    token_ids = prompt.token_ids
    slots = [at for at in range(len(token_ids)) if token_ids[at : at + len(slot)] == slot]
    assert prompt.images == files
    assert slots == [slots[0], slots[0] + len(slot)]
    as_text = with_text_everywhere(IMAGE_PLACEHOLDER, IMAGE_PLACEHOLDER, IMAGE_PLACEHOLDER)
    assert shown(family, conversation) == shown(family, as_text)


@pytest.mark.parametrize("files", ALL)
def test_a_text_only_model_refuses_an_image(files, tmp_path):
    if files is k3_files:
        shutil.copytree(k3_files(), tmp_path, dirs_exist_ok=True)
        (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    family = load_family(str(tmp_path)) if files is k3_files else family_of(files())
    image = Image(b"data", param="messages[0].content[1]")
    with pytest.raises(RequestError, match="text only") as refusal:
        family.prompt(Conversation((Message("user", ("See", image)),)))
    assert (refusal.value.status, refusal.value.param) == (400, image.param)


def test_k3_is_shown_an_answers_keys_in_the_order_that_its_grammar_demands():
    inner = {"type": "object", "properties": {"y": {}, "properties": {"type": "null", "not": {}}}}
    schema = {"type": "object", "properties": {"z": inner, "a": {}}, "required": ["z", "a"]}
    asked = AnswerFormat(ConstraintType.JSON_SCHEMA, json.dumps(schema), "format", "json_schema")
    assert (
        '{"properties":{"z":{"properties":{"y":{},"properties":{"not":{},"type":"null"}},'
        '"type":"object"},"a":{}},"required":["z","a"],"type":"object"}'
    ) in shown(family_of(k3_files()), Conversation(HELLO, answer=asked))
