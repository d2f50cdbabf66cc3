"""Controls that need training: D on random directions, and an embedding classifier."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from corrsteer.errors import CorrSteerError
from corrsteer.evaluation.answers import build_answer_table
from corrsteer.evaluation.results import compute_metrics_with_intervals
from corrsteer.methods.classifiers import predict_labels, select_classifier_splits
from corrsteer.pipeline.stage_inputs import TuneInputs
from corrsteer.prompts.template import get_example_text
from corrsteer.study.candidates import list_refit_variants, refit_gradient_candidate
from corrsteer.study.context import ExperimentResult, StudyContext
from corrsteer.utils.console import print_status

EMBEDDING_BATCH_SIZE = 32
CLASSIFIER_ROW = "embedding classifier"


def run_controls(context: StudyContext) -> ExperimentResult:
    candidates: dict[str, Any] = {"the pack": context.pack_candidate}
    notes = []
    if "D" in list_refit_variants(context):
        settings = context.read_stage_inputs(TuneInputs).method_settings
        changed = settings | {"D": settings["D"] | {"selector": "random"}}
        fitted, _ = refit_gradient_candidate(context, "D", method_settings=changed)
        candidates |= {"D": context.finalists["D"]} if context.pack.manifest.variant != "D" else {}
        candidates["D, random directions"] = fitted
    else:
        notes.append("Random directions need D in variants, and --retune.")
    result = ExperimentResult(notes=notes) + context.evaluate_candidates(candidates)
    return result + _evaluate_embedding_classifier(context)


def _evaluate_embedding_classifier(context: StudyContext) -> ExperimentResult:
    if (splits := select_classifier_splits(context.data)) is None:
        return ExperimentResult(notes=["A classifier needs one label for each example."])
    name = context.settings.embedding_model
    print_status(f"Loading {name}.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModel.from_pretrained(name, trust_remote_code=False).to(context.engine.device)
    except (OSError, ValueError) as error:
        raise CorrSteerError(
            f"--embedding-model {name} cannot be loaded: {error}\n"
            "Name another encoder or its directory, or pass --skip controls."
        ) from error
    embeddings = {
        split: compute_embeddings(model, tokenizer, list(map(get_example_text, rows["inputs"])))
        for split, rows in splits.items()
    }
    replies = {CLASSIFIER_ROW: predict_labels(splits, [embeddings])}
    answers = build_answer_table(splits["test"], replies, context.data.get_dataset("test").grader)
    metrics = compute_metrics_with_intervals(context.evaluate({}).answers, answers)
    note = f"The classifier is logistic regression on the mean token embedding of {name}."
    return ExperimentResult([{"name": CLASSIFIER_ROW, **metrics}], [note])


@torch.no_grad()
def compute_embeddings(model: Any, tokenizer: Any, texts: Sequence[str]) -> Tensor:
    """Return the mean of each text's last hidden states: [texts, hidden_size]."""
    parts, limit = [], min(tokenizer.model_max_length, model.config.max_position_embeddings)
    for batch in batched(texts, EMBEDDING_BATCH_SIZE, strict=False):
        options = {"padding": True, "truncation": True, "max_length": limit, "return_tensors": "pt"}
        inputs = tokenizer(list(batch), **options).to(model.device)
        mask = inputs["attention_mask"][..., None]
        parts.append((model(**inputs).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1))
    return torch.cat(parts).float().cpu()
