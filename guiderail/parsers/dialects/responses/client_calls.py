"""Calls that have an item type of their own, to and from a function's arguments."""

from typing import Any

from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.encoding import parse_arguments

# What each item must hold, which a model need not write.
_BLANKS: dict[str, Json] = {
    "apply_patch": {"type": "update_file", "path": "", "diff": ""},
    "shell": {"commands": [], "timeout_ms": None, "max_output_length": None},
    "local_shell": {"type": "exec", "command": [], "env": {}},
}


def call_fields(tool: str, arguments: str, *, complete: bool) -> Json:
    """A call that is not whole gets arguments that do nothing."""
    written = parse_arguments(arguments) if complete else {}
    if tool == "tool_search":
        return {"execution": "client", "arguments": written}
    filled = written | {name: value for name, value in _BLANKS[tool].items() if name not in written}
    if tool != "apply_patch":
        return {"action": filled} | ({"environment": None} if tool == "shell" else {})
    if filled["type"] == "delete_file":
        del filled["diff"]
    return {"operation": filled}


def written_arguments(tool: str, fields: Any) -> Any:
    """Without what `call_fields` added, so that the model reads its call as it wrote it."""
    if tool not in _BLANKS or not isinstance(fields, dict):
        return fields
    blanks = {} if tool == "apply_patch" else _BLANKS[tool]
    return {name: value for name, value in fields.items() if value not in (None, blanks.get(name))}


def command_text(output: Any) -> str:
    if not isinstance(output, dict) or not isinstance(output.get("outcome"), dict):
        return json_text(output)
    code = output["outcome"].get("exit_code")
    ending = "[timed out]" if code is None else f"[exit code {code}]"
    errors = output.get("stderr") and f"[stderr]\n{output['stderr']}"
    return "\n".join(str(text) for text in (output.get("stdout"), errors, ending) if text)
