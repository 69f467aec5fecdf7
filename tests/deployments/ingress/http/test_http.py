"""The frame round every dialect: keys, ids, errors, limits, and clients that go away."""

import asyncio
import json
import logging
import threading
from importlib.metadata import version

import pytest
from anthropic.types import ModelInfo
from openai.types import Model

from guiderail import limits
from guiderail.deployments.ingress.contract import Caller
from guiderail.deployments.ingress.http import app, keys, reply
from guiderail.deployments.settings import API_KEYS_VARIABLE
from guiderail.errors import RequestError, context_exceeded
from tests.support.replayed_api import HELLO, refusal
from tests.support.sse import documents

DIALECTS = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions"]
ANY_DIALECT = {"messages": HELLO, "input": "Hello"}


class Connection:
    """One request straight to the ASGI app, from a client that can stall or leave."""

    def __init__(self, api, path="/v1/chat/completions", *, reads=True, headers=(), **body):
        self.sent = asyncio.Queue()
        self._incoming = asyncio.Queue()
        self._reads = reads
        content = json.dumps({"model": "glm47", **ANY_DIALECT, **body}).encode()
        self._incoming.put_nowait({"type": "http.request", "body": content})
        scope = {"type": "http", "method": "POST", "path": path, "headers": list(headers)}
        self.served = asyncio.create_task(api.app(scope, self._incoming.get, self._send))

    async def _send(self, message):
        self.sent.put_nowait(message)
        if not self._reads and message["type"] == "http.response.body":
            await asyncio.Event().wait()

    async def leave(self):
        self._incoming.put_nowait({"type": "http.disconnect"})
        await asyncio.wait_for(self.served, 10)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


async def test_keys_guard_every_route_but_the_probes(api, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "one, two")
    assert {"/status", "/openapi.json", "/health"} < {route.path for route in api.app.routes}
    for route in api.app.routes:
        for method in route.methods:
            response = await api.http.request(method, route.path, headers={"x-api-key": "on"})
            assert response.status_code == (200 if route.path in ("/health", "/live") else 401)
    for headers in [
        {"authorization": "bearer two"},
        {"authorization": "Bearer x", "x-api-key": "one"},
    ]:
        assert (await api.http.get("/status", headers=headers)).json() == {"models": {}}
    for headers in [{}, {"authorization": "Basic one"}, {"x-api-key": ""}, {"x-api-key": b"\xff"}]:
        assert (await api.http.get("/status", headers=headers)).status_code == 401


async def test_a_keys_file_is_followed_and_fails_closed(api, tmp_path, monkeypatch):
    async def admitted():
        tried = ["old", "new", "# old", ""]
        responses = [await api.http.get("/status", headers={"x-api-key": key}) for key in tried]
        return [key for key, response in zip(tried, responses, strict=True) if response.is_success]

    monkeypatch.setattr(keys, "_REREAD_AFTER_S", 0)
    file = tmp_path / "keys"
    api.configure(auth={"keys_file": str(file)})
    assert await admitted() == []
    for text, expected in [("\ufeffold\r\n", ["old"]), ("# old\n\n new \n", ["new"]), ("", [])]:
        file.write_text(text)
        assert await admitted() == expected
    api.configure(keys_required=True)
    assert await admitted() == []


async def test_headers_reach_the_pipeline_and_the_response(api):
    headers = {"x-request-id": "r-1", "x-session-id": "s", "x-guiderail-arm": "b"}
    for stream in (False, True):
        response = await api.chat(stream=stream, headers=headers)
        assert api.pipeline.caller == Caller("r-1", "s", "b")
        assert response.headers["x-request-id"] == "r-1"
        assert response.headers["x-guiderail-arm"] == "glm47"
        assert api.pipeline.run.closed
    response = await api.chat(headers={"x-request-id": "two words"})
    assert response.headers["x-request-id"] == api.pipeline.caller.request_id != "two words"
    assert (await api.http.get("/nowhere")).headers["x-request-id"]


