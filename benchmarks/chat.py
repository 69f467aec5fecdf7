"""Plain chat: what the cluster costs when it adds nothing."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.figures import Row
from benchmarks.load import Endpoint, chat, first_token_ms, run, tokens_per_s
from benchmarks.servers import Pair

_ROUND_S = 4


def tokens_in_a_round(to: Endpoint) -> int:
    """An answer length that takes this model a few seconds. Measuring it also warms the server."""
    run(to, [chat(max_tokens=8, ignore_eos=True) for _ in range(8)], streams=8)
    speed = tokens_per_s(to, [chat(max_tokens=16, ignore_eos=True)], streams=1)
    return max(32, min(512, int(speed * _ROUND_S)))


def plain_chat(pair: Pair, least: float, slowest_start: float | None) -> Iterator[Row]:
    length = min(tokens_in_a_round(pair.ours), tokens_in_a_round(pair.peer))

    def speed(streams: int, to: Endpoint) -> float:
        bodies = [chat(max_tokens=length, ignore_eos=True) for _ in range(streams)]
        return tokens_per_s(to, bodies, streams)

    def start(to: Endpoint) -> float:
        return median(first_token_ms(to, chat(max_tokens=2)) for _ in range(9))

    name = f"Plain chat, {pair.ours.model}"
    for streams, words in ((1, "1 stream"), (8, "8 streams")):
        ours, peer = pair.alternate(partial(speed, streams))
        yield Row(f"{name}, {words}", "tokens/s", ours, peer, at_least=least)
    ours, peer = pair.alternate(start)
    yield Row(f"{name}, first token", "ms", ours, peer, at_most=slowest_start)
