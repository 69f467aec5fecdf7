"""Whether the model thinks, how hard and for how long, decided once from every spelling.

Where spellings disagree, the one nearest to the model wins: the template's variables, then
`thinking`, then the effort.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from guiderail.parsers import history
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.dialects.answer_format import GenerationOptions
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.fields import first_set, invalid, quoted, read, unsupported
from guiderail.parsers.dialects.sampling_fields import INT32_MAX

EFFORTS = ("none", *history.EFFORTS)

_SWITCH = {
    "enabled": True,
    "disabled": False,
    "adaptive": True,
    "between_tools": True,
    "auto": None,
}
_NO_BUDGET = -1
_ALL_TURNS = -1


class ThinkingObject(msgspec.Struct):
    """The spelling of Anthropic, Z.ai and Moonshot."""

    type: str | None = None
    effort: str | None = None
    budget_tokens: int | None = None
    clear_thinking: bool | None = None
    display: str | None = None
    keep: Literal["all", "interleaved"] | None = None


class ReasoningObject(msgspec.Struct):
    """The spelling of the Responses API and OpenRouter."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class KeptTurns(msgspec.Struct):
    type: str
    value: int = 1


class ContextEdit(msgspec.Struct):
    """Only the type `clear_thinking_20251015` is served."""

    type: str
    keep: Literal["all"] | KeptTurns | None = None


class ContextManagement(msgspec.Struct):
    edits: list[ContextEdit] | None = None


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
    clear_thinking: bool | None = None
    preserve_thinking: bool | None = None
    reasoning_history: Literal["disabled", "interleaved", "preserved"] | None = None
    context_management: ContextManagement | list[ContextEdit] | None = None
    verbosity: str | None = None
    prompt_cache_key: str | None = None


class _TemplateSwitches(msgspec.Struct):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    thinking_effort: str | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    clear_thinking: bool | None = None
    preserve_thinking: bool | None = None


@dataclass(frozen=True)
class Thinking:
    on: bool | None
    effort: str | None
    budget: int | None
    template_kwargs: str
    """The client's other template variables."""
    kept_turns: int | None = None
    """How many of the last turns keep their reasoning, where a request sets a limit."""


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
        for name, value in kwargs.items()
        if value is not None and name not in _TemplateSwitches.__struct_fields__
    }
    kept = _kept_turns(options, template, thinking, reasoning)
    if kept is not None:
        variables["clear_thinking"] = kept == 0
    kept = None if kept == _ALL_TURNS else kept
    return Thinking(on, None if effort == "none" else effort, budget, json_text(variables), kept)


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


def _kept_turns(
    options: TurnOptions,
    template: _TemplateSwitches,
    thinking: ThinkingObject,
    reasoning: ReasoningObject,
) -> int | None:
    """None leaves it to the model's own format."""
    edited = _edited_turns(options.context_management)
    keeps_all = first_set(
        None if template.clear_thinking is None else not template.clear_thinking,
        template.preserve_thinking,
        None if thinking.clear_thinking is None else not thinking.clear_thinking,
        thinking.keep and thinking.keep == "all",
        None if options.clear_thinking is None else not options.clear_thinking,
        options.preserve_thinking,
        options.reasoning_history and options.reasoning_history == "preserved",
        None if reasoning.context in (None, "auto") else reasoning.context == "all_turns",
    )
    return edited if keeps_all is None else _ALL_TURNS if keeps_all else 0


def _edited_turns(sent: ContextManagement | list[ContextEdit] | None) -> int | None:
    edits, inner = (sent.edits, ".edits") if isinstance(sent, ContextManagement) else (sent, "")
    turns = None
    for index, edit in enumerate(edits or ()):
        if not edit.type.startswith("clear_thinking_"):
            param = f"context_management{inner}[{index}].type"
            raise unsupported(param, f"the edit {quoted(edit.type)}")
        keep = KeptTurns("all") if edit.keep == "all" else edit.keep or KeptTurns("thinking_turns")
        turns = _ALL_TURNS if keep.type == "all" else max(keep.value, 0)
    return turns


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
    efforts = {param: "max" if effort == "ultra" else effort for param, effort in efforts.items()}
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
    bounds = [min(budget, INT32_MAX) for budget in budgets.values() if budget != _NO_BUDGET]
    return min(bounds, default=None)
