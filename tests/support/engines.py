"""Real vLLM engines without a cluster, and a reference to hold their output against."""

import json
import os
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

from guiderail.cluster.loopback import loopback_environment
from guiderail.deployments.engine.config.vllm_arguments import (
    check_engine_settings,
    set_environment,
)
from guiderail.deployments.messages import Admitted, Delta, EngineRequest
from guiderail.deployments.preprocessor.preparation import prepare
from guiderail.deployments.settings import EngineSettings
from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import AnswerFormat, Conversation, Message, Tool
from guiderail.parsers.sampling import Sampling

DEVICE = os.environ.get("GUIDERAIL_TEST_DEVICE", "cpu")
ON_GPU_PATH = DEVICE == "gpu" or os.environ.get("TRITON_INTERPRET") == "1"
PROBE = f"tests.support.probe_processor{'_v2' if ON_GPU_PATH else ''}:Probe"
# Exact arithmetic, so that tokens can be held against transformers', and room for a second engine.
_ON_A_GPU = {"dtype": "float32", "gpu_memory_utilization": 0.2, "max_num_seqs": 16}

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}, "unit": {"enum": ["celsius", "kelvin"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
_TAG = {
    "type": "tag",
    "begin": "<a>",
    "content": {"type": "regex", "pattern": "x{3}"},
    "end": "</a>",
}
ANSWERS = {
    ConstraintType.JSON_SCHEMA: json.dumps(WEATHER),
    ConstraintType.REGEX: r"[a-z]{12}: (yes|no), [0-9]{6}",
    ConstraintType.EBNF: 'root ::= ("tick " | "tock "){6} "done"',
    ConstraintType.STRUCTURAL_TAG: json.dumps({"type": "structural_tag", "format": _TAG}),
}


def conversation(constraint_type):
    """A short turn without reasoning, which even random weights bring to its end."""
    messages = (Message("user", ("What is the weather in Paris, in celsius?",)),)
    if constraint_type in ANSWERS:
        answer = AnswerFormat(constraint_type, ANSWERS[constraint_type], param=constraint_type)
        return Conversation(messages, answer=answer, thinking=False)
    function = {"name": "get_current_weather", "parameters": WEATHER}
    tool = Tool(function["name"], json.dumps({"type": "function", "function": function}))
    return Conversation(
        messages, (tool,), tool_choice="required", parallel_tool_calls=False, thinking=False
    )


def request_for(family, prompt, **sampling):
    values = {"temperature": 0.0, "max_tokens": 200} | sampling
    return EngineRequest("test", prepare(family, prompt), Sampling(**values))


@contextmanager
def engine_environment(settings):
    """Undoes what we and vLLM put in the environment, which later tests' processes inherit."""
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, loopback_environment(Path(home))),
    ):
        os.environ["TRITON_F32_DEFAULT"] = "ieee"
        set_environment(settings, DEVICE)
        yield


@contextmanager
def running_engine(source, *, replica_id="here", redis_url=None, warm_keys=0, **given):
    """Needs a running event loop."""
    if DEVICE == "gpu":
        given["engine"] = _ON_A_GPU | given.get("engine", {})
    settings = EngineSettings(source=str(source), **given)
    check_engine_settings(settings, DEVICE)
    with engine_environment(settings):
        from guiderail.deployments.engine.prefiller import replica_class

        engine = replica_class(settings)(
            "test",
            settings,
            DEVICE,
            replica_id=replica_id,
            redis_url=redis_url,
            warm_keys=warm_keys,
        )
        try:
            yield engine
        finally:
            engine.shutdown()


@dataclass
class Turn:
    admitted: Admitted
    deltas: list[Delta]

    @property
    def token_ids(self):
        return [token_id for delta in self.deltas for token_id in delta.token_ids]

    @property
    def finish_reason(self):
        return self.deltas[-1].finish_reason


async def run(engine, request):
    admitted, *deltas = [reply async for reply in engine.generate(request)]
    assert isinstance(admitted, Admitted), admitted
    assert all(isinstance(delta, Delta) for delta in deltas), deltas[-1]
    return Turn(admitted, deltas)


@cache
def _reference_model(source):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def assert_greedy(source, family, request, token_ids):
    """Each token is the likeliest that the grammar allows, by transformers' run of the model."""
    assert reference_logits(source, family, request, token_ids).argmax(dim=-1).tolist() == token_ids


def reference_logits(source, family, request, token_ids):
    """Those that each token was drawn from, under the grammar's masks."""
    import torch
    import xgrammar

    from guiderail.deployments.messages import unpack_ids
    from guiderail.grammar_cache.compiling import compile_constraint

    prompt, table = unpack_ids(request.prepared.prompt), family.vocabulary.table
    with torch.inference_mode():
        output = _reference_model(str(source))(torch.tensor([prompt + token_ids[:-1]]))
    logits = output.logits[0, len(prompt) - 1 :].clone()
    if (constraint := request.prepared.constraint) is not None:
        matcher = xgrammar.GrammarMatcher(compile_constraint(table.tokenizer_info(), constraint))
        masks = xgrammar.allocate_token_bitmask(len(token_ids), len(table.tokens))
        for position, token_id in enumerate(token_ids):
            matcher.fill_next_token_bitmask(masks, position)
            assert matcher.accept_token(token_id), f"token {position} breaks the grammar"
        xgrammar.apply_token_bitmask_inplace(logits, masks)
    return logits
