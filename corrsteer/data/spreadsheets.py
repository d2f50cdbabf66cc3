"""Reads workbooks and other grids of cells, whose header may lie anywhere near the top."""

import io
from collections.abc import Mapping, Sequence

import pandas as pd
from python_calamine import CalamineSheet, CalamineWorkbook

from corrsteer.data.columns import Columns, format_cell
from corrsteer.data.quoting import Record
from corrsteer.data.row_errors import NO_PROMPT, RowError, add_locations, mark_row_errors
from corrsteer.errors import InputError

# Spreadsheets put titles and notes above the header.
HEADER_SEARCH_ROWS = 20


def read_workbook(
    source: object, content: bytes, columns: Columns, header: Sequence[str], sheet: str | None
) -> pd.DataFrame:
    with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
        if sheet and sheet not in book.sheet_names:
            raise InputError(
                f'{source} has no sheet "{sheet}". It has: {", ".join(book.sheet_names)}.'
            )
        sheets = {
            name: records
            for name in ([sheet] if sheet else book.sheet_names)
            if (records := _read_sheet(book.get_sheet_by_name(name, load_merged_cells=False)))
        }
    if not sheets:
        raise InputError(f"{source} is empty.")
    for name, records in sheets.items():
        if header:
            records.insert(0, Record(0, list(header)))
        top_rows = [record.cells for record in records[:HEADER_SEARCH_ROWS]]
        sheets[name] = records[find_header(top_rows, columns) :]
    counts = {name: columns.count_matches(records[0].cells) for name, records in sheets.items()}
    best, *tied_sheets = (name for name in sheets if counts[name] == max(counts.values()))
    names = sheets[best][0].cells
    indices = columns.find_indices(f'{source}, sheet "{best}",', names)
    if tied_sheets:
        raise InputError(
            f"{source} has these columns on several sheets: {', '.join([best, *tied_sheets])}. "
            "Name one in task.sheet, or with --sheet."
        )
    return build_table(source, "row", sheets[best][1:], names, indices)


def find_header(rows: Sequence[list[str]], columns: Columns) -> int:
    """Return the index of the first row that names the most columns."""
    return max(
        range(min(len(rows), HEADER_SEARCH_ROWS)),
        key=lambda index: (
            columns.count_matches(rows[index]),
            sum(map(bool, rows[index])) > 1,
            -index,
        ),
    )


def build_table(
    source: object, unit: str, records: list[Record], header: list[str], indices: Mapping[str, int]
) -> pd.DataFrame:
    """Select the columns at `indices`, without blank rows. A row with an error has empty cells."""
    # Joined files repeat their header, each with its byte order mark.
    repeated_header = ["\ufeff" + header[0], *header[1:]]
    records = [
        record
        for record in records
        if record.cells != header and record.cells != repeated_header and any(record.cells)
    ]
    errors = {position: record.error for position, record in enumerate(records) if record.error}
    rows = [[] if record.error else record.cells for record in records]
    table = pd.DataFrame(
        {name: [row[i] if i < len(row) else "" for row in rows] for name, i in indices.items()},
        dtype="str",
    )
    for position in table.index[(table == "").all(axis=1)]:
        if "".join(rows[position]).strip():
            errors[position] = RowError(NO_PROMPT)
    numbers = [record.line for record in records]
    return mark_row_errors(add_locations(table, source, unit, numbers), errors)


def _read_sheet(sheet: CalamineSheet) -> list[Record]:
    first_row = (sheet.start or (0, 0))[0] + 1
    return [
        Record(number, [cell if type(cell) is str else format_cell(cell) or "" for cell in row])
        for number, row in enumerate(sheet.to_python(), first_row)
    ]
