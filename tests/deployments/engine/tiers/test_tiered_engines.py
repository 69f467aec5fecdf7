"""Real engines with `kv_tiers`, also run by `scripts/on-gpu-path`.

The tiny GLM's tokens hardly depend on its KV, so each turn's logprobs are held against
transformers' too.
"""

import asyncio
import fcntl
import itertools
import json
import random
import shutil
import signal
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import pytest_asyncio
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from guiderail.deployments.engine.core.tiers.directory import OWN_FOLDER
from guiderail.deployments.engine.core.tiers.errand import STALL_S
from guiderail.deployments.messages import unpack_ids
from guiderail.parsers.conversation import PlainPrompt
from tests.support.checkpoints import narrow_glm, tiny_k3
from tests.support.engines import ON_GPU_PATH, reference_logits, request_for, run, running_engine
from tests.support.model_files import family_of
from tests.support.tiers import DAMAGES, bytes_in, files_in, host_tiers_in_shm

pytestmark = [pytest.mark.asyncio(loop_scope="module"), *[pytest.mark.slow] * ON_GPU_PATH]

BLOCK, BLOCK_BYTES = 32, 32 * 2048
TOKENS = 10 * BLOCK + 5
ENGINE = {"max_model_len": 1024, "max_num_seqs": 4, "block_size": BLOCK}
SMALL_CACHE = {"num_gpu_blocks_override": 34}
DRAFTS = {"speculative": {"method": "mtp", "num_speculative_tokens": 2}, "grammar_drafts": True}
_seeds = itertools.count()


@contextmanager
def tiered(directory=None, source=None, engine=(), host_gb=0.05, directory_gb=1, **given):
    tiers = {"host_memory_gb": host_gb}
    if directory:
        tiers |= {"directory": str(directory), "directory_gb": directory_gb}
    arguments = ENGINE | dict(engine)
    with running_engine(source or narrow_glm(), kv_tiers=tiers, engine=arguments, **given) as one:
        yield one


def asking(ids, **sampling):
    values = {"max_tokens": 3, "logprobs": 0, "ignore_eos": True} | sampling
    return request_for(family_of(narrow_glm()), PlainPrompt(tuple(ids)), **values)


def cold(tokens=TOKENS, **sampling):
    """A prompt that no engine has seen, of few distinct tokens so that its KV is like no other."""
    draw = random.Random(next(_seeds))
    return asking(draw.choices(draw.sample(range(300, 4000), 3), k=tokens), **sampling)


def logprobs_of(turn):
    return [one.logprob for delta in turn.deltas for one in delta.logprobs or ()]


async def sources(engine, request, source=None):
    """Where a turn's prompt came from, after a check of what it wrote."""
    before = Counter(engine.load().prompt_tokens)
    turn = await run(engine, request)
    source = source or narrow_glm()
    logits = reference_logits(source, family_of(narrow_glm()), request, turn.token_ids)
    best = logits.log_softmax(dim=-1).max(dim=-1)
    assert logprobs_of(turn) == pytest.approx(best.values.tolist(), abs=1e-4)
    assert turn.token_ids == best.indices.tolist()
    counts = Counter(engine.load().prompt_tokens) - before
    assert counts.total() == turn.admitted.prompt_tokens
    cached = sum(delta.cached_tokens for delta in turn.deltas)
    assert cached == counts.total() - counts["computed"]
    assert Counter(turn.deltas[-1].facts.sources) + Counter(computed=counts["computed"]) == counts
    return counts


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def written(engine, directory, request, known=0):
    """The files of a turn's blocks, after the `known` first ones."""
    before = set(files_in(directory))
    turn = await run(engine, request)
    blocks = (turn.admitted.prompt_tokens + len(turn.token_ids) - 1) // BLOCK
    await eventually(lambda: len(set(files_in(directory)) - before) == blocks - known)
    return sorted(set(files_in(directory)) - before), turn


def kill(engine):
    cores = [psutil.Process(core.pid) for core in engine._cores]
    for process in (one for core in cores for one in (*core.children(recursive=True), core)):
        process.kill()


