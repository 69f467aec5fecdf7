"""The parts of a message's content, in the spelling of any dialect.

Reading a part never raises. What cannot be shown becomes a `Note`, and `with_notes_settled`
decides whether the request is refused for it.
"""

import base64
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import msgspec

from guiderail.errors import RequestError
from guiderail.parsers.conversation import Image
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.fields import (
    invalid,
    part_text,
    quoted,
    read,
    required,
    unsupported,
)
from guiderail.parsers.dialects.images import Images
from guiderail.parsers.history import note

_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal", "tool_reference"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("document", "file", "input_file", "container_upload"), "document"),
    **dict.fromkeys(("search_result", "web_search_result", "web_fetch_result"), "result"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video", "input_video_reference"), "video"),
}
_TEXT_FILE = re.compile(r"data:(?:text/|application/json)[^,]*;base64,")


class ImageUrl(msgspec.Struct, omit_defaults=True):
    url: str | None = None


class Part(msgspec.Struct, omit_defaults=True):
    type: str | None = None
    text: str | msgspec.UnsetType | None = msgspec.UNSET
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    file_id: str | None = None
    file: Json | None = None
    file_data: str | None = None
    filename: str | None = None
    source: Any = None
    url: str | None = None
    title: str | None = None
    context: str | None = None
    content: Any = None
    citations: Any = None
    tool_name: str | None = None


class _Source(msgspec.Struct):
    type: str
    data: str | None = None
    url: str | None = None
    content: Any = None


class Note(str):
    """The text that the model is shown in place of something."""

    label: str
    refusal: RequestError | None
    """For a user who has only just attached it."""
    load: Callable[[Images], Image] | None
    """Gives the image that it stands for, if that is readable and within the request's limits."""

    def __new__(
        cls,
        text: str,
        label: str = "",
        refusal: RequestError | None = None,
        load: Callable[[Images], Image] | None = None,
    ) -> Self:
        self = super().__new__(cls, text)
        self.label, self.refusal, self.load = label, refusal, load
        return self


class ToolChange(str):
    """Text that also loads a tool of the request, or withdraws one. No name stands for all."""

    name: str | None
    loads: bool

    def __new__(cls, text: str, name: str | None = None, loads: bool = True) -> Self:
        self = super().__new__(cls, text)
        self.name, self.loads = name, loads
        return self


def withdrawal(name: str | None) -> ToolChange:
    what = f"The tool {name} is" if name else "The tools above are"
    return ToolChange(f"{what} no longer available.\n", name, loads=False)


def label(kind: str, name: object) -> str:
    """Safe in a header."""
    return f"{kind}:{re.sub(r'[^A-Za-z0-9_.-]', '_', str(name)[:64])}"


def summary_text(summary: str) -> str:
    return f"The conversation so far was replaced by this summary of it:\n\n{summary}"


def content_parts(content: str | Iterable[str | Part] | None, param: str) -> tuple[str, ...]:
    if isinstance(content, str):
        return (content,)
    listed = enumerate(content or ())
    return tuple(text for i, part in listed for text in part_texts(part, f"{param}[{i}]"))


def result_parts(content: Any, param: str) -> tuple[str, ...]:
    """A tool may return any JSON, and what is no part is shown as JSON."""
    if content is None or isinstance(content, str):
        return content_parts(content, param)
    if not isinstance(content, list):
        return (json_text(content),)
    parts = list(map(_as_part, content))
    if parts and all(part is None for part in parts):
        return (json_text(content),)
    either = zip(parts, content, strict=True)
    return content_parts([json_text(raw) if part is None else part for part, raw in either], param)


def part_texts(part: str | Part, param: str) -> list[str]:
    if isinstance(part, str):
        return [part]
    kind = _KINDS.get(part.type or ("image" if part.image_url or part.file_id else "text"))
    try:
        return list(_texts(part, kind, param))
    except RequestError as refusal:
        if kind in (None, "text", "result"):
            return [Note(note("content"), label("content", part.type), refusal)]
        name = part.filename or part.title or (part.file or {}).get("filename")
        return [Note(note(f"{kind} {quoted(name)}" if name else kind), kind, refusal)]


def _as_part(raw: Any) -> str | Part | None:
    if not isinstance(raw, dict):
        return raw if isinstance(raw, str) else None
    try:
        part = read(raw, Part)
    except RequestError:
        return None
    if part.type in (None, "text"):
        return None if part.text is msgspec.UNSET and not part.image_url else part
    return part if part.type in _KINDS else None


def _texts(part: Part, kind: str | None, param: str) -> Iterator[str]:
    if part.type == "refusal":
        yield part.refusal or ""
    elif part.type == "tool_reference":
        yield ToolChange(required(part.tool_name, f"{param}.tool_name"), part.tool_name)
    elif kind == "text":
        yield part_text(part.text, param)
    elif kind == "image":
        yield Note(note(kind), kind, load=_image(part, param))
    elif kind == "document":
        yield from _document(part, param)
    elif kind == "result":
        heading = " ".join(str(word) for word in (part.title, part.source or part.url) if word)
        body = [part.content] if isinstance(part.content, dict) else part.content
        yield from (heading + "\n", *result_parts(body, f"{param}.content"))
    else:
        raise unsupported(f"{param}.type", f"content of type {quoted(part.type)} in this place")
    if isinstance(part.citations, dict) and part.citations.get("enabled"):
        yield Note("", "citations")


def _image(part: Part, param: str) -> Callable[[Images], Image]:
    if part.file_id:
        raise unsupported(f"{param}.file_id", "an uploaded file")
    if part.type != "image":
        param = f"{param}.image_url"
        url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
        return partial(Images.from_url, url=required(url, param), param=param)
    param = f"{param}.source"
    source = read(part.source, _Source, param)
    if source.type == "url":
        return partial(Images.from_url, url=required(source.url, f"{param}.url"), param=param)
    if source.type != "base64":
        raise unsupported(param, f"image data of type {quoted(source.type)}")
    return partial(Images.from_base64, text=required(source.data, f"{param}.data"), param=param)


def _document(part: Part, param: str) -> Iterator[str]:
    if part.type != "document":
        file = read(part.file, Part, f"{param}.file") if part.file else part
        header = _TEXT_FILE.match(file.file_data or "")
        if header is None:
            raise unsupported(f"{param}.type", f"a {quoted(part.type)} that is not plain text")
        try:
            text = base64.b64decode(header.string[header.end() :]).decode("utf-8-sig")
        except ValueError:
            raise invalid(param, "is not UTF-8 text in base64") from None
        yield "\n".join(filter(None, (file.filename, text)))
        return
    param = f"{param}.source"
    source = read(part.source, _Source, param)
    heading = "".join(f"{line}\n" for line in (part.title, part.context) if line)
    if source.type == "text":
        yield heading + required(source.data, f"{param}.data")
    elif source.type == "content":
        yield from (heading, *result_parts(source.content, f"{param}.content"))
    else:
        raise unsupported(param, f"document data of type {quoted(source.type)}")
