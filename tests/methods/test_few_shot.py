"""The few-shot control's examples and prompts."""

import pandas as pd

from corrsteer.data.task_data import Dataset
from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.engine import Engine
from corrsteer.methods.few_shot import (
    build_few_shot_message,
    generate_few_shot_replies,
    select_shots,
)
from corrsteer.pack.manifest import Grading
from corrsteer.prompts.formatting import PromptFormat
from tests.synthetic_model import build_synthetic_model
from tests.tiny_models import LABELS, build_tiny_model, build_tiny_tokenizer, generate_reference

FIT = pd.DataFrame({"id": list("abcdefghijkl"), "answer": ["red"] * 10 + ["green", "blue"]})
FIT["message"] = [f"w{index}" for index in range(len(FIT))]


def test_every_label_is_shown():
    task_format = TaskFormat(PromptFormat(), Grading("label", "a", LABELS, 1))
    shots = select_shots(None, Dataset(FIT, task_format, None))
    assert len(shots) == 8 and [reply for _, reply in shots[:3]] == LABELS


def test_without_reference_answers_the_best_graded_replies_are_shown():
    fit = pd.DataFrame({"message": ["w1 w4", "w2 w0", "w3 w0"]})
    task_format = TaskFormat(PromptFormat(chat=False), Grading("refusal", None, [], 1))
    scores = {"dark": 0, "green": 0.5, "blue": 1}
    dataset = Dataset(fit, task_format, lambda replies, _: [scores[reply] for reply in replies])
    engine = Engine(build_synthetic_model(), build_tiny_tokenizer())
    assert select_shots(engine, dataset) == [("w3 w0", "blue"), ("w2 w0", "green")]


def test_examples_follow_the_system_turn_and_begin_with_the_opener():
    prompt_format = PromptFormat(opener="Colour:", system="Be brief.")
    turns = build_few_shot_message(prompt_format, [("w1", "red")], "w2")
    assert [turn["content"] for turn in turns] == ["Be brief.", "w1", "Colour: red", "w2"]


def test_examples_that_exceed_the_context_are_dropped():
    model, tokenizer = build_tiny_model(), build_tiny_tokenizer()
    engine, shots = Engine(model, tokenizer), [("w1", "red"), ("w2", "blue")]
    task_format = TaskFormat(PromptFormat(), Grading("exact", "a", [], 4))
    prompt = tokenizer.encode("user w1 assistant red user w3 assistant")
    expected = engine.decode_answer(PromptFormat(), generate_reference(model, prompt, 4, {})[0])
    assert generate_few_shot_replies(engine, task_format, shots, ["w3"], len(prompt) + 4) == [
        expected
    ]
    assert generate_few_shot_replies(engine, task_format, shots, ["w3"], len(prompt) + 3) is None
