import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch import nn

from imm import ImmError, Posterior, Training, estimate_fisher, from_tensors, learn_task, restore, score, train
from imm.models.builtin import cnn, mlp
from imm.moments import taps
from imm.moments.features import features_and_logits
from imm.moments.taps import choose_taps, pooled
from tests.imm.methods.auto.test_stage import PAIRS, examples, learn, task

AS_IMAGES = {"wrap": lambda inputs: inputs.view(-1, 1, 8, 8)}


def narrow_cnn():
    torch.manual_seed(0)
    return cnn([1, 8, 8], 2, width=8, hidden=4)


def test_pooling_by_hand():
    image = torch.tensor([[[[1.0, 7, -9, -9], [0, 0, 16, 16]]]])
    assert pooled(nn.Conv2d(1, 1, 1), image, 2)[0].tolist() == pytest.approx([2, -3, 0, 4])
    tokens = torch.tensor([[[1.0, -8], [7, -10]]])
    assert pooled(nn.Linear(2, 1), tokens, 1)[0].tolist() == pytest.approx([2, -3])


@pytest.mark.parametrize(
    ("most", "expected"),
    [
        (2048, {"conv2": 4, "conv3": 4, "conv4": 4}),
        (128, {"conv2": 2, "conv3": 2, "conv4": 2}),
        (16, {"conv2": 1, "conv3": 1}),
        (7, {}),
    ],
)
def test_taps_fit_their_budget_and_vary_like_the_heads_input(monkeypatch, most, expected):
    monkeypatch.setattr(taps, "MOST_FEATURES", most)
    model, images = cnn([1, 8, 8], 2, width=8, hidden=32).eval(), torch.randn(40, 1, 8, 8)
    chosen = choose_taps(model, model.head, images)
    assert {tap.layer: tap.grid for tap in chosen} == expected
    spread = features_and_logits(model, ["head.weight"], images, chosen)[0].var(0)
    assert spread.mean().item() == pytest.approx(spread[:32].mean().item(), rel=0.05)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.windows, self.plain, self.beside, self.head = (nn.Linear(4, 4) for _ in range(6))

    def forward(self, tokens):
        tokens = self.twice(self.twice(self.first(tokens)))
        tokens = self.windows(tokens.transpose(0, 1)).transpose(0, 1)
        return self.head((self.plain(tokens) + self.beside(tokens)).mean(1))


@pytest.mark.parametrize("length", [1, 5, 6])
def test_only_a_layer_with_one_new_input_for_each_example_is_tapped(length):
    model = Awkward()
    assert [tap.layer for tap in choose_taps(model, model.head, torch.randn(6, length, 4))] == ["plain"]


def test_perceptrons_and_models_of_tokens_have_no_taps():
    model = mlp([4], 2, [8, 8])
    assert not choose_taps(model, model.head, torch.randn(6, 4))
    model = nn.Sequential(nn.Embedding(9, 4), Awkward())
    assert not choose_taps(model, model[1].head, torch.randint(9, (6, 5)))


@pytest.fixture(scope="module")
def deep():
    model = narrow_cnn()
    tasks = [task(pair, slice(500), **AS_IMAGES) for pair in PAIRS]
    return model.eval(), learn(model, tasks), tasks


def test_the_deep_head_keeps_what_a_narrow_last_layer_loses(deep):
    model, posterior, tasks = deep
    plain, test = narrow_cnn(), examples(range(10), **AS_IMAGES)
    assert learn(plain, tasks, plain_head=True).details["head"] == "linear" and posterior.details["head"] == "deep"
    assert score(model, test).accuracy > 0.9 > 0.7 > score(plain, test).accuracy


def test_the_deep_head_is_discriminant_analysis_of_all_examples():
    model, (train, _), classes = narrow_cnn().eval(), task(range(4), slice(300), **AS_IMAGES)[1:], "abcd"
    train = train.select(torch.cat([(train.labels == label).nonzero()[:20, 0] for label in range(4)]).sort().values)
    posterior = None
    for part in torch.arange(len(train)).chunk(2):
        posterior = learn_task(
            model, posterior, classes, train.select(part), train.select(part[:0]), method="untrained"
        )
    images, labels = next(train.batches(len(train)))
    bare = narrow_cnn().eval()
    features = features_and_logits(bare, posterior.head, images, taps.taps_of(posterior))[0].double()
    means = torch.stack([features[labels == label].mean(0) for label in range(4)])
    within, width = (features - means[labels]).T.cov(correction=0), features.shape[1]
    precision = (within + width / (width + len(train)) * within.diagonal().mean() * torch.eye(width)).inverse()
    expected = features @ precision @ means.T - (means @ precision * means).sum(1) / 2
    torch.testing.assert_close(model(images).log_softmax(1), expected.log_softmax(1).float(), atol=0.02, rtol=1e-3)


