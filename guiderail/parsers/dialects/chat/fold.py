"""Folds a chat stream's frames into the whole response, as a client's SDK does."""

import json

from guiderail.parsers.dialects.client_json import Json


def fold_stream(stream: bytes) -> Json:
    whole: Json = {}
    choices: dict[int, Json] = {}
    for frame in stream.split(b"\n\n"):
        if frame.startswith(b"data: {"):
            chunk = json.loads(frame.removeprefix(b"data: "))
            whole |= chunk
            for piece in chunk.get("choices", ()):
                _add(choices.setdefault(piece["index"], _empty_choice()), piece)
    return whole | {"object": "chat.completion", "choices": list(choices.values())}


def _empty_choice() -> Json:
    return {"message": {"role": "assistant", "content": None, "refusal": None}, "logprobs": None}


def _add(choice: Json, piece: Json) -> None:
    message, delta = choice["message"], piece.pop("delta")
    for name in ("content", "reasoning_content", "reasoning"):
        if delta.get(name):
            message[name] = (message.get(name) or "") + delta[name]
    for call in delta.get("tool_calls", ()):
        calls, index = message.setdefault("tool_calls", []), call.pop("index")
        if index == len(calls):
            calls.append(call)
        elif "custom" in call:
            calls[index]["custom"]["input"] += call["custom"]["input"]
        else:
            calls[index]["function"]["arguments"] += call["function"]["arguments"]
    if "function_call" in message and "function_call" in delta:
        message["function_call"]["arguments"] += delta["function_call"]["arguments"]
    elif "function_call" in delta:
        message["function_call"] = delta["function_call"]
    if choice["logprobs"] and "logprobs" in piece:
        choice["logprobs"]["content"] += piece.pop("logprobs")["content"]
    if "token_ids" in choice:
        choice["token_ids"] += piece.pop("token_ids", ())
    choice |= piece
