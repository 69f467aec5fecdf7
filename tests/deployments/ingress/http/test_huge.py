"""A huge request is worked on in a child process, and must come out as a small one does."""

import asyncio
import gc
import json
import os
import select
import threading
import weakref
from functools import partial

import msgspec
import pytest
import ray

from guiderail import limits
from guiderail.deployments import messages
from guiderail.deployments.ingress.http import bodies, token_replies
from guiderail.deployments.ingress.prompts import Prompts
from guiderail.deployments.ingress.routing.arms import opening
from guiderail.deployments.preprocessor import child_process, deployment
from guiderail.deployments.preprocessor.child_process import in_child
from guiderail.deployments.preprocessor.preparation import prepare, terms_of, unpack_prompt
from guiderail.errors import NOT_LOADED, RequestError
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.chat.decoder import decode_chat
from guiderail.parsers.dialects.responses.toolbox import Toolbox
from tests.support.model_files import family_of
from tests.support.replayed_api import FOLDERS, HELLO, refusal

HUGE = {"padding": "x" * limits.HUGE_BYTES}
MANY_VALUES = {"padding": [0] * 250_000}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}


@pytest.fixture
def jobs(monkeypatch):
    """The work that went to a child."""
    sent = []

    def noted(work, *arguments):
        sent.append(work)
        return in_child(work, *arguments)

    for module in (bodies, deployment):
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
    monkeypatch.setattr(limits, "HUGE_BYTES", 1000)
    assert not jobs
    assert (await api.responses(previous_response_id=first["id"])).status_code == 200
    assert jobs
    assert [m.role for m in api.pipeline.conversation.messages] == ["user", "assistant", "user"]


async def test_references_that_repeat_are_weighed_and_limited(api, jobs, monkeypatch):
    api.pipeline.output = "Ebb " * 500
    item = (await api.responses()).json()["output"][0]
    references = [{"type": "item_reference", "id": item["id"]}] * 20
    monkeypatch.setattr(limits, "BODY_BYTES", 20_000)
    assert refusal(await api.responses(input=references)) == "input"
    assert not jobs
    monkeypatch.setattr(limits, "HUGE_BYTES", 10_000)
    assert (await api.responses(input=references[:6])).is_success
    assert jobs


async def test_a_huge_echo_is_not_rebuilt_for_a_request_that_is_refused(api, monkeypatch):
    rebuilt = []
    api.pipeline.refusal = RequestError("Too long")
    monkeypatch.setattr(Toolbox, "__setstate__", rebuilt.append, raising=False)
    assert (await api.responses(instructions=HUGE["padding"])).status_code == 400
    assert not rebuilt


async def test_prompts_that_each_carry_a_constraint_are_limited_together(api, monkeypatch):
    monkeypatch.setattr(limits, "BYTES_OF_ALL_CHOICES", 10_000)
    ask = partial(api.post, "/v1/completions", regex="a" * 1000)
    assert (await ask(prompt=["Ebb"] * 9)).is_success
    assert refusal(await ask(prompt=["Ebb"] * 11)) == "prompt"


def test_terms_leave_out_what_may_be_huge_in_a_prompt_that_fits(monkeypatch):
    def terms(**fields):
        return terms_of(
            decode_chat({"model": "m", "messages": HELLO} | fields).generation.prompts[0]
        )

    monkeypatch.setattr(limits, "CONSTRAINT_CHARACTERS", 100)
    long = "x" * 200
    assert terms(json_schema={"type": "null", "title": long}) == terms(json_schema={"type": "null"})
    assert terms(chat_template_kwargs={"unused": long}) == terms()
    repeated = {"type": "allowed_tools", "tools": [CLOCK] * 9}
    assert terms(tools=[CLOCK], tool_choice=repeated).allowed_tools == ("clock",)
    with pytest.raises(RequestError, match="regex is over the limit of 100 characters"):
        terms(regex=long)


async def test_a_refusal_does_not_bring_a_huge_value_back(api):
    response = await api.chat(model=HUGE["padding"], chat_template_kwargs={})
    assert refusal(response, 404) == "model"
    assert len(api.pipeline.generation.model) == limits.NAME_CHARACTERS
    with pytest.raises(RequestError) as refused:
        await in_child(partial(limits.enforce, 2, 1, HUGE["padding"], "tools"))
    assert (refused.value.param, refused.value.code) == ("tools", "limit_exceeded")
    assert len(refused.value.message) <= 2000


async def test_a_child_that_dies_fails_its_own_job_only():
    with pytest.raises(ChildProcessError, match="died"):
        await in_child(partial(os._exit, 1))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        await in_child(partial(divmod, 1, 0))
    assert await in_child(os.getppid) == os.getpid()


