"""A thinking budget may end reasoning after any token, and the turn goes on under its grammar."""

from functools import cache

import pytest
import xgrammar

from guiderail.grammar_cache.constraint import Syntax
from tests.support.model_files import family_of, glm_files, k3_files, thinking_chatml_files
from tests.support.turns import asking, function, xtml

K3_CALL = '«/think»«response»«/response»«tools»«call tool="ping" index="1"»«/call»«/tools»'
TURNS = [
    (glm_files, "Hm 🌊 <b></think><tool_call>ping</tool_call>"),
    (glm_files, "Hm.<tool_call>ping</tool_call>"),
    (k3_files, xtml(f"Hm 🌊 <b>{K3_CALL}")),
    (k3_files, xtml("Hm." + K3_CALL.removeprefix("«/think»«response»"))),
    (thinking_chatml_files, 'Hm 🌊</think><tool_call>\n{"name": "ping", "arguments": {}}'),
    (thinking_chatml_files, 'Hm.<tool_call>\n{"name": "ping", "arguments": {}}'),
]


@cache
def compiler_of(files):
    return xgrammar.GrammarCompiler(
        family_of(files()).vocabulary.table.tokenizer_info(), max_threads=1
    )


@pytest.mark.parametrize(("files", "output"), TURNS)
@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}, {"regex": "yes|no"}], ids=str)
def test_the_grammar_takes_the_close_wherever_the_parser_offers_it(files, output, fields):
    family = family_of(files())
    conversation = asking(function("ping"), thinking=True, **fields)
    constraint, compiler = family.constraint(conversation, "full"), compiler_of(files)
    is_ebnf = constraint.syntax is Syntax.EBNF
    compile_spec = compiler.compile_grammar if is_ebnf else compiler.compile_structural_tag
    grammar = compile_spec(constraint.spec)
    token_ids = family.vocabulary.encode_markup(output)
    closed = 0
    for length in range(len(token_ids) + 1):
        parser = family.parser(conversation)
        parser.feed(token_ids[:length])
        close, count = parser.reasoning_close(), parser.reasoning_tokens
        assert bool(close) == parser.in_reasoning
        assert all(map(xgrammar.GrammarMatcher(grammar).accept_token, token_ids[:length] + close))
        parser.feed(close)
        assert (parser.in_reasoning, parser.reasoning_tokens) == (False, count)
        closed += bool(close)
    assert closed >= 3
