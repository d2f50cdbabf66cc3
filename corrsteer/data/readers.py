"""Reads the columns of one file as text, without type inference."""

import glob
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from bs4.dammit import UnicodeDammit
from python_calamine import CalamineError

from corrsteer.data.columns import Columns
from corrsteer.data.compression import (
    get_content_size,
    get_format_suffix,
    is_compressed,
    read_content,
)
from corrsteer.data.delimited import read_delimited
from corrsteer.data.json_readers import read_json_table
from corrsteer.data.row_errors import (
    REASON,
    describe_set_aside_row,
    drop_metadata,
    list_set_aside_rows,
)
from corrsteer.data.spreadsheets import read_workbook
from corrsteer.errors import InputError
from corrsteer.limits import MAX_DATA_BYTES

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet")


def read_columns(
    path: Path, names: Sequence[str], header: Sequence[str] = (), sheet: str | None = None
) -> pd.DataFrame:
    """Return the named columns without metadata, and raise if any row has an error."""
    table = read_file(path, Columns(names), header, sheet)
    if invalid_rows := list_set_aside_rows(table[table[REASON] != ""]):
        raise InputError(describe_set_aside_row(invalid_rows[0]))
    return drop_metadata(table)


def read_file(
    path: Path, columns: Columns, header: Sequence[str] = (), sheet: str | None = None
) -> pd.DataFrame:
    """Return `columns`, stripped and with "" for an empty cell, and the metadata of each row.

    `header` names the columns of a file that has no header row.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path to your examples.")
    if (suffix := get_format_suffix(path)) not in SUFFIXES:
        raise InputError(
            f"{path} is not CSV, TSV, JSON, JSON Lines, Parquet or Excel. Save it as one."
        )
    check_data_size(path, [path])
    try:
        if not get_content_size(path, max_bytes=0):
            raise InputError(f"{path} is empty.")
        if suffix in WORKBOOK_SUFFIXES:
            table = read_workbook(path, read_content(path), columns, header, sheet)
        elif suffix == ".parquet":
            table = read_dataset_columns(path, _read_parquet(path), columns)
        elif not (text := _read_text(path)) or text.isspace():
            raise InputError(f"{path} is empty.")
        else:
            read_table = read_json_table if suffix in JSON_SUFFIXES else read_delimited
            table = read_table(path, text, suffix, columns, header)
    except (ValueError, RecursionError, CalamineError) as error:
        raise InputError(
            f"{path} cannot be read: {str(error).strip()}. Correct the file."
        ) from error
    return columns.normalize_cells(table)


def check_data_size(source: Path, files: Iterable[Path]) -> None:
    size, is_exact = 0, True
    for file in files:
        size += get_content_size(file, MAX_DATA_BYTES - size)
        is_exact = is_exact and not is_compressed(file)
    if size > MAX_DATA_BYTES:
        amount = f"{size / 2**30:,.2f} GiB" if is_exact else "too much once decompressed"
        raise InputError(
            f"{source} holds {amount}, and at most {MAX_DATA_BYTES / 2**30:g} GiB are read. "
            "A pack needs a few thousand rows at most: save a sample of them."
        )


def read_dataset_columns(source: object, dataset: Any, columns: Columns) -> pd.DataFrame:
    names = [name for name in dataset.column_names if columns.may_contain(name)]
    records = dataset.select_columns(names).to_list() if names else []
    return columns.from_records(source, records, dataset.column_names)


def import_datasets_quietly() -> Any:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    return datasets


def _read_text(path: Path) -> str | None:
    """Decode by the byte order mark, else as UTF-8 if that is valid, else as Windows-1252."""
    return UnicodeDammit(read_content(path), user_encodings=["utf-8", "cp1252"]).unicode_markup


def _read_parquet(path: Path) -> Any:
    datasets = import_datasets_quietly()
    try:
        # The default cache would leave a copy of the examples in the home directory.
        with tempfile.TemporaryDirectory() as cache_directory:
            if is_compressed(path):
                content, path = read_content(path), Path(cache_directory, "rows.parquet")
                path.write_bytes(content)
            return datasets.Dataset.from_parquet(
                glob.escape(str(path)), cache_dir=cache_directory, keep_in_memory=True
            )
    except datasets.exceptions.DatasetGenerationError as error:
        raise ValueError(error.__cause__ or error) from error
