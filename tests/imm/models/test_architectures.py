import torch

import imm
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
