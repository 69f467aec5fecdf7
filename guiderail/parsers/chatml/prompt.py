"""Tools, calls and results for a template that does not write them in our layout."""

import json
from itertools import groupby

from guiderail.parsers.checkpoint.chat_template import SAMPLE_TOOL, ChatTemplate, Json

_TOOLS = """\
You can call these tools, each described by a line of JSON:
{tools}

To call a tool, write:
<tool_call>
{"name": "the tool's name", "arguments": {"an argument's name": "its value"}}
</tool_call>
Its result comes back in <tool_response></tool_response> tags."""


def writes_tools(template: ChatTemplate) -> bool:
    """Whether it shows declarations and results, and calls as the grammar has them."""
    call = {"type": "function", "function": {"name": "called_tool", "arguments": {}}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "tool_result"},
    ]
    rendered = template.shown(tools=[SAMPLE_TOOL], messages=messages)
    expected = ("declared_tool", template.markup("<tool_call>"), '"called_tool"', "tool_result")
    return all(text in rendered for text in expected)


class ToolsAsText:
    """Rewrites a conversation so that it needs only system, user and assistant text."""

    def __init__(self, template: ChatTemplate) -> None:
        self._tools = template.markup(_TOOLS)
        self._call = template.markup("<tool_call>\n{}\n</tool_call>")
        self._result = template.markup("<tool_response>\n{}\n</tool_response>")

    def rewrite(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        plain: list[Json] = []
        for role, run in groupby(messages, key=lambda message: message["role"]):
            if role == "tool":
                results = (self._result.format(message["content"]) for message in run)
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += map(self._with_calls_as_text, run)
        if not tools:
            return plain
        lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = self._tools.replace("{tools}", lines)
        if plain and plain[0]["role"] == "system":
            text = f"{plain.pop(0)['content']}\n\n{text}"
        return [{"role": "system", "content": text}, *plain]

    def _with_calls_as_text(self, message: Json) -> Json:
        calls = [
            self._call.format(json.dumps(call["function"], ensure_ascii=False))
            for call in message.pop("tool_calls", ())
        ]
        return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
