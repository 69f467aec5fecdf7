"""The one constraint that a client may put on the answer, from all of its spellings."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from guiderail.errors import RequestError
from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import AnswerFormat
from guiderail.parsers.dialects.client_json import Json, json_text, parse_json
from guiderail.parsers.dialects.fields import (
    Neutral,
    first_set,
    invalid,
    quoted,
    read,
    required,
    unsupported,
)
from guiderail.parsers.dialects.sampling_fields import UNSUPPORTED as UNSUPPORTED_SAMPLING
from guiderail.parsers.dialects.sampling_fields import SamplingOptions

ONLY_ONE = "Only one of json_schema, regex, ebnf, or structural_tag can be set"
UNSUPPORTED: Neutral = {**UNSUPPORTED_SAMPLING, "guided_whitespace_pattern": ("",)}

_ANY_OBJECT = '{"type": "object"}'


class StructuredOutputs(msgspec.Struct):
    """vLLM's spelling of the constraint fields."""

    json: str | Json | None = None
    regex: str | None = None
    grammar: str | None = None
    structural_tag: str | Json | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None


class GenerationOptions(SamplingOptions, kw_only=True):
    """What a request may hold in every dialect."""

    json_schema: str | Json | bool | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None
    structural_tag: str | Json | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: list[str] | None = None
    response_format: Json | None = None
    model: str
    stream: bool | None = None
    user: str | None = None


class _NamedSchema(msgspec.Struct):
    schema: Json | bool | None = None


class _Format(msgspec.Struct):
    type: str | None = None
    json_schema: _NamedSchema | None = None
    schema: Json | bool | None = None


def answer_format(
    options: GenerationOptions, own_formats: Mapping[str, Json | None]
) -> AnswerFormat | None:
    """`own_formats` has a dialect's own spellings of `response_format`, by their paths."""
    answers = list(_from_fields(options))
    for param, sent in {"response_format": options.response_format, **own_formats}.items():
        if sent and (answer := _from_response_format(sent, param)):
            answers.append(answer)
    if len(answers) > 1:
        given = " and ".join(answer.param for answer in answers)
        raise RequestError(
            f"{ONLY_ONE}, a response format included. This request sets {given}.",
            param=answers[1].param,
            code="invalid_value",
        )
    return answers[0] if answers else None


def format_type(sent: Json) -> Any:
    """A response format without a type is what its other fields make it."""
    has_schema = first_set(sent.get("json_schema"), sent.get("schema")) is not None
    return sent.get("type") or ("json_schema" if has_schema else "text")


def _from_fields(options: GenerationOptions) -> Iterator[AnswerFormat]:
    outputs = options.structured_outputs or StructuredOutputs()
    for name in ("whitespace_pattern", "disable_additional_properties"):
        if getattr(outputs, name):
            raise unsupported(f"structured_outputs.{name}")
    any_object = _ANY_OBJECT if outputs.json_object else None
    spellings: list[tuple[ConstraintType, str, Any]] = [
        (ConstraintType.JSON_SCHEMA, "json_schema", options.json_schema),
        (ConstraintType.REGEX, "regex", options.regex),
        (ConstraintType.EBNF, "ebnf", options.ebnf),
        (ConstraintType.EBNF, "grammar", options.grammar),
        (ConstraintType.STRUCTURAL_TAG, "structural_tag", options.structural_tag),
        (ConstraintType.JSON_SCHEMA, "structured_outputs.json", outputs.json),
        (ConstraintType.JSON_SCHEMA, "structured_outputs.json_object", any_object),
        (ConstraintType.REGEX, "structured_outputs.regex", outputs.regex),
        (ConstraintType.EBNF, "structured_outputs.grammar", outputs.grammar),
        (ConstraintType.EBNF, "structured_outputs.choice", _one_of(outputs.choice)),
        (
            ConstraintType.STRUCTURAL_TAG,
            "structured_outputs.structural_tag",
            outputs.structural_tag,
        ),
        (ConstraintType.JSON_SCHEMA, "guided_json", options.guided_json),
        (ConstraintType.REGEX, "guided_regex", options.guided_regex),
        (ConstraintType.EBNF, "guided_grammar", options.guided_grammar),
        (ConstraintType.EBNF, "guided_choice", _one_of(options.guided_choice)),
    ]
    for kind, param, value in spellings:
        if value is None or value == "":
            continue
        is_json = kind in (ConstraintType.JSON_SCHEMA, ConstraintType.STRUCTURAL_TAG)
        yield AnswerFormat(kind, _json_spec(value, param) if is_json else value, param)


def _from_response_format(sent: Json, param: str) -> AnswerFormat | None:
    """Chat wraps the schema in an object with its name; Responses and Messages do not."""
    form = read(sent, _Format, param)
    schema = first_set(form.json_schema.schema if form.json_schema else None, form.schema)
    match format_type(sent):
        case "text":
            return None
        case "json_object" if schema is None:
            return AnswerFormat(ConstraintType.JSON_SCHEMA, _ANY_OBJECT, param, "json_object")
        case "json_schema" | "json_object":
            inner = ".json_schema" if param == "response_format" else ""
            spec = json_text(required(schema, f"{param}{inner}.schema"))
            return AnswerFormat(ConstraintType.JSON_SCHEMA, spec, param, "json_schema")
        case "structural_tag":
            return AnswerFormat(ConstraintType.STRUCTURAL_TAG, json_text(sent), param)
    raise invalid(
        f"{param}.type", f"must be text, json_object or json_schema, not {quoted(form.type)}"
    )


def _json_spec(value: Any, param: str) -> str:
    """An object and its text give the same spec, so they share a cached grammar."""
    if isinstance(value, str):
        value = parse_json(value.encode(), param)
    if not isinstance(value, dict | bool):
        raise invalid(param, "must be a JSON object")
    return json_text(value)


def _one_of(choices: list[str] | None) -> str | None:
    return "root ::= " + " | ".join(map(json_text, choices)) if choices else None
