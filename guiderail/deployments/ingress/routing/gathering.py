"""A write to a client costs more than its token, so a busy ingress sends several tokens in one."""

from collections.abc import Iterable
from typing import TypeGuard

from guiderail.deployments.messages import Delta, EngineReply

_CROWD = 32
_WRITES_A_SECOND = 1200
_LONGEST_REST_S = 0.1


def rest_s(streams: int) -> float:
    """For how long a stream's next tokens may gather after its last."""
    return min(streams / _WRITES_A_SECOND, _LONGEST_REST_S) if streams >= _CROWD else 0


def merged(replies: Iterable[EngineReply]) -> list[EngineReply]:
    """Joins each delta that has only tokens to the one before it."""
    kept: list[EngineReply] = []
    for reply in replies:
        if kept and _is_bare(reply) and _is_bare(last := kept[-1]):
            last.token_ids.extend(reply.token_ids)
        else:
            kept.append(reply)
    return kept


def _is_bare(reply: EngineReply) -> TypeGuard[Delta]:
    return isinstance(reply, Delta) and reply == Delta(reply.token_ids)
