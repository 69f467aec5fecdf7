"""GLM's grammar and parser agree on a value that quotes markers, or lacks `</arg_value>`."""

import json
import random
from itertools import product, repeat

import pytest

from guiderail.deployments.ingress.streams.misfit_check import MisfitCheck
from tests.support.grammars import Grammar, chat, family, tool
from tests.support.turns import read_turn

TEXT = {"type": "string"}
FIELDS = {"command": TEXT, "timeout": {"type": "integer"}, "folder": TEXT | {"minLength": 2}}
PING = tool({"properties": {}}, "ping")
COMMAND = "<tool_call>shell<arg_key>command</arg_key><arg_value>"


def shell(*required, strict=False, **more):
    schema = {"properties": FIELDS | more, "required": list(required)}
    return tool(schema, "shell", strict)


def misfits(conversation, output):
    model, check = family("glm"), MisfitCheck(conversation)
    parser = model.parser(conversation)
    check.observe(parser.feed(model.vocabulary.encode_markup(output)) + parser.finish(cut=False))
    return check.misfits


def written(grammar, conversation, output):
    assert grammar.accepts(output), output
    turn = read_turn(grammar.model, conversation, output)
    assert read_turn(grammar.model, conversation, output, sizes=repeat(1)) == turn
    assert not turn.content
    return turn.parsed_calls


@pytest.mark.parametrize(
    ("declared", "level", "plain_controls"),
    [
        (shell("command"), "full", False),
        (shell(*FIELDS, strict=True), "full", False),
        (shell("timeout", user=TEXT, login=TEXT), "full", True),
        (shell("command"), "names", False),
    ],
    ids=["optional", "required", "many", "names"],
)
def test_any_closing_markers_may_be_dropped_from_the_first_free_value_on(
    declared, level, plain_controls
):
    conversation = chat(declared, PING)
    grammar = Grammar("glm", conversation, level, plain_controls=plain_controls)
    arguments = {"command": "make clean", "timeout": 300, "folder": "the/source"}
    orders = (["command", "timeout", "folder"], ["folder", "command", "timeout"])
    for keys, ends in product(orders, product(["", "</arg_value>"], repeat=2)):
        members = (
            f"<arg_key>{key}</arg_key><arg_value>{arguments[key]}{end}"
            for key, end in zip(keys, ("", *ends), strict=True)
        )
        call = f"<tool_call>shell{''.join(members)}</tool_call>"
        calls = written(grammar, conversation, f"{call}<tool_call>ping</tool_call>{call}")
        assert calls == [("shell", arguments), ("ping", {}), ("shell", arguments)]


@pytest.mark.parametrize("ending", ["</tool_call>", "</tool_call>\n"])
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("required", [["command"], ["command", "timeout"]])
def test_the_turn_can_end_and_what_is_then_missing_is_reported(required, parallel, ending):
    conversation = chat(shell(*required), parallel_tool_calls=parallel)
    grammar, output = Grammar("glm", conversation), f"{COMMAND}ls{ending}"
    assert written(grammar, conversation, output) == [("shell", {"command": "ls"})]
    assert len(misfits(conversation, output)) == len(required) - 1
    assert grammar.accepts(f"{COMMAND}ls</arg_value></tool_call>") == (len(required) == 1)


def test_a_turn_of_one_call_gets_no_second_through_an_open_value():
    conversation = chat(shell(), PING, parallel_tool_calls=False)
    grammar = Grammar("glm", conversation)
    fused = COMMAND + "ls</tool_call>{}<tool_call>shell<arg_key>folder</arg_key><arg_value>a"
    assert not grammar.accepts(fused.format("") + "</arg_value></tool_call>")
    (misfit,) = misfits(conversation, fused.format("\n"))
    assert (misfit.call_index, misfit.message) == (1, "this turn may make only one call")


