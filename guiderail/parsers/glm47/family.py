"""The glm47 family. Its prompt is the checkpoint's own template."""

from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.checkpoint.chat_template import ChatTemplate, declared_tools
from guiderail.parsers.checkpoint.files import Checkpoint
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.family import Family, GrammarLevel, OutputParser, Prompt
from guiderail.parsers.glm47.grammar import turn_constraint
from guiderail.parsers.glm47.output import MARKERS, GlmParser
from guiderail.parsers.history import with_unreadable_images_noted


class Glm47(Family):
    name = "glm47"
    markers = ("<|observation|>", *MARKERS)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._template = ChatTemplate(checkpoint)

    def thinks(self, conversation: Conversation) -> bool:
        return self._template.thinks(conversation)

    def prompt(self, conversation: Conversation) -> Prompt:
        conversation = with_unreadable_images_noted(conversation, takes_images=False)
        messages, tools = self._template.messages(conversation), declared_tools(conversation)
        rendered = self._template.render(conversation, messages, tools)
        return Prompt(self._template.encode(rendered), left_out=conversation.left_out)

    def constraint(self, conversation: Conversation, level: GrammarLevel) -> Constraint | None:
        thinking = self.thinks(conversation)
        return turn_constraint(self.vocabulary, conversation, thinking=thinking, level=level)

    def parser(self, conversation: Conversation) -> OutputParser:
        return GlmParser(self.vocabulary, conversation, thinking=self.thinks(conversation))
