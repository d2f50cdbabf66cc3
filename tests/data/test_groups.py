"""Near copies share a group and a split."""

import pandas as pd
import pytest

from corrsteer.data.examples import load_examples
from corrsteer.data.settings import TaskSettings
from corrsteer.data.splits import (
    compute_near_copy_ids,
    compute_text_id,
    exclude_overlapping_examples,
)

SPELLINGS = [
    'I don\'t like "item {}", sorry',
    "I don\u2019t like \u201citem {}\u201d, sorry.",
    "i dont like item {} sorry!!",
    ">> I don`t like \u00abitem {}\u00bb \u2014 sorry\u2026",
]


def load_table(directory, rows, **settings):
    pd.DataFrame(rows).assign(answer="yes").to_csv(directory / "rows.csv", index=False)
    task = TaskSettings(data="rows.csv", prompt="{text}", answer="answer", **settings)
    return load_examples(task, directory, seed=0).table


def test_prompts_that_differ_in_punctuation_share_a_group_and_a_split(tmp_path):
    table = load_table(tmp_path, [{"text": s.format(n)} for n in range(40) for s in SPELLINGS])
    assert len(table) == 160 and table["split"].nunique() == 3
    assert table["group"].nunique() == len(table[["group", "split"]].drop_duplicates()) == 40


@pytest.mark.parametrize(
    "texts",
    [("2 + 3", "2 - 3"), ("1.5 kg", "15 kg"), (":)", ":("), ("ok \U0001f44d", "ok \U0001f44e")],
)
def test_operators_and_emoji_distinguish_prompts(texts):
    first, second = (compute_near_copy_ids([text]) for text in texts)
    assert not set(first) & set(second)


def test_a_prompt_without_punctuation_keeps_its_released_group():
    assert compute_near_copy_ids(["Where is my parcel"])[0] == compute_text_id(
        ["where is my parcel"]
    )


def test_near_copies_never_span_predefined_splits_or_groups(tmp_path):
    rows = [
        {"text": "send an e-mail", "user": "a", "part": "train"},
        {"text": "Send an email.", "user": "b", "part": "test"},
        {"text": "send an email!", "user": "c", "part": "test"},
        {"text": "call me", "user": "c", "part": "test"},
        {"text": "something else", "user": "d", "part": "test"},
    ]
    table = load_table(tmp_path, rows, group="user", split="part")
    assert set(table["split"]) == {"test"}
    assert sorted(table["group"].value_counts()) == [1, 3]


def test_near_copies_of_training_rows_with_released_groups_are_excluded(tmp_path):
    table = load_table(tmp_path, [{"text": s.format(n)} for n in range(2) for s in SPELLINGS])
    training_id = compute_text_id([SPELLINGS[0].format(0)])  # Its group was its id.
    remaining = exclude_overlapping_examples(
        pd.DataFrame([{"id": training_id, "group": training_id}]), table
    )
    assert sorted(remaining["message"]) == sorted(spelling.format(1) for spelling in SPELLINGS)
