"""Carries a prompt's ids through vLLM's front as an array, with no Python object for each."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from guiderail.deployments.engine.vllm_version import ids_for_core


def send_prompts_packed(llm: Any) -> None:
    add = llm.engine_core.add_request_async

    async def add_packed(request: Any) -> None:
        token_ids = ids_for_core(np.asarray(request.prompt_token_ids, np.int32))
        await add(replace(request, prompt_token_ids=token_ids))

    llm.engine_core.add_request_async = add_packed
    # `packed_input` has checked them all at once, where this would walk them twice.
    llm.renderer.validate_token_ids = lambda token_ids: None
