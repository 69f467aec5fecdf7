import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guiderail.deployments.ingress.streams.choice import Choice
from guiderail.deployments.ingress.streams.stop_strings import StopStrings
from guiderail.deployments.messages import Delta, TokenLogprobs
from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import AnswerFormat, Conversation, Message, Tool
from guiderail.parsers.dialects.generation import Finish, Logprob, Logprobs, PromptTokens, TokenIds
from guiderail.parsers.events import CallArguments, CallEnd, Reasoning, Text
from guiderail.parsers.registry import load_family
from guiderail.parsers.sampling import Sampling
from guiderail.parsers.schema import validation
from tests.support.model_files import glm_files

UNIQUE = {"type": "array", "uniqueItems": True}
SCHEMA = {"type": "object", "properties": {"note": {"type": "string"}, "ids": UNIQUE}}
SAVE = Tool(
    "save", json.dumps({"type": "function", "function": {"name": "save", "parameters": SCHEMA}})
)
CHAT = Conversation((Message("user", ("Go.",)),), tools=(SAVE,), thinking=True)


@pytest.fixture(scope="module")
def glm():
    return load_family(str(glm_files()))


def call(key, value):
    return f"<tool_call>save<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"


def play(family, choice, output, reason="stop", chunk=1000):
    ids = family.vocabulary.encode_markup(output)
    events = []
    for start in range(0, len(ids), chunk):
        if not choice.finished:
            last = start + chunk >= len(ids)
            events += choice.feed(Delta(ids[start : start + chunk], reason if last else None))
    return events


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


@pytest.mark.parametrize("chunk", [1, 3, 1000])
def test_a_stop_string_ends_the_answer_but_not_reasoning_or_a_call(glm, chunk):
    choice = Choice(glm, CHAT, stop=("END",))
    kept = f"an END here</think>so E{call('note', 'END')}more END"
    events = play(glm, choice, kept + " and never this", chunk=chunk)
    assert joined(events, Reasoning) == "an END here"
    assert joined(events, Text) == "so Emore "
    assert json.loads(joined(events, CallArguments)) == {"note": "END"}
    assert events[-1] == Finish("tool_calls", stop_sequence="END")
    assert choice.generated == glm.vocabulary.encode_markup(kept)


def test_text_that_only_began_a_stop_string_is_released_at_the_end(glm):
    events = play(glm, Choice(glm, CHAT, stop=("ENDING",)), "</think>the END", "length", chunk=1)
    assert (joined(events, Text), events[-1]) == ("the END", Finish("length"))


def test_stop_strings_wait_for_min_tokens(glm):
    choice = Choice(glm, CHAT, stop=(" a",), sampling=Sampling(min_tokens=4))
    assert joined(play(glm, choice, "</think>one a two three a four"), Text) == "one a two three"


