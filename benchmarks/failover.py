"""What a killed engine's conversations find at another replica, through the KV directory."""

from collections.abc import Iterator

from benchmarks.figures import Row
from benchmarks.growth import text_of
from tests.support.cluster import Cluster
from tests.support.tiers import after_a_kill

_CONVERSATIONS, _WORDS = 8, 1500


def from_directory(cluster: Cluster, model: str) -> Iterator[Row | str]:
    moves = after_a_kill(cluster, model, [text_of(_WORDS) for _ in range(_CONVERSATIONS)])
    cached = 100 * sum(one.cached_tokens for one in moves) / sum(one.prompt_tokens for one in moves)
    work = "Prompt found cached at another replica after its engine is killed"
    yield Row(work, "%", [cached], [100], "the whole prompt", at_least=0.9)
    same = sum(one.has_same_answer for one in moves)
    yield Row("The same answer there", "turns", [same], [len(moves)], "all that moved", at_least=1)
