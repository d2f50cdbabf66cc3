"""Reads and writes Parquet tables, and validates them against a Pandera schema."""

from pathlib import Path

import pandas as pd
import pandera.pandas as pa
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaErrors

from corrsteer.errors import CorrSteerError
from corrsteer.utils.io import write_atomically

# Pandera's one-sided bounds accept infinity.
FINITE = pa.Check(lambda values: values.abs() < float("inf"), name="finite")
FRACTION = pa.Check.in_range(0, 1)


def build_table_schema(
    name: str, columns: dict[str, pa.Column], unique: list[str] | None = None
) -> pa.DataFrameSchema:
    """Build a strict schema. A column with a default is optional, since older tables lack it."""
    has_defaults = any(column.default is not None for column in columns.values())
    return pa.DataFrameSchema(
        columns, name=name, unique=unique, strict=True, add_missing_columns=has_defaults
    )


def build_empty_table(schema: pa.DataFrameSchema) -> pd.DataFrame:
    return pd.DataFrame(
        {name: pd.Series(dtype=column.dtype.type) for name, column in schema.columns.items()}
    )


def validate_table(table: pd.DataFrame, schema: pa.DataFrameSchema, location: Path) -> pd.DataFrame:
    try:
        # Override the environment variables that disable Pandera's validation.
        with config_context(
            validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA
        ):
            return schema.validate(table, lazy=True)
    except SchemaErrors as error:
        failures = error.failure_cases[["column", "check", "failure_case"]].head(5)
        raise CorrSteerError(
            f"{location} is not a valid {schema.name} table:\n{failures.to_string(index=False)}"
        ) from error


def write_table(path: Path, table: pd.DataFrame, schema: pa.DataFrameSchema) -> None:
    validated = validate_table(table.reset_index(drop=True), schema, path)
    with write_atomically(path) as temporary_path:
        columns = [name for name in schema.columns if name in validated]
        validated[columns].to_parquet(temporary_path, index=False)


def read_table(path: Path, schema: pa.DataFrameSchema) -> pd.DataFrame:
    return validate_table(pd.read_parquet(path), schema, path)
