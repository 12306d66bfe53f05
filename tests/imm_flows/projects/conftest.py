import pytest
from ruamel.yaml import YAML


@pytest.fixture
def write_project(tmp_path):
    (tmp_path / "inbox").mkdir()

    def write(**changes):
        project = {
            "name": "blobs",
            "inbox": "inbox",
            "settle_seconds": 0,
            "model": {"name": "mlp", "options": {"hidden": [32]}},
        }
        YAML().dump(
            {key: value for key, value in (project | changes).items() if value is not None},
            tmp_path / "project.yaml",
        )
        return str(tmp_path / "project.yaml")

    return write
