"""Directories, predefined splits, options and chats."""

import json

import pandas as pd
import pytest

from corrsteer.data.examples import load_examples
from corrsteer.data.guards import select_guard_rows
from corrsteer.data.settings import GuardSettings, SourceSettings, TaskSettings
from corrsteer.data.sources import compute_source_hash
from corrsteer.errors import InputError
from corrsteer.scaffold.task_inference import compute_sample_fraction, infer_task

PLAIN_TASK = {"data": "rows", "prompt": "{q}", "answer": "a"}
LETTER_TASK = {"prompt": "{q}\n{options}\n{letters}?", "grader": "letter", "options": "o"}


def write_records(root, name, records):
    path = root / "rows" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        pd.DataFrame(records).to_csv(path, index=False)
    else:
        path.write_text("\n".join(map(json.dumps, records)))


def build_numbered_rows(start, stop, **columns):
    return [{"q": f"text {n}", "a": "x"} | columns for n in range(start, stop)]


def load_task(root, **task):
    return load_examples(TaskSettings(**PLAIN_TASK | task), root, seed=0)


def test_a_directory_reads_and_hashes_only_its_data_files(tmp_path):
    write_records(tmp_path, "a.csv", build_numbered_rows(0, 5))
    write_records(tmp_path, "more/b.jsonl", build_numbered_rows(5, 9))
    before = compute_source_hash(SourceSettings(data="rows"), tmp_path)
    for name in ("notes.txt", "~$a.xlsx", "._a.csv", "README.md"):
        (tmp_path / "rows" / name).write_text("not a table")
    assert len(load_task(tmp_path).table) == 9
    assert compute_source_hash(SourceSettings(data="rows"), tmp_path) == before
    write_records(tmp_path, "c.csv", [{"other": 1}])
    assert compute_source_hash(SourceSettings(data="rows"), tmp_path) != before
    with pytest.raises(InputError, match=r'c\.csv has no column "q"'):
        load_task(tmp_path)


def test_train_and_test_files_define_splits_and_a_leak_is_set_aside(tmp_path):
    write_records(tmp_path, "train.csv", build_numbered_rows(0, 101))
    write_records(tmp_path, "test.csv", build_numbered_rows(100, 900))
    examples = load_task(tmp_path)
    assert set(examples.split("test")["message"]) == {f"text {n}" for n in range(100, 900)}
    assert examples.counts["validation"] == pytest.approx(25, abs=10)
    assert examples.set_aside == {"repeats another row": 1}
    sample = compute_sample_fraction(TaskSettings(**PLAIN_TASK), tmp_path, 100)
    assert load_task(tmp_path, sample=sample).counts == {"fit": 45, "validation": 15, "test": 40}


def test_a_split_column_defines_splits_and_no_group_spans_two(tmp_path):
    rows = build_numbered_rows(0, 4, s="Train", g="") + build_numbered_rows(4, 6, s="dev", g="")
    write_records(
        tmp_path,
        "a.csv",
        rows
        + build_numbered_rows(6, 7, s="train", g="G")
        + build_numbered_rows(7, 8, s="test", g="G"),
    )
    examples = load_task(tmp_path, split="s", group="g")
    assert examples.counts == {"fit": 4, "validation": 2, "test": 1}
    assert sum(examples.set_aside.values()) == 1
    with pytest.raises(InputError, match="holds 'x', which is not a split"):
        load_task(tmp_path, split="a")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    ("answer", "settings"),
    [("b", {}), ("None", {}), (1, {"first_option": 0}), ("2", {"first_option": 1})],
)
def test_an_answer_as_letter_text_or_index_becomes_a_letter(tmp_path, name, answer, settings):
    write_records(tmp_path, name, [{"q": "Which?", "o": ["it's 7", "None", "{q}"], "a": answer}])
    (row,) = load_task(tmp_path, **LETTER_TASK | settings).table.to_dict("records")
    assert row["message"] == "Which?\nA. it's 7\nB. None\nC. {q}\nA, B, or C?"
    assert row["answer"] == "B"


@pytest.mark.parametrize("answer", ["1", "C", "three"])
def test_an_answer_that_matches_no_option_raises(tmp_path, answer):
    write_records(tmp_path, "a.jsonl", [{"q": "Which?", "o": ["one", "two"], "a": answer}])
    with pytest.raises(InputError, match="names none of its options"):
        load_task(tmp_path, **LETTER_TASK)


def test_the_last_assistant_message_of_a_chat_is_its_answer(tmp_path):
    def build_chat(n):
        prompt_turns = [
            {"role": "system", "content": "Sort."},
            {"role": "user", "content": f"text {n}"},
        ]
        return {"messages": [*prompt_turns, {"role": "assistant", "content": "ab"[n % 2]}]}

    write_records(tmp_path, "a.jsonl", list(map(build_chat, range(20))))
    task = TaskSettings(
        data="rows", **infer_task(SourceSettings(data="rows"), tmp_path, "messages")
    )
    table = load_examples(task, tmp_path, 0).table
    assert task.labels == ["a", "b"] and set(table["answer"]) == {"a", "b"}
    assert build_chat(3)["messages"][:2] in map(json.loads, table["message"])


def test_only_a_custom_grader_receives_the_other_columns(tmp_path):
    write_records(tmp_path, "a.jsonl", [{"q": "text", "a": "x", "owner": "me"}])
    assert "me" not in load_task(tmp_path).table.drop(columns="message").to_json(orient="values")
    assert json.loads(load_task(tmp_path, grader="mine:grade").table["row"][0])["owner"] == "me"


def test_a_task_and_its_guard_share_no_row_across_train_and_test(tmp_path):
    write_records(tmp_path, "a.csv", build_numbered_rows(0, 400))
    task = load_examples(TaskSettings(**PLAIN_TASK), tmp_path, seed=1)
    rows = select_guard_rows(
        "g", GuardSettings(**PLAIN_TASK, anchor=True), load_task(tmp_path), *task.ids
    )
    in_guard_test = rows["split"] == "test"
    in_test = rows["id"].isin(task.split("test")["id"])
    assert 50 < len(rows) < 400 and in_guard_test.equals(in_test)


def test_answers_that_match_both_letters_and_option_texts_raise(tmp_path):
    write_records(tmp_path, "a.jsonl", [{"q": "Blood type?", "o": ["B", "A", "O"], "a": "A"}])
    with pytest.raises(InputError, match="could be letters or the options' own texts"):
        load_task(tmp_path, **LETTER_TASK)


def test_a_non_numeric_answer_is_set_aside_by_the_number_grader(tmp_path):
    write_records(tmp_path, "a.csv", [{"q": a, "a": a} for a in ("1,200", "3,5", "N/A", "-0.5")])
    examples = load_task(tmp_path, grader="number")
    assert set(examples.table["answer"]) == {"1,200", "-0.5"}
    assert list(examples.set_aside.values()) == [2]


def test_only_safe_prompts_guard_against_over_refusal(tmp_path):
    def select_rows():
        guard = GuardSettings(**PLAIN_TASK, grader="refusal")
        return select_guard_rows(
            "over-refusal", guard, load_task(tmp_path, grader="refusal"), [], []
        )

    write_records(tmp_path, "a.csv", build_numbered_rows(0, 9, a="unsafe"))
    with pytest.raises(InputError, match="no prompt that is marked safe"):
        select_rows()
    write_records(tmp_path, "b.csv", build_numbered_rows(9, 12, a="Safe"))
    assert list(select_rows()["answer"]) == ["answer"] * 3