@dataclass
class Failover:
    directory: Path
    survivor: object
    turns: dict
    """By name, the request, files and output of a turn at the engine that was killed."""
    leaked: set


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def failover(tmp_path_factory):
    directory, before = tmp_path_factory.mktemp("kv"), host_tiers_in_shm()
    requests = {name: cold() for name in (*DAMAGES, "hung")}
    requests["salted"] = cold(cache_salt="a")
    requests["long"] = cold(28 * BLOCK - 3, max_tokens=5)
    with tiered(directory, **DRAFTS) as engine:
        turns = {
            name: (request, *await written(engine, directory, request))
            for name, request in requests.items()
        }
        ids = unpack_ids((request := cold()).prepared.prompt)
        await written(engine, directory, asking(ids[: 5 * BLOCK + 4]))
        turns["second half"] = request, *await written(engine, directory, request, known=5)
        kill(engine)
        leaked = host_tiers_in_shm() - before
    # Neither the place of the files nor the size of a batch changes the KV.
    copy = shutil.copytree(narrow_glm(), tmp_path_factory.mktemp("copy") / "model")
    with tiered(directory, copy, SMALL_CACHE | {"max_num_seqs": 2}, **DRAFTS) as survivor:
        yield Failover(directory, survivor, turns, leaked)


async def test_a_killed_engine_leaves_nothing_in_shared_memory(failover):
    assert failover.leaked == set()


async def test_a_killed_engines_conversation_is_read_by_another_and_then_kept_in_host(failover):
    request, _, turn = failover.turns["long"]
    next_turn = asking([*unpack_ids(request.prepared.prompt), *turn.token_ids, *range(400, 420)])
    counts = await sources(failover.survivor, next_turn)
    assert counts["directory"] >= 0.9 * counts.total()
    assert counts.keys() == {"directory", "computed"}
    assert (await sources(failover.survivor, next_turn))["gpu"] >= 0.9 * counts.total()

    await run(failover.survivor, cold(1000))
    again = await sources(failover.survivor, next_turn)
    assert again["host"] >= 0.8 * again.total() and not again["directory"]


@pytest.mark.parametrize("damage", DAMAGES)
async def test_damaged_files_are_computed_again_and_replaced(failover, damage):
    request, files, _ = failover.turns[damage]
    DAMAGES[damage](files)
    damaged = {path: path.read_bytes() for path in files}
    assert await sources(failover.survivor, request) == {"computed": TOKENS}
    await eventually(lambda: all(path.exists() for path in files))
    assert not any(path.read_bytes() == content for path, content in damaged.items())


async def test_the_blocks_before_a_damaged_one_are_still_used(failover):
    request, files, _ = failover.turns["second half"]
    DAMAGES["zeroed"](files)
    assert 4 * BLOCK <= (await sources(failover.survivor, request))["directory"] <= 5 * BLOCK


async def test_a_salt_keeps_its_blocks_to_itself(failover):
    request, _, _ = failover.turns["salted"]
    ids = unpack_ids(request.prepared.prompt)
    for stranger in (asking(ids), asking(ids, cache_salt="b")):
        assert await sources(failover.survivor, stranger) == {"computed": TOKENS}
    assert (await sources(failover.survivor, request))["directory"] >= 9 * BLOCK


@contextmanager
def hanging(paths):
    """Another process's `open` waits while this one has a lease on the file."""
    handler = signal.signal(signal.SIGIO, signal.SIG_IGN)
    files = [path.open("r+b") for path in paths]
    try:
        for file in files:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield
    finally:
        for file in files:
            file.close()
        signal.signal(signal.SIGIO, handler)


@pytest.mark.slow
async def test_a_directory_that_hangs_costs_a_bounded_wait_and_is_used_again_after(failover):
    request, files, _ = failover.turns["hung"]
    with hanging([*files, failover.directory / OWN_FOLDER / "ledger"]):
        async with asyncio.timeout(40):  # The kernel ends a lease after 45 s.
            assert await sources(failover.survivor, request) == {"computed": TOKENS}
            await asyncio.sleep(STALL_S + 1)
            assert await sources(failover.survivor, cold()) == {"computed": TOKENS}
    await asyncio.sleep(1)
    await written(failover.survivor, failover.directory, cold())


@pytest.mark.slow
async def test_other_weights_in_the_same_folder_and_other_settings_use_nothing(tmp_path):
    model, directory, request = tmp_path / "model", tmp_path / "kv", cold()
    shutil.copytree(narrow_glm(), model)
    with tiered(directory, model) as engine:
        await written(engine, directory, request)

    with tiered(directory, model, {"hf_overrides": {"rms_norm_eps": 0.1}}) as engine:
        await written(engine, directory, request)
        assert engine.load().prompt_tokens["computed"] == TOKENS

    weights = load_file(model / "model.safetensors")
    save_file(
        {k: -v if "proj" in k else v for k, v in weights.items()}, model / "model.safetensors"
    )
    with tiered(directory, model) as engine:
        assert await sources(engine, request, model) == {"computed": TOKENS}


