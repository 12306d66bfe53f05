import os
import subprocess
import sys
from pathlib import Path


def test_the_library_runs_on_a_pretend_device():
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name("test_paths.py"), "-q", "--tb=short"]
    environment = os.environ | {"IMM_PRETEND_DEVICE": "1", "PYTEST_ADDOPTS": "-p no:cacheprovider"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