@pytest.mark.parametrize("parallel", [False, True])
def test_a_value_that_quotes_markers_is_written_and_read_as_it_is(parallel):
    conversation = chat(shell("command", "timeout"), PING, parallel_tool_calls=parallel)
    grammar = Grammar("glm", conversation)
    quotations = [
        "grep -c '</arg_value>' log",
        'ENDS = ["</arg_value>", "</tool_call>"]\nKEY = "<arg_key>"\nEND = "</arg_key>"',
        "<arg_key>host</arg_key><arg_value>is not declared",
        "<arg_key>command</arg_key><arg_value>has been had",
        "<arg_key>timeout is no whole element, nor is <arg_key>timeout<arg_value>",
        "<think><tool_call>ping</tool_call> and <tool_call>ping</tool_call></think>",
        "ends in <arg_key>timeout",
        "ends in </tool_call>",
        *["</tool_call><tool_call>other<arg_key>", "</tool_call><tool_call>ping it"] * parallel,
    ]
    for text in quotations:
        output = f"{COMMAND}{text}</arg_value><arg_key>timeout</arg_key><arg_value>3</arg_value>"
        calls = written(grammar, conversation, f"{output}</tool_call>")
        assert calls == [("shell", {"command": text, "timeout": 3})]
    # In ordinary tokens, even a whole call is data.
    vocabulary, text = grammar.vocabulary, f"{output}</tool_call><tool_call>ping</tool_call>"
    before, after = map(vocabulary.encode_markup, f"{output}</tool_call>".split(quotations[-1]))
    calls = written(grammar, conversation, before + vocabulary.encode_text(text) + after)
    assert calls == [("shell", {"command": text, "timeout": 3})]


@pytest.mark.parametrize(
    "output",
    [
        "<tool_call>shell<arg_key>timeout</arg_key><arg_value>30</tool_call>",
        f"{COMMAND}ls</arg_value>\n</tool_call>",
        f"{COMMAND}ls</arg_value>timeout</arg_key><arg_value>30</arg_value></tool_call>",
        f"{COMMAND}ls</arg_value><arg_key>timeout</arg_key><arg_value>soon</arg_value></tool_call>",
        f"{COMMAND}ls<arg_key></arg_value><arg_key>other</arg_key><arg_value></tool_call>",
    ],
)
def test_other_slips_are_still_masked(output):
    assert not Grammar("glm", chat(shell())).accepts(output)


@pytest.mark.parametrize(
    ("limit", "fitting", "masked"),
    [
        ({"minLength": 1}, "a", ["</arg_value>"]),
        ({"minLength": 3}, "a <arg_key> b", ["a</arg_value>"]),
        ({"pattern": "^git "}, "git log", ["ls", "git log</tool_call>", "git log<arg_key>"]),
    ],
)
def test_a_strict_limit_is_masked_at_once_and_not_after_a_dead_end(limit, fitting, masked):
    grammar = Grammar("glm", chat(shell(strict=True, command=TEXT | limit)))
    assert grammar.accepts(f"{COMMAND}{fitting}</arg_value></tool_call>")
    for start in masked:
        assert grammar.after(grammar.vocabulary.encode_markup(COMMAND + start)) is None, start


@pytest.mark.parametrize(
    ("ending", "calls"),
    [
        ("<arg_key>time", [("shell", {"command": "ls<arg_key>time"})]),
        (
            "<arg_key> timeout\n</arg_key>\n<arg_value>3",
            [("shell", {"command": "ls", "timeout": 3})],
        ),
        ("</tool_call>\n<tool_call>ping", [("shell", {"command": "ls"}), ("ping", {})]),
        ("</tool_call><tool_call>pi", [("shell", {"command": "ls</tool_call><tool_call>pi"})]),
    ],
)
def test_without_a_grammar_the_turn_may_stop_while_that_is_undecided(ending, calls):
    turn = read_turn(family("glm"), chat(shell(), PING), f"{COMMAND}ls{ending}")
    assert turn.parsed_calls == calls


def test_where_a_call_may_end_for_the_parser_the_grammar_lets_the_turn_stop():
    """Walks at random through pieces of calls, wherever the grammar allows them."""
    conversation = chat(shell("command", "timeout"), PING)
    grammar, rng = Grammar("glm", conversation), random.Random(0)
    keys = [f"<arg_key>{key}</arg_key><arg_value>" for key in (*FIELDS, "other")]
    pieces = [*keys, "make all", "300", "</arg_value>", "'", "</tool_call>", "<tool_call>shell"]
    encode, ends, shorts = grammar.vocabulary.encode_markup, 0, 0
    for _ in range(50):
        ids = encode("<tool_call>shell")
        for piece in rng.choices(pieces, k=25):
            if grammar.after(longer := ids + encode(piece)) is None:
                continue
            ids = longer
            if piece == "</tool_call>":
                ends += 1
                assert grammar.accepts(ids), grammar.vocabulary.decode(ids)
                turn = read_turn(grammar.model, conversation, ids)
                calls = [json.loads(text) for _, text in turn.calls]
                assert all(isinstance(call, dict) for call in calls)
                found = misfits(conversation, grammar.vocabulary.decode(ids))
                short = {n for n, call in enumerate(calls) if {"command", "timeout"} - call.keys()}
                assert short <= {misfit.call_index for misfit in found}
                shorts += len(short)
    assert min(ends, shorts) > 30