def test_it_is_restored_from_a_file_copied_and_taken_off_again(deep, tmp_path):
    model, posterior, _ = deep
    posterior.save(tmp_path / "deep")
    images = torch.rand(5, 1, 8, 8)
    again = copy.deepcopy(restore(narrow_cnn(), Posterior.load(tmp_path / "deep"))).eval()
    assert torch.equal(again(images), model(images))
    assert list(again.state_dict()) == list(narrow_cnn().state_dict())
    restore(again, Posterior(posterior.mean, classes=posterior.classes))
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in again.modules())


def test_threads_that_share_a_model_get_their_own_answers(deep):
    model, batches, both = copy.deepcopy(deep[0]), torch.rand(2, 3, 1, 8, 8), Barrier(2)
    expected = [model(images) for images in batches]

    def meet(*_):
        both.wait(60)

    model.hidden.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as threads:
        torch.testing.assert_close(list(threads.map(model, batches)), expected)


def test_a_tap_that_the_model_skips_is_named(deep):
    with pytest.raises(ImmError, match="reads conv2, which the model skipped"):
        deep[0].head(torch.rand(1, 4))


def test_the_trunk_under_taps_stays_after_the_first_task(deep):
    _, last, tasks = deep
    assert torch.equal(learn(narrow_cnn(), tasks[:1]).mean["conv1.weight"], last.mean["conv1.weight"])


def test_training_the_fisher_and_other_weights_go_through_the_models_own_head(deep):
    model, posterior, _ = deep
    images, labels = torch.rand(6, 1, 8, 8), torch.arange(6)
    plain = restore(narrow_cnn(), Posterior(posterior.mean, classes=posterior.classes)).eval()
    measured, loaded, trained = (copy.deepcopy(model) for _ in range(3))
    torch.testing.assert_close(*(estimate_fisher(one, [(images, labels)]) for one in (measured, plain)))
    assert torch.equal(measured(images), model(images))
    loaded.load_state_dict(plain.state_dict())
    assert torch.equal(loaded(images), plain(images))
    for one in (trained, plain):
        train(one, from_tensors(images, labels), Training(1))
    assert torch.equal(trained(images), plain(images))


def test_plain_head_drops_the_taps_at_any_task(deep):
    posterior = learn(narrow_cnn(), deep[2][:1], deep[1], plain_head=True)
    assert (posterior.details["taps"], posterior.moments["means"].shape) == ([], (10, 4))


def test_a_model_is_copied_after_a_call_that_stopped_short(deep):
    model, images = copy.deepcopy(deep[0]), torch.rand(2, 1, 8, 8)
    model[:-1](images)
    assert torch.equal(copy.deepcopy(model)(images), deep[0](images))


def test_a_map_smaller_than_the_grid_fills_it():
    assert pooled(nn.Conv2d(1, 1, 1), torch.full((1, 1, 1, 1), 4.0), 2)[0].tolist() == pytest.approx([2] * 4)


def test_taps_stay_above_rounding_when_the_heads_input_is_constant():
    model = narrow_cnn().eval()
    nn.init.zeros_(model.hidden.weight), nn.init.ones_(model.hidden.bias)
    model.hidden.weight.data += 1e-7
    learn(model, [task(PAIRS[1], slice(300), **AS_IMAGES)], method="untrained")
    assert score(model, examples(PAIRS[1], **AS_IMAGES)).accuracy > 0.85


def test_a_pretrained_float64_model_trains():
    model, wrap = narrow_cnn().double(), {"wrap": lambda inputs: inputs.view(-1, 1, 8, 8).double()}
    learn(model, [task(PAIRS[0], slice(200), **wrap)], pretrained=True)
    assert score(model, examples(PAIRS[0], **wrap)).accuracy > 0.9


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_that_masks_its_padding_learns_without_taps():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
            self.head = nn.Linear(8, 2)

        def forward(self, rows):
            return self.head(self.encoder(rows, src_key_padding_mask=rows.eq(0).all(2)).mean(1))

    posterior = learn(Masked(), [task(PAIRS[0], slice(200), wrap=lambda inputs: inputs.view(-1, 8, 8))])
    assert not posterior.details["taps"] and "encoder.layers.1.linear1.weight" in posterior.covariances
