"""XTML, in which `<|open|>x a="v"<|sep|>` starts an element and `<|close|>x<|sep|>` ends it."""

from array import array

from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.family import Prompt

OPEN, CLOSE, SEP = "<|open|>", "<|close|>", "<|sep|>"
END_OF_MESSAGE = "<|end_of_msg|>"
IMAGE_PLACEHOLDER = "<|kimi_image_placeholder|>"


def escape_attribute(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape_attribute(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")


class XtmlWriter:
    """Tokenizes each segment alone, as the model was trained. No text becomes a control token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ids = array("I")
        self._tags: dict[tuple[object, ...], array[int]] = {}
        self._images: list[bytes] = []
        self._slot: list[int] = []
        self._slot_positions: set[int] = set()

    def text(self, text: str) -> None:
        if text:
            self._vocabulary.add_text(self._ids, text)

    def open(self, tag: str, **attributes: str) -> None:
        self._tag(OPEN, tag, attributes)

    def close(self, tag: str) -> None:
        self._tag(CLOSE, tag, {})

    def element(self, tag: str, text: str, **attributes: str) -> None:
        self.open(tag, **attributes)
        self.text(text)
        self.close(tag)

    def end_message(self) -> None:
        self.close("message")
        self._ids.append(self._vocabulary.controls[END_OF_MESSAGE])

    def image(self, data: bytes, placeholder: str) -> None:
        """The placeholder is ordinary tokens, a run that the engine finds and expands."""
        self._slot = self._vocabulary.encode_text(placeholder)
        self._slot_positions.add(len(self._ids))
        self._ids.extend(self._slot)
        self._images.append(data)

    def prompt(self, left_out: tuple[str, ...] = ()) -> Prompt:
        token_ids = self._without_false_slots() if self._images else self._ids
        return Prompt(token_ids, tuple(self._images), left_out)

    def _tag(self, marker: str, tag: str, attributes: dict[str, str]) -> None:
        key = (marker, tag, *attributes.items())
        ids = self._tags.get(key)
        if ids is None:
            controls, encode = self._vocabulary.controls, self._vocabulary.encode_text
            ids = self._tags[key] = array("I", [controls[marker], *encode(tag)])
            for name, value in attributes.items():
                for segment in (f" {name}", '="', escape_attribute(value), '"'):
                    ids.extend(encode(segment))
            ids.append(controls[SEP])
        self._ids += ids

    def _without_false_slots(self) -> list[int]:
        """Text that happens to give a placeholder's ids is spelled out one character at a time."""
        ids, slot, vocabulary = self._ids.tolist(), self._slot, self._vocabulary
        spelled = [
            token_id
            for character in vocabulary.decode(slot)
            for token_id in vocabulary.encode_text(character)
        ]
        result: list[int] = []
        copied = 0
        for position, token_id in enumerate(ids):
            if (
                token_id == slot[0]
                and ids[position : position + len(slot)] == slot
                and position not in self._slot_positions
            ):
                result += ids[copied:position] + spelled
                copied = position + len(slot)
        return result + ids[copied:]
