"""Loads the general prompts, which measure a pack's effect on off-task inputs."""

from collections.abc import Callable, Mapping
from pathlib import Path

import pandas as pd
import pandera.pandas as pa

from corrsteer.data.columns import Columns
from corrsteer.data.examples import TEXT
from corrsteer.data.readers import read_columns, read_file
from corrsteer.data.row_errors import (
    FILE,
    REASON,
    RowError,
    check_usable_fraction,
    mark_row_errors,
    summarize_set_aside_rows,
)
from corrsteer.data.settings import GeneralPromptSettings
from corrsteer.data.splits import compute_text_id, hash_to_unit_interval
from corrsteer.errors import InputError
from corrsteer.utils.console import print_status
from corrsteer.utils.parquet import build_table_schema

BUNDLED_PROMPTS = Path(__file__).with_name("general_prompts.csv")
# "anchor" regularises gradient fitting, "calibrate" selects a candidate, "judge" evaluates it.
PART_BY_QUARTILE = ("anchor", "anchor", "calibrate", "judge")
MIN_PROMPTS_PER_PART = 20

GENERAL_PROMPTS = build_table_schema(
    "general prompts",
    {
        "prompt": pa.Column(str, TEXT, unique=True),
        "part": pa.Column(str, pa.Check.isin(PART_BY_QUARTILE)),
    },
)


def load_general_prompts(
    settings: GeneralPromptSettings,
    root: Path,
    find_errors: Callable[[list[str]], Mapping[int, RowError]] | None = None,
) -> pd.DataFrame:
    """Return the bundled prompts, or those of `settings.data` partitioned by hash.

    `find_errors` returns, by position, the user's prompts to set aside.
    """
    if settings.data is None:
        return read_columns(BUNDLED_PROMPTS, ["prompt", "part"])
    path, column = root / Path(settings.data).expanduser(), settings.column
    rows = read_file(path, Columns([column])).assign(**{FILE: settings.data})
    rows = mark_row_errors(rows, find_errors(rows[column].tolist()) if find_errors else {})
    check_usable_fraction(rows)
    for line in summarize_set_aside_rows(rows[rows[REASON] != ""]):
        print_status(line)
    texts = sorted(rows[column][rows[REASON] == ""])
    by_id = sorted({compute_text_id([text]): text for text in texts if text}.items())
    # Reversed digits, so that each part is spread over the order of ids.
    parts = [PART_BY_QUARTILE[int(4 * hash_to_unit_interval(key[::-1]))] for key, _ in by_id]
    if min(map(parts.count, PART_BY_QUARTILE)) < MIN_PROMPTS_PER_PART:
        raise InputError(
            f"{path} has {len(parts)} different prompts, too few to anchor, calibrate and judge "
            "on. Give at least 200; about 1,000 give a precise estimate of the drift."
        )
    return pd.DataFrame({"prompt": [text for _, text in by_id], "part": parts}, dtype="str")


def filter_prompts(table: pd.DataFrame, part: str) -> list[str]:
    return list(table["prompt"][table["part"] == part])
