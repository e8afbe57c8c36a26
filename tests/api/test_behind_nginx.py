"""A proxy that cuts silent connections lets a stream through a long prefill."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.in_process import InProcessServer
from tests.api.programs import system_program
from tests.api.protocols import PROTOCOLS
from tests.serving import eventually, free_port

pytestmark = pytest.mark.slow

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass {upstream};
            proxy_read_timeout 15s;
        }}
    }}
}}
"""


@pytest.fixture
def proxy(scripted, tmp_path):
    port = free_port()
    (tmp_path / "nginx.conf").write_text(CONFIG.format(port=port, upstream=scripted.url))
    command = [system_program("nginx", "nginx-light"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as nginx:
        try:
            eventually((tmp_path / "nginx.pid").exists, seconds=20)
            yield InProcessServer(port, scripted.service)
        finally:
            nginx.terminate()


def test_a_stream_outlasts_a_minute_of_prefill(proxy):
    proxy.backend.prefill_s = 60
    with ThreadPoolExecutor() as threads:
        streams = [threads.submit(protocol.ask_with_client, proxy) for protocol in PROTOCOLS]
        status, _ = proxy.call(PROTOCOLS[0].path, PROTOCOLS[0].body(20))
        assert status == 504, "nginx must cut a response that stays silent"
        assert [stream.result() for stream in streams] == ["Fine."] * len(PROTOCOLS)
