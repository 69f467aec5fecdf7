"""Finding a checkpoint's family, and saying why one cannot be served."""

import json
import shutil
import subprocess
import sys

import pytest

from guiderail.parsers.checkpoint import tokenizer_files
from guiderail.parsers.checkpoint.files import CheckpointError
from guiderail.parsers.registry import load_family
from tests.support.model_files import (
    LOGITS_WIDTH,
    family_of,
    glm_files,
    k3_files,
    smollm2_files,
    thinking_chatml_files,
)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (glm_files, "glm47"),
        (k3_files, "kimi_k3"),
        (smollm2_files, "chatml"),
        (thinking_chatml_files, "chatml"),
    ],
)
def test_detection(files, name):
    assert family_of(files()).name == name


def test_the_table_is_as_wide_as_the_logits_and_has_every_stop_id():
    vocabulary = family_of(glm_files()).vocabulary
    table = vocabulary.table
    assert len(table.tokens) == LOGITS_WIDTH and table.tokens[-1] == b""
    assert vocabulary.decode(table.stop_ids) == "<|endoftext|><|user|><|observation|>"
    assert vocabulary.controls["<sop>"] in vocabulary.special_ids
    assert vocabulary.controls["</think>"] in table.control_ids - vocabulary.special_ids


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "Cannot read config.json"),
        ("config.json", "[]", "config.json of .* is not a JSON object"),
        ("tokenizer.json", None, "neither tokenizer.json nor tiktoken.model"),
        ("tokenizer.json", json.dumps({"model": {"type": "Unigram"}}), "only byte-level BPE"),
        ("chat_template.jinja", None, "has no chat template"),
        ("chat_template.jinja", "{% if %}", "Cannot use the template"),
        ("chat_template.jinja", "{{ '<|' + messages[0].role + '|>' }}", "markers from parts"),
    ],
)
def test_a_broken_folder_gets_one_clear_message(tmp_path, file_name, content, message):
    shutil.copytree(glm_files(), tmp_path, dirs_exist_ok=True)
    (tmp_path / file_name).unlink()
    if content is not None:
        (tmp_path / file_name).write_text(content)
    with pytest.raises(CheckpointError, match=message):
        load_family(str(tmp_path))


def test_a_model_that_could_never_stop_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="gives no eos_token_id"):
        load_family(str(tmp_path))


def test_a_wrong_folder_or_family_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="no model folder"):
        load_family(str(tmp_path / "absent"))
    with pytest.raises(CheckpointError, match="glm47, kimi_k3, chatml"):
        load_family(str(glm_files()), "llama")
    with pytest.raises(CheckpointError, match=r"no kimi_k3 model.*<\|open\|>"):
        load_family(str(glm_files()), "kimi_k3")


def test_remembered_text_is_bounded_and_cannot_be_changed_by_a_caller(monkeypatch):
    monkeypatch.setattr(tokenizer_files, "SEGMENT_CACHE_BYTES", 10_000)
    vocabulary = load_family(str(smollm2_files())).vocabulary
    for text in ("too long to keep " * 1000, *(f"text {n}" for n in range(100))):
        vocabulary.encode_text(text).clear()
        assert vocabulary.decode(vocabulary.encode_text(text)) == text
    assert 0 < len(vocabulary._segments) < 25


def test_loading_a_family_imports_no_heavy_library():
    script = (
        "import sys; from guiderail.parsers.registry import load_family; load_family(sys.argv[1]);"
        "print(sorted({'torch', 'transformers', 'xgrammar', 'vllm'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, glm_files()]).strip() == b"[]"
