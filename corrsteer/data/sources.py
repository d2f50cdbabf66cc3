"""Reads the rows of a data source: a file, a directory, or a data set on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from corrsteer.data.columns import Columns
from corrsteer.data.compression import COMPRESSION_SUFFIXES, is_compressed, is_hidden
from corrsteer.data.readers import (
    SUFFIXES,
    check_data_size,
    import_datasets_quietly,
    read_dataset_columns,
    read_file,
)
from corrsteer.data.row_errors import FILE, check_usable_fraction
from corrsteer.data.settings import SourcePartition, SourceSettings
from corrsteer.data.splits import SPLIT_NAMES
from corrsteer.errors import InputError
from corrsteer.utils.io import hash_file, hash_value

# The column that holds the split of a row's partition. No file's column has this name.
PREDEFINED_SPLIT = "\0split"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def resolve_local_path(data: str, root: Path) -> Path | None:
    """Return the path that `data` names, or None if it is a Hub id."""
    path = root / Path(data).expanduser()
    if path.exists():
        return path
    # If the parent directory exists, `data` is a mistyped path, which must not be sent to the Hub.
    if is_hub_id(data) and not path.parent.exists():
        return None
    raise InputError(f"{path} is not a file or a directory. Check the path to your examples.")


def read_source(source: SourceSettings, root: Path, columns: Columns) -> pd.DataFrame:
    """Return every row, with its location and its error if it has one."""
    if path := resolve_local_path(source.data, root):
        parts = []
        for file, part in _list_data_files(path, source.parts).items():
            table = read_file(file, columns, source.header, source.sheet)
            parts.append((part, table.assign(**{FILE: _format_file_name(source, path, file)})))
    else:
        parts = list(read_hub(source, columns))
    splits: list[str] = [part.use or "" for part, _ in parts]
    split_names = [SPLIT_NAMES.get(part.split or "", "") for part, _ in parts]
    # Split names are used only if the source has both a training split and a test split.
    if not source.parts and "test" in split_names and {"train", "fit"} & set(split_names):
        splits = split_names
    tables = [
        table.assign(**{PREDEFINED_SPLIT: use})
        for (_, table), use in zip(parts, splits, strict=True)
    ]
    rows = pd.concat(tables, ignore_index=True).fillna("")
    check_usable_fraction(rows)
    return rows


def list_skipped_files(source: SourceSettings, root: Path) -> list[str]:
    """Return the files of a directory that `parts` selects but that are not read as data."""
    path = resolve_local_path(source.data, root)
    if path is None or not path.is_dir():
        return []
    selected = {
        file for part in source.parts or [SourcePartition()] for file in _match_files(path, part)
    }
    skipped = selected - _list_directory_files(path, source.parts).keys()
    return [_format_file_name(source, path, file) for file in sorted(skipped)]


def compute_source_hash(source: SourceSettings, root: Path) -> str:
    """Return the hash of the source's files, or the commit of a Hub data set."""
    if (path := resolve_local_path(source.data, root)) is None:
        return get_hub_commit(source)
    files = _list_data_files(path, source.parts)
    if path.is_file():
        return hash_file(path)
    return hash_value({str(file.relative_to(path)): hash_file(file) for file in files})


def _list_data_files(path: Path, parts: list[SourcePartition]) -> dict[Path, SourcePartition]:
    files = _list_directory_files(path, parts) if path.is_dir() else {path: SourcePartition()}
    check_data_size(path, files)
    return files


def _list_directory_files(path: Path, parts: list[SourcePartition]) -> dict[Path, SourcePartition]:
    files: dict[Path, SourcePartition] = {}
    for part in parts or [SourcePartition()]:
        matches = [file for file in _match_files(path, part) if _is_data_file(file, part)]
        if part.required and not matches:
            expected = part.files or "CSV, TSV, JSON, JSON Lines, Parquet or Excel file"
            raise InputError(f"{path} holds no {expected}. Set data to a directory that does.")
        for file in matches:
            names = [*re.split(r"[-_. ]", file.stem), *file.relative_to(path).parts[:-1]]
            split = next((name.lower() for name in names if name.lower() in SPLIT_NAMES), None)
            files.setdefault(file, part.model_copy(update={"split": split}))
    return files


def _match_files(directory: Path, part: SourcePartition) -> list[Path]:
    """Return the files that `part` selects. A compressed file matches by its inner name too."""
    pattern = part.files or "*"
    files = set(directory.rglob(pattern))
    for suffix in COMPRESSION_SUFFIXES if part.files and not pattern.endswith("*") else ():
        files |= {f for f in directory.rglob(pattern + suffix) if f.with_suffix("") not in files}
    return sorted(
        file
        for file in files
        # A link to a directory is not followed, so it counts as a skipped file.
        if (file.is_symlink() or not file.is_dir()) and not is_hidden(file.relative_to(directory))
    )


def _is_data_file(file: Path, part: SourcePartition) -> bool:
    """Whether to read `file`. A .txt needs `part.files`, and a .zip needs an inner suffix."""
    suffix = (file.with_suffix("") if is_compressed(file) else file).suffix.lower()
    is_table = suffix in SUFFIXES and (suffix != ".txt" or part.files is not None)
    return is_table and file.is_file() and file.stat().st_size > 0


def _format_file_name(source: SourceSettings, path: Path, file: Path) -> str:
    """Name `file` as `source.data` does, so that the name holds no path of this machine."""
    return str(Path(source.data, file.relative_to(path)))


def is_hub_id(data: str) -> bool:
    is_file_name = data.lower().endswith((*SUFFIXES, *COMPRESSION_SUFFIXES))
    return bool(HUB_ID.fullmatch(data)) and not is_file_name


def get_hub_commit(source: SourceSettings) -> str:
    from huggingface_hub import dataset_info

    with _translate_hub_errors(source):
        return str(dataset_info(source.data, revision=source.revision).sha)


def read_hub(
    source: SourceSettings, columns: Columns
) -> Iterator[tuple[SourcePartition, pd.DataFrame]]:
    datasets = import_datasets_quietly()
    for part in source.parts or [SourcePartition()]:
        with _translate_hub_errors(source):
            loaded = datasets.load_dataset(
                source.data, part.config, split=part.split, revision=source.revision
            )
        for split, rows in ({part.split: loaded} if part.split else loaded).items():
            location = "/".join(filter(None, [source.data, part.config, split]))
            table = read_dataset_columns(location, rows, columns)
            _decode_class_labels(table, rows.features)
            yield part.model_copy(update={"split": split}), columns.normalize_cells(table)


def _decode_class_labels(table: pd.DataFrame, features: dict[str, Any]) -> None:
    """Replace `ClassLabel` indices by names, in place. The index -1 becomes a missing value."""
    classes = {
        name.casefold(): feature
        for name, feature in features.items()
        if hasattr(feature, "int2str")
    }
    for column in table:
        if feature := classes.get(str(column).casefold()):
            table[column] = table[column].map(
                {str(n): name for n, name in enumerate(feature.names)}
            )


@contextmanager
def _translate_hub_errors(source: SourceSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The clients' errors share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f'"{source.data}" is not a file or a directory, and the Hub request failed: {cause}\n'
            "Check the name, and HF_TOKEN if it is gated; or set data to a local copy of its files."
        ) from error
