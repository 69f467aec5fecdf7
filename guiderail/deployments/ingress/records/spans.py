"""A record as OpenTelemetry spans, by the GenAI conventions. Imported only with `tracing`."""

import os
from importlib.metadata import version
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from guiderail.deployments.ingress.record import Entry, Record

_TRACES = "/v1/traces"
_EXPORT_EVERY_MS = 1000


class Spans:
    """The SDK's own thread sends them, and drops what a slow collector cannot take."""

    def __init__(self, endpoint: str) -> None:
        service = os.environ.get("OTEL_SERVICE_NAME", "guiderail")
        named = {"service.name": service, "service.version": version("guiderail")}
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix(_TRACES) + _TRACES)
        self._provider = TracerProvider(resource=Resource.create(named))
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_EVERY_MS)
        )
        self._tracer = self._provider.get_tracer("guiderail")
        self._propagator = TraceContextTextMapPropagator()

    def send(self, entry: Entry) -> None:
        record = entry.record
        headers = {"traceparent": entry.traceparent or "", "tracestate": entry.tracestate or ""}
        parent = self._propagator.extract(headers, Context())

        def at(seconds: float) -> int:
            return int(record.started * 1e9) + int(seconds * 1e9)

        operation = _operation(record)
        name = f"{operation} {record.route}" if operation else record.endpoint or "HTTP"
        span = self._tracer.start_span(
            name, parent, SpanKind.SERVER, _attributes(record), start_time=at(0)
        )
        inside = set_span_in_context(span, parent)
        for phase in record.timeline if span.is_recording() else ():
            where = {"guiderail.replica": phase.replica} if phase.replica else None
            self._tracer.start_span(
                phase.name, inside, attributes=where, start_time=at(phase.start_s)
            ).end(at(phase.start_s + phase.seconds))
        if record.outcome not in ("ok", "cancelled"):
            span.set_attribute("error.type", record.reason or "_OTHER")
            span.set_status(StatusCode.ERROR, record.reason)
        span.end(at(record.seconds.total))

    def close(self) -> None:
        """Blocks while it sends what is left."""
        self._provider.shutdown()


def _operation(record: Record) -> str | None:
    if record.arm is None:
        return None
    return "text_completion" if record.endpoint == "/v1/completions" else "chat"


def _attributes(record: Record) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "http.route": record.endpoint,
        "http.response.status_code": record.status,
        "guiderail.request_id": record.request_id,
        "guiderail.tenant": record.tenant,
        "guiderail.outcome": record.outcome,
        "guiderail.param": record.param,
    }
    if operation := _operation(record):
        tokens = record.tokens
        attributes |= {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "guiderail",
            "gen_ai.conversation.id": record.conversation,
            "gen_ai.request.model": record.route,
            "gen_ai.request.choice.count": record.choices if record.choices > 1 else None,
            "gen_ai.response.id": record.response_id,
            "gen_ai.response.model": record.arm,
            "gen_ai.response.finish_reasons": record.finish_reasons or None,
            "gen_ai.response.time_to_first_chunk": record.seconds.first_token,
            "gen_ai.usage.input_tokens": tokens.prompt,
            "gen_ai.usage.cache_read.input_tokens": tokens.cached,
            "gen_ai.usage.output_tokens": tokens.completion,
            "gen_ai.usage.reasoning.output_tokens": tokens.reasoning,
            "guiderail.revision": record.revision,
            "guiderail.placing": record.placing,
            "guiderail.constraint": record.constraint,
            "guiderail.resumes": record.resumes,
            "guiderail.pauses": record.pauses,
            "guiderail.misfits": record.misfit_calls + record.misfit_answers,
        }
    return {name: value for name, value in attributes.items() if value is not None}