@pytest.mark.slow
async def test_two_engines_stay_under_the_size_and_keep_a_conversation_that_goes_on(tmp_path):
    limit, lasting = 60 * BLOCK_BYTES, cold()
    options = {"directory": tmp_path, "directory_gb": limit / 1e9}
    # The second's host memory holds 6 blocks of the 10.
    with tiered(**options) as first, tiered(**options, host_gb=6.5 * BLOCK_BYTES / 1e9) as second:
        for _ in range(25):
            await asyncio.gather(run(first, cold(3 * BLOCK)), run(second, cold(3 * BLOCK)))
            await run(first, lasting)
            await asyncio.sleep(0.1)
            assert bytes_in(tmp_path) <= limit
        assert bytes_in(tmp_path) > limit / 2
        assert (await sources(second, lasting))["directory"] == 6 * BLOCK


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "has_directory"),
    [
        ({}, False),
        ({"tensor_parallel": 2}, False),
        ({"tensor_parallel": 2}, True),
        ({"data_parallel": 2}, True),
    ],
    ids=["host", "tensor-host", "tensor-directory", "data-directory"],
)
async def test_what_leaves_the_gpus_comes_back_and_a_kill_leaks_nothing(
    tmp_path, shape, has_directory
):
    if shape and ON_GPU_PATH:
        pytest.skip("needs two devices")
    before, request = host_tiers_in_shm(), cold()
    # With a directory, host memory is too small to keep the turn beside the one that follows.
    host_gb = shape.get("data_parallel", 1) * 32 * BLOCK_BYTES / 1e9 if has_directory else 0.05
    dense = tiny_k3(narrow_glm())  # A CPU cannot run experts on several ranks.
    with tiered(has_directory and tmp_path, dense, SMALL_CACHE, host_gb, **shape) as engine:
        for one in (request, cold(1000), cold(1000)):
            await run(engine, replace(one, conversation="on one rank"))
        counts = await sources(engine, replace(request, conversation="on one rank"), dense)
        assert counts["directory" if has_directory else "host"] == 10 * BLOCK
        kill(engine)
        assert host_tiers_in_shm() <= before


@pytest.mark.slow
async def test_an_engine_that_is_killed_as_it_starts_leaves_nothing_in_shared_memory(tmp_path):
    before, seen, has_ended = host_tiers_in_shm(), set(), threading.Event()
    others = set(psutil.Process().children())

    def kill_once_its_memory_has_a_name():
        while not has_ended.wait(0.001) and not any(one.suffix == ".mmap" for one in seen):
            seen.update(host_tiers_in_shm() - before)
        for child in set(psutil.Process().children()) - others:
            with suppress(psutil.NoSuchProcess):
                if "resource_tracker" not in " ".join(child.cmdline()):
                    child.kill()

    killer = threading.Thread(target=kill_once_its_memory_has_a_name)
    killer.start()
    try:
        with pytest.raises(RuntimeError), tiered(tmp_path, host_gb=0.5):
            pass
    finally:
        has_ended.set()
        killer.join()
    assert seen and host_tiers_in_shm() <= before


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU_PATH, reason="runs vLLM's CPU kernels for the recurrent layers")
async def test_a_model_with_recurrent_layers_goes_on_from_its_stored_state(tmp_path):
    """Its cache has groups of two kinds, as Kimi K3's has."""
    import torch
    from transformers import Lfm2Config, Lfm2ForCausalLM

    model = shutil.copytree(narrow_glm(), tmp_path / "model")
    own = json.loads((model / "config.json").read_text())
    config = Lfm2Config(
        **{name: own[name] for name in ("vocab_size", "eos_token_id", "num_attention_heads")},
        **dict.fromkeys(("hidden_size", "conv_dim", "block_dim"), 256),
        intermediate_size=256,
        num_hidden_layers=3,
        num_key_value_heads=2,
        layer_types=["conv", "full_attention", "conv"],
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    Lfm2ForCausalLM(config).save_pretrained(model)

    # vLLM's logprobs for this model are not transformers' even with nothing cached.
    request = cold()
    with running_engine(model, engine=ENGINE) as plain:
        expected = await run(plain, request)
    with tiered(tmp_path, model) as engine:
        await run(engine, request)
        await eventually(lambda: len(files_in(tmp_path)) >= 12)  # 10 blocks, and 2 states
        kill(engine)
    with tiered(tmp_path, model) as engine:
        turn = await run(engine, request)
        assert engine.load().prompt_tokens["directory"] == 10 * BLOCK
    assert turn.token_ids == expected.token_ids
    assert logprobs_of(turn) == pytest.approx(logprobs_of(expected), abs=1e-4)
