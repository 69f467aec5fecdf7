"""`guiderail connect`: a coding agent's own settings, for a model of the live cluster."""

import json
import os
import shlex

from guiderail.cluster.client.dashboard import connect
from guiderail.cluster.client.status import api_key, ask_api
from guiderail.cluster.errors import ClusterError
from guiderail.deployments.settings import FRONT_APP

KEY_VARIABLE = "GUIDERAIL_API_KEY"
_MOST_OUTPUT_TOKENS = 32_000


def agent_settings(agent: str, url: str | None, model: str | None) -> tuple[str, str]:
    """The settings, and what to do with them. They name the key's variable and never the key."""
    key = os.environ.get(KEY_VARIABLE)
    if url is None:
        dashboard = connect(None, None)
        assert dashboard.local
        url = dashboard.local.url
        key = key or api_key(dashboard, dashboard.serve_details()["applications"].get(FRONT_APP))
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    cards = ask_api(url, "/v1/models", key, KEY_VARIABLE)["data"]
    contexts = {card["id"]: card.get("max_model_len") for card in cards}
    model = model or next(iter(contexts))
    if model not in contexts:
        raise ClusterError(f"No model is named {model!r}. Served: {', '.join(contexts)}")
    if not (context := contexts[model]):
        raise ClusterError(f"{model} has no replica to tell its context. A request wakes it.")
    write, advice = _AGENTS[agent]
    if key:
        advice += f" Set {KEY_VARIABLE} to your API key first."
    return write(url, model, context, bool(key)), advice


def _output_tokens(context: int) -> int:
    """Agents keep this much of the context free, and compact when the rest is full."""
    return min(_MOST_OUTPUT_TOKENS, context // 4)


def _claude(url: str, model: str, context: int, has_key: bool) -> str:
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_MODEL": model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": model for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_output_tokens(context)),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    key = f'"${KEY_VARIABLE}"' if has_key else "none"
    return "\n".join([*lines, f"export ANTHROPIC_API_KEY={key}"])


def _codex(url: str, model: str, context: int, has_key: bool) -> str:
    lines = [
        f"model = {json.dumps(model)}",
        'model_provider = "guiderail"',
        f"model_context_window = {context}",
        "",
        "[model_providers.guiderail]",
        'name = "Guiderail"',
        f"base_url = {json.dumps(f'{url}/v1')}",
        'wire_api = "responses"',
    ]
    return "\n".join([*lines, f'env_key = "{KEY_VARIABLE}"'] if has_key else lines)


def _opencode(url: str, model: str, context: int, has_key: bool) -> str:
    card = {
        "limit": {"context": context, "output": _output_tokens(context)},
        "modalities": {"input": ["text", "image"], "output": ["text"]},
        # Unlike the other agents, it does not itself ask that earlier reasoning be kept.
        "options": {"chat_template_kwargs": {"clear_thinking": False}},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Guiderail",
        "options": {"baseURL": f"{url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}" if has_key else ""},
        "models": {model: card},
    }
    return json.dumps(
        {"model": f"guiderail/{model}", "provider": {"guiderail": provider}}, indent=2
    )


_AGENTS = {
    "claude": (_claude, "Run these lines in the shell that starts `claude`."),
    "codex": (_codex, "Merge this into ~/.codex/config.toml."),
    "opencode": (_opencode, "Save this as opencode.json, or in the file of $OPENCODE_CONFIG."),
}
