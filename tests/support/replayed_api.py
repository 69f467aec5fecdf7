"""The real app, prompts and parsers, with a model's output given as text, as `replay` takes it.

This tests the HTTP layer and the dialects. Whatever needs an engine is tested in tests/e2e.
"""

import asyncio
import json
from dataclasses import replace

import httpx

from guiderail.deployments.ingress.contract import Tokenized
from guiderail.deployments.ingress.http.app import create_app
from guiderail.deployments.ingress.streams.choice import Choice
from guiderail.deployments.messages import Delta, TokenLogprobs
from guiderail.deployments.preprocessor.preparation import check_token_ids, unpack_prompt
from guiderail.deployments.settings import FrontSettings
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.dialects.generation import Usage
from tests.support import model_files

FOLDERS = {
    "glm47": model_files.glm_files,
    "kimi_k3": model_files.k3_files,
    "chatml": model_files.thinking_chatml_files,
}
HELLO = [{"role": "user", "content": "Hello"}]
PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlE"
    "QVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def turn_text(family, reasoning, text, calls=()):
    """A turn with thinking on, in a family's own format. Arguments are strings."""
    if family == "kimi_k3":

        def element(tag, body, attributes=""):
            return f"<|open|>{tag}{attributes}<|sep|>{body}<|close|>{tag}<|sep|>"

        written = "".join(
            element(
                "call",
                "".join(element("argument", v, f' key="{k}" type="string"') for k, v in a.items()),
                f' tool="{name}" index="{index}"',
            )
            for index, (name, a) in enumerate(calls, 1)
        )
        tools = element("tools", written) if calls else ""
        answer = element("response", text)
        return f"{reasoning}<|close|>think<|sep|>{answer}{tools}<|close|>message<|sep|>"
    if family == "glm47":
        bodies = [
            name
            + "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in a.items())
            for name, a in calls
        ]
    else:
        reasoning = f"<think>{reasoning}"
        bodies = [f"\n{json.dumps({'name': name, 'arguments': a})}\n" for name, a in calls]
    return f"{reasoning}</think>{text}" + "".join(f"<tool_call>{b}</tool_call>" for b in bodies)


class ReplayedRun:
    def __init__(self, pipeline, family, generation):
        self.model, self.replica = generation.model, "replayed"
        self.closed = False
        first = generation.prompts[0]
        self.left_out = family.prompt(first).left_out if isinstance(first, Conversation) else ()
        self._pipeline = pipeline
        prompts = [_token_ids(family, prompt) for prompt in generation.prompts]
        self._prompt_tokens = sum(map(len, prompts))
        scored = () if generation.sampling.prompt_logprobs is None else prompts[0][1:]
        self._choices = [
            Choice(
                family, prompt, generation.stop, prompt_ids=ids if generation.with_tokens else None
            )
            for prompt, ids in zip(generation.prompts, prompts, strict=True)
            for _ in range(generation.n)
        ]
        token_ids = family.vocabulary.encode_markup(pipeline.output)
        if pipeline.finish == "stop":
            token_ids = [*token_ids, family.vocabulary.table.stop_ids[0]]
        size, top = pipeline.chunk, generation.sampling.logprobs
        self._deltas = [
            Delta(
                group := token_ids[start : start + size],
                pipeline.finish if start + size >= len(token_ids) else None,
                logprobs=None
                if top is None
                else [TokenLogprobs(-0.5, ((token, -0.5),) * min(top, 1)) for token in group],
                prompt_logprobs=[TokenLogprobs(-1.5, ((token, -1.5),)) for token in scored],
            )
            for start in range(0, len(token_ids), size)
        ]

    @property
    def usage(self):
        written = sum(choice.completion_tokens for choice in self._choices)
        thought = sum(choice.reasoning_tokens for choice in self._choices)
        return Usage(self._prompt_tokens, 2, written, thought)

    async def read(self, timeout=None):
        await asyncio.sleep(0)
        if all(choice.finished for choice in self._choices):
            return None
        if self._deltas:
            delta = self._deltas.pop(0)
            return [(index, choice.feed(delta)) for index, choice in enumerate(self._choices)]
        if self._pipeline.failure:
            raise self._pipeline.failure
        await asyncio.sleep(timeout or 3600)
        return []

    def close(self):
        self.closed = True


class ReplayedPipeline:
    """A model's name is its family's. With no `finish`, output ends in `failure` or silence."""

    def __init__(self):
        self.output, self.finish, self.chunk = "Hi.", "stop", 1
        self.failure = self.refusal = None
        self.admission = asyncio.Event()
        self.admission.set()
        self.missing = []

    def model_names(self):
        return list(FOLDERS)

    async def open(self, generation, caller):
        self.packed = generation.prompts
        generation = replace(generation, prompts=tuple(map(_opened, generation.prompts)))
        self.generation, self.caller = generation, caller
        await self.admission.wait()
        if self.refusal:
            raise self.refusal
        self.run = ReplayedRun(self, _family(generation.model), generation)
        return self.run

    def release(self, entry):
        self.entry = entry

    def address(self, addressee, caller):
        pass

    async def tokenize(self, model, prompt, caller):
        return Tokenized(_token_ids(_family(model), _opened(prompt)), 8192)

    async def token_bytes(self, model, token_ids, caller):
        check_token_ids(_family(model), tuple(token_ids), param="tokens")
        return [_family(model).vocabulary.table.tokens[token_id] for token_id in token_ids]

    async def context(self, name):
        _family(name)
        return 8192

    async def missing_models(self):
        return self.missing

    def troubles(self):
        return {}

    async def status(self):
        return {"models": {}}

    async def usage(self):
        return {"tenants": {}}

    @property
    def conversation(self):
        return self.generation.prompts[0]

    @property
    def prompt_ids(self):
        return _token_ids(_family(self.generation.model), self.conversation)


class ReplayedApi:
    def __init__(self, **settings):
        self.pipeline = ReplayedPipeline()
        self.configure(**settings)
        self.app = create_app(self.pipeline, lambda: self.settings, behind_serve=False)
        self.http = httpx.AsyncClient(
            transport=httpx.ASGITransport(self.app), base_url="http://api"
        )

    def configure(self, **settings):
        self.settings = FrontSettings(models={}, **settings)

    async def post(self, path, *, headers=None, **body):
        content = json.dumps({"model": "glm47", **body})
        return await self.http.post(path, content=content, headers=headers)

    async def chat(self, **body):
        return await self.post("/v1/chat/completions", **{"messages": HELLO, **body})

    async def responses(self, **body):
        return await self.post("/v1/responses", **{"input": HELLO, **body})

    async def messages(self, **body):
        return await self.post("/v1/messages", **{"messages": HELLO, "max_tokens": 64, **body})


def refusal(response, status=400):
    """The `param` of an error response."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error["message"]
    return error["param"]


def _family(model):
    if model not in FOLDERS:
        raise RequestError("No such model", param="model", status=404)
    return model_files.family_of(FOLDERS[model]())


def _opened(prompt):
    return unpack_prompt(prompt.whole)


def _token_ids(family, prompt):
    if isinstance(prompt, Conversation):
        return list(family.prompt(prompt).token_ids)
    is_text = isinstance(prompt.content, str)
    return family.vocabulary.encode_markup(prompt.content) if is_text else list(prompt.content)
