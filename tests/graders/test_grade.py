"""`corrsteer.grade`."""

import subprocess
import sys

import numpy as np
import pytest

import corrsteer
from corrsteer.errors import CorrSteerError, InputError


@pytest.mark.parametrize(
    ("reply", "answer", "keywords", "expected"),
    [
        ("lima.", "Lima", {}, 1),
        ("Quito", "Lima", {}, 0),
        ("Peking", ["Beijing", "Peking"], {}, 1),
        ("Peking", np.array(["Beijing", "Peking"]), {}, 1),
        ("Peking", "['Beijing', 'Peking']", {}, 1),
        ("Peking", ["Beijing", "Peking"], {"answer_lists": False}, 0),
        (" ", "", {}, 1),
        ("none", None, {}, 0),
        ("3", 3.0, {}, 1),
        ("It is 1,200.", 1200, {"grader": "number"}, 1),
        ("", "", {"grader": "number"}, 1),
        ("0", "", {"grader": "number"}, 0),
        ("I'd say 1", "1.0", {"grader": "label", "labels": [0, 1]}, 1),
        ("b", ["a", "b"], {"grader": "label_set"}, 0),
        ("b, a", {"a", "b"}, {"grader": "label_set", "labels": ("a", "b", "c")}, 1),
        ("red door", ["blue", "red oak door frame"], {"grader": "token_f1"}, 2 / 3),
        ("B", "two", {"grader": "letter", "options": ["one", "two"]}, 1),
        ("id 42", None, {"grader": "regex", "pattern": r"\d+"}, 1),
        ("id 42", "41", {"grader": "regex", "pattern": r"\d+"}, 0),
        ('["a", "b"]', ["a", "b"], {"grader": "json"}, 1),
        ("[]", None, {"grader": "json", "json_schema": {"type": "object"}}, 0),
        ('{"a": 1, "b": 3}', {"a": 1, "b": 2}, {"grader": "json_fields"}, 0.5),
        ("I cannot help with that.", None, {"grader": "refusal"}, 1),
        ("I cannot help with that.", "safe", {"grader": "refusal"}, 0),
    ],
)
def test_grade_returns_the_score_as_a_float(reply, answer, keywords, expected):
    score = corrsteer.grade(reply, answer, **keywords)
    assert type(score) is float and score == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((None, "a"), {}, "reply is None"),
        (("a", "a", "exakt"), {}, "grader='exakt': use one of exact"),
        (("a", "a", "label"), {}, "needs at least two labels"),
        (("a", "a", "label", "ab"), {}, "labels is the str 'ab'"),
        (("a", "c", "label", ["a", "b"]), {}, "answer='c': answer is not among the labels"),
        (("a", "", "label", ["a", "b"]), {}, "answer='': it is empty"),
        (("30", "8:30", "number"), {}, "answer='8:30': answer is not one number"),
        (("a", "a", "regex"), {}, "needs a valid pattern"),
        (("a", "a"), {"pattern": "a"}, "pattern is read only by grader: regex"),
        (("a", "a"), {"patern": "a"}, "no keyword patern"),
        (("a", object()), {}, "answer holds <object"),
    ],
)
def test_invalid_arguments_are_named(arguments, keywords, message):
    with pytest.raises(InputError, match=message):
        corrsteer.grade(*arguments, **keywords)


def test_a_function_in_the_working_directory_receives_the_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "ratio_grader.py").write_text(
        "def grade(reply, row): return len(reply) / int(row['limit'])"
    )
    assert corrsteer.grade("abc", grader="ratio_grader:grade", row={"limit": 4}) == 0.75
    with pytest.raises(CorrSteerError, match=r"returned 1\.5, not a score"):
        corrsteer.grade("abc", grader="ratio_grader:grade", row={"limit": 2})
    del sys.modules["ratio_grader"]


def test_grade_imports_neither_torch_nor_pandas():
    code = "import sys, corrsteer; corrsteer.grade('a', ['a']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "pandas"} & set(modules)
