"""The `Grader` base class."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import batched
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, SupportsFloat, TypeGuard

from corrsteer.errors import CorrSteerError
from corrsteer.graders.instructions import AnswerType, Instruction, draft_text_instruction
from corrsteer.pack.manifest import Grading
from corrsteer.prompts.template import get_example_text

if TYPE_CHECKING:
    import pandas as pd

type Options = list[str] | None
type TaskValues = Mapping[str, Any]  # the fields of `TaskSettings`


class GradingInput(NamedTuple):
    reply: str
    answer: str
    row: str = ""  # every column as JSON, for a user's function


class Conversion(NamedTuple):
    answers: Sequence[str] = ()  # empty if the grader could never match the text
    new_labels: Sequence[str] = ()


class Grader:
    """Scores replies. A subclass implements `score` or `score_batch`, and is listed in `GRADERS`.

    The class attributes and class methods configure the tasks that use the grader.
    """

    settings: tuple[str, ...] = ()  # the task settings that only some graders accept
    needs_answers = True
    default_answer = ""  # of every row, if the task has no answer column
    default_model: str | None = None
    allows_empty_answers = False
    answers_are_replies = True  # whether a right answer, verbatim, is a right reply
    allows_partial_replies = False  # whether a reply shorter than the answer can score
    # When a list in an answer cell holds several right answers, unless `answer_lists` is set.
    splits_lists: Literal["never", "with_strings", "always"] = "with_strings"
    invalid_answer_reason = "answer is not valid"  # for a row that `convert_answer` rejects
    uses_options = False
    replies_are_labels = False  # if so, the longest label is the default `max_new_tokens`
    answers_are_labels = False  # whether the distinct answers replace `task.labels`
    is_multilabel = False
    needs_over_refusal_guard = False
    min_reply_tokens = 0  # the lowest `max_new_tokens` that `init` writes
    batch_size = 64

    def __init__(self, grading: Grading, root: Path) -> None:
        self.grading = grading
        self._scores: dict[GradingInput, float] = {}

    def score(self, reply: str, answer: str) -> float:
        """Return a score from 0 to 1 for `reply` against one right answer."""
        raise NotImplementedError

    def score_batch(self, inputs: Sequence[GradingInput]) -> Sequence[object]:
        return [self.score(reply, answer) for reply, answer, _ in inputs]

    @classmethod
    def validate_settings(cls, task: TaskValues) -> None:
        """Raise ValueError if the grader cannot work with `task`."""

    @classmethod
    def get_model_name(cls, options: Mapping[str, Any]) -> str | None:
        return options.get("grader_model") or cls.default_model

    @classmethod
    def convert_answer(cls, text: str, labels: tuple[str, ...]) -> Conversion:
        """Convert one non-empty right answer to the form that `score` expects."""
        return Conversion([text])

    @classmethod
    def convert_answers(
        cls, answers: Sequence[tuple[str, Options]], task: TaskValues
    ) -> list[Conversion]:
        """Convert all right answers of a task, each paired with its row's options."""
        convert, labels = cache(cls.convert_answer), tuple(task["labels"])
        return [convert(text, labels) if text else Conversion([""]) for text, _ in answers]

    @classmethod
    def parse_labels(cls, text: str, labels: Sequence[str]) -> frozenset[str]:
        """Return the labels in a right answer or, if `is_multilabel`, in a reply."""
        return frozenset([text])

    @classmethod
    def draft_instruction(cls, answer_type: AnswerType, noun: str | None) -> Instruction:
        """Return the instruction that `init` proposes. `noun` names the answers, if known."""
        return draft_text_instruction(answer_type, noun)

    def __call__(self, replies: Sequence[str], examples: pd.DataFrame) -> list[float]:
        """Return each reply's maximum score over the right answers of its example.

        Scores are cached. A grader that fails is an error, never a wrong answer.
        """
        alternatives = examples.get("alternatives", [""] * len(examples))
        answer_lists = map(list_answers, examples["answer"], alternatives, strict=True)
        inputs_by_example = [
            [GradingInput(reply, answer, row) for answer in answers]
            for reply, answers, row in zip(replies, answer_lists, examples["row"], strict=True)
        ]
        indices = {
            item: index
            for index, inputs in enumerate(inputs_by_example)
            for item in inputs
            if item not in self._scores
        }
        for batch in batched(indices.items(), self.batch_size, strict=False):
            self._cache_scores(dict(batch), examples)
        return [max(self._scores[item] for item in inputs) for inputs in inputs_by_example]

    def _cache_scores(self, indices: dict[GradingInput, int], examples: pd.DataFrame) -> None:
        def build_error(item: GradingInput, cause: str) -> CorrSteerError:
            example = examples.iloc[indices[item]]
            return CorrSteerError(
                f"The grader {self.grading.grader} {cause} on the example {example['id']} "
                f"({get_example_text(example['inputs'])[:120]!r}), with the reply "
                f"{item.reply[:120]!r}. Nothing was scored; correct the grader."
            )

        inputs = list(indices)
        try:
            scores = self.score_batch(inputs)
        except (Exception, SystemExit) as error:
            if len(inputs) == 1:
                raise build_error(inputs[0], f"raised {error!r}") from error
            for item, index in indices.items():  # One at a time, to find the example.
                self._cache_scores({item: index}, examples)
            return
        for item, score in zip(inputs, scores, strict=True):
            if not is_score(score):
                raise build_error(item, f"returned {score!r:.80}, not a score from 0 to 1,")
            self._scores[item] = float(score)


def list_answers(answer: str, alternatives: str) -> list[str]:
    """Return all right answers of an example, from its two columns."""
    return [answer, *json.loads(alternatives)] if alternatives else [answer]


def is_score(value: object) -> TypeGuard[SupportsFloat]:
    """Whether `value` is a boolean or a real number from 0 to 1."""
    if isinstance(value, Real):
        return 0 <= float(value) <= 1
    import numpy as np  # Not at the top, so that `corrsteer.grade` imports quickly.

    return isinstance(value, np.bool_)
