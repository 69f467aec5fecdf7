"""Vocabularies read from a checkpoint's tokenizer files, without running any of its code."""

import base64
import re
import sys
import threading
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import orjson
import tiktoken
from cachetools import LRUCache
from tokenizers import Tokenizer

from guiderail.grammar_cache.token_table import TokenTable
from guiderail.parsers.checkpoint.vocabulary import Vocabulary

SEGMENT_CACHE_BYTES = 128 << 20
_CACHE_ENTRY_OVERHEAD = 400
_SURROGATE = re.compile("[\ud800-\udfff]")

_tokens_left = ContextVar("tokens_left", default=sys.maxsize)


class TooManyTokens(Exception):
    """The texts encoded under a `token_ceiling` have passed it."""


@contextmanager
def token_ceiling(tokens: int) -> Iterator[None]:
    """Makes encoding give up, even in the middle of a text, past this many tokens in all."""
    before = _tokens_left.set(tokens)
    try:
        yield
    finally:
        _tokens_left.reset(before)


def _counted(token_ids: "array[int]") -> "array[int]":
    if (left := _tokens_left.get() - len(token_ids)) < 0:
        raise TooManyTokens
    _tokens_left.set(left)
    return token_ids


class _FileVocabulary(Vocabulary):
    """Remembers each stretch of text, since an agent sends its whole history at every turn."""

    def __init__(
        self,
        tokens: Mapping[int, bytes],
        controls: Mapping[str, int],
        special_ids: frozenset[int],
        width: int | None,
        stop_ids: Sequence[int],
    ) -> None:
        width = width or max(tokens) + 1
        # A token that the logits do not reach can be neither read nor written by the model.
        self.controls = {name: index for name, index in controls.items() if index < width}
        self.special_ids = frozenset(index for index in special_ids if index < width)
        self.table = TokenTable(
            tokens=tuple(tokens.get(index, b"") for index in range(width)),
            control_ids=frozenset(self.controls.values()),
            stop_ids=tuple(stop_ids),
        )
        self._segments: LRUCache[str, tuple[array[int], int]] = LRUCache(
            SEGMENT_CACHE_BYTES, getsizeof=lambda entry: entry[1]
        )
        self._lock = threading.Lock()

    @abstractmethod
    def _pieces(self, text: str) -> Iterator[str]:
        """Each is encoded by itself, so that a ceiling can end a text early."""

    @abstractmethod
    def _encode_piece(self, piece: str) -> list[int]: ...

    def encode_text(self, text: str) -> list[int]:
        self.add_text(token_ids := array("I"), text)
        return token_ids.tolist()

    def add_text(self, token_ids: "array[int]", text: str) -> None:
        token_ids += self.remembered(text, self._encode_counted)

    def remembered(self, text: str, encode: Callable[[str], "array[int]"]) -> "array[int]":
        with self._lock:
            known = self._segments.get(text)
        if known is not None:
            return _counted(known[0])
        token_ids = encode(text)
        size = sys.getsizeof(text) + sys.getsizeof(token_ids) + _CACHE_ENTRY_OVERHEAD
        if size <= self._segments.maxsize:
            with self._lock:
                self._segments[text] = token_ids, size
        return token_ids

    def _encode_counted(self, text: str) -> "array[int]":
        # Requests are mended at the edge, but a program may call this with any string.
        whole, token_ids = text if text.isascii() else _SURROGATE.sub("\ufffd", text), array("I")
        for piece in self._pieces(whole):
            _refuse_early(piece, self._encode_piece)
            token_ids += _counted(array("I", self._encode_piece(piece)))
        return token_ids


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE spells unprintable bytes with the characters from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    unprintable = [byte for byte in range(256) if byte not in printable]
    return dict(enumerate(unprintable, start=0x100))


