"""One vLLM engine behind our messages. It needs no Ray, only a running event loop."""

import hashlib
import itertools
import logging
import signal
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from msgspec.structs import replace
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.v1.engine.exceptions import EngineDeadError

from guiderail.deployments.catalog import read_family
from guiderail.deployments.claims import Claim, has_place
from guiderail.deployments.engine.config.vllm_arguments import max_running
from guiderail.deployments.engine.leases import LeaseReader, has_lapsed
from guiderail.deployments.engine.residents import Residents, Stay
from guiderail.deployments.engine.sampling_rules import SamplingRules
from guiderail.deployments.engine.startup import start_vllm
from guiderail.deployments.engine.step_counts import StepCounts
from guiderail.deployments.engine.step_watch import SLOWEST_TOKEN_S, StepWatch
from guiderail.deployments.engine.thinking_budget import BudgetKeeper
from guiderail.deployments.engine.ticker import Ticker
from guiderail.deployments.engine.turn_facts import keep_sources, turn_facts
from guiderail.deployments.engine.vllm_request import (
    packed_input,
    prompt_logprobs,
    sampling_params,
    send_prompts_packed,
    token_logprobs,
)
from guiderail.deployments.engine.vllm_version import is_grammar_failure, refuses_bias_and_min_p
from guiderail.deployments.messages import (
    Admitted,
    Declined,
    Delta,
    EngineLoad,
    EngineReply,
    EngineRequest,
    Refusal,
    count_ids,
)
from guiderail.deployments.settings import Device, EngineSettings
from guiderail.errors import RequestError, context_exceeded

logger = logging.getLogger("ray.serve")


def rank_of(conversation: str | None, ranks: int) -> int | None:
    """Each data-parallel rank has a prefix cache of its own. None leaves the choice to vLLM."""
    if ranks == 1 or conversation is None:
        return None
    return int.from_bytes(hashlib.sha256(conversation.encode()).digest()[:8]) % ranks


