"""Compares the pack with supervised LoRA fine-tuning, and steers the fine-tuned model."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.engine import Engine
from corrsteer.engine.loading import load_engine
from corrsteer.errors import CorrSteerError
from corrsteer.evaluation.answers import TEST
from corrsteer.evaluation.drift import DriftProbe
from corrsteer.evaluation.results import compute_metrics_with_intervals
from corrsteer.methods.candidates import read_candidates
from corrsteer.methods.gradient.training_data import TrainingExample
from corrsteer.methods.validation import build_arm_scorer
from corrsteer.pack.manifest import PACK_FILES
from corrsteer.pipeline.stage_inputs import TuneInputs
from corrsteer.registry.studies import ExperimentRow
from corrsteer.study.baselines import format_published_score, load_published_scores
from corrsteer.study.candidates import (
    create_fit_context,
    list_refit_variants,
    refit_gradient_candidate,
)
from corrsteer.study.context import ExperimentResult, StudyContext
from corrsteer.study.settings import StudySettings
from corrsteer.study.transfer import evaluate_on_other_model
from corrsteer.utils.console import create_progress_bar

LORA_RANK = 8
LORA_BATCH_SIZE = 8
IGNORE_INDEX = -100
# LoRA gets as many validated checkpoints as D and T have candidates, and at least this many.
MIN_CHECKPOINTS = 3


class LoraTrainingResult(NamedTuple):
    seconds: float  # of training, excluding checkpoint validation
    nbytes: int  # of the adapter as a safetensors file
    epochs: float  # at the selected checkpoint


def fit_lora(
    model: Any,
    examples: Sequence[TrainingExample],
    settings: StudySettings,
    checkpoint_count: int,
    validate: Callable[[], float],
    seed: int,
    compute_loss: Callable[[Any, Sequence[TrainingExample]], Tensor] | None = None,
) -> LoraTrainingResult:
    """Train an adapter in `model`, and restore the checkpoint that `validate` scores highest."""
    torch.manual_seed(seed)
    config = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    get_peft_model(model, config)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    batches = _shuffle_into_batches(examples, settings.lora_epochs, seed)
    optimizer = torch.optim.AdamW(weights.values(), settings.lora_rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    numbers = range(1, checkpoint_count + 1)
    checkpoints = {math.ceil(len(batches) * number / checkpoint_count) for number in numbers}
    best_score, best_weights, best_step, seconds = -1.0, {}, 0, 0.0
    with create_progress_bar("Fine-tuning", len(batches)) as bar:
        for step, batch in enumerate(batches, 1):
            start = time.perf_counter()
            for weight in weights.values():
                weight.requires_grad_()  # An engine freezes the model that it validates.
            (compute_loss or _compute_loss)(model, batch).backward()
            if not torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).isfinite():
                raise CorrSteerError("LoRA's gradients are not finite. Lower --lora-rate.")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            seconds += time.perf_counter() - start
            if step in checkpoints and (score := validate()) > best_score:
                best_score, best_step = score, step
                best_weights = {key: value.detach().cpu().clone() for key, value in weights.items()}
            bar.update()
    model.load_state_dict(best_weights, strict=False)
    epochs = settings.lora_epochs * best_step / len(batches)
    return LoraTrainingResult(seconds, len(save(best_weights)), epochs)


def _shuffle_into_batches(
    examples: Sequence[TrainingExample], epochs: int, seed: int
) -> list[tuple[TrainingExample, ...]]:
    generator = random.Random(seed)
    orders = (generator.sample(examples, len(examples)) for _ in range(epochs))
    return [batch for order in orders for batch in batched(order, LORA_BATCH_SIZE, strict=False)]


def _compute_loss(model: Any, batch: Sequence[TrainingExample]) -> Tensor:
    """Return the cross-entropy of the replies. Left padding limits logits to the last positions."""

    def pad_left(rows: list[list[int]]) -> Tensor:
        tensors = list(map(torch.tensor, rows))
        return pad_sequence(tensors, True, IGNORE_INDEX, "left").to(model.device)

    ids = pad_left([[*example.prompt, *example.target[:-1]] for example in batch])
    labels = pad_left([list(example.target) for example in batch])
    mask = (ids != IGNORE_INDEX).long()
    logits = model(
        input_ids=ids.clamp(min=0),
        attention_mask=mask,
        position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0),
        logits_to_keep=torch.arange(-labels.shape[1], 0),
        use_cache=False,
    ).logits
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten().to(logits.device), ignore_index=IGNORE_INDEX
    )


def run_finetuning(context: StudyContext) -> ExperimentResult:
    build, inputs = context.build, context.read_stage_inputs(TuneInputs)
    if not (examples := create_fit_context(context).training_examples):
        return ExperimentResult(notes=["No fit example has a reply to learn from."])
    model = load_engine(inputs.identity, build.project.root, inputs.model).model

    def create_engine() -> Engine:
        """Create a new engine, as an engine caches its prefix under the weights of that time."""
        return Engine(model, context.engine.tokenizer, inputs.model.batch_tokens, inputs.positions)

    def validate() -> float:
        score = build_arm_scorer(create_engine(), context.data.get_dataset("validation"))
        return float(score([UNSTEERED]).mean())

    checkpoint_count = max(MIN_CHECKPOINTS, len(read_candidates(build / "tuned.parquet")))
    fitted = fit_lora(model, examples, context.settings, checkpoint_count, validate, inputs.seed)
    tuned = replace(context, engine=create_engine(), is_own_model=False)
    probe = DriftProbe(tuned.engine, context.probe.prompts, context.probe)

    def evaluate_lora(name: str, benchmark: str) -> ExperimentRow:
        before, after = (each.evaluate({}, benchmark).answers for each in (context, tuned))
        return {"name": name, **compute_metrics_with_intervals(before, after)}

    lora = evaluate_lora("LoRA", TEST) | {
        "kept": probe.measure_first_tokens([UNSTEERED])[0].value,
        "kept_reply": probe.measure_replies(UNSTEERED).value,
        "chosen": f"epoch {fitted.epochs:.1f}",
        "seconds": fitted.seconds,
        "bytes": fitted.nbytes,
    }
    guard_rows = []
    for guard in context.data.guards:
        guard_rows.append(evaluate_lora(f"LoRA, guard {guard}", guard))
        arms = {f"the pack, guard {guard}": context.pack.get_intervention()}
        guard_rows += context.evaluate_arms(arms, guard)
    note = (
        f"LoRA of rank {LORA_RANK} on every linear layer, on the {len(examples):,} replies that "
        f"the pack learns from; the best of {checkpoint_count} checkpoints on validation, with no "
        "limit on drift. Times leave out validation, the SAEs and the search for replies. Rows "
        "that start with LoRA + are against the fine-tuned model."
        + format_published_score(load_published_scores(context), "fine-tuning")
    )
    result = ExperimentResult([lora, *_evaluate_steering(context), *guard_rows], [note])
    return result + evaluate_on_other_model(context, tuned.engine, context.data, "LoRA + ")


def _evaluate_steering(context: StudyContext) -> list[ExperimentRow]:
    """Return rows for the pack, and for D and T refitted here so that times are comparable."""
    candidates = {"the pack": context.pack_candidate}
    pack_size = sum((context.build / f"pack/{name}").stat().st_size for name in PACK_FILES)
    extras: dict[str, ExperimentRow] = {"the pack": {"bytes": pack_size}}
    for variant in list_refit_variants(context):
        fits: dict[str, dict[str, object]] = {variant: {}}
        if context.finalists[variant].anchor_weight:
            fits[f"{variant}, no anchor"] = {"task_only": True, "anchored_guards": {}}
        for name, changes in fits.items():
            candidate, seconds = refit_gradient_candidate(context, variant, **changes)
            if candidate:
                candidates[name], extras[name] = candidate, {"seconds": seconds}
    return [
        row
        | extras[name]
        | {"kept_reply": context.probe.measure_replies(candidates[name].build_arm()).value}
        for name, row in zip(candidates, context.evaluate_candidates(candidates).rows, strict=True)
    ]
