"""The drafter on each family's real grammar, against a call as its tokenizer would spell it."""

import pytest
import xgrammar

from guiderail.deployments.engine.core.grammar_drafts import GrammarDrafter
from guiderail.grammar_cache.compiling import compile_constraint
from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from tests.support.engines import conversation
from tests.support.grammars import chat, tool
from tests.support.model_files import family_of, glm_files, k3_files, smollm2_files

CHATML_CALL = """<tool_call>
{"name": "get_current_weather", "arguments": {"city": "Paris", "unit": "celsius"}}
</tool_call><|im_end|>"""
GLM_CALL = (
    "<tool_call>get_current_weather<arg_key>city</arg_key><arg_value>Paris</arg_value>"
    "<arg_key>unit</arg_key><arg_value>celsius</arg_value></tool_call><|observation|>"
)
K3_CALL = (
    "<|close|>response<|sep|><|open|>tools<|sep|>"
    '<|open|>call tool="get_current_weather" index="1"<|sep|>'
    '<|open|>argument key="city" type="string"<|sep|>Paris<|close|>argument<|sep|>'
    '<|open|>argument key="unit" type="string"<|sep|>celsius<|close|>argument<|sep|>'
    "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
)


def matcher_for(vocabulary, constraint):
    return xgrammar.GrammarMatcher(
        compile_constraint(vocabulary.table.tokenizer_info(), constraint)
    )


def regex_matcher(vocabulary, pattern):
    return matcher_for(vocabulary, Constraint(ConstraintType.REGEX, Syntax.REGEX, pattern))


@pytest.fixture
def vocabulary():
    return family_of(smollm2_files()).vocabulary


@pytest.mark.parametrize(
    ("files", "call"),
    [(smollm2_files, CHATML_CALL), (glm_files, GLM_CALL), (k3_files, K3_CALL)],
    ids=["chatml", "glm47", "kimi_k3"],
)
def test_a_short_call_takes_at_most_half_the_steps(files, call):
    family = family_of(files())
    constraint = family.constraint(conversation(ConstraintType.FULL_ASSISTANT_EBNF), "full")
    matcher = matcher_for(family.vocabulary, constraint)
    drafter = GrammarDrafter(family.vocabulary, limit=8)
    target = family.vocabulary.encode_markup(call)
    position, steps = 0, 0
    while position < len(target):
        drafts = drafter.drafts(matcher, []) if steps else []
        assert len(drafts) <= 8
        # A step keeps the drafts that the model agrees with, and samples one token more.
        for draft in [*drafts, None]:
            assert matcher.accept_token(target[position])
            position += 1
            if draft != target[position - 1]:
                break
        steps += 1
    assert matcher.is_terminated()
    assert 2 * steps <= len(target)


def test_the_next_key_is_drafted_though_a_free_value_could_go_on():
    family = family_of(glm_files())
    fields = {"properties": {"old": {"type": "string"}, "new": {}}, "required": ["old", "new"]}
    matcher = matcher_for(family.vocabulary, family.constraint(chat(tool(fields)), "full"))
    encode = family.vocabulary.encode_markup
    begun = encode("<tool_call>f<arg_key>old</arg_key><arg_value>a</arg_value>")
    assert all(map(matcher.accept_token, begun))
    drafts = GrammarDrafter(family.vocabulary, limit=8).drafts(matcher, [])
    assert drafts == encode("<arg_key>new</arg_key><arg_value>")


def test_another_drafters_proposal_stands_where_it_reaches_further(vocabulary):
    drafter = GrammarDrafter(vocabulary, limit=8)
    matcher = regex_matcher(vocabulary, "the answer is[ a-z]+")
    forced, further = map(vocabulary.encode_text, ("the answer is", "the answer is yes"))
    assert drafter.drafts(matcher, forced[:1]) == forced
    assert drafter.drafts(matcher, further) == further
    assert all(map(matcher.accept_token, forced))
    assert drafter.drafts(matcher, further[-1:]) == further[-1:]


def test_a_grammar_that_forces_text_without_end_gets_a_bounded_draft(vocabulary):
    endless = Constraint(ConstraintType.EBNF, Syntax.EBNF, 'root ::= " and" root')
    drafts = GrammarDrafter(vocabulary, limit=8).drafts(matcher_for(vocabulary, endless), [])
    assert drafts == vocabulary.encode_text(" and" * 8)


def test_forced_bytes_may_end_or_start_inside_a_character(vocabulary):
    drafter = GrammarDrafter(vocabulary, limit=8)

    def drafted(matcher):
        return b"".join(vocabulary.table.tokens[draft] for draft in drafter.drafts(matcher, []))

    assert drafted(regex_matcher(vocabulary, "caf[éè]")) == b"caf\xc3"
    matcher = regex_matcher(vocabulary, "龘!")
    first, *rest = (vocabulary.table.tokens.index(bytes([byte])) for byte in "龘!".encode())
    assert matcher.accept_token(first)
    assert drafted(matcher) == "龘!".encode()[1:]
    assert all(map(matcher.accept_token, rest))


@pytest.mark.parametrize("word", ["ticker", "substance", "geolocation", "acceleration", "hospital"])
def test_a_choice_has_a_row_for_the_way_that_its_tokenizer_spells_it(vocabulary, word):
    matcher = regex_matcher(vocabulary, f"({word}|zone) is next")
    mask = xgrammar.allocate_token_bitmask(1, len(vocabulary.table.tokens)).numpy()
    matcher.fill_next_token_bitmask(mask)
    first, *rest = vocabulary.encode_text(f"{word} is next")
    assert (first, rest) in GrammarDrafter(vocabulary, limit=8).after_each_choice(matcher, mask[0])
