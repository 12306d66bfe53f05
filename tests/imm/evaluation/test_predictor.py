import math

import pandas as pd
import pytest
from torch import nn

from imm.data.preprocessing import TablePreprocessing
from imm.errors import ImmError
from imm.evaluation.predictor import Predictor

AS_LOGITS = Predictor(nn.PReLU(init=1), TablePreprocessing(tuple("abcd"), (0,) * 4, (1,) * 4), {0: "A", 1: "B", 3: "D"})


def test_top_classes_and_probabilities_by_hand():
    rows = pd.DataFrame([[0, math.log(3), 99, math.log(4)], [-3e4, -2e4, 0, -2.5e4]], columns=list("abcd"))
    answers = AS_LOGITS.predict(rows, top=5, probabilities=True)
    assert answers.filter(like="prediction").to_numpy().tolist() == [["D", "B", "A"], ["B", "D", "A"]]
    assert answers.filter(regex=r"probability(_\d)?$").iloc[0].tolist() == pytest.approx([4 / 8, 3 / 8, 1 / 8])
    expected = {"probability of A": 1 / 8, "probability of B": 3 / 8, "probability of D": 4 / 8}
    assert answers.filter(like=" of ").iloc[0].to_dict() == pytest.approx(expected)
    with pytest.raises(ImmError, match="at least 1"):
        AS_LOGITS.predict(rows, top=0)


def test_answers_are_an_ordinary_frame_of_the_caller_s_own():
    rows = pd.DataFrame([[1, 0, 0, 0]], columns=list("abcd"))
    answers = AS_LOGITS.predict(rows)
    answers.columns.name, answers.loc[0, "prediction"], answers["seen"] = "mine", "other", True
    again = AS_LOGITS.predict(rows)
    assert (again.columns.name, list(again), again["prediction"][0]) == (None, ["prediction", "probability"], "A")