async def test_anthropics_sdk_finds_the_id_of_a_reply_and_of_an_error(api):
    for model in ("glm47", "nobody"):
        response = await api.messages(model=model)
        assert response.headers["request-id"] == api.pipeline.caller.request_id


@pytest.mark.parametrize(
    "header", ["X-Claude-Code-Session-Id", "session-id", "session_id", "x-session-affinity"]
)
async def test_an_agents_own_session_header_is_kept_apart_from_ours(api, header):
    await api.chat(headers={header: "theirs", "x-session-id": "ours"})
    assert (api.pipeline.caller.session, api.pipeline.caller.agent_session) == ("ours", "theirs")


async def test_only_a_listed_origin_may_call_from_a_browser(api, monkeypatch):
    async def preflight(origin):
        asked = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        return await api.http.options("/v1/messages", headers=asked | {"origin": origin})

    monkeypatch.setenv(API_KEYS_VARIABLE, "one")
    ours, allowed = "https://chat.example.com", "access-control-allow-origin"
    assert allowed not in (await preflight(ours)).headers
    api.configure(cors_origins=[ours])
    granted = await preflight(ours)
    assert (granted.status_code, granted.headers[allowed]) == (200, ours)
    assert granted.headers["access-control-allow-headers"] == "x-api-key"
    assert allowed not in (await preflight("https://other.example.com")).headers
    for key, status in [("one", 200), ("two", 401)]:
        response = await api.chat(stream=True, headers={"origin": ours, "x-api-key": key})
        assert (response.status_code, response.headers[allowed]) == (status, ours)
        assert response.headers["access-control-expose-headers"] == "*"


async def test_the_context_length_is_in_both_apis_shapes(api):
    card, *_ = (await api.http.get("/v1/models")).json()["data"]
    assert (await api.http.get(f"/v1/models/{card['id']}")).json() == card
    assert ModelInfo.model_validate(card).max_input_tokens == 8192
    assert Model.model_validate(card).max_model_len == card["context_length"] == 8192


@pytest.mark.parametrize("stream", [False, True])
async def test_a_header_names_what_the_model_was_not_shown(api, stream):
    response = await api.responses(stream=stream)
    assert "x-guiderail-left-out" not in response.headers
    tools = [{"type": "web_search"}, {"type": "file_search"}]
    response = await api.responses(stream=stream, tools=tools)
    assert response.headers["x-guiderail-left-out"] == "tool:web_search, tool:file_search"


async def test_the_versions_are_those_installed(api):
    listed = (await api.http.get("/version")).json()
    assert listed.keys() == {"guiderail", "vllm", "ray", "xgrammar"}
    assert listed["ray"] == version("ray")


@pytest.mark.parametrize("tokens", [9000, "over 9000"])
async def test_an_overflow_gives_claude_code_its_words_and_numbers(api, tokens):
    api.pipeline.refusal = context_exceeded(8192, tokens)
    message = (await api.messages(stream=True)).json()["error"]["message"]
    assert message.startswith("prompt is too long: 9000 tokens > 8192 maximum")


async def test_health_names_missing_models_and_live_does_not_care(api):
    api.pipeline.missing = ["glm47"]
    health = await api.http.get("/health")
    assert (health.status_code, health.json()["missing_models"]) == (503, ["glm47"])
    assert (await api.http.get("/live")).status_code == 200
    assert (await api.http.get("/v1/models/chatml")).json()["id"] == "chatml"
    assert refusal(await api.http.get("/v1/models/no/such"), 404) == "model"


@pytest.mark.parametrize("path", DIALECTS)
@pytest.mark.parametrize("status", [429, 503])
async def test_a_refusal_comes_before_the_stream(api, path, status):
    api.pipeline.refusal = RequestError("Full.", status=status)
    body = {"prompt": "Hello"} if path == "/v1/completions" else ANY_DIALECT
    response = await api.post(path, stream=True, **body)
    refusal(response, status)
    assert int(response.headers["retry-after"]) > 0