@settings(derandomize=True, max_examples=300)
@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_the_first_stop_string_to_end_wins_however_the_text_arrives(pieces, stops):
    text = "".join(pieces)
    found = sorted((text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text)
    matcher, seen = StopStrings(stops), ""
    for piece in pieces:
        if matcher.matched is None:
            seen += matcher.feed(piece)
    assert seen + matcher.release() == (text[: found[0][1]] if found else text)
    assert (matcher.matched is not None) == bool(found)


def test_an_unknown_finish_reason_loses_no_text_and_is_reported(glm):
    events = play(glm, Choice(glm, CHAT, stop=("x!",)), "</think>so far x", "new_in_vllm")
    assert joined(events, Text) == "so far x"
    assert events[-1] == Finish("length", engine_reason="new_in_vllm")


def test_a_clients_stop_token_is_counted_but_not_shown(glm):
    (full_stop,) = glm.vocabulary.encode_text(".")
    choice = Choice(glm, CHAT, sampling=Sampling(stop_token_ids=(full_stop,)))
    events = play(glm, choice, "</think>Done.")
    assert (joined(events, Text), events[-1]) == ("Done", Finish("stop"))
    assert choice.generated[-1] == full_stop


def test_a_call_that_the_grammar_could_not_hold_to_its_schema_is_reported(glm):
    output = "</think>" + call("ids", "[1, 2]") + call("ids", "[1, 1]")
    (misfit,) = play(glm, Choice(glm, CHAT), output)[-1].misfits
    assert (misfit.call_index, misfit.path) == (1, "/ids")


async def test_long_checks_leave_the_loop_and_their_misfits_come_in_order_with_the_finish(glm):
    many = list(range(15_000))
    values = [[1, 2], [*many, 0], [3, 3], many, [4, 4]]
    output = "</think>" + "".join(call("ids", json.dumps(ids)) for ids in values)
    choice = Choice(glm, CHAT, off_loop=True)
    events = play(glm, choice, output)
    assert choice.finished
    assert not any(isinstance(event, Finish) for event in events)

    events += await choice.late_events()
    finish = events[-1]
    ends = [(event.index, event.fits) for event in events if isinstance(event, CallEnd)]
    assert ends == list(enumerate([True, False, False, True, False]))
    assert joined(events, CallArguments) == "".join(json.dumps({"ids": ids}) for ids in values)
    assert finish == play(glm, Choice(glm, CHAT), output)[-1]
    assert [misfit.call_index for misfit in finish.misfits] == [1, 2, 4]
    assert (choice.fit.calls, choice.fit.misfits) == (5, list(finish.misfits))


async def test_a_small_call_that_fits_finishes_at_once(glm, monkeypatch):
    monkeypatch.setattr(validation, "_GLANCE_CPU_SECONDS", 10)
    choice = Choice(glm, CHAT, off_loop=True)
    assert play(glm, choice, "</think>" + call("ids", "[1, 2]"))[-1] == Finish("tool_calls")
    assert await choice.late_events() == []


@pytest.mark.parametrize(
    ("answer", "reason", "misfits"),
    [("[1,1]", "stop", 1), ("[1,2]", "stop", 0), ("[1,", "length", 0)],
)
def test_only_a_finished_json_answer_is_validated(glm, answer, reason, misfits):
    answer_format = AnswerFormat(ConstraintType.JSON_SCHEMA, json.dumps(UNIQUE), "json_schema")
    choice = Choice(glm, Conversation(CHAT.messages, answer=answer_format, thinking=False))
    assert len(play(glm, choice, answer, reason)[-1].misfits) == misfits


def test_logprobs_cover_the_kept_tokens_and_are_finite(glm):
    ids = glm.vocabulary.encode_text("one two three")
    odds = [TokenLogprobs(-1.0, ((ids[0], float("-inf")),))] * 3
    choice = Choice(glm, Conversation(CHAT.messages, thinking=False), stop=("two",))
    (logprobs,) = [e for e in choice.feed(Delta(ids, logprobs=odds)) if isinstance(e, Logprobs)]
    assert [entry.token for entry in logprobs.tokens] == [b"one", b" two"]
    assert logprobs.tokens[0].top == ((b"one", -9999.0),)


@pytest.mark.parametrize("chunk", [1, 1000])
def test_token_ids_are_those_counted_and_come_between_the_prompt_and_the_finish(glm, chunk):
    choice = Choice(glm, CHAT, stop=["two"], prompt_ids=[5, 6])
    events = play(glm, choice, "Hm.</think>one two three", chunk=chunk)
    assert [type(event) for event in events].count(PromptTokens) == 1
    assert (type(events[0]), type(events[-1])) == (PromptTokens, Finish)
    ids = [one for event in events if isinstance(event, TokenIds) for one in event.token_ids]
    assert ids == choice.generated != []
    unasked = play(glm, Choice(glm, CHAT), "Hm.")
    assert not [event for event in unasked if isinstance(event, PromptTokens | TokenIds)]


def test_the_prompts_logprobs_outwait_signs_of_life_and_skip_its_first_token(glm):
    choice, spelling = Choice(glm, CHAT, prompt_ids=[5, 6]), glm.vocabulary.table.tokens
    assert choice.feed(Delta([])) == []
    first, *_ = choice.feed(Delta([7], prompt_logprobs=[TokenLogprobs(-2, ((9, -1),))]))
    sixth = Logprob(spelling[6], -2, ((spelling[9], -1),))
    assert first == PromptTokens([5, 6], [spelling[5], spelling[6]], [sixth])


@pytest.mark.parametrize(
    ("max_tokens", "room", "full"), [(3, 2, True), (2, 2, False), (None, 2, True), (None, 3, False)]
)
def test_a_turn_cut_before_its_own_limit_has_filled_the_context(glm, max_tokens, room, full):
    choice = Choice(glm, CHAT, sampling=Sampling(max_tokens=max_tokens))
    choice.room = room
    assert choice.feed(Delta([7, 8], "length"))[-1].context_full is full