class EngineReplica:
    """Call `vllm_arguments.set_environment` before this module is imported."""

    stalled_after_s = 3.0
    """While one step lasts longer, new turns go elsewhere."""

    def __init__(
        self,
        model: str,
        settings: EngineSettings,
        device: Device,
        *,
        replica_id: str,
        redis_url: str | None = None,
        warm_keys: int = 0,
        stat_loggers: Sequence[Any] = (),
    ) -> None:
        self.max_queued = 0
        self._id = replica_id
        self._max_running = max_running(settings, device)
        self._ranks = settings.data_parallel
        self._pairing = settings.handoff.pairing if settings.handoff else ""
        self._leases = LeaseReader(self._pairing)
        self._held: Counter[Claim] = Counter()
        self._serials = itertools.count()
        self._counts = counts = StepCounts()
        self._family = read_family(settings)
        table = self._family.vocabulary.table
        self._table_digest = table.digest
        self._llm = start_vllm(
            model,
            settings,
            device,
            redis_url=redis_url,
            warm_keys=warm_keys,
            stat_loggers=[*stat_loggers, lambda *_: counts],
        )
        send_prompts_packed(self._llm)
        if self._llm.vllm_config.kv_transfer_config:
            keep_sources(self._llm.output_processor)
        self._started_at = time.time()
        # With data parallelism on Ray, the engines are actors and it has no processes.
        self._cores = getattr(self._llm.engine_core.resources.engine_manager, "processes", ())
        self._slowest_token_s = SLOWEST_TOKEN_S[device]
        self._steps = StepWatch(self._llm, (core.pid for core in self._cores), self._prefill_s)
        self._ticker = Ticker(self._steps.progress)
        config = self._llm.model_config
        vocab_size = config.get_vocab_size()
        self._max_model_len: int = config.max_model_len
        cache = self._llm.vllm_config.cache_config
        self._residents = Residents((cache.kv_cache_size_tokens or 0) * self._ranks)
        self._rules = SamplingRules(
            vocab_size=vocab_size,
            stop_ids=table.stop_ids,
            max_logprobs=vocab_size if config.max_logprobs == -1 else config.max_logprobs,
            speculates=refuses_bias_and_min_p(self._llm.vllm_config),
            defaults=config.get_diff_sampling_param(),
        )

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineReply, None]:
        """Admitted and then Deltas, or one Refusal. Declined may come first or in place of a Delta.

        An empty Delta goes out after five seconds with nothing to send. Closing or cancelling the
        generator frees the request's place.
        """
        if reason := self._reason_to_decline(request):
            yield Declined(self._id, reason)
            return
        # A resumed turn may come back here under the same id.
        engine_id = f"{request.request_id}-{next(self._serials)}"
        self._held[request.claim] += 1
        stay = None
        try:
            admitted, prompt = await self._admit(request)
            stay = Stay(self._residents, request)
            budget = request.thinking_budget
            keeper = budget and BudgetKeeper(self._family, budget, request.generated)
            spent = keeper and keeper.spent
            limit, cacheable = admitted.max_tokens, admitted.prompt_tokens
            collector = None if spent else await self._start(request, prompt, limit, engine_id)
            yield admitted
            while True:
                if keeper and keeper.spent:
                    await self._abort(engine_id)
                    yield keeper.close_reasoning(limit)
                    request, keeper = replace(request, generated=tuple(keeper.generated)), None
                    engine_id += "-answer"
                    prompt = await packed_input(self._llm, request)
                    collector = await self._start(request, prompt, limit, engine_id)
                if collector is None:
                    last: EngineReply = Delta(
                        [], "stop" if self._has_stopped(request) else "length"
                    )
                    break
                output = await self._ticker.next_output(collector)
                if has_lapsed(output):
                    logger.warning("Request %s did not read its lease in time", request.request_id)
                    # It has had its wait in the queue.
                    request, output = replace(request, lease=None, resumed=True), None
                    engine_id += "-alone"
                    prompt = await packed_input(self._llm, request)
                    collector = await self._start(request, prompt, limit, engine_id)
                last = self._reply(output, request, cacheable)
                if keeper and isinstance(last, Delta):
                    last = keeper.within_budget(last)
                if isinstance(last, Delta):
                    stay.wrote(last)
                if not isinstance(last, Delta) or last.finish_reason is not None:
                    break
                if last.token_ids:
                    cacheable = 0
                yield last
        except Exception as error:
            last = self._failure(error)
        finally:
            self._held -= Counter([request.claim])
            if stay:
                stay.end()
            await self._abort(engine_id)
        yield last

    def load(self) -> EngineLoad:
        counts = self._counts
        running = min(counts.running, self._in_flight)
        return EngineLoad(
            self._id,
            running,
            self._in_flight - running,
            self._max_model_len,
            counts.steps,
            counts.drafted_tokens,
            counts.accepted_tokens,
            None if self._is_dead() else self._started_at,
            self._max_running,
            self.max_queued,
            self._table_digest,
            self._residents.holdings(time.monotonic()),
            # The last step's figures stand while the engine is idle.
            counts.kv_use if self._in_flight else 0.0,
            min(counts.waiting, self._in_flight - running),
            counts.preemptions,
            dict(counts.prompt_tokens),
            self._pairing,
            time.monotonic(),
            claims=tuple(self._held.items()),
            since_step_s=self._steps.since_step_s,
            is_stalled=self._is_stalled(),
        )

    def give_up_after(self, stall_timeout_s: float) -> None:
        self._ticker.stall_s = stall_timeout_s

    def check_health(self) -> None:
        if self._llm.errored:
            raise RuntimeError("vLLM's engine, or one of its workers, has died")
        if self._ticker.stalled:
            raise RuntimeError("vLLM's engine has stopped stepping")

    async def drain(self) -> None:
        """Waits for what outlasts its requests, before a `shutdown`."""

    def shutdown(self) -> None:
        self._ticker.stop()
        self._steps.stop()
        self._llm.shutdown()

    @property
    def _in_flight(self) -> int:
        return self._held.total()

    def _reason_to_decline(self, request: EngineRequest) -> str | None:
        if self._is_dead():
            return "dead"
        if request.spared == self._id:
            return "spared"
        if request.prepared.table_digest != self._table_digest:
            return "stale"
        places = self._max_running + self.max_queued
        if not (request.resumed or has_place(request.claim, self._held, places)):
            return "full"
        return None

    async def _admit(self, request: EngineRequest) -> tuple[Admitted, dict[str, Any]]:
        """Also returns the prompt in vLLM's form."""
        self._rules.check(request)
        self._check_context(count_ids(request.prepared.prompt))
        prompt = await packed_input(self._llm, request)
        prompt_tokens = len(prompt["prompt_token_ids"]) - len(request.generated)
        self._check_context(prompt_tokens)
        limit = self._rules.turn_limit(request.sampling, self._max_model_len - prompt_tokens)
        return Admitted(self._id, prompt_tokens, limit), prompt

    async def _start(
        self, request: EngineRequest, prompt: dict[str, Any], limit: int, engine_id: str
    ) -> Any:
        """The collector of vLLM's outputs; None for a turn that is already over."""
        if len(request.generated) >= limit or self._has_stopped(request):
            return None
        params = sampling_params(request, self._rules.vllm_keywords(request, limit))
        if transfer := self._transfer_params(request):
            params.extra_args = (params.extra_args or {}) | {"kv_transfer_params": transfer}
        return await self._llm.add_request(
            engine_id,
            prompt,
            params,
            priority=-1 if request.resumed or request.generated else request.sampling.priority,
            data_parallel_rank=rank_of(request.conversation, self._ranks),
        )

    def _transfer_params(self, request: EngineRequest) -> dict[str, Any] | None:
        return self._leases.transfer_params(request)

    def _check_context(self, prompt_tokens: int) -> None:
        if prompt_tokens >= self._max_model_len:
            raise context_exceeded(self._max_model_len, prompt_tokens)

    def _has_stopped(self, request: EngineRequest) -> bool:
        generated = request.generated
        return bool(generated) and generated[-1] in self._rules.stops(request.sampling)

    def _reply(self, output: Any, request: EngineRequest, cacheable: int) -> Delta | Declined:
        if output is None:
            return self._death() if self._is_dead() else Delta([])
        completion = output.outputs[0]
        if completion.finish_reason == "abort":
            # We abort only what we no longer read, so vLLM is shutting down.
            return Declined(self._id, "dead")
        if completion.finish_reason == "error":
            # Its last tokens are those that the grammar rejected.
            return Delta([], "error")
        logprobs = None
        if request.sampling.logprobs is not None and completion.token_ids:
            logprobs = token_logprobs(completion, request.sampling.logprobs)
        cached = min(output.num_cached_tokens or 0, cacheable)
        of_prompt = None
        if request.sampling.prompt_logprobs is not None and output.prompt_logprobs:
            of_prompt = prompt_logprobs(output, request.sampling.prompt_logprobs)
        reason = completion.finish_reason
        facts = turn_facts(output) if cacheable or reason else None
        return Delta(completion.token_ids, reason, cached, logprobs, of_prompt, facts=facts)

    def _is_dead(self) -> bool:
        return bool(self._llm.errored) or self._ticker.stalled

    def _is_stalled(self) -> bool:
        return self._steps.since_step_s > self.stalled_after_s

    def _death(self) -> Declined:
        """A signal from outside is no request's doing, and a hang is mostly the hardware's."""
        from_outside = (0, -signal.SIGTERM, -signal.SIGKILL)
        killed = any(core.exitcode in from_outside for core in self._cores)
        return Declined(self._id, "dead", crashed=not (killed or self._ticker.stalled))

    def _prefill_s(self) -> float:
        in_a_step: int = self._llm.vllm_config.scheduler_config.max_num_batched_tokens
        backlog = self._residents.holdings(time.monotonic()).backlog_tokens
        return min(backlog, in_a_step) * self._slowest_token_s

    def _failure(self, error: Exception) -> EngineReply:
        if isinstance(error, RequestError):
            return Refusal.of(error)
        if isinstance(error, EngineDeadError) or self._llm.errored:
            return self._death()
        if isinstance(error, GracefulHTTPError):
            return Declined(self._id, "full")
        if is_grammar_failure(error):
            return Delta([], "error")
        if isinstance(error, VLLMClientError):
            param = getattr(error, "parameter", None) or "prompt"
            return Refusal(str(error), "custom_params" if param == "extra_args" else param)
        raise error

    async def _abort(self, engine_id: str) -> None:
        """Costs nothing for a request that has finished or never started."""
        if not self._llm.errored:
            await self._llm.abort(engine_id)
