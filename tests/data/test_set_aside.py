"""One unusable row is set aside with its location, and the other rows become examples."""

import gzip
import json

import openpyxl
import pytest

from corrsteer.data.examples import load_examples
from corrsteer.data.length_filter import set_aside_oversized
from corrsteer.data.row_errors import list_set_aside_rows
from corrsteer.data.settings import TaskSettings
from corrsteer.data.task_format import TaskFormat
from corrsteer.errors import InputError
from tests.tiny_models import build_tiny_tokenizer

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "yes"}
CHATS = [{"chat": [USER | {"content": f"text {n}"}, REPLY]} for n in range(20)]
ROWS = [{"q": f"text {n}", "a": "B", "o": ["x", "y"], "s": "train"} for n in range(20)]
PLAIN_TASK = {"prompt": "{q}", "answer": "a"}
LETTER_TASK = {"prompt": "{q} {options}", "answer": "a", "options": "o", "grader": "letter"}


def format_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def load_records(root, records, **task):
    (root / "rows.jsonl").write_text(format_lines(records))
    return load_examples(TaskSettings(data="rows.jsonl", **task), root, seed=0)


def get_locations(examples, unit="line"):
    rows = list_set_aside_rows(examples.set_aside_rows)
    return [(row["file"], row[unit], row["reason"]) for row in rows]


@pytest.mark.parametrize(
    ("chat", "reason"),
    [
        ([REPLY], "no prompt"),
        ([USER | {"content": " "}, REPLY], "no prompt"),
        ([USER], "no answer"),
        ([USER, REPLY | {"tool_calls": [{"id": "1"}]}], "chat has a tool call"),
        ([USER, {"role": "tool", "content": "4"}, REPLY], "chat has a tool call"),
        ([USER | {"content": [{"type": "image_url"}]}, REPLY], "not a valid chat"),
        ([USER | {"role": "narrator"}, REPLY], "not a valid chat"),
        ("plain text", "not a valid chat"),
        (json.dumps([USER | {"content": "\ud83d"}, REPLY]), "not a valid chat"),
    ],
)
def test_one_unusable_chat_is_set_aside(tmp_path, chat, reason):
    examples = load_records(tmp_path, [*CHATS[:6], {"chat": chat}, *CHATS[6:]], messages="chat")
    assert len(examples.table) == 20
    assert get_locations(examples) == [("rows.jsonl", 7, reason)]


@pytest.mark.parametrize(
    ("cells", "task", "reason"),
    [
        ({"o": ["only"]}, LETTER_TASK, "not a valid list of options"),
        ({"o": "x or y"}, LETTER_TASK, "not a valid list of options"),
        ({"a": "F"}, LETTER_TASK, "answer names none of its options"),
        ({"s": "tset"}, PLAIN_TASK | {"split": "s"}, "split is not known"),
        ({"q": "text 3"}, PLAIN_TASK, "repeats another row"),
    ],
)
def test_one_unusable_cell_sets_its_row_aside(tmp_path, cells, task, reason):
    examples = load_records(tmp_path, [*ROWS, ROWS[0] | {"q": "other"} | cells], **task)
    assert len(examples.table) == 20
    assert get_locations(examples) == [("rows.jsonl", 21, reason)]


def test_a_file_of_mostly_unusable_chats_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"21 of 41 rows .* rows.jsonl, line 21: not a valid chat"):
        load_records(tmp_path, [*CHATS, *[{"chat": "text"}] * 21], messages="chat")


def test_one_mostly_unusable_file_refuses_its_directory(tmp_path):
    (tmp_path / "1.jsonl").write_text(format_lines(ROWS))
    (tmp_path / "2.csv").write_text("q,a\nfine,B\n" + "well, yes,B\n" * 5)
    with pytest.raises(InputError, match=r"5 of 6 rows .* 2.csv, line 3: more cells than"):
        load_examples(TaskSettings(data=".", **PLAIN_TASK), tmp_path, seed=0)


def test_a_chat_that_the_template_rejects_is_set_aside(tmp_path):
    tokenizer = build_tiny_tokenizer()
    check = "{% if messages | length > 1 %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    tokenizer.chat_template = check + tokenizer.chat_template
    examples = load_records(tmp_path, [*CHATS, {"chat": [USER, USER, REPLY]}], messages="chat")
    task_format = TaskFormat.from_task(TaskSettings(data="", messages="chat"), tokenizer, [])
    examples = set_aside_oversized(examples, task_format, tokenizer, context_length=None)
    assert len(examples.table) == 20
    assert get_locations(examples) == [("rows.jsonl", 21, "chat template rejects the turns")]


def test_where_hides_excluded_rows_but_not_unreadable_ones(tmp_path):
    records = [*ROWS, {"q": ["list"], "s": "test"}, "not an object"]
    examples = load_records(tmp_path, records, **PLAIN_TASK, where={"s": "train"})
    assert get_locations(examples) == [("rows.jsonl", 22, "not a JSON object")]


def test_a_workbook_row_has_the_number_that_excel_shows(tmp_path):
    book = openpyxl.Workbook()
    for cell, value in {"B3": "q", "C3": "a", "B4": "one", "C4": "x", "B6": "two"}.items():
        book.active[cell] = value
    book.save(tmp_path / "rows.xlsx")
    examples = load_examples(TaskSettings(data="rows.xlsx", **PLAIN_TASK), tmp_path, seed=0)
    assert get_locations(examples, "row") == [("rows.xlsx", 6, "no answer")]


@pytest.mark.parametrize("parts", [[], [{"files": "*.jsonl"}]])
def test_a_directory_includes_its_compressed_files(tmp_path, parts):
    (tmp_path / "days").mkdir()
    (tmp_path / "days/1.jsonl").write_text(format_lines(ROWS[:5]))
    (tmp_path / "days/2.jsonl.gz").write_bytes(gzip.compress(format_lines(ROWS[5:]).encode()))
    (tmp_path / "days/3.jsonl").write_text('{"q": "still being writ')
    (tmp_path / "days/4.jsonl").touch()
    examples = load_examples(TaskSettings(data="days", parts=parts, **PLAIN_TASK), tmp_path, seed=0)
    assert len(examples.table) == 20
    assert get_locations(examples) == [("days/3.jsonl", 1, "not a JSON object")]


def test_skipped_files_of_a_directory_are_reported(tmp_path):
    (tmp_path / "days").mkdir()
    for name in ("1.jsonl", "2.txt", "3.jsonl.7z", ".DS_Store"):
        (tmp_path / "days" / name).write_text(format_lines(ROWS))
    (tmp_path / "days/linked").symlink_to(tmp_path)
    (notice,) = load_examples(
        TaskSettings(data="days", **PLAIN_TASK), tmp_path, seed=0
    ).list_notices()
    assert "Files not read: 3 (days/2.txt, days/3.jsonl.7z, days/linked)" in notice
