"""Evaluate candidates on the validation split, on general prompts and on the anchored guards."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from corrsteer.data.task_data import Dataset, TaskData
from corrsteer.engine.batching import UNSTEERED, Arm, get_arm_key
from corrsteer.engine.executor import Executor
from corrsteer.engine.inference import generate_texts
from corrsteer.evaluation.drift import DriftProbe
from corrsteer.features.statistics import FloatArray
from corrsteer.methods.candidates import Candidate
from corrsteer.methods.model_selection import (
    ArmScorer,
    Trial,
    is_within_guard_tolerance,
    select_best_trial,
)
from corrsteer.methods.settings import ValidationInputs
from corrsteer.methods.triggers import create_trigger_factory


class CandidateValidator:
    def __init__(self, data: TaskData, executor: Executor, inputs: ValidationInputs) -> None:
        self._inputs = inputs
        self._get_trigger = create_trigger_factory(
            inputs.trigger, data, executor, inputs.identity.layers
        )
        self._score = _memoize_by_arm(build_arm_scorer(executor, data.get_dataset("validation")))
        self._guard_scorers = [
            build_arm_scorer(executor, data.get_dataset("validation", name))
            for name in inputs.anchored_guards
        ]
        prompts = data.encode_general_prompts(executor.tokenizer, "calibrate")
        self._probe = DriftProbe(executor, prompts)
        self._measure_drift = _memoize_by_arm(self._probe.measure_first_tokens)

    def score_arms(self, arms: Sequence[Arm]) -> FloatArray:
        """Return the validation scores: [arms, examples]."""
        return np.array(self._score(arms))

    def run_trials(self, candidates: Sequence[Candidate]) -> list[Trial]:
        """Evaluate `candidates`, each with the pack's trigger."""
        candidates = [replace(c, trigger=self._get_trigger(c.first_site)) for c in candidates]
        arms = [candidate.build_arm() for candidate in candidates]
        scores, agreements = self._score(arms), self._measure_drift(arms)
        return list(map(Trial, candidates, scores, agreements, strict=True))

    def select_best_trial(self, trials: Sequence[Trial]) -> tuple[Trial, bool]:
        minimum = 0 if self._inputs.task_only else self._inputs.calibrate.min_kept
        return select_best_trial(trials, self._probe.measure_replies, minimum, self._passes_guards)

    def _passes_guards(self, arm: Arm) -> bool:
        pairs = (score([UNSTEERED, arm]) for score in self._guard_scorers)
        max_drop = self._inputs.calibrate.max_guard_drop
        return all(is_within_guard_tolerance(before, after, max_drop) for before, after in pairs)


def build_arm_scorer(executor: Executor, dataset: Dataset) -> ArmScorer:
    examples, task_format, grader = dataset
    messages, prompt_format = list(examples["message"]), task_format.prompt

    def score_arms(arms: Sequence[Arm]) -> FloatArray:
        texts = generate_texts(
            executor, prompt_format, messages, task_format.max_new_tokens, arms, "Validating"
        )
        return np.array([grader(completions, examples) for completions in texts])

    return score_arms


def _memoize_by_arm[Result](
    measure: Callable[[Sequence[Arm]], Iterable[Result]],
) -> Callable[[Sequence[Arm]], list[Result]]:
    cached: dict[Hashable, Result] = {}

    def measure_cached(arms: Sequence[Arm]) -> list[Result]:
        keys = list(map(get_arm_key, arms))
        if uncached := {key: arm for key, arm in zip(keys, arms, strict=True) if key not in cached}:
            cached.update(zip(uncached, measure(list(uncached.values())), strict=True))
        return [cached[key] for key in keys]

    return measure_cached
