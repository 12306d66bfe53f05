import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from imm.data.preprocessing import TableEncoding, preprocessing_from_json
from imm.data.tables.columns import Column
from imm.data.tables.kinds import kinds_of
from imm.data.tables.numbers import NumberCode
from imm.data.tables.values import parse_dates, parse_numbers
from imm.data.unlabelled import frame_inputs
from imm.errors import ImmError


def customers(count, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "spend": random.normal(50, 10, count),
            "plan": random.choice(["basic", "pro"], count),
            "joined": (np.datetime64("2024-01-01") + random.integers(0, 400, count).astype("m8[D]")).astype(str),
            "active": random.random(count) < 0.5,
        }
    )


def slots(encoding, role):
    return torch.tensor([one == role for one in encoding.roles])


def test_a_row_by_hand():
    number = Column("x", "number", flag=0, codes=(NumberCode(1, 10.0, 2.0, (6.0, 10.0, 20.0)),))
    encoding = TableEncoding((number, Column("c", "category", flag=4, categories={"a": 5}, buckets=(6,))), 8)
    frame = pd.DataFrame({"X": ["7", "15", "n/a"], "c": [" A", "rare", None]})
    expected = [
        [0, 3 * np.tanh(-0.5), -0.75, 0, 0, 1, 0, 0],
        [0, 3 * np.tanh(2.5 / 3), 0, 0.5, 0, 0, 1, 0],
        [1, 0, 0, 0, 1, 0, 0, 0],
    ]
    torch.testing.assert_close(frame_inputs(frame, encoding), torch.tensor(expected).float())
    assert encoding.roles == ("flag", "number", "bin", "bin", "flag", "category", "category", "spare")


def test_what_columns_are_taken_for():
    random = np.random.default_rng(0)
    frame = customers(200).assign(
        n=random.permutation(200),
        customer=[f"C{row}" for row in range(200)],
        store_id=random.integers(0, 9, 200),
        salary=random.integers(20_000, 90_000, 200),
        rooms=["1", "2", "3"] * 65 + ["4+"] * 5,
        note=[f"the parcel came {row} days late" for row in range(200)],
        blank=None,
        weight=[f"{row}.5" for row in range(160)] + ["tbc"] * 40,
        floor=pd.Categorical([1, 2] * 100),
        zip=random.integers(10_000, 10_020, 200),
        Name=[f"Dr Jo van Berg {row}" for row in range(200)],
        subject=[f"order {row}" for row in range(200)],
        remark=["call back about the bill"] + [None] * 199,
    )
    kinds = "number category date number id id category number category text undecided "
    kinds += "number category category id text category"
    assert list(kinds_of(frame).values()) == kinds.split()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.floats(), min_size=1, max_size=60), st.lists(st.floats(), min_size=1, max_size=5))
def test_any_numbers_give_bounded_inputs(first, later):
    encoding = TableEncoding.fit(pd.DataFrame({"x": first}), kinds={"x": "number"})
    assert frame_inputs(pd.DataFrame({"x": first + later}), encoding).abs().max() <= 3


@pytest.mark.parametrize("count", [2, 16, 300])
def test_growing_changes_only_spare_slots(count):
    first = customers(count).assign(constant=7)
    later = customers(400, 1).assign(constant=np.arange(400) % 90 * 50.0, region="north")
    later.loc[:99, "plan"] = "gold"
    before = TableEncoding.fit(first)
    after = before.extended(later)
    assert after.width == before.width
    assert preprocessing_from_json(json.loads(json.dumps(after.to_json()))) == after
    used = ~slots(before, "spare")
    for frame in (first, later):
        assert torch.equal(frame_inputs(frame, after)[:, used], frame_inputs(frame, before)[:, used])
        assert not frame_inputs(frame, before)[:, ~used].any()
    columns = {column.name: column for column in after.columns}
    inputs = frame_inputs(later, after)
    assert inputs[:, columns["plan"].categories["gold"]].tolist() == [1] * 100 + [0] * 300
    assert inputs[:, columns["region"].categories["north"]].all()
    for name in ("constant", "spend"):
        assert inputs[:, columns[name].codes[-1].start].std() == pytest.approx(0.9, abs=0.1)
    assert after.notes(later, before) == ["Columns read as category: region."]


