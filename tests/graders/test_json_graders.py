import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corrsteer.errors import InputError
from tests.graders.properties import build_grader, seeded, words

grade_json, grade_json_fields = build_grader("json").score, build_grader("json_fields").score
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(words, children, max_size=3),
    max_leaves=6,
)
json_objects = st.dictionaries(words, json_values, max_size=4)


def test_json_is_the_whole_reply_and_fits_the_schema():
    replies = ['{"a": 1}', " [] ", '{"a": "1"}', "1", '{"a": NaN}', 'Sure: {"a": 1}', '{"a": 1', ""]
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    assert [grade_json(reply, "") for reply in replies] == [1, 1, 1, 0, 0, 0, 0, 0]
    grade_with_schema = build_grader("json", json_schema=schema).score
    assert [grade_with_schema(reply, "") for reply in replies] == [1, 0, 0, 0, 0, 0, 0, 0]
    answers = ['{"b": 2, "a": 1}', '{"a": true, "b": 2}']
    assert [grade_json('{"a":1,"b":2}', answer) for answer in answers] == [1, 0]


def test_an_invalid_schema_is_rejected():
    with pytest.raises(InputError, match="not a valid schema"):
        build_grader("json", json_schema={"type": "thing"})


@seeded
@given(json_objects)
def test_formatting_is_ignored_and_truncated_json_scores_zero(value):
    answer, reply = json.dumps(value), json.dumps(value, indent=2, sort_keys=True)
    for grade in (grade_json, grade_json_fields):
        assert [grade(reply, answer), grade(reply[:-1], answer)] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ('{"town": "OSLO", "day": "Friday"}', '{"town": "Oslo", "day": "Monday"}', 1 / 2),
        ('{"town": "Oslo"}', '{"town": "Oslo", "day": null}', 1),
        ('{"town": "Oslo", "day": ""}', '{"town": "Oslo", "day": null}', 1),
        ('{"town": "Oslo", "day": null}', '{"town": "Oslo"}', 1),
        ('{"town": "Oslo", "day": "Friday"}', '{"town": "Oslo"}', 1 / 2),
        ('{"town": "Oslo", "day": "null"}', '{"town": "Oslo", "day": null}', 1 / 2),
        ('{"to": {"town": "Oslo", "zip": 1}}', '{"to": {"town": "Oslo", "zip": 2}}', 1 / 2),
        ('{"to": {"town": "Oslo"}}', '{"to": null}', 0),
        ('{"to": {"town": null}}', '{"to": null}', 1),
        ('{"to": "Oslo"}', '{"to": {"town": null}}', 0),
        ('{"a": 1, "b": "2", "c": 3.0, "d": 0}', '{"a": true, "b": 2, "c": 3, "d": null}', 1 / 4),
        ('{"a": ["X", "y"], "b": [1, 2]}', '{"a": ["x", "y"], "b": [2, 1]}', 1 / 2),
        ("{}", "", 1),
        ("", '{"town": null}', 0),
        ("[]", '{"town": null}', 0),
        ('Sure: {"town": "Oslo"}', '{"town": "Oslo"}', 0),
        ('{"a":' * 500 + "1" + "}" * 500, '{"b": 1}', 0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_json_fields_is_the_fraction_of_equal_fields(reply, answer, expected):
    assert grade_json_fields(reply, answer) == expected


def test_json_fields_rejects_an_answer_that_is_no_object():
    with pytest.raises(InputError, match=r"'\[1\]' is not a JSON object"):
        grade_json_fields("{}", "[1]")


@seeded
@given(st.dictionaries(words, st.tuples(st.none() | words, st.booleans()), min_size=1))
def test_each_changed_field_costs_an_equal_fraction(fields):
    answer = {key: value for key, (value, _) in fields.items()}
    reply = {
        key: value if is_unchanged else "changed" for key, (value, is_unchanged) in fields.items()
    }
    unchanged_count = sum(is_unchanged for _, is_unchanged in fields.values())
    assert grade_json_fields(json.dumps(reply), json.dumps(answer)) == unchanged_count / len(fields)
