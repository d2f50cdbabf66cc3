"""Prefect runs every accepted cron line at the times that cron would."""

import asyncio
from datetime import UTC, datetime
from itertools import islice

import pytest
from cronsim import CronSim
from prefect.server.schemas.schedules import CronSchedule
from pydantic import ValidationError

from corrsteer.config.schema import ScheduleSettings

START = datetime(2026, 5, 2, 0, 0, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    "line",
    [
        "30 2 * * *",
        "*/15 8-18 * * mon-fri",
        "5/20 */6 1,15 jan-jul *",
        "0 4 L * *",
        "0 4 */2 * *",
        "0 4 10 * sun",
        "0 4 * jul 5-7",
        "0 4 * * 2#1,4#3",
    ],
)
def test_prefect_runs_an_accepted_line_when_cron_would(line):
    schedule = CronSchedule(cron=ScheduleSettings(cron=line).cron, timezone="UTC")
    assert asyncio.run(schedule.get_dates(20, START)) == list(islice(CronSim(line, START), 20))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 30 2 * * *", "6 fields, expected 5"),
        ("@daily", "1 fields, expected 5"),
        ("0 25 * * *", "Bad hour"),
        ("0 4 30 2 mon", "Bad day-of-month"),
        ("0 4-4 * * *", 'the hour "4-4"'),
        ("59/10 4 * * *", 'the minute "59/10"'),
        ("0 4 * * 2/2", 'the day of week "2/2"'),
        ("0 4 LW * *", 'the day of month "LW"'),
        ("0 4 * * 3L", 'the day of week "3L"'),
        ("0 4 */3 * tue", "set one of them to"),
        ("0 4 9 * 2#2", "set one of them to"),
        ("0 4 * * 2#1,5", "in every term or in none"),
    ],
)
def test_a_line_that_prefect_would_misread_is_rejected_with_the_cause(line, message):
    with pytest.raises(ValidationError, match=message):
        ScheduleSettings(cron=line)