def test_values_far_outside_the_first_batch_are_told_apart():
    random = np.random.default_rng(0)
    encoding = TableEncoding.fit(pd.DataFrame({"x": random.normal(0, 1, 200)}))
    assert torch.pdist(frame_inputs(pd.DataFrame({"x": [10, 20, 30]}), encoding)).min() > 0.3
    grown = encoding.extended(pd.DataFrame({"x": random.normal(0, 1, 200) + np.repeat([1000, 2000], 100)}))
    assert torch.pdist(frame_inputs(pd.DataFrame({"x": [1000, 2000]}), grown)).min() > 1


def test_a_column_of_mostly_zeros_gets_bins_for_the_rest():
    gains = np.append(np.zeros(4700), np.random.default_rng(0).uniform(1000, 9000, 300))
    (code,) = TableEncoding.fit(pd.DataFrame({"gain": gains})).columns[0].codes
    assert sum(1000 < edge < 9000 for edge in code.edges) >= 25


@pytest.mark.parametrize("count", [1, 2, 12, 200])
def test_nothing_stored_gives_a_row_away(count):
    frame = customers(count)
    frame.loc[0, ["spend", "plan"]] = 987654.321, "Mrs Jones's own"
    encoding = TableEncoding.fit(frame)
    assert "jones" not in json.dumps(encoding.to_json()).lower()
    (code,) = encoding.columns[0].codes
    assert np.abs(np.subtract.outer([code.centre, code.scale, *code.edges], frame["spend"].to_numpy())).min() > 1e-4
    assert count < 10 or code.scale < 20


def test_a_missing_column_is_named_and_then_optional():
    before = TableEncoding.fit(customers(50))
    later = customers(50, 1).drop(columns="plan")
    with pytest.raises(ImmError, match="no column 'plan'"):
        frame_inputs(later, before)
    after = before.extended(later)
    assert after.notes(later, before) == ["Columns missing from this batch, and taken as blank: plan."]
    assert torch.equal(frame_inputs(later, after), frame_inputs(later.assign(plan=None), after))
    with pytest.raises(ImmError, match="none of the model's columns"):
        before.extended(pd.DataFrame({"other": [1]}))


def test_when_the_spare_slots_run_out():
    before = TableEncoding.fit(customers(200))
    later = customers(1000).assign(plan=[f"plan {row % 200}" for row in range(1000)], extra=1.5)
    after = before.extended(later)
    assert after.width == before.width and "spare" not in after.roles
    assert after.describe()["extra"] == "left out, as no spare slots are left"
    assert "No spare slots" in after.notes(later, before)[-1]
    assert frame_inputs(later, after)[:, slots(after, "category")].any(1).all()


@pytest.mark.parametrize(
    "cells",
    [
        ["1,234.5", "(2)", "NULL"],
        ["1.234,50 €", "−2", "-"],
        ["1 234,5", "2-", "#DIV/0!"],
        ["$1'234.50", "-2%", "?"],
    ],
)
def test_numbers_as_people_write_them(cells):
    values, bad = parse_numbers(pd.Series(cells), "")
    np.testing.assert_equal((values, bad), ([1234.5, -2, np.nan], [False] * 3))


@pytest.mark.parametrize(
    "cells",
    [
        ["1970-02-01", "1970-01-13T12:00:00Z"],
        ["1970-02-01T02:00+02:00", "1970/1/13 12:00"],
        ["01/02/1970", "13/01/1970 12:00"],
        ["2/1/70", "1/13/70 12:00 PM"],
        ["1 Feb 1970", "January 13, 1970 12:00"],
    ],
)
def test_dates_as_people_write_them(cells):
    assert parse_dates(pd.Series(cells), None, "").values.tolist() == [31, 12.5]


def test_a_column_of_raw_bytes_is_named():
    with pytest.raises(ImmError, match="'blob' holds bytes"):
        TableEncoding.fit(pd.DataFrame({"blob": [b"\xff"]}))


def test_the_order_of_day_and_month_is_never_guessed():
    unclear = pd.DataFrame({"day": ["01/02/2024"]})
    with pytest.raises(ImmError, match="column 'day'.*day or the month"):
        TableEncoding.fit(unclear)
    encoding = TableEncoding.fit(pd.DataFrame({"day": ["25/01/2024"]}))
    assert torch.equal(frame_inputs(unclear, encoding), frame_inputs(pd.DataFrame({"day": ["2024-02-01"]}), encoding))
