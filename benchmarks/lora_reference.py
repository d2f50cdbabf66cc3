"""Trains the study's LoRA on a build's fit split, and returns its graded replies.

The prefix that a batch's prompts share runs once. That gives the study's gradients in about a
third of its time, so this script reports no training time.
"""

import torch

from corrsteer.engine.batching import UNSTEERED, find_shared_prefix
from corrsteer.engine.engine import Engine
from corrsteer.engine.loading import load_engine
from corrsteer.methods.gradient.training_data import build_training_examples
from corrsteer.methods.validation import build_arm_scorer
from corrsteer.pipeline.stage_inputs import TuneInputs
from corrsteer.study.finetuning import MIN_CHECKPOINTS, fit_lora
from corrsteer.study.settings import StudySettings


def compute_shared_prefix_loss(model, batch):
    """Return the mean cross-entropy of the targets, from one sequence that holds all rows."""
    prefix = find_shared_prefix([example.prompt for example in batch])
    ids, rows, positions = list(prefix), [-1] * len(prefix), list(range(len(prefix)))
    target_indices, targets = [], []
    for row, example in enumerate(batch):
        tokens = [*example.prompt[len(prefix) :], *example.target[:-1]]
        ids += tokens
        rows += [row] * len(tokens)
        positions += range(len(prefix), len(prefix) + len(tokens))
        target_indices += range(len(ids) - len(example.target), len(ids))
        targets += example.target
    rows, positions = torch.tensor(rows), torch.tensor(positions)
    is_visible = ((rows == rows[:, None]) | (rows == -1)) & (positions <= positions[:, None])
    logits = model(
        input_ids=torch.tensor([ids], device=model.device),
        position_ids=positions[None].to(model.device),
        attention_mask=is_visible[None, None].to(model.device),
        logits_to_keep=torch.tensor(target_indices),
        use_cache=False,
    ).logits[0]
    return torch.nn.functional.cross_entropy(
        logits.float(), torch.tensor(targets).to(logits.device)
    )


def train_reference(build):
    """Return an engine whose model has the best of three checkpoints on validation."""
    inputs, data = TuneInputs.read_from(build / "inputs"), build.task_data
    engine = load_engine(inputs.identity, build.project.root, inputs.model)
    examples = build_training_examples(engine, *data.get_dataset("fit"), inputs.tune, inputs.seed)

    def create_engine():
        return Engine(engine.model, engine.tokenizer)

    def validate():
        return build_arm_scorer(create_engine(), data.get_dataset("validation"))([UNSTEERED]).mean()

    settings, loss = StudySettings(), compute_shared_prefix_loss
    fit_lora(engine.model, examples, settings, MIN_CHECKPOINTS, validate, inputs.seed, loss)
    return create_engine()
