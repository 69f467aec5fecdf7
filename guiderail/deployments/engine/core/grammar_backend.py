"""vLLM's structured-output backend, on our vocabulary and the cluster's grammar cache."""

from typing import Any

import msgspec
import xgrammar
from vllm.v1.structured_output.backend_types import StructuredOutputBackend
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from guiderail.deployments.engine.core.bounded_matcher import BoundedMatcher, StepCost
from guiderail.deployments.engine.core.grammar_order import GrammarOrder
from guiderail.deployments.engine.core.request_masks import GrammarMemory, MaskKit, RequestMasks
from guiderail.grammar_cache.loader import GrammarLoader

_orders = msgspec.json.Decoder(GrammarOrder)


class _Grammar(XgrammarGrammar):
    masks: RequestMasks

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self.masks.note(tokens)
        return bool(super().accept_tokens(request_id, tokens))


class CachedGrammarBackend(StructuredOutputBackend):
    def __init__(self, vllm_config: Any, loader: GrammarLoader) -> None:
        vocab_size = vllm_config.model_config.get_vocab_size()
        super().__init__(vllm_config, tokenizer=None, vocab_size=vocab_size)
        self._loader = loader
        self._timed_out: set[int] = set()
        self.step_cost = StepCost()
        self._kit = MaskKit.of(loader.table)

    def compile_grammar(
        self, request_type: Any, grammar_spec: str, stop_token_ids: set[int] | None = None
    ) -> XgrammarGrammar:
        """Runs in a thread. An exception ends that request alone.

        `stop_token_ids` has the client's too, and those can leave a mask that allows nothing.
        The matcher keeps the model's own, which the compiled grammar knows.
        """
        order = _orders.decode(grammar_spec)
        compiled = self._loader.get(order.constraint, quick=order.quick)
        matcher = xgrammar.GrammarMatcher(compiled)
        for position, token_id in enumerate(order.replay):
            if not matcher.accept_token(token_id):
                raise ValueError(f"the resumed turn leaves its grammar at token {position}")
        bounded = BoundedMatcher(matcher, order.constraint, self._timed_out, self.step_cost)
        grammar = _Grammar(matcher=bounded, vocab_size=self.vocab_size, ctx=compiled)
        # Kept on the compiled grammar, so that the loader frees both together.
        memory = vars(compiled).setdefault("guiderail_memory", GrammarMemory())
        grammar.masks = RequestMasks(bounded, self._kit, memory)
        grammar.masks.note(order.replay)
        return grammar

    def allocate_token_bitmask(self, max_num_seqs: int) -> Any:
        return xgrammar.allocate_token_bitmask(max_num_seqs, self.vocab_size)

    def destroy(self) -> None:
        self._loader.close()
