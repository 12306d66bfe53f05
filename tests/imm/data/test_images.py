import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from imm.data.examples import concatenate
from imm.data.images import read_folder
from imm.data.preprocessing import ImagePreprocessing
from imm.data.sources import read_task
from imm.data.tasks import Options, split_by_class
from imm.errors import ImmError
from tests.imm.data.samples import digests, everything, write_folder


def test_an_ordinary_folder(tmp_path):
    folder = tmp_path / unicodedata.normalize("NFD", "café")
    (folder / "deeper").mkdir(parents=True)
    grey = Image.new("RGB", (20, 30), (128, 128, 128))
    grey.save(folder / "a.JPG")
    grey.resize((50, 20)).convert("L").save(folder / "deeper" / "b.png")
    grey.quantize().save(folder / "c.gif")
    grey.convert("CMYK").save(folder / "d.jpeg")
    Image.new("RGBA", (20, 20), (0, 0, 0, 127)).save(folder / "e.PNG")
    Image.fromarray(np.full((25, 25), 128 << 8, np.uint16)).save(folder / "f.png")
    (tmp_path / "__MACOSX").mkdir()
    for junk in (folder / ".DS_Store", folder / "._a.JPG", folder / "Thumbs.db", tmp_path / "README.txt"):
        junk.write_text("junk")
    task, _ = read_task(tmp_path, Options(validation=0, test=0))
    assert task.classes == ("café",)
    torch.testing.assert_close(everything(task.train)[0], torch.full((6, 3, 20, 20), 0.5), atol=0.01, rtol=0)


def test_the_folders_own_parts_are_used(tmp_path):
    for part, counts in {"Train": {"a": 3, "b": 3}, "val": {"b": 2}, "test": {"a": 4, "b": 1}}.items():
        write_folder(tmp_path / part, counts)
    task, preprocessing = read_task(tmp_path)
    assert [part.labels.bincount().tolist() for part in (task.train, task.validation, task.test)] == [
        [3, 3],
        [0, 2],
        [4, 1],
    ]
    assert preprocessing.shape == (3, 6, 8)
    write_folder(tmp_path / "test", {"c": 1})
    with pytest.raises(ImmError, match="'c' has held-out examples but none to train on"):
        read_task(tmp_path)


def test_classes_may_be_called_train_and_test(tmp_path):
    assert read_folder(write_folder(tmp_path, {"car": 2, "train": 2})).classes == ("car", "train")


def test_the_digest_follows_content_not_names_and_decodes_nothing(tmp_path, monkeypatch):
    monkeypatch.delattr(ImagePreprocessing, "pixels")
    before = digests(read_task(write_folder(tmp_path / "one", {"a": 9, "b": 9}))[0])
    folder = (tmp_path / "one").rename(tmp_path / "two")
    file = (folder / "a" / "0.png").rename(folder / "a" / "z.png")
    assert digests(read_task(folder)[0]) == before
    assert digests(read_task(folder, Options(image_size=4))[0]) != before
    pixels = np.array(Image.open(file))
    pixels[0, 0, 0] ^= 1
    Image.fromarray(pixels).save(file)
    assert digests(read_task(folder)[0]) != before


def test_streaming_changes_nothing(tmp_path):
    source = read_folder(write_folder(tmp_path, {"a": 20, "b": 20}))
    kept, streamed = (
        concatenate([task.train for task in split_by_class(source, 2, Options(max_memory_mb=limit)).tasks])
        for limit in (1, 0)
    )
    assert (kept.store.streams, streamed.store.streams, kept.digest) == (False, True, streamed.digest)
    state = torch.get_rng_state()
    torch.testing.assert_close(*(everything(e, seed=2, augment=True) for e in (kept, streamed)), atol=0, rtol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("limit", [1, 0])
@pytest.mark.parametrize("damage", [lambda data: data[:60], lambda data: b"<html>404</html>"])
def test_a_corrupt_image_is_named(tmp_path, limit, damage):
    file = write_folder(tmp_path, {"a": 9}) / "a" / "3.png"
    file.write_bytes(damage(file.read_bytes()))
    options = Options(validation=0, preprocessing=ImagePreprocessing((4, 4)), max_memory_mb=limit)
    sequence = split_by_class(read_folder(tmp_path), 1, options)
    with pytest.raises(ImmError, match=r"3\.png"):
        sequence.check()
    with pytest.raises(ImmError, match=r"^\S*3\.png [^\n]*$"):
        everything(concatenate([sequence.tasks[0].train, sequence.tasks[0].test]), 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: (root / "stray.JPG").touch(), "stray.JPG is in no class folder"),
        (lambda root: (root / "empty").mkdir(), "empty holds no images"),
        (lambda root: (root / "a" / "gone.png").symlink_to("nowhere"), "Cannot read .*gone.png"),
        (lambda root: (root / "a" / "loop").symlink_to(root), "links to a folder that holds it"),
        (lambda root: Image.new("1", (9000, 9000)).save(root / "a" / "huge.png"), "huge.png.*80,000,000"),
    ],
)
def test_nothing_is_left_out_silently(tmp_path, make, message):
    make(write_folder(tmp_path, {"a": 2}))
    with pytest.raises(ImmError, match=message):
        split_by_class(read_folder(tmp_path), 1).check()


PEAK = """
import resource, sys
from pathlib import Path
from imm.data.sources import read_task
from imm.data.tasks import Options
for folder in sys.argv[1:]:
    for _ in read_task(Path(folder), Options(image_size=224, max_memory_mb=1))[0].train.batches(16, seed=0):
        pass
    print(max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
"""


def test_ten_times_the_images_barely_raise_a_streams_memory(tmp_path):
    folders = [write_folder(tmp_path / str(count), {"a": count}) for count in (100, 1000)]
    output = subprocess.run([sys.executable, "-c", PEAK, *folders], capture_output=True, check=True).stdout
    small, large = map(int, output.split())
    assert large < 1.2 * small
