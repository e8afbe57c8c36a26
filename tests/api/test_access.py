"""The API key, and CORS."""

from http.client import HTTPConnection

import openai
import pytest


def ask(server, method, path, **headers):
    connection = HTTPConnection("127.0.0.1", server.port)
    connection.request(method, path, headers={name.replace("_", "-"): v for name, v in headers.items()})
    with connection.getresponse() as response:
        return response.status, response.headers


@pytest.mark.parametrize("key", ["open", "open-sesame!", "OPEN-SESAME"])
def test_a_wrong_key_is_refused(server, key):
    with pytest.raises(openai.AuthenticationError) as refusal:
        server.client.with_options(api_key=key).models.list()
    assert refusal.value.code == "invalid_api_key"


def test_only_health_and_metrics_are_open(server):
    closed = "/status /v1/models /v1/completions /tokenize /openapi.json /docs /health/../status /x/health"
    assert {ask(server, "GET", path)[0] for path in closed.split()} == {401}
    assert ask(server, "GET", "/health")[0] == ask(server, "GET", "/metrics")[0] == 200
    for header, status in (f"bearer {server.key}", 200), (server.key, 401), ("Bearer \xe9", 401):
        assert ask(server, "GET", "/status", Authorization=header)[0] == status


def test_the_key_is_shown_nowhere(server):
    shown = [server.log.read_text(), *(server.call(path)[1] for path in ("/status", "/metrics"))]
    assert server.key not in "".join(shown)


def test_only_a_listed_origin_may_call_from_a_browser(server):
    asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
    for origin, allowed in ("https://app.example", "https://app.example"), ("https://other.example", None):
        status, headers = ask(server, "OPTIONS", "/v1/completions", Origin=origin, **asking)
        assert (status == 200, headers["Access-Control-Allow-Origin"]) == (bool(allowed), allowed)
        status, headers = ask(server, "GET", "/v1/models", Origin=origin)
        assert (status, headers["Access-Control-Allow-Origin"]) == (401, allowed)
