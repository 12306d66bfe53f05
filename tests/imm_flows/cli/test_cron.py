from datetime import UTC, datetime

import click
import pytest

from imm_flows.cli.servers import next_times


@pytest.fixture(autouse=True)
def on_a_thursday(monkeypatch):
    monkeypatch.setattr("prefect.server.schemas.schedules.now", lambda _: datetime(2026, 1, 1, 12, tzinfo=UTC))


@pytest.mark.parametrize(
    ("cron", "times"),
    [
        ("0 3 * * 1", ["01-05 03:00:00", "01-12 03:00:00", "01-19 03:00:00"]),
        ("@weekly", ["01-04 00:00:00", "01-11 00:00:00", "01-18 00:00:00"]),
        # Odd days or Mondays, where some dialects read odd days that are Mondays.
        ("0 3 */2 * 1", ["01-03 03:00:00", "01-05 03:00:00", "01-07 03:00:00"]),
        # The sixth field is the second, which some dialects put first.
        ("0 0 3 * * 1", ["01-03 00:00:01", "02-03 00:00:01", "03-03 00:00:01"]),
    ],
)
def test_the_times_shown_are_prefects(cron, times):
    assert [f"{one:%m-%d %H:%M:%S}" for one in next_times(cron, "Europe/Paris")] == times


@pytest.mark.parametrize("cron", ["weekly", "0 0 30 2 *"])
def test_a_schedule_that_never_runs_is_refused(cron):
    with pytest.raises(click.BadParameter, match="Prefect finds no time"):
        next_times(cron, "UTC")
