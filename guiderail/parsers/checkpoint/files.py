"""A model's small files: its configuration, tokenizer and chat template."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from guiderail.parsers.checkpoint.tokenizer_files import JsonVocabulary, TiktokenVocabulary
from guiderail.parsers.checkpoint.vocabulary import Vocabulary

HUB_TIMEOUT_S = 15
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "chat_template.jinja",
]


class CheckpointError(Exception):
    """Why a model's files cannot be served, in words for whoever wrote the config."""


def model_folder(source: str, revision: str | None = None) -> Path:
    """The folder that `source` is, or a hub model's small files in the hub's cache."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise CheckpointError(f"There is no model folder at {source}")

    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars():
        with suppress(CheckpointError):
            return from_hub(source, revision, SMALL_FILES, local_files_only=True)
        return from_hub(source, revision, SMALL_FILES)


def from_hub(source: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    """Given a commit whose files are in the cache, this does not ask the hub."""
    from huggingface_hub import errors, get_session, snapshot_download

    if _limit_waits not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_limit_waits)
    options |= {"revision": revision, "allow_patterns": patterns, "ignore_patterns": ["*/*"]}
    try:
        return Path(snapshot_download(source, **options))
    except errors.GatedRepoError:
        why = "is gated: accept its terms on the hub, and set HF_TOKEN to that account's token"
    except errors.RepositoryNotFoundError:
        why = "is not a folder, and not on the hub. For a private model, set HF_TOKEN"
    except errors.RevisionNotFoundError:
        why = f"has no revision {revision}"
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0]
        why = f"is not a folder, nor whole in the hub's cache, and cannot be fetched: {cause}"
    raise CheckpointError(f"{source} {why}")


def _limit_waits(request: Any) -> None:
    """The hub's client looks a repository up with no timeout, and has no setting for one."""
    waits = request.extensions["timeout"]
    request.extensions["timeout"] = {step: waits[step] or HUB_TIMEOUT_S for step in waits}


class Checkpoint:
    """Reads data only. None of a checkpoint's code is run."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.source = source
        self.folder = model_folder(source, revision)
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
