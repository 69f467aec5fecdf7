"""A model's small files: its configuration, tokenizer and chat template."""

import json
from pathlib import Path
from typing import Any

from guiderail.parsers.checkpoint.tokenizer_files import JsonVocabulary, TiktokenVocabulary
from guiderail.parsers.checkpoint.vocabulary import Vocabulary

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "chat_template.jinja",
]


class CheckpointError(Exception):
    """Why a model's files cannot be served, in words for whoever wrote the config."""


def model_folder(source: str) -> Path:
    """The folder that `source` is, or a hub model's small files in the hub's cache."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise CheckpointError(f"There is no model folder at {source}")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    failures = []
    for cached_only in (False, True):
        try:
            return Path(
                snapshot_download(
                    source,
                    allow_patterns=_SMALL_FILES,
                    local_files_only=cached_only,
                    tqdm_class=Silent,
                )
            )
        except Exception as error:  # the hub client lets its HTTP library's errors through
            failures.append(str(error).strip().partition("\n")[0])
    raise CheckpointError(
        f"{source} is not a folder, and not a model that the hub or its cache has: {failures[0]}"
    )


class Checkpoint:
    """Reads data only. None of a checkpoint's code is run."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = model_folder(source)
        if not (self.folder / "config.json").is_file():
            raise CheckpointError(f"{source} has no config.json")
        self.config = self._json("config.json")
        self.tokenizer_config = self._json("tokenizer_config.json")
        self.vocabulary = self._vocabulary()

    def chat_template(self) -> str:
        path = self.folder / "chat_template.jinja"
        if path.is_file():
            return path.read_text(encoding="utf-8")
        template = self.tokenizer_config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not isinstance(template, str):
            raise CheckpointError(f"{self.source} has no chat template; it may be a base model")
        return template

    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, which templates use as variables."""
        named = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self.tokenizer_config.items()
            if key.endswith("_token")
        }
        return {key: value for key, value in named.items() if isinstance(value, str)}

    def _json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot read {name} of {self.source}: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{name} of {self.source} is not a JSON object")
        return content

    def _vocabulary(self) -> Vocabulary:
        text_config = self.config.get("text_config") or self.config
        width = text_config.get("vocab_size") or self.config.get("vocab_size")
        stop_ids = self._stop_ids(self._json("generation_config.json"), self.config, text_config)
        paths = [self.folder / name for name in ("tokenizer.json", "tiktoken.model")]
        path = next(filter(Path.is_file, paths), None)
        if path is None:
            raise CheckpointError(f"{self.source} has neither tokenizer.json nor tiktoken.model")
        try:
            if path.suffix == ".json":
                return JsonVocabulary(path, width, stop_ids)
            added = self.tokenizer_config.get("added_tokens_decoder", {})
            return TiktokenVocabulary(path, added, width, stop_ids)
        except Exception as error:  # tokenizers raises plain Exception
            raise CheckpointError(f"Cannot use {path.name} of {self.source}: {error}") from error

    def _stop_ids(self, *configs: dict[str, Any]) -> list[int]:
        for config in configs:
            stop = config.get("eos_token_id")
            if stop is not None and stop != []:
                return stop if isinstance(stop, list) else [stop]
        raise CheckpointError(
            f"{self.source} gives no eos_token_id in generation_config.json or config.json"
        )
