"""Splits delimited text into records, so that a stray quotation mark merges no rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from corrsteer.data.row_errors import RowError
from corrsteer.limits import MAX_DATA_BYTES

STRAY_QUOTE = "stray quotation mark"
QUOTING_ADVICE = 'Put the whole cell in quotes, and write each quote in it as "".'
DIGITS = re.compile(r"\d+")
THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
# The minimum number of records that establish a pattern as the file's format.
MIN_REGULAR_RECORDS = 3
# A column's values are a closed set if each occurs this often on average.
MIN_CLOSED_SET_ROWS = 10

# How the lines of a multi-line record compare with the column values of the other records.
type ValueMatch = Literal["match", "mismatch", "unknown"]


class Record(NamedTuple):
    line: int  # the first line, from 1
    cells: list[str]
    error: RowError | None = None


class _Span(NamedTuple):
    """A record that contains a quotation mark, and the indices of its lines."""

    position: int
    start: int
    stop: int


def parse_records(lines: Sequence[str], separator: str, start: int = 0) -> Iterator[Record]:
    """Parse RFC 4180 records from `lines[start:]`, and resume on the next line after an error."""
    csv.field_size_limit(MAX_DATA_BYTES - 1)
    while start < len(lines):
        offset, remaining = start, map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(remaining, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield Record(start + 1, cells)
                start = offset + reader.line_num
        except csv.Error:
            yield _recover_line(lines[start], start + 1, separator)
            start += 1


def split_records(
    lines: Sequence[str], separator: str, column_count: int, start: int
) -> list[Record]:
    """Return the records of `lines[start:]`, for a table that has `column_count` columns.

    An unquoted file is valid RFC 4180 if one text starts with a quotation mark and a later one
    ends with one. A record whose lines look like rows is therefore compared with the rest of the
    file. It is split if the file shows that they are rows, and kept if the file shows that they
    are one cell. If neither holds, each of its lines gets an error.
    """
    records = list(parse_records(lines, separator, start))
    starts = [record.line - 1 for record in records]
    spans = [
        _Span(position, first, stop)
        for position, (first, stop) in enumerate(pairwise([*starts, len(lines)]))
        if '"' in lines[first]
    ]
    if not spans:
        return records
    if column_count > 1:
        merged = _find_merged_rows(lines, separator, column_count, records, spans)
    else:
        merged = _find_merged_lines(lines, records, spans)
    if not merged and separator != "\t" and column_count > 1:
        return records
    styles = Counter(
        _classify_quoting(lines[span.start], records[span.position].cells, separator)
        for span in spans
        if span not in merged
    )
    quoted_count = styles["delimited"] + styles["escaped"]
    is_unquoted = styles["literal"] > quoted_count
    is_quoted = not styles["literal"] and (
        styles["delimited"] > 0
        or styles["escaped"] >= MIN_REGULAR_RECORDS
        or len(merged) < len(spans) == len(records)  # csv.QUOTE_ALL
    )
    replacements: dict[int, list[Record]] = {}
    for span in spans:
        if span in merged:
            # `csv.writer` ends a record with CRLF, and leaves the LF inside a cell unchanged.
            first_line, last_line = lines[span.start], lines[span.stop - 1]
            has_cell_newline = last_line.endswith("\r\n") and not first_line.endswith("\r\n")
            if not is_unquoted and (is_quoted or has_cell_newline or merged[span] == "mismatch"):
                continue
            has_evidence = merged[span] == "match" or (separator == "\t" and column_count > 1)
            is_split = is_unquoted or (has_evidence and not quoted_count)
            error = None if is_split else _describe_ambiguity(span)
        elif _is_literal(lines, separator, column_count, records[span.position], span, is_unquoted):
            error = None
        else:
            continue
        replacements[span.position] = [
            Record(index + 1, split_literally(lines[index], separator), error)
            for index in range(span.start, span.stop)
            if lines[index].strip()
        ]
    return [new for index, old in enumerate(records) for new in replacements.get(index, [old])]


def split_literally(line: str, separator: str) -> list[str]:
    return line.rstrip("\r\n").split(separator)


def _recover_line(line: str, line_number: int, separator: str) -> Record:
    """Read one line that is not RFC 4180."""
    cells = split_literally(line, separator)
    # TSV has no quoting by definition. In CSV, `"Hi" she said` has only one reading.
    if separator == "\t" or not any(c.count('"') % 2 or _is_enclosed(c) for c in cells):
        return Record(line_number, cells)
    escaped = re.escape(separator)
    cell_pattern = rf' *"((?:[^"\\]|""|\\.)*)" *(?:{escaped}|$)|([^"{escaped}]*)(?:{escaped}|$)'
    # Spark and MySQL write \" for a quote, and aligned columns have spaces after the closing one.
    if re.fullmatch(f"(?>{cell_pattern})*", text := line.rstrip("\r\n")):
        matches = [match for match in re.finditer(cell_pattern, text) if match[0]]
        return Record(line_number, [m[2] or re.sub(r'["\\]"', '"', m[1] or "") for m in matches])
    detail = f"a cell of {text[:60]!r} opens with a quote and does not end with one."
    return Record(line_number, cells, RowError(STRAY_QUOTE, f"{detail} {QUOTING_ADVICE}"))


def _is_enclosed(cell: str) -> bool:
    return cell.lstrip().startswith('"') and cell.rstrip().endswith('"')


def _classify_quoting(line: str, cells: list[str], separator: str) -> str:
    """Return what the record shows about the file's quoting, or "" if it shows nothing.

    "delimited": quotes enclose a separator or a newline. "escaped": quotes in a cell are doubled.
    "literal": they are not, so no CSV writer produced the record.
    """
    if any("\n" in cell or separator in cell for cell in cells):
        return "delimited"
    if with_quotes := [cell for cell in cells if '"' in cell]:
        return "escaped" if all(c.replace('"', '""') in line for c in with_quotes) else "literal"
    return ""


def _is_literal(
    lines: Sequence[str],
    separator: str,
    column_count: int,
    record: Record,
    span: _Span,
    is_unquoted: bool,
) -> bool:
    """Whether the quotation marks of a record that merged no rows belong to its text."""
    if span.stop - span.start > 1:
        return is_unquoted and column_count == 1  # One column has no separators to compare.
    if separator != "\t" or lines[span.start].count(separator) + 1 != column_count:
        return False
    return is_unquoted or len(record.cells) != column_count


def _find_merged_rows(
    lines: Sequence[str],
    separator: str,
    column_count: int,
    records: list[Record],
    spans: list[_Span],
) -> dict[_Span, ValueMatch]:
    """Find the records whose lines look like rows, and compare each with the columns' values."""
    candidates = {}
    for span in spans:
        if span.stop - span.start == 1:
            continue
        texts = [line for line in lines[span.start : span.stop] if line.strip()]
        rows = [split_literally(THOUSANDS_COMMA.sub("", text), separator) for text in texts]
        complete = [row for row in rows if len(row) == column_count]
        # Prose has commas, so two lines prove nothing if another line of the record disagrees.
        min_count = 2 if separator == "\t" or complete == rows else 3
        if len(complete) >= min_count and 2 * len(complete) > len(rows):
            candidates[span] = complete
    if not candidates:
        return {}
    positions = {span.position for span in candidates}
    others = [
        r.cells
        for i, r in enumerate(records)
        if i not in positions and len(r.cells) == column_count
    ]
    values = [set(map(_mask_digits, set(column))) - {""} for column in zip(*others, strict=True)]
    closed_sets = _find_closed_sets([r.cells for r in records if len(r.cells) == column_count])
    merged: dict[_Span, ValueMatch] = {}
    for span, rows in candidates.items():
        inner_rows = _get_quoted_cells(rows, records[span.position].cells)
        known_count = sum(
            any(values and _mask_digits(cell) in values[column] for column, cell in row.items())
            for row in inner_rows
        )
        has_known_values = 2 * known_count > len(inner_rows)
        # In prose a comma has a space or a line break after it, and in code a tab indents.
        is_tabular = all(c and c[0] != " " for row in inner_rows for i, c in row.items() if i)
        is_tabular = is_tabular and all(row[0].strip() for row in rows)
        has_escaped_quotes = any('"' in cell for cell in records[span.position].cells)
        if has_known_values:
            merged[span] = "match"
        elif is_tabular and not has_escaped_quotes:
            is_member = [
                cell.strip() in closed_sets[column]
                for row in inner_rows
                for column, cell in row.items()
                if column in closed_sets
            ]
            merged[span] = "mismatch" if is_member and not any(is_member) else "unknown"
    # If most records have this shape, it is the file's format. Matching values need a larger share.
    min_fraction = 0.75 if "match" in merged.values() else 0.5
    is_regular = len(merged) >= MIN_REGULAR_RECORDS and len(merged) > min_fraction * len(records)
    return {} if is_regular else merged


