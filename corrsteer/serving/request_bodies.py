"""Decodes the bodies of MLflow's scoring protocol: JSON, CSV and Parquet.

MLflow's own decoder drops unknown fields, and pads all texts of a list to the longest one.
"""

import csv
import io
import json
import reprlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from corrsteer.errors import InputError
from corrsteer.registry.serving_config import ServingConfig
from corrsteer.serving.request_parsing import (
    INLINE_PROMPT_KEYS,
    check_prompt_count,
    convert_to_builtins,
    reject_unknown_keys,
    split_parameters,
    unwrap_single_column,
)

EXAMPLE_REQUEST = '{"inputs": ["YOUR TEXT"]}'
INPUT_KEYS = ("inputs", "instances", "dataframe_records", "dataframe_split")


class DecodedBody(NamedTuple):
    inputs: Any
    parameters: Sequence[tuple[str, Any]] = ()
    is_inline: bool = False  # The response is then a bare list, without "predictions".


def check_body_size(byte_count: int, config: ServingConfig) -> None:
    if byte_count > config.max_body_bytes:
        raise InputError(
            f"The request body is larger than max_body_bytes ({config.max_body_bytes:,}). "
            "Send several requests, or raise CORRSTEER_MAX_BODY_BYTES on the server."
        )


def decode_json(body: bytes, config: ServingConfig) -> DecodedBody:
    try:
        request = json.loads(body, object_pairs_hook=_build_object)
    except ValueError as error:
        raise InputError(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(request, dict):
        raise InputError(f"The request body must be an object. For example: {EXAMPLE_REQUEST}")
    fields, parameters = split_parameters(request)
    if any(key in fields for key in INLINE_PROMPT_KEYS):
        return DecodedBody(fields, parameters, is_inline=True)
    key = next((key for key in INPUT_KEYS if key in fields), None)
    if key is None:
        raise InputError(
            f"The request needs one of {', '.join(INPUT_KEYS + INLINE_PROMPT_KEYS)}, but has "
            f"{reprlib.repr(list(request))}. For example: {EXAMPLE_REQUEST}"
        )
    reject_unknown_keys(fields, [key, "params"], "the request")
    inputs = fields[key]
    if key == "dataframe_records":
        inputs = _read_table(None, inputs, key, config)
    elif key == "dataframe_split":
        if not isinstance(inputs, dict):
            raise InputError(f"{key} must be an object, not {reprlib.repr(inputs)}.")
        reject_unknown_keys(inputs, ["columns", "data", "index"], key)
        inputs = _read_table(inputs.get("columns"), inputs.get("data"), f"{key}.data", config)
    return DecodedBody(inputs, parameters)


def decode_csv(body: bytes, config: ServingConfig) -> DecodedBody:
    try:
        reader = csv.reader(io.StringIO(body.decode("utf-8-sig"), newline=""), strict=True)
        columns, *rows = filter(None, reader)
    except (ValueError, csv.Error) as error:
        raise InputError(f"The request body is not UTF-8 CSV with a header: {error}.") from None
    return DecodedBody(_read_table(columns, rows, "the CSV body", config))


def decode_parquet(body: bytes, config: ServingConfig) -> DecodedBody:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(io.BytesIO(body))
        check_prompt_count(file.metadata.num_rows, config.max_prompts)
        row_groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_body_size(sum(group.total_byte_size for group in row_groups), config)
        # Dictionary encoding stores a repeated text once, so the decoded size is bounded too.
        rows, decoded_bytes = [], 0
        for row in file.iter_batches(batch_size=1):
            check_body_size(decoded_bytes := decoded_bytes + row.nbytes, config)
            rows.append(row)
        table = pa.Table.from_batches(rows, file.schema_arrow).to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"The request body is not valid Parquet: {error}") from None
    return DecodedBody(convert_to_builtins(table))


DECODERS: dict[str, Callable[[bytes, ServingConfig], DecodedBody]] = {
    "application/json": decode_json,
    "text/csv": decode_csv,
    "application/vnd.apache.parquet": decode_parquet,
}


def _build_object(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a dict, and reject a duplicate key, whose first value would be lost."""
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"The field {reprlib.repr(key)} occurs more than once. Set it once.")
    return result


def _read_table(columns: Any, rows: Any, location: str, config: ServingConfig) -> list[Any]:
    """Convert `rows`, each an object, a list of cells or one cell, to prompts."""
    if not isinstance(rows, list):
        raise InputError(f"{location} must be a list of rows, not {reprlib.repr(rows)}.")
    check_prompt_count(len(rows), config.max_prompts)
    names = [0] if columns is None else columns
    if not (isinstance(names, list) and all(isinstance(name, str | int) for name in names)):
        raise InputError(f"columns must be a list of names, not {reprlib.repr(columns)}.")
    records = []
    for row_number, row in enumerate(rows, start=1):
        if not isinstance(row, dict):
            cells = row if isinstance(row, list) else [row]
            if len(cells) != len(names):
                raise InputError(
                    f"Row {row_number} of {location} has {len(cells)} cells, expected {len(names)}."
                )
            row = _build_object(list(zip(names, cells, strict=True)))
        records.append(row)
    return unwrap_single_column(records)
