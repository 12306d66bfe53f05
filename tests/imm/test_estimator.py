import copy
import json
import pickle
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from sklearn.utils.validation import check_is_fitted

from imm import ImmError, IncrementalClassifier, RejectedError, Training
from imm.methods.auto.layout import ChooseFeatures
from tests.imm.data.samples import customers, messages, write_encoder

NEW = customers(60, seed=1)


@pytest.fixture(scope="module")
def fitted():
    """It has seen two of the three classes. A test that changes it makes a copy."""
    rows = customers(240).query("label != 'high'")
    return IncrementalClassifier(method="frozen", seed=np.int64(1)).partial_fit(
        rows.drop(columns="label"), rows["label"]
    )


def test_a_frame_of_raw_columns_is_read_by_name(fitted):
    assert fitted.classes_.tolist() == ["low", "middle"] and fitted.n_features_in_ == 4
    known = NEW["label"] != "high"
    assert fitted.score(NEW, NEW["label"], sample_weight=known) == 1 > fitted.score(NEW, NEW["label"])
    chances = fitted.predict_proba(NEW)
    np.testing.assert_allclose(chances.sum(1), 1, rtol=1e-12)
    np.testing.assert_array_equal(fitted.predict_proba(NEW.iloc[:, ::-1].rename(columns=str.upper)), chances)
    np.testing.assert_array_equal(fitted.predict_proba(NEW[fitted.feature_names_in_].to_numpy(object)), chances)
    assert fitted.novelty(NEW[~known]).mean() > fitted.novelty(NEW[known]).mean()
    assert fitted.predict(NEW[:0]).shape == (0,)


def test_saving_and_pickling_lose_nothing_that_a_later_batch_needs(fitted, tmp_path):
    fitted.save(tmp_path / "model.safetensors")
    loaded, pickled = IncrementalClassifier.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(fitted))
    assert loaded.get_params() == fitted.get_params()
    later = customers(120, seed=2).query("label == 'high'")
    for twin in (loaded, pickled):
        np.testing.assert_array_equal(twin.predict_proba(NEW), fitted.predict_proba(NEW))
        twin.partial_fit(later.drop(columns="label"), later["label"])
    np.testing.assert_array_equal(loaded.predict_proba(NEW), pickled.predict_proba(NEW))
    assert loaded.classes_.tolist() == ["high", "low", "middle"] and loaded.score(NEW, NEW["label"]) > 0.95
    assert len(fitted.classes_) == 2


def test_a_batch_that_is_turned_down_changes_nothing(fitted):
    classifier, rows = copy.deepcopy(fitted), customers(150, seed=3).query("label != 'high'")
    swapped = rows.pop("label").map({"low": "middle", "middle": "low"})
    with pytest.raises(RejectedError, match="accept=True"):
        classifier.partial_fit(rows, swapped)
    np.testing.assert_array_equal(classifier.predict_proba(NEW), fitted.predict_proba(NEW))
    classifier.partial_fit(rows, swapped, accept=True)
    assert not all(check.passed for check in classifier.checks_)
    assert not np.allclose(classifier.predict_proba(NEW), fitted.predict_proba(NEW))


def test_arrays_and_numbered_classes_in_a_cross_validated_pipeline():
    labels = np.resize([10, 9, -1], 90)
    rows = labels[:, None] + np.random.default_rng(0).normal(0, 0.05, (90, 3)) + 5 * (labels == 9)[:, None]
    pipeline = make_pipeline(StandardScaler(), IncrementalClassifier("mlp", training=Training(epochs=1)))
    assert cross_val_score(pipeline, rows, labels, cv=2, scoring="neg_log_loss", error_score="raise").min() > -0.2


def test_a_table_of_many_numbers_learns_new_classes_from_columns_that_the_first_batch_did_not_need(monkeypatch):
    """Its bins make it wider than any other input that gets cosines."""
    monkeypatch.setattr("imm.methods.auto.method.ChooseFeatures", partial(ChooseFeatures, cosine_width=600))
    random, labels = np.random.default_rng(0), np.arange(1600) % 4
    rows = random.normal(size=(1600, 120)) + 6 * np.eye(4, 120)[labels]
    model = IncrementalClassifier(training=Training(epochs=1))
    for pair in ((0, 1), (2, 3)):
        own = np.isin(labels, pair) & (np.arange(1600) < 1200)
        model.partial_fit(rows[own], labels[own])
    assert model.module_.backbone.hidden1.in_features > 4096 and model.score(rows[1200:], labels[1200:]) > 0.97


def test_texts_load_without_their_encoder(tmp_path):
    rows, texts = messages(["card", "parcel"], 30), ["card card card", "parcel parcel parcel help"]
    classifier = IncrementalClassifier(write_encoder(tmp_path / "encoder"), "frozen")
    classifier.partial_fit(rows["text"].tolist(), rows["label"]).save(tmp_path / "model.safetensors")
    shutil.rmtree(tmp_path / "encoder")
    loaded = IncrementalClassifier.load(tmp_path / "model.safetensors")
    assert loaded.predict(texts).tolist() == loaded.predict(pd.Series(texts)).tolist() == ["card", "parcel"]
    np.testing.assert_array_equal(loaded.predict_proba(texts), classifier.predict_proba(texts))


def test_images_as_objects_paths_and_bytes_and_fit_starts_again(fitted, tmp_path):
    colours = np.resize([[200, 0, 0], [0, 0, 200]], (40, 3))[:, None, None]
    pixels = colours + np.random.default_rng(0).integers(0, 50, (40, 4, 4, 3))
    images = [Image.fromarray(one.astype("uint8")) for one in pixels]
    classifier = copy.deepcopy(fitted).set_params(model="cnn").fit(images, [True, False] * 20)
    images[1].save(file := tmp_path / "blue.png")
    assert [classifier.predict([one]).item() for one in (images[0], file, str(file), file.read_bytes())] == [1, 0, 0, 0]
    assert classifier.classes_.dtype == bool
    assert json.loads(classifier.export(tmp_path / "model.pt2")[1].read_bytes())["pixels"]["size"] == [4, 4]


def test_scikit_learn_s_conventions(fitted):
    blank = clone(fitted)
    assert is_classifier(blank) and blank.get_params() == fitted.get_params()
    check_is_fitted(fitted)
    with pytest.raises(NotFittedError):
        check_is_fitted(blank)
    for name in (
        "estimators_unfitted",
        "no_attributes_set_in_init",
        "get_params_invariance",
        "set_params",
        "estimator_repr",
    ):
        getattr(estimator_checks, f"check_{name}")("IncrementalClassifier", blank)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda one: one.partial_fit(NEW, NEW["spend"]), "continuous"),
        (lambda one: one.partial_fit(NEW, NEW["label"][1:]), "one label for each"),
        (lambda one: one.predict(np.ones((2, 3))), "takes 4 columns"),
        (lambda one: one.predict(NEW.drop(columns="town")), "no column 'town'"),
        (lambda one: one.predict("one text"), "a list of examples"),
        (lambda one: one.set_params(depth=3), "no parameter 'depth'"),
    ],
)
def test_bad_input_is_named(fitted, call, message):
    with pytest.raises(ImmError, match=message):
        call(fitted)
