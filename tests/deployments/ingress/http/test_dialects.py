"""One conversation and one model output, through each dialect."""

import json

import pytest

from guiderail.errors import RequestError
from guiderail.parsers.dialects.chat.encoder import ChatEncoder
from guiderail.parsers.dialects.chat.fold import fold_stream
from guiderail.parsers.dialects.generation import Finish
from guiderail.parsers.events import CallArguments, Reasoning, Text
from tests.support.openai_spec import assert_fits
from tests.support.replayed_api import FOLDERS, HELLO, PNG, refusal, turn_text
from tests.support.sse import documents

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTION = {"name": "tide", "description": "High water.", "parameters": SCHEMA}
ARGUMENTS = '{"port": "Brést"}'
CALLS = [("tide", {"port": 'Cork "😀"\n'}), ("tide", {"port": "Oban"})]

CHAT = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {
            "role": "assistant",
            "reasoning_content": "Look.",
            "content": "Wait.",
            "tool_calls": [
                {
                    "id": "c1",
                    "type": "function",
                    "function": {"name": "tide", "arguments": ARGUMENTS},
                }
            ],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "12:04"},
        {"role": "user", "content": "And?"},
    ],
}
RESPONSES = {
    "tools": [{"type": "function", **FUNCTION, "strict": None}],
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Look."}],
        },
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Wait."}],
        },
        {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c1", "output": "12:04"},
        {"role": "user", "content": "And?"},
    ],
}
MESSAGES = {
    "tools": [{"name": "tide", "description": "High water.", "input_schema": SCHEMA}],
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1f2e3;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ],
    "messages": [
        {"role": "user", "content": "When?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look.", "signature": "x"},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "c1", "name": "tide", "input": json.loads(ARGUMENTS)},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": "12:04"},
                {"type": "text", "text": "And?"},
            ],
        },
    ],
}

every_family = pytest.mark.parametrize("family", FOLDERS)


def without_ids(node):
    if isinstance(node, list):
        return [without_ids(item) for item in node]
    if isinstance(node, dict):
        fresh = ("id", "call_id", "created", "created_at", "completed_at")
        return {key: without_ids(value) for key, value in node.items() if key not in fresh}
    return node


def fold_message(events):
    assert [events[0]["type"], events[-1]["type"]] == ["message_start", "message_stop"]
    message, open_block = events[0]["message"], None
    for event in events[1:-1]:
        if event["type"] == "content_block_start":
            assert (open_block, event["index"]) == (None, len(message["content"]))
            message["content"].append(open_block := event["content_block"])
        elif event["type"] == "content_block_delta":
            ((name, text),) = [item for item in event["delta"].items() if item[0] != "type"]
            open_block[name] = open_block.get(name, "") + text
        elif event["type"] == "content_block_stop":
            if "partial_json" in open_block:
                open_block["input"] = json.loads(open_block.pop("partial_json"))
            open_block = None
        else:
            message |= event["delta"] | {"usage": event["usage"]}
    assert open_block is None
    return message


@every_family
async def test_every_dialect_gives_the_same_prompt_tokens(api, family):
    prompts = []
    for ask, body in [(api.chat, CHAT), (api.responses, RESPONSES), (api.messages, MESSAGES)]:
        assert (await ask(model=family, **body)).status_code == 200
        prompts.append(api.pipeline.prompt_ids)
    tokenized = (await api.post("/tokenize", model=family, **CHAT)).json()
    counted = (await api.post("/v1/messages/count_tokens", model=family, **MESSAGES)).json()
    assert prompts == [tokenized["tokens"]] * 3
    assert counted == {"input_tokens": tokenized["count"]}
    text = (await api.post("/detokenize", model=family, tokens=prompts[0])).json()["prompt"]
    assert all(word in text for word in ("Be brief.", "High water.", "Look.", "Brést", "12:04"))


@every_family
async def test_every_dialect_gives_the_same_turn(api, family):
    api.pipeline.output = turn_text(family, "Two ports.", "Checking.", CALLS)

    choice = (await api.chat(model=family, **CHAT)).json()["choices"][0]
    message = choice["message"]
    assert (message["reasoning_content"], message["content"]) == ("Two ports.", "Checking.")
    assert message["reasoning"] == "Two ports."
    functions = [call["function"] for call in message["tool_calls"]]
    assert [(call["name"], json.loads(call["arguments"])) for call in functions] == CALLS
    assert choice["finish_reason"] == "tool_calls"

    thought, said, *calls = (await api.responses(model=family, **RESPONSES)).json()["output"]
    assert [item["content"][0]["text"] for item in (thought, said)] == ["Two ports.", "Checking."]
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == CALLS

    answer = (await api.messages(model=family, **MESSAGES)).json()
    thought, said, *calls = answer["content"]
    assert (thought["thinking"], said["text"]) == ("Two ports.", "Checking.")
    assert [(call["name"], call["input"]) for call in calls] == CALLS
    assert answer["stop_reason"] == "tool_use"


