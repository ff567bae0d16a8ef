"""Pages of listed origins, on an endpoint that needs no key."""

import pytest
import requests

from tests.rigs.agent import sdk
from tests.rigs.services import cairn, cairn_route

LISTED, OTHER = "https://app.example", "https://other.example"
ALLOWED = "access-control-allow-origin"


@pytest.fixture(scope="module")
def router(stock):
    with cairn_route(stock, environment={"CAIRN_CORS_ORIGINS": LISTED}) as running:
        yield running


def preflight(endpoint, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    return requests.options(f"{endpoint.url}/v1/responses", headers=asked | {"origin": origin})


def test_only_a_listed_origin_passes_the_preflight(router, route):
    passed = preflight(router, LISTED)
    assert (passed.status_code, passed.headers[ALLOWED]) == (200, LISTED)
    assert passed.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    assert "access-control-allow-credentials" not in passed.headers
    for refused in (preflight(router, OTHER), preflight(route, LISTED)):
        assert (refused.ok, ALLOWED in refused.headers) == (False, False)


@pytest.mark.parametrize(("origin", "allowed"), [(LISTED, LISTED), (OTHER, None)])
def test_only_a_listed_page_may_read_a_stream_and_its_headers(router, origin, allowed):
    api = sdk(router.url, router.admin_key).with_options(default_headers={"origin": origin})
    stream = api.responses.create(model=api.models.list().data[0].id, input="Hi", max_output_tokens=1, stream=True)
    assert list(stream)[-1].type == "response.incomplete"
    assert stream.response.headers.get(ALLOWED) == allowed
    assert stream.response.headers["access-control-expose-headers"] == "*"


@pytest.mark.parametrize(("method", "path"), [("POST", "/v1/responses"), ("GET", "/admin/workers")])
def test_a_listed_page_still_needs_a_key_and_can_read_why(router, method, path):
    refusal = requests.request(method, router.url + path, headers={"origin": LISTED})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "foreign_origin")
    assert refusal.headers[ALLOWED] == LISTED


def test_a_bad_list_stops_the_command(stock):
    with cairn("route", "--worker", stock[0], environment={"CAIRN_CORS_ORIGINS": "*"}) as command:
        assert command.process.wait(60) == 1
        assert command.output.startswith("Error: CAIRN_CORS_ORIGINS has '*'")
