"""Evaluates the champion, with its own prompt, on examples that its evidence lacks."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from corrsteer.config.grader_pinning import load_authorized_grader
from corrsteer.config.schema import PackSettings
from corrsteer.data.splits import ID_DIGITS
from corrsteer.data.task_data import Dataset
from corrsteer.data.task_format import TaskFormat
from corrsteer.errors import InputError, ModelNotFoundError
from corrsteer.evaluation.answers import ANSWERS, TEST, UNSTEERED_ARM, build_answer_table
from corrsteer.evaluation.results import EvaluationResult
from corrsteer.evaluation.statistics import Comparison
from corrsteer.pack.manifest import Grading, Manifest
from corrsteer.project import Project
from corrsteer.prompts.template import list_template_fields
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.evidence import load_evidence
from corrsteer.registry.versions import Version, load_manifest, open_pack_files
from corrsteer.utils.console import print_status
from corrsteer.utils.io import hash_value
from corrsteer.utils.parquet import read_table, write_table

if TYPE_CHECKING:
    from corrsteer.engine.engine import Engine

CHAMPION_ARM = "champion"


@dataclass(frozen=True)
class ChampionEvaluator:
    project: Project
    settings: PackSettings
    store: RegistryClient
    version: Version  # the champion

    @cached_property
    def manifest(self) -> Manifest:
        return load_manifest(self.store, self.version)

    def compute_answers(self, examples: pd.DataFrame, grading: Grading) -> pd.DataFrame | None:
        """Return the replies of the champion and its unsteered model, graded by `grading`.

        Return None if `examples` is empty, or the champion's prompt or the grader does not apply
        to them. Raise `ModelNotFoundError` for a deleted Hub model, and any transient error.
        """
        messages = [self._format_message(json.loads(inputs)) for inputs in examples["inputs"]]
        if not messages or not all(messages):
            return None
        # Replies are cached by message, which several examples may share.
        requested = examples.assign(message=messages, id=list(map(_hash_message, messages)))
        path = self.project.cache / self.version.name / "champion" / f"{self.manifest.hash}.parquet"
        cached = read_table(path, ANSWERS) if path.is_file() else self._load_recorded_answers()
        missing = requested[~requested["id"].isin(cached["id"])].drop_duplicates("id")
        try:
            grader = load_authorized_grader(self.project, self.settings, grading)
            if not missing.empty:
                dataset = Dataset(missing, TaskFormat.from_manifest(self.manifest), grader)
                cached = pd.concat([cached, self._evaluate(lambda _: {TEST: dataset}).answers])
                write_table(path, cached, ANSWERS)
        except InputError as error:
            # A local directory may be missing on this machine only.
            if isinstance(error, ModelNotFoundError) and self.manifest.model.revision:
                raise
            print_status(f"The champion, {self.version}, cannot be scored: {error}")
            return None
        replies = cached.pivot(index="id", columns="arm", values="reply").loc[requested["id"]]
        by_arm = {arm: list(replies[arm]) for arm in (UNSTEERED_ARM, CHAMPION_ARM)}
        return build_answer_table(examples, by_arm, grader)

    def measure_guards(self, names: list[str]) -> dict[str, Comparison]:
        """Compare the champion with its unsteered model on each guard in `names`."""
        # Imports torch.
        from corrsteer.promotion.guards import find_guard_data_hashes, load_guard_datasets

        project, settings = self.project, self.settings
        evidence = load_evidence(self.store, self.version.run)
        hashes = find_guard_data_hashes(project, settings, self.version.name)
        result = self._evaluate(
            lambda engine: load_guard_datasets(project, settings, names, engine, evidence, hashes)
        )
        return {name: result.compare(CHAMPION_ARM, name) for name in names}

    def _evaluate(self, load_datasets: Callable[[Engine], dict[str, Dataset]]) -> EvaluationResult:
        # These import torch, which a verdict from stored evidence does not need.
        from corrsteer.engine.loading import load_engine_for_pack
        from corrsteer.evaluation.runner import evaluate_interventions
        from corrsteer.pack.pack import Pack

        with open_pack_files(self.store, self.version) as (directory, _):
            arms = {CHAMPION_ARM: Pack.load(directory).get_intervention()}
        engine = load_engine_for_pack(self.manifest, self.project, self.settings.model)
        return evaluate_interventions(engine, load_datasets(engine), arms)

    def _format_message(self, inputs: dict[str, Any]) -> str:
        """Return an empty string if `inputs` lacks a column that the prompt needs."""
        fields = list_template_fields(self.manifest.prompt.template)
        if len(fields) == len(inputs) == 1:  # The only column may have been renamed.
            inputs = dict(zip(fields, inputs.values(), strict=True))
        try:
            return self.manifest.prompt.build_message(inputs)
        except InputError:
            return ""

    def _load_recorded_answers(self) -> pd.DataFrame:
        evidence = load_evidence(self.store, self.version.evidence_run)
        keys = evidence.examples.set_index("id")["message"].map(_hash_message).to_dict()
        arms = {UNSTEERED_ARM: UNSTEERED_ARM, evidence.summary.variant: CHAMPION_ARM}
        answers = evidence.answers
        answers = answers[(answers["benchmark"] == TEST) & answers["arm"].isin(arms)]
        answers = answers.assign(id=answers["id"].map(keys), arm=answers["arm"].map(arms))
        return answers.drop_duplicates(["id", "arm"])


def _hash_message(message: str) -> str:
    return hash_value(message)[:ID_DIGITS]
