"""Lists of right answers, empty answers, label sets and JSON, through the whole pipeline."""

import json

import pandas as pd
import pytest
import torch

from corrsteer.evaluation.answers import COMMONEST_ARM
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.study.runner import run_study
from corrsteer.study.settings import ExperimentName, StudySettings
from corrsteer.utils.io import read_json
from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import build_synthetic_model, build_synthetic_rows, write_rows
from tests.tiny_models import LABELS, WORDS, build_tiny_tokenizer

END_TOKEN = "</s>"
# For each colour of the synthetic model: its token's text, and the answer cell of its rows.
TASKS = {
    "lists": (
        {"grader": "exact", "labels": []},
        {colour: (colour, str([colour, "w9"])) for colour in LABELS},
    ),
    "empty": (
        {"grader": "exact", "labels": [], "empty_answers": True},
        {"red": ("red", "red"), "green": ("green", "green"), "blue": (END_TOKEN, "")},
    ),
    "label_set": (
        {"grader": "label_set", "labels": ["hot", "wet"], "empty_answers": True},
        {"red": ("hot, wet", "wet|hot"), "green": ("wet", "['wet']"), "blue": (END_TOKEN, "[]")},
    ),
    "json_fields": (
        {"grader": "json_fields", "labels": []},
        {c: (json.dumps({"hue": c, "day": None}), str({"hue": c, "day": None})) for c in LABELS},
    ),
}


@torch.no_grad()
def save_model(directory, text_by_colour):
    """Save the synthetic model, which writes another text, or the end token, for each colour."""
    model, words = build_synthetic_model(), list(WORDS)
    for colour, text in text_by_colour.items():
        index = WORDS.index(colour)
        if text == END_TOKEN:
            swapped = [index, WORDS.index(END_TOKEN)]
            model.lm_head.weight[swapped] = model.lm_head.weight[swapped[::-1]]
        else:
            words[index] = text
    tokenizer = build_tiny_tokenizer(words)
    tokenizer.add_tokens([word for word in words if " " in word])
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module", params=TASKS)
def built_project(request, tmp_path_factory, synthetic_directory, empty_store):
    settings, by_colour = TASKS[request.param]
    directory = tmp_path_factory.mktemp(request.param)
    workspace = ProjectFixture.create(
        directory / "project", synthetic_directory, build_synthetic_rows(300), empty_store
    )
    rows = [(text, by_colour[colour][1]) for text, colour in build_synthetic_rows(400)]
    workspace.write_rows(rows[:300])
    write_rows(workspace.root / "new.csv", rows[300:])
    model = save_model(directory / "model", {c: text for c, (text, _) in by_colour.items()})
    workspace.update_settings({f"task.{name}": value for name, value in settings.items()})
    workspace.update_settings({"model.id": model, "task.max_new_tokens": 1, "variants": ["T"]})
    workspace.build()
    return workspace


def test_t_learns_the_answers_and_passes_the_gate(built_project):
    version = built_project.run_json("show", f"{PACK}/1")
    assert version["test"]["unsteered"] == pytest.approx(1 / 3, abs=0.12)
    assert version["test"]["steered"] == 1 and version["gate"]["passed"]


def test_d_learns_the_answers(built_project, tmp_path):
    copy = built_project.copy(tmp_path / "copy")
    copy.update_settings({"variants": ["D"]})
    copy.build("calibrate")
    assert read_json(copy.build_directory / "metrics/calibrate.json")["validation_score"] == 1


def test_the_majority_answer_is_a_baseline(built_project):
    summary = read_json(built_project.build_directory / "evidence/summary.json")
    arms = {row["arm"]: row for row in summary["arms"]}
    # One colour in three is right; under json_fields the other rows get one field of two.
    grader = built_project.run_json("show", f"{PACK}/1")["pack"]["grading"]["grader"]
    expected = 2 / 3 if grader == "json_fields" else 1 / 3
    assert arms[COMMONEST_ARM]["steered"] == pytest.approx(expected, abs=0.12)


def test_evaluate_reads_new_rows_as_the_build_did(built_project):
    result = built_project.run_json("evaluate", f"{PACK}/1", "--data", "new.csv")
    assert (result["n"], result["steered"], result["set_aside"]) == (100, 1, {})


def test_the_report_shows_every_right_answer(built_project, request):
    expected = {
        "lists": "red | w9",
        "empty": '"dark","","(empty)"]',  # the replies before and after, and the right answer
        "label_set": "hot, wet",
        "json_fields": r"\"day\": null",
    }[request.node.callspec.params["built_project"]]
    assert built_project.run_cli("report", f"{PACK}/1", "--output", "report.html").status == 0
    assert expected in (built_project.root / "report.html").read_text()


def test_the_study_fine_tunes_on_the_same_targets(built_project):
    settings = StudySettings(retune=False, lora_epochs=6, lora_rate=0.02)
    ((_, record),) = run_study(
        BuildArtifacts(built_project.project, PACK), [ExperimentName.FINETUNING], settings
    )
    rows = {row["name"]: row for row in record["rows"]}
    assert rows["the pack"]["steered"] == 1 and rows["LoRA"]["gain"] > 0.2


def test_a_changed_alternative_is_graded_again(workspace):
    def compute_accuracy(get_alternative):
        workspace.write_rows(
            [(text, ["w9", get_alternative(c)]) for text, c in build_synthetic_rows(300)]
        )
        workspace.build("generate")
        return pd.read_parquet(workspace.build_directory / "fit_answers.parquet")["score"].mean()

    workspace.update_settings({"task.grader": "exact", "task.labels": [], "task.max_new_tokens": 1})
    with_colour, with_dark = compute_accuracy(str), compute_accuracy(lambda _: "dark")
    # The synthetic model generates either the row's colour or "dark".
    assert 0 < with_colour < 0.5 and with_colour + with_dark == pytest.approx(1)
