"""What every family's parser promises, and the deviations that each one tolerates."""

import json
import random
from itertools import repeat

import pytest

from guiderail.parsers.call_writer import TRUSTED_JSON_CHARACTERS
from guiderail.parsers.events import CallArguments, CallStart, Text
from guiderail.parsers.plain import PlainParser
from tests.support.model_files import (
    family_of,
    glm_files,
    k3_files,
    smollm2_files,
    thinking_chatml_files,
)
from tests.support.turns import Turn, asking, function, read_turn, xtml

SAVE = function(
    "save", text="string", size="integer", edits="array", note={"type": ["string", "null"]}
)
PING = function("ping")
ALL = [glm_files, k3_files, smollm2_files, thinking_chatml_files]
THINKING = [glm_files, k3_files, thinking_chatml_files]
CHATML = [smollm2_files, thinking_chatml_files]


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


def calling(family, arguments):
    if family.name == "glm47":
        pairs = "".join(
            f"<arg_key>{key}</arg_key><arg_value>{as_text(value)}</arg_value>"
            for key, value in arguments.items()
        )
        return f"<tool_call>save{pairs}</tool_call>"
    if family.name == "kimi_k3":
        kinds = {str: "string", int: "number", list: "array"}
        pairs = "".join(
            f'«argument key="{key}" type="{kinds[type(value)]}"»{as_text(value)}«/argument»'
            for key, value in arguments.items()
        )
        return xtml(f'«/response»«tools»«call tool="save" index="1"»{pairs}«/call»«/tools»')
    return f"<tool_call>\n{json.dumps({'name': 'save', 'arguments': arguments})}\n</tool_call>"


def think_close(family):
    return xtml("«/think»«response»") if family.name == "kimi_k3" else "</think>"


def read(files, conversation, output, **options):
    family = family_of(files())
    turn = read_turn(family, conversation, output, **options)
    assert read_turn(family, conversation, output, sizes=repeat(1), **options) == turn
    return turn


@pytest.mark.parametrize("files", ALL)
@pytest.mark.parametrize(
    "arguments",
    [
        {"text": 'a "line" }\\\n' * 300},
        {"note": "nothing but prose. " * 200},
        {"edits": [{"old": "a}\\", "new": "é" * 9}] * 100},
    ],
    ids=["string", "nullable", "array"],
)
def test_long_arguments_stream_as_they_are_written(files, arguments):
    family = family_of(files())
    parser, turn = family.parser(asking(SAVE)), Turn()
    silence = longest_silence = 0
    for token_id in family.vocabulary.encode_markup(calling(family, arguments)):
        events = parser.feed([token_id])
        turn.take(events)
        silence = 0 if events else silence + len(family.vocabulary.decode([token_id]))
        longest_silence = max(longest_silence, silence)
    assert turn.take(parser.finish(cut=False)).parsed_calls == [("save", arguments)]
    assert longest_silence < (TRUSTED_JSON_CHARACTERS + 20 if "edits" in arguments else 100)


@pytest.mark.parametrize("files", ALL)
def test_tokens_that_arrive_together_make_one_event_and_ids_never_repeat(files):
    family = family_of(files())
    output = family.vocabulary.encode_markup("Saving it now." + calling(family, {"text": "a b c"}))
    turns = [family.parser(asking(SAVE)).feed(output) for _ in range(2)]
    assert [type(event) for event in turns[0][:3]] == [Text, CallStart, CallArguments]
    assert len(turns[0]) == 4
    assert turns[0][1].id != turns[1][1].id


@pytest.mark.parametrize("files", ALL)
def test_nothing_is_a_call_when_the_choice_is_none(files):
    output = calling(family_of(files()), {"size": 1})
    turn = read(files, asking(SAVE, tool_choice="none"), output)
    assert not turn.calls and not turn.unfinished
    assert turn.content == ("" if files is k3_files else output)


@pytest.mark.parametrize("files", ALL)
@pytest.mark.parametrize("tools", [[], [SAVE]], ids=["no tools", "tools"])
def test_markers_in_a_constrained_answer_are_data(files, tools):
    family = family_of(files())
    thinking = files in THINKING
    conversation = asking(*tools, thinking=thinking, regex=".*")
    lead = "Hm." + think_close(family) if thinking else ""
    end = xtml("«/response»«/message»") if files is k3_files else ""
    quoted = f' {{"a": "<think></think>{calling(family, {"size": 1})}<|im_start|>"}}'
    for answer in (quoted, "  "):
        turn = read(files, conversation, lead + answer + end)
        assert (turn.content, turn.calls) == (answer, [])


