"""Checks what a turn wrote against the schemas that it was given."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import AnswerFormat, Conversation, PlainPrompt, Tool
from guiderail.parsers.events import CallArguments, CallEnd, CallStart, Event, Text
from guiderail.parsers.schema.validation import Misfit, answer_misfit, call_misfit, plainly_fits

_threads = ThreadPoolExecutor(2, "fit-checks")


class MisfitCheck:
    """With `off_loop`, a check that takes more than a glance runs on a thread."""

    def __init__(self, prompt: Conversation | PlainPrompt, *, off_loop: bool = False) -> None:
        tools = prompt.callable_tools if isinstance(prompt, Conversation) else ()
        self._tools = {tool.name: tool for tool in tools}
        self._parallel = not isinstance(prompt, Conversation) or prompt.parallel_tool_calls
        forced = isinstance(prompt, Conversation) and prompt.tool_choice == "required"
        is_json = prompt.answer is not None and prompt.answer.type == ConstraintType.JSON_SCHEMA
        self._answer = prompt.answer if is_json and not forced else None
        self._text: list[str] = []
        self._name = ""
        self._arguments: list[str] = []
        self.calls = 0
        self.answers = 0
        self.judged = 0
        """How many of the calls, or answers, have their verdict."""
        self.misfits: list[Misfit] = []
        self.under_way: asyncio.Task[None] | None = None
        """While there is one, `misfits` is not complete."""
        self._off_loop = off_loop
        self._waiting: deque[Callable[[], Misfit | None]] = deque()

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
            text = "".join(self._text)
            self._check(partial(answer_misfit, self._answer, text), self._answer, text)

    def _check_call(self, index: int) -> None:
        self.calls += 1
        tool, text = self._tools.get(self._name), "".join(self._arguments)
        if index and not self._parallel:
            self._check(partial(Misfit, index, "", "this turn may make only one call"), None, text)
        elif tool:
            self._check(partial(call_misfit, tool, index, text), tool, text)
        else:
            message = f"{self._name!r} is not a tool that this turn may call"
            self._check(partial(Misfit, index, "", message), None, text)

    def _check(
        self, check: Callable[[], Misfit | None], against: Tool | AnswerFormat | None, text: str
    ) -> None:
        if not self._off_loop:
            self._note(check())
        elif self.under_way or not (against and plainly_fits(against, text)):
            self._waiting.append(check)
            self.under_way = self.under_way or asyncio.create_task(self._check_waiting())
        else:
            self._note(None)

    async def _check_waiting(self) -> None:
        """One at a time, which keeps the misfits in order."""
        loop = asyncio.get_running_loop()
        while self._waiting:
            self._note(await loop.run_in_executor(_threads, self._waiting.popleft()))
        self.under_way = None

    def _note(self, misfit: Misfit | None) -> None:
        self.judged += 1
        if misfit:
            self.misfits.append(misfit)
