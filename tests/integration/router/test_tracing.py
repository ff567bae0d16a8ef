"""Traces, from OpenTelemetry's own exporter to a receiver that reads them with its own protocol's classes."""

import os
import subprocess
from http.server import BaseHTTPRequestHandler

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from cairn_cli.processes import free_ports
from tests.rigs.agent import Agent
from tests.rigs.facade import facade, serving
from tests.rigs.services import CAIRN, cairn_route, eventually

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        self.server.spans += [span for one in export.resource_spans for of in one.scope_spans for span in of.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def router(stock):
    with serving(Receiver, spans=[]) as receiver, facade(stock[0]) as worker:
        settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        with cairn_route([worker.url], environment=settings) as router:
            router.receiver, router.worker = receiver, worker
            yield router


def record(router, request_id):
    return requests.get(f"{router.url}/admin/requests/{request_id}").json()


def spans_of(router, trace_id):
    def by_name():
        return {span.name: span for span in router.receiver.spans if span.trace_id.hex() == trace_id}

    eventually(lambda: "chat scripted" in by_name())
    return by_name()


def attributes(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}


def test_a_request_joins_its_callers_trace_and_takes_it_to_the_engine(router):
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "job-7"}
    body = Agent(router.url, "The password is Zebulon.").request(stream=True)
    body["messages"].append({"role": "user", "content": "Hello"})
    response = requests.post(f"{router.url}/v1/chat/completions", json=body, headers=headers)
    kept = record(router, response.headers["x-request-id"])
    assert (kept["trace_id"], kept["client_request_id"]) == (TRACE, "job-7")

    phases = spans_of(router, TRACE)
    request = phases.pop("chat scripted")
    assert request.parent_span_id.hex() == PARENT
    assert router.worker.headers[-1]["traceparent"] == f"00-{TRACE}-{request.span_id.hex()}-01"
    expected = {
        "gen_ai.request.model": "scripted",
        "gen_ai.usage.input_tokens": kept["prompt_tokens"],
        "gen_ai.usage.output_tokens": kept["completion_tokens"],
        "cairn.client_request_id": "job-7",
    }
    assert expected.items() <= attributes(request).items()
    assert {"prefill", "decode"} <= phases.keys()
    for name, span in phases.items():
        assert span.parent_span_id == request.span_id
        seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 10**9
        assert seconds == pytest.approx(kept["seconds"][name], abs=1e-5)
    assert not any(word in str(router.receiver.spans) for word in ("Zebulon", "Here"))


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-nonsense"}])
def test_a_request_with_no_valid_parent_starts_a_trace(router, headers):
    kept = record(router, Agent(router.url, headers=headers).say().id)
    assert not spans_of(router, kept["trace_id"])["chat scripted"].parent_span_id


def test_a_caller_that_does_not_sample_gets_no_trace(router):
    reply = Agent(router.url, headers={"traceparent": f"00-{'1' * 32}-{PARENT}-00"}).say()
    assert record(router, reply.id)["trace_id"] is None
    assert router.worker.headers[-1]["traceparent"].endswith("-00")


def test_a_failed_request_is_an_error_that_quotes_nothing(router):
    router.worker.fault = "500"
    body = {"model": "scripted", "messages": [{"role": "user", "content": "Zebulon"}]}
    response = requests.post(f"{router.url}/v1/chat/completions", json=body)
    router.worker.fault = None
    request = spans_of(router, record(router, response.headers["x-request-id"])["trace_id"])["chat scripted"]
    assert request.status.code == request.status.STATUS_CODE_ERROR
    assert attributes(request)["error.type"] == str(response.status_code)
    assert "Zebulon" not in str(request)


def test_a_collector_that_is_down_fails_no_request(stock):
    settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}
    with cairn_route(stock, environment=settings | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1"}) as router:
        assert record(router, Agent(router.url).say().id)["status"] == 200


def test_grpc_is_refused_at_the_start(stock, tmp_path):
    settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4317", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    command = [*CAIRN, "route", "--worker", stock[0], f"--port={free_ports(1)[0]}", f"--state-dir={tmp_path}"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "exports only http/protobuf" in result.stderr
