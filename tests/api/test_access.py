"""The API key, and CORS."""

import anthropic
import openai
import pytest

from tests.api.in_process import ORIGIN, PREFIX


@pytest.mark.parametrize("key", ["open", "open-sesame!", "OPEN-SESAME"])
def test_a_wrong_key_is_an_authentication_error(scripted, key):
    with pytest.raises(openai.AuthenticationError) as refusal:
        scripted.client.with_options(api_key=key).models.list()
    assert (refusal.value.code, refusal.value.type) == ("invalid_api_key", "authentication_error")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        scripted.anthropic.with_options(api_key=key).models.list()
    assert refusal.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("prefix", ["", PREFIX])
def test_only_health_metrics_and_the_empty_page_are_open(scripted, prefix):
    closed = "/status /v1/models /v1/completions /v1/responses /v1/messages /tokenize /openapi.json /docs"
    for path in [*closed.split(), "/health/../status", "/x/health", "//"]:
        assert scripted.request("GET", prefix + path)[0] == 401
    for path in ("/health", "/metrics", "/"):
        assert scripted.request("GET", prefix + path)[0] == 200


def test_the_key_may_come_in_either_header(scripted):
    def status(**headers):
        return scripted.request("GET", "/status", **headers)[0]

    assert status(Authorization=f"bearer {scripted.key}") == 200
    assert status(x_api_key=scripted.key) == 200
    assert status(Authorization=f"Bearer {scripted.key}", x_api_key="placeholder") == 200
    assert status(Authorization=scripted.key) == 401
    assert status(Authorization="Bearer \xe9") == 401
    assert status(x_api_key="") == 401


def test_only_a_listed_origin_may_call_from_a_browser(scripted):
    preflight = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
    for origin, allowed in [(ORIGIN, ORIGIN), ("https://other.example", None)]:
        status, headers, _ = scripted.request("OPTIONS", "/v1/completions", Origin=origin, **preflight)
        assert (status == 200, headers["Access-Control-Allow-Origin"]) == (bool(allowed), allowed)
        status, headers, _ = scripted.request("GET", "/v1/models", Origin=origin)
        assert (status, headers["Access-Control-Allow-Origin"]) == (401, allowed)
