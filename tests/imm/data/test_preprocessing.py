import io
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image

from imm.data.preprocessing import (
    ImagePreprocessing,
    Preprocessing,
    TablePreprocessing,
    preprocessing_from_json,
)
from imm.errors import ImmError

IMAGES = ImagePreprocessing((32, 32), 3, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), 0.875, "bicubic")


@pytest.mark.parametrize("preprocessing", [Preprocessing(), IMAGES, TablePreprocessing(("a",), (0.1,), (1 / 3,))])
def test_json_round_trip(preprocessing):
    assert preprocessing_from_json(json.loads(json.dumps(preprocessing.to_json()))) == preprocessing


def test_an_unknown_kind_is_refused():
    with pytest.raises(ImmError, match="audio"):
        preprocessing_from_json({"kind": "audio"})


@pytest.mark.parametrize("shape", [(32, 32), (75, 100), (131, 47), (9, 20)])
def test_images_are_prepared_as_torchvision_does(shape):
    from torchvision import transforms

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8))
    resized = transforms.CenterCrop(32)(transforms.Resize(36, Image.Resampling.BICUBIC)(image))
    expected = transforms.Normalize(IMAGES.mean, IMAGES.std)(transforms.ToTensor()(resized))
    torch.testing.assert_close(IMAGES.finish(IMAGES.pixels(image)), expected, atol=2.1 / 255 / 0.2, rtol=0)


@pytest.mark.parametrize("mode", ["squash", "border"])
@pytest.mark.parametrize("shape", [(75, 100), (131, 47)])
def test_other_crop_modes_are_timms(mode, shape):
    from timm.data import create_transform

    smooth = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 3, 3), dtype=np.uint8)).resize(shape)
    settings = {"mean": IMAGES.mean, "std": IMAGES.std, "crop_pct": IMAGES.crop, "interpolation": "bicubic"}
    expected = create_transform(32, crop_mode=mode, **settings)(smooth)
    actual = IMAGES.finish(replace(IMAGES, crop_mode=mode).pixels(smooth))
    torch.testing.assert_close(actual, expected, atol=2.1 / 255 / 0.2, rtol=0)


def test_exif_rotation_is_applied():
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.array([[1, 2, 3], [4, 5, 6]], np.uint8)).save(file, "PNG", exif=exif)
    assert ImagePreprocessing((3, 2), 1).pixels(Image.open(file)).tolist() == [[[4, 1], [5, 2], [6, 3]]]


def test_a_constant_column_is_only_centred():
    fitted = TablePreprocessing.fit(("a", "b"), np.array([[1, 0.1], [3, 0.1]] * 3))
    torch.testing.assert_close(fitted.encode(pd.DataFrame({"a": [5], "b": [1.1]}), ""), torch.tensor([[3.0, 1.0]]))
