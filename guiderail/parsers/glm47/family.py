"""The glm47 family. Its prompt is the checkpoint's own template."""

from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.family import GrammarLevel, OutputParser, TemplateFamily
from guiderail.parsers.glm47.grammar import turn_constraint
from guiderail.parsers.glm47.output import MARKERS, GlmParser


class Glm47(TemplateFamily):
    name = "glm47"
    markers = ("<|observation|>", *MARKERS)

    def constraint(self, conversation: Conversation, level: GrammarLevel) -> Constraint | None:
        thinking = self.thinks(conversation)
        return turn_constraint(self.vocabulary, conversation, thinking=thinking, level=level)

    def parser(self, conversation: Conversation) -> OutputParser:
        return GlmParser(self.vocabulary, conversation, thinking=self.thinks(conversation))
