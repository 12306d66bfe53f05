"""Whatever someone does in MLflow's UI, the next command notices it."""

import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from mlflow import MlflowClient

from imm import ImmError
from imm_flows import predict, rollback, update_project
from imm_flows.projects.absorb import Absorption
from imm_flows.projects.config import read_project
from imm_flows.projects.inbox import Batch
from imm_flows.projects.ledger import Entry, Ledger
from imm_flows.projects.registry import Registry, open_project
from imm_flows.store.store import Store
from tests.imm_flows.conftest import blobs
from tests.imm_flows.projects.conftest import champion, write_colours

PROJECT = "project.yaml"
SETTINGS = "name: blobs\nsettle_seconds: 0\nmodel: {name: mlp, options: {hidden: [16]}}\n"


@pytest.fixture(scope="module")
def three_weeks(tmp_path_factory, blank_home, prefect_url):
    folder = tmp_path_factory.mktemp("weeks")
    (folder / "inbox").mkdir()
    (folder / PROJECT).write_text(f"{SETTINGS}inbox: inbox")
    for week, classes in enumerate(["ab", "cd", "ae"], 1):
        blobs(classes, seed=week).to_csv(folder / f"inbox/{week}.csv", index=False)
    blobs("abcde", seed=9).to_csv(folder / "all.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMM_HOME", str(shutil.copytree(blank_home, folder / "home")))
        patch.setenv("PREFECT_API_URL", prefect_url)
        update_project(str(folder / PROJECT))
    return folder


