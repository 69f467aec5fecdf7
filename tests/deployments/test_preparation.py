import pytest

from guiderail.deployments.messages import count_ids, unpack_ids
from guiderail.deployments.preprocessor import preparation
from guiderail.deployments.preprocessor.preparation import tokenized
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Conversation, Message, PlainPrompt
from tests.support.model_files import family_of, glm_files, k3_files


def chat(text):
    return Conversation((Message("user", (text,)),))


@pytest.fixture(params=[glm_files, k3_files])
def family(request):
    return family_of(request.param())


def test_a_prompt_must_leave_room_for_one_token(family):
    prompt = chat("tide " * 50)
    count = count_ids(tokenized(family, prompt, None).prompt)
    assert count_ids(tokenized(family, prompt, count + 1).prompt) == count
    with pytest.raises(RequestError, match=f"is {count} tokens.* has {count} tokens") as refused:
        tokenized(family, prompt, count)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "prompt")


def test_counting_ends_far_beyond_the_context_unless_a_count_is_wanted(family, monkeypatch):
    monkeypatch.setattr(preparation, "_COUNTED_BEYOND_CONTEXT", 1000)
    prompt = chat("ebb and flow " * 10_000)
    for _ in ("new", "remembered"):
        with pytest.raises(RequestError, match=r"is 100 tokens.* has over 1100 tokens"):
            tokenized(family, prompt, 100)
        assert count_ids(tokenized(family, prompt, None).prompt) >= 30_000


@pytest.mark.parametrize("unit", ["ebb and flow ", "潮起潮落，", "aGlnaCB3YXRlcg+"])
def test_a_prompt_far_over_the_context_is_hardly_tokenized(family, monkeypatch, unit):
    def counting(text):
        read.append(len(text))
        return encode(text)

    read, vocabulary = [], family.vocabulary
    owner = getattr(vocabulary, "_encoding", vocabulary)
    name = "_encode_piece" if owner is vocabulary else "encode_ordinary"
    encode = getattr(owner, name)
    monkeypatch.setattr(owner, name, counting)
    with pytest.raises(RequestError, match="has over 16384 tokens"):
        tokenized(family, chat(unit * (3_000_000 // len(unit))), 8192)
    assert 0 < sum(read) < 100_000


def test_a_long_text_without_spaces_that_just_fits_has_the_same_ids(family):
    text = "潮起潮落，" * 8000 + "aGlnaCB3YXRlcg+" * 3000 + "=" * 90_000
    fits = count_ids(tokenized(family, chat(text), None).prompt) + 20
    under_a_ceiling = tokenized(family, chat(f"{text}!"), fits)
    family.vocabulary._segments.clear()
    assert under_a_ceiling == tokenized(family, chat(f"{text}!"), None)


def test_many_ids_are_packed_in_order(family):
    token_ids = [index % 251 for index in range(150_000)]
    assert unpack_ids(tokenized(family, PlainPrompt(tuple(token_ids)), None).prompt) == token_ids
