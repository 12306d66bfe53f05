import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import betabinom, t

from imm import IncrementalClassifier, RejectedError
from imm.evaluation.bounds import Gate
from imm.evaluation.checks import Answers, ClassRecord
from imm.evaluation.estimate import Simulation
from imm.evaluation.gate import Comparison, Estimate, Evidence, check_against_champion
from imm.evaluation.labels import _chance_of_so_few, check_classes_agree, check_ruled_out, check_signal, has_dropped
from imm.statistics.moments import Moments
from tests.imm.evaluation.samples import gaussians, narrow_features  # noqa: F401

RECORDS = dict.fromkeys("ab", ClassRecord(0.9, 198))


def answers(right, total=100, lead=1.0):
    """Each of two classes has `total` examples, of which the first `right` are answered rightly."""
    labels = torch.arange(2).repeat_interleave(total)
    guesses = torch.where(torch.arange(total).repeat(2) < right, labels, 1 - labels)
    return Answers("ab", lead * torch.nn.functional.one_hot(guesses, 2).float(), labels)


def objections(champion, candidate, **changes):
    priors = torch.zeros(2, 2)
    evidence = Evidence(champion, *priors, RECORDS, 0.0, False, Comparison(champion, candidate), None, {}, None)
    return " ".join(str(one) for one in check_against_champion(Gate(), replace(evidence, **changes)) if not one.passed)


def test_the_tail_is_the_beta_binomials():
    assert _chance_of_so_few(3, 20, ClassRecord(0.8, 50)) == pytest.approx(betabinom.cdf(3, 20, 41, 11))


def test_a_drop_allows_for_the_noise_of_the_batch_and_of_the_record():
    # The usual accuracy is 0.89998, and the variance (0.16 + 0.09002 * 100 / 198) / 200.
    check = has_dropped(Gate(), answers(80), RECORDS)
    assert check.bound == pytest.approx(0.89998 - 3.5 * (0.20546 / 200) ** 0.5, abs=1e-4) and check.passed
    assert not has_dropped(Gate(), answers(75), RECORDS).passed
    assert has_dropped(Gate(), answers(8, 10), RECORDS).passed


def test_ruled_out_labels_count_against_what_is_usual():
    # A lead of 3 leaves the other class 4.7%, which is under 15% of a half. A lead of 2 leaves it 11.9%.
    sure = answers(8, 10, lead=3)
    assert (sure.ruled_out.sum(), answers(8, 10, lead=2).ruled_out.sum()) == (4, 0)
    assert not check_ruled_out(Gate(), sure, RECORDS).passed
    assert check_ruled_out(Gate(), sure, dict.fromkeys("ab", ClassRecord(0.8, 198, 0.15))).passed


def test_a_drop_is_drift_only_if_the_inputs_are_familiar_and_learning_helps():
    assert not objections(answers(70), answers(80))
    assert "noisy" in objections(answers(70), answers(72))
    assert "units" in objections(answers(70), answers(90), shift=0.5)
    assert not objections(answers(30), answers(90), shift=0.5, new_inputs=True)


def test_a_weak_champion_notices_a_swap_by_the_labels_that_it_rules_out():
    weak = dict.fromkeys("ab", ClassRecord(0.55, 6))
    doubtful, certain = answers(1, 6, lead=0.1), answers(1, 6, lead=9.0)
    assert "The champion takes" not in objections(doubtful, doubtful, records=weak)
    assert "takes 'a' as 'b', 'b' as 'a'" in objections(certain, certain, records=weak)


def test_two_classes_that_are_ordered_the_wrong_way_round_are_swapped():
    """The champion always prefers a third class, so neither its accuracy nor what it rules out shows the swap."""

    def found(lead):
        pair = answers(40, 40, lead)
        hidden = Answers("abc", torch.nn.functional.pad(pair.logits, (0, 1), value=0.5), pair.labels)
        records = dict.fromkeys("abc", ClassRecord(0.02, 50))
        return next(check_classes_agree(hidden, hidden, records))

    assert found(0.2).passed and found(0.0).passed
    assert "takes 'a' as 'b', 'b' as 'a'" in str(found(-0.2))


def test_inputs_that_moved_far_need_only_a_small_drop():
    assert not objections(answers(16, 20), answers(18, 20))
    assert "Check their units" in objections(answers(16, 20), answers(18, 20), shift=0.5)
    drifting = dict.fromkeys("ab", RECORDS["a"]._replace(shift=0.1))
    assert not objections(answers(16, 20), answers(18, 20), shift=0.5, records=drifting)
    assert "Check their units" in objections(answers(16, 20), answers(18, 20), shift=1.0, records=drifting)


def test_a_holdout_lets_a_batch_correct_the_champion():
    assert "'a' as 'b', 'b' as 'a'" in objections(answers(10), answers(90))
    assert not objections(answers(10), answers(90), holdout=Comparison(answers(10), answers(90)))
    assert objections(answers(10), answers(90), holdout=Comparison(answers(90), answers(10)))


