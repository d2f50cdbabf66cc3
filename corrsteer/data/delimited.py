"""Reads CSV and TSV text: finds the separator and the header, and the rows that overflow."""

import io
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import pandas as pd

from corrsteer.data.columns import Columns
from corrsteer.data.quoting import Record, parse_records, split_literally, split_records
from corrsteer.data.row_errors import RowError
from corrsteer.data.spreadsheets import build_table, find_header
from corrsteer.errors import InputError

SEPARATORS = ",;\t|"
TAB_SUFFIXES = (".tsv", ".tab")
SAMPLE_RECORDS = 200
OVERFLOW = "more cells than the header"
# A column is categorical if its values occur this often on average.
MIN_CATEGORY_ROWS = 4


class Layout(NamedTuple):
    separator: str
    header: list[str]
    start: int  # the index of the first line after the header
    fit_fraction: float  # of the sampled rows, those with as many cells as the header


def read_delimited(
    source: object, text: str, suffix: str, columns: Columns, header: Sequence[str]
) -> pd.DataFrame:
    """Parse `text` into a table. `header` is `task.header`, for a file that has no header row."""
    lines = io.StringIO(text, newline="").readlines()
    separator, names, start, _ = _find_layout(source, lines, suffix, columns, header)
    indices = columns.find_indices(source, names)
    records = split_records(lines, separator, len(names), start)
    for position in _find_overflowing_rows(records, lines, separator, len(names)):
        line = records[position].line
        if len(names) == 1 and not lines[line - 1].lstrip().startswith('"'):
            records[position] = Record(line, [lines[line - 1]])  # One column needs no separator.
            continue
        detail = (
            f"{lines[line - 1].strip()[:60]!r} does not fit the {len(names)} columns. "
            f"Put each cell that contains {separator!r} in quotes."
        )
        records[position] = Record(line, records[position].cells, RowError(OVERFLOW, detail))
    return build_table(source, "line", records, names, indices)


def _find_layout(
    source: object, lines: list[str], suffix: str, columns: Columns, header: Sequence[str]
) -> Layout:
    """Choose the separator that names the most columns, and then fits the most rows."""
    layouts = [_try_separator(lines, separator, columns, header) for separator in SEPARATORS]

    def rank_layout(layout: Layout) -> tuple[int, bool, float, bool]:
        is_tab, match_count = layout.separator == "\t", columns.count_matches(layout.header)
        if not match_count:  # The error lists the columns, so prefer a header that has several.
            return 0, len(layout.header) > 1, layout.fit_fraction, is_tab
        is_declared = is_tab and suffix in TAB_SUFFIXES and layout.fit_fraction > 0.5
        # Text rarely holds a tab, so tabs that fit as well as commas are the separator.
        return match_count, is_declared, layout.fit_fraction, is_tab and len(layout.header) > 1

    best, second = sorted(layouts, key=rank_layout, reverse=True)[:2]
    if header and best.fit_fraction < 0.5:
        raise InputError(
            f"{source}: most rows lack the {len(header)} cells that task.header names "
            f"({', '.join(header)}). Name every column of the file, in order."
        )
    if len(header) > 1 and rank_layout(best) == rank_layout(second):
        raise InputError(
            f"{source}: both {best.separator!r} and {second.separator!r} split its rows into the "
            f"{len(header)} cells that task.header names. Add a header row, and remove task.header."
        )
    return best


def _try_separator(
    lines: list[str], separator: str, columns: Columns, header: Sequence[str]
) -> Layout:
    sample = list(islice(parse_records(lines, separator), SAMPLE_RECORDS))
    names, start = list(header), 0
    if not header:
        index = find_header([record.cells for record in sample], columns)
        names, sample = sample[index].cells, sample[index + 1 :]
        start = sample[0].line - 1 if sample else len(lines)
    fits = [
        not record.error and len(record.cells) >= len(names) and not any(record.cells[len(names) :])
        for record in sample
        if any(record.cells)
    ]
    return Layout(separator, names, start, sum(fits) / max(len(fits), 1))


def _find_overflowing_rows(
    records: list[Record], lines: list[str], separator: str, column_count: int
) -> list[int]:
    """Return the positions of the rows in which an unquoted separator split a cell.

    Where the last column is usually empty, the extra cell lands in it, and the cell count does
    not show the overflow. Such a row is found by its values, which are one column too far right.
    """
    last_cell_filled, overflowing = [], []
    for position, (_, cells, error) in enumerate(records):
        if not error and len(cells) >= column_count:
            if len(cells) > column_count and any(cell.strip() for cell in cells[column_count:]):
                overflowing.append(position)
            elif cells[column_count - 1]:
                last_cell_filled.append(position)
    longer = [
        position for position in last_cell_filled if len(records[position].cells) > column_count
    ]
    candidates = (
        last_cell_filled if 2 * len(last_cell_filled) < len(records) - len(overflowing) else longer
    )
    if not candidates or len(candidates) == len(records) or separator == "\t":
        return overflowing
    excluded = {*candidates, *overflowing}
    regular = [record for i, record in enumerate(records) if i not in excluded and record.cells]
    value_counts = [
        Counter(r.cells[i] for r in regular if i < len(r.cells)) for i in range(column_count)
    ]
    sample = [lines[record.line - 1] for record in regular[:SAMPLE_RECORDS]]
    # A file may have a space after every separator.
    is_spaced = any(f"{separator} " in line and '"' not in line for line in sample)
    return overflowing + [
        position
        for position in candidates
        if _has_shifted_category(records[position].cells, value_counts)
        or not (is_spaced or _has_no_split_text(records[position], lines, separator, value_counts))
    ]


def _has_shifted_category(cells: list[str], value_counts: list[Counter[str]]) -> bool:
    """Whether a categorical column holds unknown text, and its category is in a later column."""
    return any(
        counts.total() >= MIN_CATEGORY_ROWS * len(counts)
        and cell not in counts
        and any(map(str.isalpha, cell))
        and any(
            cells[later] and counts[cells[later]] > value_counts[later][cells[later]] + 1
            for later in range(index + 1, len(value_counts))
        )
        for index, (cell, counts) in enumerate(zip(cells, value_counts, strict=False))
        if index
    )


def _has_no_split_text(
    record: Record, lines: list[str], separator: str, value_counts: list[Counter[str]]
) -> bool:
    """False if a separator and a space, as in prose, lie between two values seen nowhere else."""
    if '"' in (line := lines[record.line - 1]):
        return True
    cells = split_literally(line, separator)
    return not any(
        cells[index].startswith(" ")
        and cells[index].strip()
        and not any(value_counts[i][cells[i].strip()] > 1 for i in (index - 1, index))
        for index in range(1, len(value_counts))
    )
