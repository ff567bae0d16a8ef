"""A trace of each request, made from its record. So it has no text of a prompt or a reply."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from cairn_engines.client import trace_headers
from cairn_engines.wire import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH, RERANK_PATH
from cairn_router.conversation.turn import Turn
from cairn_store.requests import CLIENT_LEFT, RequestRecord

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_PROTOCOL = "http/protobuf"
_PHASES = ("room", "routing", "queue", "prefill", "transfer", "decode")
_OPERATIONS = {
    CHAT_PATH: "chat",
    COMPLETIONS_PATH: "text_completion",
    EMBEDDINGS_PATH: "embeddings",
    RERANK_PATH: "rerank",
}
_W3C = TraceContextTextMapPropagator()


def check_tracing(environment: Mapping[str, str]) -> None:
    """Raises ValueError. The exporter would send HTTP to a gRPC port, and lose every span."""
    name = next(filter(environment.get, _PROTOCOLS), None)
    if name and environment[name] != _PROTOCOL and any(map(environment.get, _ENDPOINTS)):
        cause = f"{name} is {environment[name]!r}, but Cairn exports only {_PROTOCOL}."
        raise ValueError(f"{cause} Unset it, and name the collector's HTTP port, which is usually 4318.")


class Tracing:
    """It is off unless OpenTelemetry's variables name a collector."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._provider = None
        if not any(map(environment.get, _ENDPOINTS)):
            return
        # Imported here, because protobuf would cost every other router time and memory.
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": environment.get("OTEL_SERVICE_NAME") or "cairn-router"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))

    @contextmanager
    def request(self, turn: Turn, record: RequestRecord) -> Iterator[None]:
        """The record must be complete when this ends. Calls to engines within it carry the trace."""
        if self._provider is None:
            yield
            return
        tracer, operation = self._provider.get_tracer("cairn"), _OPERATIONS[turn.path]
        caller = _W3C.extract({"traceparent": turn.traceparent})
        span = tracer.start_span(
            f"{operation} {record.model}", caller, trace.SpanKind.SERVER, start_time=_ns(turn.time)
        )
        inside, headers = trace.set_span_in_context(span), dict[str, str]()
        _W3C.inject(headers, inside)
        if span.is_recording():
            record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        token = trace_headers.set(headers)
        try:
            yield
        finally:
            trace_headers.reset(token)
            # The record has each phase's length, and not its start.
            start = turn.time
            for phase in _PHASES:
                if seconds := getattr(record.seconds, phase):
                    tracer.start_span(phase, inside, start_time=_ns(start)).end(_ns(start := start + seconds))
            span.set_attributes(_attributes(operation, record))
            if record.status >= 500:
                span.set_status(trace.StatusCode.ERROR)
            span.end()

    async def close(self) -> None:
        if self._provider:
            await asyncio.to_thread(self._provider.shutdown)


def _attributes(operation: str, record: RequestRecord) -> dict[str, str | int]:
    prompt, waited = record.prompt_tokens, record.waited_tokens
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "cairn",
        "gen_ai.request.model": record.model,
        "gen_ai.conversation.id": record.conversation,
        "gen_ai.usage.input_tokens": prompt,
        "gen_ai.usage.cache_read.input_tokens": None if prompt is None or waited is None else prompt - waited,
        "gen_ai.usage.output_tokens": record.completion_tokens,
        "http.response.status_code": record.status,
        "error.type": None if record.status in (200, CLIENT_LEFT) else str(record.status),
        "cairn.request_id": record.id,
        "cairn.client_request_id": record.client_request_id,
        "cairn.team": record.team,
        "cairn.worker": record.worker,
        "cairn.prefill_worker": record.prefill_worker,
        "cairn.cause": record.cause,
        "cairn.limit": record.limit,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _ns(seconds: float) -> int:
    return int(seconds * 10**9)