def _find_closed_sets(rows: list[list[str]]) -> dict[int, set[str]]:
    """Return the values of each categorical column, by column index."""
    columns = (set(map(str.strip, column)) for column in zip(*rows, strict=True))
    return {
        index: values
        for index, values in enumerate(columns)
        if len(rows) >= MIN_CLOSED_SET_ROWS * len(values)
    }


def _find_merged_lines(
    lines: Sequence[str], records: list[Record], spans: list[_Span]
) -> dict[_Span, ValueMatch]:
    """For a single column, return a block of lines if it is the file's only quoted cell."""
    quoted = [span for span in spans if lines[span.start].lstrip().startswith('"')]
    if len(quoted) != 1 or len(records) <= MIN_REGULAR_RECORDS:
        return {}
    block = lines[quoted[0].start : quoted[0].stop]
    return {quoted[0]: "unknown"} if len(block) > 2 and all(map(str.strip, block)) else {}


def _get_quoted_cells(rows: list[list[str]], cells: list[str]) -> list[dict[int, str]]:
    """Return, by column, the cells of `rows` that lie between the opening and the closing quote.

    `cells` is the record as parsed with quoting. Lines with no such cell are left out.
    """
    column = next((index for index, cell in enumerate(cells) if "\n" in cell or "\r" in cell), 0)
    first, *middle, last = (dict(enumerate(row)) for row in rows)
    after_opening = {index: cell for index, cell in first.items() if index > column}
    before_closing = {index: cell for index, cell in last.items() if index < column}
    if column:  # The closing cell follows a separator inside the quotes.
        before_closing |= {index: cell for index, cell in last.items() if index == column}
    return [row for row in (after_opening, *middle, before_closing) if row]


def _mask_digits(cell: str) -> str:
    """Ids and dates differ in every row, but keep their pattern."""
    return DIGITS.sub("0", cell.strip())


def _describe_ambiguity(span: _Span) -> RowError:
    return RowError(
        STRAY_QUOTE,
        f"lines {span.start + 1} to {span.stop} are either rows between two stray quotes, or one "
        f"quoted cell. If they are rows: {QUOTING_ADVICE} Otherwise save the file as JSON Lines.",
    )
