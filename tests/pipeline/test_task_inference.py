"""What `init` infers from a file."""

import itertools
import json

import pandas as pd
import pytest

from corrsteer.data.examples import load_examples
from corrsteer.data.settings import SourceSettings, TaskSettings
from corrsteer.errors import InputError
from corrsteer.scaffold.label_inference import infer_labels
from corrsteer.scaffold.task_inference import infer_task

TAGS = ["bug", "docs", "speed", "security"]
TAG_SETS = [list(tags) for size in (1, 2) for tags in itertools.combinations(TAGS, size)]


@pytest.fixture
def draft_task(tmp_path):
    """Return a function from rows to the drafted task, its notes and its examples."""

    def draft_rows(rows, columns=("text", "target"), suffix="jsonl", **keywords):
        frame, name, notes = pd.DataFrame(rows, columns=columns, dtype=object), f"a.{suffix}", []
        if suffix == "csv":
            frame.to_csv(tmp_path / name, index=False)
        else:
            frame.to_json(tmp_path / name, orient="records", lines=True)
        keywords = {"prompt_column": columns[0], "answer_column": columns[-1]} | keywords
        values = infer_task(SourceSettings(data=name), tmp_path, notify=notes.append, **keywords)
        task = TaskSettings(data=name, **values)
        return task, "\n".join(notes), load_examples(task, tmp_path, 0)

    return draft_rows


def cycle_rows(answers, row_count=120):
    return [(f"row {index}", answers[index % len(answers)]) for index in range(row_count)]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_objects_are_graded_by_field_and_the_prompt_names_their_keys(draft_task, suffix):
    rows = [(f"pay {n} to Ada", {"sum": n, "due": None}) for n in range(30)]
    task, _, examples = draft_task(rows, suffix=suffix)
    assert task.grader == "json_fields" and task.fields == ["text"]
    assert '"sum", "due"' in task.prompt and "null" in task.prompt
    assert {json.loads(answer)["sum"] for answer in examples.table["answer"]} == set(range(30))


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("build_row", "grader", "answer_lists"),
    [
        (lambda n: (f"Who wrote book {n}?", [f"Ann {n}x", f"A. {n}x"]), "exact", True),
        (lambda n: (f"Dr Ann {n}x wrote it.", [f"Dr Ann {n}x", f"Ann {n}x"]), "exact", True),
        (lambda n: (f"row {n}", [["UK", "Britain"], ["US", "America"]][n % 2]), "exact", True),
        (lambda n: (f"Ann{n}x met Bo{n}y", [f"Ann{n}x", f"Bo{n}y"]), "json", None),
        (lambda n: (f"Count up from {n}", [n + 1, n + 2]), "json", None),
        (lambda n: (f"row {n}", [{"id": n}]), "json", None),
        (lambda n: (f"row {n}", TAG_SETS[n % 10]), "label_set", None),
        (lambda n: (f"row {n}", [TAGS[n % 4]]), "label", True),
    ],
)
def test_the_meaning_of_lists_is_inferred(draft_task, suffix, build_row, grader, answer_lists):
    task, _, examples = draft_task(list(map(build_row, range(60))), suffix=suffix)
    assert (task.grader, task.answer_lists, len(examples.table)) == (grader, answer_lists, 60)


@pytest.mark.parametrize("separator", [",", ", ", ";", " | "])
def test_delimited_labels_are_a_label_set(draft_task, separator):
    task, _, examples = draft_task(cycle_rows([separator.join(tags) for tags in TAG_SETS]))
    assert (task.grader, task.labels, len(examples.table)) == ("label_set", sorted(TAGS), 120)


def test_labels_that_occur_together_in_two_orders_are_a_label_set(draft_task):
    task, _, examples = draft_task(cycle_rows(["bug,docs", "speed", "docs,bug"]))
    assert task.grader == "label_set" and set(examples.table["answer"]) == {"bug, docs", "speed"}


def test_a_list_of_numbers_is_one_answer_for_the_exact_grader(draft_task):
    _, _, examples = draft_task(
        [(f"Sort {n + 1} {n}", [n, n + 1]) for n in range(30)], grader="exact"
    )
    assert "[4, 5]" in set(examples.table["answer"])


def test_numeric_label_ids_are_a_label_set(draft_task):
    cells = [*map(str, range(20)), *(f"{n},{n + 3}" for n in range(17))]
    task, _, _ = draft_task(cycle_rows(cells, 200))
    assert (task.grader, len(task.labels)) == ("label_set", 20)


@pytest.mark.parametrize(
    "labels",
    [
        ["Lyon, France", "Nice, France", "Bonn, Germany"],
        ["3", "3,5", "4", "4,5", "5"],
        ["1,000", "2,000", "5,000"],
        ["yes", "no", "no, never"],
    ],
)
def test_labels_that_contain_commas_stay_whole(draft_task, labels):
    task, _, _ = draft_task(cycle_rows(labels))
    assert (task.grader, set(task.labels)) == ("label", set(labels))


def test_an_empty_list_of_labels_is_an_answer(draft_task):
    task, _, examples = draft_task(cycle_rows([*TAG_SETS, []], 110))
    assert task.empty_answers and (examples.table["answer"] == "").sum() == 10


def test_a_long_tail_is_a_label_task_whose_rare_labels_are_named(draft_task):
    rare = [(f"odd {n}", f"oddity{n}") for n in range(15)]
    task, notes, examples = draft_task(cycle_rows(TAGS, 100) + rare)
    assert (task.grader, len(task.labels), len(examples.table)) == ("label", 19, 115)
    assert all(f"{label} (1)" in notes for _, label in rare) and "bug" not in notes


