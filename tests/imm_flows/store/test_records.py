import pytest

from imm_flows.store.records import without_credentials


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at http://me:secret@host:5000/a failed", "at http://host:5000/a failed"),
        ("postgresql://me:ab/c@d@host/db", "postgresql://host/db"),
        ("https://token@host", "https://host"),
        (
            "postgresql://host/db?user=me&password=secret&sslmode=on",
            "postgresql://host/db?user=me&password=&sslmode=on",
        ),
        ("sqlite:////data/me@work/mlflow.db", "sqlite:////data/me@work/mlflow.db"),
    ],
)
def test_credentials_are_dropped_and_the_rest_stays(text, shown):
    assert without_credentials(text) == shown
