"""Checks what a turn wrote against the schemas that it was given."""

from collections.abc import Iterable

from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.events import CallArguments, CallEnd, CallStart, Event, Text
from guiderail.parsers.schema.validation import Misfit, answer_misfit, call_misfit


class FitCheck:
    def __init__(self, prompt: Conversation | PlainPrompt) -> None:
        tools = prompt.callable_tools if isinstance(prompt, Conversation) else ()
        self._tools = {tool.name: tool for tool in tools}
        forced = isinstance(prompt, Conversation) and prompt.tool_choice == "required"
        is_json = prompt.answer is not None and prompt.answer.type == ConstraintType.JSON_SCHEMA
        self._answer = prompt.answer if is_json and not forced else None
        self._text: list[str] = []
        self._name = ""
        self._arguments: list[str] = []
        self.calls = 0
        self.answers = 0
        self.misfits: list[Misfit] = []

    def observe(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is CallArguments:
                self._arguments.append(event.text)
            elif type(event) is Text and self._answer:
                self._text.append(event.text)
            elif type(event) is CallStart:
                self._name, self._arguments = event.name, []
            elif type(event) is CallEnd:
                self._check_call(event.index)

    def check_answer(self) -> None:
        """For a turn that was not cut short. One that made calls has no answer."""
        if self._answer and not self.calls:
            self.answers += 1
            self._note(answer_misfit(self._answer, "".join(self._text)))

    def _check_call(self, index: int) -> None:
        self.calls += 1
        if tool := self._tools.get(self._name):
            self._note(call_misfit(tool, index, "".join(self._arguments)))
        else:
            self._note(Misfit(index, "", f"{self._name!r} is not a tool that this turn may call"))

    def _note(self, misfit: Misfit | None) -> None:
        if misfit:
            self.misfits.append(misfit)
