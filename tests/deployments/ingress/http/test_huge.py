"""A huge request is worked on in a child process, and must come out as a small one does."""

import asyncio
import json
import os
import select
import threading

import pytest

from guiderail import limits
from guiderail.deployments.ingress import child
from guiderail.deployments.ingress.child import in_child
from guiderail.deployments.ingress.http import bodies, stored_responses, token_replies
from guiderail.deployments.ingress.routing.arms import opening
from guiderail.deployments.ingress.sealed_prompt import ModelFiles, SealedPrompt
from guiderail.deployments.preprocessor.preparation import constrain, prepare
from guiderail.errors import RequestError
from guiderail.parsers.dialects.chat.decoder import decode_chat
from tests.support.model_files import family_of
from tests.support.replayed_api import FOLDERS, HELLO, refusal

HUGE = {"padding": "x" * bodies.HUGE_BYTES}
MANY_VALUES = {"padding": [0] * 250_000}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}


@pytest.fixture
def jobs(monkeypatch):
    """The work that went to a child."""
    sent = []

    def noted(work, *arguments):
        sent.append(work)
        return in_child(work, *arguments)

    for module in (bodies, stored_responses):
        monkeypatch.setattr(module, "in_child", noted)
    return sent


@pytest.mark.parametrize("padding", [HUGE, MANY_VALUES], ids=["bytes", "values"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "tools": [CLOCK], "n": 2, "stream": True}),
        ("/v1/responses", {"input": HELLO, "instructions": "Be brief."}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9}),
        ("/v1/completions", {"prompt": ["Ebb", "Flow"], "echo": True, "user": "ann"}),
    ],
)
async def test_a_huge_body_gives_the_same_generation(api, jobs, path, body, padding):
    await api.post(path, **body)
    small = api.pipeline.generation
    assert not jobs
    response = await api.post(path, **body, **padding)
    assert jobs
    assert api.pipeline.generation.prompts == small.prompts
    assert (api.pipeline.generation.sampling, api.pipeline.generation.user) == (
        small.sampling,
        small.user,
    )
    assert response.status_code == 200
    assert "Hi" in response.text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages/count_tokens", {"messages": HELLO}),
        ("/tokenize", {"messages": HELLO, "return_token_strs": True}),
        ("/detokenize", {"tokens": [300, 301]}),
        ("/v1/chat/completions", {"messages": [{"role": "pilot"}]}),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("/v1/responses", {"previous_response_id": "resp_1"}),
    ],
)
async def test_a_huge_body_gets_the_same_count_or_refusal(api, path, body):
    small, huge = await api.post(path, **body), await api.post(path, **body, **HUGE)
    assert (huge.status_code, huge.json()) == (small.status_code, small.json())


async def test_a_huge_response_is_stored_and_continued(api, jobs):
    part = {"type": "input_text", "text": "Ebb", "signature": HUGE["padding"]}
    first = await api.responses(input=[{"role": "user", "content": [part]}], metadata={"a": "b"})
    first = first.json()
    assert (first["store"], first["metadata"]) == (True, {"a": "b"})
    assert (await api.http.get(f"/v1/responses/{first['id']}")).json() == first

    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    again = await api.responses(
        previous_response_id=first["id"], input=[*HELLO, reference, *HELLO], store=False, **HUGE
    )
    assert again.json()["store"] is False
    said = [(m.role, m.reasoning, *m.content) for m in api.pipeline.conversation.messages]
    hello, reply = ("user", None, "Hello"), ("assistant", "Hi.")
    assert said == [("user", None, "Ebb"), reply, hello, reply, hello]


async def test_a_small_request_that_leans_on_a_huge_history_goes_to_a_child(api, jobs, monkeypatch):
    first = (await api.responses(input="Ebb " * 500)).json()
    monkeypatch.setattr(stored_responses, "HUGE_BYTES", 1000)
    assert not jobs
    assert (await api.responses(previous_response_id=first["id"])).status_code == 200
    assert jobs
    assert [m.role for m in api.pipeline.conversation.messages] == ["user", "assistant", "user"]


async def test_a_refusal_does_not_bring_a_huge_value_back(api):
    response = await api.chat(model=HUGE["padding"], chat_template_kwargs={})
    assert refusal(response, 404) == "model"
    with pytest.raises(RequestError) as refused:
        await in_child(limits.enforce, 2, 1, HUGE["padding"], "tools")
    assert (refused.value.param, refused.value.code) == ("tools", "limit_exceeded")
    assert len(refused.value.message) <= 2000


async def test_a_child_that_dies_fails_its_own_job_only():
    with pytest.raises(ChildProcessError, match="died"):
        await in_child(os._exit, 1)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        await in_child(divmod, 1, 0)
    assert await in_child(os.getppid) == os.getpid()


@pytest.mark.parametrize("name", FOLDERS)
async def test_a_sealed_prompt_has_the_ids_grammar_and_arm_of_the_open_one(name):
    family = family_of(FOLDERS[name]())
    messages = [{"role": "system", "content": "Be brief.", "tools": [CLOCK]}, *HELLO]
    body = {"model": name, "messages": messages, "regex": "ebb|flow"}
    (prompt,) = decode_chat(body).generation.prompts
    sealed, whole = SealedPrompt.of(prompt), prepare(family, prompt)
    files = ModelFiles(str(FOLDERS[name]()), None, whole.table_digest)

    assert (await in_child(sealed.tokenized, files, 8192)).prompt == whole.prompt
    assert constrain(family, await in_child(sealed.stand_in), "full") == whole.constraint
    assert sealed.opening == opening(prompt)


@pytest.mark.parametrize("slice_ids", [1, 3, 8192])
async def test_token_replies_are_the_same_in_any_slices(api, monkeypatch, slice_ids):
    monkeypatch.setattr(token_replies, "_SLICE_IDS", slice_ids)
    text, vocabulary = 'The "tide"\n潮汐 🌊', family_of(FOLDERS["glm47"]()).vocabulary
    token_ids = vocabulary.encode_text(text)
    reply = await api.post("/tokenize", prompt=text, return_token_strs=True)
    assert int(reply.headers["content-length"]) == len(reply.content)
    assert json.loads(reply.content) == {
        "count": len(token_ids),
        "max_model_len": 8192,
        "tokens": token_ids,
        "token_strs": [vocabulary.decode([token_id]) for token_id in token_ids],
    }
    for some in (token_ids, token_ids[:-1], []):
        reply = await api.post("/detokenize", tokens=some)
        assert reply.json() == {"prompt": vocabulary.decode(some)}
    assert refusal(await api.post("/detokenize", tokens=[*token_ids, 10**9])) == "tokens"


async def test_huge_requests_queue_within_a_bound(api, monkeypatch, tmp_path):
    monkeypatch.setattr(child, "_places", threading.Semaphore(1))
    os.mkfifo(gate := tmp_path / "gate")
    busy = asyncio.create_task(in_child(gate.read_text))
    await asyncio.sleep(0)
    refused = await api.post("/v1/chat/completions", messages=HELLO, **MANY_VALUES)
    gate.write_text("open")
    await busy
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert (await api.post("/v1/chat/completions", messages=HELLO, **MANY_VALUES)).is_success


async def test_a_caller_that_leaves_takes_its_child_with_it(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    leaver = asyncio.create_task(in_child(gate.read_text))
    with await asyncio.to_thread(gate.open, "w") as writer:
        leaver.cancel()
        closed = select.poll()
        closed.register(writer, select.POLLERR)
        assert await asyncio.to_thread(closed.poll, 30_000)
    assert await asyncio.gather(in_child(abs, -1), in_child(abs, -2)) == [1, 2]