@pytest.mark.parametrize("files", ALL)
def test_a_constrained_turn_may_be_calls_instead(files):
    output = "\n" + calling(family_of(files()), {"size": 1})
    turn = read(files, asking(SAVE, regex="yes|no"), output)
    assert (turn.content, turn.parsed_calls) == ("", [("save", {"size": 1})])


@pytest.mark.parametrize("files", [glm_files, k3_files, thinking_chatml_files])
def test_markers_spelled_in_ordinary_tokens_are_text(files):
    family = family_of(files())
    text = think_close(family) + calling(family, {"size": 1})
    turn = read(files, asking(SAVE, thinking=True), family.vocabulary.encode_text(text))
    assert (turn.reasoning, turn.content, turn.calls) == (text, "", [])


@pytest.mark.parametrize("files", THINKING)
@pytest.mark.parametrize("reasoning", ["", "Tides 🌊 turn.", "No <tool_call> nor <tool_call>sa"])
def test_reasoning_tokens_are_exact(files, reasoning):
    family = family_of(files())
    token_ids = family.vocabulary.encode_markup(reasoning)
    for rest in (think_close(family) + "Yes.", calling(family, {"size": 1})):
        output = token_ids + family.vocabulary.encode_markup(rest)
        turn = read(files, asking(SAVE, thinking=True), output)
        assert (turn.reasoning, turn.reasoning_tokens) == (reasoning, len(token_ids))


@pytest.mark.parametrize("files", ALL)
def test_stop_special_and_unused_ids_never_reach_the_client(files):
    family = family_of(files())
    vocabulary = family.vocabulary
    unused = [index for index, token in enumerate(vocabulary.table.tokens) if not token]
    hidden = [*vocabulary.table.stop_ids, *vocabulary.special_ids, *unused]
    output = [*vocabulary.encode_text("one"), *hidden, *vocabulary.encode_text(" two")]
    assert read(files, asking(SAVE), output).content == "one two"
    assert PlainParser(vocabulary).feed(output) == [Text("one two")]


def test_a_plain_completion_keeps_markers_and_blanks_but_no_half_character():
    vocabulary = family_of(glm_files()).vocabulary
    parser = PlainParser(vocabulary)
    events = parser.feed(vocabulary.encode_markup(" </think>🌊🌊")[:-1]) + parser.finish(cut=True)
    assert events == [Text(" </think>🌊")]


@pytest.mark.parametrize("files", ALL)
def test_any_jumble_of_tokens_reads_the_same_in_any_chunks(files):
    family = family_of(files())
    vocabulary, rng = family.vocabulary, random.Random(7)
    sample = calling(family, {"size": 1, "text": "é🌊", "edits": [1]}) + think_close(family)
    sample += xtml('«json type="object"»{"a": 1}«/json»') if files is k3_files else "<think>"
    source = vocabulary.encode_markup(sample)
    conversations = [
        asking(*tools, thinking=thinking, **constraint)
        for tools in ([], [SAVE, PING])
        for thinking in (False, True)
        for constraint in ({}, {"regex": ".*"})
    ]
    calls = 0
    for _ in range(600):
        output = []
        for _ in range(rng.randint(1, 6)):
            start = rng.choice([0, rng.randrange(len(source))])
            output += source[start : start + rng.randint(1, len(source))]
            output += rng.choices(range(len(vocabulary.table.tokens)), k=rng.randint(0, 1))
        conversation, cut = rng.choice(conversations), rng.random() < 0.5
        turn = read(files, conversation, output, cut=cut)
        calls += len(turn.calls)
        assert cut or not turn.unfinished
        if files is glm_files:
            assert all(isinstance(arguments, dict) for _, arguments in turn.parsed_calls)
        if files is k3_files and not conversation.answer:
            assert "<|" not in repr(turn)
    assert calls > 30