def test_one_damaged_class_is_named_and_a_measurement_outranks_its_estimate():
    estimates = {"a": Estimate(0.9, 0.8, 0.8, 1000), "b": Estimate(0.9, 1, 1, 1000)}
    assert "damage 'a'" in objections(answers(9, 10), answers(9, 10), estimates=estimates)
    assert not objections(answers(90), answers(90), estimates=estimates)


def test_a_class_is_damaged_only_if_it_also_loses_under_the_priors_that_are_served():
    """The candidate leans a little more to b, which turns some of a's answers only when both are equally likely."""
    champion = answers(90)
    candidate = replace(champion, logits=champion.logits.index_fill(0, torch.arange(15), 0) + torch.tensor([0, 0.1]))
    assert "damage 'a'" in objections(champion, candidate)
    prior = torch.tensor([0.5, 0])
    assert "damage" not in objections(champion, candidate, prior=prior, new_prior=prior)
    assert "damage 'a'" in objections(champion, candidate, prior=prior)


def test_after_training_an_estimated_loss_counts_only_beyond_what_the_batch_disproves():
    few, alike = answers(9, 10), dict.fromkeys("abc", Estimate(0.9, 0.8, 0.8, 1000))
    assert "would damage 'a', 'b', 'c'" in objections(few, few, estimates=alike)
    assert not objections(few, few, estimates=alike, carry_error=0.1)
    absent = alike | {"c": Estimate(0.9, 0.6, 0.6, 1000)}
    assert "would damage 'c'" in objections(few, few, estimates=absent, carry_error=0.1)


def test_new_classes_must_beat_guessing_unless_they_are_too_few_to_tell():
    def passed(one):
        return [check.passed for check in check_signal(Gate(), one, one, 0)]

    assert (passed(answers(55)), passed(answers(65)), passed(answers(5, 10))) == ([False], [True], [])


def test_the_simulation_gives_students_t_between_two_classes():
    features = torch.tensor([[-2.0], [0], [0], [2]])
    moments = Moments.measure("ab", features, torch.tensor([0, 0, 1, 1]))
    simulation = Simulation(torch.tensor([[-1.0], [1]]), torch.zeros(2), moments, torch.zeros(2))
    # Each mean is one deviation from the border, and t with four degrees of freedom has a variance of 2.
    assert simulation.accuracy(1).mean() == pytest.approx(t.cdf(2**0.5, 4), abs=0.03)


def learnt(model, rows):
    return model.partial_fit(rows.drop(columns="label"), rows["label"])


@pytest.mark.usefixtures("narrow_features")
def test_no_single_cell_costs_a_class_two_points_and_spoilt_batches_give_their_cause():
    champion = learnt(IncrementalClassifier(), gaussians(4, 600))
    batch, test = gaussians(4, 600, seed=1), gaussians(4, 4000, seed=2)

    def accuracy(rows):
        right = learnt(copy.deepcopy(champion), rows).predict(test.drop(columns="label")) == test["label"]
        return right.groupby(test["label"]).mean()

    clean = accuracy(batch)
    for row in (0, 1):
        assert (clean - accuracy(batch.assign(x3=batch["x3"].mask(batch.index == row, 999999)))).max() <= 0.02
    with pytest.raises(RejectedError, match="Check their units"):
        learnt(champion, batch.assign(x3=2.54 * batch["x3"], x4=2.54 * batch["x4"]))
    with pytest.raises(RejectedError, match="noisy"):
        learnt(champion, batch.assign(label=batch["label"].mask(batch.index < 240, np.roll(batch["label"], 1))))


@pytest.mark.usefixtures("narrow_features")
def test_a_column_that_was_constant_may_begin_to_vary_far_from_its_value():
    first, later = gaussians(4, 300, apart=1.5), gaussians(4, 600, seed=1, apart=1.5)
    model = learnt(learnt(IncrementalClassifier(), first.assign(x0=0.0, x1=0.0)), later)
    assert model.state_.tasks == 2


@pytest.mark.usefixtures("narrow_features")
def test_a_rare_class_keeps_its_share_of_the_answers_on_steady_data():
    model, shares, mix = IncrementalClassifier(), [], {"shares": [0.95, 0.05]}
    inputs = gaussians(2, 5000, seed=99, **mix).drop(columns="label")
    for seed in range(6):
        shares.append((learnt(model, gaussians(2, 1000, seed, **mix)).predict(inputs) == "c1").mean())
    assert 0 < max(shares) < 1.5 * min(shares), shares


def test_the_record_of_the_first_classes_follows_their_crowding_by_later_ones():
    random, model = np.random.default_rng(0), IncrementalClassifier(method="frozen")
    centres, labels = 0.45 * random.normal(size=(40, 24)), np.arange(1600) % 40
    rows = centres[labels] + random.normal(size=(1600, 24))
    for batch in range(5):
        model.partial_fit(rows[labels // 8 == batch], labels[labels // 8 == batch], accept=True)
    first = np.arange(4000) % 8
    measured = model.score(centres[first] + random.normal(size=(4000, 24)), first)
    recorded = np.mean([model.records_[str(label)].accuracy for label in range(8)])
    assert recorded == pytest.approx(measured, abs=0.1)
