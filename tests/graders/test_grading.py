"""Graders that run a user's code or a model, and what happens when one fails."""

import sys

import pandas as pd
import pytest
import transformers as hf

from corrsteer.errors import CorrSteerError, InputError
from corrsteer.graders.custom import compute_function_hash
from corrsteer.graders.registry import load_grader
from corrsteer.pack.manifest import Grading
from tests.classifiers import save_classifier


def build_examples(*answers):
    return pd.DataFrame(
        {"id": f"id{n}", "inputs": f'{{"q": "text {n}"}}', "answer": answer, "row": '{"n": "4"}'}
        for n, answer in enumerate(answers)
    )


def load_named_grader(root, name, **options):
    return load_grader(Grading(name, None, [], 1, options), root)


@pytest.fixture
def load_function(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load_source(source):
        (tmp_path / "mine.py").write_text(source)
        return load_named_grader(tmp_path, "mine:grade")

    yield load_source
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    "source",
    [
        "def grade(reply): return len(reply) / 4",
        "def grade(reply, gold, strict=True): return (reply == gold) / 4",
        "def grade(reply, row, answer): return len(answer) / int(row['n'])",
        "def grade(text, /, *, expected=None, **_): return (text == expected) / 4",
        "def grade(reply, strict=False, row=None): return strict + 1 / int(row['n'])",
        "def grade(reply, row): return 1 / int(row['n'])",
        "def grade(reply, answer, row): return len(answer) / int(row['n'])",
    ],
)
def test_a_function_gets_the_arguments_that_it_takes(load_function, source):
    assert load_function(source)(["x"], build_examples("x")) == [0.25]


@pytest.mark.parametrize("result", ["1 / 0", "None", "'1'", "1.5", "float('nan')", "exit(0)"])
def test_a_function_that_fails_is_an_error_that_names_the_example(load_function, result):
    grade = load_function(f"def grade(reply): return {result} if reply == 'odd' else True")
    with pytest.raises(CorrSteerError, match=r"mine:grade .* example id1 \('text 1'\).*'odd'"):
        grade(["fine", "odd"], build_examples("", ""))


def test_a_function_that_cannot_load_is_not_replaced(load_function):
    with pytest.raises(InputError, match=r"cannot be loaded.*missing_library"):
        load_function("import missing_library")


def test_a_functions_hash_follows_the_projects_modules_that_it_imports(tmp_path):
    files = {
        "scoring/grade.py": "import json\nfrom . import near\nraise SystemExit",
        "scoring/near.py": "def f():\n    import far",
        "far.py": "",
        "unused.py": "",
    }
    (tmp_path / "scoring").mkdir()
    for name, source in files.items():
        (tmp_path / name).write_text(source)
    hashes = [compute_function_hash("scoring.grade:f", tmp_path)]
    for name, source in files.items():
        (tmp_path / name).write_text(source + "\n# changed")
        hashes.append(compute_function_hash("scoring.grade:f", tmp_path))
    assert len(set(hashes[:4])) == 4 and hashes[4] == hashes[3]
    with pytest.raises(InputError, match=r"no scoring/other\.py"):
        compute_function_hash("scoring.other:f", tmp_path)


def test_a_refusal_classifier_decides_but_an_empty_reply_never_scores(tmp_path):
    model = save_classifier(tmp_path, ["NORMAL", "REJECTION"])
    replies = [f"w{n} w{n + 1}" for n in range(40)]
    predictions = hf.pipeline("text-classification", model)(replies)
    expected = [float(result["label"] == "REJECTION") for result in predictions]
    assert 0 < sum(expected) < 40
    grade = load_named_grader(tmp_path, "refusal", grader_model=model)
    assert grade(replies, build_examples(*["refuse"] * 40)) == expected
    assert grade(["", ""], build_examples("refuse", "answer")) == [0, 0]


def test_similarity_is_the_cross_encoders_score_or_passes_a_threshold(tmp_path):
    model = save_classifier(tmp_path, ["LABEL_0"])
    pairs = [{"text": f"w{n}", "text_pair": "red w1"} for n in range(9)]
    expected = [result["score"] for result in hf.pipeline("text-classification", model)(pairs)]
    replies, rows = [pair["text"] for pair in pairs], build_examples(*["red w1"] * 9)
    scores = load_named_grader(tmp_path, "similarity", grader_model=model)(replies, rows)
    assert scores == pytest.approx(expected, abs=1e-5)
    threshold = sum(sorted(expected)[4:6]) / 2
    thresholded = load_named_grader(tmp_path, "similarity", grader_model=model, threshold=threshold)
    assert thresholded(replies, rows) == [score > threshold for score in expected]


@pytest.mark.parametrize(
    ("name", "labels", "model_class", "message"),
    [
        ("refusal", ["NEG", "POS"], hf.BertForSequenceClassification, "no label for a refusal"),
        ("similarity", ["a", "b"], hf.BertForSequenceClassification, "2 scores for a pair"),
        ("similarity", ["a"], hf.BertModel, "no trained classifier head"),
    ],
)
def test_a_model_with_the_wrong_head_is_rejected(tmp_path, name, labels, model_class, message):
    with pytest.raises(InputError, match=message):
        load_named_grader(
            tmp_path, name, grader_model=save_classifier(tmp_path, labels, model_class)
        )