def test_a_tail_beyond_the_label_limit_is_set_aside(draft_task):
    rare = [(f"odd {n}", f"oddity{n}") for n in range(250)]
    task, _, examples = draft_task(cycle_rows(TAGS, 1000) + rare)
    assert task.labels == sorted(TAGS) and len(examples.new_labels) == 250


def test_open_answers_and_arithmetic_results_are_not_labels():
    cities = [f"city {number}" for number in range(50)]
    assert infer_labels(cities) == infer_labels(cities + ["unknown"] * 400) == []
    assert infer_labels([str(number % 40) for number in range(400)]) == []
    assert infer_labels([str(number % 10 + 1) for number in range(400)])[-2:] == ["9", "10"]


def test_numbers_with_and_without_a_zero_decimal_are_one_label(draft_task):
    task, notes, examples = draft_task(cycle_rows(["1.0", "2.0", "1.0", "1", "2"]), suffix="csv")
    assert task.labels == ["1", "2"] and len(examples.table) == 120 and "1.0 and 1" in notes


def test_an_absent_slot_is_an_empty_answer(draft_task):
    rows = [(f"Fly to Port{n}", f"Port{n}") if n % 3 else (f"Fly at {n}", None) for n in range(60)]
    task, notes, examples = draft_task(rows, ("text", "destination"))
    assert (task.grader, task.empty_answers, len(examples.table)) == ("exact", True, 60)
    assert task.prompt.startswith("Extract the destination") and "nothing" in task.prompt
    assert "corrsteer preview" in notes


@pytest.mark.parametrize(
    "build_row",
    [
        lambda n: (f"a {TAGS[n % 4]} report, {n}", TAGS[n % 4]),
        lambda n: (f"Who wrote book {n}?", f"Writer {n}x"),
        lambda n: (f"Flight {n} to Port{n % 50}", f"Port{n % 50}"),
    ],
)
def test_rows_that_were_never_labelled_are_still_set_aside(draft_task, build_row):
    rows = list(map(build_row, range(60))) + [(build_row(n)[0], None) for n in range(60, 120)]
    task, _, examples = draft_task(rows)
    assert not task.empty_answers and examples.set_aside == {"no answer": 60}


@pytest.mark.parametrize(("empty_count", "grader"), [(10, "label"), (60, "exact")])
def test_a_slot_with_few_values_is_extraction_if_it_is_often_absent(
    draft_task, empty_count, grader
):
    rows = [(f"a {TAGS[n % 4]} report, {n}", TAGS[n % 4]) for n in range(60)]
    task, _, _ = draft_task(rows + [(f"a note, {n}", None) for n in range(empty_count)])
    assert (task.grader, task.empty_answers) == (grader, grader == "exact")


def test_squad_rows_show_their_context_and_accept_each_listed_span(draft_task):
    rows = [
        (f"Who built no. {n}?", f"Dr Ann{n} built it.", {"text": spans, "answer_start": [0, 3]})
        for n in range(40)
        for spans in [[f"Dr Ann{n}", f"Ann{n}"] if n % 4 else []]
    ]
    task, notes, examples = draft_task(rows, ("question", "context", "answers"))
    assert (task.answer, task.fields) == ("answers.text", ["context", "question"])
    assert task.answer_lists and task.empty_answers and len(examples.table) == 40
    assert notes.count('"context"') == 1


@pytest.mark.parametrize(
    ("build_answer", "grader", "min_tokens"),
    [
        (lambda n: str(7 * n + 1000), "number", 256),
        (lambda n: f"Twice {n} is {2 * n}.\n#### {2 * n}", "number", 256),
        (lambda n: f"00{n}", "exact", 0),
        (lambda n: f"Summary {n} " + "of a long text " * 20, "token_f1", 82),
    ],
)
def test_free_text_gets_a_grader_an_instruction_and_a_token_limit(
    draft_task, build_answer, grader, min_tokens
):
    task, _, _ = draft_task([(f"row {n}x", build_answer(n)) for n in range(50)])
    assert task.grader == grader and len(task.prompt.split()) > 5
    assert (task.max_new_tokens or 0) >= min_tokens


@pytest.mark.parametrize("prompt_column", ["instruction", "input"])
def test_an_instruction_is_shown_with_its_input(draft_task, prompt_column):
    rows = [(f"Tag item {n}.", f"body {n}" if n else "", TAGS[n % 4]) for n in range(40)]
    _, _, examples = draft_task(
        rows, ("instruction", "input", "output"), prompt_column=prompt_column
    )
    ending = "Reply with one of: bug, docs, security, speed."
    expected = {f"Tag item 0.\n{ending}", f"Tag item 1.\nbody 1\n{ending}"}
    assert expected < set(examples.table["message"])


def test_a_chat_without_a_user_turn_does_not_stop_the_draft(tmp_path):
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": json.dumps([label])}]
        for text, label in cycle_rows(TAGS, 20)
    ]
    lines = [json.dumps({"chat": chat}) for chat in [chats[0][1:], *chats]]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    values = infer_task(SourceSettings(data="a.jsonl"), tmp_path, "chat")
    assert (values["messages"], values["grader"]) == ("chat", "json")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("Tag it.", "does not show the row's text"),
        ("", "does not show the row's text"),
        ("{text} {target}", 'both use "target"'),
        ('{text} as {"tag": 1}', "for literal braces"),
        ("{txet}", 'no column "txet"'),
    ],
)
def test_an_invalid_template_raises_with_the_cause(draft_task, template, message):
    with pytest.raises(InputError, match=message):
        draft_task(cycle_rows(TAGS), prompt_column=None, template=template)
