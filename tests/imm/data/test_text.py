import json
import shutil

import pandas as pd
import pytest
import torch

from imm.data.examples import concatenate
from imm.data.memory import as_frame, read_examples
from imm.data.options import Options
from imm.data.passes import _batch_sizes, in_order
from imm.data.preprocessing import preprocessing_from_json
from imm.data.text.hub import encoder_config
from imm.data.unlabelled import frame_inputs
from imm.errors import ImmError
from imm.evaluation.predictor import Predictor
from imm.models.catalogue import build_model
from imm.models.head import find_head
from tests.imm.data.samples import messages, write_encoder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


def read(frame, encoder, **options):
    return read_examples(frame.drop(columns="label"), frame["label"], Options(encoder=encoder, **options))


def test_tokens_by_hand_and_long_texts_are_cut_and_counted(encoder):
    texts = ["My card", "lost " * 50]
    _, preprocessing, notes = read_examples(texts, ["a", "b"], Options(encoder=encoder))
    inputs = frame_inputs(as_frame(texts, preprocessing), preprocessing)
    assert inputs["input_ids"].tolist() == [[2, 5, 6, 3] + [0] * 16, [2] + [8] * 18 + [3]]
    assert inputs["attention_mask"].sum(1).tolist() == [4, 20] and len(inputs) == 2
    assert notes == ["Columns read as text: text.", "1 of 2 texts were cut to their first 20 tokens."]


@torch.no_grad()
def test_padding_and_batch_size_change_nothing(encoder):
    frame = messages(["card", "late"], 40)
    task, preprocessing, _ = read(frame.assign(amount=frame.index % 7), encoder)
    model = build_model(encoder, preprocessing.factory_shape, 2, pretrained=True).eval()
    examples = concatenate([task.validation, task.train])
    alone = torch.cat([model(**inputs) for inputs, _ in examples.batches(1)])
    for batch_size in (2, 64):
        logits, labels = map(torch.cat, zip(*in_order(lambda x: model(**x), examples, "cpu", batch_size), strict=True))
        torch.testing.assert_close(logits, alone)
        assert torch.equal(labels, examples.labels)
    assert find_head(model, next(examples.batches(2))[0]) == ("head.weight", "head.bias")


def test_batches_hold_little_padding_and_every_example_once(encoder):
    train = read(messages(["card", "late"], 101), encoder, validation=0).task.train
    masks = [inputs["attention_mask"] for inputs, _ in train.batches(8, seed=0)]
    assert sorted(torch.cat([mask.sum(1) for mask in masks]).tolist()) == sorted(train.store.lengths.tolist())
    assert sum(mask.sum() for mask in masks) > 0.95 * sum(mask.numel() for mask in masks)


def test_a_pass_starts_a_new_batch_where_padding_would_cost_more_than_a_call():
    assert _batch_sizes([5, 5, 6, 9, 9, 40, 41], 64, 20) == [5, 2]
    assert _batch_sizes([5, 5, 6, 9, 9, 40, 41], 3, float("inf")) == [3, 3, 1]


def test_a_stored_model_serves_strings_without_its_source(tmp_path):
    encoder = write_encoder(tmp_path / "encoder")
    preprocessing = read(messages(["card", "late"], 5), encoder).preprocessing
    model = build_model(encoder, None, 2, pretrained=True).eval()
    stored, config = json.loads(json.dumps([preprocessing.to_json(), encoder_config(encoder)]))
    shutil.rmtree(encoder)
    rebuilt = build_model(encoder, None, 2, {"config": config}).eval()
    rebuilt.load_state_dict(model.state_dict())
    frame, classes = pd.DataFrame({"TEXT": ["my card", None, "late parcel"]}), {0: "card", 1: "late"}
    answers = Predictor(rebuilt, preprocessing_from_json(stored), classes).predict(frame)
    pd.testing.assert_frame_equal(answers, Predictor(model, preprocessing, classes).predict(frame))


def test_a_later_batch_may_lack_the_other_columns_and_bring_more_text(encoder):
    frame = messages(["card", "late"], 20)
    before = read(frame.assign(size=1), encoder).preprocessing
    _, after, notes = read(frame.assign(subject=frame["text"]), encoder, preprocessing=before)
    assert notes[:2] == ["Columns read as text: subject.", "Columns missing from this batch, and taken as blank: size."]
    inputs = frame_inputs(pd.DataFrame({"subject": ["my"], "text": ["card"]}), after)
    assert (inputs["input_ids"].tolist(), inputs["columns"].shape[1:]) == ([[2, 6, 5, 3]], before.factory_shape)


def test_a_model_that_reads_no_text_says_so():
    frame = messages(["card", "late"], 20)
    assert "Columns left out, as this model reads no text: text." in read(frame.assign(size=1), None).notes
    with pytest.raises(ImmError, match="only text"):
        read(frame, None)
