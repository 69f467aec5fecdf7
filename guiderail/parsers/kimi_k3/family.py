"""The kimi_k3 family."""

from guiderail.parsers.checkpoint.files import Checkpoint
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.family import Family, Prompt
from guiderail.parsers.history import with_unreadable_images_noted
from guiderail.parsers.kimi_k3.grammar import turn_constraint
from guiderail.parsers.kimi_k3.output import K3Parser
from guiderail.parsers.kimi_k3.prompt import encode_prompt
from guiderail.parsers.kimi_k3.xtml import CLOSE, END_OF_MESSAGE, IMAGE_PLACEHOLDER, OPEN, SEP


class KimiK3(Family):
    name = "kimi_k3"
    markers = (OPEN, CLOSE, SEP, END_OF_MESSAGE)
    grammar = turn_constraint
    reader = K3Parser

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
