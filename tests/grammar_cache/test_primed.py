import random

import pytest
import xgrammar

from guiderail.grammar_cache.primed import PrimedCompiler
from guiderail.parsers.schema.arguments import common_rules
from tests.support.grammars import Grammar, chat, family, taking, tool

ROW = {"type": "object", "properties": {"name": {"type": "string"}, "size": {"type": "number"}}}
TURNS = (
    chat(tool(taking({"type": "array", "items": ROW})), tool_choice="required"),
    chat(tool(taking({"type": "integer"})), tool_choice="required", thinking=True),
    chat(tool({"type": "object"}), tool(taking(ROW), "g"), tool_choice="required"),
)


@pytest.mark.parametrize("model", ["glm", "k3", "smollm2"])
def test_primed_compiles_give_the_masks_of_a_new_compiler(model):
    vocabulary = family(model).vocabulary.table.tokenizer_info()
    compiler, rng = PrimedCompiler(vocabulary, common_rules(), threads=1), random.Random(0)
    for turn in TURNS:
        plain = Grammar(model, turn)
        compiler._spare.result()
        primed = xgrammar.GrammarMatcher(compiler.compile(plain.constraint.spec))
        expected = xgrammar.GrammarMatcher(plain.compiled)
        for token_id in next(filter(None, (plain.sample(rng) for _ in range(20)))):
            assert (plain.allowed(primed) == plain.allowed(expected)).all()
            assert primed.accept_token(token_id) and expected.accept_token(token_id)
    compiler.close()


@pytest.mark.parametrize("wait_for_priming", [True, False])
def test_grammars_that_differ_only_in_token_ids_get_their_own_masks(table, wait_for_priming):
    compiler = PrimedCompiler(table.tokenizer_info(), common_rules(), threads=1)
    mask = xgrammar.allocate_token_bitmask(1, len(table.tokens))
    for token_id in range(1, 6):
        if wait_for_priming:
            compiler._spare.result()
        grammar = compiler.compile(f"root ::= Token({token_id})")
        xgrammar.GrammarMatcher(grammar).fill_next_token_bitmask(mask)
        assert mask[0, 0] == 1 << token_id
    compiler.close()


def test_the_primer_names_no_token():
    assert "Token" not in common_rules()
