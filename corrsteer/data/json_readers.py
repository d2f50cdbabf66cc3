"""Reads JSON and JSON Lines, in every layout that pandas writes.

Not through `datasets` or pandas, which turn "007" into 7 and "2024-01-02" into a timestamp.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from corrsteer.data.columns import Columns
from corrsteer.data.row_errors import RowError, add_locations, mark_row_errors
from corrsteer.errors import InputError

# Not strict, so that a literal tab in a string is accepted.
DECODER = json.JSONDecoder(strict=False)
# Joined files have a byte order mark each, and lines cut from an array keep their comma.
VALUE_START = re.compile(r"[^\s,\ufeff]")
MULTILINE_DOCUMENT = re.compile(r"\s*(\[\s*\{|[\[{])[ \t]*\r?\n")
MALFORMED = "not a JSON object"


def read_json_table(
    source: object, text: str, suffix: str, columns: Columns, header: Sequence[str]
) -> pd.DataFrame:
    """Parse `text` into a table. `header` is `task.header`, for rows that are arrays."""
    if "\n" not in text:
        text = text.replace("\r", "\n")
    try:
        entries = list(_decode_values(text))
    except ValueError, RecursionError:
        is_one_line = "\n" not in text.strip()
        if MULTILINE_DOCUMENT.match(text) or (is_one_line and suffix == ".json"):
            raise  # The lines of such a document are not its rows.
        entries = list(_decode_lines(text))
    lines: list[int] | None = [line for line, _ in entries]
    values = [value for _, value in entries]
    if len(values) == 1 and isinstance(values[0], dict) and suffix == ".json":
        values, lines = _convert_document(values[0], columns), None
    if not values:
        raise InputError(f"{source} is empty.")
    has_lines = lines and (lines[0] != lines[-1] or len(lines) == 1)
    unit, numbers = ("line", lines) if has_lines else ("row", None)
    converted = [_convert_row(value, header) for value in values]
    errors = {index: row for index, row in enumerate(converted) if isinstance(row, RowError)}
    locations = mark_row_errors(
        add_locations(pd.DataFrame(index=range(len(values))), source, unit, numbers), errors
    )
    records = [{} if isinstance(row, RowError) else row for row in converted]
    # Without any object the columns are unknown, so report the row errors, not a missing column.
    assumed_header = columns.names if len(errors) == len(values) else ()
    return columns.from_records(source, records, assumed_header, locations)


def _decode_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with its line number. An array of rows yields its elements."""
    line, counted_offset, end, in_array = 1, 0, 0, False
    while match := VALUE_START.search(text, end):
        start = match.start()
        if match[0] == ("]" if in_array else "[") and (in_array or _holds_rows(text, start)):
            in_array, end = not in_array, start + 1
            continue
        line, counted_offset = line + text.count("\n", counted_offset, start), start
        value, end = DECODER.raw_decode(text, start)
        yield line, value
    if in_array:
        raise json.JSONDecodeError("The array is not closed", text, len(text))


def _holds_rows(text: str, start: int) -> bool:
    """Whether the array at `start` holds objects or arrays, and so is not a row itself."""
    first_element = VALUE_START.search(text, start + 1)
    return first_element is None or first_element[0] in "{[]"


def _decode_lines(text: str) -> Iterator[tuple[int, Any]]:
    """Yield the values of each line, or a `RowError` for a line that does not parse."""
    for number, line in enumerate(text.split("\n"), 1):
        try:
            values = [value for _, value in _decode_values(line)]
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
            detail = f"{line.strip()[:60]!r} does not parse ({cause}). Correct the line."
            values = [RowError(MALFORMED, detail)]
        yield from ((number, value) for value in values)


def _convert_row(value: Any, header: Sequence[str]) -> dict[str, Any] | RowError:
    if isinstance(value, dict | RowError):
        return value
    if isinstance(value, list) and len(value) == len(header) > 0:
        return dict(zip(header, value, strict=True))
    return RowError(
        MALFORMED,
        f"{json.dumps(value)[:60]}. Write one JSON object for each example, or name the "
        "elements of an array in task.header.",
    )


def _convert_document(document: dict[str, Any], columns: Columns) -> list[Any]:
    """Return the rows of a file that is a single object."""
    names, data, values = document.get("columns"), document.get("data"), list(document.values())
    if isinstance(names, list) and isinstance(data, list):  # orient="split"
        return [_convert_row(row, list(map(str, names))) for row in data]
    has_columns = columns.count_matches(list(document)) > 0
    if values and all(isinstance(value, dict) for value in values):
        keys = list(dict.fromkeys(key for value in values for key in value))
        if columns.count_matches([f"{name}.{key}" for name in document for key in document[name]]):
            return [document]
        if not has_columns and (columns.count_matches(keys) or len(keys) < len(values)):
            return values  # orient="index"
        return [{name: document[name].get(key) for name in document} for key in keys]  # "columns"
    arrays = [value for value in values if isinstance(value, list)]
    row_arrays = [array for array in arrays if array and isinstance(array[0], dict)]
    if len(row_arrays) == 1 and not has_columns:  # orient="table", or an API's envelope
        return row_arrays[0]
    if arrays == values and len(set(map(len, arrays))) == 1 and row_arrays != arrays:
        return [dict(zip(document, row, strict=True)) for row in zip(*arrays, strict=True)]
    return [document]
