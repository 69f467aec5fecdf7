"""Reads server-sent events."""

import json


def documents(stream: bytes):
    """The JSON of each event. Where an event is named, the name must be its type."""
    assert stream.endswith(b"\n\n")
    found = []
    for frame in stream.split(b"\n\n")[:-1]:
        lines = dict(line.split(b": ", 1) for line in frame.split(b"\n"))
        if lines.get(b"data", b"[DONE]") != b"[DONE]":
            found.append(json.loads(lines[b"data"]))
            if b"event" in lines:
                assert lines[b"event"].decode() == found[-1]["type"]
    return found