@every_family
@pytest.mark.parametrize("chunk", [1, 4])
async def test_a_stream_folds_to_the_whole_response(api, family, chunk):
    api.pipeline.output, api.pipeline.chunk = turn_text(family, "Hm é.", "So 😀.", CALLS), chunk

    async def both(ask, **body):
        whole, streamed = (
            await ask(model=family, **body),
            await ask(model=family, stream=True, **body),
        )
        return without_ids(whole.json()), streamed.content

    usage = {"stream_options": {"include_usage": True}}
    for extra in [{}, {"n": 2, "logprobs": True, "top_logprobs": 1}, {"stop": "😀"}]:
        whole, stream = await both(api.chat, **CHAT, **usage, **extra)
        assert without_ids(fold_stream(stream)) == whole
        assert stream.endswith(b"data: [DONE]\n\n")

    whole, stream = await both(api.messages, **MESSAGES)
    assert without_ids(fold_message(documents(stream))) == whole

    whole, stream = await both(api.responses, **RESPONSES)
    events = documents(stream)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert without_ids(events[-1]["response"]) == whole
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    for item in done:
        deltas = [e["delta"] for e in events if e.get("item_id") == item["id"] and "delta" in e]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


@pytest.mark.parametrize("text", ["a", "", '"\\\n', "\0", "\\u0000", "é😀\u2028", "%b"])
@pytest.mark.parametrize("old_form", [False, True])
def test_the_fast_path_writes_the_plain_paths_bytes(text, old_form):
    class Source:
        model = "\0"

    encoder = ChatEncoder(Source(), function_call=old_form)
    for index in (0, 3, 0):
        for event in (Text(text), Reasoning(text), CallArguments(0, text), CallArguments(1, text)):
            assert encoder.frames([(index, [event])]) == encoder.plain_frames(index, [event])
    assert b'"finish_reason":"stop"' in encoder.frames([(0, [Finish("stop")])])


@pytest.mark.parametrize("finish", ["stop", "length"])
async def test_responses_and_events_fit_openais_schema(api, finish):
    output = turn_text("glm47", "Hm.", "So.", [("tide", {"port": "x"}), ("patch", {"input": "y"})])
    api.pipeline.output = output if finish == "stop" else output.rpartition("</arg_value>")[0]
    api.pipeline.finish, api.pipeline.chunk = finish, 3

    chat = CHAT | {"logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True}}
    assert_fits((await api.chat(**chat)).json(), "CreateChatCompletionResponse")
    for chunk in documents((await api.chat(**chat, stream=True)).content):
        assert_fits(chunk, "CreateChatCompletionStreamResponse")

    group = {"type": "namespace", "name": "sea", "tools": [{"type": "function", "name": "depth"}]}
    responses = {
        "tools": [*RESPONSES["tools"], {"type": "custom", "name": "patch"}, group],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "custom", "name": "patch"}],
        },
        "text": {"format": {"type": "json_schema", "name": "reply", "schema": SCHEMA}},
        "include": ["message.output_text.logprobs", "reasoning.encrypted_content"],
    }
    assert_fits((await api.responses(**responses)).json(), "Response")
    for event in documents((await api.responses(**responses, stream=True)).content):
        assert_fits(event, "ResponseStreamEvent")

    completion = await api.post("/v1/completions", prompt="Hi", logprobs=1)
    assert_fits(completion.json(), "CreateCompletionResponse")
    assert_fits((await api.http.get("/v1/models")).json(), "ListModelsResponse")
    assert_fits((await api.chat(n=0)).json(), "ErrorResponse")

    api.pipeline.finish, api.pipeline.failure = None, RequestError("Lost.", status=503)
    for event in documents((await api.responses(stream=True)).content)[-2:]:
        assert_fits(event, "ResponseStreamEvent")


async def test_a_cut_call_is_never_made_whole(api):
    api.pipeline.output = "</think><tool_call>tide<arg_key>port</arg_key><arg_value>Co"
    api.pipeline.finish = "length"
    choice = (await api.chat(**CHAT)).json()["choices"][0]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"port": "Co'
    response = (await api.responses(**RESPONSES)).json()
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    message = (await api.messages(**MESSAGES)).json()
    assert (message["stop_reason"], message["content"]) == ("max_tokens", [])


async def test_a_responses_call_that_does_not_fit_is_never_called_completed(api):
    calls = [("tide", {"harbour": "x"}), ("tide", {"port": "Cork"})]
    api.pipeline.output = turn_text("glm47", "Hm.", "", calls)
    whole = (await api.responses(**RESPONSES)).json()
    events = documents((await api.responses(**RESPONSES, stream=True)).content)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for items in (whole["output"], done, events[-1]["response"]["output"]):
        assert [item["status"] for item in items[1:]] == ["incomplete", "completed"]
        assert items[1]["arguments"] == '{"harbour": "x"}'


