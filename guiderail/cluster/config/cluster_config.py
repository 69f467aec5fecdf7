"""The config file's keys and rules. `docs/configuration.md` describes each key."""

import difflib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

from pydantic import Field, ValidationError, field_validator

from guiderail.cluster.config.yaml_file import ConfigFile
from guiderail.cluster.errors import Finding, Key, SettingError
from guiderail.cluster.loopback import LOOPBACK
from guiderail.deployments.redis_urls import check_redis_url
from guiderail.deployments.settings import (
    TENANT_NAME,
    Device,
    Replicas,
    ServingSettings,
    Settings,
    engine_app,
)

LOCAL_CONFIG = Path(__file__).with_name("local.yaml")
ALL_INTERFACES = "0.0.0.0"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/@+-]{0,99}")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*?#@]+")
_SECRET_NAME = re.compile(r"(?i)SECRET|PASSWORD|(API|ACCESS)_KEY|(?<!PER)(^|_)TOKEN$")
_SET_FOR_EACH_WORKER = ("CUDA_VISIBLE_DEVICES", "RAY_ADDRESS", "VLLM_HOST_IP")
_HUB_NAMES_OR_PATHS = (("source",), ("speculative", "model"))
_WORDING = {"missing": "is required", "list_type": "should be a list, such as [a, b]"}
_WORDING |= dict.fromkeys(("model_type", "dict_type"), "should be a mapping of keys to values")
_NAME_RULE = "a name is a letter or digit, then up to 99 more of those or of . _ : / @ + -"
_TENANT_RULE = "a name is a letter or digit, then up to 63 more of those or of . _ @ + -"


class Http(Settings):
    """None leaves the choice to the command, or keeps what a running cluster has."""

    host: str | None = None
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    cors_origins: list[str] = Field(default=[])

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, given: list[str]) -> list[str]:
        origins = [origin.rstrip("/").lower() for origin in given]
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"`{origin}` is not `*` or an origin such as https://example.com")
        return origins

    @field_validator("host")
    @classmethod
    def _reachable_by_the_proxy(cls, host: str | None) -> str | None:
        # Ingress replicas bind this host too, and the proxy calls them at their node's address.
        if host not in (None, "localhost", LOOPBACK, ALL_INTERFACES):
            raise ValueError(f"must be {LOOPBACK}, or {ALL_INTERFACES} for every interface")
        return LOOPBACK if host == "localhost" else host


class FrontDeployment(Settings):
    replicas: Replicas = Replicas()

    @field_validator("replicas")
    @classmethod
    def _always_running(cls, replicas: Replicas) -> Replicas:
        if replicas.min == 0:
            raise ValueError("min must be at least 1; only models scale to zero")
        return replicas


class Config(ServingSettings):
    http: Http = Http()
    device: Device | None = None
    ingress: FrontDeployment = FrontDeployment()
    preprocessor: FrontDeployment = FrontDeployment()
    grammar_service: FrontDeployment = FrontDeployment()

    @field_validator("tenants", mode="before")
    @classmethod
    def _bare_name_has_the_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: {} if keys is None else keys for name, keys in given.items()}

    @field_validator("redis_url", "responses_redis_url")
    @classmethod
    def _is_a_redis_url(cls, url: str | None) -> str | None:
        if url:
            check_redis_url(url)
        return url or None


def load_config(path: Path | str) -> Config:
    """Raises ConfigError. Reads no model: `preflight` checks what depends on the machine."""
    file = ConfigFile(Path(path).expanduser())
    known: dict[Key, Iterable[str]] = {}
    try:
        config = Config.model_validate(_without_empty_keys(file.values, Config, (), known))
        file.refuse(_broken_rules(config))
    except ValidationError as error:
        file.refuse(_worded(error, known))
    values = config.model_dump(exclude_unset=True)
    for key, holder, absolute in _paths(values, file.path):
        holder[key[-1]] = absolute
    return Config.model_validate(values)


def report(path: Path, findings: Iterable[Finding], *, elsewhere: bool = False) -> None:
    """Prints the warnings, with those about the file's text, and raises the errors as one."""
    file = ConfigFile(path.expanduser())
    warnings = [(key, "stays text, though it looks like a ${VARIABLE}") for key in file.unexpanded]
    for key, holder, absolute in _paths(file.values, file.path):
        if elsewhere and not os.path.isabs(holder[key[-1]]):
            warnings.append((key, f"is relative, so the nodes will look in {absolute}"))
    errors: list[tuple[Key, str]] = []
    for key, message, is_error in findings:
        (errors if is_error else warnings).append((key, message))
    for warning in warnings:
        print(f"warning: {file.describe(*warning)}", file=sys.stderr)
    file.refuse(errors)


@contextmanager
def errors_located_in(path: Path) -> Iterator[None]:
    """Gives a SettingError the file and line that it is about."""
    try:
        yield
    except SettingError as error:
        ConfigFile(path.expanduser()).refuse([(error.key, error.message)])


def suggestion(name: str, known: Iterable[str]) -> str:
    names = list(known)
    if close := difflib.get_close_matches(name.lower().replace("-", "_"), names, n=1):
        return f"did you mean `{close[0]}`?"
    return f"choose from {', '.join(names)}"


def _without_empty_keys(value: Any, kind: Any, key: Key, known: dict[Key, Iterable[str]]) -> Any:
    """`routes:` with its entries commented out means the default. Notes each section's keys."""
    if not isinstance(value, dict):
        return value
    if get_origin(kind) is UnionType:  # An optional section.
        kind = get_args(kind)[0]
    known[key] = fields = getattr(kind, "model_fields", {})
    each = get_args(kind)[1] if get_origin(kind) is dict else None
    kinds = {name: fields[name].annotation if name in fields else each for name in value}
    return {
        name: _without_empty_keys(child, kinds[name], (*key, name), known)
        for name, child in value.items()
        if child is not None or name not in fields
    }


