import os
import signal
import tempfile

import pytest
import torch

# Set before Prefect is imported, so that no test reads or writes the developer's own state.
_scratch = tempfile.TemporaryDirectory(prefix="imm-tests-")
os.environ["PREFECT_HOME"] = os.environ["IMM_HOME"] = _scratch.name
for _name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"):
    os.environ.pop(_name, None)

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seed_torch():
    """So that no test's draws depend on the tests before it."""
    torch.manual_seed(0)
