import sys
from dataclasses import dataclass, replace

import pytest
import torch

from imm import ImmError, Posterior, Training
from imm.methods.method import Derivation, Measurement, Method, State
from imm.methods.runner import DirectRunner
from imm.methods.statistics import Fisher
from imm_flows import verify
from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.flows.hosting import hosted_flow
from imm_flows.steps.start import Start
from imm_flows.steps.task_runner import DerivationRunner, StoredState, TaskRunner
from imm_flows.steps.tensors import StoredPosterior, drop_tensors, inputs_first, open_posterior, refs_of
from imm_flows.store.store import Store
from imm_flows.store.upkeep import check_store
from imm_flows.studies.setting import Setting
from imm_flows.studies.sweeps import read_study

pytestmark = pytest.mark.usefixtures("pipeline")
TRAINING = Training(epochs=1, batch_size=16)


@dataclass(frozen=True)
class Fit(Measurement):
    kind = "train"

    def measure(self, lesson, *inputs):
        lesson.train()
        return lesson.snapshot(rate=0.5)


@dataclass(frozen=True)
class Shares:
    old: float = 0.25
    most: float = float("inf")


@dataclass(frozen=True)
class Add(Derivation):
    kind = "sum"
    exact = True
    shares: Shares = Shares()

    def derive(self, *inputs):
        values = [one.fisher["hidden1.weight"].clamp(max=self.shares.most) for one in inputs]
        return Posterior({}, {"hidden1.weight": self.shares.old * sum(values[:-1]) + values[-1]})


@dataclass(frozen=True)
class Summing(Method):
    def learn(self, state, task, run):
        weights = run(Fit(), state.weights)
        fisher = run(Fisher(), weights)
        total = run(Add(), *state.statistics.values(), weights | fisher)
        return State(weights, statistics={"sum": total}, own={"fisher": fisher}, tasks=state.tasks + 1)


def learn(store, setting):
    @hosted_flow("stages")
    def stages():
        run = Dispatcher(store)
        first = setting.train[0]
        given = {"checkpoint": None, "sample": first, "kept": None, "classes": first.classes, "seed": 0}
        start = run(Start(network=setting.network, preprocessing=setting.preprocessing, **given))
        states.append(StoredState(weights=(start.ref,)))
        for seed, (train, validation) in enumerate(zip(setting.train, setting.validation, strict=True)):
            runner = TaskRunner(run, train.name, setting.network, (train,), (validation,), TRAINING, seed)
            states.append(StoredState.of(Summing().learn(states[-1].open(store), runner.task, runner)))
        computed.update(run.counts(cached=False))
        with pytest.raises(ImmError, match="must come from the runner"):
            DerivationRunner(run, "")(Add(), replace(StoredPosterior(store, states[-1].weights), count=1))

    states, computed = [], {}
    stages()
    return states, computed


@pytest.fixture
def setting(write_study):
    return Setting(read_study(write_study(tasks={"source": "table.csv", "split": 3}))[0].study)


def test_the_library_and_the_pipeline_give_the_same_bits(setting):
    with Store() as store:
        states, _ = learn(store, setting)
        state = State(open_posterior(store, states[0].weights))
        model = setting.network.holding(state.weights)
        for seed, (train, validation) in enumerate(zip(setting.train, setting.validation, strict=True)):
            run = DirectRunner(model, train.classes, train.examples(), validation.examples(), TRAINING, seed)
            state = Summing().learn(state, run.task, run)
        stored = states[-1].open(store)
        assert (stored.weights.classes, stored.weights.details) == (state.weights.classes, state.weights.details)
        torch.testing.assert_close(dict(stored.weights.mean), dict(state.weights.mean), rtol=0, atol=0)
        sums = (dict(one.statistics["sum"].fisher) for one in (stored, state))
        torch.testing.assert_close(*sums, rtol=0, atol=0)
        (trained,) = refs_of(stored.weights)
        assert store.follow(trained).values["rate"] == store.resolve(trained).data.metrics["rate"] == 0.5
    with pytest.raises(ImmError, match="--run-code"):
        verify(states[-1].statistics["sum"][0].run_id)


def test_dropped_sums_stay_whole_and_are_recomputed_from_their_recipe(setting, monkeypatch):
    with Store() as store:
        sums = [state.statistics["sum"][0] for state in learn(store, setting)[0][1:]]
        before = open_posterior(store, (sums[1],)).fisher["hidden1.weight"]
        with pytest.raises(ImmError, match="must stay"):
            drop_tensors(store, sums[0])
        for module in ("tensors", "method"):
            monkeypatch.setattr(f"imm_flows.steps.{module}.is_users", lambda reference: False)
        for ref in sums[:2]:
            path = store.tensors(ref)
            drop_tensors(store, ref)
            assert not path.exists()
    with Store() as store:
        assert learn(store, setting)[1] == {}
        assert check_store(store)[1] == []
        monkeypatch.setattr(Shares.__init__, "__defaults__", (0.9, 0.0))
        assert torch.equal(open_posterior(store, (sums[1],)).fisher["hidden1.weight"], before)
    assert verify(sums[2].run_id).recomputed == 3


def test_a_chain_may_be_longer_than_python_recurses():
    last = 2 * sys.getrecursionlimit()
    assert list(inputs_first(last, lambda number: range(max(number - 2, 1), number))) == list(range(1, last + 1))
