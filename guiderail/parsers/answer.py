"""A client's own constraint, checked and made ready to stand inside a turn's grammar."""

import json
import re
from collections.abc import Sequence
from typing import Any

from guiderail.errors import RequestError
from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from guiderail.parsers.conversation import AnswerFormat
from guiderail.parsers.ebnf import Rules, writable
from guiderail.parsers.schema.answer_rules import WHITESPACE, answer_grammar, answer_rules
from guiderail.parsers.schema.references import References
from guiderail.parsers.schema.validity import load_schema, schema_fault

Format = dict[str, Any]
"""A node of an xgrammar structural tag."""

_MAX_WHITESPACE = 64
_MAX_NESTING = 32
# On one thread, with 160,000 tokens.
_SECONDS_A_CHARACTER = 10e-6
_SECONDS_A_WALK = 0.04
_SHARED_FROM_S = 0.25
# A compiled form repeats the grammar for each rule. Past this, it is too slow to write.
_STORED_CHARACTERS_A_SECOND = 3e6

_TOKEN_FORMATS = ("token", "exclude_token", "any_tokens", "token_triggered_tags", "token_dispatch")
_NAMES_TOKENS = "it may match text, but not tokens"
_NO_MAX_CHARS = "max_chars is not supported, as it makes every step slow"

# The names in an EBNF, and its strings, character classes and comments, which hold none.
_EBNF_PIECE = re.compile(
    r'"(?:\\.|[^"\\\r\n])*+"?|\[(?:\\.|[^\]\\\r\n])*+\]?|#[^\r\n]*|(?P<name>[A-Za-z_.-][\w.-]*+)'
    r"(?P<attributes>\[[ \t]*+(?:max_|capture|stop_capture|lazy|temperature))?",
    re.ASCII,
)
_TOKEN_MACROS = ("Token", "ExcludeToken", "TokenTagDispatch")


def plain_constraint(answer: AnswerFormat) -> Constraint:
    """The constraint by itself, for an output that is all answer."""
    if answer.type is ConstraintType.JSON_SCHEMA:
        rules = Rules()
        return own_constraint(answer.type, rules, schema_rules(rules, answer))
    node = answer_format(answer)
    if answer.type in (ConstraintType.REGEX, ConstraintType.EBNF):
        return Constraint(answer.type, Syntax(answer.type), answer.spec)
    return tag_constraint(answer, node)


def own_constraint(kind: ConstraintType, rules: Rules, root: str) -> Constraint:
    """A grammar that is all our own, so that its cost is known."""
    spec = rules.render(root)
    estimated_s = len(spec) * _SECONDS_A_CHARACTER + rules.walks * _SECONDS_A_WALK
    is_storable = spec.count("\n") * len(spec) < _STORED_CHARACTERS_A_SECOND * estimated_s
    # Without an estimate it waits for the grammar service, which compiles it once for all engines.
    is_shared = kind is ConstraintType.JSON_SCHEMA and estimated_s > _SHARED_FROM_S and is_storable
    return Constraint(kind, Syntax.EBNF, spec, None if is_shared else estimated_s)


def schema_rules(rules: Rules, answer: AnswerFormat) -> str:
    """An expression for an answer under a JSON schema."""
    try:
        return answer_rules(rules, _valid_schema(_parsed(answer.spec)), WHITESPACE)
    except ValueError as error:
        raise _refusal(answer, str(error)) from None


def tag_constraint(answer: AnswerFormat, node: Format) -> Constraint:
    tag = {"type": "structural_tag", "format": node}
    try:
        spec = json.dumps(tag, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, RecursionError):
        raise _refusal(answer, "a number in it is too large, or it is nested too deeply") from None
    if not writable(spec):
        raise _refusal(answer, "it holds half a surrogate pair")
    return Constraint(answer.type, Syntax.STRUCTURAL_TAG, spec)


def answer_format(answer: AnswerFormat, markers: Sequence[str] = ()) -> Format:
    """Free text in a structural tag matches any token, so it is made to exclude `markers`."""
    try:
        match answer.type:
            case ConstraintType.JSON_SCHEMA:
                node = {"type": "json_schema", "json_schema": _parsed(answer.spec)}
            case ConstraintType.REGEX:
                node = {"type": "regex", "pattern": answer.spec}
            case ConstraintType.EBNF:
                node = {"type": "grammar", "grammar": answer.spec}
            case ConstraintType.STRUCTURAL_TAG:
                node = _tag_format(_parsed(answer.spec))
            case _:
                raise ValueError("only the server builds constraints of this type")
        _prepare(node, markers, 0)
    except ValueError as error:
        raise _refusal(answer, str(error)) from None
    return node


def _refusal(answer: AnswerFormat, reason: str) -> RequestError:
    reason = reason.encode(errors="replace").decode()
    return RequestError(f"{answer.param} cannot be enforced: {reason}", param=answer.param)


def _parsed(text: str) -> Any:
    try:
        return load_schema(text)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None


def _field(node: Any, name: str, kind: Any) -> Any:
    if not isinstance(node, dict) or not isinstance(node.get(name), kind):
        raise ValueError(f"a `{name}` is missing or has the wrong type")
    return node[name]


