"""The table of graded answers: one row for each benchmark, arm and example."""

import pandas as pd
import pandera.pandas as pa

from corrsteer.data.examples import ID, TEXT
from corrsteer.graders.base import Grader
from corrsteer.utils.parquet import FRACTION, build_table_schema

TEST = "test"  # the task's benchmark name; every other benchmark is a guard
UNSTEERED_ARM = "unsteered"
COMMONEST_ARM = "commonest answer"
FEW_SHOT_ARM = "few-shot"
PROBE_ARM = "linear probe"
# A benchmark that the gate does not read. No guard can have this name.
UNSAFE_PROMPTS = "unsafe prompts"

ANSWERS = build_table_schema(
    "answers",
    {
        "benchmark": pa.Column(str, TEXT),
        "arm": pa.Column(str, TEXT),
        "id": pa.Column(str, ID),
        "group": pa.Column(str, ID),
        "answer": pa.Column(str),
        "reply": pa.Column(str),
        "score": pa.Column("float64", FRACTION),
    },
    unique=["benchmark", "arm", "id"],
)


def build_answer_table(
    examples: pd.DataFrame, replies: dict[str, list[str]], grader: Grader, benchmark: str = TEST
) -> pd.DataFrame:
    """Grade `replies`, which maps each arm name to its replies to the leading `examples`."""
    tables = [
        rows[["id", "group", "answer"]].assign(
            benchmark=benchmark, arm=arm, reply=texts, score=grader(texts, rows)
        )
        for arm, texts in replies.items()
        for rows in [examples.head(len(texts))]
    ]
    return pd.concat(tables, ignore_index=True)


def filter_answers(answers: pd.DataFrame, arm: str, benchmark: str = TEST) -> pd.DataFrame:
    return answers[(answers["arm"] == arm) & (answers["benchmark"] == benchmark)]
