"""The chatml family."""

from guiderail.parsers.chatml.grammar import turn_constraint
from guiderail.parsers.chatml.output import ChatMLParser
from guiderail.parsers.chatml.prompt import ToolsAsText, writes_tools
from guiderail.parsers.checkpoint.chat_template import Json
from guiderail.parsers.checkpoint.files import Checkpoint
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.family import TemplateFamily


class ChatML(TemplateFamily):
    name = "chatml"
    markers = ("<|im_start|>", "<|im_end|>")
    grammar = turn_constraint
    reader = ChatMLParser

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._tools_as_text = None if writes_tools(self._template) else ToolsAsText(self._template)

    def _messages_and_tools(self, conversation: Conversation) -> tuple[list[Json], list[Json]]:
        messages, tools = super()._messages_and_tools(conversation)
        if self._tools_as_text:
            return self._tools_as_text.rewrite(messages, tools), []
        return messages, tools
