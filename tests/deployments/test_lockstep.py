"""Old and new replicas talk during an upgrade, so a message only grows at its end."""

import json
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from guiderail.deployments import messages
from guiderail.grammar_cache import constraint
from guiderail.parsers import conversation

RECORD = json.loads(Path(__file__).with_name("recorded_messages.json").read_text())
STRUCTS = {
    name: value
    for module in (messages, conversation, constraint)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, msgspec.Struct) and name[0] != "_"
}
# What the one field that is decoded late holds.
PACKED_PROMPT = inspect.type_info(conversation.Conversation | conversation.PlainPrompt)


def describe(kind):
    """A type as the wire sees it. An enum lists its values, as an old reader refuses a new one."""
    match kind:
        case inspect.StructType():
            return kind.cls.__name__
        case inspect.RawType():
            return describe(PACKED_PROMPT)
        case inspect.UnionType():
            return " | ".join(sorted(map(describe, kind.types)))
        case inspect.ListType() | inspect.VarTupleType():
            return f"[{describe(kind.item_type)}, ...]"
        case inspect.TupleType():
            return f"[{', '.join(map(describe, kind.item_types))}]"
        case inspect.DictType():
            return f"{{{describe(kind.key_type)}: {describe(kind.value_type)}}}"
        case inspect.LiteralType():
            return "/".join(sorted(kind.values))
        case inspect.EnumType():
            return "/".join(sorted(kind.cls))
    return type(kind).__name__.removesuffix("Type").lower()


def layout(struct):
    info = inspect.type_info(struct)
    assert info.array_like
    fields = [
        f"{field.name}: {describe(field.type)}"
        + ("" if field.required else f" = {field.default!r}")
        for field in info.fields
    ]
    return {"tag": info.tag, "fields": fields}


def example(kind):
    match kind:
        case inspect.StructType():
            return kind.cls(*(example(field.type) for field in kind.fields))
        case inspect.UnionType():
            return example(kind.types[0])
        case inspect.RawType():
            return msgspec.Raw(messages.encode(example(PACKED_PROMPT)))
        case inspect.ListType():
            return [example(kind.item_type)]
        case inspect.VarTupleType():
            return (example(kind.item_type),)
        case inspect.TupleType():
            return tuple(map(example, kind.item_types))
        case inspect.DictType():
            return {example(kind.key_type): example(kind.value_type)}
        case inspect.LiteralType():
            return kind.values[0]
        case inspect.EnumType():
            return next(iter(kind.cls))
    return {"int": 7, "float": 0.5, "bool": True, "bytes": b"\x01"}.get(describe(kind), "text")


@pytest.mark.parametrize("name", sorted(RECORD.keys() | STRUCTS.keys()))
def test_a_message_only_grows_at_the_end_by_fields_with_defaults(name):
    assert name in STRUCTS, "an old replica may still send this message"
    now = layout(STRUCTS[name])
    assert name in RECORD, f"add it to recorded_messages.json: {json.dumps(now)}"
    recorded = RECORD[name]
    known, added = (
        now["fields"][: len(recorded["fields"])],
        now["fields"][len(recorded["fields"]) :],
    )
    assert (now["tag"], known) == (recorded["tag"], recorded["fields"])
    assert all(" = " in field for field in added), "an old replica does not send a new field"
    assert not added, "append the new fields to recorded_messages.json"


@pytest.mark.parametrize("name", sorted(STRUCTS))
def test_a_message_decodes_from_a_newer_and_from_an_older_replica(name):
    struct = STRUCTS[name]
    info = inspect.type_info(struct)
    message = example(info)
    wire = msgspec.msgpack.decode(messages.encode(message), strict=False)

    newer = messages.encode([*wire, {"a field": ["from the future"]}])
    assert msgspec.msgpack.decode(newer, type=struct) == message

    required = sum(field.required for field in info.fields)
    older = messages.encode(wire[: required + (info.tag is not None)])
    with_defaults = struct(*msgspec.structs.astuple(message)[:required])
    assert msgspec.msgpack.decode(older, type=struct) == with_defaults


def test_the_message_sent_for_each_token_stays_small():
    assert len(messages.encode(messages.Delta([163_839]))) <= 16


def test_token_ids_survive_packing():
    packed = messages.pack_ids([0, 70_000, 163_839])
    assert packed == bytes.fromhex("00000000 70110100 ff7f0200")
    assert (messages.unpack_ids(packed), messages.count_ids(packed)) == ([0, 70_000, 163_839], 3)