def _worded(found: ValidationError, known: dict[Key, Iterable[str]]) -> Iterator[tuple[Key, str]]:
    errors = found.errors()
    misspelt_in = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    for error in errors:
        key, message = tuple(map(str, error["loc"])), _WORDING.get(error["type"], error["msg"])
        if error["type"] == "extra_forbidden":
            yield key, f"unknown key; {suggestion(key[-1], known[key[:-1]])}"
        elif error["type"] != "missing" or error["loc"][:-1] not in misspelt_in:
            yield key, re.sub(r"^(Value error,|Input) ", "", message)


def _broken_rules(config: Config) -> Iterator[tuple[Key, str]]:
    if not config.models:
        yield ("models",), "needs at least one model"
    owners: dict[str, str] = {}
    named = {name: name for name in [*config.models, *config.routes]}
    for name, model in config.models.items():
        if not _NAME.fullmatch(name):
            yield ("models", name), _NAME_RULE
        if (owner := owners.setdefault(engine_app(name), name)) != name:
            yield ("models", name), f"would share its Serve application with `{owner}`"
        for alias in model.aliases:
            if not _NAME.fullmatch(alias.replace("*", "x")):
                yield ("models", name, "aliases"), f"`{alias}`: {_NAME_RULE} *"
            if (owner := named.setdefault(alias, name)) != name:
                yield ("models", name, "aliases"), f"`{alias}` already names `{owner}`"
        yield from _variable_faults(("models", name, "env"), model.env)
        if model.prefill:
            yield from _variable_faults(("models", name, "prefill", "env"), model.prefill.env)
        if model.handoff:
            yield ("models", name, "handoff"), "is Guiderail's to set; use prefill"
        if model.pin:
            yield ("models", name, "pin"), "is Guiderail's to set; use engine.revision"
        if "hf_token" in model.engine:
            yield (
                ("models", name, "engine", "hf_token"),
                "would show in Ray's dashboard and logs; set HF_TOKEN on the nodes instead",
            )
    for route, weights in config.routes.items():
        if not _NAME.fullmatch(route):
            yield ("routes", route), _NAME_RULE
        if route in config.models:
            yield ("routes", route), "a model already has this name"
        if not any(weights.values()):
            yield ("routes", route), "needs a model with a weight above 0"
        for arm in weights:
            if arm not in config.models:
                yield ("routes", route, arm), f"no such model; {suggestion(arm, config.models)}"
    yield from _guard_faults(config)
    yield from _tenant_faults(config, named)


def _tenant_faults(config: Config, named: dict[str, str]) -> Iterator[tuple[Key, str]]:
    """`named` gives the model or route that each name or alias stands for."""
    if config.tenants and not config.auth.keys_file:
        yield ("tenants",), "needs auth.keys_file, whose lines give each key its tenant"
    for name, tenant in config.tenants.items():
        if not TENANT_NAME.fullmatch(name):
            yield ("tenants", name), _TENANT_RULE
        for model in tenant.models or ():
            if model not in named:
                advice = suggestion(model, [*config.models, *config.routes])
                yield ("tenants", name, "models"), f"no model or route is `{model}`; {advice}"
            elif named[model] != model:
                yield ("tenants", name, "models"), f"`{model}` is an alias; list `{named[model]}`"


def _guard_faults(config: Config) -> Iterator[tuple[Key, str]]:
    for route, guard in config.guards.items():
        weights, key = config.routes.get(route), ("guards", route, "canary")
        if weights is None:
            advice = suggestion(route, config.routes) if config.routes else "add it under `routes`"
            yield key[:2], f"no such route; {advice}"
        elif guard.canary not in weights:
            yield key, f"is no arm of `{route}`; {suggestion(guard.canary, weights)}"
        elif not any(weight for arm, weight in weights.items() if arm != guard.canary):
            yield key, f"`{route}` needs another arm with a weight above 0, to take its traffic"


def _variable_faults(parent: Key, variables: dict[str, str]) -> Iterator[tuple[Key, str]]:
    for name, value in variables.items():
        key = parent if "=" in name else (*parent, name)  # `NAME=value` reads as one name.
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in value:
            yield key, "write NAME: value, with only letters, digits and _ in the name"
        elif _SECRET_NAME.search(name) or re.search(r"://[^/]*:[^/]*@", value):
            yield key, "would show in Ray's dashboard and logs; set it on the nodes instead"
        elif name.startswith("GUIDERAIL_") or name in _SET_FOR_EACH_WORKER:
            yield key, "cannot be set here: each node or worker has its own"


def _paths(values: Any, file: Path) -> Iterator[tuple[Key, Any, str]]:
    """Each one's key, the mapping that holds it, and the path as it starts at the config file."""
    folder = file.absolute().parent
    download = ("engine", "download_dir")
    in_a_model = (*_HUB_NAMES_OR_PATHS, download, ("prefill", *download), ("kv_tiers", "directory"))
    keys = [("models", name, *key) for name in values["models"] for key in in_a_model]
    for key in [*keys, ("auth", "keys_file")]:
        holder = reduce(lambda parent, name: parent.get(name) or {}, key[:-1], values)
        if not isinstance(path := holder.get(key[-1]), str) or not path:
            continue
        if key[2:] not in _HUB_NAMES_OR_PATHS or path[0] in "/~." or os.path.isdir(folder / path):
            yield key, holder, os.path.normpath(folder / os.path.expanduser(path))
