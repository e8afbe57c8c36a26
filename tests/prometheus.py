"""Runs the dashboard's queries in a real Prometheus that scrapes a server."""

import json
import math
import subprocess
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import yaml

from tests.serving import Server, eventually, free_port

MONITORING = Path(__file__).parents[1] / "monitoring"


def dashboard_queries():
    panels = json.loads((MONITORING / "grafana-dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def is_about_learning(query):
    return "leadout:drafter_" in query or "leadout:learning_" in query


def require_answers(server, tmp_path, queries):
    """Wait until each query has returned finite values."""
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["scrape_configs"][0].update(
        scrape_interval="1s", static_configs=[{"targets": [f"127.0.0.1:{server.port}"]}]
    )
    config["rule_files"] = [str(MONITORING / "alerts.yaml")]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    command = [
        "prometheus",
        f"--web.listen-address=127.0.0.1:{port}",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
    ]
    prometheus = Server(subprocess.Popen(command, cwd=tmp_path), port, None)

    def answered(query):
        query = query.replace("$model", "tiny").replace("$__rate_interval", "1m")
        try:
            _, body = prometheus.call("/api/v1/query?" + urlencode({"query": query}))
            results = json.loads(body)["data"]["result"]
        except (OSError, ValueError):  # it is still starting
            return False
        values = [float(series["value"][1]) for series in results]
        return len(values) > 0 and all(map(math.isfinite, values))

    try:
        for query in queries:
            eventually(partial(answered, query))
    finally:
        prometheus.process.kill()
        prometheus.process.wait()
