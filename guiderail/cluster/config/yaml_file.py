"""Reads a YAML or JSON file, as people save it, into plain values that remember their lines."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import regex
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from guiderail.cluster.errors import ConfigError, Key

_MERGE_TAG = "tag:yaml.org,2002:merge"
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}
_TEXT_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "timestamp")}
_MAX_DEPTH = 32
_MAX_VALUES = 100_000

_VARIABLE = regex.compile(r"(\$?)\$(\{([A-Za-z_]\w*)(?:(:?)([-?+])((?:[^{}\n]|\{(?6)\})*))?\})")
_LIKE_A_VARIABLE = re.compile(r"(?<!\$)\$\{|^\$[A-Z_]")
# Inside a variable these would be YAML's syntax, so the parser sees stand-ins.
_SYNTAX, _STAND_INS = "{}[]:#,", "".join(map(chr, range(0xFDD0, 0xFDD7)))
_HIDE, _SHOW = str.maketrans(_SYNTAX, _STAND_INS), str.maketrans(_STAND_INS, _SYNTAX)

_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*)", re.ASCII)
_DECIMAL = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)", re.ASCII)
_TRUTH = {"true": True, "false": False}
_UNQUOTED_TRUTH = _TRUTH | {"yes": True, "on": True, "no": False, "off": False}
_TEXT_SECTIONS = ("node_labels", "aliases", "env")
_UNTYPED_SECTIONS = ("engine", "speculative", "chat_template_kwargs")
_TEXT_KEY_ENDINGS = ("source", "revision", "name", "model", "tokenizer", "_dir", "_path", "_file")


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.unexpanded: list[Key] = []
        """The keys whose text looks as if it was meant to hold a variable."""
        self._lines: dict[Key, int] = {}
        self._yaml = YAML(typ="safe", pure=True)
        self._values_read = 0
        root = self._parse(self._read())
        if not isinstance(root, MappingNode):
            raise ConfigError(f"{path}: expected settings, such as `models:`")
        self.values: dict[str, Any] = self._value(root, ())

    def describe(self, key: Key, message: str) -> str:
        """For a key that the file lacks, the line is that of its nearest parent."""
        parents = (key[:length] for length in range(len(key), 0, -1))
        line = next((self._lines[parent] for parent in parents if parent in self._lines), 1)
        return f"{self.path}:{line}: {'.'.join(key) or 'top level'}: {message}"

    def refuse(self, faults: Iterable[tuple[Key, str]]) -> None:
        if lines := [self.describe(*fault) for fault in faults]:
            raise ConfigError("\n".join(lines)) from None

    def _error(self, key: Key, message: str) -> ConfigError:
        return ConfigError(self.describe(key, message))

    def _read(self) -> str:
        try:
            data = self.path.read_bytes()
            return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
        except OSError as error:
            raise ConfigError(f"{self.path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{self.path}:{line}: save the file as UTF-8") from None

    def _parse(self, text: str) -> Any:
        text = _VARIABLE.sub(lambda match: match[0].translate(_HIDE), text)
        text = re.sub(r"\r\n?", "\n", text)
        # Text copied from a web page has no-break spaces where YAML needs plain ones.
        text = re.sub(r"(?m)(^|:)[ \xa0]+", lambda match: match[0].replace("\xa0", " "), text)
        # YAML refuses tabs where editors leave them: at the end of a line, and throughout JSON.
        text = re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE)
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")
        try:
            return self._yaml.compose(text)
        except MarkedYAMLError as error:
            # The error's own text quotes the line, which may hold a password.
            line = error.problem_mark.line + 1
            problem = ", ".join(filter(None, (error.context, error.problem)))
            if "'\\t'" in problem:
                problem = "indent with spaces, not tabs"
            raise ConfigError(f"{self.path}:{line}: {problem}") from None
        except (YAMLError, RecursionError) as error:
            raise ConfigError(f"{self.path}: not YAML: {str(error).splitlines()[0]}") from None

    def _value(self, node: Node, key: Key) -> Any:
        self._values_read += 1
        if len(key) > _MAX_DEPTH or self._values_read > _MAX_VALUES:
            raise self._error(key[:4], "too deep or too large; does an anchor contain itself?")
        if isinstance(node, ScalarNode):
            return self._scalar(node, key)
        if isinstance(node, SequenceNode):
            return [self._value(item, (*key, str(at))) for at, item in enumerate(node.value)]
        values = {}
        for name, (name_node, value_node) in self._entries(node, key).items():
            self._lines[(*key, name)] = name_node.start_mark.line + 1
            if key or not name.startswith("x-"):  # Top-level x- keys only hold anchors.
                values[name] = self._value(value_node, (*key, name))
        return values

    def _entries(self, node: Node, key: Key, depth: int = 0) -> dict[str, tuple[Node, Node]]:
        if not isinstance(node, MappingNode) or depth > _MAX_DEPTH:
            raise self._error(key, "`<<` takes other mappings")
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for name_node, value_node in node.value:
            if name_node.tag == _MERGE_TAG:
                sources = value_node.value if isinstance(value_node, SequenceNode) else [value_node]
                for source in sources:
                    merged = self._entries(source, key, depth + 1) | merged
                continue
            if not isinstance(name_node, ScalarNode):
                raise self._error(key, "a key must be a name")
            name = self._expand(name_node.value, key)
            if name in own:
                self._lines[(*key, name)] = name_node.start_mark.line + 1
                first = own[name][0].start_mark.line + 1
                raise self._error((*key, name), f"repeats the key on line {first}")
            own[name] = (name_node, value_node)
        return merged | own

    def _scalar(self, node: ScalarNode, key: Key) -> Any:
        if node.tag not in _TYPED_TAGS | _TEXT_TAGS:
            raise self._error(key, f"the tag {node.tag} is not supported")
        text = self._expand(node.value, key)
        section = _model_section(key)
        if section == "env" and not node.style and text.lower() in _TRUTH:
            return str(int(_TRUTH[text.lower()]))  # vLLM and NCCL read their flags as numbers.
        is_text = section in _TEXT_SECTIONS or (
            key[0] != "routes" and key[-1].endswith(_TEXT_KEY_ENDINGS)
        )
        if is_text and not node.tag.endswith(("null", "bool")):
            return text
        if node.tag in _TYPED_TAGS and section not in _TEXT_SECTIONS:
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, KeyError):
                raise self._error(key, f"not a valid {node.tag.rpartition(':')[2]}") from None
        if section in _UNTYPED_SECTIONS:
            return _guess_type(text, quoted=bool(node.style))
        return text

    def _expand(self, text: str, key: Key) -> str:
        def value_of(match: regex.Match[str]) -> str:
            escaped, written, name, colon, operator, word = match.groups()
            is_set = bool(os.environ.get(name)) if colon else name in os.environ
            if escaped:
                return f"${written}"
            if operator == "+":
                return self._expand(word, key) if is_set else ""
            if is_set:
                return os.environ[name]
            if operator == "-":
                return self._expand(word, key)
            cause = f"the environment variable {name} is not set"
            raise self._error(key, f"{cause}: {word}" if word else cause)

        text = text.translate(_SHOW)
        if _LIKE_A_VARIABLE.search(_VARIABLE.sub("_", text)):
            self.unexpanded.append(key)
        return _VARIABLE.sub(value_of, text)


def _model_section(key: Key) -> str | None:
    """Such as `env`, for a value inside that of a model or of its prefillers."""
    in_pool = key[3:] if key[2:3] == ("prefill",) else key[2:]
    return in_pool[0] if key[0] == "models" and len(in_pool) > 1 else None


def _guess_type(text: str, *, quoted: bool) -> Any:
    """For vLLM's settings, which no schema of ours converts."""
    word = text.strip().lower()
    if _INTEGER.fullmatch(word):
        return int(word)
    if _DECIMAL.fullmatch(word):
        return float(word)
    return (_TRUTH if quoted else _UNQUOTED_TRUTH).get(word, text)
