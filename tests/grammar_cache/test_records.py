import dataclasses
import random

import msgspec
import zstandard

from guiderail.grammar_cache import records, token_table
from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from guiderail.grammar_cache.records import CompiledForm, Entry, Limits, pack, unpack
from tests.support.cache_cases import LIMITS, made_up_table, regex, schema

ENTRY = Entry("key", regex("a+"), LIMITS, compile_s=1.5, has_compiled_form=True)


def stored(fields):
    return b"GRG1" + zstandard.ZstdCompressor(write_checksum=True).compress(
        msgspec.msgpack.encode(fields)
    )


def as_a_released_reader_sees(written, released):
    """Each record, a nested one too, is read up to the fields that the reader knows."""
    if not isinstance(released, list):
        return written
    return list(map(as_a_released_reader_sees, written, released))


def test_the_released_formats_are_written_and_read_with_or_without_later_fields():
    for record, fields in [
        (ENTRY, ["key", ["regex", "regex", "a+"], [30, 4096], 1.5, None, True]),
        (CompiledForm("key", "{}"), ["key", "{}"]),
    ]:
        written = msgspec.msgpack.decode(zstandard.decompress(pack(record).removeprefix(b"GRG1")))
        assert as_a_released_reader_sees(written, fields) == fields
        assert unpack(type(record), "key", stored(fields)) == record
        assert unpack(type(record), "key", stored([*written, "a later field"])) == record


def test_no_flipped_bit_or_cut_gives_another_record():
    packed = pack(ENTRY)
    for position in range(len(packed)):
        assert unpack(Entry, "key", packed[:position]) is None
        for bit in range(8):
            damaged = bytearray(packed)
            damaged[position] ^= 1 << bit
            assert unpack(Entry, "key", bytes(damaged)) in (None, ENTRY)


def test_a_value_of_another_key_kind_or_format_is_a_miss():
    assert unpack(Entry, "other", pack(ENTRY)) is None
    assert unpack(Entry, "key", pack(CompiledForm("key", "{}"))) is None
    assert unpack(Entry, "key", b"GRG2" + pack(ENTRY)[4:]) is None


def test_size_is_bounded_packed_and_unpacked(monkeypatch):
    repetitive = CompiledForm("key", "0" * 20_000)
    packed = pack(repetitive)
    monkeypatch.setattr(records, "MAX_PACKED_BYTES", 1000)
    monkeypatch.setattr(records, "MAX_UNPACKED_BYTES", 10_000)
    assert pack(repetitive) is None
    assert unpack(CompiledForm, "key", packed) is None
    assert pack(Entry("key", regex(random.Random(0).randbytes(2000).hex()), Limits(1, 1))) is None


def test_whatever_changes_a_compiled_grammar_changes_its_key(monkeypatch):
    table = made_up_table(words=10)
    digests = [
        table.digest,
        made_up_table(1, words=10).digest,
        dataclasses.replace(table, stop_ids=(0,)).digest,
        dataclasses.replace(table, control_ids=frozenset()).digest,
    ]
    monkeypatch.setattr(token_table, "version", lambda _: "another release")
    digests.append(dataclasses.replace(table).digest)
    constraints = [Constraint(kind, syntax, "a") for kind in ConstraintType for syntax in Syntax]
    constraints += [schema({"a": 1, "b": 2}), schema({"b": 2, "a": 1})]
    keys = [constraint.key(digest) for constraint in constraints for digest in digests]
    assert len(set(keys)) == len(keys)
