"""CPU spent parsing one streamed call, token by token: Guiderail's parsers beside vLLM's.

Run from the repository's root: python -m benchmarks.parsing

Each side builds a parser for the request and feeds it every token, as its server does. vLLM's
parsers are handed text that was decoded beforehand; ours decode inside the measured time.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from guiderail.parsers.conversation import Conversation, Message, Tool
from guiderail.parsers.events import CallArguments
from guiderail.parsers.family import Family
from tests.support.model_files import family_of, glm_files, k3_files

TOOL = {
    "type": "function",
    "function": {
        "name": "write_file",
        "parameters": {
            "type": "object",
            "properties": {
                "path": {"type": "string"},
                "mode": {"type": "integer"},
                "text": {"type": "string"},
            },
            "required": ["path", "text"],
        },
    },
}
REASONING = "The user wants this saved, so I will write the file."
# vLLM's reasoning parser for each family; its tool parser has the family's own name.
REASONING_PARSERS = {"glm47": "glm45", "kimi_k3": "kimi_k3"}
ROUNDS = 3
# The cost of vLLM's GLM parser grows with the square of a value's length: minutes for 100 KB.
PEER_LIMIT_S = 5


class _OverLimitError(Exception):
    pass


def _glm_turn(arguments: dict) -> str:
    pairs = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
        for key, value in arguments.items()
    )
    return f"{REASONING}</think><tool_call>write_file{pairs}</tool_call>"


def _k3_turn(arguments: dict) -> str:
    def element(name: str, body: str, attributes: str = "") -> str:
        return f"<|open|>{name}{attributes}<|sep|>{body}<|close|>{name}<|sep|>"

    kinds = {str: "string", int: "number"}
    pairs = "".join(
        element("argument", value, f' key="{key}" type="{kinds[type(value)]}"')
        for key, value in arguments.items()
    )
    calls = element("tools", element("call", pairs, ' tool="write_file" index="1"'))
    response = element("response", "")
    return f"{REASONING}<|close|>think<|sep|>{response}{calls}<|close|>message<|sep|>"


def _ours(family: Family, conversation: Conversation, token_ids: list[int]) -> str:
    parser, events = family.parser(conversation), []
    for token_id in token_ids:
        events += parser.feed([token_id])
    events += parser.finish(cut=False)
    return "".join([event.text for event in events if type(event) is CallArguments])


def _peer(folder: Path, name: str, prompt: list[int]) -> Callable[[list[tuple[int, str]]], str]:
    from transformers import PreTrainedTokenizerFast
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager
    from vllm.tokenizers.hf import get_cached_tokenizer

    tokenizer = get_cached_tokenizer(PreTrainedTokenizerFast.from_pretrained(folder))
    parser_class = ParserManager.get_parser(name, REASONING_PARSERS[name], enable_auto_tools=True)
    request = ChatCompletionRequest(
        model="m", messages=[{"role": "user", "content": "Save it."}], tools=[TOOL], stream=True
    )

    def parse(deltas: list[tuple[int, str]]) -> str:
        parser, pieces = parser_class(tokenizer, request.tools, chat_template_kwargs={}), []
        deadline = time.thread_time() + PEER_LIMIT_S
        for position, (token_id, text) in enumerate(deltas, start=1):
            if position % 512 == 0 and time.thread_time() > deadline:
                raise _OverLimitError
            message = parser.parse_delta(
                text, [token_id], request, prompt, finished=position == len(deltas)
            )
            if message is not None and message.tool_calls:
                pieces += [call.function.arguments or "" for call in message.tool_calls]
        return "".join(pieces)

    return parse


def _cpu_seconds(parse: Callable[[], str], repeats: int, expected: dict) -> float:
    start = time.thread_time()
    try:
        for _ in range(repeats):
            arguments = parse()
    except _OverLimitError:
        return PEER_LIMIT_S
    spent = time.thread_time() - start
    if json.loads(arguments) != expected:
        raise RuntimeError("A parser misread the call, so its time means nothing")
    return spent / repeats


def measure() -> list[tuple[str, float, float]]:
    """For each case: its name, our CPU seconds and vLLM's, as medians of alternating rounds."""
    source = Path(argparse.__file__).read_text().encode("ascii", "ignore").decode()
    sizes = {"short call": ("print('hello')", 50), "100 KB call": ((source * 2)[:100_000], 1)}
    tool = Tool("write_file", json.dumps(TOOL))
    conversation = Conversation((Message("user", ("Save it.",)),), (tool,))
    rows = []
    for folder, turn in ((glm_files(), _glm_turn), (k3_files(), _k3_turn)):
        family = family_of(folder)
        vocabulary = family.vocabulary
        peer = _peer(folder, family.name, list(family.prompt(conversation).token_ids))
        for case, (text, repeats) in sizes.items():
            arguments = {"path": "src/main.py", "mode": 644, "text": text.strip()}
            token_ids = vocabulary.encode_markup(turn(arguments))
            deltas = [(token_id, vocabulary.decode([token_id])) for token_id in token_ids]
            stop_id = vocabulary.table.stop_ids[-1]
            sides = (
                partial(_ours, family, conversation, [*token_ids, stop_id]),
                partial(peer, [*deltas, (stop_id, "")]),
            )
            rounds = [
                [_cpu_seconds(side, repeats, arguments) for side in sides] for _ in range(ROUNDS)
            ]
            ours, theirs = map(median, zip(*rounds, strict=True))
            note = f" (vLLM unfinished at {PEER_LIMIT_S} s)" if theirs == PEER_LIMIT_S else ""
            rows.append((f"{family.name}, {case}{note}", ours, theirs))
    return rows


if __name__ == "__main__":
    print(f"{'case':44}{'Guiderail ms':>14}{'vLLM ms':>12}{'ratio':>9}")
    for case, ours, theirs in measure():
        print(f"{case:44}{ours * 1e3:14.3f}{theirs * 1e3:12.3f}{ours / theirs:9.4f}")