@pytest.mark.parametrize("path", DIALECTS)
async def test_a_later_failure_is_an_error_event_that_hides_its_cause(api, path, caplog):
    api.pipeline.finish, api.pipeline.failure = None, ValueError("inner detail")
    body = {"prompt": "Hello"} if path == "/v1/completions" else ANY_DIALECT
    with caplog.at_level(logging.ERROR):
        streamed, whole = await api.post(path, stream=True, **body), await api.post(path, **body)
    (event,) = [event for event in documents(streamed.content) if event.get("error")]
    assert (streamed.status_code, whole.status_code) == (200, 500)
    assert streamed.headers["x-request-id"] in event["error"]["message"]
    assert "inner detail" not in streamed.text + whole.text
    assert "inner detail" in caplog.text
    assert api.pipeline.run.closed


@pytest.mark.parametrize(
    ("path", "frame"), [("/v1/responses", b": keep-alive"), ("/v1/messages", b"event: ping")]
)
async def test_silence_brings_keep_alives(api, path, frame, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_S", 0.01)
    api.pipeline.finish = None
    connection = Connection(api, path, stream=True)
    async with asyncio.timeout(30):
        for _ in range(2):
            while not (await connection.sent.get()).get("body", b"").startswith(frame):
                pass
    await connection.leave()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_run(api, stream):
    api.pipeline.finish = None
    connection = Connection(api, stream=stream)
    await until(lambda: hasattr(api.pipeline, "run"))
    assert not api.pipeline.run.closed
    await connection.leave()
    assert api.pipeline.run.closed


async def test_no_header_goes_out_before_admission_and_leaving_ends_the_wait(api):
    api.pipeline.admission.clear()
    connection = Connection(api, stream=True)
    await until(lambda: hasattr(api.pipeline, "caller"))
    assert connection.sent.empty()
    await connection.leave()
    api.pipeline.admission.set()
    await asyncio.sleep(0.01)
    assert not hasattr(api.pipeline, "run")


async def test_only_a_reader_that_takes_nothing_is_dropped(api):
    api.configure(slow_reader_timeout_s=0.02)
    api.pipeline.finish = None
    await asyncio.wait_for(Connection(api, stream=True, reads=False).served, 30)
    assert api.pipeline.run.closed

    waiting = Connection(api, stream=True)
    await asyncio.sleep(0.1)
    assert not waiting.served.done()
    await waiting.leave()


async def test_a_body_past_a_limit_is_refused_by_name(api, monkeypatch):
    declared = Connection(api, headers=[(b"content-length", b"%d" % (limits.BODY_BYTES + 1))])
    assert (await declared.sent.get())["status"] == 413

    for content, words in [
        (b"[" * 100_000, "128 levels of nesting"),
        (b"[" + b"0," * limits.JSON_VALUES, "4,000,000 JSON values"),
        (b"[" + b"[]," * limits.JSON_CONTAINERS, "1,000,000 arrays and objects"),
        (b"[]", "must be a JSON object"),
    ]:
        response = await api.http.post("/v1/chat/completions", content=content)
        assert refusal(response) is None
        assert words in response.text

    async def endless():
        while True:
            yield b" " * 100

    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    assert (await api.http.post("/v1/responses", content=endless())).status_code == 413


async def test_a_compressed_body_is_refused(api):
    response = await api.chat(headers={"content-encoding": "gzip"})
    assert refusal(response, 415) is None


async def test_a_large_body_is_decoded_while_others_are_served(api, monkeypatch):
    entered, release, decode = threading.Event(), threading.Event(), app.decode_chat

    def held_decode(body):
        if "padding" in body:
            entered.set()
            assert release.wait(20)
        return decode(body)

    monkeypatch.setattr(app, "decode_chat", held_decode)
    large = asyncio.create_task(api.chat(padding="x" * limits.MIB))
    await until(entered.is_set)
    assert (await api.chat()).status_code == 200
    assert not large.done()
    release.set()
    assert (await large).status_code == 200


async def test_the_openapi_page_describes_every_route(api):
    page = (await api.http.get("/openapi.json")).json()
    assert {"/v1/chat/completions", "/v1/responses/compact", "/v1/messages"} < page["paths"].keys()