class LocalPreprocessor:
    """A handle to a preprocessor in this process, to which every grammar is good."""

    deployment_name = "Preprocessor"

    async def start(self, name, context, **settings):
        self.replica = deployment.Preprocessor(None)
        self.replica._grammars = self
        await self.replica.reconfigure(
            {"models": {name: {"source": str(FOLDERS[name]()), **settings}}}
        )
        prompts = Prompts(self, self.replica._catalog, lambda model: asyncio.sleep(0, context))
        prompts.compile_timeout_s = 30
        return prompts

    async def ensure(self, *grammar):
        return False

    def options(self, **options):
        return self

    def remote(self, payload):
        self.payload = payload
        return asyncio.create_task(self.replica.prepare(payload))


@pytest.fixture
def preprocessor(monkeypatch):
    monkeypatch.setattr(ray, "put", lambda value: value)
    return LocalPreprocessor()


def untimed(prepared):
    return msgspec.structs.replace(prepared, compile_s=0.0)


@pytest.mark.parametrize("huge", [False, True])
@pytest.mark.parametrize("name", FOLDERS)
async def test_a_packed_prompt_has_the_ids_grammar_and_arm_of_the_open_one(
    preprocessor, jobs, name, huge
):
    turns = [{"role": "system", "content": "Be brief.", "tools": [CLOCK]}, *HELLO]
    decoded = decode_chat({"model": name, "messages": turns, "regex": "ebb|flow"})
    (prompt,), (packed,) = decoded.generation.prompts, bodies.pack(decoded, huge).generation.prompts
    whole, prompts = (
        prepare(family_of(FOLDERS[name]()), prompt),
        await preprocessor.start(name, 8192),
    )

    terms, prepared = await prompts.terms_and_ids("r", name, packed)
    assert (terms, untimed(prepared)) == (prompt.terms(), whole)
    assert list(await prompts.token_ids("r", name, packed)) == messages.unpack_ids(whole.prompt)
    assert packed.opening == opening(prompt)
    assert len(jobs) == (2 if huge else 0)


@pytest.mark.parametrize(("context", "code"), [(3, "context_length_exceeded"), (None, NOT_LOADED)])
async def test_a_huge_prompt_goes_no_further_until_it_is_known_to_fit(preprocessor, context, code):
    decoded = decode_chat({"model": "glm47", "messages": HELLO})
    (packed,) = bodies.pack(decoded, huge=True).generation.prompts
    with pytest.raises(RequestError) as refused:
        await (await preprocessor.start("glm47", context)).terms_and_ids("r", "glm47", packed)
    assert refused.value.code == code


@pytest.mark.parametrize("huge", [False, True])
@pytest.mark.parametrize("own", [{}, {"enable_thinking": True}])
async def test_a_models_template_defaults_hold_for_prompt_grammar_and_parser(
    preprocessor, own, huge
):
    def decoded(variables):
        body = {"model": "glm47", "messages": HELLO, "tools": [CLOCK]}
        return decode_chat(body | {"chat_template_kwargs": variables})

    defaults = {"enable_thinking": False}
    prompts = await preprocessor.start("glm47", 8192, chat_template_kwargs=defaults)
    (packed,) = bodies.pack(decoded(own), huge).generation.prompts
    terms, prepared = await prompts.terms_and_ids("r", "glm47", packed)
    family = family_of(FOLDERS["glm47"]())
    assert untimed(prepared) == prepare(family, decoded(defaults | own).generation.prompts[0])
    assert family.thinks(terms) is bool(own)
    assert bytes(await prompts.token_ids("r", "glm47", packed)) == prepared.prompt


async def test_what_a_model_is_not_shown_comes_back_with_the_ids(api, preprocessor):
    await api.responses(tools=[{"type": "web_search"}])
    prompts = await preprocessor.start("glm47", 8192)
    _, prepared = await prompts.terms_and_ids("r", "glm47", api.pipeline.packed[0])
    assert prepared.left_out == ("tool:web_search",)


async def test_a_new_config_frees_what_holds_a_tokenizer(preprocessor):
    decoded = decode_chat({"model": "glm47", "messages": HELLO, "tools": [CLOCK]})
    (packed,) = bodies.pack(decoded, huge=True).generation.prompts
    await (await preprocessor.start("glm47", 8192)).terms_and_ids("r", "glm47", packed)
    family = weakref.ref(await preprocessor.replica._catalog.family("glm47"))
    child = await in_child(os.getpid)
    await preprocessor.replica.reconfigure({"models": {}})
    assert await in_child(os.getpid) != child
    gc.collect()
    assert family() is None


async def test_a_preprocessor_of_the_last_release_reads_what_is_sent(api, preprocessor):
    class Released(msgspec.Struct, array_like=True):
        request_id: str
        model: str
        prompt: Conversation | PlainPrompt
        tokens_only: bool = False
        context: int | None = None

    await api.chat(**HUGE)
    (packed,) = api.pipeline.packed
    await (await preprocessor.start("glm47", 8192)).terms_and_ids("r", "glm47", packed)
    read = msgspec.msgpack.decode(preprocessor.payload, type=Released)
    assert read == Released("r", "glm47", unpack_prompt(packed.whole), False, 8192)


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
    monkeypatch.setattr(child_process, "_places", threading.Semaphore(1))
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
    assert await asyncio.gather(in_child(partial(abs, -1)), in_child(partial(abs, -2))) == [1, 2]
