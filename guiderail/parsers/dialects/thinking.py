"""Whether the model thinks, how hard and for how long, decided once from every spelling.

Where spellings disagree, the one nearest to the model wins: the template's variables, then
`thinking`, then the effort.
"""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from guiderail.parsers.conversation import Conversation
from guiderail.parsers.dialects.answer_format import GenerationOptions
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.fields import first_set, invalid, quoted, read
from guiderail.parsers.dialects.sampling_fields import INT32_MAX

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_SWITCH = {
    "enabled": True,
    "disabled": False,
    "adaptive": True,
    "between_tools": True,
    "auto": None,
}
_NO_BUDGET = -1


class ThinkingObject(msgspec.Struct):
    """The spelling of Anthropic, Z.ai and Moonshot."""

    type: str | None = None
    effort: str | None = None
    budget_tokens: int | None = None
    clear_thinking: bool | None = None
    display: str | None = None


class ReasoningObject(msgspec.Struct):
    """The spelling of the Responses API and OpenRouter."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool | None = None


class OutputConfig(msgspec.Struct):
    """Anthropic's place for the effort and the answer's format."""

    effort: str | None = None
    format: Json | None = None


class TurnOptions(GenerationOptions, kw_only=True):
    """What a request may hold in every dialect that has a conversation."""

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    thinking: ThinkingObject | bool | None = None
    enable_thinking: bool | None = None
    reasoning: ReasoningObject | None = None
    reasoning_effort: str | None = None
    output_config: OutputConfig | None = None
    thinking_token_budget: int | None = None
    max_thinking_tokens: int | None = None
    thinking_budget: int | None = None
    prompt_cache_key: str | None = None


class _TemplateSwitches(msgspec.Struct):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    thinking_effort: str | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None


@dataclass(frozen=True)
class Thinking:
    on: bool | None
    effort: str | None
    budget: int | None
    template_kwargs: str
    """The client's other template variables."""


def decide_thinking(options: TurnOptions) -> Thinking:
    kwargs = options.chat_template_kwargs or {}
    template = read(kwargs, _TemplateSwitches, "chat_template_kwargs")
    thinking = _as_object(options.thinking)
    reasoning = options.reasoning or ReasoningObject()
    effort = _effort(
        {
            "chat_template_kwargs.thinking_effort": template.thinking_effort,
            "chat_template_kwargs.reasoning_effort": template.reasoning_effort,
            "thinking.effort": thinking.effort,
            "reasoning_effort": options.reasoning_effort,
            "reasoning.effort": reasoning.effort,
            "output_config.effort": (options.output_config or OutputConfig()).effort,
        }
    )
    budget = _budget(
        {
            "thinking_token_budget": options.thinking_token_budget,
            "max_thinking_tokens": options.max_thinking_tokens,
            "thinking_budget": options.thinking_budget,
            "thinking.budget_tokens": thinking.budget_tokens,
            "reasoning.max_tokens": reasoning.max_tokens,
            "chat_template_kwargs.thinking_budget": template.thinking_budget,
            "custom_params.thinking_budget": (options.custom_params or {}).get("thinking_budget"),
        }
    )
    on = first_set(
        template.thinking,
        template.enable_thinking,
        _SWITCH[thinking.type or "auto"],
        options.enable_thinking,
        reasoning.enabled,
        None if effort is None else effort != "none",
    )
    # A template reads a null variable as false, and an absent one as its default.
    variables = {
        name: value
        for name, value in ({"clear_thinking": thinking.clear_thinking} | kwargs).items()
        if value is not None and name not in _TemplateSwitches.__struct_fields__
    }
    return Thinking(on, None if effort == "none" else effort, budget, json_text(variables))


def with_template_defaults(conversation: Conversation, defaults: Json) -> Conversation:
    """A model's own `chat_template_kwargs` hold where the request is silent in every spelling."""
    if not defaults:
        return conversation
    default = decide_thinking(TurnOptions(model="", chat_template_kwargs=defaults))
    variables = json.loads(default.template_kwargs) | json.loads(conversation.template_kwargs)
    return msgspec.structs.replace(
        conversation,
        thinking=first_set(conversation.thinking, default.on),
        effort=conversation.effort or default.effort,
        template_kwargs=json_text(variables),
    )


def _as_object(thinking: ThinkingObject | bool | None) -> ThinkingObject:
    if isinstance(thinking, bool):
        return ThinkingObject("enabled" if thinking else "disabled")
    if thinking and thinking.type and thinking.type not in _SWITCH:
        raise invalid(
            "thinking.type", f"must be enabled, disabled or adaptive, not {quoted(thinking.type)}"
        )
    return thinking or ThinkingObject()


def _effort(spellings: dict[str, str | None]) -> str | None:
    efforts = {param: effort.lower() for param, effort in spellings.items() if effort}
    for param, effort in efforts.items():
        if effort not in EFFORTS:
            raise invalid(param, f"must be one of {', '.join(EFFORTS)}, not {quoted(effort)}")
    return first_set(*efforts.values())


def _budget(spellings: dict[str, Any]) -> int | None:
    budgets = {
        param: read(value, int, param) for param, value in spellings.items() if value is not None
    }
    for param, budget in budgets.items():
        if budget < _NO_BUDGET:
            raise invalid(param, "must be a number of tokens, or -1 for no budget")
    return min(
        (min(budget, INT32_MAX) for budget in budgets.values() if budget != _NO_BUDGET),
        default=None,
    )
