"""Runs a pack's model on one prompt, or on a user's own examples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from corrsteer import load_pack
from corrsteer.config.grader_pinning import load_authorized_grader
from corrsteer.config.loading import find_pack_settings
from corrsteer.config.schema import PackSettings
from corrsteer.data.examples import load_examples
from corrsteer.data.length_filter import set_aside_oversized
from corrsteer.data.splits import exclude_overlapping_examples
from corrsteer.data.task_data import Dataset
from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.batching import UNSTEERED, Arm
from corrsteer.engine.engine import Engine
from corrsteer.engine.inference import generate_texts
from corrsteer.engine.loading import load_engine_for_pack
from corrsteer.evaluation.answers import TEST, UNSTEERED_ARM
from corrsteer.evaluation.results import EvaluationResult, comparison_to_dict
from corrsteer.evaluation.runner import evaluate_interventions
from corrsteer.evaluation.statistics import Comparison
from corrsteer.models.settings import ModelSettings
from corrsteer.pack.pack import Pack
from corrsteer.pack.references import resolve_pack_directory
from corrsteer.project import Project
from corrsteer.utils.console import print_status

STEERED_ARM = "steered"


@dataclass(frozen=True)
class DataEvaluation:
    overall: Comparison
    unseen: Comparison | None  # on rows that the pack was not fitted or chosen on, if any
    seen_count: int | None  # None for a pack directory, which does not record its examples
    set_aside: dict[str, int]

    def to_json(self) -> dict[str, Any]:
        document = comparison_to_dict(self.overall) | {"set_aside": self.set_aside}
        if self.seen_count is None:
            return document
        return document | {
            "seen": self.seen_count,
            "unseen": self.unseen and comparison_to_dict(self.unseen),
        }


def generate_replies(
    reference: str,
    prompt: str,
    *,
    scale: float = 1.0,
    compare: bool = False,
    raw: bool = False,
    max_new_tokens: int | None = None,
) -> dict[str, str]:
    """Return the completions of `prompt` by arm: steered, and with `compare` also unsteered."""
    pack = load_pack(reference)
    messages = pack.manifest.prompt.build_messages(prompt, raw)
    arms: dict[str, Arm] = {UNSTEERED_ARM: UNSTEERED} if compare else {}
    arms[STEERED_ARM] = pack.get_intervention(scale, pack.triggers_when_named)
    engine, task_format = _load_engine(pack), TaskFormat.from_manifest(pack.manifest)
    task_format.check_lengths(engine.tokenizer, messages, engine.context_length, "PROMPT")
    token_limit = max_new_tokens or task_format.max_new_tokens
    texts = generate_texts(
        engine, task_format.prompt, messages, token_limit, list(arms.values()), "Answering"
    )
    return {name: text.strip() for name, (text,) in zip(arms, texts, strict=True)}


def evaluate_on_data(
    reference: str,
    data: str,
    *,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    scale: float = 1.0,
) -> DataEvaluation:
    """Compare the pack with the unsteered model on `data`: a file, a directory or a Hub id."""
    pack, training_examples = _load_pack_and_training_examples(reference)
    task_format = TaskFormat.from_manifest(pack.manifest)
    grader = load_authorized_grader(*_find_project_settings(pack), pack.manifest.grading)
    task = task_format.build_task_settings(data, prompt_column, answer_column)
    examples, engine = load_examples(task, Path.cwd(), seed=0), _load_engine(pack)
    examples = set_aside_oversized(examples, task_format, engine.tokenizer, engine.context_length)
    for line in examples.list_notices():
        print_status(f"{data}: {line}")
    datasets = {TEST: Dataset(examples.table, task_format, grader)}
    result = evaluate_interventions(engine, datasets, {STEERED_ARM: pack.get_intervention(scale)})
    overall = result.compare(STEERED_ARM)
    if training_examples is None:
        return DataEvaluation(overall, overall, None, examples.set_aside)
    new_answers = exclude_overlapping_examples(training_examples, result.answers)
    unseen = None if new_answers.empty else EvaluationResult(new_answers).compare(STEERED_ARM)
    seen_count = overall.n - (unseen.n if unseen else 0)
    return DataEvaluation(overall, unseen, seen_count, examples.set_aside)


def _load_pack_and_training_examples(reference: str) -> tuple[Pack, pd.DataFrame | None]:
    if resolve_pack_directory(reference):
        return load_pack(reference), None
    # MLflow is slow to import, and a pack directory does not need it.
    from corrsteer.registry.client import open_store
    from corrsteer.registry.downloads import get_cached_pack
    from corrsteer.registry.evidence import load_evidence
    from corrsteer.registry.references import resolve_version

    with open_store() as store:
        version = resolve_version(store, reference)
        return load_pack(get_cached_pack(store, version)), load_evidence(store, version.run).seen


def _load_engine(pack: Pack) -> Engine:
    project, settings = _find_project_settings(pack)
    model = settings.model if settings else ModelSettings(id=pack.manifest.model.id)
    return load_engine_for_pack(pack.manifest, project, model)


def _find_project_settings(pack: Pack) -> tuple[Project, PackSettings | None]:
    """Return the enclosing project, and its settings for `pack` if params.yaml names it."""
    project = Project.find_nearest()
    return project or Project(Path.cwd()), find_pack_settings(project, pack.manifest.name)
