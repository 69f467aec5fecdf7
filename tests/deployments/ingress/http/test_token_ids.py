"""A prompt's and an answer's token ids, and a prompt's logprobs."""

import pytest

from guiderail import limits
from guiderail.parsers.dialects.chat.fold import fold_stream
from tests.support.replayed_api import refusal
from tests.support.shown import last_family
from tests.support.sse import documents


def written_ids(api):
    vocabulary = last_family(api).vocabulary
    return [*vocabulary.encode_markup(api.pipeline.output), vocabulary.table.stop_ids[0]]


async def test_chat_returns_the_ids_of_the_prompt_and_of_each_choice(api):
    api.pipeline.output, api.pipeline.chunk = "Hm.</think>So é.", 2
    whole = (await api.chat(return_token_ids=True, n=2)).json()
    stream = (await api.chat(return_token_ids=True, n=2, stream=True)).content
    assert documents(stream)[0]["prompt_token_ids"] == api.pipeline.prompt_ids
    assert whole["prompt_token_ids"] == api.pipeline.prompt_ids
    assert [choice["token_ids"] for choice in whole["choices"]] == [written_ids(api)] * 2
    assert fold_stream(stream)["choices"] == whole["choices"]
    assert "token_ids" not in (await api.chat()).text
    for ask in (api.responses, api.messages):
        assert refusal(await ask(return_token_ids=True)) == "return_token_ids"


async def test_a_completion_returns_the_ids_of_each_prompt(api):
    response = await api.post("/v1/completions", prompt=[[7], [8, 9]], return_token_ids=True)
    assert [
        (c["prompt_token_ids"], c["token_ids"], c["text"]) for c in response.json()["choices"]
    ] == [(ids, written_ids(api), "Hi.") for ids in ([7], [8, 9])]


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize(("max_tokens", "answer"), [(0, []), (9, ["Hi", ".", "<|endoftext|>"])])
async def test_an_echo_scores_each_token_of_the_prompt_but_the_first(
    api, as_ids, max_tokens, answer
):
    prompt = "One two three"
    if as_ids:
        prompt = (await api.post("/tokenize", prompt=prompt)).json()["tokens"]
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    (choice,) = (await api.post("/v1/completions", **body)).json()["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "One two three" + "".join(answer[:2])
    assert scores["tokens"] == ["One", " two", " three", *answer]
    assert scores["token_logprobs"] == [None, -1.5, -1.5, *[-0.5] * len(answer)]
    assert scores["top_logprobs"][:2] == [None, {" two": -1.5}]
    assert scores["text_offset"][:3] == [0, 3, 7]
    chunks = documents((await api.post("/v1/completions", **body, stream=True)).content)
    pieces = [chunk["choices"][0] for chunk in chunks]
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    assert {key: [v for p in pieces for v in p["logprobs"][key]] for key in scores} == scores


async def test_a_salt_is_passed_on_in_every_dialect(api):
    for ask in (api.chat, api.responses, api.messages):
        await ask(cache_salt=ask.__name__)
        assert api.pipeline.generation.sampling.cache_salt == ask.__name__
    assert refusal(await api.chat(cache_salt="x" * (limits.NAME_CHARACTERS + 1))) == "cache_salt"
