from imm_flows import predict, rollback, update_project
from imm_flows.store.store import Store
from tests.imm_flows.processes import query


def stored_megabytes(home):
    """A file with several links counts once."""
    return sum({one.st_ino: one.st_size for one in (file.stat() for file in home.rglob("*"))}.values()) / 1e6


def test_a_table_adds_little_and_gc_takes_only_what_can_be_recomputed(pipeline, write_project, write_table, cli):
    project, everything = write_project(), write_table("all.csv", "abcdef", seed=1)
    sizes, answers = [], []
    for number, classes in enumerate(["ab", "cd", "ef"]):
        write_table(f"inbox/{number}.csv", classes)
        update_project(project)
        sizes.append(stored_megabytes(pipeline))
        answers.append(predict(project, everything))
    # The second batch also starts the running sum, which later ones replace.
    assert sizes[1] - sizes[0] < 60 and sizes[2] - sizes[1] < 30

    ((moments,),) = query(pipeline / "mlflow.db", "SELECT run_uuid FROM runs WHERE name LIKE 'moments%1.csv'")
    with Store() as store:
        store.client.delete_run(moments)
        shown = cli("gc", "--hours", 0, "--recomputable")
        assert "head blobs · 0.csv" in shown and "1.csv" not in shown
        store.client.restore_run(moments)

    assert "Nothing to reclaim" in cli("gc", "--recomputable")
    shown = cli("gc", "--hours", 0, "--recomputable", "--yes")
    assert "head blobs · 1.csv" in shown and "2.csv" not in shown and "moments" not in shown
    assert stored_megabytes(pipeline) < sizes[2]
    assert "Nothing to reclaim" in cli("gc", "--hours", 0, "--recomputable")
    assert "nothing that they need is gone" in cli("check")

    assert rollback(project) == 2
    assert predict(project, everything)["prediction"].tolist() == answers[1]["prediction"].tolist()
    update_project(project, retry=["2.csv"])
    assert predict(project, everything)["prediction"].tolist() == answers[2]["prediction"].tolist()
