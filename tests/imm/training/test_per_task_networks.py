import pytest
import torch

from imm import Training, from_tensors, score
from imm.methods.learners import LEARNERS
from imm.methods.lesson import Lesson


@pytest.mark.parametrize("name", ["progressive", "pathnet"])
def test_forgets_exactly_nothing(name):
    torch.manual_seed(0)
    learner, inputs = LEARNERS[name], torch.randn(200, 4)
    network, logits = learner.own_model([4]), []
    for task in range(3):
        examples = from_tensors(inputs, 2 * task + (inputs[:, task] > 0).long())
        rows = [[2 * task, 2 * task + 1]]
        learner.learn(Lesson(network, examples, examples, Training(3, 32, weight_decay=0.1), softmaxes=rows))
        assert score(network, examples, rows).accuracy > 0.85
        logits.append(network(inputs).detach())
    reloaded = learner.own_model([4])
    reloaded.load_state_dict(network.state_dict())
    for earlier in logits:
        assert torch.equal(reloaded(inputs)[:, : earlier.shape[1]], earlier)
