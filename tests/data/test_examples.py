"""Splits, samples and set-aside rows of a task, and the general prompts."""

from pathlib import Path

import pandas as pd
import pytest

from corrsteer.data.examples import build_examples, load_examples
from corrsteer.data.general_prompts import load_general_prompts
from corrsteer.data.settings import GeneralPromptSettings, SourceSettings, TaskSettings
from corrsteer.data.splits import compute_sample_threshold
from corrsteer.errors import InputError
from corrsteer.scaffold.task_inference import infer_task
from tests.synthetic_model import write_rows


def build_from_rows(rows, seed=0, **task):
    table = pd.DataFrame(rows, columns=["text", "topic", "author"][: len(rows[0])], dtype="str")
    settings = {"data": "rows.csv", "prompt": "Q: {text}", "answer": "topic"} | task
    return build_examples(table, TaskSettings(**settings), seed)


def build_numbered_rows(count, answer="a"):
    return [(f"text {number}", answer) for number in range(count)]


def get_split_by_id(rows, **task):
    return build_from_rows(rows, **task).table.set_index("id")["split"].to_dict()


def test_split_sizes_match_the_default_fractions():
    counts = build_from_rows(build_numbered_rows(5000)).counts
    assert [count / 5000 for count in counts.values()] == pytest.approx([0.45, 0.15, 0.4], abs=0.02)


def test_only_the_seed_moves_a_row_to_another_split():
    before = get_split_by_id(build_numbered_rows(200))
    assert before.items() <= get_split_by_id(build_numbered_rows(400)[::-1]).items()
    assert before == get_split_by_id(
        build_numbered_rows(200, "other answer"), prompt="Reworded {text}"
    )
    assert before != get_split_by_id(build_numbered_rows(200), seed=1)


def test_a_group_stays_in_one_split():
    table = build_from_rows(
        [(f"text {n}", "a", f"author {n % 20}") for n in range(300)], group="author"
    ).table
    assert table["group"].nunique() == 20
    assert table.groupby("group")["split"].nunique().max() == 1


def test_a_sample_has_the_requested_size_and_survives_new_rows():
    threshold = compute_sample_threshold(
        build_from_rows(build_numbered_rows(1000)).table["id"], 130
    )
    before = get_split_by_id(build_numbered_rows(1000), sample=threshold)
    assert len(before) == 130
    assert before.items() < get_split_by_id(build_numbered_rows(2000), sample=threshold).items()


def test_every_row_set_aside_is_counted_with_its_reason():
    rows = [
        ("one", "A"),
        ("ONE", "a"),
        ("two", "a"),
        ("two", "b"),
        ("", "a"),
        ("three", ""),
        ("four", "c"),
        ("", ""),
    ]
    result = build_from_rows(rows, grader="label", labels=["a", "b"])
    assert list(result.table["answer"]) == ["a"]
    assert result.new_labels == {"c": 1}
    assert result.set_aside == {
        "no prompt": 1,
        "no answer": 1,
        "answer is not among the labels": 1,
        "same prompt with different answers": 2,
        "repeats another row": 1,
    }


@pytest.mark.parametrize(
    ("rows", "reason"), [(",a\n,b", "no prompt: 2"), ("one,\ntwo,", "no answer: 2"), ("", "")]
)
def test_a_file_with_no_usable_row_is_refused_with_the_reason(tmp_path, rows, reason):
    (tmp_path / "rows.csv").write_text(f"text,topic\n{rows}")
    task = TaskSettings(data="rows.csv", prompt="{text}", answer="topic")
    with pytest.raises(InputError, match=f"(?s)rows.csv has no usable rows.*{reason}"):
        load_examples(task, tmp_path, seed=0)


def test_braces_in_a_cell_are_not_template_fields():
    table = build_from_rows([("{topic} {{x}} {0.__class__}", "a")], prompt='{{"q": {text}}}').table
    assert list(table["message"]) == ['{"q": {topic} {{x}} {0.__class__}}']


def test_a_closed_set_gets_a_prompt_that_lists_it_and_the_label_grader(tmp_path):
    labels = ["card lost", "Card Lost", "card lost", "refund {eu}"]
    path = write_rows(
        tmp_path / "rows.csv", [(f"t{n}", labels[n % 4]) for n in range(40)], ("Body", "Queue")
    )
    task = TaskSettings(
        data="", **infer_task(SourceSettings(data=path.name), tmp_path, "Body", "Queue")
    )
    assert (task.grader, task.labels, task.fields) == (
        "label",
        ["card lost", "refund {eu}"],
        ["Body"],
    )
    assert "card lost, refund {{eu}}" in task.prompt


def test_bundled_general_prompts_are_unique_and_partitioned():
    table = load_general_prompts(GeneralPromptSettings(), Path())
    assert table["part"].value_counts().to_dict() == {"anchor": 900, "calibrate": 898, "judge": 600}
    assert table["prompt"].str.casefold().is_unique


def test_custom_general_prompts_are_partitioned_or_rejected_as_too_few(tmp_path):
    path = write_rows(tmp_path / "own.csv", build_numbered_rows(400), ("ask", "other"))
    settings = GeneralPromptSettings(data=path.name, column="ask")
    fractions = load_general_prompts(settings, tmp_path)["part"].value_counts(normalize=True)
    assert fractions.to_dict() == pytest.approx(
        {"anchor": 0.5, "calibrate": 0.25, "judge": 0.25}, abs=0.06
    )
    write_rows(path, build_numbered_rows(30), ("ask", "other"))
    with pytest.raises(InputError, match="30 different prompts, too few"):
        load_general_prompts(settings, tmp_path)
