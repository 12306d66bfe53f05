import numpy as np
import torch
from pandas.testing import assert_frame_equal
from PIL import Image

import imm
from imm.data.images.pixels import ImagePreprocessing
from imm.data.memory import as_frame, read_examples
from imm.data.options import Options
from imm.evaluation.predictor import Predictor
from imm.merging.lora import fold_adapters
from imm.methods.stage import unpacked
from imm.models.head import add_classes, find_head
from imm.models.outputs import logits_of
from tests.imm.models.architectures import each_architecture

ONE_STEP = imm.Training(1, 4, "sgd", 1e-6, batch_norm="match", precision="float32")


@each_architecture
def test_it_grows_trains_merges_and_reloads(architecture, tmp_path):
    model, images = architecture.build(), torch.rand(4, 3, architecture.side, architecture.side)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # One step must be enough for its statistics.
    head, classes, posteriors = find_head(model, images), (), []
    for new in ("ab", "c"):
        classes = add_classes(model, head, classes, new)
        before = {name: model.get_parameter(name).clone() for name in head}
        imm.train(model, imm.from_tensors(images, torch.arange(4) % len(classes)), ONE_STEP)
        assert any(not torch.equal(model.get_parameter(name), before[name]) for name in head)
        batches = [(images[:2], torch.zeros(2))]
        fisher, covariances = imm.estimate_fisher(model, batches), imm.estimate_covariances(model, batches, block=64)
        posteriors.append(imm.Posterior(model.state_dict(), fisher, covariances, classes=classes, head=head))
    assert fisher[head[0]].any() and head[0] in covariances

    def reloaded(merged):
        merged.save(tmp_path / "merged.safetensors")
        imm.load_posterior(fresh := architecture.build().eval(), imm.Posterior.load(tmp_path / "merged.safetensors"))
        return logits_of(fresh, images)

    with torch.no_grad():
        both = reloaded(imm.merge(posteriors, "cov"))
        assert both.shape == (4, 3) and both.isfinite().all()
        # With all the weight on the last task, the merge must answer as the model does.
        torch.testing.assert_close(reloaded(imm.merge(posteriors, "mode", 1.0)), logits_of(model.eval(), images))


def coloured(classes, count, seed):
    """Noisy images whose class is their colour."""
    random = np.random.default_rng(seed)
    names = np.repeat(list(classes), count)
    pixels = [random.integers(0, 20, (16, 16, 3)) + 200 * np.eye(3, dtype=int)["rgb".index(name)] for name in names]
    return [Image.fromarray(one.astype(np.uint8)) for one in pixels], names.tolist()


def with_statistics(model, images):
    """Give BatchNorm the statistics that a pretrained model would have."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = None
    with torch.no_grad():
        model.train()(images)


@each_architecture
def test_auto_learns_merges_reloads_and_serves(architecture, tmp_path):
    model, preprocessing = architecture.build(), ImagePreprocessing((architecture.side,) * 2)
    first, second = (
        read_examples(*coloured(classes, 4, seed), Options(0.25, preprocessing=preprocessing)).task
        for seed, classes in enumerate(["rg", "rgb"])
    )
    with_statistics(model, next(first.train.batches(12))[0])

    def learn(previous, task):
        settings = imm.Training(1, 6, learning_rate=1e-4, precision="float32")
        options = {"pretrained": True, "alpha": 0.5}
        return imm.learn_task(model, previous, task.classes, task.train, task.validation, settings, **options)

    before = learn(None, first)
    learn(before, second).save(tmp_path / "state.safetensors")
    after = imm.Posterior.load(tmp_path / "state.safetensors")
    # Adapters are compared as the updates that they stand for.
    start, trained, merged = (fold_adapters(one).mean for one in (before, unpacked(after).statistics["trained"], after))
    weights = [name for name, one in trained.items() if one.ndim > 1 and one.shape == start[name].shape]
    moved = [name for name in weights if not torch.equal(trained[name].float(), start[name].float())]
    assert moved
    for name in moved:
        halfway = (start[name].float() + trained[name].float()) / 2
        torch.testing.assert_close(merged[name].float(), halfway, rtol=1e-3, atol=1e-6)

    images, names = coloured("rgb", 2, seed=2)
    learnt, reloaded = (
        Predictor(one.eval(), preprocessing, dict(enumerate(after.classes))).predict(as_frame(images))
        for one in (model, imm.restore(architecture.build(), after))
    )
    assert reloaded["prediction"].tolist() == names
    assert_frame_equal(reloaded, learnt)