class JsonVocabulary(_FileVocabulary):
    """A byte-level BPE in `tokenizer.json`."""

    def __init__(self, path: Path, width: int | None, stop_ids: Sequence[int]) -> None:
        spec = orjson.loads(path.read_bytes())
        if spec["model"].get("type", "BPE") != "BPE" or not self._is_byte_level(spec["decoder"]):
            raise ValueError("only byte-level BPE tokenizers are supported")
        added = {token["id"]: token for token in spec["added_tokens"]}
        alphabet = _byte_level_alphabet()
        tokens = {index: token["content"].encode() for index, token in added.items()}
        for spelling, index in spec["model"]["vocab"].items():
            if index not in added:
                tokens[index] = spelling.translate(alphabet).encode("latin-1")
        special_ids = frozenset(index for index, token in added.items() if token["special"])
        controls = {}
        for index, token in added.items():
            # Other added tokens, such as runs of spaces, are ordinary text.
            if token["special"] or re.fullmatch(r"<.+>|\[.+\]", token["content"]):
                controls[token["content"]] = index
                token["special"] = True
        spec["truncation"] = spec["padding"] = None
        self._tokenizer = Tokenizer.from_str(orjson.dumps(spec).decode())
        self._tokenizer.encode_special_tokens = True  # which means: as the text that they spell
        self._words_stay_apart = not re.search(rb"[A-Za-z] ", b"\0".join(tokens.values()))
        super().__init__(tokens, controls, special_ids, width, stop_ids)

    @staticmethod
    def _is_byte_level(decoder: dict[str, Any] | None) -> bool:
        steps = decoder.get("decoders", [decoder]) if decoder else []
        return any(step["type"] == "ByteLevel" for step in steps)

    def _pieces(self, text: str) -> Iterator[str]:
        """`tokenizers` takes about a hundred times a text's size in memory, and slows down with it.

        A cut between words changes no id. One at `_LONGEST_PIECE` may split a token in two.
        """
        start = 0
        while len(text) - start > _PIECE:
            end = start + _LONGEST_PIECE
            if self._words_stay_apart and (gap := _BETWEEN_WORDS.search(text, start + _PIECE, end)):
                end = gap.start()
            yield text[start:end]
            start = end
        if start < len(text):
            yield text[start:]

    def _encode_piece(self, piece: str) -> list[int]:
        # Unlike `encode`, this lets other threads run and works out no offsets.
        (encoding,) = self._tokenizer.encode_batch_fast([piece], add_special_tokens=False)
        token_ids: list[int] = encoding.ids
        return token_ids


_PIECE = 32_000
_LONGEST_PIECE = 2_000_000
_BETWEEN_WORDS = re.compile(r" (?<=[A-Za-z] )(?=[A-Za-z])")
_MOST_TOKENS_A_CUT = 64


def _refuse_early(piece: str, encode: Callable[[str], list[int]]) -> None:
    """A long piece must be encoded whole. One that may pass the ceiling is first tried in parts."""
    left = _tokens_left.get()
    if len(piece) > max(left, 2 * _PIECE):
        for start in range(0, len(piece), _PIECE):
            left -= len(encode(piece[start : start + _PIECE])) - _MOST_TOKENS_A_CUT
            if left < 0:
                raise TooManyTokens


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_KIMI_CONTROLS = 256
_MAX_CHUNK = 400_000
_MAX_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN + 1},}}|(?<!\S)\S{{{_MAX_RUN + 1},}}")


class TiktokenVocabulary(_FileVocabulary):
    """Kimi's `tiktoken.model`, and the control tokens that `tokenizer_config.json` names."""

    def __init__(
        self, path: Path, added: Mapping[str, Any], width: int | None, stop_ids: Sequence[int]
    ) -> None:
        lines = (line.split() for line in path.read_bytes().splitlines() if line)
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str=KIMI_SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={}
        )
        tokens = {rank: token for token, rank in ranks.items()}
        controls, special_ids = {}, set()
        for index in range(len(ranks), len(ranks) + _KIMI_CONTROLS):
            token = added.get(str(index), {"content": f"<|reserved_token_{index}|>"})
            controls[token["content"]] = index
            tokens[index] = token["content"].encode()
            if token.get("special", True):
                special_ids.add(index)
        super().__init__(tokens, controls, frozenset(special_ids), width, stop_ids)

    def _pieces(self, text: str) -> Iterator[str]:
        """Cuts where Kimi's tokenizer does, which keeps tiktoken from overflowing its stack."""
        for offset in range(0, len(text), _MAX_CHUNK):
            chunk, start = text[offset : offset + _MAX_CHUNK], 0
            for run in _LONG_RUN.finditer(chunk) if len(chunk) > _MAX_RUN else ():
                for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                    yield chunk[start:cut]
                    start = cut
            yield chunk[start:]

    def _encode_piece(self, piece: str) -> list[int]:
        return self._encoding.encode_ordinary(piece)
