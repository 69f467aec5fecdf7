"""Compiles a turn's grammar with xgrammar, and drives it as an engine would: by its masks."""

import json
from functools import cache

import numpy as np
import xgrammar

from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import AnswerFormat, Conversation, Message, Tool
from guiderail.parsers.kimi_k3.xtml import escape_attribute
from tests.support import model_files

FAMILIES = ("glm", "k3", "thinking_chatml", "smollm2")
K3_TYPES = {str: "string", bool: "boolean", int: "number", float: "number"}
K3_TYPES |= {list: "array", dict: "object", type(None): "null"}


def family(name):
    return model_files.family_of(getattr(model_files, f"{name}_files")())


def tool(parameters, name="f", strict=False):
    function = {"name": name} | ({} if parameters is None else {"parameters": parameters})
    declaration = json.dumps({"type": "function", "function": function})
    return Tool(name, declaration, strict, "tools[0]")


def taking(schema, **root):
    """The parameters of a tool with the one argument `value`."""
    return {"type": "object", "properties": {"value": schema}, "required": ["value"]} | root


def answer(kind, spec):
    return AnswerFormat(
        ConstraintType(kind), spec if isinstance(spec, str) else json.dumps(spec), kind
    )


def chat(*tools, thinking=False, **fields):
    return Conversation((Message("user", ("Go.",)),), tools, thinking=thinking, **fields)


def xtml(text):
    """K3's markers, written as `«x»` and `«/x»`."""
    return text.replace("«/", "<|close|>").replace("«", "<|open|>").replace("»", "<|sep|>")


@cache
def _tokenizer_info(model, plain_controls):
    table = model.vocabulary.table
    if not plain_controls:
        return table.tokenizer_info()
    return xgrammar.TokenizerInfo(list(table.tokens), stop_token_ids=list(table.stop_ids))


class Grammar:
    def __init__(self, model, conversation, level="full", *, plain_controls=False):
        self.model = family(model) if isinstance(model, str) else model
        self.vocabulary = self.model.vocabulary
        self.constraint = self.model.constraint(conversation, level)
        # A compiler that is used again gives one grammar's token edges the masks of another's.
        info = _tokenizer_info(self.model, plain_controls)
        compiler = xgrammar.GrammarCompiler(info, max_threads=1)
        self.compiled = {
            "ebnf": compiler.compile_grammar,
            "regex": compiler.compile_regex,
            "structural_tag": compiler.compile_structural_tag,
        }[self.constraint.syntax](self.constraint.spec)
        self.stop = self.vocabulary.table.stop_ids[0]
        self._mask = xgrammar.allocate_token_bitmask(1, len(self.vocabulary.table.tokens))
        self._bytes = self._mask.numpy().view(np.uint8)[0]

    def allowed(self, matcher):
        matcher.fill_next_token_bitmask(self._mask)
        return np.unpackbits(self._bytes, bitorder="little").view(bool)

    def after(self, ids):
        """The matcher that has taken these tokens; None if one was masked."""
        matcher = xgrammar.GrammarMatcher(self.compiled)
        for token_id in ids:
            allowed = bool(self.allowed(matcher)[token_id])
            assert matcher.accept_token(token_id) == allowed, "the mask and the matcher disagree"
            if not allowed:
                return None
        return matcher

    def accepts(self, turn):
        """A whole turn, as ids or as text whose markers are tokens."""
        ids = self.vocabulary.encode_markup(turn) if isinstance(turn, str) else turn
        return self.after([*ids, self.stop]) is not None

    def accepts_call(self, arguments, name="f"):
        """`arguments` is a dict, or pairs where a key repeats. Thinking is off."""
        pairs = list(arguments.items() if isinstance(arguments, dict) else arguments)
        return self.accepts(call_text(self.model.name, name, pairs))

    def sample(self, rng, limit=1200):
        """A random turn that leans to markers and punctuation, so that it ends; None if not."""
        matcher, ids = xgrammar.GrammarMatcher(self.compiled), []
        while not matcher.is_terminated():
            if len(ids) == limit:
                return None
            allowed = self.allowed(matcher)
            pools = [pool[allowed[pool]] for pool in _favourites(self.model) if rng.random() < 0.6]
            pool = next((pool for pool in pools if len(pool)), None)
            pool = np.flatnonzero(allowed) if pool is None else pool
            assert len(pool), "the mask is empty"
            ids.append(int(pool[rng.randrange(len(pool))]))
            assert matcher.accept_token(ids[-1])
        return ids


@cache
def _favourites(model):
    vocabulary = model.vocabulary
    table = vocabulary.table
    markers = (table.control_ids - vocabulary.special_ids) | {table.stop_ids[0]}
    signs = {vocabulary.encode_text(sign)[0] for sign in '"}],:<'}
    return np.array(sorted(markers)), np.array(sorted(signs))


def call_text(family_name, name, pairs):
    def dumped(value):
        return json.dumps(value, ensure_ascii=False)

    def raw(value):
        return value if isinstance(value, str) else dumped(value)

    if family_name == "glm47":
        members = (f"<arg_key>{k}</arg_key><arg_value>{raw(v)}</arg_value>" for k, v in pairs)
        return f"<tool_call>{name}{''.join(members)}</tool_call>"
    if family_name == "kimi_k3":
        members = "".join(
            f'«argument key="{escape_attribute(k)}" type="{K3_TYPES[type(v)]}"»{raw(v)}«/argument»'
            for k, v in pairs
        )
        call = f'«call tool="{escape_attribute(name)}" index="1"»{members}«/call»'
        return xtml(f"«/response»«tools»{call}«/tools»«/message»")
    members = ", ".join(f"{dumped(k)}: {dumped(v)}" for k, v in pairs)
    return f'<tool_call>\n{{"name": {dumped(name)}, "arguments": {{{members}}}}}\n</tool_call>'
