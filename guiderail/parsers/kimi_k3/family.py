"""The kimi_k3 family."""

from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.checkpoint.files import Checkpoint
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.family import Family, GrammarLevel, OutputParser, Prompt
from guiderail.parsers.history import with_unreadable_images_noted
from guiderail.parsers.kimi_k3.grammar import turn_constraint
from guiderail.parsers.kimi_k3.output import K3Parser
from guiderail.parsers.kimi_k3.prompt import encode_prompt
from guiderail.parsers.kimi_k3.xtml import CLOSE, END_OF_MESSAGE, IMAGE_PLACEHOLDER, OPEN, SEP


class KimiK3(Family):
    name = "kimi_k3"
    markers = (OPEN, CLOSE, SEP, END_OF_MESSAGE)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        self._image_placeholder: str | None = (
            config.get("image_placeholder", IMAGE_PLACEHOLDER)
            if "vision_config" in config
            else None
        )

    def thinks(self, conversation: Conversation) -> bool:
        return conversation.thinking is not False and conversation.prefill != "answer"

    def prompt(self, conversation: Conversation) -> Prompt:
        placeholder, thinking = self._image_placeholder, conversation.thinking is not False
        conversation = with_unreadable_images_noted(conversation, takes_images=bool(placeholder))
        return encode_prompt(self.vocabulary, conversation, thinking, placeholder)

    def constraint(self, conversation: Conversation, level: GrammarLevel) -> Constraint | None:
        thinking = self.thinks(conversation)
        return turn_constraint(self.vocabulary, conversation, thinking=thinking, level=level)

    def parser(self, conversation: Conversation) -> OutputParser:
        return K3Parser(self.vocabulary, conversation, thinking=self.thinks(conversation))
