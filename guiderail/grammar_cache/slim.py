"""Makes a serialized grammar linear in size, in a form that stock xgrammar still loads.

xgrammar writes the whole grammar's automaton once for every rule. Here each rule keeps only the
states that it can reach, numbered from 0, and the keys of the token masks follow.
"""

import logging
from typing import Any

import msgspec
from msgspec import Raw

logger = logging.getLogger(__name__)

_KNOWN_FORMATS = ("v16", "v18")
# An edge is [low, high, target]. From this `low` down, `high` points into `edge_aux_data`.
_FIRST_AUXILIARY_EDGE = -4

_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_rules = msgspec.json.Decoder(list[tuple[tuple[Raw, int, list[int], bool, int], int, int]]).decode
_masks = msgspec.json.Decoder(list[tuple[list[int], Raw]]).decode


def slim(serialized: str) -> str:
    """The layout is private to xgrammar, so another format version is left as it is."""
    document: dict[str, Any] = _fields(serialized)
    if (version := msgspec.json.decode(document["__VERSION__"])) not in _KNOWN_FORMATS:
        logger.warning("Grammars of xgrammar's format %s are kept whole, and load slowly", version)
        return serialized
    grammar: dict[str, Any] = _fields(document["grammar"])
    whole = msgspec.json.decode(grammar["complete_fsm"])

    rules = []
    numberings = []
    for (_, start, ends, is_dfa, _), *sizes in _rules(grammar["per_rule_fsms"]):
        part, numbers = _reachable_part(whole, start)
        own_ends = sorted(numbers[end] for end in ends if end in numbers)
        rules.append([[part, 0, own_ends, is_dfa, part["edge_num"]], *sizes])
        numberings.append(numbers)

    masks = _masks(document["adaptive_token_mask_cache"])
    for position, _ in masks:
        rule, state = position[0], position[2]
        position[2] = numberings[rule][state]

    document["grammar"] = grammar | {"per_rule_fsms": rules}
    document["adaptive_token_mask_cache"] = masks
    return msgspec.json.encode(document).decode()


def _reachable_part(whole: dict[str, Any], start: int) -> tuple[dict[str, Any], dict[int, int]]:
    """The automaton from `start` on, and the new number of each of its states."""
    all_edges, offsets = whole["edges"]["data_"], whole["edges"]["indptr_"]
    states, numbers = [start], {start: 0}
    edges, own_offsets = [], [0]
    for state in states:
        for low, high, target in all_edges[offsets[state] : offsets[state + 1]]:
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            edges.append((low, high, numbers[target]))
        own_offsets.append(len(edges))
    needs_auxiliary = any(low <= _FIRST_AUXILIARY_EDGE for low, _, _ in edges)
    part = {
        "edges": {"data_": edges, "indptr_": own_offsets},
        "edge_aux_data": whole["edge_aux_data"] if needs_auxiliary else [],
        "edge_num": len(edges),
    }
    return part, numbers
