import json
import subprocess
import sys

import pytest

from guiderail.cluster.commands.replay import replay
from tests.support.replayed_api import FOLDERS, HELLO, turn_text

TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}


def replayed(family, lines, chunk=None):
    texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
    return list(map(json.loads, replay(family, str(FOLDERS[family]()), chunk, texts)))


@pytest.mark.parametrize("family", FOLDERS)
@pytest.mark.parametrize("chunk", [None, 3])
def test_a_line_gives_prompt_constraint_and_response(family, chunk):
    output = turn_text(family, "Hm.", "So.", [("tide", {"port": "Cork"})])
    line = {"request": {"messages": HELLO, "tools": [TOOL]}, "output": output}
    (result,) = replayed(family, [line], chunk)
    assert "Hello" in result["prompt"]
    assert result["constraint"]["type"] == "full_assistant_ebnf"
    assert list(result["constraint"]) == ["type", "syntax", "spec"]
    assert result["response"]["usage"]["prompt_tokens"] == len(result["token_ids"])
    (choice,) = result["response"]["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Hm.", "So.")
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {
        "port": "Cork"
    }
    assert choice["finish_reason"] == "tool_calls"


def test_a_bad_line_gives_an_error_and_the_rest_go_on():
    good = {"request": {"messages": HELLO}, "finish": "length"}
    lines = ["{", "\n", {"request": {"messages": 1}}, good | {"finish": "never"}, good]
    *errors, last = replayed("glm47", lines)
    assert [result["error"]["param"] for result in errors] == [None, "messages", "finish"]
    assert (last["constraint"], last["response"]["choices"][0]["finish_reason"]) == (None, "length")


def test_replay_loads_none_of_the_serving_stack():
    code = "import sys, guiderail.cluster.commands.replay; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"ray", "fastapi", "starlette", "torch", "vllm"} & set(loaded.stdout.split())
