"""What a model family provides: a prompt, a grammar and a parser, which agree with each other."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.checkpoint.chat_template import ChatTemplate, Json
from guiderail.parsers.checkpoint.files import Checkpoint
from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.events import Event
from guiderail.parsers.history import with_unreadable_images_noted

GrammarLevel = Literal["full", "names", "off"]
"""How much of a call is constrained: all of its schema, the tool's name and the form, or none."""


@dataclass(frozen=True, init=False)
class Prompt:
    token_ids: Sequence[int]
    """Made from `packed` when it is read. Serving needs no object for each id."""
    images: tuple[bytes, ...]
    left_out: tuple[str, ...]
    """What the model is not shown: distinct ASCII labels, each `KIND` or `KIND:NAME`."""

    def __init__(
        self,
        token_ids: Sequence[int],
        images: tuple[bytes, ...] = (),
        left_out: tuple[str, ...] = (),
    ) -> None:
        self.packed: array[int]
        vars(self).update(packed=array("I", token_ids), images=images, left_out=left_out)

    def __getattr__(self, name: str) -> list[int]:
        if name != "token_ids":
            raise AttributeError(name)
        return self.packed.tolist()


class OutputParser(ABC):
    """Reads one turn. Its cost is linear in the output, and chunking never changes the result."""

    in_reasoning: bool = False
    """Whether the model has yet to leave its reasoning."""
    reasoning_tokens: int = 0
    """Tokens read as reasoning so far, without the markers round them."""

    @abstractmethod
    def feed(self, token_ids: Sequence[int]) -> list[Event]:
        """Takes the next tokens, the stop token among them, and holds back what is undecided."""

    @abstractmethod
    def finish(self, *, cut: bool) -> list[Event]:
        """Releases what was held back. A turn that was `cut` short never has a call made valid."""

    def reasoning_close(self) -> list[int]:
        """The tokens that end reasoning from here: the whole marker, or the rest of a begun one."""
        return []


class Family(ABC):
    """One checkpoint's wire format. Safe to share between threads."""

    name: ClassVar[str]
    markers: ClassVar[tuple[str, ...]]
    """The control tokens that a checkpoint must have, by which it is also detected."""
    grammar: ClassVar[Callable[..., Constraint | None]]
    reader: ClassVar[Callable[..., OutputParser]]
    """These two take the vocabulary, the conversation and `thinking`. A grammar takes `level`."""
    vocabulary: Vocabulary

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Raises CheckpointError."""
        self.vocabulary = checkpoint.vocabulary

    @abstractmethod
    def thinks(self, conversation: Conversation) -> bool:
        """The one decision that the prompt, the grammar and the parser all follow.

        Like `constraint` and `parser`, it reads only what `Conversation.terms` keeps.
        """

    @abstractmethod
    def prompt(self, conversation: Conversation) -> Prompt:
        """Raises RequestError for what this model cannot be shown."""

    def constraint(self, conversation: Conversation, level: GrammarLevel) -> Constraint | None:
        """The grammar of the whole turn. Raises RequestError for what cannot be enforced."""
        thinking = self.thinks(conversation)
        return type(self).grammar(self.vocabulary, conversation, thinking=thinking, level=level)

    def parser(self, conversation: Conversation) -> OutputParser:
        return type(self).reader(self.vocabulary, conversation, thinking=self.thinks(conversation))


class TemplateFamily(Family):
    """A text-only family whose prompt is the checkpoint's own template."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._template = ChatTemplate(checkpoint)

    def thinks(self, conversation: Conversation) -> bool:
        return self._template.thinks(conversation)

    def prompt(self, conversation: Conversation) -> Prompt:
        conversation = with_unreadable_images_noted(conversation, takes_images=False)
        rendered = self._template.render(conversation, *self._messages_and_tools(conversation))
        return Prompt(self._template.packed(rendered), left_out=conversation.left_out)

    def _messages_and_tools(self, conversation: Conversation) -> tuple[list[Json], list[Json]]:
        return self._template.messages(conversation), self._template.tools(conversation)
