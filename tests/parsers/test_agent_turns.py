"""The requests of real agents in tool loops, recorded with a digest in place of each long text.

The model was scripted: in turn N it thought `Thought N.`
"""

import json
from itertools import groupby, pairwise
from pathlib import Path

import pytest

from guiderail.parsers.dialects.anthropic.decoder import decode_messages
from guiderail.parsers.dialects.chat.decoder import decode_chat
from guiderail.parsers.dialects.responses.decoder import decode_responses, read_responses_request
from guiderail.parsers.dialects.thinking import with_template_defaults
from tests.support.model_files import family_of, k3_files
from tests.support.real_glm import real_glm

TURNS = map(json.loads, Path(__file__).with_name("agent_turns.jsonl").read_text().splitlines())
CONVERSATIONS = {name: list(run) for name, run in groupby(TURNS, lambda t: t["conversation"])}
DECODERS = {
    "/v1/messages": decode_messages,
    "/v1/chat/completions": decode_chat,
    "/v1/responses": lambda body: decode_responses(read_responses_request(body)),
}


@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.parametrize("model", ["glm47", "kimi_k3"])
def test_each_turns_ids_extend_the_last_turns_and_its_reasoning(model, name):
    family = real_glm() if model == "glm47" else family_of(k3_files())
    # opencode alone has no way to ask for it.
    defaults = {"clear_thinking": False} if name.startswith("opencode") else {}
    prompts = []
    for turn in CONVERSATIONS[name]:
        (conversation,) = DECODERS[turn["path"]](turn["body"]).generation.prompts
        prompts.append(family.prompt(with_template_defaults(conversation, defaults)).token_ids)
    assert len(prompts) > 3
    for number, (last, following) in enumerate(pairwise(prompts), 1):
        cached = [*last, *family.vocabulary.encode_text(f"Thought {number}.")]
        assert following[: len(cached)] == cached
