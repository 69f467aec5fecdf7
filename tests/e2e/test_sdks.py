"""Each SDK finishes a loop of call, result and answer."""

import re
from typing import Literal

import anthropic
import openai
import pytest

from tests.support import manual
from tests.support.sdks import (
    ANTHROPIC_TIDE,
    BRIEF_THOUGHT,
    PORTS,
    QUESTION,
    RESPONSES_TIDE,
    TIDE,
    Verdict,
    anthropic_client,
    openai_client,
)

loop = pytest.mark.parametrize(
    ("model", "streamed"),
    [("tiny-glm", False), ("tiny-glm", True), ("tiny-k3", False), ("tiny-k3", True)],
)
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}


@loop
def test_openai_chat(cluster, model, streamed):
    completions = openai_client(cluster).chat.completions

    def turn(messages, **fields):
        tools = [{"type": "function", "function": TIDE | {"strict": True}}]
        fields |= {
            "model": model,
            "messages": messages,
            "tools": tools,
            "extra_body": BRIEF_THOUGHT,
        }
        if not streamed:
            return completions.parse(**fields).choices[0].message
        with completions.stream(**fields) as stream:
            return stream.get_final_completion().choices[0].message

    calling = turn(QUESTION, **ONE_CALL)
    (call,) = calling.tool_calls
    assert call.function.parsed_arguments["port"] in PORTS
    assert calling.reasoning_content
    result = {"role": "tool", "tool_call_id": call.id, "content": "12:04"}
    answer = turn([*QUESTION, calling, result], tool_choice="none", response_format=Verdict)
    assert isinstance(answer.parsed, Verdict)


@loop
def test_openai_responses(cluster, model, streamed):
    responses = openai_client(cluster).responses

    def turn(items, **fields):
        tools = [RESPONSES_TIDE | {"strict": True}]
        fields |= {"model": model, "input": items, "tools": tools, "extra_body": BRIEF_THOUGHT}
        if not streamed:
            return responses.parse(**fields)
        with responses.stream(**fields) as stream:
            return stream.get_final_response()

    calling = turn(QUESTION, **ONE_CALL)
    thought, call = calling.output
    assert thought.content[0].text
    assert call.parsed_arguments["port"] in PORTS
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "12:04"}
    answer = turn([*QUESTION, *calling.output, result], tool_choice="none", text_format=Verdict)
    assert isinstance(answer.output_parsed, Verdict)


@loop
def test_anthropic(cluster, model, streamed):
    messages = anthropic_client(cluster).messages

    def turn(history, **fields):
        fields |= {
            "model": model,
            "messages": history,
            "tools": [ANTHROPIC_TIDE],
            "max_tokens": 200,
        }
        fields["thinking"] = {"type": "enabled", "budget_tokens": 3}
        if not streamed:
            return messages.parse(**fields)
        with messages.stream(**fields) as stream:
            return stream.get_final_message()

    calling = turn(QUESTION, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    thought, call = calling.content
    assert (calling.stop_reason, thought.type) == ("tool_use", "thinking")
    assert call.input["port"] in PORTS
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "12:04"}
    history = [
        *QUESTION,
        {"role": "assistant", "content": calling.content},
        {"role": "user", "content": [result]},
    ]
    answer = turn(history, tool_choice={"type": "none"}, output_format=Verdict)
    assert answer.stop_reason == "end_turn"
    assert isinstance(answer.parsed_output, Verdict)


def test_anthropics_errors_and_model_list(cluster):
    client = anthropic_client(cluster)
    with pytest.raises(anthropic.NotFoundError) as refused:
        client.messages.create(model="nobody", messages=QUESTION, max_tokens=1)
    assert refused.value.body["error"]["type"] == "not_found_error"
    assert "tiny-k3" in [model.id for model in client.models.list()]


@loop
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_the_agents_sdk(cluster, api, model, streamed):
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    # Random weights would go on calling for as long as the tool is offered.
    @agents.function_tool(is_enabled=lambda context, agent: not asked)
    def tide_table(port: Literal["Brest", "Cork"]) -> str:
        asked.append(port)
        return "12:04"

    async with openai_client(cluster, openai.AsyncOpenAI) as client:
        agent = agents.Agent(
            name="pilot",
            instructions="Be brief.",
            model=getattr(agents, api)(model, client),
            model_settings=agents.ModelSettings(**ONE_CALL, extra_body=BRIEF_THOUGHT),
            tools=[tide_table],
            output_type=Verdict,
        )
        if streamed:
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, QUESTION)
    assert len(asked) == 1
    assert isinstance(result.final_output, Verdict)


@pytest.mark.parametrize("page", ["api", "background"])
def test_the_examples_in_the_docs_print_what_they_say(cluster, page, monkeypatch, capsys):
    code = "\n".join(manual.blocks(page, "python"))
    for vendor, path in (("OPENAI", "/v1"), ("ANTHROPIC", "")):
        monkeypatch.setenv(f"{vendor}_BASE_URL", cluster.url + path)
        monkeypatch.setenv(f"{vendor}_API_KEY", cluster.api_key)
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised
