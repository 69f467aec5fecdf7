"""Model folders without weights: SmolLM2's tokenizer with each family's markers added."""

import hashlib
import json
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from guiderail.parsers.checkpoint.files import model_folder
from guiderail.parsers.registry import load_family

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Wider than the vocabulary, as real logits are.
LOGITS_WIDTH = 49280

GLM_TEMPLATE = """\
[gMASK]<sop>
{%- if tools %}<|system|>Tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call one as <tool_call>name<arg_key>key</arg_key><arg_value>1</arg_value></tool_call>
{%- endif %}
{%- for message in messages %}
  {%- if message.role == 'tool' %}
    {%- if loop.first or loop.previtem.role != 'tool' %}<|observation|>{% endif -%}
    <tool_response>{{ message.content }}</tool_response>
  {%- elif message.role == 'assistant' %}<|assistant|>
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}{% endif -%}
    </think>{{ message.content }}
    {%- for call in message.tool_calls %}<tool_call>{{ call.function.name }}
      {%- for key, value in call.function.arguments.items() -%}
        <arg_key>{{ key }}</arg_key><arg_value>
        {{- value if value is string else value | tojson }}</arg_value>
      {%- endfor %}</tool_call>
    {%- endfor %}
  {%- else %}{{ '<|user|>' if message.role == 'user' else '<|system|>' }}{{ message.content }}
  {%- endif %}
{%- endfor -%}
<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}"""

THINKING_CHATML_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call these in <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}"""


def cache_folder(name, recipe, build):
    """The folder that `build(folder)` fills, built again whenever the `recipe` bytes change."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "guiderail-tests"
    folder = root / f"{name}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            draft = Path(scratch) / name
            draft.mkdir()
            build(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process got there first
                    raise
    return folder


def _pairs(*tags):
    return [f"<{slash}{tag}>" for tag in tags for slash in ("", "/")]


def _with_markers(name, *, special, markers, stops, config, template=None):
    def build(folder):
        tokenizer = Tokenizer.from_file(str(smollm2_files() / "tokenizer.json"))
        tokenizer.add_special_tokens(special)
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
        tokenizer.save(str(folder / "tokenizer.json"))
        stop_ids = {"eos_token_id": [tokenizer.token_to_id(stop) for stop in stops]}
        sizes = {"vocab_size": LOGITS_WIDTH, "max_position_embeddings": 8192}
        documents = {
            "config.json": config | sizes | stop_ids,
            "generation_config.json": stop_ids,
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "eos_token": stops[0],
            },
        }
        for file_name, document in documents.items():
            (folder / file_name).write_text(json.dumps(document))
        if template:
            (folder / "chat_template.jinja").write_text(template)

    return cache_folder(name, Path(__file__).read_bytes(), build)


@cache
def smollm2_files() -> Path:
    def build(folder):
        source = model_folder(SMOLLM2)
        for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
            shutil.copyfile(source / f"{name}.json", folder / f"{name}.json")

    return cache_folder("smollm2-files", Path(__file__).read_bytes(), build)


@cache
def glm_files() -> Path:
    return _with_markers(
        "glm-files",
        special=["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
        markers=_pairs("think", "tool_call", "tool_response", "arg_key", "arg_value"),
        stops=["<|endoftext|>", "<|user|>", "<|observation|>"],
        config={"model_type": "glm4_moe"},
        template=GLM_TEMPLATE,
    )


@cache
def k3_files() -> Path:
    """It takes images for as long as its config.json has a `vision_config`."""
    return _with_markers(
        "k3-files",
        special=["<|end_of_msg|>", "<|media_begin|>", "<|media_pad|>", "<|media_end|>"],
        markers=["<|open|>", "<|close|>", "<|sep|>"],
        stops=["<|end_of_msg|>"],
        config={"model_type": "kimi_k3", "vision_config": {}},
    )


@cache
def thinking_chatml_files() -> Path:
    """ChatML as Qwen3 has it: the markers are tokens, and the template knows tools."""
    return _with_markers(
        "thinking-chatml-files",
        special=[],
        markers=_pairs("think", "tool_call", "tool_response"),
        stops=["<|im_end|>"],
        config={"model_type": "qwen3"},
        template=THINKING_CHATML_TEMPLATE,
    )


@cache
def family_of(folder):
    """Loaded once for all tests."""
    return load_family(str(folder))
