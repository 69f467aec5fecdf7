"""One choice of a response: an engine's deltas in, a dialect's events out."""

import math
from collections.abc import Sequence
from dataclasses import replace

from guiderail.deployments.ingress.streams.misfit_check import MisfitCheck
from guiderail.deployments.ingress.streams.stop_strings import StopStrings
from guiderail.deployments.messages import Delta, TokenLogprobs
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.generation import (
    ChoiceEvent,
    Finish,
    Logprob,
    Logprobs,
    PromptTokens,
    TokenIds,
)
from guiderail.parsers.events import CallEnd, Event, Text
from guiderail.parsers.family import Family
from guiderail.parsers.plain import PlainParser
from guiderail.parsers.sampling import Sampling

# JSON has no infinity, which is the logprob of a token that a grammar masks.
_LEAST_LOGPROB = -9999.0


class Choice:
    """How tokens are grouped into deltas never changes the events' sum or the counts."""

    def __init__(
        self,
        family: Family,
        prompt: Conversation | PlainPrompt,
        stop: Sequence[str] = (),
        sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
        *,
        off_loop: bool = False,
        prompt_ids: Sequence[int] | None = None,
    ) -> None:
        """With `off_loop`, `feed` may leave the last events to `late_events`.

        With `prompt_ids`, the events also give the ids of the prompt and of the output.
        """
        self._prompt_ids = prompt_ids
        self._table = family.vocabulary.table
        self._parser = (
            family.parser(prompt)
            if isinstance(prompt, Conversation)
            else PlainParser(family.vocabulary)
        )
        self._stops = StopStrings(stop) if stop else None
        self._min_tokens = sampling.min_tokens
        self._max_tokens = sampling.max_tokens
        self.room = math.inf
        """The tokens that the context has left after the prompt, once an engine has said."""
        self._text_stop_ids = set(sampling.stop_token_ids) - self._table.control_ids
        self.fit = MisfitCheck(prompt, off_loop=off_loop)
        self.generated: list[int] = []
        self.finished = False
        self.finish_reason: str | None = None
        self._held: list[ChoiceEvent] = []

    @property
    def completion_tokens(self) -> int:
        return len(self.generated)

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    def feed(self, delta: Delta) -> list[ChoiceEvent]:
        token_ids, reason = delta.token_ids, delta.finish_reason
        ends_on_text = reason == "stop" and bool(token_ids) and token_ids[-1] in self._text_stop_ids
        readable = token_ids[:-1] if ends_on_text else token_ids
        before = len(self.generated)
        events: list[ChoiceEvent] = [*self._read(readable)]
        took_all = len(self.generated) - before == len(readable)
        if ends_on_text and took_all:
            self.generated.append(token_ids[-1])
        if delta.logprobs and len(self.generated) > before:
            events.append(Logprobs(self._logprobs(self.generated[before:], delta.logprobs)))
        if (ids := self._prompt_ids) is not None and (token_ids or reason):
            events.append(TokenIds(self.generated[before:]))
            if not before:
                spellings = [self._table.tokens[token_id] for token_id in ids]
                logprobs = self._logprobs(ids[1:], delta.prompt_logprobs or [])
                events.insert(0, PromptTokens(ids, spellings, logprobs))
        if self._stops and self._stops.matched is not None:
            events.append(self._finish("stop", whole=True))
        elif reason is not None:
            whole = reason == "stop" and not ends_on_text
            events += self._last_events(whole=whole)
            events.append(self._finish(reason, whole=whole))
        if self._held or self.fit.under_way or self.fit.misfits:
            self._held += events
            return self._judged_events()
        return events

    async def late_events(self) -> list[ChoiceEvent]:
        """What `feed` held back for checks that were still under way."""
        if self._held and self.fit.under_way:
            await self.fit.under_way
        return self._judged_events()

    def _judged_events(self) -> list[ChoiceEvent]:
        """The end of a call, or of the turn, carries its verdict. So all from there on waits."""
        fit, events = self.fit, list[ChoiceEvent]()
        for event in self._held:
            if isinstance(event, CallEnd):
                if event.index >= fit.judged:
                    break
                fits = all(misfit.call_index != event.index for misfit in fit.misfits)
                event = replace(event, fits=fits)
            elif isinstance(event, Finish):
                if fit.under_way:
                    break
                event = replace(event, misfits=tuple(fit.misfits))
            events.append(event)
        del self._held[: len(events)]
        return events

    def _read(self, token_ids: list[int]) -> list[Event]:
        if self._stops is None:
            self.generated += token_ids
            return self._pass_on(self._parser.feed(token_ids))
        events: list[Event] = []
        for token_id in token_ids:
            if self._stops.matched is not None:
                break
            self.generated.append(token_id)
            events += self._pass_on(self._parser.feed((token_id,)))
        return events

    def _pass_on(self, events: list[Event]) -> list[Event]:
        if self._stops and len(self.generated) > self._min_tokens:
            events = _until_stop(events, self._stops)
        self.fit.observe(events)
        return events

    def _last_events(self, *, whole: bool) -> list[Event]:
        events = self._pass_on(self._parser.finish(cut=not whole))
        if self._stops and (held := self._stops.release()):
            events.append(Text(held))
            self.fit.observe(events[-1:])
        return events

    def _finish(self, reason: str, *, whole: bool) -> Finish:
        self.finished = True
        if whole:
            self.fit.check_answer()
        matched = self._stops.matched if self._stops else None
        if reason == "stop" or matched is not None:
            finish = Finish("tool_calls" if self.fit.calls else "stop", matched)
            self.finish_reason = finish.reason
            return finish
        self.finish_reason = "length"
        # Whatever else ended the turn, the model did not, and `length` is the word for cut short.
        own_word = None if reason == "length" else reason
        written, asked = len(self.generated), self._max_tokens
        is_early = reason == "length" and (written < asked if asked else written >= self.room)
        return Finish("length", engine_reason=own_word, context_full=is_early)

    def _logprobs(self, token_ids: Sequence[int], logprobs: list[TokenLogprobs]) -> list[Logprob]:
        tokens = self._table.tokens
        return [
            Logprob(
                tokens[token_id],
                max(entry.logprob, _LEAST_LOGPROB),
                tuple((tokens[rival], max(odds, _LEAST_LOGPROB)) for rival, odds in entry.top),
            )
            for token_id, entry in zip(token_ids, logprobs, strict=False)
        ]


def _until_stop(events: list[Event], stops: StopStrings) -> list[Event]:
    passed: list[Event] = []
    for event in events:
        is_text = isinstance(event, Text)
        if text := stops.feed(event.text) if isinstance(event, Text) else stops.release():
            passed.append(Text(text))
        if stops.matched is not None:
            break
        if not is_text:
            passed.append(event)
    return passed
