"""Records the location and the reason of each row that is set aside, and limits their fraction."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from corrsteer.errors import InputError

# Metadata columns of a table of rows. A file's column names are stripped, which removes this
# prefix, so none of them collides with these.
FILE, UNIT, NUMBER, REASON, DETAIL = METADATA_COLUMNS = [
    f"\x1f{name}" for name in ("file", "unit", "number", "reason", "detail")
]
LOCATION_COLUMNS = [FILE, UNIT, NUMBER]
# An incomplete row is ordinary in partly labelled data, so this reason never refuses a file.
NO_PROMPT = "no prompt"
# With fewer unusable rows, one small file does not refuse the directory that holds it.
MIN_UNUSABLE_ROWS_PER_FILE = 5
MAX_LOCATIONS_PER_NOTICE = 3


class RowError(NamedTuple):
    reason: str  # a key of `set_aside`
    detail: str = ""  # the offending value, and the next step


class UnusableRowError(InputError):
    """One row cannot be used. The other rows of its file may be."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.row_error = RowError(reason, detail)


def add_locations(
    table: pd.DataFrame, file: object, unit: str = "row", numbers: Sequence[int] | None = None
) -> pd.DataFrame:
    """Add the metadata columns. `unit` is "line" or "row", and `numbers` defaults to 1, 2, ..."""
    numbers = range(1, len(table) + 1) if numbers is None else numbers
    values: list[Any] = [str(file), unit, pd.Series(numbers, table.index, "int64"), "", ""]
    return table.assign(**dict(zip(METADATA_COLUMNS, values, strict=True)))


def mark_row_errors(table: pd.DataFrame, errors: Mapping[int, RowError]) -> pd.DataFrame:
    """Record `errors`, which are keyed by row position. A row keeps its first error."""
    if not errors:
        return table
    reasons, details = table[REASON].tolist(), table[DETAIL].tolist()
    for position, row_error in errors.items():
        if not reasons[position]:
            reasons[position], details[position] = row_error
    return table.assign(**{REASON: reasons, DETAIL: details})


def drop_metadata(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=METADATA_COLUMNS, errors="ignore")


def concat_set_aside_rows(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the metadata columns of `tables`, in file order."""
    rows = pd.concat([table[METADATA_COLUMNS] for table in tables])
    return rows.sort_values(LOCATION_COLUMNS, ignore_index=True)


def check_usable_fraction(table: pd.DataFrame) -> None:
    """Raise if most rows of `table`, or of one of its files, have an error.

    The cause is then the format or a setting, and the remaining rows are a biased sample.
    """
    is_unusable = ~table[REASON].isin(["", NO_PROMPT])
    if not is_unusable.any():
        return
    by_file = is_unusable.groupby(table[FILE])
    counts = by_file.transform("sum")
    in_unusable_file = (counts >= MIN_UNUSABLE_ROWS_PER_FILE) & (
        2 * counts > by_file.transform("size")
    )
    if in_unusable_file.any():
        table = table[table[FILE] == table[FILE][in_unusable_file].iloc[0]]
    elif 2 * is_unusable.sum() <= len(table):
        return
    unusable = table[is_unusable[table.index]]
    most_common = unusable[unusable[REASON] == unusable[REASON].mode().iloc[0]]
    first = list_set_aside_rows(most_common.sort_values(LOCATION_COLUMNS).head(1))[0]
    raise InputError(
        f"{len(unusable):,} of {len(table):,} rows cannot be used. {describe_set_aside_row(first)}"
    )


def list_set_aside_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the metadata of `table` as JSON objects. A text file has lines, and others rows."""
    return [
        {"file": file, "line": None, "row": None, unit: number, "reason": reason, "detail": detail}
        for file, unit, number, reason, detail in table[METADATA_COLUMNS].to_numpy().tolist()
    ]


def describe_set_aside_row(row: Mapping[str, Any]) -> str:
    return ": ".join(filter(None, [_describe_location(row), row["reason"], row["detail"]]))


def summarize_set_aside_rows(table: pd.DataFrame) -> list[str]:
    """Return a line for each reason, with the row count and the first locations."""
    lines = []
    for reason, rows in table.groupby(REASON, sort=False):
        first_rows = list_set_aside_rows(rows.head(MAX_LOCATIONS_PER_NOTICE))
        locations = [*map(_describe_location, first_rows), *["..."] * (len(rows) > len(first_rows))]
        line = f"Rows set aside, {reason}: {len(rows)} ({'; '.join(locations)})"
        lines.append(f"{line}. First: {detail}" if (detail := first_rows[0]["detail"]) else line)
    return lines


def _describe_location(row: Mapping[str, Any]) -> str:
    unit = "row" if row["line"] is None else "line"
    return f"{row['file']}, {unit} {row[unit]}"
