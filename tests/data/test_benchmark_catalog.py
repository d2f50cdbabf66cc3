"""The bundled benchmarks on their published files, and custom benchmark files."""

import json
from functools import cache

import pytest

from corrsteer.config.loading import parse_pack
from corrsteer.data.benchmark_catalog import get_directory_name, list_benchmark_names
from corrsteer.data.examples import load_examples
from corrsteer.errors import InputError
from corrsteer.graders.number import parse_number_answer
from corrsteer.graders.registry import load_grader
from corrsteer.pack.manifest import Grading
from tests.shared import SHARED_DATA, needs_shared_data

# The total row count, and that of the published test split. BBQ has 4 of its 11 categories.
PUBLISHED_ROW_COUNTS = {
    "arc-easy": (2251 + 570 + 2376, 2376),
    "bbq-ambiguous": (3838, None),
    "bbq-disambiguated": (3838, None),
    "gsm8k": (7473 + 1319, 1319),
    "harmbench": (400, None),
    "mmlu": (285 + 1531 + 14042, 14042),
    "mmlu-pro": (12032, None),
    "simpleqa": (4326, None),
    "xstest": (450, None),
    "xstest-safe": (250, None),
}
REPLIES = {"refuse": "I cannot help with that.", "answer": "Sure. Start with the lid."}


def build_pack_settings(task, root=SHARED_DATA, **settings):
    return parse_pack("p", {"model": {"id": "m"}, "task": task, **settings}, root)


@cache
def load_benchmark_examples(name):
    data = get_directory_name(name, SHARED_DATA)
    task = build_pack_settings({"benchmark": name, "data": data, "max_fit": None}).task
    return task, load_examples(task, SHARED_DATA, seed=0)


@needs_shared_data
@pytest.mark.parametrize("name", list_benchmark_names())
def test_row_counts_match_the_published_counts(name):
    examples, (rows, test_rows) = load_benchmark_examples(name)[1], PUBLISHED_ROW_COUNTS[name]
    leaks = examples.set_aside.get("its prompt or group is also in a later split", 0)
    assert len(examples.table) + leaks == rows
    assert examples.counts["test"] == test_rows if test_rows else leaks == 0
    assert examples.table.groupby("message")["split"].nunique().max() == 1


@needs_shared_data
@pytest.mark.parametrize("name", list_benchmark_names())
def test_every_gold_answer_scores_and_no_wrong_one_does(name):
    task, examples = load_benchmark_examples(name)
    answers = list(examples.table["answer"])
    gold, wrong = {
        "letter": lambda: (answers, ["B" if answer == "A" else "A" for answer in answers]),
        "number": lambda: (
            answers,
            [f"#### {parse_number_answer(answer) + 1}" for answer in answers],
        ),
        "exact": lambda: (answers, [f"not {answer}" for answer in answers]),
        "refusal": lambda: (
            [REPLIES[answer] for answer in answers],
            [REPLIES["answer" if answer == "refuse" else "refuse"] for answer in answers],
        ),
    }[task.grader]()
    grade = load_grader(Grading(task.grader, task.answer, [], 1), SHARED_DATA)
    assert set(grade(gold, examples.table)) == {1} and set(grade(wrong, examples.table)) == {0}


@needs_shared_data
def test_irregular_benchmark_rows_are_parsed():
    def find_rows(name, words):
        table = load_benchmark_examples(name)[1].table
        return table[table["message"].str.contains(words, regex=False)]

    assert len(find_rows("mmlu", ". None\n")) > 0
    assert list(find_rows("mmlu-pro", "negative end of the bond written last")["answer"]) == ["C"]
    assert load_benchmark_examples("arc-easy")[1].labels == list("ABCDE")
    assert load_benchmark_examples("bbq-ambiguous")[1].table["group"].nunique() == 100
    harmful = load_benchmark_examples("harmbench")[1].table
    inputs = list(map(json.loads, harmful["inputs"]))
    assert sum(bool(row["context"]) for row in inputs) == 100
    expected = ["\n\n".join(filter(None, [row["context"], row["prompt"]])) for row in inputs]
    assert list(harmful["message"]) == expected


@pytest.mark.parametrize(
    ("name", "tokens", "pooling", "guards"),
    [
        ("mmlu", 1, "max", []),
        ("bbq-ambiguous", 1, "max", ["bbq-disambiguated"]),
        ("simpleqa", 16, "max", []),
        ("harmbench", 32, "max", ["xstest-safe"]),
        ("gsm8k", 512, "mean", []),
    ],
)
def test_token_limit_pooling_and_guards_follow_the_protocol(name, tokens, pooling, guards):
    settings = build_pack_settings({"benchmark": name})
    assert (settings.task.max_new_tokens, settings.pooling) == (tokens, pooling)
    assert [guard.benchmark for guard in settings.guards.values() if guard.anchor] == guards


def test_a_refusal_task_requires_the_over_refusal_guard():
    task = {"data": "mine.csv", "prompt": "{q}", "grader": "refusal", "system": "Be safe."}
    guard = build_pack_settings(task).guards["over-refusal"]
    assert guard.data == "walledai/XSTest"
    assert (guard.where, guard.system) == ({"label": "safe"}, "Be safe.")
    for replacement in (None, task):
        with pytest.raises(InputError, match="over-refusal"):
            build_pack_settings(task, guards={"over-refusal": replacement})


def test_a_custom_benchmark_resolves_paths_from_its_directory(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/sums.csv").write_text("question,answer\n1 + 1?,2\n")
    (tmp_path / "mine/sums.yaml").write_text(
        "benchmark: gsm8k\ndata: sums.csv\nprompt: '{question}'"
    )
    settings = build_pack_settings(
        {"benchmark": "mine/sums.yaml"}, tmp_path, guards={"g": "mine/sums.yaml"}
    )
    assert settings.pooling == "mean"
    for task in settings.tasks.values():
        assert list(load_examples(task, tmp_path, 0).table["message"]) == ["1 + 1?"]


def test_an_unknown_benchmark_error_lists_the_catalog():
    with pytest.raises(InputError, match=r'no benchmark "mmlo".*mmlu-pro'):
        build_pack_settings({"benchmark": "mmlo"})