@pytest.mark.parametrize("files", [glm_files, thinking_chatml_files])
@pytest.mark.parametrize(
    ("output", "reasoning", "content"),
    [
        ("Hm.</think>It ends in `<think>`.", "Hm.", "It ends in `<think>`."),
        ('Hm.</think>TAGS = "<think>", "</think>"', "Hm.", 'TAGS = "<think>", "</think>"'),
        ("<think>Is <think> a tag?</think>Yes.</think>", "Is <think> a tag?", "Yes."),
        ("Hm.</think>\n<think></think>Yes.", "Hm.", "Yes."),
    ],
)
def test_a_think_marker_is_text_once_text_has_begun(files, output, reasoning, content):
    turn = read(files, asking(thinking=True), output)
    assert (turn.reasoning, turn.content) == (reasoning, content)


KEY_1 = "<arg_key>size</arg_key><arg_value>1</arg_value>"


@pytest.mark.parametrize(
    ("output", "content", "calls"),
    [
        ("<tool_call>savesize</arg_key><arg_value>1</arg_value></tool_call>", "", [{"size": 1}]),
        ("<tool_call>save\nsize</arg_key><arg_value>1</arg_value></tool_call>", "", [{"size": 1}]),
        (f"<tool_call>save</arg_value>{KEY_1}</tool_call>", "", [{"size": 1}]),
        ("<tool_call> save<arg_key> size </arg_key>1</arg_value></tool_call>", "", [{"size": 1}]),
        ("<tool_call>save<arg_key>size<arg_value>1", "", [{"size": 1}]),
        (f"<tool_call>save<tool_call>save{KEY_1}<arg_key>te", "", [{}, {"size": 1}]),
        ("<tool_call>save", "", [{}]),
        ("<tool_call>sa", "<tool_call>sa", []),
        ("<tool_call></tool_call>", "<tool_call></tool_call>", []),
        ("<tool_call>save is the tool.", "<tool_call>save is the tool.", []),
        ("<think>One</think> two</think>", "One two", []),
    ],
)
def test_glm_deviations(output, content, calls):
    turn = read(glm_files, asking(SAVE), output)
    assert (turn.content, turn.parsed_calls) == (content, [("save", call) for call in calls])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("size", "2.0", 2.0),
        ("size", "2.5", "2.5"),
        ("size", " 12345678901234567890123 ", 12345678901234567890123),
        ("size", "", ""),
        ("size", "true", "true"),
        ("edits", "[NaN]", "[NaN]"),
        ("edits", '["C:\\dir"]', '["C:\\dir"]'),
        ("edits", "[a, " * 500, "[a, " * 500),
        ("edits", "[" * 300, "[" * 300),
        ("note", "null", None),
        ("note", "nullable", "nullable"),
        ("undeclared", '{"a": 1}', {"a": 1}),
        ("undeclared", '"a"', '"a"'),
    ],
    ids=lambda parameter: repr(parameter)[:12],
)
def test_a_glm_value_is_json_only_if_that_gives_an_allowed_type(key, text, value):
    turn = read(glm_files, asking(SAVE), calling(family_of(glm_files()), {key: text}))
    assert json.dumps(turn.parsed_calls) == json.dumps([("save", {key: value})])


CALL = '«tools»«call tool="save" index="1"»'


