"""The tiny GLM on a vocabulary of real size, since a grammar's cost grows with the vocabulary."""

import json
import shutil
from pathlib import Path

from tokenizers import AddedToken

from guiderail.parsers.checkpoint.tokenizer_files import KIMI_SPLIT_PATTERN
from tests.support.checkpoints import tiny_glm
from tests.support.model_files import GLM_TEMPLATE, cache_folder, family_of, glm_files

_LOGITS_WIDTH = 163_840
_STOPS = ("<|endoftext|>", "<|user|>", "<|observation|>")


def wide_glm(ranks: Path) -> Path:
    """`ranks` is Kimi's `tiktoken.model`.

    The template shows only the tools' names, so that reading the prompt hides no compile.
    """

    def build(folder: Path) -> None:
        from transformers.convert_slow_tokenizer import TikTokenConverter

        small = family_of(glm_files()).vocabulary
        tokenizer = TikTokenConverter(str(ranks), pattern=KIMI_SPLIT_PATTERN).converted()
        for marker, token_id in small.controls.items():
            special = token_id in small.special_ids
            tokenizer.add_tokens([AddedToken(marker, normalized=False, special=special)])
        tokenizer.save(str(folder / "tokenizer.json"))
        shutil.copyfile(glm_files() / "tokenizer_config.json", folder / "tokenizer_config.json")
        template = GLM_TEMPLATE.replace("tool | tojson", "tool.function.name")
        (folder / "chat_template.jinja").write_text(template)
        stops = {"eos_token_id": [tokenizer.token_to_id(stop) for stop in _STOPS]}
        (folder / "generation_config.json").write_text(json.dumps(stops))
        (folder / "config.json").write_text(json.dumps(stops | {"vocab_size": _LOGITS_WIDTH}))

    recipe = Path(__file__).read_bytes() + glm_files().name.encode() + ranks.read_bytes()
    return tiny_glm(cache_folder("wide-glm-files", recipe, build))
