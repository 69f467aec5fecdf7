"""Puts a dialect's messages and tools together into a Generation, under the rules they share."""

import hashlib
from collections.abc import Mapping, Sequence

from guiderail import limits
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Conversation, Message
from guiderail.parsers.dialects.answer_format import UNSUPPORTED as UNSUPPORTED_OPTIONS
from guiderail.parsers.dialects.answer_format import answer_format
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.fields import Neutral, invalid, quoted
from guiderail.parsers.dialects.generation import Generation
from guiderail.parsers.dialects.sampling_fields import settle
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
}


def turn(
    options: TurnOptions,
    messages: Sequence[Message],
    offer: Offer,
    *,
    own_formats: Mapping[str, Json | None] | None = None,
    prompt_param: str = "messages",
    user: str | None = None,
) -> Generation:
    sampling, stop = settle(options)
    answer = answer_format(options, own_formats or {})
    thinking = decide_thinking(options)
    if not messages:
        raise invalid(prompt_param, "must hold at least one message")
    conversation = Conversation(
        messages=tuple(messages),
        tools=offer.tools,
        tool_choice=offer.mode,
        named_tool=offer.named,
        allowed_tools=offer.allowed,
        parallel_tool_calls=offer.parallel and options.parallel_tool_calls is not False,
        answer=answer,
        thinking=thinking.on,
        effort=thinking.effort,
        template_kwargs=thinking.template_kwargs,
    )
    offered = {tool.name for tool in conversation.offered_tools}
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
        thinking_budget=thinking.budget,
        user=options.user or user,
        prompt_param=prompt_param,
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