@pytest.mark.parametrize(
    ("output", "reasoning", "content", "arguments"),
    [
        ("«think»Hm.«/think»«response»Yes.", "Hm.", "Yes.", None),
        ("Hm.«/thinkYes, it is.", "Hm.", "Yes, it is.", None),
        ("Hm.«/»«response»Yes.«/»«/»", "Hm.", "Yes.", None),
        ("Hm.«/think»Yes.«/message»", "Hm.", "Yes.", None),
        ("Hm.«/Here it is: 42.«/response»«/message»", "Hm.", "Here it is: 42.", None),
        ("Hm.«/yes", "Hm.", "yes", None),
        ("Hm.«/yes«/response»", "Hm.", "yes", None),
        ("«response»The « token starts one.«/response»", "", "The  token starts one.", None),
        ("«response»A «call me» b «tools are«/json is", "", "A call me b tools arejson is", None),
        ("«response»Use «message queues" + " a" * 40, "", "Use message queues" + " a" * 40, None),
        ('Hm.«/thought»«final kind="a"»Yes.«/resp', "Hm.", "Yes.", None),
        ("«response»Yes.«tools»«call to", "", "Yes.", None),
        (CALL + '«argument key="text" type="string"»a«/ b«/argument»', "", "", '{"text": "a b"}'),
        (CALL + '«argument key="size" type="number"»1«/»«/»«/»', "", "", '{"size": 1}'),
        (CALL + '«argument key="size" type="number"»few«/call»', "", "", '{"size": "few"}'),
        (CALL + '«argument key="size" type="number"1«/argument', "", "", '{"size": 1}'),
        (CALL + '«argument key="size"»1«argument key="te', "", "", '{"size": 1}'),
        (CALL + '«json type="object"» {"text": "}"}\n«/json»', "", "", '{"text": "}"}\n'),
        (CALL + '«json type="object"»[1]«/json»«/call»', "", "", "[1]"),
    ],
)
def test_k3_deviations(output, reasoning, content, arguments):
    turn = read(k3_files, asking(SAVE, thinking=True), xtml(output))
    assert (turn.reasoning, turn.content) == (reasoning, content)
    assert turn.calls == ([("save", arguments)] if arguments else [])


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        ('call  tool="save"  index="1" ', 'argument  key="text"\ntype="string"'),
        ("call tool=save index=1", "argument key=text type=string"),
        ("call\ntool = 'save'", "argument type='string' key='text'"),
        (' call index="1", tool="save', 'argument key="text"type="string"'),
    ],
)
def test_a_slip_in_k3s_attributes_loses_no_call(call, argument):
    turn = read(k3_files, asking(SAVE), xtml(f"«tools»«{call}»«{argument}»1«/argument»«/call»"))
    assert (turn.content, turn.parsed_calls) == ("", [("save", {"text": "1"})])


@pytest.mark.parametrize("spelled", ["<|open|>", "<|sep|>"])
def test_k3_repeats_its_think_tag_partly_in_ordinary_tokens(spelled):
    vocabulary = family_of(k3_files()).vocabulary
    output = []
    for piece in ("<|open|>", "think", "<|sep|>", "Hm", xtml("«/think»«response»Yes.")):
        output += (vocabulary.encode_text if piece == spelled else vocabulary.encode_markup)(piece)
    turn = read(k3_files, asking(thinking=True), output)
    assert (turn.reasoning, turn.content) == ("Hm", "Yes.")


USUAL = '<tool_call>\n{"name": "save", "arguments": {"text": "</tool_call>}\\""}}\n</tool_call>'
QUOTED = {"text": '</tool_call>}"'}


@pytest.mark.parametrize("files", CHATML)
@pytest.mark.parametrize(
    ("output", "content", "calls"),
    [
        (f"If a<b:{USUAL}\n{USUAL}\nDone <", "If a<b:\nDone <", [QUOTED, QUOTED]),
        ('<tool_call>{"name":"save","parameters":{"size":1}}</tool_call>', "", [{"size": 1}]),
        ('<tool_call>{"arguments": {"size": 1}, "name": "save"}</tool_call>', "", [{"size": 1}]),
        ('<tool_call>{"name": "save", "arguments": "{\\"size\\": 1}"}', "", [{"size": 1}]),
        ('<tool_call>{"name": "save"}\n<tool_call>{"name": "save"} Sent.', " Sent.", [{}, {}]),
        ('<tool_call>{"name": "save", "arguments": {}\n</tool_call>', "", [{}]),
        ('<tool_call>{"name": "other", "arguments": {}}</tool_call>', None, []),
        ("Write <tool_call> or <tool_call>{, not <tool", None, []),
    ],
)
def test_chatml_layouts(files, output, content, calls):
    turn = read(files, asking(SAVE), output)
    assert turn.content == (output if content is None else content)
    assert turn.parsed_calls == [("save", call) for call in calls]


@pytest.mark.parametrize("files", CHATML)
def test_a_chatml_call_cut_anywhere_leaks_nothing_and_never_parses(files):
    token_ids = family_of(files()).vocabulary.encode_markup(f"Saving.{USUAL}")
    for length in range(len(token_ids)):
        turn = read(files, asking(SAVE), token_ids[:length], cut=True)
        assert "Saving.<".startswith(turn.content) and not turn.calls
        if turn.unfinished:
            with pytest.raises(ValueError):
                json.loads(turn.unfinished[1])
