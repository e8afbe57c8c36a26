"""`leadout status` at the root of several applications, against a stand-in for Serve's proxy."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from leadout.api.metrics import Metrics
from leadout.cli import app

STATUS = {
    "model": "tiny",
    "policy": "auto",
    "speculation": None,
    "waiting": 0,
    "targets": [],
    "drafters": [],
    "replicas": {"Target": {"starting": 1}},
    "scaling": [],
    "start_faults": {"Target": "[bold]a file has changed"},
}


@pytest.fixture
def status():
    """Yield a function that runs the command, and returns its output and the paths that got the key."""
    pages = {
        "/-/routes": json.dumps({"/chat": "chat", "/": "web"}).encode(),
        "/chat/metrics": Metrics("tiny", 1).render([], STATUS),
        "/chat/status": json.dumps(STATUS).encode(),
    }
    paths_with_key = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if "hush" in str(self.headers):
                paths_with_key.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(pages.get(self.path, b"another application"))

    def run(*flags):
        words = ["status", "--url", f"http://127.0.0.1:{proxy.server_port}", "--api-key", "hush", *flags]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout, paths_with_key

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield run
        proxy.shutdown()


def test_it_shows_each_application_and_sends_the_key_only_to_a_model(status):
    output, paths_with_key = status()
    assert "[chat] at /chat\ntiny: policy auto" in output
    assert "A Target cannot start: [bold]a file has changed" in output
    assert "[web] at /: another application" in output
    assert paths_with_key == ["/chat/status"]


def test_a_lone_models_keys_stay_at_the_top_of_the_json(status):
    applications = {
        "chat": {"route_prefix": "/chat", "status": STATUS},
        "web": {"route_prefix": "/", "status": None},
    }
    assert json.loads(status("--json")[0]) == STATUS | {"applications": applications}