async def test_our_fields_stand_beside_the_standard_finish(api):
    async def endings(stop=None):
        return [
            (await api.chat(**CHAT, stop=stop)).json()["choices"][0],
            (await api.responses(**RESPONSES, stop=stop)).json(),
            (await api.messages(**MESSAGES, stop_sequences=stop)).json(),
        ]

    api.pipeline.output = turn_text("glm47", "Hm.", "One two", [("tide", {"harbour": "x"})])
    for ending in await endings():
        assert ending["schema_misfits"][0]["call_index"] == 0
    assert ending["stop_reason"] == "schema_enforcement_failed"
    stopped = await endings([" two"])
    assert [ending["stop_sequence"] for ending in stopped] == [" two"] * 3
    assert stopped[2]["stop_reason"] == "stop_sequence"
    api.pipeline.finish = "repetition"
    assert [ending["engine_finish_reason"] for ending in await endings()] == ["repetition"] * 3


async def test_the_old_functions_form_is_answered_in_kind(api):
    api.pipeline.output = turn_text("glm47", "Hm.", "", CALLS[1:])
    body = {"functions": [FUNCTION], "function_call": {"name": "tide"}}
    whole = (await api.chat(**body)).json()["choices"]
    assert whole[0]["message"]["function_call"] == {"name": "tide", "arguments": '{"port": "Oban"}'}
    assert whole[0]["finish_reason"] == "function_call"
    assert fold_stream((await api.chat(**body, stream=True)).content)["choices"] == whole
    assert not api.pipeline.conversation.parallel_tool_calls


async def test_an_image_gives_the_same_prompt_in_every_dialect(api):
    url, prompts = f"data:image/png;base64,{PNG}", []
    source = {"type": "base64", "media_type": "image/png", "data": PNG}
    for ask, field, part in [
        (api.chat, "messages", {"type": "image_url", "image_url": {"url": url}}),
        (api.responses, "input", {"type": "input_image", "image_url": url}),
        (api.messages, "messages", {"type": "image", "source": source}),
    ]:
        body = {field: [{"role": "user", "content": [part]}]}
        assert (await ask(model="kimi_k3", **body)).status_code == 200
        prompts.append(
            (api.pipeline.prompt_ids, api.pipeline.conversation.messages[0].content[0].data)
        )
        assert refusal(await ask(model="glm47", **body)).startswith(f"{field}[0].content[0]")
    assert prompts[0] == prompts[1] == prompts[2]


async def test_chats_spellings_hold_in_the_other_dialects(api):
    for ask, body in [(api.responses, RESPONSES), (api.messages, MESSAGES)]:
        await ask(**body, response_format={"type": "json_object"}, parallel_tool_calls=False)
        conversation = api.pipeline.conversation
        assert conversation.answer.response_format == "json_object"
        assert not conversation.parallel_tool_calls


@pytest.mark.parametrize("body", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
async def test_chat_can_leave_reasoning_out(api, body):
    api.pipeline.output = "Secret.</think>So."
    for stream in (False, True):
        text = (await api.chat(stream=stream, **body)).text
        assert "So" in text
        assert "Secret" not in text


async def test_anthropics_own_fields(api):
    api.pipeline.output = "Secret.</think>So."
    thinking = {"type": "enabled", "budget_tokens": 9, "display": "omitted"}
    choice = {"type": "tool", "name": "tide", "disable_parallel_tool_use": True}
    extra = {"thinking": thinking, "tool_choice": choice, "metadata": {"user_id": "u"}}
    answer = (await api.messages(**MESSAGES, **extra)).json()
    generation, conversation = api.pipeline.generation, api.pipeline.conversation
    assert (generation.thinking_budget, generation.user) == (9, "u")
    assert (conversation.named_tool, conversation.parallel_tool_calls) == ("tide", False)
    usage = answer["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(api.pipeline.prompt_ids)
    assert answer["content"][0]["thinking"] == ""

    history = [*HELLO, {"role": "assistant", "content": answer["content"]}]
    await api.messages(
        messages=history + HELLO,
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
    )
    assert api.pipeline.conversation.messages[1].reasoning == "Secret."
    assert api.pipeline.conversation.answer.spec == json.dumps(SCHEMA)


async def test_completions_take_text_ids_and_lists_of_either(api):
    for prompt, contents in [
        ("a", ["a"]),
        ([1, 2], [(1, 2)]),
        (["a", "b"], ["a", "b"]),
        ([[1], [2]], [(1,), (2,)]),
    ]:
        whole = (await api.post("/v1/completions", prompt=prompt, n=2, regex="a")).json()
        assert [prompt.content for prompt in api.pipeline.generation.prompts] == contents
        assert [choice["text"] for choice in whole["choices"]] == ["Hi."] * 2 * len(contents)
        assert api.pipeline.conversation.answer.spec == "a"
    stream = await api.post("/v1/completions", prompt="Say ", echo=True, stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in documents(stream.content)) == "Say Hi."
    for body, param in [
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, -1]}, "prompt[1]"),
        ({"prompt": ["a"] * 257}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ]:
        assert refusal(await api.post("/v1/completions", **body)) == param
