"""Puts a dialect's messages and tools together into a Generation, under the rules they share."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from guiderail import limits
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Conversation, Message, Tool
from guiderail.parsers.dialects.answer_format import UNSUPPORTED as UNSUPPORTED_OPTIONS
from guiderail.parsers.dialects.answer_format import answer_format
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.fields import Neutral, invalid, quoted, unsupported
from guiderail.parsers.dialects.generation import Generation
from guiderail.parsers.dialects.sampling_fields import settle
from guiderail.parsers.dialects.settling import (
    with_notes_settled,
    with_reasoning_of_last,
    with_tools_loaded,
)
from guiderail.parsers.dialects.thinking import TurnOptions, decide_thinking
from guiderail.parsers.dialects.tools import Offer

UNSUPPORTED: Neutral = {
    **UNSUPPORTED_OPTIONS,
    "chat_template": ("",),
    "documents": ([],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "separate_reasoning": (True,),
    "mm_processor_kwargs": ({},),
    "moderation": (),
    "echo": (False,),
    "reasoning.mode": ("standard",),
    "reasoning.experimental": ({},),
    "output_config.task_budget": (),
    "prompt_cache_options.prewarm": (False,),
}

_MOST_LABELS = 32
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give full and detailed answers."}


def turn(
    options: TurnOptions,
    messages: Sequence[Message],
    offer: Offer,
    *,
    own_formats: Mapping[str, Json | None] | None = None,
    prompt_param: str = "messages",
    user: str | None = None,
    prefill_param: str | None = None,
    refusable: bool = True,
) -> Generation[Conversation]:
    """`prefill_param` is the field which says that the last message is the start of the turn."""
    sampling, stop = settle(options)
    answer = answer_format(options, own_formats or {})
    thinking = decide_thinking(options)
    tools = _offered(offer)
    messages, withdrawn = with_tools_loaded(messages, tools)
    messages, noted = with_notes_settled(messages, refusable=refusable)
    if thinking.kept_turns is not None:
        messages = with_reasoning_of_last(thinking.kept_turns, messages)
    prefill = _prefill(messages[-1], prefill_param) if prefill_param and messages else None
    if prefill_param and not prefill:
        del messages[-1:]
    if not messages:
        raise invalid(prompt_param, "must hold at least one message")
    if prefill == "answer" and answer and offer.mode != "required":
        raise unsupported(answer.param, "a constraint on an answer that is already begun")
    conversation = Conversation(
        messages=tuple(_with_verbosity(messages, options.verbosity)),
        tools=tools,
        tool_choice=offer.mode,
        named_tool=offer.named,
        allowed_tools=offer.allowed,
        parallel_tool_calls=offer.parallel and options.parallel_tool_calls is not False,
        answer=answer,
        thinking=thinking.on,
        effort=thinking.effort,
        template_kwargs=thinking.template_kwargs,
        prefill=prefill,
        refusable=refusable,
        left_out=tuple(dict.fromkeys((*offer.left_out, *noted)))[: _MOST_LABELS - 1],
    )
    offered = {tool.name for tool in conversation.offered_tools}
    if withdrawn:
        allowed = offered if offer.allowed is None else set(offer.allowed)
        conversation = replace(conversation, allowed_tools=tuple(sorted(allowed - withdrawn)))
    limits.enforce(len(offered), limits.TOOLS, "tools", "tools")
    _verify_choice(conversation, offered, formats={"response_format", *(own_formats or ())})
    if sampling.ignore_eos and (answer or offered):
        raise ignore_eos_beside(answer.param if answer else "tools")
    return Generation(
        model=options.model,
        prompts=(conversation,),
        sampling=sampling,
        n=options.n or 1,
        stop=stop,
        is_flex=options.service_tier == "flex",
        thinking_budget=thinking.budget,
        user=options.user or user,
        prompt_param=prompt_param,
        with_tokens=bool(options.return_token_ids),
        cache_key=_shortened(options.prompt_cache_key),
    )


def ignore_eos_beside(param: str) -> RequestError:
    return invalid("ignore_eos", f"cannot be used with {param}: a finished grammar can only stop")


def count_messages(body: Json, param: str) -> None:
    """Comes before any other work on them."""
    if isinstance(body.get(param), list):
        limits.enforce(len(body[param]), limits.MESSAGES, "messages", param)


def one_choice_only(options: TurnOptions) -> None:
    if options.n not in (None, 1):
        raise invalid("n", "must be 1: this API has no place for more choices")


def _offered(offer: Offer) -> tuple[Tool, ...]:
    """A hosted search for tools is left out, and then nothing would load the deferred ones."""
    can_load = offer.can_load and not any("tool_search" in label for label in offer.left_out)
    if can_load and not all(tool.deferred for tool in offer.tools):
        return offer.tools
    return tuple(replace(tool, deferred=False) for tool in offer.tools)


def _prefill(last: Message, param: str) -> Literal["reasoning", "answer"] | None:
    if last.role != "assistant":
        raise invalid(param, "needs an assistant message at the end")
    if last.tool_calls:
        raise unsupported(param, "continuing a message that has tool calls")
    return "answer" if any(last.content) else "reasoning" if last.reasoning else None


def _with_verbosity(messages: list[Message], verbosity: str | None) -> list[Message]:
    """No family has a switch for it, so it is asked for in words."""
    words = _VERBOSITY.get(verbosity or "")
    if words is None:
        return messages
    if messages[0].role == "system" and any(messages[0].content):
        return [replace(messages[0], content=(*messages[0].content, f"\n\n{words}")), *messages[1:]]
    return [Message("system", (words,)), *messages]


def _shortened(key: str | None) -> str | None:
    if key and len(key) > limits.NAME_CHARACTERS:
        return hashlib.sha256(key.encode()).hexdigest()
    return key or None


def _verify_choice(conversation: Conversation, offered: set[str], formats: set[str]) -> None:
    for name in (conversation.named_tool, *(conversation.allowed_tools or ())):
        if name is not None and name not in offered:
            raise invalid("tool_choice", f"names {quoted(name)}, which is not among the tools")
    if conversation.tool_choice != "required":
        return
    if not conversation.callable_tools:
        raise invalid("tool_choice", "demands a call, but no tool may be called")
    answer = conversation.answer
    if answer and answer.param not in formats:
        raise invalid(
            answer.param, "binds the answer, but tool_choice forces a call. Leave out one of them"
        )
