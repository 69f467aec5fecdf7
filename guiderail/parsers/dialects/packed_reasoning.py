"""Reasoning in the opaque field that some clients send back in place of its text.

It is encoded, not encrypted: the same client may ask for the text itself.
"""

import base64

_PREFIX = "guiderail.v1."


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Empty for what another provider packed, which no model here could read."""
    if not packed or not packed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
