"""How the cells of an answer column are interpreted."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from corrsteer.data.answers import parse_answers
from corrsteer.data.examples import load_examples
from corrsteer.data.settings import TaskSettings
from corrsteer.errors import InputError
from corrsteer.graders.base import list_answers
from corrsteer.graders.literals import parse_container
from corrsteer.graders.registry import load_grader
from corrsteer.pack.manifest import Grading

LETTER_TASK = {"grader": "letter", "prompt": "{q} {options}", "options": "o"}


def build_task(**settings):
    return TaskSettings(**{"data": "rows.csv", "prompt": "{q}", "answer": "a"} | settings)


def parse_cells(cells, row_options=None, **settings):
    """Return each row's right answers, or the reason for which it is set aside."""
    return [
        row.set_aside_reason or list_answers(row.answer, row.alternatives)
        for row in parse_answers(cells, build_task(**settings), row_options)
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv", "numpy.csv", "xlsx"])
def test_every_listed_answer_scores_in_each_file_format(tmp_path, suffix):
    names = ["Lake O'Hara", 'the "Eye", east', "Öresund"]
    frame = pd.DataFrame({"q": ["Which water?"], "a": [names]})
    path = tmp_path / f"rows.{suffix}"
    {
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "parquet": lambda: frame.to_parquet(path),
        "csv": lambda: frame.to_csv(path),
        "numpy.csv": lambda: frame.assign(a=frame["a"].map(np.array)).to_csv(path),
        "xlsx": lambda: frame.to_excel(path),
    }[suffix]()
    table = load_examples(build_task(data=path.name), tmp_path, 0).table
    replies = [*names, "Lake", json.dumps(names), "".join(names)]
    grader = load_grader(Grading("exact", "a", [], 8), tmp_path)
    assert grader(replies, table.iloc[[0] * 6]) == [1, 1, 1, 0, 0, 0]
    assert list(table["answer"]) == [names[0]]


def test_lists_survive_json_python_and_numpy_formatting():
    generator = random.Random(0)
    for _ in range(300):
        items = [
            "".join(generator.choices("ab '\"\\,[]é\n{", k=generator.randint(1, 30)))
            for _ in range(generator.randint(1, 8))
        ]
        array = np.array(items)
        for cell in (json.dumps(items), str(items), str(array), str(list(array))):
            assert parse_container(cell) == items, cell


@pytest.mark.parametrize("cell", ["[sic]", "[1] Smith", "[a, b]", "{x}", "[print(1)]", "[" * 9999])
def test_bracketed_text_is_not_parsed_as_a_list(cell):
    assert parse_cells([cell]) == [[cell]]


@pytest.mark.parametrize(
    ("cell", "settings", "expected"),
    [
        ('["b", "a"]', {"grader": "json"}, ['["b", "a"]']),
        ('["b", "a"]', {"answer_lists": False}, ['["b", "a"]']),
        ('["b", "a"]', {"grader": "rules:grade"}, ['["b", "a"]']),
        ('["b", "a"]', {"answer": None, "prompt": "", "messages": "m"}, ['["b", "a"]']),
        ('["b", "a"]', {"grader": "label_set"}, ["a, b"]),
        ('["b", "a"]', {"grader": "label", "labels": ["A", "B"]}, ["B", "A"]),
        ("['b']", {"grader": "label", "labels": ["['a']", "['b']"]}, ["['b']"]),
        ("[3, 1, 2]", {}, ["[3, 1, 2]"]),
        ("[3, 1.0]", {"answer_lists": True}, ["3", "1"]),
        ('[3, "three", 0.5]', {"grader": "number"}, ["3", "0.5"]),
        ('[{"a": 1}, [2]]', {"grader": "json", "answer_lists": True}, ['{"a": 1}', "[2]"]),
    ],
)
def test_the_meaning_of_a_list_depends_on_the_grader(cell, settings, expected):
    assert parse_cells([cell], **settings) == [expected]


def test_the_order_of_a_list_does_not_make_two_rows_conflict(tmp_path):
    cells = {"q": ["one", "one", "two", "two"], "a": [["x", "y"], ["Y", "x"], ["x", "y"], ["x"]]}
    pd.DataFrame(cells).to_csv(tmp_path / "rows.csv")
    examples = load_examples(build_task(), tmp_path, 0)
    assert examples.set_aside == {"same prompt with different answers": 2, "repeats another row": 1}
    assert any("task.answer_lists" in line for line in examples.list_notices())


def test_a_listed_answer_that_cannot_be_stored_as_utf8_is_set_aside():
    assert parse_cells([r'["\ud83d"]']) == ["answer has an unpaired surrogate"]


def test_an_empty_answer_is_kept_only_with_empty_answers():
    cells = ["Oslo", "", "[]", '["Bergen", ""]']
    assert parse_cells(cells) == [["Oslo"], "no answer", "no answer", ["Bergen"]]
    assert parse_cells(cells, empty_answers=True) == [["Oslo"], [""], [""], ["Bergen", ""]]


@pytest.mark.parametrize(
    "settings",
    [{"grader": "label", "labels": ["a", "b"]}, {"grader": "json"}, {"grader": "refusal"}],
)
def test_empty_answers_is_rejected_for_a_grader_that_cannot_score_an_empty_reply(settings):
    with pytest.raises(ValidationError, match="cannot score an empty reply"):
        build_task(empty_answers=True, **settings)


def test_a_label_set_has_one_spelling_and_order():
    labels = ["tax", "food, drink", "rent"]
    cells = ["Rent|TAX", "['rent', 'tax', 'tax']", "rent,tax", "rent; food, drink", "tax, fuel"]
    assert parse_cells(cells, grader="label_set", labels=labels) == [
        *[["tax; rent"]] * 3,
        ["food, drink; rent"],
        "answer is not among the labels",
    ]
    (row,) = parse_answers(["tax, fuel"], build_task(grader="label_set", labels=labels))
    assert row.new_labels == ("fuel",)


def test_an_answer_that_is_not_one_number_is_set_aside():
    cells = ["9:15", "2\\sqrt{5}", "4 or 5", "-12", "2 + 2 = 4\n#### 4"]
    assert parse_cells(cells, grader="number") == [
        *["answer is not one number"] * 3,
        ["-12"],
        [cells[-1]],
    ]


def test_json_fields_converts_a_python_dict_and_rejects_non_objects():
    cells = ["{'day': None, 'paid': True}", "[1]", "text"]
    assert parse_cells(cells, grader="json_fields") == [
        ['{"day": null, "paid": true}'],
        *["answer is not a JSON object"] * 2,
    ]


def test_a_label_with_a_zero_decimal_is_that_label_and_versions_stay_distinct():
    labels = ["2", "1.1", "1.10", "02"]
    assert parse_cells(["2.0", "1.10", "02"], grader="label", labels=labels) == [
        ["2"],
        ["1.10"],
        ["02"],
    ]


def test_numerically_equal_labels_are_merged_and_reported(tmp_path):
    (tmp_path / "rows.csv").write_text("q,a\none,3\ntwo,3.0\nthree,4")
    labels = ["3", "3.0", "4"]
    examples = load_examples(build_task(grader="label", labels=labels), tmp_path, 0)
    table = examples.table.sort_values("answer")
    assert list(table["answer"]) == ["3", "3", "4"]
    assert load_grader(Grading("label", "a", labels, 4), tmp_path)(["3.0"] * 3, table) == [1, 1, 0]
    assert "The labels 3 and 3.0 are the same number" in "".join(examples.list_notices())


def test_one_answer_that_names_no_option_is_set_aside():
    cells, options = ["B"] * 19 + ['["A", "c"]', "F"], [["x", "y", "z"]] * 21
    parsed = parse_cells(cells, options, **LETTER_TASK)
    assert parsed[-3:] == [["B"], ["A", "C"], "answer names none of its options"]


def test_one_index_outside_first_option_raises():
    with pytest.raises(InputError, match="names none of its options"):
        parse_cells(["1"] * 30 + ["0"], [["x", "y"]] * 31, **LETTER_TASK, first_option=1)
