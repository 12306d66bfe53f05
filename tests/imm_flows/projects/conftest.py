import mlflow.artifacts
import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from imm_flows.store.store import Store


def champion():
    with Store() as store:
        return int(store.client.get_model_version_by_alias("blobs", "champion").version)


def champion_folder():
    with Store() as store:
        source = store.client.get_model_version_download_uri("blobs", str(champion()))
    return mlflow.artifacts.download_artifacts(source, dst_path=f"download-{champion()}")


def write_colours(folder):
    """A batch of tiny red and blue images."""
    noise = np.random.default_rng(0)
    for name, colour in {"red": (200, 0, 0), "blue": (0, 0, 200)}.items():
        (folder / name).mkdir(parents=True)
        for number in range(20):
            pixels = (colour + noise.integers(0, 50, (4, 4, 3))).astype("uint8")
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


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
