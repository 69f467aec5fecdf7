"""Reads the text after one of K3's markers: a tag, with the model's slips, or else prose."""

import re

from guiderail.parsers.kimi_k3.xtml import SEP

NAME = re.compile("think|response|tools|call|argument|json|message")

_ATTRIBUTE = re.compile(
    r"""(?:\s+|,?\s*(?=(?:tool|index|key|type)\b))(\w+)\s*=\s*"""
    r"""(?:"([^"]*)(?:"|\Z)|'([^']*)'|([^\s"'<,]+))"""
)
_TAG = re.compile(rf"\s*({NAME.pattern})\b((?:{_ATTRIBUTE.pattern})*)")
_WITH_ATTRIBUTES = re.compile(r"\s*(call|argument|json|message)\s+\w+\s*=")
_UNKNOWN_TAG = re.compile(r"\s*[a-z_]+(\s+\w+=.*|\s*)", re.DOTALL)
_UNKNOWN_TAG_START = re.compile(r"\s*([a-z]|\Z)")
_LONGEST_UNKNOWN_TAG = 64
_USUAL_STARTS = (
    *(name + SEP for name in NAME.pattern.split("|")),
    *("call tool", "call index", "argument key", "argument type", "json type", "message role"),
)


def has_attributes(text: str) -> bool:
    return _WITH_ATTRIBUTES.match(text) is not None


def may_become_tag(text: str) -> bool:
    return len(text) <= _LONGEST_UNKNOWN_TAG and _UNKNOWN_TAG_START.match(text) is not None


def is_tag(text: str, *, separated: bool) -> bool:
    """The start of a usual tag counts. An unknown one needs its `<|sep|>` to be told from prose."""
    words = " ".join(text.split())
    return (
        has_attributes(text)
        or any(start.startswith(words) for start in _USUAL_STARTS)
        or (separated and _UNKNOWN_TAG.fullmatch(text) is not None)
    )


def read_tag(text: str) -> tuple[str, dict[str, str], str]:
    """The name (empty if it is unknown), the attributes, and the text after them."""
    found = _TAG.match(text)
    if found is None:
        return "", {}, ""
    attributes = {name: "".join(values) for name, *values in _ATTRIBUTE.findall(found[2])}
    return found[1], attributes, text[found.end() :].removeprefix(SEP)
