"""Selects columns by name, and converts their values to text."""

import datetime
import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain
from typing import Any

import pandas as pd

from corrsteer.data.row_errors import (
    METADATA_COLUMNS,
    NO_PROMPT,
    RowError,
    add_locations,
    drop_metadata,
    mark_row_errors,
)
from corrsteer.errors import InputError
from corrsteer.graders.literals import SURROGATE
from corrsteer.limits import MAX_CELL_CHARACTERS


@dataclass(frozen=True)
class Columns:
    """The columns to read. Names are case-insensitive; `a.b` is the key b in the column a."""

    names: Sequence[str]
    structured: Collection[str] = ()  # may hold lists and objects, which are returned as JSON
    optional: Collection[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    include_all: bool = False  # whether to read the unnamed columns too

    def count_matches(self, header: Sequence[str]) -> int:
        return len(set(map(_normalize_name, self.names)) & set(map(self._get_key, header)))

    def may_contain(self, column: str) -> bool:
        roots = {_normalize_name(name).partition(".")[0] for name in (*self.names, *self.rename)}
        return self.include_all or _normalize_name(column).partition(".")[0] in roots

    def find_indices(self, source: object, header: Sequence[str]) -> dict[str, int]:
        keys, indices = list(map(self._get_key, header)), {}
        for name in self.names:
            count = keys.count(_normalize_name(name))
            if count == 1:
                indices[name] = keys.index(_normalize_name(name))
            elif count or name not in self.optional:
                problem = "more than one column" if count else "no column"
                raise InputError(
                    f'{source} has {problem} "{name}". It has: {", ".join(header)[:500]}. '
                    "Name one of those (in params.yaml, or with --prompt-column and "
                    "--answer-column), or rename the file's column."
                )
        others = enumerate(header) if self.include_all else ()
        return {name.strip(): index for index, name in others if name.strip()} | indices

    def from_records(
        self,
        source: object,
        records: Sequence[Mapping[str, Any]],
        header: Sequence[str] = (),
        locations: pd.DataFrame | None = None,
    ) -> pd.DataFrame:
        """Return the columns as text, with the metadata in `locations` or with row numbers."""
        if locations is None:
            locations = add_locations(pd.DataFrame(index=range(len(records))), source)
        flat_records = [
            dict(_flatten_record(record)) if dict in map(type, record.values()) else record
            for record in records
        ]
        header = list(dict.fromkeys(chain(header, chain.from_iterable(flat_records))))
        errors: dict[int, RowError] = {}
        texts = {
            name: self._convert_values(
                name, [row.get(header[index]) for row in flat_records], errors
            )
            for name, index in self.find_indices(source, header).items()
        }
        table = pd.DataFrame(texts, locations.index, dtype="str")
        for position in table.index[(table == "").all(axis=1)]:
            if any(value not in (None, "") for value in records[position].values()):
                errors.setdefault(position, RowError(NO_PROMPT))
        return mark_row_errors(table.join(locations), errors)

    def normalize_cells(self, table: pd.DataFrame) -> pd.DataFrame:
        """Normalise the cells. One that is too long is emptied, and its row gets an error."""
        names = list(dict.fromkeys([*self.names, *drop_metadata(table).columns]))
        texts = table.reindex(columns=names, fill_value="").fillna("").astype("str")
        cells = pd.DataFrame({name: _normalize_text(texts[name]) for name in names})
        errors = {}
        for name in self.names:
            is_long = cells[name].str.len() > MAX_CELL_CHARACTERS
            for position in cells.index[is_long]:
                text = cells[name][position]
                errors[position] = RowError(
                    "cell is too long",
                    f'the "{name}" that starts {text[:60]!r} has {len(text):,} characters, and '
                    f"at most {MAX_CELL_CHARACTERS:,} are allowed. Shorten it.",
                )
            cells[name] = cells[name].mask(is_long, "")
        return mark_row_errors(cells.join(table[METADATA_COLUMNS]), errors)

    def _convert_values(
        self, name: str, values: list[Any], errors: dict[int, RowError]
    ) -> list[str]:
        """Return a column as text. A value that is not text gives "" and an entry in `errors`."""
        texts = []
        for position, value in enumerate(values):
            text = value if type(value) is str else format_cell(value)
            if isinstance(value, list | dict) and (name in self.structured or self.include_all):
                text = json.dumps(value, ensure_ascii=False, default=str)
            if text is None and name in self.names:
                errors[position] = RowError(
                    "cell is not text",
                    f'"{name}" holds a {type(value).__name__}, not text or a number. Name a key '
                    f"inside it as {name}.KEY, or read it with task.options or task.messages.",
                )
            elif text and not text.isascii() and SURROGATE.search(text):
                detail = f'"{name}" holds an unpaired surrogate, such as half an emoji. Remove it.'
                text, errors[position] = "", RowError("cell is not text", detail)
            texts.append(text or "")
        return texts

    def _get_key(self, column: str) -> str:
        renamed = {_normalize_name(old): _normalize_name(new) for old, new in self.rename.items()}
        return renamed.get(_normalize_name(column), _normalize_name(column))


def format_cell(value: object) -> str | None:
    """Return a scalar as text, or None if `value` is not a scalar."""
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or (isinstance(value, float) and math.isnan(value)):  # a missing value
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    scalar_types = str | int | float | Decimal | datetime.date | datetime.time | datetime.timedelta
    return str(value) if isinstance(value, scalar_types) else None


def _normalize_text(cells: pd.Series[str]) -> pd.Series[str]:
    """Normalise newlines and Unicode, so that re-saving a file changes no example id."""
    cells = cells.str.replace("\r\n", "\n").str.replace("\r", "\n")
    is_ascii = cells.str.isascii()  # NFC runs in Python, and leaves these unchanged.
    return cells.where(is_ascii, cells[~is_ascii].str.normalize("NFC")).str.strip()


def _flatten_record(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        yield prefix + key, value
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{key}.")


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().split())
