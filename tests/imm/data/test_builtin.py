import gzip
import hashlib
import io
import os
import pickle
import struct
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

from imm.data.builtin import read_built_in
from imm.data.tasks import Options, one_task_each, split_by_class
from imm.errors import ImmError
from tests.imm.data.samples import everything

PAGE = b"<html>Service unavailable</html>"


def md5(data):
    return hashlib.md5(data).hexdigest()


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """A loopback server's address and the files that it serves, with an empty IMM_DATA_DIR."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path[1:] in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path[1:], PAGE))

        def log_message(self, *args):
            pass

    monkeypatch.setenv("IMM_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/", files
        server.shutdown()


@pytest.fixture
def served(mirror, monkeypatch):
    """A Fashion-MNIST of a black and a white image."""
    url, files = mirror
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 10, 2, 2) + bytes([0] * 4 + [255] * 4) * 5
        files[f"{part}-images-idx3-ubyte.gz"] = gzip.compress(images)
        files[f"{part}-labels-idx1-ubyte.gz"] = gzip.compress(struct.pack(">2I", 0x801, 10) + b"\0\1" * 5)
    monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [url + "dead/", url])
    monkeypatch.setattr(datasets.FashionMNIST, "resources", [(name, md5(data)) for name, data in files.items()])
    return files


def test_an_error_page_is_refused_and_the_next_run_recovers(served, tmp_path, capfd):
    name = "t10k-images-idx3-ubyte.gz"
    sound, served[name] = served[name], PAGE
    with pytest.raises(ImmError, match=f"Could not download {name}.*Not Found.*error page"):
        read_built_in("fashion-mnist", tmp_path / "cache")
    served[name] = sound
    del served["train-images-idx3-ubyte.gz"]  # it has arrived, so it is not asked for again
    (task,) = one_task_each([read_built_in("fashion-mnist", tmp_path / "cache")]).tasks
    inputs, labels = everything(task.test)
    assert task.classes == ("T-shirt/top", "Trouser")
    assert inputs.mean((1, 2, 3)).tolist() == labels.tolist() == [0, 1] * 5
    assert not (tmp_path / "data").exists()
    assert capfd.readouterr().out == ""


def test_a_damaged_file_in_the_data_folder_is_named_and_left_alone(served, tmp_path, caplog):
    damaged = tmp_path / "data/FashionMNIST/raw/train-images-idx3-ubyte"
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(PAGE)
    sound = served.pop(f"{damaged.name}.gz")
    with pytest.raises(ImmError, match=f"{damaged} is damaged"):
        read_built_in("fashion-mnist", tmp_path / "cache")
    served[f"{damaged.name}.gz"] = sound
    assert len(read_built_in("fashion-mnist", tmp_path / "cache").classes) == 2
    assert str(damaged) in caplog.text
    assert damaged.read_bytes() == PAGE


@pytest.mark.parametrize(("name", "labels"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_is_downloaded_once_and_repaired(mirror, monkeypatch, tmp_path, name, labels):
    (url, files), dataset = mirror, getattr(datasets, name.upper())
    red = np.repeat(np.array([[255, 0, 0]] * 2, np.uint8), 1024, axis=1)
    batch, meta = pickle.dumps({"data": red, labels: [0, 1]}), pickle.dumps({"names": ["cat", "dog"]})
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for file, data in {"train": batch, "test": batch, "meta": meta}.items():
            member = tarfile.TarInfo(f"{dataset.base_folder}/{file}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    files["cifar"] = archive.getvalue()
    for key, value in {
        "url": url + "cifar",
        "tgz_md5": md5(files["cifar"]),
        "train_list": [["train", md5(batch)]],
        "test_list": [["test", md5(batch)]],
        "meta": {"filename": "meta", "key": "names", "md5": md5(meta)},
    }.items():
        monkeypatch.setattr(dataset, key, value)
    read_built_in(name, tmp_path)
    files.clear()
    (tmp_path / dataset.base_folder / "test").write_bytes(PAGE)
    (task,) = split_by_class(read_built_in(name, tmp_path), [["1"]]).tasks
    assert task.classes == ("dog",)
    assert everything(task.test)[0].mean((0, 2, 3)).tolist() == [1, 0, 0]


def test_mnist_equals_torchvisions(tmp_path):
    root = os.environ.get("IMM_DATA_DIR", str(tmp_path))
    if not Path(root, "MNIST/raw/t10k-images-idx3-ubyte").exists():
        pytest.skip("IMM_DATA_DIR has no MNIST")
    (task,) = one_task_each([read_built_in("mnist", tmp_path)], Options(validation=0)).tasks
    inputs, labels = everything(task.test, 1000)
    reference = datasets.MNIST(root, train=False)
    assert len(task.train) == 60_000
    assert inputs.equal(reference.data[:, None] / 255) and labels.equal(reference.targets)
