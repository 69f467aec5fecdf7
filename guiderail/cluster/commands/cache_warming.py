"""Fills the grammar cache from a file of chat requests, on the server's own code."""

import asyncio
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from guiderail.cluster.config.cluster_config import Config
from guiderail.deployments.ingress.routing.arms import served_name
from guiderail.deployments.preprocessor.preparation import prepare
from guiderail.errors import RequestError
from guiderail.grammar_cache.cache import GrammarCache
from guiderail.grammar_cache.compiler.pool import CompilerPool
from guiderail.grammar_cache.constraint import Constraint, ConstraintType
from guiderail.grammar_cache.records import Limits
from guiderail.grammar_cache.store import RedisStore
from guiderail.grammar_cache.token_table import TokenTable
from guiderail.parsers.checkpoint.files import CheckpointError
from guiderail.parsers.dialects.chat.decoder import decode_chat
from guiderail.parsers.dialects.client_json import parse_body
from guiderail.parsers.dialects.thinking import with_template_defaults
from guiderail.parsers.registry import load_family


@dataclass
class Report:
    compiled: int = 0
    known: int = 0
    skipped: int = 0
    failures: list[str] = field(default_factory=list)

    def summary(self) -> str:
        return (
            f"{self.compiled} compiled, {self.known} already stored, {len(self.failures)} failed; "
            f"{self.skipped} without a grammar of a chosen type"
        )


@dataclass(frozen=True)
class _Wanted:
    place: str
    table: TokenTable
    constraint: Constraint


def warm_cache(
    file: Path, config: Config, redis_url: str, types: Collection[ConstraintType]
) -> Report:
    """A line that fails is reported, and the others go on."""
    report = Report()
    wanted = {
        item.constraint.key(item.table.digest): item for item in _read(file, config, types, report)
    }
    if wanted:
        asyncio.run(_compile_all(list(wanted.values()), config, redis_url, report))
    return report


def _read(
    file: Path, config: Config, types: Collection[ConstraintType], report: Report
) -> Iterator[_Wanted]:
    family_of = cache(load_family)
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            place = f"{file}:{number}"
            try:
                generation = decode_chat(parse_body(line)).generation
                (asked,) = generation.prompts
                name = served_name(config, generation.model)
                for arm in config.routes.get(name, [name]):
                    model = config.models[arm]
                    family = family_of(model.source, model.family, model.revision)
                    prompt = with_template_defaults(asked, model.chat_template_kwargs)
                    constraint = prepare(family, prompt, model.tool_grammar).constraint
                    if constraint is not None and constraint.type in types:
                        yield _Wanted(place, family.vocabulary.table, constraint)
                    else:
                        report.skipped += 1
            except (RequestError, CheckpointError) as error:
                report.failures.append(f"{place}: {error}")


async def _compile_all(
    wanted: list[_Wanted], config: Config, redis_url: str, report: Report
) -> None:
    counted: list[str] = []
    pool = CompilerPool()
    grammars = GrammarCache(
        pool,
        redis_url,
        Limits(config.grammars.compile_timeout_s, config.grammars.compile_memory_mb),
        config.grammars.expiry_s,
        lambda _kind, name, _amount: counted.append(name),
    )
    store = RedisStore(redis_url, quiet=True)
    try:
        await pool.set_tables({item.table.digest: item.table for item in wanted})
        for item in wanted:
            counted.clear()
            try:
                key = await grammars.ensure(item.table.digest, item.constraint)
            except RequestError as error:
                report.failures.append(f"{item.place}: {error}")
                continue
            await grammars.settle()
            # A server carries on when Redis takes no writes. Here the writes are the whole point.
            if await asyncio.to_thread(store.entry, key) is None:
                report.failures.append(f"{item.place}: Redis did not keep the grammar")
            elif "compiles" in counted:
                report.compiled += 1
            else:
                report.known += 1
    finally:
        await grammars.close()
        pool.close()
        store.close()
