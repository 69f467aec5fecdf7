"""The `guiderail` command. Each subcommand imports what it needs, so that all start quickly."""

import json
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from guiderail import versions
from guiderail.cluster.commands import cache as cache_commands
from guiderail.cluster.errors import ClusterError, ConfigError

app = typer.Typer(
    help="Tool calls that always parse, from a Ray Serve cluster of vLLM replicas.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(cache_commands.app, name="cache")

ConfigPath = Annotated[Path, typer.Argument(help="A YAML or JSON config file.")]
Address = Annotated[
    str | None,
    typer.Option(help="The Ray dashboard's URL. Default: the cluster that `up` runs here."),
]
Url = Annotated[str | None, typer.Option(help="The API's URL. Default: on the dashboard's host.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")]
Token = Annotated[
    str | None,
    typer.Option(envvar="RAY_AUTH_TOKEN", help="Ray's token, for a cluster given by --address."),
]


class Agent(StrEnum):
    CLAUDE = "claude"
    CODEX = "codex"
    OPENCODE = "opencode"


class Target(StrEnum):
    SERVE = "serve"
    RAYSERVICE = "rayservice"
    BUDGETS = "budgets"


def _print_versions(asked: bool) -> None:
    if asked:
        for name, version in versions().items():
            print(name, version or "is not installed")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_versions, help="Show versions, and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def up(
    config: Annotated[
        Path | None, typer.Argument(help="Default: one small model that runs on a CPU.")
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Overrides http.port.")] = None,
) -> None:
    """Run a cluster on this machine, until interrupted."""
    from guiderail.cluster.config.cluster_config import LOCAL_CONFIG
    from guiderail.cluster.local.launcher import run_local_cluster

    run_local_cluster(config or LOCAL_CONFIG, port)


@app.command()
def check(
    config: ConfigPath,
    address: Address = None,
    token: Token = None,
    target: Annotated[Target | None, typer.Option("--as", help="Check it for `render`.")] = None,
) -> None:
    """Find a config's faults, and show what `apply` would change on a cluster that runs."""
    from guiderail.cluster.client.dashboard import connect
    from guiderail.cluster.client.local_state import find_local_cluster
    from guiderail.cluster.commands.check import check_config
    from guiderail.cluster.commands.render import render_config

    if target:
        render_config(config, as_ray_service=target is not Target.SERVE)
        print("No faults.")
    else:
        has_cluster = address or find_local_cluster()
        print(check_config(config, connect(address, token) if has_cluster else None))


@app.command()
def apply(
    config: ConfigPath,
    address: Address = None,
    token: Token = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the result.")] = 3600,
) -> None:
    """Deploy a config to a running cluster, and wait for the result."""
    from guiderail.cluster.client.apply import apply_config
    from guiderail.cluster.client.dashboard import connect

    # A change that is half made must be taken back, also when the terminal goes away.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    apply_config(config, connect(address, token), timeout)


@app.command()
def status(
    address: Address = None, token: Token = None, url: Url = None, as_json: AsJson = False
) -> None:
    """Show models, replicas, load, route arms and the grammar cache."""
    from guiderail.cluster.client.dashboard import connect
    from guiderail.cluster.client.status import collect_status, print_status

    print_status(collect_status(connect(address, token), url), as_json=as_json)


@app.command()
def usage(
    address: Address = None, token: Token = None, url: Url = None, as_json: AsJson = False
) -> None:
    """Show requests and tokens by tenant and model."""
    from guiderail.cluster.client.status import ask_cluster
    from guiderail.cluster.client.usage import print_usage

    print_usage(ask_cluster(address, token, url, "/usage"), as_json=as_json)


@app.command("connect")
def connect_agent(
    agent: Agent,
    model: Annotated[
        str | None, typer.Option(help="A model or a route. Default: the first.")
    ] = None,
    url: Url = None,
) -> None:
    """Print a coding agent's settings for a cluster that runs."""
    from guiderail.cluster.commands.connect import agent_settings

    settings, advice = agent_settings(agent, url, model)
    print(settings)
    print(advice, file=sys.stderr)


@app.command()
def explain(
    request: Annotated[str, typer.Argument(help="Its x-request-id, or its response's id.")],
    tenant: Annotated[str | None, typer.Option(help="If several have sent that id.")] = None,
    address: Address = None,
    token: Token = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Draw a request's record as a timeline."""
    from guiderail.cluster.client.explain import explained
    from guiderail.cluster.client.status import ask_cluster

    path = f"/records/{_in_url(request)}{f'?tenant={_in_url(tenant)}' if tenant else ''}"
    record = ask_cluster(address, token, url, path)
    print(json.dumps(record, indent=2) if as_json else explained(record))


@app.command()
def compare(
    route: str,
    html: Annotated[Path | None, typer.Option(help="Also write a page with plots.")] = None,
    address: Address = None,
    token: Token = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show a route's arms side by side, and the winner if there is one."""
    from guiderail.cluster.client.compare import print_comparison, write_page
    from guiderail.cluster.client.status import ask_cluster

    report = ask_cluster(address, token, url, f"/compare/{_in_url(route)}")
    if html:
        write_page(report, html)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_comparison(report)


def _in_url(name: str) -> str:
    return quote(name, safe="", errors="replace")


@app.command()
def render(
    config: ConfigPath,
    target: Annotated[Target, typer.Option("--as", help="What to write.")] = Target.SERVE,
    previous: Annotated[
        Path | None,
        typer.Option(help="The RayService last applied. Keeps its cluster, or says why it cannot."),
    ] = None,
) -> None:
    """Write a config's Ray Serve config, its KubeRay RayService, or its disruption budgets."""
    from guiderail.cluster.commands.render import render_budgets, render_config

    as_ray_service = target is Target.RAYSERVICE
    if previous and not as_ray_service:
        raise ClusterError("--previous goes with --as rayservice")
    if target is Target.BUDGETS:
        sys.stdout.write(render_budgets(config))
    else:
        sys.stdout.write(render_config(config, as_ray_service=as_ray_service, previous=previous))


@app.command()
def replay(
    family: Annotated[str, typer.Option(help="glm47, kimi_k3 or chatml.")],
    model: Annotated[str, typer.Option(help="A folder or a hub name. No weights are read.")],
    chunk: Annotated[
        int | None, typer.Option(min=1, help="Stream this many tokens at a time.")
    ] = None,
) -> None:
    """Show what the server would do with a request and a model's raw text.

    One JSON line in, one out.
    """
    from guiderail.cluster.commands.replay import replay as replay_lines
    from guiderail.parsers.checkpoint.files import CheckpointError

    # Bytes, so that neither the locale nor a line separator inside a string changes a line.
    lines = (line.decode("utf-8-sig", "surrogateescape") for line in sys.stdin.buffer)
    try:
        for reply in replay_lines(family, model, chunk, lines):
            sys.stdout.buffer.write(reply.rstrip("\n").encode("utf-8", "backslashreplace") + b"\n")
            sys.stdout.buffer.flush()
    except CheckpointError as error:
        raise ClusterError(str(error)) from None


def main() -> None:
    try:
        app()
    except ClusterError as error:
        faults = str(error).splitlines() if isinstance(error, ConfigError) else [error]
        print(*(f"error: {fault}" for fault in faults), sep="\n", file=sys.stderr)
        sys.exit(1)
