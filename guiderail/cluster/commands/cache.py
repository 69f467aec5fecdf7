"""`guiderail cache`: look into the grammar cache, fill it, or empty it."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from guiderail.cluster.errors import ClusterError
from guiderail.grammar_cache.constraint import ConstraintType

if TYPE_CHECKING:
    from guiderail.grammar_cache.store import RedisStore

app = typer.Typer(help="Look into the grammar cache, fill it, or empty it.", no_args_is_help=True)

Types = Annotated[
    list[ConstraintType] | None,
    typer.Option("--type", help="A constraint type; may be repeated. Default: all."),
]
RedisUrl = Annotated[
    str | None,
    typer.Option(
        envvar="GUIDERAIL_REDIS_URL", help="Default: that of the cluster that `up` runs here."
    ),
]


@app.command()
def stats(
    types: Types = None,
    redis_url: RedisUrl = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show what is stored, and the whole cluster's hits, misses and compiles."""
    with _connected(_redis_url(redis_url)) as store:
        counts = store.counts()
        by_type = {kind.value: store.holdings(kind) | counts[kind] for kind in _chosen(types)}
    if as_json:
        print(json.dumps(by_type, indent=2))
        return

    from guiderail.cluster.client.status import print_figures

    rows = []
    for name in next(iter(by_type.values())):
        places = 2 if name.endswith("seconds") else 0
        rows.append([name, *(f"{figures[name]:,.{places}f}" for figures in by_type.values())])
    print_figures([""], by_type, rows)


@app.command()
def warm(
    file: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="One chat request a line, as JSON.")
    ],
    types: Types = None,
    redis_url: RedisUrl = None,
    config: Annotated[
        Path | None,
        typer.Option(help="Where the models are named. Default: the local cluster's config."),
    ] = None,
) -> None:
    """Compile the grammars of these requests here, and store them for the cluster."""
    from guiderail.cluster.client.local_state import find_local_cluster
    from guiderail.cluster.commands.cache_warming import warm_cache
    from guiderail.cluster.config.cluster_config import load_config

    if config is None:
        if (cluster := find_local_cluster()) is None:
            raise ClusterError("No local cluster is running, so name its models with --config")
        config = cluster.config_path
    settings = load_config(config)
    url = _redis_url(redis_url or settings.redis_url)
    with _connected(url) as store:
        report = warm_cache(file, settings, url, _chosen(types))
        store.ping()
    print(report.summary())
    if report.failures:
        raise ClusterError("\n".join(report.failures))


@app.command()
def clear(types: Types = None, redis_url: RedisUrl = None) -> None:
    """Remove entries, refusals and counts. Engines keep what they hold in memory."""
    with _connected(_redis_url(redis_url)) as store:
        for kind in _chosen(types):
            print(f"{kind}: {store.clear(kind)} removed")


def _chosen(types: list[ConstraintType] | None) -> list[ConstraintType]:
    return [kind for kind in ConstraintType if not types or kind in types]


def _redis_url(given: str | None) -> str:
    from guiderail.cluster.client.local_state import find_local_cluster

    if given:
        return given
    cluster = find_local_cluster()
    if cluster is None:
        raise ClusterError("No local cluster is running: give --redis-url or GUIDERAIL_REDIS_URL")
    if cluster.redis_url is None:
        raise ClusterError("The local cluster runs without Redis, so it has no shared cache")
    return cluster.redis_url


@contextmanager
def _connected(url: str) -> Iterator["RedisStore"]:
    from guiderail.grammar_cache.store import RedisStore, StoreUnavailableError

    try:
        store = RedisStore(url, quiet=True)
    except ValueError:
        raise ClusterError("The Redis URL is not a redis://, rediss:// or unix:// URL") from None
    try:
        with closing(store):
            store.ping()
            yield store
    except StoreUnavailableError as error:
        raise ClusterError(f"Cannot use Redis: {error}") from None
