"""The training data of D and T: reference answers, or the model's own graded completions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.engine import Engine, GenerationBatch
from corrsteer.engine.inference import predict_teacher_forced_tokens
from corrsteer.engine.packed_tokens import TokenIds
from corrsteer.errors import InputError
from corrsteer.graders.base import Grader
from corrsteer.methods.settings import TuneSettings
from corrsteer.utils.console import create_progress_bar, print_status

# Caps the total token weight of an answer, so that anchor weights are comparable across tasks.
MAX_ANSWER_WEIGHT = 4
SAMPLE_BATCH_SIZE = 4
# Sampling stops here: the hardest examples dominate its cost, and training needs only some.
TARGET_SOLVED_FRACTION = 2 / 3
# The prefix of a successful completion often leads to success on other prompts too.
PREFIX_TOKENS = 3
PREFIXES_PER_ROUND = 2
# Targets end this far after their last non-greedy token; greedy decoding produces the rest.
TRAILING_TOKENS = 3
GREEDY_TOKEN_WEIGHT = 0.25


class TrainingExample(NamedTuple):
    prompt: TokenIds
    target: TokenIds
    weights: Sequence[float]  # the loss weight of each target token


def build_training_examples(
    engine: Engine,
    fit: pd.DataFrame,
    task_format: TaskFormat,
    grader: Grader,
    settings: TuneSettings,
    seed: int,
) -> list[TrainingExample]:
    prompts = task_format.prompt.encode(engine.tokenizer, list(fit["message"]))
    # An answer is not a complete target if reasoning precedes it.
    has_targets = task_format.answers_are_replies and not task_format.prompt.thinking
    allows_empty = task_format.grading.columns.get("empty_answers", False)
    if settings.learn_from == "answers" and not allows_empty and (fit["answer"] == "").any():
        raise InputError("tune.learn_from is 'answers', but some examples have none. Remove it.")
    if settings.learn_from == "answers" or (settings.learn_from == "auto" and has_targets):
        targets = _encode_targets(engine, task_format, list(fit["answer"]))
        weights = ([min(1, MAX_ANSWER_WEIGHT / len(target))] * len(target) for target in targets)
        return list(map(TrainingExample, prompts, targets, weights, strict=True))

    sampler = CompletionSampler(engine, prompts, fit, task_format, grader)
    sampler.run(settings.samples, seed)
    rows = sorted(sampler.best)
    hint = "" if rows else " Raise tune.samples, or reword the prompt."
    print_status(
        f"Training on the model's own completions: {len(rows):,} of {len(fit):,} fit examples "
        f"have one that scores above 0.{hint}"
    )
    completions = [sampler.best[row] for row in rows]
    return build_self_training_examples(engine, [prompts[row] for row in rows], completions)


def _encode_targets(engine: Engine, task_format: TaskFormat, answers: list[str]) -> list[list[int]]:
    """Return each answer's tokens and the end token; the end token alone for an empty answer."""
    if "" in answers and not engine.end_tokens:
        raise InputError(
            "task.empty_answers is true, but the model has no end token, so it cannot give an "
            "empty completion. Write absent values as a word, such as none."
        )
    # The encoding of an empty answer is the space that follows the response prefix.
    encodings = task_format.prompt.encode_answers(engine.tokenizer, answers)
    return [
        [*(tokens if answer else []), *engine.end_tokens[:1]][: task_format.max_new_tokens]
        for answer, tokens in zip(answers, encodings, strict=True)
    ]


class CompletionSampler:
    """Find each example's best completion. Ties go to the earliest, which is closest to greedy."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[TokenIds],
        examples: pd.DataFrame,
        task_format: TaskFormat,
        grader: Grader,
    ) -> None:
        self._engine, self._prompts, self._examples = engine, prompts, examples
        self._task_format, self._grader = task_format, grader
        self._scores = [0.0] * len(prompts)
        self._tried_prefixes: set[tuple[int, ...]] = set()
        self.best: dict[int, list[int]] = {}

    def run(self, samples: int, seed: int) -> None:
        rounds = range(0, samples, SAMPLE_BATCH_SIZE)
        with create_progress_bar("Sampling completions", len(rounds) + 1) as bar:
            self._complete_greedily(())
            self._retry_with_common_prefixes()
            for start in rounds:
                bar.update()
                rows, count = self._list_unsolved_rows(), min(SAMPLE_BATCH_SIZE, samples - start)
                if len(rows) <= (1 - TARGET_SOLVED_FRACTION) * len(self._scores):
                    break
                prompts = [self._prompts[row] for row in rows]
                token_limit = self._task_format.max_new_tokens
                batches = self._engine.sample(prompts, token_limit, count, seed + start)
                self._update_best(rows, batches, ())
                self._retry_with_common_prefixes()
            bar.update()

    def _list_unsolved_rows(self) -> list[int]:
        return [row for row, score in enumerate(self._scores) if score < 1]

    def _retry_with_common_prefixes(self) -> None:
        length = min(PREFIX_TOKENS, self._task_format.max_new_tokens - 1)
        prefix_scores: Counter[tuple[int, ...]] = Counter()
        for row, tokens in self.best.items():
            prefix = tuple(tokens[:length])
            if len(tokens) > length and prefix not in self._tried_prefixes:
                prefix_scores[prefix] += round(100 * self._scores[row])
        for prefix, _ in prefix_scores.most_common(PREFIXES_PER_ROUND):
            self._complete_greedily(prefix)

    def _complete_greedily(self, prefix: tuple[int, ...]) -> None:
        self._tried_prefixes.add(prefix)
        rows = self._list_unsolved_rows()
        token_limit = self._task_format.max_new_tokens - len(prefix)
        prompts = [[*self._prompts[row], *prefix] for row in rows]
        self._update_best(rows, self._engine.generate(prompts, token_limit), prefix)

    def _update_best(
        self, rows: list[int], batches: Iterable[GenerationBatch], prefix: TokenIds
    ) -> None:
        prompt_format = self._task_format.prompt
        for batch in batches:
            batch_rows = [rows[index] for index in batch.rows]
            for suffixes in batch.tokens:
                completions = [[*prefix, *suffix] for suffix in suffixes]
                texts = [self._engine.decode_answer(prompt_format, c) for c in completions]
                scores = self._grader(texts, self._examples.iloc[batch_rows])
                for row, completion, score in zip(batch_rows, completions, scores, strict=True):
                    if score > self._scores[row]:
                        self._scores[row], self.best[row] = score, completion


def build_self_training_examples(
    engine: Engine, prompts: Sequence[TokenIds], completions: Sequence[TokenIds]
) -> list[TrainingExample]:
    """Weight the first token, and those that differ from greedy decoding, above the others."""
    greedy = predict_teacher_forced_tokens(engine, prompts, completions, UNSTEERED, "Scoring")
    return list(map(_assign_token_weights, prompts, completions, greedy, strict=True))


def _assign_token_weights(prompt: TokenIds, tokens: TokenIds, greedy: TokenIds) -> TrainingExample:
    decisive = {0} | {index for index, token in enumerate(greedy) if token != tokens[index]}
    target = tokens[: max(decisive) + 1 + TRAILING_TOKENS]
    weights = [1.0 if index in decisive else GREEDY_TOKEN_WEIGHT for index in range(len(target))]
    # Weights sum to 1: a completion is one decision, like a single-token answer.
    return TrainingExample(prompt, target, [weight / sum(weights) for weight in weights])
