"""Rules for a GLM value that is free text, which may quote any marker or lack its closing one.

The parser tells the two apart by names, which a run of tokens cannot look at. So both readings
stay open: as data, under the whole schema, and as the value's end. After that end, the rest of the
call is left to validation. Masking the end of such a turn would only push more into the value.
"""

from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.ebnf import EMPTY, Rules, token
from guiderail.parsers.glm47.output import KEY_CLOSE, KEY_OPEN, VALUE_CLOSE
from guiderail.parsers.think_parser import CALL_CLOSE, CALL_OPEN

# A word or a blank after `</arg_value>` is more often a slip in the call's form than data.
_QUOTE = r"""["'`\\][,.;:)\]]?\n?"""


class FreeValues:
    def __init__(self, rules: Rules, vocabulary: Vocabulary, *, parallel: bool) -> None:
        self._rules, self._vocabulary = rules, vocabulary
        self.run = self._run_without(VALUE_CLOSE) if parallel else self._run_of_only_call()
        """The tokens of a value."""
        self.tail = self._run_without(VALUE_CLOSE, KEY_OPEN, CALL_CLOSE)
        """Those after a pattern is met. A way round `</arg_value>` would go round the pattern."""
        close, quote = self._marker(VALUE_CLOSE), rules.regex(_QUOTE)
        self._quoted = rules.recursive(lambda more: f"{EMPTY} | {quote} {self.run} {close} {more}")
        call_end = self._marker(CALL_CLOSE)
        key = f"{self._marker(KEY_OPEN)} {self._run_without(KEY_OPEN, KEY_CLOSE, VALUE_CLOSE)}"
        rest = f"{key} {self._marker(KEY_CLOSE)} {self._run_without(CALL_OPEN, CALL_CLOSE)}"
        endings = (call_end, f'{call_end} "\\n"', f"{rest} {call_end}")
        self._unclosed = rules.choice(f"{self.run} {ending}" for ending in endings)
        # Only for any text: a value that is still too short must not be offered `</arg_value>`.
        self._any_unclosed = rules.recursive(
            lambda more: f"{self._unclosed} | {self.run} {close} {quote} {more}"
        )
        self._exits: dict[str, str] = {}

    def any_text(self, string: str) -> str:
        """From the expression for any string and its `</arg_value>`."""
        value = self._rules.add(f"{string} {self._quoted}")
        self._exits[value] = self._any_unclosed
        return value

    def value(self, strings: list[str], others: list[str]) -> str:
        """Any one of these options, each of which ends in `</arg_value>`."""
        free = [string for string in strings if self.run in self._rules.reached(string)]
        options = [f"{one} {self._quoted}" if one in free else one for one in (*strings, *others)]
        value = self._rules.add(" | ".join(dict.fromkeys(options)))
        if free:
            self._exits[value] = self._unclosed
        return value

    def left_open(self, member: str) -> str | None:
        """The member with a value that is never closed, and then all the rest of its call."""
        key, _, value = member.rpartition(" ")
        return f"{key} {self._exits[value]}" if value in self._exits else None

    def _run_of_only_call(self) -> str:
        """Without `</tool_call><tool_call>`, which the parser could read as a second call."""
        rules, call_end = self._rules, self._marker(CALL_CLOSE)
        plain = self._run_without(VALUE_CLOSE, CALL_CLOSE)
        others = ", ".join(map(str, sorted(self._ids(VALUE_CLOSE, CALL_CLOSE, CALL_OPEN))))
        run = rules.reserve()
        after = rules.recursive(
            lambda again: f"{EMPTY} | {call_end} {again} | ExcludeToken({others}) {run}"
        )
        rules.define(run, f"{plain} | {plain} {call_end} {after}")
        return run

    def _run_without(self, *markers: str) -> str:
        return self._rules.tokens_except(self._ids(*markers))

    def _ids(self, *markers: str) -> set[int]:
        return {*self._vocabulary.special_ids, *(self._vocabulary.controls[m] for m in markers)}

    def _marker(self, spelling: str) -> str:
        return token(self._vocabulary.controls[spelling])
