"""Validates a cron line, and rejects the forms that Prefect would run at other times than cron."""

import re
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

FIELD_NAMES = ("minute", "hour", "day of month", "month", "day of week")
DAILY_EXAMPLE = '"0 3 * * *" is 03:00 daily'


def validate_cron_line(line: str) -> None:
    """Raise a `ValueError` that names the cause, unless cron and Prefect agree on `line`."""
    fields = line.upper().split()
    if len(fields) != len(FIELD_NAMES):
        raise ValueError(
            f"not a cron line: it has {len(fields)} fields, expected {len(FIELD_NAMES)} "
            f"({', '.join(FIELD_NAMES)}) and none for seconds; {DAILY_EXAMPLE}"
        )
    try:
        _parse_fields(fields)
        # Prefect also fails on a date such as 30 February when a day of week is set.
        _parse_fields([*fields[:4], "*"])
    except CronSimError as error:
        raise ValueError(f"not a cron line ({error}); {DAILY_EXAMPLE}") from error
    for index, field in enumerate(fields):
        for term in field.split(","):
            if advice := _check_term(index, term):
                raise ValueError(f'Prefect misreads the {FIELD_NAMES[index]} "{term}"; {advice}')
    day, weekday = fields[2], fields[4]
    if "*" not in (day, weekday) and re.search("[*#]", day + weekday):
        raise ValueError(
            f'Prefect and cron combine the day of month "{day}" and the day of week "{weekday}" '
            "differently; set one of them to *"
        )
    if len({"#" in term for term in weekday.split(",")}) > 1:
        raise ValueError(f'Prefect cannot read "{weekday}"; use # in every term or in none')


def _parse_fields(fields: list[str]) -> CronSim:
    return CronSim(" ".join(fields), datetime.now(UTC))


def _check_term(index: int, term: str) -> str | None:
    """Return advice if Prefect misreads this comma-separated `term` of the field at `index`."""
    if re.search(r"\dL|LW|L/", term) and index != 3:
        return "use a plain L for the last day of the month, or # for a weekday, as in FRI#4"
    if term.count("/") > 1 or (index == 4 and re.fullmatch(r"\w+/\d+", term)):
        return "list the values, as in 1,3,5"
    if not term.startswith("*") and re.search("[-/]", term):
        span = term.partition("/")[0] if "-" in term else f"{term.partition('/')[0]}/1"
        cron = _parse_fields([span if i == index else "*" for i in range(len(FIELD_NAMES))])
        # Prefect reads a range of one value, such as 3-3, as the field's whole range.
        if len((cron.minutes, cron.hours, cron.days, cron.months, cron.weekdays)[index]) == 1:
            return "write the single value without - or /"
    return None
