"""The parts of the config that deployments read. `docs/configuration.md` describes each key."""

import hashlib
import json
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from guiderail.parsers.family import GrammarLevel

FRONT_APP = "guiderail"
ENGINE_DEPLOYMENT = "Engine"
REDIS_URL_VARIABLE = "GUIDERAIL_REDIS_URL"
RESPONSES_REDIS_URL_VARIABLE = "GUIDERAIL_RESPONSES_REDIS_URL"
API_KEYS_VARIABLE = "GUIDERAIL_API_KEYS"
OPERATOR_KEY_VARIABLE = "GUIDERAIL_OPERATOR_KEY"
"""`up` makes one, so that the commands see every tenant whatever the keys file holds."""

TENANT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@+-]{0,63}")
NO_TENANT = "(none)"
"""Stands for the keys that have no tenant, in usage and metrics."""
STALL_TIMEOUT_S = 20

Device = Literal["cpu", "gpu"]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Gigabytes = Annotated[float, Field(gt=0, le=1e9, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Rate = Annotated[float, Field(ge=0, lt=1)]


def prefill_pool(model: str) -> str:
    """A model's own pool has the model's name, in which there is no space."""
    return f"{model} prefill"


def engine_app(model: str) -> str:
    """The name of the Serve application that holds a model's pool, or its `prefill_pool`."""
    name, _, kind = model.partition(" ")
    return f"{kind or 'model'}-{name.replace('/', '--')}"


def redis_url_on_node(configured: str | None, variable: str = REDIS_URL_VARIABLE) -> str | None:
    """A URL in the node's environment keeps its password out of the Serve config."""
    return configured or os.environ.get(variable) or None


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Replicas(Settings):
    min: Count = 1
    max: Positive = 1
    target_requests: Positive | None = None
    """Running and queued requests per replica, above which the deployment grows."""
    upscale_delay_s: Seconds | None = None
    downscale_delay_s: Seconds | None = None

    @model_validator(mode="before")
    @classmethod
    def _max_follows_min(cls, given: Any) -> Any:
        if isinstance(given, dict) and "max" not in given and given.get("min") not in (0, "0"):
            return given | {"max": given.get("min", 1)}
        return given

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class Pin(Settings):
    """A model's files as `apply` found them."""

    small_files: str
    weights: str
    """A folder's digest, or the hub's commit."""


class KvTiers(Settings):
    """Where KV is kept beyond the GPUs."""

    host_memory_gb: Gigabytes
    """For each replica. What the directory gives and takes also passes through it."""
    directory: Annotated[str, Field(min_length=1)] | None = None
    directory_gb: Gigabytes | None = None
    """For all the replicas together."""

    @model_validator(mode="after")
    def _directory_is_bounded(self) -> Self:
        if (self.directory is None) != (self.directory_gb is None):
            raise ValueError("give both `directory` and `directory_gb`, or neither")
        return self

    @property
    def host_bytes(self) -> int:
        return int(self.host_memory_gb * 1e9)

    @property
    def directory_bytes(self) -> int:
        return int((self.directory_gb or 0) * 1e9)


class Prefill(Settings):
    """A pool that computes long prompts for a model's own. None takes the model's value."""

    replicas: Replicas = Replicas()
    min_new_tokens: Positive = 8192
    max_queued: Count = 4
    timeout_s: Seconds = 45
    """How long a turn waits for prefillers before its decoder does the work.

    Its headers wait too, and many proxies give up on those after a minute.
    """
    lease_s: Annotated[int, Field(ge=2, le=600)] = 30
    """How long a prefiller keeps a turn's KV for the decoder to read."""
    tensor_parallel: Positive | None = None
    pipeline_parallel: Positive | None = None
    data_parallel: Positive | None = None
    expert_parallel: bool | None = None
    gpus_per_node: Positive | None = None
    node_labels: dict[str, str] | None = None
    engine: dict[str, Any] = {}
    env: dict[str, str] = {}


class Handoff(Settings):
    """A pool's part in its model's `prefill`."""

    role: Literal["prefill", "decode"]
    lease_s: int
    pairing: str
    """Equal for pools that compute the same KV, which during a rollout they may not."""


class EngineSettings(Settings):
    """The keys of a model whose change reloads it."""

    source: Annotated[str, Field(min_length=1)]
    family: str | None = None
    tensor_parallel: Positive = 1
    pipeline_parallel: Positive = 1
    data_parallel: Positive = 1
    expert_parallel: bool = False
    gpus_per_node: Positive = 8
    """A replica that needs more GPUs than this spans nodes."""
    node_labels: dict[str, str] = {}
    speculative: dict[str, Any] | None = None
    grammar_drafts: bool = False
    trust_remote_code: bool = False
    kv_tiers: KvTiers | None = None
    engine: dict[str, Any] = {}
    env: dict[str, str] = {}
    """Variables for the processes of the model's engines."""
    pin: Pin | None = None
    handoff: Handoff | None = None

    @property
    def revision(self) -> str | None:
        """Of a model on the hub."""
        return self.pin.weights if self.pin else self.engine.get("revision")


class ModelSettings(EngineSettings):
    aliases: list[str] = []
    """More names for the model, in which `*` stands for any text."""
    chat_template_kwargs: dict[str, Any] = {}
    """Defaults, which a request overrides."""
    replicas: Replicas = Replicas()
    max_queued: Count = 64
    tool_grammar: GrammarLevel = "full"
    max_thinking_tokens: Count | None = None
    wake_timeout_s: Seconds = 300
    """How long a request waits for a replica to start, or to replace a dead one."""
    stall_timeout_s: Annotated[float, Field(ge=5, allow_inf_nan=False)] = STALL_TIMEOUT_S
    """An engine whose step shows no work for this long is replaced."""
    spare_replica: bool = True
    """Whether one replica is kept from the turns that were on an engine when it crashed."""
    drain_timeout_s: Seconds = 1800
    """How long a stopping replica may take to finish its streams."""
    rdma: dict[str, Positive] = {}
    """Kubernetes resources that each of the model's pods asks for, such as `rdma/ib`."""
    prefill: Prefill | None = None

    def fingerprint(self) -> str:
        """Of its files and of each setting that may change its answers: its revision as an arm."""
        in_place = {"chat_template_kwargs", "tool_grammar", "max_thinking_tokens"}
        keys = {*EngineSettings.model_fields, *in_place}
        given = self.model_dump(mode="json", include=keys, exclude_defaults=True)
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:12]


class GrammarSettings(Settings):
    compile_timeout_s: Seconds = 30
    compile_memory_mb: Positive = 4096
    expiry_s: Seconds = 7 * 24 * 3600
    warm_keys: Count = 64


class AuthSettings(Settings):
    keys_file: str | None = None
    allow_anonymous: bool = False


class Quotas(Settings):
    """Over all ingresses."""

    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    concurrent: Positive | None = None


class TenantSettings(Settings):
    share: Annotated[float, Field(ge=0.001, le=1e6)] = 1
    """Its weight when a pool is full."""
    priority: Literal["interactive", "batch"] = "interactive"
    models: list[str] | None = None
    """The models and routes that it may name. None is all."""
    limits: Quotas = Quotas()
    admin: bool = False

    def among(self, names: list[str]) -> list[str]:
        return [name for name in names if self.models is None or name in self.models]


_PLAIN_TENANT = TenantSettings()


class Guard(Settings):
    """A rate that is left out is not watched."""

    canary: str
    max_error_rate: Rate | None = None
    max_misfit_rate: Rate | None = None
    min_conversations: Positive = 50

    @model_validator(mode="after")
    def _watches_something(self) -> Self:
        if self.max_error_rate is None and self.max_misfit_rate is None:
            raise ValueError("give `max_error_rate`, `max_misfit_rate` or both")
        return self


class Tracing(Settings):
    otlp_endpoint: str | None = None

    @field_validator("otlp_endpoint")
    @classmethod
    def _is_an_http_url(cls, url: str | None) -> str | None:
        if url and "@" in url:
            raise ValueError(
                "would show its password in Ray's dashboard and logs; "
                "set OTEL_EXPORTER_OTLP_HEADERS on the nodes instead"
            )
        if url and not re.fullmatch(r"https?://(\[[\w:.]+\]|[\w.-]+)(:\d{1,5})?(/[^\s?#]*)?", url):
            raise ValueError("should be a collector's OTLP/HTTP URL, such as http://127.0.0.1:4318")
        return url or None


class ServingSettings(Settings):
    """The top-level keys of the config that the front deployments read."""

    models: dict[str, ModelSettings]
    routes: dict[str, dict[str, Weight]] = {}
    guards: dict[str, Guard] = {}
    """By route."""
    tracing: Tracing = Tracing()
    redis_url: str | None = None
    responses_redis_url: str | None = None
    grammars: GrammarSettings = GrammarSettings()
    auth: AuthSettings = AuthSettings()
    tenants: dict[str, TenantSettings] = {}
    response_expiry_s: Seconds = 24 * 3600
    slow_reader_timeout_s: Seconds = 60
    silent_engine_timeout_s: Annotated[float, Field(ge=10, allow_inf_nan=False)] = 30
    """A stream whose replica sends nothing for this long goes on at another."""

    def tenant(self, name: str | None) -> TenantSettings:
        """The defaults for no tenant, and for one that only the keys file names."""
        return self.tenants.get(name or "", _PLAIN_TENANT)

    def names_for(self, tenant: str | None) -> list[str]:
        """The models and routes that it may name."""
        return self.tenant(tenant).among([*self.models, *self.routes])

    def responses_redis_url_on_node(self) -> str | None:
        own = redis_url_on_node(self.responses_redis_url, RESPONSES_REDIS_URL_VARIABLE)
        return own or redis_url_on_node(self.redis_url)


class FrontSettings(ServingSettings):
    """The `user_config` of the ingress, the preprocessor and the grammar service.

    Serve applies a change to it in place, so adding a model or moving a weight drops no stream.
    """

    keys_required: bool = False
    """The API listens beyond loopback: an ingress that finds no keys must refuse everybody."""
    cors_origins: list[str] = []
    applied: str = ""
    """When a config with guards was applied or rendered. Each time, they start afresh."""