@pytest.fixture
def client(three_weeks, tmp_path, prefect_url, monkeypatch):
    """MLflow's client on a copy of the project, whose workspace and inbox have thus moved together."""
    shutil.copytree(three_weeks, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("IMM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    monkeypatch.chdir(tmp_path)
    with Store() as store:
        yield store.client


def events():
    with Store() as store:
        return [(one.verdict, one.version) for one in Ledger(store, "blobs").entries[3:] if one.verdict != "inbox"]


def registered(client):
    return {int(one.version): one.tags.get("batch") for one in client.search_model_versions("name = 'blobs'")}


def classes():
    return "".join(sorted(set(predict(PROJECT, "all.csv")["prediction"])))


def rows(client):
    experiment = client.get_experiment_by_name("project blobs")
    return {run.info.run_name: run for run in client.search_runs([experiment.experiment_id])}


@pytest.mark.parametrize("command", [["status"], ["update"], ["predict", "all.csv"]])
def test_a_moved_alias_is_a_rollback(client, cli, command):
    client.set_registered_model_alias("blobs", "champion", "2")
    cli(command[0], PROJECT, *command[1:])
    assert events() == [("rollback", 2)] and champion() == 2 and classes() == "abcd"
    shown = cli("status", PROJECT)
    assert "Champion: version 2" in shown and shown.count("safe to delete") == 2 and "rolled back" in shown
    assert "moved to version 2" in rows(client)["4: rollback, version 2"].data.params["reason"]
    assert rollback(PROJECT) == 1


def test_an_alias_moved_during_training_is_built_on(client, write_table, monkeypatch):
    absorb = Absorption.__call__

    def move_once(self):
        monkeypatch.setattr(Absorption, "__call__", absorb)
        client.set_registered_model_alias("blobs", "champion", "1")
        return absorb(self)

    monkeypatch.setattr(Absorption, "__call__", move_once)
    write_table("inbox/4.csv", "d", seed=4)
    update_project(PROJECT)
    assert events() == [("rollback", 1), ("absorbed", 4)] and classes() == "abd"


@pytest.mark.parametrize("change", ["alias", "file"])
def test_what_changes_during_a_later_batch_is_not_safe_to_delete(client, write_table, monkeypatch, change):
    absorb = Absorption.__call__

    def meddle(self):
        if self.batch.name == "5.csv":
            if change == "alias":
                client.set_registered_model_alias("blobs", "champion", "3")
            else:
                write_table("inbox/4.csv", "f", count=41)
        return absorb(self)

    monkeypatch.setattr(Absorption, "__call__", meddle)
    write_table("inbox/4.csv", "f")
    write_table("inbox/5.csv", "g")
    assert [one.standing.safe_to_delete for one in update_project(PROJECT)] == [False, True]


def test_a_removed_alias_and_an_edited_tag_are_put_back(client, cli):
    client.delete_registered_model_alias("blobs", "champion")
    client.delete_model_version_tag("blobs", "2", "update")
    assert "was removed in MLflow" in cli("status", PROJECT)
    assert champion() == 3 and events() == [("repaired", 3)]
    assert "update" in client.get_model_version("blobs", "2").tags


def test_a_foreign_champion_stops_updates_until_a_rollback(client, cli):
    client.create_model_version("blobs", "elsewhere")
    client.set_registered_model_alias("blobs", "champion", "4")
    shown = cli("status", PROJECT)
    assert "Champion: version 4" in shown and "safe to delete" not in shown
    for command in (["update", PROJECT], ["predict", PROJECT, "all.csv"]):
        with pytest.raises(ImmError, match="version 4, which imm did not make"):
            cli(*command)
    assert champion() == 4
    assert rollback(PROJECT) == champion() == 3
    assert cli("status", PROJECT).count("safe to delete") == 3


def test_deleted_versions_return_only_when_needed_and_under_new_numbers(client, cli):
    for version in ("2", "3"):
        client.delete_model_version("blobs", version)
    assert "Champion: version 4" in cli("status", PROJECT)
    assert registered(client) == {1: "1.csv", 4: "3.csv"} and champion() == 4
    assert rollback(PROJECT) == champion() == 5 and classes() == "abcd"
    assert rollback(PROJECT, 3) == 4 and classes() == "abcde"


def test_moving_the_alias_back_and_deleting_the_newer_version_sticks(client, cli):
    client.set_registered_model_alias("blobs", "champion", "2")
    client.delete_model_version("blobs", "3")
    cli("update", PROJECT)
    assert events() == [("rollback", 2), ("deleted", 3)] and registered(client) == {1: "1.csv", 2: "2.csv"}


@pytest.mark.parametrize("fate", ["deleted", "renamed", "replaced"])
def test_a_lost_registered_model_returns_and_no_number_is_reused(client, cli, write_table, fate):
    rollback(PROJECT)
    client.delete_model_version("blobs", "3")
    cli("status", PROJECT)
    client.rename_registered_model("blobs", "old") if fate == "renamed" else client.delete_registered_model("blobs")
    if fate == "replaced":
        client.create_registered_model("blobs")
    write_table("inbox/4.csv", "f")
    update_project(PROJECT)
    if fate == "replaced":
        assert registered(client) == {4: "2.csv", 5: "4.csv"}
    else:
        assert registered(client) == {1: "1.csv", 2: "2.csv", 4: "4.csv"}
    assert registered(client)[rollback(PROJECT)] == "2.csv" and classes() == "abcd"


def test_a_renamed_experiment_is_named(client, cli):
    client.rename_experiment(client.get_experiment_by_name("project blobs").experiment_id, "tidy")
    with pytest.raises(ImmError, match="experiment 'tidy'.*rename that experiment to 'project blobs'"):
        cli("status", PROJECT)


WRITES = """create_registered_model create_model_version delete_model_version set_registered_model_alias
delete_registered_model_tag log_param set_tag create_run set_terminated""".split()  # noqa: SIM905


@pytest.mark.parametrize("work", ["restoring", "rolling back"])
def test_a_kill_after_any_write_is_finished_by_the_next_command(client, cli, tmp_path, monkeypatch, work):
    client.delete_model_version("blobs", "2")
    cli("status", PROJECT)
    if work == "restoring":
        client.delete_registered_model("blobs")
    before = shutil.copyfile(tmp_path / "home/mlflow.db", tmp_path / "before.db")

    def dying(write, left):
        def call(*arguments, **options):
            done = write(*arguments, **options)
            if not left or not left.pop():
                raise KeyboardInterrupt
            return done

        return call

    for writes in count():
        shutil.copyfile(before, tmp_path / "home/mlflow.db")
        finished = False
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            left = [True] * writes
            for name in WRITES:
                patch.setattr(MlflowClient, name, dying(getattr(MlflowClient, name), left))
            finished = rollback(PROJECT, 2 if work == "rolling back" else 3)
        shown = cli("status", PROJECT)
        assert f"Champion: version {champion()}," in shown and "was moved" not in shown
        assert {run.info.status for run in rows(client).values()} == {"FINISHED"}
        if work == "restoring":
            assert registered(client) == {1: "1.csv", 3: "3.csv"} and champion() == 3
        else:
            assert rollback(PROJECT, 2) == 4 and registered(client) == {1: "1.csv", 3: "3.csv", 4: "2.csv"}
        if finished:
            break
    assert writes > 5


def test_an_update_killed_before_promotion_is_not_taken_for_a_rollback(client, write_table, monkeypatch, cli):
    def die(self):
        raise RuntimeError("killed")

    write_table("inbox/4.csv", "f")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(Registry, "_promote", die)
        update_project(PROJECT)
    assert champion() == 3
    assert "Nothing new" in cli("update", PROJECT)
    assert champion() == 4 and events() == [("absorbed", 4)]


def test_a_re_merge_is_a_version_whose_lineage_lacks_what_it_left_out(client, cli):
    with Store() as store:
        registry = open_project(store, read_project(PROJECT))
        model = registry.ledger.entries[0].run_id
        client.delete_model_version_tag("blobs", "1", "update")
        merged = Entry(number=4, verdict="merged", parent=3, run_id=model, without=(2,))
        with pytest.raises(ImmError, match="over the limit"):
            registry.ledger.append(merged.model_copy(update={"drops": ("class",) * 1000}))
        client.create_model_version("blobs", "elsewhere", tags={"update": model})
        registry.ledger.append(merged.model_copy(update={"version": 4}))
        assert [entry.batch for entry in registry.ledger.lineage] == ["3.csv", "1.csv"]
    shown = cli("status", PROJECT)
    assert champion() == 4 and "left out" in shown and shown.count("safe to delete") == 2
    assert rollback(PROJECT) == 3 and cli("status", PROJECT).count("safe to delete") == 3


def test_another_inbox_is_refused_unless_it_has_moved(client, cli, write_table):
    Path("other").mkdir()
    Path("other.yaml").write_text(f"{SETTINGS}inbox: other")
    write_table("other/1.csv", "ab", seed=7)
    for command in ("update", "status", "rollback"):
        with pytest.raises(ImmError, match="is fed from .*inbox.*--inbox-moved"):
            cli(command, "other.yaml")
    with pytest.raises(ImmError, match="is fed from"):
        update_project("other.yaml")
    assert "absorbed, version 4" in cli("update", "other.yaml", "--inbox-moved")
    with pytest.raises(ImmError, match="is fed from .*other"):
        cli("update", PROJECT)


def test_a_project_of_the_first_release_takes_the_inbox_of_its_next_update(tmp_path, monkeypatch, cli):
    shutil.unpack_archive(Path(__file__).parents[1] / "store/format-1.tar.xz", tmp_path, filter="data")
    monkeypatch.setenv("IMM_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for folder in ("inbox", "other"):
        Path(folder).mkdir()
    Path("other.yaml").write_text(f"{SETTINGS}inbox: other")
    assert "Champion: version 2" in cli("status", "other.yaml")
    assert "Nothing new" in cli("update", PROJECT)
    with pytest.raises(ImmError, match="is fed from"):
        cli("update", "other.yaml")


def test_a_batch_that_the_first_release_absorbed_is_kept_for_its_unread_file(client, cli):
    write_colours(Path("inbox/week"))
    Path("inbox/week/bed.zip").write_text("unread")
    with Store() as store:
        ledger = Ledger(store, "blobs")
        old = {"digest": Batch(Path("inbox/week")).digest, "examples": ledger.champion.examples}
        ledger.append(Entry(number=4, verdict="duplicate", parent=3, batch="week", **old))
    shown = cli("status", PROJECT)
    assert "not read: bed.zip" in shown and shown.count("safe to delete") == 3


def test_mlflow_has_curves_and_metrics_for_each_version(client):
    table = rows(client)
    curve = client.get_metric_history(table["ledger"].info.run_id, "accuracy")
    assert sorted(point.step for point in curve) == [1, 2, 3]
    last = table["3: 3.csv absorbed"].data
    assert last.params["verdict"] == "absorbed" and last.params["new classes"] == "e (40)"
    source = client.get_run(client.get_model_version("blobs", "3").run_id).data.metrics
    assert source["accuracy before"] == last.metrics["accuracy before"] > 0.9
    assert any(
        "metrics.`accuracy before`" in tag for tag in client.get_experiment_by_name("project blobs").tags.values()
    )


def test_status_shows_the_history_without_torch(client):
    program = "import sys; from imm_flows.cli import imm; imm(['status', 'project.yaml'], standalone_mode=False)"
    command = [sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "accuracy before" in done.stdout and "weakest classes" in done.stdout
