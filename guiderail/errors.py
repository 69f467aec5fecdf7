"""The one exception that reaches a client."""

ENGINES_LOST = "engines_lost"
"""The code of a request that may have killed its engines, and should not be sent again."""
NOT_LOADED = "model_not_loaded"
"""The code of a refusal that passes, since Serve tells replicas of a new model one by one."""
OVER_QUOTA = "rate_limit_exceeded"
"""The code of a 429 that is its tenant's doing, and no fault of a model."""


class RequestError(Exception):
    """Why a request cannot be served. Each dialect words it in its own error shape."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status


def context_exceeded(context: int, prompt_tokens: int | str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {context} tokens. However, "
        f"the prompt has {prompt_tokens} tokens, and the answer needs at least one more.",
        param="prompt",
        code="context_length_exceeded",
    )
