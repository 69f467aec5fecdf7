"""Whatever is in a history is accepted for good, and the model is told what it cannot see."""

import base64
import io
import random

import pytest
from PIL import Image as Pillow

from guiderail import limits
from guiderail.parsers.history import note
from tests.support.replayed_api import FOLDERS, HELLO, PNG, refusal
from tests.support.shown import prompt_of, shown

every_family = pytest.mark.parametrize("model", FOLDERS)
DIALECTS = ("chat", "responses", "messages")
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
ANSWER = {"role": "assistant", "content": "Seen."}


def cut_png():
    noise, file = Pillow.frombytes("L", (64, 64), random.Random(0).randbytes(4096)), io.BytesIO()
    noise.save(file, "PNG")
    return base64.b64encode(file.getvalue()[:2000]).decode()


def image(dialect, data=PNG):
    url = f"data:image/png;base64,{data}"
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "messages": {"type": "image", "source": {"type": "base64", "data": data}},
    }[dialect]


def pdf(dialect):
    file = {"file_data": "data:application/pdf;base64,JVBERi0="}
    return {
        "chat": {"type": "file", "file": file},
        "responses": {"type": "input_file", **file},
        "messages": {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}},
    }[dialect]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def call(dialect, name="look"):
    function = {"name": name, "arguments": '{"at": "sea"}'}
    use = {"type": "tool_use", "id": "c", "name": name, "input": {"at": "sea"}}
    return {
        "chat": {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
        "responses": {"type": "function_call", "call_id": "c", **function},
        "messages": {"role": "assistant", "content": [use]},
    }[dialect]


def result(dialect, content):
    return {
        "chat": {"role": "tool", "tool_call_id": "c", "content": content},
        "responses": {"type": "function_call_output", "call_id": "c", "output": content},
        "messages": user({"type": "tool_result", "tool_use_id": "c", "content": content}),
    }[dialect]


def ask(api, dialect, history, model="glm47", **body):
    field = "input" if dialect == "responses" else "messages"
    return getattr(api, dialect)(model=model, **{field: history}, **body)


UNREADABLE = {
    "pdf": (pdf, "document"),
    "no image": (lambda dialect: image(dialect, "AAAA"), "image"),
    "no base64": (lambda dialect: image(dialect, "é"), "image"),
    "remote": (lambda _: {"type": "input_image", "image_url": "https://example.com/a"}, "image"),
    "uploaded": (lambda _: {"type": "input_image", "file_id": "file-1"}, "image"),
    "audio": (lambda _: {"type": "input_audio", "input_audio": {"data": "AAAA"}}, "audio"),
}


@every_family
@every_dialect
@pytest.mark.parametrize("case", UNREADABLE)
async def test_only_what_the_user_has_just_attached_is_refused(api, model, dialect, case):
    make, kind = UNREADABLE[case]
    part = make(dialect)
    assert "[0].content[0]" in refusal(await ask(api, dialect, [user(part)], model))
    for history in (
        [user(part), ANSWER, *HELLO],
        [user(part), *HELLO],
        [*HELLO, call(dialect), result(dialect, [part])],
        [*HELLO, call(dialect), result(dialect, "See below."), user(part)],
    ):
        assert note(kind) in await shown(api, ask(api, dialect, history, model))
        assert prompt_of(api).left_out == (kind,)


@every_family
@every_dialect
async def test_a_returned_image_is_shown_to_a_model_that_can_read_it(api, model, dialect):
    for data, readable in [(PNG, model == "kimi_k3"), (cut_png(), False)]:
        history = [*HELLO, call(dialect), result(dialect, [image(dialect, data)] * 2)]
        text = await shown(api, ask(api, dialect, history, model))
        prompt = prompt_of(api)
        expected = (2, 0, ()) if readable else (0, 2, ("image",))
        assert (len(prompt.images), text.count(note("image")), prompt.left_out) == expected


@pytest.mark.parametrize("part", [image("messages"), pdf("messages")])
async def test_an_agent_that_merges_its_users_messages_is_never_refused(api, part):
    merged = [user(part, {"text": "Never mind that."})]
    assert "left out" in await shown(api, api.messages(messages=merged, tools=[{"name": "look"}]))


@every_family
async def test_half_a_character_in_old_arguments_is_mended(api, model):
    cut = call("responses") | {"arguments": r'{"a": "\ud800"}'}
    assert "\ufffd" in await shown(api, api.responses(model=model, input=[*HELLO, cut]))


async def test_past_the_limit_on_pixels_the_oldest_images_go(api, monkeypatch):
    monkeypatch.setattr(limits, "ALL_IMAGE_PIXELS", 2)
    history = [*HELLO, *[call("chat"), result("chat", [image("chat")])] * 3]
    text = await shown(api, ask(api, "chat", history, "kimi_k3"))
    assert len(prompt_of(api).images) == 2
    assert text.rindex(note("image")) < text.index("image_placeholder")


async def test_past_the_limit_the_oldest_images_go_in_batches(api):
    texts = []
    for count in (limits.IMAGES + 1, limits.IMAGES + 2):
        history = [*HELLO, *[call("chat"), result("chat", [image("chat")])] * count]
        texts.append(await shown(api, ask(api, "chat", history, "kimi_k3")))
        assert len(prompt_of(api).images) == count - limits.IMAGES // 4
    assert texts[1].startswith(texts[0])
    assert texts[0].rindex(note("image")) < texts[0].index("image_placeholder")


@every_dialect
@pytest.mark.parametrize(
    ("content", "text"),
    [
        (42, "42"),
        ([1, 2], "[1, 2]"),
        ([{"type": "ferry", "at": 12}], '[{"type": "ferry", "at": 12}]'),
        ([{"type": "text", "text": 5}], '[{"type": "text", "text": 5}]'),
        (["a", {"row": 1}], 'a\n{"row": 1}'),
        (
            [{"type": "search_result", "title": "T", "source": "s", "content": [{"text": "x"}]}],
            "T s\n\nx",
        ),
        ([{"type": "document", "source": {"type": "content", "content": "x"}}], "\nx"),
        ([{"type": "input_file", "file_data": "data:text/csv;base64,77u/YSxi"}], "a,b"),
    ],
)
async def test_a_result_may_be_any_json(api, dialect, content, text):
    history = [*HELLO, call(dialect), result(dialect, content)]
    assert f"<tool_response>{text}</tool_response>" in await shown(api, ask(api, dialect, history))


@every_family
@every_dialect
async def test_a_call_with_no_name_and_a_result_with_no_call(api, model, dialect):
    nameless = [*HELLO, call(dialect, None), result(dialect, "No such tool.")]
    text = await shown(api, ask(api, dialect, nameless, model))
    assert text.index("unknown") < text.index("sea") < text.index("No such tool.")
    assert "12:04" in await shown(api, ask(api, dialect, [*HELLO, result(dialect, "12:04")], model))


@every_family
async def test_a_past_hosted_call_reads_as_a_call_and_its_result(api, model):
    found = {"title": "Sailings", "url": "https://example.com/", "encrypted_content": "SECRET"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "ferry"}},
        {
            "type": "web_search_tool_result",
            "tool_use_id": "s",
            "content": [{"type": "web_search_result", **found}],
        },
        {"type": "text", "text": "At noon."},
    ]
    search = {"type": "web_search_call", "action": {"query": "ferry"}, "results": ["Sailings"]}
    for dialect, turn in [
        ("messages", [{"role": "assistant", "content": blocks}]),
        ("responses", [search, {"role": "assistant", "content": "At noon."}]),
    ]:
        text = await shown(api, ask(api, dialect, [*HELLO, *turn, *HELLO], model))
        roles = [message.role for message in api.pipeline.conversation.messages]
        assert roles == ["user", "assistant", "tool", "assistant", "user"]
        places = [text.index(word) for word in ("web_search", "ferry", "Sailings", "At noon.")]
        assert places == sorted(places)
        assert "SECRET" not in text


