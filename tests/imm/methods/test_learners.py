import pytest
import torch

from imm import DirectRunner, Posterior, State, Training, from_tensors, load_posterior, score
from imm.methods.learners import LEARNERS


@pytest.mark.parametrize("name", ["progressive", "pathnet"])
def test_forgets_exactly_nothing(name):
    method, inputs = LEARNERS[name](), torch.randn(200, 4)
    network, logits = method.own_model([4]), []
    state = State(Posterior(network.state_dict()))
    for task in range(3):
        examples = from_tensors(inputs, (inputs[:, task] > 0).long())
        settings, rows = Training(3, 32, weight_decay=0.1), [2 * task, 2 * task + 1]
        run = DirectRunner(network, rows, examples, examples, settings, task, task_identity=True)
        state = method.learn(state, run.task, run)
        assert score(network, examples.relabel(torch.tensor(rows)), [rows]).accuracy > 0.8
        logits.append(network(inputs).detach())
    load_posterior(reloaded := method.own_model([4]), state.weights)
    for earlier in logits:
        assert torch.equal(reloaded(inputs)[:, : earlier.shape[1]], earlier)


@pytest.mark.parametrize("trained", [False, True])
def test_joint_keeps_learning_the_batch_norm_statistics_that_it_began(trained):
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
    network[1].running_var += trained
    inputs, counts = torch.randn(64, 4), []
    network[1].register_forward_hook(lambda layer, *_: counts.append(int(layer.num_batches_tracked)))
    examples = from_tensors(inputs, (inputs[:, 0] > 0).long())
    run = DirectRunner(network, "ab", examples, examples, Training(1, 32))
    LEARNERS["joint"](3, -1).learn(State(Posterior(network.state_dict(), classes="ab")), run.task, run)
    assert max(counts) == (0 if trained else 6)
