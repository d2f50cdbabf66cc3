"""The model, data and build artifacts that a study's experiments run on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from corrsteer.data.splits import exclude_overlapping_examples
from corrsteer.data.task_data import TaskData
from corrsteer.engine.batching import Arm
from corrsteer.engine.engine import Engine
from corrsteer.evaluation.answers import TEST
from corrsteer.evaluation.drift import DriftProbe
from corrsteer.evaluation.results import EvaluationResult
from corrsteer.evaluation.runner import evaluate_interventions
from corrsteer.methods.candidates import Candidate, read_best_candidates
from corrsteer.methods.validation import CandidateValidator
from corrsteer.pack.pack import Pack
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import CalibrateInputs, StageInputs
from corrsteer.registry.studies import ExperimentRow
from corrsteer.saes.cache import SaeCache
from corrsteer.study.settings import StudySettings

SEEN_SPLITS = ("fit", "validation")


@dataclass(frozen=True)
class ExperimentResult:
    rows: list[ExperimentRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __add__(self, other: ExperimentResult) -> ExperimentResult:
        return ExperimentResult(self.rows + other.rows, self.notes + other.notes)


@dataclass(frozen=True)
class StudyContext:
    build: BuildArtifacts  # the pack's artifacts and caches; examples come from `data`
    data: TaskData
    engine: Engine
    saes: SaeCache
    settings: StudySettings
    is_own_model: bool = True  # False for other weights, which cannot use the build's caches
    has_build_splits: bool = True  # False if `data` has other splits than `build`

    def read_stage_inputs[Inputs: StageInputs](self, inputs_class: type[Inputs]) -> Inputs:
        return inputs_class.read_from(self.build / "inputs")

    @cached_property
    def pack(self) -> Pack:
        return Pack.load(self.build / "pack")

    @cached_property
    def finalists(self) -> dict[str, Candidate]:
        """The best candidate of each variant. Only the pack's has a trigger."""
        finalists = read_best_candidates(self.build / "finalists.parquet")
        variant, trigger = self.pack.manifest.variant, self.pack.intervention.trigger
        return finalists | {variant: replace(finalists[variant], trigger=trigger)}

    @property
    def pack_candidate(self) -> Candidate:
        return self.finalists[self.pack.manifest.variant]

    @cached_property
    def scales(self) -> list[float]:
        return list(dict.fromkeys(self.read_stage_inputs(CalibrateInputs).calibrate.scales))

    @cached_property
    def validation(self) -> CandidateValidator:
        return CandidateValidator(self.data, self.engine, self.read_stage_inputs(CalibrateInputs))

    @cached_property
    def probe(self) -> DriftProbe:
        prompts = self.data.encode_general_prompts(self.engine.tokenizer, "judge")
        return DriftProbe(self.engine, prompts)

    def exclude_seen_examples(
        self, examples: pd.DataFrame, splits: Sequence[str] = SEEN_SPLITS
    ) -> pd.DataFrame:
        """Drop the `examples` that overlap `splits` or an anchored guard's training rows."""
        guards = self.read_stage_inputs(CalibrateInputs).anchored_guards
        seen = [self.data.get_guard_split(name, split) for name in guards for split in SEEN_SPLITS]
        for rows in (*seen, *(self.data.splits[split] for split in splits)):
            examples = exclude_overlapping_examples(rows, examples)
        return examples

    def with_splits(self, **splits: pd.DataFrame) -> StudyContext:
        data = replace(self.data, splits={**self.data.splits, **splits})
        return replace(self, data=data, has_build_splits=False)

    def evaluate(
        self, arms: Mapping[str, Arm], benchmark: str = TEST, probe: DriftProbe | None = None
    ) -> EvaluationResult:
        """Evaluate `arms` on the test split of the task, or of the guard `benchmark`."""
        dataset = self.data.get_dataset("test", None if benchmark == TEST else benchmark)
        return evaluate_interventions(self.engine, {benchmark: dataset}, arms, drift_probe=probe)

    def evaluate_arms(self, arms: Mapping[str, Arm], benchmark: str = TEST) -> list[ExperimentRow]:
        """Return a row for each arm, compared with the unsteered model in the same batches."""
        if not arms:
            return []
        result = self.evaluate(arms, benchmark, self.probe if benchmark == TEST else None)
        return build_result_rows(result, list(arms), benchmark)

    def evaluate_candidates(self, candidates: Mapping[str, Candidate | None]) -> ExperimentResult:
        """Return a row for each candidate, and a note that names those that are None."""
        built = {name: candidate for name, candidate in candidates.items() if candidate}
        rows = self.evaluate_arms({name: value.build_arm() for name, value in built.items()})
        for row, candidate in zip(rows, built.values(), strict=True):
            row["chosen"] = f"{candidate.variant} ({len(candidate.terms)}) at {candidate.scale:g}"
            row["chosen"] += ", over the limits" * candidate.violates_constraints
        missing = "; ".join(name for name in candidates if name not in built)
        return ExperimentResult(rows, [f"No usable feature for: {missing}."] if missing else [])


def build_result_rows(
    result: EvaluationResult, arms: Sequence[str], benchmark: str = TEST
) -> list[ExperimentRow]:
    agreement = result.first_token_agreement
    return [
        {"name": arm, **result.describe(arm, benchmark)}
        | ({"kept": agreement[arm]} if agreement else {})
        for arm in arms
    ]
