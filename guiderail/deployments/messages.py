"""What passes between deployments.

Old and new replicas talk during an upgrade. So a message is a msgpack array that grows only at
its end, by fields with defaults: an old reader skips what it does not know, and a new one fills
in what is missing. Ray carries the bytes, never a pickled class.
"""

from array import array
from collections.abc import Iterable

import msgspec

from guiderail.deployments.claims import PLAIN, Claim
from guiderail.errors import RequestError
from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.sampling import Sampling


class _Message(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    pass


class Refusal(_Message, frozen=True, tag=0):
    """A RequestError on its way to the ingress."""

    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400

    @classmethod
    def of(cls, error: RequestError) -> "Refusal":
        return cls(error.message, error.param, error.code, error.status)

    def error(self) -> RequestError:
        return RequestError(self.message, param=self.param, code=self.code, status=self.status)


class PrepareRequest(_Message, frozen=True):
    request_id: str
    model: str
    prompt: msgspec.Raw
    """A Conversation or a PlainPrompt, which is unpacked only where it is tokenized."""
    tokens_only: bool = False
    """For counting tokens: no grammar is built."""
    context: int | None = None
    """The model's context length. A prompt that fills it is refused before it reaches an engine."""
    huge: bool = False
    """Work on it would hold up other requests even on a thread."""
    template_defaults: str = "{}"
    """The model's `chat_template_kwargs`, as the ingress has them for its parser."""


class Prepared(_Message, frozen=True, tag=1):
    prompt: bytes
    """Token ids, packed so that the ingress passes a million of them on untouched."""
    table_digest: str
    constraint: Constraint | None = None
    images: tuple[bytes, ...] = ()
    """Views in a large message, as `bulk.py` decodes it."""
    quick_grammar: bool = False
    left_out: tuple[str, ...] = ()
    """What the model is not shown, each as `KIND` or `KIND:NAME`."""
    compile_s: float = 0.0
    """The last part of the preparation, which went on the constraint."""

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(map(len, self.images))


class GrammarRequest(_Message, frozen=True):
    request_id: str
    model: str
    constraint: Constraint
    table_digest: str | None = None
    """The vocabulary that the prompt was made with, which a config change may have replaced."""


class GrammarReady(_Message, frozen=True, tag=2):
    key: str
    quick: bool = False
    """An engine should compile it at once, without looking in Redis."""


class ThinkingBudget(_Message, frozen=True):
    tokens: int
    terms: Conversation
    """What the family's parser needs to tell reasoning from the rest."""


class Lease(_Message, frozen=True):
    """A prompt's KV, which a prefiller keeps for one read by a decoder."""

    pairing: str
    tokens_crc: int
    params: bytes
    """vLLM's own, packed."""
    lasts_s: float
    """From the time that the request for it was sent."""


class EngineRequest(_Message, frozen=True):
    request_id: str
    prepared: Prepared
    sampling: Sampling
    """As for the whole turn. The engine takes `generated` off the token limits."""
    generated: tuple[int, ...] = ()
    """The turn so far, when it resumes. It follows the prompt and is replayed into the grammar."""
    resumed: bool = False
    """A turn that was admitted once is not refused for a full queue."""
    thinking_budget: ThinkingBudget | None = None
    spared: str | None = None
    """A replica that must decline this turn, which may be what crashed another."""
    conversation: str | None = None
    """Its name, by which a data-parallel replica keeps it on one rank."""
    on_trial: bool = False
    """It has lost two engines at one token. A replica tries such turns one at a time."""
    conversation_mark: int = 0
    """Under which the replica reports that it holds the conversation."""
    lease: Lease | None = None
    read_by: float = 0.0
    """The end of the lease, on the clock of the replica's `EngineLoad`."""
    claim: Claim = PLAIN


class Admitted(_Message, frozen=True, tag=3):
    """An engine's first reply, unless it refuses."""

    replica: str
    prompt_tokens: int
    """With images expanded, and without `generated`."""
    max_tokens: int
    """The most that the whole turn may have, `generated` included."""


class Declined(_Message, frozen=True, tag=4):
    """This replica cannot serve the request, but another may."""

    replica: str
    reason: str
    """`full`, `dead`, `spared`, `busy` with another trial, or `stale` for another vocabulary."""
    crashed: bool = False
    """It failed by itself while it held this request, which may be the cause."""


class TokenLogprobs(_Message, frozen=True):
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest token ids with their logprobs, best first."""


class TurnFacts(_Message, frozen=True):
    """What only the engine knows of an attempt."""

    prefill_s: float
    """From its first step to its first token."""
    pauses: int = 0
    sources: dict[str, int] | None = None
    """The prompt tokens that were not computed, where the engine can read KV from elsewhere."""


class Delta(_Message, frozen=True, tag=5):
    """Sent for every engine step, so it stays small. The last one holds the stop token."""

    token_ids: list[int]
    finish_reason: str | None = None
    """The engine's own word, which the ingress may not know."""
    cached_tokens: int = 0
    """Prompt tokens that the prefix cache held; on the first delta only."""
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    """Of each prompt token after the first; on the first delta only."""
    lease: Lease | None = None
    """On a prefiller's last delta."""
    facts: TurnFacts | None = None
    """On the first delta with a token, and on the last."""


class Holdings(_Message, frozen=True):
    """What a replica's KV cache holds, and what work costs there."""

    kv_tokens: int = 0
    resident_tokens: int = 0
    """What is cached of its active conversations."""
    returning_tokens: int = 0
    """What those with more than one turn need, cached or not."""
    marks: bytes = b""
    """Of the latest conversations, and of their prompts."""
    backlog_tokens: int = 0
    """Admitted, and still to be prefilled."""
    prefill_token_s: float = 0.0001
    turn_s: float = 1.0
    """From a first token to a last."""


PROMPT_SOURCES = ("gpu", "host", "directory", "transferred", "computed")
"""Where a prompt token's KV came from. On a CPU, `gpu` is the engine's own prefix cache."""


class EngineLoad(_Message, frozen=True):
    replica: str
    running: int
    queued: int
    max_model_len: int
    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    serving_since: float | None = None
    """Unix time; None once its engine has died."""
    max_running: int = 0
    max_queued: int = 0
    table_digest: str = ""
    """Of the tokenizer files that it was started with."""
    holdings: Holdings | None = None
    kv_use: float = 0.0
    """The share of the KV cache that running turns hold."""
    waiting: int = 0
    """Turns that the scheduler could run, but for room in the cache or in a step."""
    preemptions: int = 0
    prompt_tokens: dict[str, int] = {}
    """Of the turns that have reached a first token, by each of `PROMPT_SOURCES`."""
    pairing: str = ""
    """A decoder reads from the prefillers that report the same."""
    clock: float = 0.0
    """Its `time.monotonic()`."""
    claims: tuple[tuple[Claim, int], ...] = ()
    """How many turns each has there."""
    since_step_s: float = 0.0
    is_stalled: bool = False
    """Its step has lasted for seconds, so it takes no new turn. It may yet go on."""


encode = msgspec.msgpack.Encoder().encode

prepare_requests = msgspec.msgpack.Decoder(PrepareRequest)
prepare_replies = msgspec.msgpack.Decoder[Prepared | Refusal](Prepared | Refusal)
grammar_requests = msgspec.msgpack.Decoder(GrammarRequest)
grammar_replies = msgspec.msgpack.Decoder[GrammarReady | Refusal](GrammarReady | Refusal)
engine_requests = msgspec.msgpack.Decoder(EngineRequest)
EngineReply = Admitted | Declined | Delta | Refusal
engine_replies = msgspec.msgpack.Decoder[EngineReply](EngineReply)
engine_loads = msgspec.msgpack.Decoder(EngineLoad)

_ID_BYTES = array("I").itemsize


def pack_ids(token_ids: Iterable[int]) -> bytes:
    return array("I", token_ids).tobytes()


def unpack_ids(packed: bytes) -> list[int]:
    return array("I", packed).tolist()


def count_ids(packed: bytes) -> int:
    return len(packed) // _ID_BYTES
