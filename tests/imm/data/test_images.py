import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from imm.data.examples import concatenate
from imm.data.options import ReadOptions
from imm.data.preprocessing import ImagePreprocessing
from imm.data.sources import read_path, read_task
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
    assert read_path(write_folder(tmp_path, {"car": 2, "train": 2})).classes == ("car", "train")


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
    source = read_path(write_folder(tmp_path, {"a": 20, "b": 20}))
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
    sequence = split_by_class(read_path(tmp_path), 1, options)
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
        split_by_class(read_path(tmp_path), 1).check()


def test_a_zip_a_wrapper_and_a_table_of_paths_all_read_as_the_folder(tmp_path):
    folder = write_folder(tmp_path / "week5/week5", {"a": 6, "é": 6})
    expected = digests(read_task(folder)[0])
    flat = shutil.make_archive(tmp_path / "flat", "zip", folder)
    wrapped = shutil.make_archive(tmp_path / "other", "zip", folder.parent)
    (tmp_path / "listed/images").mkdir(parents=True)
    rows = [(shutil.copy(file, tmp_path / f"listed/images/{n}.png"), file) for n, file in enumerate(folder.glob("*/*"))]
    lines = "".join(f"images\\{copy.name},{file.parent.name}\n" for copy, file in rows)
    (tmp_path / "listed/labels.csv").write_text("file,label\n" + lines)
    listed = shutil.make_archive(tmp_path / "listed", "zip", tmp_path, "listed")
    for path in (folder.parent, flat, wrapped, "listed", "listed/labels.csv", listed):
        task, _ = read_task(tmp_path / path)
        assert (task.classes, digests(task)) == (("a", "é"), expected)
    streamed = read_task(tmp_path / flat, Options(max_memory_mb=0))[0]
    assert torch.equal(everything(streamed.train, 2)[0], everything(task.train)[0])
    rows[0][0].rename(tmp_path / "listed/images/unlisted.png")
    with pytest.raises(ImmError, match="row 2, column 'file': there is no such image"):
        read_path(tmp_path / "listed")


def test_every_file_is_accounted_for(tmp_path):
    write_folder(tmp_path, {"a": 2, "b": 2})
    (tmp_path / "corrections.csv").write_text("path,label\na/0.png,b\n")
    for name in ("bed.zip", "README.md", "~$book.xlsx"):
        (tmp_path / name).write_text("x")
    files = read_path(tmp_path).files
    assert len(files.read) == 4
    assert files.unread == (f"{tmp_path}/bed.zip", f"{tmp_path}/corrections.csv")
    assert files.passed_over == (f"{tmp_path}/README.md", f"{tmp_path}/~$book.xlsx")


def test_folders_that_may_not_be_the_classes_are_refused_until_declared(tmp_path):
    write_folder(tmp_path / "site_a", {"cat": 1, "dog": 1})
    with pytest.raises(ImmError, match="ambiguous: 'site_a' could be one class"):
        read_path(tmp_path)
    assert read_path(tmp_path, ReadOptions(classes=["cat"])).classes == ("cat", "dog")
    write_folder(tmp_path / "site_b", {"cat": 1})
    with pytest.raises(ImmError, match="ambiguous: the class could be 'site_b', or 'cat'"):
        read_path(tmp_path)
    assert read_path(tmp_path, ReadOptions(classes=["site_a", "site_b"])).classes == ("site_a", "site_b")


def test_a_phones_photo_for_a_model_with_one_channel(tmp_path):
    from pillow_heif import from_pillow

    (tmp_path / "a").mkdir()
    from_pillow(Image.new("RGB", (64, 64), (200, 200, 200))).save(tmp_path / "a/IMG_1.HEIC")
    own = ImagePreprocessing((8, 8), 3, (0.4, 0.5, 0.6), (0.25,))
    inputs, _ = everything(read_task(tmp_path, Options(images=own, channels=1))[0].train)
    torch.testing.assert_close(inputs, torch.full((1, 1, 8, 8), (200 / 255 - 0.5) / 0.25), atol=0.05, rtol=0)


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
