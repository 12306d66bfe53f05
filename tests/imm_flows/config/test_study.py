from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imm import ImmError
from imm_flows.config.files import _keys, validated, with_value
from imm_flows.config.model import Model
from imm_flows.projects.config import Project, read_project
from imm_flows.studies.config import Study
from imm_flows.studies.presets import PRESETS
from imm_flows.studies.sweeps import read_study

TASKS = "tasks: {source: digits, split: 2}\n"
BOMB = "a: &a [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 9)}]\n" for old, new in zip("abcdefg", "bcdefgh", strict=True)
)


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "project"])
def test_a_printed_preset_is_the_preset(name, cli, tmp_path):
    (tmp_path / f"{name}.yaml").write_text(cli("init", name))
    assert read_study(tmp_path / f"{name}.yaml") == read_study(name)


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[3].glob("examples/*.yaml")), ids=lambda file: file.stem)
def test_an_example_study_loads(file):
    assert read_study(file)[0].study.name == file.stem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TASKS + "learner: [l2]", "unknown key 'learner'. Did you mean 'learners'"),
        (TASKS + "training: {epocs: 3}", "unknown key 'training.epocs'. Did you mean 'training.epochs'"),
        (TASKS + "epochs: 3", "Did you mean 'training.epochs'"),
        (TASKS + "training: {epochs: 0}", "training: epochs must be at least 1"),
        (TASKS + "training: {learning_rate: .inf}", "learning_rate: must be a finite"),
        (TASKS + "transfer: {drop: 1}", "drop must be below 1"),
        (TASKS + "learners: l2\ntransfer: {ecw: 1}", "unknown key 'transfer.ecw'. Did you mean 'transfer.ewc'"),
        (TASKS + "learners: l2\ntransfer: {l2: strong}", "transfer.l2: must be a valid number"),
        (TASKS + "learners: l2\ntransfer: {l2: .inf}", "finite"),
        (TASKS + "learners: absent.py:Mine", "absent.py does not exist"),
        (TASKS + "learners: pathlib:Path", "must be a subclass of imm.Method"),
        (TASKS + "learners: [l3]", "unknown learner 'l3'"),
        (TASKS + "merges: [mean]", "auto, does not read `merges`"),
        (TASKS + "alpha: [1, 2, 3]", "each of the 2 tasks"),
        (TASKS + "seeds: []", "`seeds` must list at least one"),
        (TASKS + "learners: [pathnet]", "needs each task's identity"),
        (TASKS + "learners: [progressive]\nmodel: {head: per-task}\nmerges: [mode]", "nothing to merge"),
        (TASKS + "seeds: [0]\nseeds: [1]", "line 3.*duplicate key"),
        (TASKS + "seeds: [0", "not valid YAML"),
        ("tasks:\n  source:\xa0digits\n  split: 2", "not valid YAML.*no-break space"),
        (TASKS + "model: !!python/name:os.system", "not valid YAML"),
        (TASKS + f"transfer: {{l2: {list(range(40))}, ewc: {list(range(40))}}}", "1,600 combinations"),
        ("seeds: [0]", "'tasks' is missing"),
        ("name: a\ninbox: b", "is a project file"),
        ("", "must hold `key: value` lines"),
        pytest.param("a: " + "[" * 400 + "]" * 400, "nests deeper", id="deep"),
        pytest.param(BOMB, "expands to more", id="aliases"),
        pytest.param("#" * 300_000, "larger than the limit", id="large"),
    ],
)
def test_bad_files_get_one_line(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(ImmError, match=message) as caught:
        read_study(tmp_path / "study.yaml")
    assert "\n" not in str(caught.value)


def test_keys_and_choices_take_any_letter_case_and_names_keep_theirs(tmp_path):
    (tmp_path / "study.yaml").write_text(
        "Name: Auto\nTasks: {Source: A.csv, split: 2, label: Kind}\ntraining: {optimizer: [SGD, Adam]}\ntune: Alpha\n"
        "learners: l2"
    )
    first, second = (one.study for one in read_study(tmp_path / "study.yaml", overrides=["model.head=Fixed"]))
    assert (first.training.optimizer, second.training.optimizer) == ("sgd", "adam")
    assert (first.name, first.tasks.label, first.tune, first.model.head) == ("Auto", "Kind", ("alpha",), "fixed")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    text = "tasks: {source: données.csv, split: [[no, yes]]}\r\ntraining: {learning_rate: 1e-2}\r\nlearners: L2\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    (variant,) = read_study(tmp_path / "mine.yaml", [4, 5], ["training.epochs=7"])
    study = variant.study
    assert (study.name, study.tasks.source, study.tasks.split) == (
        "mine",
        str(tmp_path / "données.csv"),
        (("no", "yes"),),
    )
    assert (study.training.learning_rate, study.training.epochs, study.learners, study.seeds) == (
        0.01,
        7,
        ("l2",),
        (4, 5),
    )


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(_keys(Study)), VALUES)
def test_any_value_gives_a_study_or_a_clear_error(key, value):
    changed = with_value({"name": "any", "tasks": {"source": "digits", "split": 2}}, key, value)
    try:
        study = validated(Study, changed, PRESETS["digits"])
    except ImmError as error:
        assert str(error).startswith("digits.yaml: ")
    else:
        assert study.tasks.count >= 1


@settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([*_keys(Project), *(f"model.{key}" for key in _keys(Model))]), VALUES)
def test_any_value_gives_a_project_or_a_clear_error(key, value):
    try:
        project = validated(Project, with_value({"name": "any", "inbox": "in"}, key, value), PRESETS["project"])
    except ImmError as error:
        assert str(error).startswith("project.yaml: ")
    else:
        assert len(project.judging) == 64


@pytest.mark.parametrize(("read", "preset"), [(read_study, "digits"), (read_project, "project")])
@settings(max_examples=100, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    place=st.integers(0, 1000),
    cut=st.integers(0, 30),
    added=st.binary(max_size=4) | st.text("[]{}:,&*!|>-\n ").map(str.encode),
)
def test_any_damage_to_a_file_gives_settings_or_a_clear_error(read, preset, tmp_path, place, cut, added):
    content = PRESETS[preset].read_bytes()
    (tmp_path / "mine.yaml").write_bytes(content[:place] + added + content[place + cut :])
    try:
        assert read(tmp_path / "mine.yaml")
    except ImmError as error:
        assert "mine.yaml" in str(error)