def _tag_format(tag: Any) -> Any:
    if not isinstance(tag, dict) or "structures" not in tag:
        return _field(tag, "format", dict)
    tags = []
    for structure in _field(tag, "structures", list):
        schema = _field(structure, "schema", dict | bool | str)
        schema = _parsed(schema) if isinstance(schema, str) else schema
        begin, end = _field(structure, "begin", str), _field(structure, "end", str)
        content = {"type": "json_schema", "json_schema": schema}
        tags.append({"type": "tag", "begin": begin, "content": content, "end": end})
    return {"type": "triggered_tags", "triggers": _field(tag, "triggers", list), "tags": tags}


def _prepare(node: Any, markers: Sequence[str], depth: int) -> None:
    """Checks a format and all within it, and bounds them in place."""
    if depth > _MAX_NESTING:
        raise ValueError(f"its formats are nested more than {_MAX_NESTING} deep")
    if isinstance(node, dict) and "begin" in node:
        node.setdefault("type", "tag")  # xgrammar would guess any other missing type.
    kind = _field(node, "type", str)
    inner: list[Any] = []
    match kind:
        case "const_string":
            pass
        case "json_schema" | "qwen_xml_parameter":
            _prepare_schema(node)
        case "regex":
            _check_text(_field(node, "pattern", str))
        case "grammar":
            _check_ebnf(_field(node, "grammar", str))
        case "any_text":
            if node.get("max_chars") is not None:
                raise ValueError(_NO_MAX_CHARS)
            _exclude(node, markers, [])
        case "sequence" | "or":
            inner = _field(node, "elements", list)
        case "optional" | "plus" | "star" | "repeat":
            inner = [_field(node, "content", dict)]
        case "tag":
            if isinstance(node.get("begin"), dict) or isinstance(node.get("end"), dict):
                raise ValueError(_NAMES_TOKENS)
            inner = [_field(node, "content", dict)]
        case "tags_with_separator":
            inner = _field(node, "tags", list)
        case "triggered_tags":
            inner = _field(node, "tags", list)
            _exclude(node, markers, _field(node, "triggers", list))
        case "dispatch":
            pairs = _field(node, "rules", list)
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                raise ValueError("each rule of a dispatch is a trigger and a format")
            inner = [content for _, content in pairs]
            _exclude(node, markers, [trigger for trigger, _ in pairs])
        case _:
            unknown = f"{kind[:40]!r} is no type of format"
            raise ValueError(_NAMES_TOKENS if kind in _TOKEN_FORMATS else unknown)
    for content in inner:
        _prepare(content, markers, depth + 1)


def _exclude(node: Format, markers: Sequence[str], triggers: list[Any]) -> None:
    """A marker that the client's own triggers spell is the client's to constrain."""
    if not all(isinstance(trigger, str) for trigger in triggers):
        raise ValueError(_NAMES_TOKENS)
    foreign = [m for m in markers if not any(m in t or m.startswith(t) for t in triggers)]
    if foreign:
        node["excludes"] = (_field(node, "excludes", list) if "excludes" in node else []) + foreign


def _valid_schema(schema: Any) -> Any:
    if fault := schema_fault(schema):
        raise ValueError(f"it is no valid schema: {fault}")
    return schema


def _prepare_schema(node: Format) -> None:
    schema = _valid_schema(_field(node, "json_schema", dict | bool))
    asked = node.get("max_whitespace_cnt")
    whitespace = min(asked, _MAX_WHITESPACE) if type(asked) is int else WHITESPACE
    if node["type"] == "json_schema" and node.get("style", "json") == "json":
        grammar = answer_grammar(schema, whitespace, ordered=not node.get("any_order"))
        node.clear()
        node.update(type="grammar", grammar=grammar)
        return
    # Only xgrammar knows its other styles, which are not JSON.
    for subschema in References(schema).reached:
        # xgrammar would take any other reference to admit everything.
        reference = subschema.get("$ref", "#")
        if reference != "#" and not reference.startswith("#/"):
            raise ValueError(f"the reference {reference[:200]!r} must start with '#/'")
        # And it would take an array with no `items` to be empty.
        types = subschema.get("type")
        is_array = types == "array" or (isinstance(types, list) and "array" in types)
        if is_array and not {"items", "prefixItems", "unevaluatedItems"} & subschema.keys():
            subschema["items"] = {}
    node["max_whitespace_cnt"] = whitespace


def _check_text(text: str) -> None:
    if not writable(text):
        raise ValueError("it holds a NUL or half a surrogate pair")


def _check_ebnf(grammar: str) -> None:
    _check_text(grammar)
    for piece in _EBNF_PIECE.finditer(grammar):
        if piece["name"] in _TOKEN_MACROS:
            raise ValueError(f"{_NAMES_TOKENS}, so {piece['name']} is not allowed")
        if piece["name"] == "TagDispatch":
            raise ValueError("TagDispatch matches control tokens too; use a structural_tag")
        if piece["attributes"]:
            raise ValueError("attributes on a rule are not supported")
