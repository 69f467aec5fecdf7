"""Folds a chat stream's frames into the whole response, as a client's SDK does."""

import json

from guiderail.parsers.dialects.client_json import Json

_JOINED = ("content", "reasoning_content", "reasoning", "arguments", "input", "token_ids")


def fold_stream(stream: bytes) -> Json:
    whole: Json = {}
    choices: dict[int, Json] = {}
    for frame in stream.split(b"\n\n"):
        if frame.startswith(b"data: {"):
            chunk = json.loads(frame.removeprefix(b"data: "))
            whole |= chunk
            for piece in chunk.get("choices", ()):
                piece["message"] = {name: new for name, new in piece.pop("delta").items() if new}
                empty = {"role": "assistant", "content": None, "refusal": None}
                _add(
                    choices.setdefault(piece["index"], {"message": empty, "logprobs": None}), piece
                )
    return whole | {"object": "chat.completion", "choices": list(choices.values())}


def _add(whole: Json, piece: Json) -> None:
    for call in piece.pop("tool_calls", ()):
        calls, index = whole.setdefault("tool_calls", []), call.pop("index")
        if index == len(calls):
            calls.append({})
        _add(calls[index], call)
    for name, new in piece.items():
        if isinstance(new, dict) and whole.get(name):
            _add(whole[name], new)
        else:
            whole[name] = whole[name] + new if name in _JOINED and whole.get(name) else new
