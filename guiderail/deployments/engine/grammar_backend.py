"""vLLM's structured-output backend, on our vocabulary and the cluster's grammar cache."""

import logging
import time
from typing import Any

import msgspec
import xgrammar
from vllm.v1.structured_output.backend_types import StructuredOutputBackend
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from guiderail.deployments.engine.sampling import GrammarOrder
from guiderail.grammar_cache.loader import GrammarLoader

logger = logging.getLogger(__name__)

MASK_ALLOWANCE_S = 0.05
MASK_OVERRUN_S = 2.0

_orders = msgspec.json.Decoder(GrammarOrder)


class MeteredGrammar(XgrammarGrammar):
    """Ends its request once its masks have held up the batch for too long.

    Every stream waits while a mask is filled, and the masks of an ambiguous grammar grow dearer
    with each token, though it compiles at once.
    """

    _overrun_s = 0.0

    def fill_bitmask(self, bitmask: Any, idx: int) -> None:
        start = time.thread_time()
        super().fill_bitmask(bitmask, idx)
        # Cheap masks pay off an overrun, so a long turn is not ended for a few dear ones.
        self._overrun_s = max(0.0, self._overrun_s + time.thread_time() - start - MASK_ALLOWANCE_S)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._overrun_s > MASK_OVERRUN_S:
            logger.warning("Ending request %s: its grammar is too costly to follow", request_id)
            return False
        return bool(super().accept_tokens(request_id, tokens))


class CachedGrammarBackend(StructuredOutputBackend):
    def __init__(self, vllm_config: Any, loader: GrammarLoader) -> None:
        vocab_size = vllm_config.model_config.get_vocab_size()
        super().__init__(vllm_config, tokenizer=None, vocab_size=vocab_size)
        self._loader = loader

    def compile_grammar(
        self, request_type: Any, grammar_spec: str, stop_token_ids: set[int] | None = None
    ) -> XgrammarGrammar:
        """Runs in a thread. An exception ends that request alone, with the reason `error`.

        `stop_token_ids` has the client's too, and those can leave a mask that allows nothing.
        The matcher keeps the model's own, which the compiled grammar knows.
        """
        order = _orders.decode(grammar_spec)
        compiled = self._loader.get(order.constraint)
        matcher = xgrammar.GrammarMatcher(compiled)
        for position, token_id in enumerate(order.replay):
            if not matcher.accept_token(token_id):
                raise ValueError(f"the resumed turn leaves its grammar at token {position}")
        return MeteredGrammar(matcher=matcher, vocab_size=self.vocab_size, ctx=compiled)

    def allocate_token_bitmask(self, max_num_seqs: int) -> Any:
        return xgrammar.allocate_token_bitmask(max_num_seqs, self.vocab_size)

    def destroy(self) -> None:
        self._loader.close()