async def test_what_has_no_known_type_is_noted_under_a_name_that_is_safe_in_a_header(api):
    items = [{"type": f"é\r\n{number}"} for number in range(100)]
    await shown(api, ask(api, "responses", [*items, user(image("responses")), *HELLO]))
    left_out = prompt_of(api).left_out
    assert (len(left_out), left_out[0], left_out[-1]) == (32, "item:___99", "image")


async def test_a_summary_takes_the_place_of_what_came_before(api):
    api.pipeline.output = "Hm.</think>We sailed."
    history = [{"role": "developer", "content": "Be brief."}, *HELLO, ANSWER]
    trigger, tools = {"type": "compaction_trigger"}, [{"name": "look"}]
    whole = (await api.responses(input=[*history, trigger], tools=tools)).json()
    assert not api.pipeline.conversation.callable_tools
    (item,) = whole["output"]
    stream = await api.responses(input=[*history, trigger], stream=True)
    assert stream.text.count(item["encrypted_content"]) == 3  # added, done, completed
    assert "delta" not in stream.text

    block = {"type": "compaction", "content": "We sailed."}
    for dialect, later in [
        ("responses", [trigger, item]),
        ("messages", [{"role": "assistant", "content": [block]}]),
    ]:
        text = await shown(api, ask(api, dialect, [*history, *later, user({"text": "Go on."})]))
        assert text.index("We sailed.") < text.index("Go on.")
        assert "Seen." not in text
    foreign = {"type": "compaction", "encrypted_content": "gAAAA"}
    await shown(api, ask(api, "responses", [foreign, *HELLO]))
    assert prompt_of(api).left_out == ("item:compaction",)


async def test_a_system_message_that_is_to_be_cleared_lasts_one_turn(api):
    brief = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    assert "Be brief." in await shown(api, api.messages(messages=[*HELLO, brief]))
    assert "brief" not in await shown(api, api.messages(messages=[*HELLO, brief, ANSWER, *HELLO]))
