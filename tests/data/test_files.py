"""`read_columns` returns the same text from every file format."""

import datetime
import json

import openpyxl
import pandas as pd
import pytest

from corrsteer.data.readers import read_columns
from corrsteer.errors import InputError

CLEAN = 'text,topic\n"one, two",None\n"line\nbreak",007\ncafé {x},NA\n'
EXPECTED = [["one, two", "None"], ["line\nbreak", "007"], ["café {x}", "NA"]]


def read_rows(tmp_path, content, name="rows.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_columns(path, ["text", "topic"]).to_numpy().tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        'text;topic\none, two;None\n"line\nbreak";007\ncafé {x};NA\n',
        'text\ttopic\none, two\tNone\n"line\nbreak"\t007\ncafé {x}\tNA\n',
        "Tickets, March\n\n" + CLEAN,
        CLEAN.replace("text,topic", " Text , TOPIC").replace("007", " 007 "),
        CLEAN.replace("None\n", "None\n\ntext,topic\n"),
        CLEAN.replace("é", "e\u0301"),
    ],
    ids=["clean", "BOM", "CRLF", "semicolons", "tabs", "title", "spacing", "joined", "NFD"],
)
def test_csv_dialects_and_encodings_give_the_same_rows(tmp_path, content):
    assert read_rows(tmp_path, content) == EXPECTED


def test_json_lines_and_parquet_read_like_csv(tmp_path):
    records = [{"text": text, "topic": topic} for text, topic in EXPECTED]
    assert read_rows(tmp_path, "\n".join(map(json.dumps, records)), "rows.jsonl") == EXPECTED
    assert read_rows(tmp_path, pd.DataFrame(records).to_parquet(), "rows.parquet") == EXPECTED


def test_integers_in_a_column_with_nulls_stay_integers(tmp_path):
    lines = '{"text": "a", "topic": 1}\n{"text": "b", "topic": null}\n'
    assert read_rows(tmp_path, lines, "rows.jsonl") == [["a", "1"], ["b", ""]]


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
def test_json_values_are_read_without_type_inference(tmp_path, name):
    records = [{"text": "2024-01-02", "topic": "007"}, {"text": "2024-01-03", "topic": 12}]
    content = json.dumps(records) if name == "rows.json" else "\n".join(map(json.dumps, records))
    assert read_rows(tmp_path, content, name) == [["2024-01-02", "007"], ["2024-01-03", "12"]]
    with pytest.raises(InputError, match="is empty"):
        read_rows(tmp_path, "", name)


def test_a_file_name_is_not_a_glob_pattern(tmp_path):
    (tmp_path / "rows1.csv").write_text("text,topic\nother,file\n")
    assert read_rows(tmp_path, CLEAN, "rows[1].csv") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Message,Queue\na,b\n", 'no column "text". It has: Message, Queue'),
        ("text,topic,Topic\na,b,c\n", 'more than one column "topic"'),
        ("text,topic\nan unquoted, comma,b\n", "line 2: more cells than the header"),
        ('text,topic\na,b\n"stray,c\nd,e\nf "g" h,i\n', "line 3: stray quotation mark"),
        ("", "is empty"),
    ],
)
def test_a_malformed_file_raises_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path, content)


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    typed = [[datetime.date(2024, 1, 2), 12], [0.5, True]]
    rows = [["Tickets, March"], [], ["Text", "topic"], *EXPECTED, *typed]
    path = write_workbook(tmp_path / "rows.xlsx", notes=[["read me"]], empty=[], data=rows)
    actual = read_columns(path, ["text", "topic"]).to_numpy().tolist()
    assert actual == [*EXPECTED, ["2024-01-02", "12"], ["0.5", "true"]]


def test_two_matching_sheets_require_the_sheet_setting(tmp_path):
    path = write_workbook(tmp_path / "rows.xlsx", old=[["text"], ["a"]], new=[["text"], ["b"]])
    with pytest.raises(InputError, match="several sheets: old, new"):
        read_columns(path, ["text"])
    assert list(read_columns(path, ["text"], sheet="new")["text"]) == ["b"]


@pytest.mark.parametrize("name", ["rows.xlsx", "rows.parquet"])
def test_content_that_does_not_match_the_suffix_raises(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read"):
        read_rows(tmp_path, CLEAN, name)


def test_a_list_in_a_text_column_raises(tmp_path):
    with pytest.raises(InputError, match='"topic" holds a list'):
        read_rows(tmp_path, '{"text": "a", "topic": ["b", "c"]}', "rows.json")
