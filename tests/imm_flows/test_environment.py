import http.server
import subprocess
import sys
import threading

import requests

from imm_flows import run_study
from tests.imm_flows.processes import Command

USERS_PROGRAM = """
import logging, os
before = dict(os.environ)
from imm_flows.store.store import Store
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES as retries
with Store():
    assert retries.get() == 1 and logging.getLogger("mlflow").level == logging.CRITICAL
assert retries.get() == retries.default and logging.getLogger("mlflow").level == logging.INFO
print(*(f"{name}={os.environ[name]}" for name in os.environ.keys() - before.keys() if "MLFLOW" in name))
"""


def test_only_the_switch_for_telemetry_outlasts_our_use_of_mlflow(home, monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    done = subprocess.run([sys.executable, "-c", USERS_PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "MLFLOW_DISABLE_TELEMETRY=true\n"), done.stderr


def test_calls_to_loopback_pass_a_proxy_by(home, prefect_url, write_study, monkeypatch):
    asked = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            asked.append(self.raw_requestline)
            super().parse_request()
            self.send_error(502)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_port}")
        command = Command(["run", write_study()], warm=True)
        assert command.wait() == 0, command.output
        monkeypatch.setenv("PREFECT_API_URL", prefect_url)
        assert run_study(write_study()).attrs["computed"] == {}
        assert asked == []
        assert requests.get(f"{prefect_url}/health").status_code == 502  # The user's own calls still go there.
        proxy.shutdown()
