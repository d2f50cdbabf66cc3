from pathlib import Path

import pandas as pd
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.engine import Engine
from corrsteer.graders.registry import load_grader
from corrsteer.methods.gradient.training_data import (
    build_self_training_examples,
    build_training_examples,
)
from corrsteer.methods.settings import TuneSettings
from corrsteer.pack.manifest import Grading
from corrsteer.prompts.formatting import PromptFormat
from tests.tiny_models import build_tiny_model, build_tiny_tokenizer, generate_reference


def sample_training_examples(samples):
    engine = Engine(build_tiny_model(), build_tiny_tokenizer())
    grading = Grading("regex", None, [], 6, {"pattern": "^w44 "})
    fit = pd.DataFrame({"message": [f"w{n} colour" for n in range(30)], "answer": "", "row": ""})
    task_format = TaskFormat(PromptFormat(chat=False), grading)
    return build_training_examples(
        engine, fit, task_format, load_grader(grading, Path()), TuneSettings(samples=samples), 0
    )


def test_sampled_completions_are_targets_when_greedy_decoding_fails():
    examples = sample_training_examples(samples=16)
    assert sample_training_examples(samples=0) == [] and len(examples) == 30
    assert {build_tiny_tokenizer().decode(target[:1]) for _, target, _ in examples} == {"w44"}
    assert examples == sample_training_examples(samples=16)


def test_the_target_is_the_first_listed_answer_or_the_end_token_alone():
    # A byte-level tokenizer has a token for the space after the response prefix.
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(["Colour: red"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<end>")
    grading = Grading("exact", "colour", [], 8, columns={"empty_answers": True})
    task_format = TaskFormat(PromptFormat(opener="Colour:", chat=False), grading)
    fit = pd.DataFrame({"message": "?", "answer": ["red", ""], "alternatives": ['["rose"]', ""]})
    engine = Engine(build_tiny_model(), tokenizer)
    targets = build_training_examples(
        engine, fit, task_format, None, TuneSettings(learn_from="answers"), 0
    )
    assert [tokenizer.decode(target) for _, target, _ in targets] == [" red<end>", "<end>"]


def test_sample_frequencies_match_the_model_distribution():
    engine, prompt = Engine(build_tiny_model(), build_tiny_tokenizer()), [1, 30, 31]
    batches = engine.sample([prompt] * 500, 1, 4, seed=0)
    samples = torch.tensor(
        [completion for batch in batches for arm in batch.tokens for completion in arm]
    )
    expected = engine.model(torch.tensor([prompt])).logits[0, -1].softmax(dim=0)
    frequencies = samples[:, 0].bincount(minlength=len(expected)) / len(samples)
    assert frequencies.tolist() == pytest.approx(expected.tolist(), abs=0.03)


def test_first_and_non_greedy_tokens_get_the_highest_weight():
    engine, prompt = Engine(build_tiny_model(), build_tiny_tokenizer()), [1, 30, 31]
    engine.model.generation_config.eos_token_id = None
    prefix = generate_reference(engine.model, prompt, 3, {})[0]
    prefix[2] += 1
    completion = prefix + generate_reference(engine.model, prompt + prefix, 8, {})[0]
    ((_, target, weights),) = build_self_training_examples(engine, [prompt], [completion])
    assert target == completion[:6]
    assert weights == pytest.approx([weight / 12 for weight in (4, 1, 4, 1, 1, 1)])
