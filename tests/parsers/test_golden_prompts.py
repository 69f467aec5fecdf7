"""Prompts against those that the vendors' own template and encoder gave."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from guiderail.parsers.checkpoint.tokenizer_files import KIMI_SPLIT_PATTERN
from guiderail.parsers.registry import load_family
from tests.support.model_files import family_of, glm_files
from tests.support.shared import shared_path
from tests.support.turns import conversation_of


def goldens(relative):
    lines = shared_path(f"models/{relative}").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def glm_with(template, folder):
    shutil.copytree(glm_files(), folder, dirs_exist_ok=True)
    shutil.copyfile(shared_path(f"models/glm-4.7/{template}"), folder / "chat_template.jinja")
    return load_family(str(folder))


def shown(family, request):
    return family.vocabulary.decode(family.prompt(conversation_of(request)).token_ids)


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts-later-revision.jsonl"])
def test_k3(name):
    family = family_of(shared_path("models/kimi-k3"))
    for case in goldens(f"kimi-k3/{name}"):
        assert shown(family, case["request"]) == case["prompt"], case["id"]
        token_ids = family.prompt(conversation_of(case["request"])).token_ids
        assert token_ids == case["token_ids"], case["id"]


def test_k3s_vocabulary():
    folder = shared_path("models/kimi-k3")
    vocabulary = family_of(folder).vocabulary
    params = json.loads((folder / "tiktoken_params.json").read_text())
    assert params["pattern"] == KIMI_SPLIT_PATTERN
    assert vocabulary.table.control_ids == frozenset(range(163584, 163840))
    assert (len(vocabulary.table.tokens), vocabulary.table.stop_ids) == (163840, (163586,))
    assert vocabulary.controls["<|open|>"] not in vocabulary.special_ids
    run = params["max_same_class_run_chars"]
    first, rest = "So " + "ab " * 9 + "x" * run, "x" * 7 + " ends"
    encode = vocabulary.encode_text
    assert encode(first + rest) == encode(first) + encode(rest)
    assert vocabulary.decode(encode(" " * 450_000)) == " " * 450_000


def test_glm(tmp_path):
    family = glm_with("chat_template.jinja", tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for case in goldens("glm-4.7/prompts.jsonl"):
        assert shown(family, case["request"]) == case["prompt"], case["id"]
        token_ids = family.prompt(conversation_of(case["request"])).token_ids
        quotes_markers = "<|user|>" in json.dumps(case["request"])
        assert (token_ids == tokenizer.encode(case["prompt"]).ids) != quotes_markers, case["id"]


@pytest.mark.parametrize("version", ["5", "5.1", "5.2"])
def test_later_glm_templates(version, tmp_path):
    family = glm_with(f"other-templates/glm-{version}.jinja", tmp_path)
    for case in goldens("glm-4.7/prompts.jsonl"):
        text = shown(family, case["request"])
        assert text.endswith("<think>") == case["prompt"].endswith("<think>"), case["id"]
        for marker in ("<|user|>", "<|assistant|>", "<arg_value>", "<tool_response>"):
            assert text.count(marker) == case["prompt"].count(marker), case["id"]
    for effort, level in (("low", "High"), ("high", "High"), ("xhigh", "Max")):
        text = shown(family, {"reasoning_effort": effort})
        assert (f"Reasoning Effort: {level}" in text) == (version == "5.2")
