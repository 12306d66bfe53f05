"""Studies and predictions on the tables and texts that people have."""

import shutil

import pandas as pd
import pytest

from imm.errors import ImmError
from imm_flows import predict, run_study
from imm_flows.config.model import Model
from tests.imm.data.samples import messages, write_encoder
from tests.imm_flows.conftest import blobs


def test_the_papers_learners_and_merges_on_text_beside_a_column(write_study, pipeline, tmp_path):
    write_encoder(tmp_path / "encoder")
    frame = messages(["card", "late", "refund", "parcel"], 30)
    frame.assign(channel=["mail", "chat"] * 60).to_csv(tmp_path / "tickets.csv", index=False)
    study = write_study(
        tasks={"source": "tickets.csv", "split": 2, "columns": {"text": "text"}},
        model={"name": "./encoder", "head": "per-task"},
        training={"epochs": 6, "batch_size": 8, "learning_rate": 0.003},
        learners=["l2+drop"],
        merges=["mean", "mode", "cov"],
    )
    results = run_study(study)
    assert results["accuracy"].min() > 0.9
    shutil.rmtree(tmp_path / "encoder")
    pd.DataFrame({"Channel": "mail", "Text": ["late late late money", "card card card"]}).to_csv(tmp_path / "new.csv")
    assert predict(results["run_id"].iloc[-1], tmp_path / "new.csv", task=1)["prediction"].tolist() == ["late", "card"]


def test_a_workbook_with_ids_categories_dates_and_blanks(write_study, pipeline, tmp_path):
    frame = blobs("abcd").assign(id=range(160), plan=["basic", "pro", None, "pro"] * 40, day=pd.Timestamp("2024-05-01"))
    frame.loc[::9, "x0"] = None
    frame.to_excel(tmp_path / "book.xlsx", index=False)
    tasks = {"source": "book.xlsx", "split": 2}
    results = run_study(write_study(tasks=tasks, model={"options": {"hidden": [16]}, "head": "per-task"}))
    assert results["accuracy"].min() > 0.9


def test_only_a_model_that_was_never_named_follows_the_kind_of_input():
    unnamed = Model.model_validate_json(Model(head="fixed").model_dump_json())
    assert unnamed.for_inputs("encoded table").name == "mlp"
    for_text = unnamed.for_inputs("text")
    assert (for_text.name, for_text.pretrained, for_text.head) == (unnamed.encoder, True, "fixed")
    assert Model.model_validate_json(Model(name="mlp").model_dump_json()).encoder is None
    with pytest.raises(ImmError, match="has no text column"):
        Model(name="owner/encoder").for_inputs("image")
